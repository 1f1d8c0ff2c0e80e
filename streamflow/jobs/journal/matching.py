"""Finds what the journal already holds for each row of the input. Everything here blocks.

Rows are matched by position for as long as that works. At the first row that differs or is missing, the places from
there on go to the shelf, which is then indexed by what was asked. Equal prompts take their answers in their old order.
"""

import sqlite3
from hashlib import blake2b

import msgspec
from msgspec import Struct

from streamflow.jobs.journal.format import Status
from streamflow.jobs.rows import Row

_OUTCOME = "status, answer, result, problem"
_GENERATION = 2**40  # more than any position: the places shelved last sort first


class Saved(Struct, frozen=True, gc=False):
    """What the journal holds for a row. `body` is its answer, if that may have to be judged again."""

    status: int
    answer: int | None
    body: bytes | None


class Matcher:
    """`by_metadata` says that a row with other metadata is another row."""

    def __init__(self, db: sqlite3.Connection, by_metadata: bool) -> None:
        self._db = db
        self._by_metadata = by_metadata
        self.judges = False  # set if validators, which can read a row's metadata, judge it anew when that changes
        self._next = 0
        self._shelved: int | None = None  # None while positions still match

    @property
    def exhausted(self) -> bool:
        """Whether every later row is new."""
        return self._shelved == 0

    def match(self, rows: list[Row]) -> list[Saved | None]:
        """Put each saved row in its present place. `rows` must follow on from those of the last call."""
        with self._db:
            found = self._in_place(rows) if self._shelved is None else []
            if len(found) < len(rows) and self._shelved is None:
                self._index_shelf()
            return found + [self._from_shelf(row) for row in rows[len(found) :]]

    def shelve(self, start: int) -> None:
        """Set aside the places from `start` on. The next commit makes it last."""
        (lowest,) = self._db.execute("SELECT coalesce(min(id), 0) FROM shelf").fetchone()
        self._db.execute(
            f"INSERT INTO shelf SELECT position + ?, NULL, digest, input, {_OUTCOME} FROM places WHERE position >= ?",
            (lowest - _GENERATION, start),
        )
        self._db.execute("DELETE FROM places WHERE position >= ?", (start,))

    def _in_place(self, rows: list[Row]) -> list[Saved | None]:
        query = """SELECT position, digest, line, sample, input, status, answer FROM places
                   WHERE position >= ? ORDER BY position LIMIT ?"""
        places = self._db.execute(query, (self._next, len(rows))).fetchall()
        found: list[Saved | None] = []
        for row, (position, digest, line, sample, was_given, status, answer) in zip(rows, places, strict=False):
            if position != row.index or digest != row.key:
                break
            given = row.given
            if given != was_given and self._key(digest, given) != self._key(digest, was_given):
                break
            if given != was_given or line != row.prompt.line or sample != row.sample:
                update = "UPDATE places SET line = ?, sample = ?, input = ? WHERE position = ?"
                self._db.execute(update, (row.prompt.line, row.sample, given, position))
            found.append(self._saved(row, status, answer, was_given))
            self._next = position + 1
        return found

    def _index_shelf(self) -> None:
        self.shelve(self._next)
        self._db.create_function("key_of", 2, self._key, deterministic=True)
        self._db.execute("DROP INDEX IF EXISTS shelf_keys")
        self._shelved = self._db.execute("UPDATE shelf SET key = key_of(digest, input)").rowcount
        self._db.execute("CREATE INDEX shelf_keys ON shelf (key)")

    def _from_shelf(self, row: Row) -> Saved | None:
        if not self._shelved:
            return None
        given = row.given
        query = f"SELECT id, input, {_OUTCOME} FROM shelf WHERE key = ? ORDER BY id LIMIT 1"
        found = self._db.execute(query, (self._key(row.key, given),)).fetchone()
        if found is None:
            return None
        shelved, was_given, status, answer, *rest = found
        place = (row.index, row.prompt.line, row.sample, row.key, given, status, answer, *rest)
        self._db.execute("INSERT INTO places VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", place)
        self._db.execute("DELETE FROM shelf WHERE id = ?", (shelved,))
        self._shelved -= 1
        return self._saved(row, status, answer, was_given)

    def _saved(self, row: Row, status: int, answer: int | None, was_given: bytes) -> Saved:
        if self.judges and answer is not None and row.given != was_given:
            status = Status.ANSWERED
            update = "UPDATE places SET status = ?, result = NULL, problem = NULL WHERE position = ?"
            self._db.execute(update, (status, row.index))
        if answer is None or status not in (Status.ANSWERED, Status.FAILED):
            return Saved(status, answer, None)
        return Saved(status, answer, self._db.execute("SELECT body FROM answers WHERE id = ?", (answer,)).fetchone()[0])

    def _key(self, digest: bytes, given: bytes) -> bytes:
        if not self._by_metadata:
            return digest
        in_any_order = msgspec.json.encode(msgspec.json.decode(given), order="sorted")
        return blake2b(digest + in_any_order, digest_size=16).digest()
