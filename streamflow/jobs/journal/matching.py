"""Finds what the journal already holds for each row of the input. Everything here blocks.

Rows are matched by position for as long as that works. At the first row that differs or is missing, the places from
there on go to the shelf, which is then indexed by what was asked. Equal prompts take their answers in their old order.
"""

import sqlite3
from hashlib import blake2b

import msgspec
from msgspec import Struct

from streamflow.jobs.journal.bulk import insert
from streamflow.jobs.journal.schema import Status
from streamflow.jobs.rows import Row

_KEPT = "digest, input, status, answer, result, problem"
_GENERATION = 2**40  # more than any position: the places shelved last sort first

# Inserting a row into `wanted` moves the first shelved place with its key, if there is one, to its position. The index
# is temporary, since its pages change at random and the journal would write out each one.
_FIRST = "(SELECT min(id) FROM keys WHERE key = new.key)"
_INDEX = f"""
PRAGMA temp.journal_mode = OFF;
CREATE TEMP TABLE keys (key BLOB, id INTEGER, PRIMARY KEY (key, id)) WITHOUT ROWID;
CREATE TEMP VIEW wanted (key, position, line, sample) AS VALUES (NULL, NULL, NULL, NULL);
CREATE TEMP TRIGGER restore INSTEAD OF INSERT ON wanted BEGIN
    INSERT INTO places SELECT new.position, new.line, new.sample, {_KEPT} FROM shelf WHERE id = {_FIRST};
    DELETE FROM shelf WHERE id = {_FIRST};
    DELETE FROM keys WHERE key = new.key AND id = {_FIRST};
END;
"""

Place = tuple[int, int, int | None, bytes, bytes, int, int | None]
"""A row's position, line, sample, digest, input, status and answer."""


class Saved(Struct, frozen=True, gc=False):
    """What the journal holds for a row: how it ended, and the id of its answer if it has one."""

    status: int
    answer: int | None


class Matcher:
    """`by_metadata` says that a row with other metadata is another row."""

    def __init__(self, db: sqlite3.Connection, by_metadata: bool) -> None:
        self._db = db
        self._by_metadata = by_metadata
        self._judges = False
        self._next = 0
        self._shelved: int | None = None  # None while positions still match

    @property
    def exhausted(self) -> bool:
        """Whether every later row is new."""
        return self._shelved == 0

    def rejudge_edited_rows(self) -> None:
        """Have a saved answer judged again if its row's columns have changed, since validators can read them."""
        self._judges = True

    def match(self, rows: list[Row]) -> list[Saved | None]:
        """Put each saved row in its present place. `rows` must follow on from those of the last call."""
        with self._db:
            found = self._in_place(rows) if self._shelved is None else []
            return found + self._from_shelf(rest) if (rest := rows[len(found) :]) else found

    def shelve(self, start: int) -> None:
        """Set aside the places from `start` on. The next commit makes it last."""
        (lowest,) = self._db.execute("SELECT coalesce(min(id), 0) FROM shelf").fetchone()
        self._db.execute(
            f"INSERT INTO shelf (id, {_KEPT}) SELECT position + ?, {_KEPT} FROM places WHERE position >= ?",
            (lowest - _GENERATION, start),
        )
        self._db.execute("DELETE FROM places WHERE position >= ?", (start,))

    def _in_place(self, rows: list[Row]) -> list[Saved | None]:
        """The first of `rows`, for as long as each is where it was."""
        found: list[Saved | None] = []
        for row, place in zip(rows, self._places(self._next, len(rows)), strict=False):
            position, _, _, digest, given, _, _ = place
            if position != row.index or digest != row.key:
                break
            if given != row.metadata_json and self._key(digest, given) != self._key(digest, row.metadata_json):
                break
            found.append(self._saved(row, place))
            self._next = position + 1
        return found

    def _from_shelf(self, rows: list[Row]) -> list[Saved | None]:
        if self._shelved is None:
            self._shelved = self._index_shelf()
        wanted = [(self._key(row.key, row.metadata_json), row.index, row.prompt.line, row.sample) for row in rows]
        insert(self._db, "wanted", wanted)
        places = {place[0]: place for place in self._places(rows[0].index, len(rows))}
        self._shelved -= len(places)
        return [self._saved(row, places[row.index]) if row.index in places else None for row in rows]

    def _index_shelf(self) -> int:
        """Shelve the places that are left, and return how many the shelf holds."""
        self._db.executescript(_INDEX)
        self.shelve(self._next)
        self._db.create_function("key_of", 2, self._key, deterministic=True)
        key = "key_of(digest, input)" if self._by_metadata else "digest"
        return self._db.execute(f"INSERT INTO keys SELECT {key}, id FROM shelf ORDER BY 1, 2").rowcount

    def _places(self, start: int, count: int) -> list[Place]:
        query = """SELECT position, line, sample, digest, input, status, answer FROM places
                   WHERE position >= ? ORDER BY position LIMIT ?"""
        return self._db.execute(query, (start, count)).fetchall()

    def _saved(self, row: Row, place: Place) -> Saved:
        """What `place` holds, once it is up to date with the input."""
        position, line, sample, _, given, status, answer = place
        if given != row.metadata_json or line != row.prompt.line or sample != row.sample:
            update = "UPDATE places SET line = ?, sample = ?, input = ? WHERE position = ?"
            self._db.execute(update, (row.prompt.line, row.sample, row.metadata_json, position))
            if self._judges and answer is not None and given != row.metadata_json:
                status = Status.ANSWERED
                update = "UPDATE places SET status = ?, result = NULL, problem = NULL WHERE position = ?"
                self._db.execute(update, (status, position))
        return Saved(status, answer)

    def _key(self, digest: bytes, given: bytes) -> bytes:
        if not self._by_metadata:
            return digest
        in_any_order = msgspec.json.encode(msgspec.json.decode(given), order="sorted")
        return blake2b(digest + in_any_order, digest_size=16).digest()
