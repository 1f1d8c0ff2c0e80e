"""Inserting many rows into SQLite from a thread, beside a busy event loop."""

import sqlite3
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

# Rows to a statement. SQLite gives up the GIL for each statement, and getting it back from a busy loop is slow.
_CHUNKS = (256, 64, 16, 4, 1)
_CHEAP_TO_COPY = 2**13


def insert(db: sqlite3.Connection, table: str, rows: Sequence[tuple[Any, ...]]) -> None:
    """Insert `rows` in order, replacing any that have the same key."""
    done, most_cells = 0, db.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER)  # only 999 before SQLite 3.32
    for chunk in _CHUNKS:
        while len(rows) - done >= chunk and chunk * len(rows[0]) <= most_cells:
            columns = [_bindable(column) for column in zip(*rows[done : done + chunk], strict=True)]
            marks = ",".join("NULL" if column is None else "?" for column in columns)
            cells = list(chain.from_iterable(zip(*filter(None, columns), strict=True)))
            db.execute(f"INSERT OR REPLACE INTO {table} VALUES {','.join([f'({marks})'] * chunk)}", cells)
            done += chunk


def _bindable(column: tuple[Any, ...]) -> Iterable[Any] | None:
    """sqlite3 looks for an adapter for each None and each bytes that it binds, which doubles the cost of an insert."""
    kinds = set(map(type, column))
    if kinds == {type(None)}:
        return None
    return map(bytearray, column) if kinds == {bytes} and max(map(len, column)) < _CHEAP_TO_COPY else column
