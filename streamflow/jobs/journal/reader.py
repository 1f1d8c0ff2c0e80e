"""Reading a journal, also while its job runs. Everything here blocks."""

import sqlite3
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypeVar

import msgspec

from streamflow.jobs.budget import Spend
from streamflow.jobs.journal.schema import JobNote, Status, connect, error_line, output_line

T = TypeVar("T")
END = 2**62


class JournalReader:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.db = db

    def note(self, name: str, kind: type[T]) -> T | None:
        found = self.db.execute("SELECT value FROM notes WHERE name = ?", (name,)).fetchone()
        return None if found is None else msgspec.json.decode(found[0], type=kind)

    @property
    def job(self) -> JobNote | None:
        """None until the job has read its first prompt."""
        return self.note("job", JobNote)

    @property
    def spend(self) -> Spend:
        """What the job has used over all of its runs, failed and rejected rows included."""
        return self.note("spend", Spend) or Spend()

    def counts(self) -> Counter[Status]:
        """How many rows have each status. Rows that have not finished are not here."""
        return Counter({Status(s): n for s, n in self.db.execute("SELECT status, count(*) FROM places GROUP BY 1")})

    def accepted_lines(self, start: int = 0, stop: int = END) -> Iterator[bytes]:
        """The dataset's lines with an index from `start` up to `stop`, in order, each with its newline."""
        query = """SELECT position, sample, input, body FROM places JOIN answers ON id = result
                   WHERE position >= ? AND position < ? AND status = ? ORDER BY position"""
        for place in self.db.execute(query, (start, stop, Status.ACCEPTED)):
            yield output_line(*place)

    def error_lines(self, start: int = 0, stop: int = END) -> Iterator[bytes]:
        """The lines of OUT.errors, likewise."""
        query = """SELECT position, line, input, status, problem FROM places
                   WHERE position >= ? AND position < ? AND problem IS NOT NULL ORDER BY position"""
        if job := self.job:
            for place in self.db.execute(query, (start, stop)):
                yield error_line(job.source, *place)


@contextmanager
def read_journal(path: Path) -> Iterator[JournalReader]:
    """A view of the journal as it stands now, which a running job does not change."""
    with closing(connect(path, writable=False)) as db:
        db.execute("BEGIN")
        yield JournalReader(db)
