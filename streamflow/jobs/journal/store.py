"""Reading a journal, also while its job runs, and writing it. Everything here blocks.

What is read is checked against its checksum. Each method that writes is at most one transaction.
"""

import shutil
import sqlite3
import sys
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import astuple, replace

from streamflow.atomic import beside
from streamflow.errors import ConflictError
from streamflow.jobs.budget import Spend
from streamflow.jobs.files import SQLITE_SUFFIXES
from streamflow.jobs.journal.database import connect, format_of, insert, is_damage, transaction
from streamflow.jobs.journal.rebuild import view_as_format_2
from streamflow.jobs.journal.schema import (
    LINE_END,
    TABLES,
    Cells,
    DamageError,
    JobNote,
    Place,
    Status,
    answer_checksum,
    error_line,
    is_sound,
    is_sound_answer,
    output_line,
    read_place,
    sealed,
    split_answer,
)

T = TypeVar("T")
END = 2**62
_pack = msgspec.msgpack.Encoder().encode  # the quickest measure of a row
_PAGE_ROWS, _PAGE_BYTES = 1024, 2**21
_KEPT_ROWS, _KEPT_BYTES = 8192, 2**23
_OF_ONE_JOB = ("notes", "places", "shelf", "left_out")  # the tables that --overwrite sets aside


class JournalReader:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db

    def note(self, name: str, kind: type[T]) -> T | None:
        # All are checked, since a note whose name is damaged would otherwise seem not to exist.
        notes = self.db.execute("SELECT * FROM notes").fetchall()
        if not all(map(is_sound, notes)):
            raise DamageError("the job's settings or spend do not match their checksum")
        return next((msgspec.json.decode(value, type=kind) for each, value, _ in notes if each == name), None)

    @property
    def job(self) -> JobNote | None:
        """None until the job has read its first prompt."""
        return self.note("job", JobNote)

    @property
    def spend(self) -> Spend:
        """What the job has used over all of its runs, failed and rejected rows included."""
        return self.note("spend", Spend) or Spend()

    def counts(self) -> Counter[Status]:
        """How many rows have each status. Rows of which nothing is saved are not here."""
        return Counter(Status(place.status) for place, _ in self.places())

    def places(
        self, start: int = 0, stop: int = END, *, results: bool = False, where: str = "1"
    ) -> Iterator[tuple[Place, bytes]]:
        """The rows with an index from `start` up to `stop`, in order, and if asked for, their accepted records."""
        # With "AND 0" in its condition, SQLite would scan all of the answers for each place.
        query = f"""SELECT place.*, id, body, answers.checksum FROM {self._places} AS place
                    LEFT JOIN answers ON id = {"result" if results else "NULL"}
                    WHERE position >= ? AND position < ? AND ({where}) ORDER BY position"""
        while page := self._page(query, start, stop):
            for stored in page:
                place = read_place(stored[:-3])
                if place.position < start:
                    raise DamageError("its rows are out of order")
                start = place.position + 1
                if not results or place.result is None:
                    yield place, b""
                elif is_sound_answer(stored[-3:]):
                    yield place, stored[-2]
                else:
                    raise DamageError(f"the answer of row {place.position} does not match its checksum")

    def accepted_lines(self, start: int = 0, stop: int = END) -> Iterator[bytes]:
        """The dataset's lines with an index from `start` up to `stop`, in order, each with its newline.

        If the job also judges rows in input order, those that it has not come to are not yet accepted.
        """
        if (job := self.job) is None:
            return
        if not job.finished and job.filtered_upto is not None:
            stop = min(stop, job.filtered_upto)
        ending = job.shard.ending if job.finished and job.shard else LINE_END
        query = f"SELECT part FROM {self._left_out} WHERE position = ?"
        any_left_out = self.db.execute(f"SELECT 1 FROM {self._left_out} LIMIT 1").fetchall()
        for place, result in self.places(start, stop, results=True):
            left_out = self.db.execute(query, (place.position,)).fetchall() if any_left_out else ()
            for part, record in enumerate(split_answer(result)):
                if (part,) not in left_out:
                    yield output_line(place, job.samples, record, ending)

    def error_lines(self, start: int = 0, stop: int = END) -> Iterator[bytes]:
        """The lines of OUT.errors, likewise."""
        if (job := self.job) is None:
            return
        filtered = END if job.finished or job.filtered_upto is None else job.filtered_upto
        dropped = f"FROM {self._left_out} AS dropped WHERE dropped.problem NOT NULL AND dropped.position ="
        where = f"problem NOT NULL OR EXISTS (SELECT 1 {dropped} place.position)"
        for place, _ in self.places(start, stop, where=where):
            problems = split_answer(place.problem or b"")
            if place.result is not None and place.position < filtered:
                found = self.db.execute(f"SELECT problem {dropped} ? ORDER BY part", (place.position,))
                problems += [problem for (problem,) in found]
            for problem in problems:
                yield error_line(place, job.source, problem)

    def cells(self) -> Iterator[tuple[int, bytes]]:
        """Each row's index and `Prompt.cells`, in order, for the rows that have them."""
        return ((place.position, place.cells) for place, _ in self.places() if place.cells is not None)

    def answer(self, answer: int) -> bytes:
        found = self.db.execute("SELECT * FROM answers WHERE id = ?", (answer,)).fetchall()
        if not (found and is_sound_answer(found[0])):
            raise DamageError("an answer does not match its checksum")
        return bytes(found[0][1])

    def calls(self, logs: list[int]) -> defaultdict[int, dict[bytes, bytes]]:
        """The saved calls in each of these logs. A damaged call is left out, and so is bought again."""
        query = "SELECT * FROM calls WHERE log IN (SELECT value FROM json_each(?)) ORDER BY log, rowid"
        calls: defaultdict[int, dict[bytes, bytes]] = defaultdict(dict)
        for log, key, value, _ in filter(is_sound, self.db.execute(query, (str(logs),))):
            if value is None:
                calls[log].pop(key, None)
            else:
                calls[log][key] = value
        return calls

    @property
    def _places(self) -> str:
        return "places"

    @property
    def _left_out(self) -> str:
        return "left_out"

    def _page(self, query: str, start: int, stop: int) -> list[Cells]:
        page, size = [], 0
        with closing(self.db.execute(query, (start, stop))) as found:
            for stored in found:
                page.append(stored)
                size += len(_pack(stored[:-2])) + sys.getsizeof(stored[-2])  # the answer, which may be long
                if len(page) == _PAGE_ROWS or size > _PAGE_BYTES:
                    break
        return page


class _Snapshot(JournalReader):
    """Reads a private copy of the places, made at their first use. Answers never change, so they need no copy."""

    @cached_property
    def _places(self) -> str:
        self.db.executescript(f"""
            BEGIN;
            CREATE TEMP TABLE held_places ({TABLES["places"]});
            CREATE TEMP TABLE held_left_out ({TABLES["left_out"]});
            INSERT INTO held_places SELECT * FROM places;
            INSERT INTO held_left_out SELECT * FROM left_out;
            COMMIT;
        """)
        return "held_places"

    @property
    def _left_out(self) -> str:
        return self._places.replace("places", "left_out")

    @cached_property
    def job(self) -> JobNote | None:
        return self.note("job", JobNote)


@contextmanager
def read_journal(path: Path) -> Iterator[JournalReader]:
    """A view of a journal of any format. It shows the rows as they stood when it first read one."""
    with ExitStack() as stack:
        try:
            db = stack.enter_context(closing(connect(path)))
            try:
                version = format_of(db, path)
            except sqlite3.OperationalError:
                # After a kill, SQLite must write before it can read, which a read-only folder does not allow.
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                for suffix in ("", *SQLITE_SUFFIXES):
                    if (file := beside(path.resolve(), suffix)).exists():
                        shutil.copyfile(file, folder / f"journal{suffix}")
                db = stack.enter_context(closing(connect(folder / "journal")))
                version = format_of(db, path)
            if version == 0:
                raise ConflictError(f"{path} is empty: its job has not begun")
            if version == 1:
                view_as_format_2(db)
            yield _Snapshot(db)
        except (DamageError, sqlite3.Error) as error:
            if is_damage(error):
                advice = "Restore a copy, or run its job again, which keeps every sound row"
                raise ConflictError(f"{path} is damaged ({error}). {advice}") from None
            raise ConflictError(f"{path} cannot be read: {error}") from None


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


class RowCount(NamedTuple):
    """How many saved rows have one status, and were made and judged by the same versions."""

    status: int
    made: int
    judged: int
    shelved: bool
    rows: int


class Store(JournalReader):
    def __init__(self, db: sqlite3.Connection) -> None:
        super().__init__(db)
        # The latest places, which the output wants next. To read them back costs as much as a commit.
        self._kept: dict[int, tuple[Place, bytes]] = {}

    def last_answer(self) -> int:
        return self._number("SELECT max(id) FROM answers")

    def last_log(self) -> int:
        return self._number("SELECT max(log) FROM calls")

    def row_counts(self) -> list[RowCount]:
        query = """SELECT status, made, judged, 0, count(*) FROM places GROUP BY 1, 2, 3
                   UNION ALL SELECT status, made, judged, 1, count(*) FROM shelf GROUP BY 1, 2, 3"""
        return [RowCount(*found) for found in self.db.execute(query)]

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
        self._kept |= group.places
        if len(self._kept) > _KEPT_ROWS or sum(map(len, map(itemgetter(1), self._kept.values()))) > _KEPT_BYTES:
            self._kept = {}

    def ended(self, positions: range) -> Iterator[tuple[Place, bytes]]:
        """These rows, all of which have ended, with their accepted records."""
        stored: Iterator[tuple[Place, bytes]] | None = None
        for position in positions:
            if entry := self._kept.pop(position, None):
                stored = None
            else:
                if stored is None:
                    stop = min((each for each in self._kept if each > position), default=positions.stop)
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
