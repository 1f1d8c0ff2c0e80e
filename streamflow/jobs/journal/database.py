"""The journal's use of SQLite: connections, and inserts in bulk. Everything here blocks.

It commits through a rollback journal, not a write-ahead log. So the main file is whole after each commit, a page that
is appended is written once, and no memory is shared between processes, which network file systems cannot do. In
return a reader holds up the writer, so readers keep their statements short.
"""

import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, Literal

from streamflow.errors import ConflictError
from streamflow.jobs.journal.schema import TABLES, VERSION, Cells, DamageError

_APPLICATION = int.from_bytes(b"sflw")
_PATIENCE_SECONDS = 120.0  # for another process to end its statement

# Rows to a statement. SQLite gives up the GIL for each statement, and getting it back from a busy loop is slow.
_CHUNKS = (256, 64, 16, 4, 1)
_CHEAP_TO_COPY = 2**13


class DryRunConnection(sqlite3.Connection):
    """A connection whose `with` blocks commit nothing, so that closing it undoes all that it did."""

    def __exit__(self, *_: object) -> Literal[False]:
        return False


def connect(path: Path | None, factory: type[sqlite3.Connection] = sqlite3.Connection) -> sqlite3.Connection:
    """Open an existing file, or else an empty database in memory."""
    name = ":memory:" if path is None else f"{path.absolute().as_uri()}?mode=rw"
    db = sqlite3.connect(name, timeout=_PATIENCE_SECONDS, factory=factory, uri=True)
    db.text_factory = lambda text: text.decode(errors="replace")  # damage is for the checksums to find
    return db


def format_of(db: sqlite3.Connection, path: Path) -> int:
    """The journal's format, or 0 for an empty file. Another program's file is refused, untouched."""
    refusal = f"{path} cannot be read (it is not a streamflow journal); move it away or choose another journal"
    try:
        application, version, pages = (
            int(db.execute(f"PRAGMA {name}").fetchone()[0]) for name in ("application_id", "user_version", "page_count")
        )
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_NOTADB:
            raise ConflictError(refusal) from None
        raise
    if pages and (application != _APPLICATION or version < 1):
        raise ConflictError(refusal)
    if version > VERSION:
        raise ConflictError(f"{path} has format {version}, which needs a newer streamflow")
    return version


def create_tables(db: sqlite3.Connection) -> None:
    db.execute("PRAGMA page_size = 16384")
    with transaction(db):
        db.execute(f"PRAGMA application_id = {_APPLICATION}")
        db.execute(f"PRAGMA user_version = {VERSION}")
        for table, columns in TABLES.items():
            db.execute(f"CREATE TABLE {table} ({columns})")
        db.execute("CREATE INDEX calls_by_log ON calls (log)")


@contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    """Like `with db`, but also for statements that change tables, which would otherwise commit by themselves."""
    with db:
        if not db.in_transaction:
            db.execute("BEGIN")
        yield


def is_damage(error: BaseException) -> bool:
    """Whether `error` is about what the file holds, and not about the disk, its permissions or its locks."""
    return isinstance(error, DamageError) or type(error) in (sqlite3.DatabaseError, sqlite3.IntegrityError)


def insert(db: sqlite3.Connection, table: str, rows: Sequence[Cells]) -> None:
    """Insert `rows` in order, replacing any that have the same key."""
    done, most_cells = 0, db.getlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER)  # only 999 before SQLite 3.32
    for chunk in _CHUNKS:
        while len(rows) - done >= chunk and chunk * len(rows[0]) <= most_cells:
            columns = [_bindable(column) for column in zip(*rows[done : done + chunk], strict=True)]
            marks = ",".join("NULL" if column is None else "?" for column in columns)
            cells = list(chain.from_iterable(zip(*filter(None, columns), strict=True)))
            db.execute(f"INSERT OR REPLACE INTO {table} VALUES {','.join([f'({marks})'] * chunk)}", cells)
            done += chunk


def _bindable(column: Cells) -> Iterable[Any] | None:
    """sqlite3 looks for an adapter for each None and each bytes that it binds, which doubles the cost of an insert."""
    if column[0] is None:
        return None if column.count(None) == len(column) else column
    if type(column[0]) is bytes and set(map(type, column)) == {bytes} and max(map(len, column)) < _CHEAP_TO_COPY:
        return map(bytearray, column)
    return column
