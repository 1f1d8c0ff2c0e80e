"""Writing a journal. Everything here blocks, and each method is at most one transaction."""

import sqlite3
from collections.abc import Iterator
from operator import itemgetter
from typing import NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from streamflow.jobs.journal.database import insert, transaction
from streamflow.jobs.journal.reader import JournalReader
from streamflow.jobs.journal.schema import TABLES, Cells, DamageError, JobNote, Place, Status, answer_checksum, sealed

_KEPT_BYTES = 2**22
_OF_ONE_JOB = ("notes", "places", "shelf", "left_out")  # the tables that --overwrite sets aside


class Group(Struct):
    """What is committed together. `places` are by position, so that a later status replaces an earlier one.

    Each place comes with its accepted records. `erases` is the `JobNote.replaces` of a job that now has an answer.
    """

    answers: list[tuple[int, bytes]] = []
    calls: list[tuple[int, bytes, bytes | None]] = []
    places: dict[int, tuple[Place, bytes]] = {}
    spans: list[tuple[int, int, bytes]] = []
    notes: dict[str, bytes] = {}
    erases: tuple[int, int] | None = None

    def followed_by(self, later: "Group") -> "Group":
        return Group(
            answers=self.answers + later.answers,
            calls=self.calls + later.calls,
            places=self.places | later.places,
            spans=self.spans + later.spans,
            notes=self.notes | later.notes,
            erases=self.erases or later.erases,
        )


class Holdings(NamedTuple):
    """How many saved rows have one status, and were made and judged by the same versions."""

    status: int
    made: int
    judged: int
    shelved: bool
    rows: int


class Store(JournalReader):
    def __init__(self, db: sqlite3.Connection) -> None:
        super().__init__(db)
        # The places of the last two commits, which the output wants next. To read them back costs as much as a commit.
        self._latest: dict[int, tuple[Place, bytes]] = {}
        self._earlier: dict[int, tuple[Place, bytes]] = {}

    def last_answer(self) -> int:
        return self._number("SELECT max(id) FROM answers")

    def last_log(self) -> int:
        return self._number("SELECT max(log) FROM calls")

    def holdings(self) -> list[Holdings]:
        query = """SELECT status, made, judged, 0, count(*) FROM places GROUP BY 1, 2, 3
                   UNION ALL SELECT status, made, judged, 1, count(*) FROM shelf GROUP BY 1, 2, 3"""
        return [Holdings(*found) for found in self.db.execute(query)]

    def rows_without_calls(self, version: int, *, any_length: bool) -> int:
        """How many answers of this version have no saved calls. One of a single reply can stand in for its call."""
        query = """SELECT count(*) FROM places JOIN answers ON id = answer
                    WHERE made = ?3 AND calls IS NULL AND (?1 OR
                        length(CAST(body AS TEXT)) - length(replace(CAST(body AS TEXT), ?2, '')) > length(?2))"""
        return self._number(query, any_length, '"role":"assistant"', version)

    def finished_spans(self, made: set[int], judged: set[int]) -> dict[int, tuple[int, bytes, int]]:
        """By its start, the stop, digest and rejected rows of each span whose rows all have verdicts that stand."""
        # One sum counts both: the rows that stand in its high half, and the rejected ones among them in its low half.
        query = f"""SELECT start, stop, digest, (
                        SELECT sum({2**32} + (status = {Status.REJECTED:d})) FROM places NOT INDEXED
                        WHERE position >= start AND position < stop AND parts IS NULL
                            AND +status BETWEEN {Status.ACCEPTED:d} AND {Status.REJECTED:d}
                            AND +made IN ({str([*made])[1:-1]}) AND +judged IN ({str([*judged])[1:-1]})
                    ) FROM spans"""
        spans = self.db.execute(query).fetchall()
        return {
            start: (stop, digest, counts % 2**32)
            for start, stop, digest, counts in spans
            if counts and start + counts // 2**32 == stop
        }

    def begin(self, notes: dict[str, bytes], *, set_aside: bool) -> None:
        """`set_aside` starts another job, and keeps the one before it, or the one that that had set aside."""
        with transaction(self.db):
            if set_aside:
                keeps_one = self._number("SELECT count(*) FROM sqlite_master WHERE name = 'replaced_notes'")
                for table in _OF_ONE_JOB:
                    self.db.execute(
                        f"DROP TABLE {table}" if keeps_one else f"ALTER TABLE {table} RENAME TO replaced_{table}"
                    )
                    self.db.execute(f"CREATE TABLE {table} ({TABLES[table]})")
                self.db.execute("DELETE FROM spans")
            self._write_notes(notes)

    def restore_replaced(self, present: JobNote) -> None:
        """Bring back the job that `present`, which has no answer, set aside."""
        with transaction(self.db):
            for table in _OF_ONE_JOB:
                self.db.execute(f"DROP TABLE {table}")
                self.db.execute(f"ALTER TABLE replaced_{table} RENAME TO {table}")
            self.db.execute("DELETE FROM spans")
            if (old := self.job) is not None:
                note = replace(old, finished=old.finished and not present.finished, call_logs=present.call_logs)
                self._write_notes({"job": msgspec.json.encode(replace(note, outputs=old.outputs + present.outputs))})

    def commit(self, group: Group) -> None:
        with transaction(self.db):
            if group.erases is not None:
                for table in _OF_ONE_JOB:
                    self.db.execute(f"DROP TABLE IF EXISTS replaced_{table}")
                self.db.execute("DELETE FROM answers WHERE id <= ?", group.erases[:1])
                self.db.execute("DELETE FROM calls WHERE log <= ?", group.erases[1:])
            insert(self.db, "answers", [(each, body, answer_checksum(each, body)) for each, body in group.answers])
            insert(self.db, "calls", [sealed(call) for call in group.calls])
            insert(self.db, "places", [sealed(astuple(group.places[each][0])) for each in sorted(group.places)])
            insert(self.db, "spans", group.spans)
            self._write_notes(group.notes)
        is_small = sum(map(len, map(itemgetter(1), group.places.values()))) < _KEPT_BYTES
        self._earlier, self._latest = (self._latest, dict(group.places)) if is_small else ({}, {})

    def ended(self, positions: range) -> Iterator[tuple[Place, bytes]]:
        """These rows, all of which have ended, with their accepted records."""
        stored: Iterator[tuple[Place, bytes]] | None = None
        latest, earlier = self._latest, self._earlier
        for position in positions:
            if entry := latest.pop(position, None) or earlier.pop(position, None):
                stored = None
            else:
                if stored is None:
                    stop = min((each for each in (*latest, *earlier) if each > position), default=positions.stop)
                    stored = self.places(position, min(stop, positions.stop), results=True)
                if (entry := next(stored, None)) is None or entry[0].position != position:
                    raise DamageError(f"row {position} is missing")
            yield entry

    def leave_out(self, start: int, stop: int, records: list[Cells]) -> None:
        """Say which accepted records of these rows are not in the dataset, in place of what an earlier run said."""
        within = "FROM left_out WHERE position >= ? AND position < ?"
        if records or self._number(f"SELECT count(*) {within}", start, stop):
            with self.db:
                self.db.execute(f"DELETE {within}", (start, stop))
                insert(self.db, "left_out", records)

    def _write_notes(self, notes: dict[str, bytes]) -> None:
        insert(self.db, "notes", [sealed(note) for note in notes.items()])

    def _number(self, query: str, *values: object) -> int:
        return int(self.db.execute(query, values).fetchall()[0][0] or 0)
