"""Reading a journal, also while its job runs. Everything here blocks, and checks what it reads against its checksum."""

import shutil
import sqlite3
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import msgspec

from streamflow.atomic import beside
from streamflow.errors import ConflictError
from streamflow.jobs.budget import Spend
from streamflow.jobs.files import SQLITE_SUFFIXES
from streamflow.jobs.journal.database import connect, format_of, is_damage
from streamflow.jobs.journal.rebuild import view_as_format_2
from streamflow.jobs.journal.schema import (
    LINE_END,
    TABLES,
    Cells,
    DamageError,
    JobNote,
    Place,
    Status,
    error_line,
    is_sound,
    is_sound_answer,
    output_line,
    read_place,
    split_answer,
)

T = TypeVar("T")
END = 2**62
_pack = msgspec.msgpack.Encoder().encode  # the quickest measure of a row
_PAGE_ROWS, _PAGE_BYTES = 1024, 2**21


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
                size += len(_pack(stored))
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
