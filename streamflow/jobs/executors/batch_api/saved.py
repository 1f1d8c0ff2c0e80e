"""What the journal holds about batches: a note of those that are out, and a table of the unfinished rows.

The note is committed together with the job's spend, so that a batch is counted exactly once. A row is out only while
the note lists its batch. A trigger deletes its entry in the transaction that saves its outcome, so that no reply can
serve two rows. Requests are not stored, since their parameters may hold credentials: a paused row makes its own again.
"""

import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Literal

import msgspec
from msgspec import Struct

from streamflow.jobs.journal.database import insert
from streamflow.jobs.journal.reader import JournalReader
from streamflow.jobs.rows import Row
from streamflow.masking import mask_secrets
from streamflow.providers.prices import Price
from streamflow.wire.batches import Result

NOTE = "batches"
CHUNK = 256
"""Rows that go to the journal or come from it together. Those that come from it stop short at `CHUNK_BYTES`."""
CHUNK_BYTES = 2**21

# `position` is the row's index in this run, and NULL until the run has come to a row that asks the same.
_TABLE = """
CREATE TABLE IF NOT EXISTS batch_rows (
    id INTEGER PRIMARY KEY, position INTEGER, batch TEXT, line INTEGER, paid INTEGER NOT NULL DEFAULT 0, status INTEGER,
    request_id TEXT, key BLOB NOT NULL, input BLOB NOT NULL, row BLOB NOT NULL, paused BLOB, result BLOB
);
CREATE INDEX IF NOT EXISTS batch_positions ON batch_rows (position) WHERE position IS NOT NULL;
CREATE INDEX IF NOT EXISTS batch_keys ON batch_rows (key, input) WHERE position IS NULL;
CREATE TEMP TRIGGER IF NOT EXISTS batch_row_ended AFTER INSERT ON places BEGIN
    DELETE FROM batch_rows WHERE position = NEW.position;
END;
"""
_AMONG = "IN (SELECT value FROM json_each(?))"

Standing = Literal["waiting", "out", "ready"]
"""A row waits to be put in a batch, is out in one, or has a result that it has not read."""


class Batch(Struct):
    """`sent_at` is None while nothing can have been bought, and `id` is None until the service has confirmed it."""

    tag: str
    rows: int
    reserved: float
    price: Price | None
    sent_at: float | None = None
    file: str | None = None
    id: str | None = None
    state: str = "uploading"
    done: int = 0

    @property
    def name(self) -> str:
        return self.id or self.tag


class BatchNote(Struct):
    """The table's rows were asked with the job's settings number `settings`, in the format of the API `path`.

    `url` is where the last run sent them, without its secrets.
    """

    settings: int
    path: str
    url: str
    open: list[Batch] = []

    @property
    def sent(self) -> list[Batch]:
        return [batch for batch in self.open if batch.sent_at is not None]


class Entry(Struct, frozen=True):
    """An unfinished row. `paused` is None before its first step."""

    id: int
    row: Row
    paused: bytes | None
    result: Result | None


class Pause(Struct, frozen=True):
    """A row that needs a reply to `body`, which may cost `worst`. It is `paid` for if it has had one."""

    id: int
    paused: bytes
    paid: bool
    body: bytes
    worst: float


def read_note(journal: JournalReader) -> BatchNote | None:
    return journal.note(NOTE, BatchNote)


class Table:
    """The unfinished rows. Every method blocks, and is one transaction."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._unclaimed = self._last = 0

    def paid(self) -> int:
        """How many rows have a reply that was bought."""
        count: int = self._db.execute("SELECT count(*) FROM batch_rows WHERE paid OR status = 200").fetchone()[0]
        return count

    def prepare(self, out: Sequence[str], *, afresh: bool) -> None:
        """Begin a run, in which only the batches tagged `out` are. Rows that nothing was spent on start again."""
        self._db.executescript(_TABLE)
        with self._db:
            self._db.execute(f"UPDATE batch_rows SET batch = NULL WHERE batch NOT {_AMONG}", (_text(out),))
            self._db.execute(
                "DELETE FROM batch_rows WHERE ? OR (batch IS NULL AND status IS NULL AND NOT paid)", (afresh,)
            )
            self._db.execute("UPDATE batch_rows SET position = NULL WHERE position IS NOT NULL")
        self._unclaimed, self._last = self._db.execute(
            "SELECT count(*), coalesce(max(id), 0) FROM batch_rows"
        ).fetchone()

    def claim(self, rows: Sequence[Row], by_metadata: bool) -> list[tuple[int, Standing] | None]:
        """Give each row the entry that an earlier run left for one that asks the same, if there is one."""
        with self._db:
            return [self._claim(row, by_metadata) if self._unclaimed else None for row in rows]

    def add(self, rows: Sequence[Row]) -> range:
        """Make an entry for each row, and return their ids."""
        ids = range(self._last + 1, self._last + 1 + len(rows))
        values = [(each, row.index, row.key, _input(row), _encode(row)) for each, row in zip(ids, rows, strict=True)]
        with self._db:
            insert(self._db, "batch_rows (id, position, key, input, row)", values)
        self._last += len(rows)
        return ids

    def load(self, ids: Sequence[int]) -> list[Entry]:
        """The entries with the lowest of `ids`, until they fill `CHUNK_BYTES`."""
        query = f"SELECT id, row, paused, status, result, request_id FROM batch_rows WHERE id {_AMONG} ORDER BY id"
        entries, size = [], 0
        with closing(self._db.execute(query, (_text(ids),))) as found:
            for each, row, paused, status, body, request_id in found:
                result = None if status is None else Result(status, body, request_id)
                entries.append(Entry(each, _decode_row(row), paused, result))
                if (size := size + len(row) + len(paused or b"") + len(body or b"")) >= CHUNK_BYTES:
                    break
        return entries

    def pause(self, pauses: Sequence[Pause], batch: str | None = None, first_line: int = 0) -> None:
        """Save how far each row has come, in place of the result that it read, and put it in `batch`."""
        query = """UPDATE batch_rows SET batch = ?, line = ?, paused = ?, paid = paid OR ?, status = NULL, result = NULL
                   WHERE id = ?"""
        lines = enumerate(pauses, first_line)
        self._many(query, ((batch, line, bytearray(each.paused), int(each.paid), each.id) for line, each in lines))

    def store(self, batch: str, results: Iterable[tuple[int, Result]]) -> None:
        """Save results by their rows' ids, without any secret that they echo. Saving one again does no harm."""
        query = "UPDATE batch_rows SET status = ?, result = ?, request_id = ? WHERE id = ? AND batch = ?"
        self._many(query, ((*_masked(result), each, batch) for each, result in results))

    def at_lines(self, batch: str, lines: Sequence[int]) -> dict[int, int]:
        """The ids of the rows at those lines of a batch's file, by line."""
        query = f"SELECT line, id FROM batch_rows WHERE batch = ? AND line {_AMONG}"
        return dict(self._db.execute(query, (batch, _text(lines))))

    def release(self, batch: str) -> tuple[list[int], list[int]]:
        """Take the rows out of a batch. Returns the ids of this run's that are ready, and of those that wait again."""
        query = "SELECT id, status IS NULL FROM batch_rows WHERE batch = ? AND +position IS NOT NULL ORDER BY id"
        ids: tuple[list[int], list[int]] = ([], [])
        with self._db:
            for each, waits in self._db.execute(query, (batch,)):
                ids[waits].append(each)
            if self._unclaimed:  # only `claim` asks whether a row is out
                self._db.execute("UPDATE batch_rows SET batch = NULL WHERE batch = ? AND +position IS NULL", (batch,))
        return ids

    def _claim(self, row: Row, by_metadata: bool) -> tuple[int, Standing] | None:
        query = "SELECT id, batch, status FROM batch_rows INDEXED BY batch_keys WHERE position IS NULL AND key = ?"
        query, asked = (f"{query} AND input = ?", [row.key, _input(row)]) if by_metadata else (query, [row.key])
        if (found := self._db.execute(f"{query} LIMIT 1", asked).fetchone()) is None:
            return None
        each, batch, status = found
        update = "UPDATE batch_rows SET position = ?, input = ?, row = ? WHERE id = ?"
        self._db.execute(update, (row.index, _input(row), _encode(row), each))
        self._unclaimed -= 1
        return each, "out" if batch is not None else "waiting" if status is None else "ready"

    def _many(self, query: str, values: Iterable[tuple[object, ...]]) -> None:
        """Give blobs as bytearrays and truths as ints, which sqlite3 binds without looking for an adapter."""
        with self._db:
            self._db.executemany(query, values)


def _masked(result: Result) -> tuple[int, bytearray, str | None]:
    body = mask_secrets(result.body.decode(errors="surrogateescape"))
    request_id = result.request_id and mask_secrets(result.request_id)
    return result.status, bytearray(body, "utf-8", "surrogateescape"), request_id


def _input(row: Row) -> bytes:
    return msgspec.json.encode(row.prompt.metadata, order="sorted")


def _text(values: Sequence[object]) -> str:
    return _encode(values).decode()


_encode = msgspec.json.Encoder().encode
_decode_row = msgspec.json.Decoder(Row).decode
