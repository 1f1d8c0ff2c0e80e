"""How far a job has come, and how it ended."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct, field

from streamflow.errors import ConfigError, StreamflowError
from streamflow.jobs.rows import Outcome
from streamflow.jobs.tables.formats import TableReport
from streamflow.llm.replay import CallCounts
from streamflow.llm.usage import Usage

if TYPE_CHECKING:
    import pyarrow


class BatchProgress(Struct, frozen=True):
    """A batch that is out. `state` is the service's own word, or else uploading, unconfirmed or downloading."""

    name: str
    state: str
    requests: int
    done: int


class SlowTool(Struct, frozen=True):
    """A call of the tool `name` that has been running for `seconds`. `row` is its row's place in the input."""

    name: str
    row: str
    seconds: float


class Tally:
    """A job's live counts. Rows that were read and have no verdict yet are pending."""

    def __init__(self) -> None:
        self.read = self.scheduled = self.completed = self.written = self.rejected = self.failed = 0
        self._changed = asyncio.Event()
        self._follower: Callable[[], None] | None = None

    def follow(self, follower: Callable[[], None]) -> None:
        """Call `follower()` whenever a count changes."""
        self._follower = follower

    def count_saved(self, rows: int, written: int, rejected: int, failed: int) -> None:
        """Count rows that earlier runs finished."""
        self.read += rows
        self.written += written
        self.rejected += rejected
        self.failed += failed
        self._note_change()

    def count_admitted(self) -> None:
        self.read += 1
        self.scheduled += 1
        self._note_change()

    def count_outcome(self, outcome: Outcome) -> None:
        self.completed += 1
        if outcome.status == "failed":
            self.failed += 1
        else:
            for each in outcome.parts or (outcome,):
                if each.status == "accepted":
                    self.written += 1
                else:
                    self.rejected += 1
        self._note_change()

    def count_left_out(self, duplicates: int, surplus: int) -> None:
        """Count accepted records that the output left out, as duplicates or as more than the target."""
        self.written -= duplicates + surplus
        self.rejected += duplicates
        self._note_change()

    async def wait_for_change(self) -> None:
        """Return when a count has changed."""
        self._changed.clear()
        await self._changed.wait()

    def _note_change(self) -> None:
        self._changed.set()
        if self._follower is not None:
            self._follower()


class Progress(Struct, frozen=True):
    """A snapshot of a running job.

    `read`, `written`, `rejected` and `failed` count all rows so far, those that earlier runs finished too; for a
    pipeline that yields, `written` and `rejected` count what it yields. `scheduled` and `completed` count this run's
    own rows, `calls` its model calls, and `masked` its answers from which a secret was removed. `total` may be an
    estimate. `pace` says what the job is waiting for, and `slow_tool` is a tool call that may have hung. `held_usd`
    counts against the budget beside what was billed: it is the worst cost of requests that were lost, as to a kill.
    `reading` is a line that says which of the input's columns are used.
    """

    read: int
    scheduled: int
    completed: int
    written: int
    rejected: int
    failed: int
    running: int
    total: int | None
    usage: Usage
    seconds: float
    pace: str | None
    retries: int
    throttled: int
    batches: tuple[BatchProgress, ...] = ()
    calls: CallCounts = field(default_factory=CallCounts)
    held_usd: float = 0.0
    reading: str | None = None
    slow_tool: SlowTool | None = None
    masked: int = 0

    @property
    def finished(self) -> int:
        """Rows that have ended, in this run or an earlier one."""
        return self.read - self.scheduled + self.completed


class JobResult(Struct, frozen=True):
    """A committed job. `records`, `rejected` and `failed` count rows, and `usage` covers all of the job's runs.

    `output_path` is None for stdout, and `errors_path` is None if every row was accepted. `calls` counts this run's
    model calls, as `replayed` or `bought`. If the output is a table, `table_report` counts the cells that differ from
    the exact results.
    """

    job_id: str
    output_path: Path | None
    errors_path: Path | None
    records: int
    rejected: int
    failed: int
    usage: Usage
    calls: CallCounts = field(default_factory=CallCounts)
    journal_path: Path | None = None
    table_report: TableReport | None = None

    def table(self) -> "pyarrow.Table":
        """The input's columns beside the answers, exact, in Arrow. It reads the job's journal, and blocks."""
        from streamflow.jobs.journal.store import read_journal
        from streamflow.jobs.tables.write import Results, to_arrow

        if self.journal_path is None or not self.journal_path.is_file():
            raise ConfigError("a job's table is made from its journal, and there is none")
        with read_journal(self.journal_path) as journal:
            return to_arrow(Results.of(journal))


class IncompleteError(StreamflowError):
    """The dataset was written, but with fewer rows than were asked for. `result` has the counts."""

    code = "target_missed"

    def __init__(self, message: str, result: JobResult) -> None:
        super().__init__(message)
        self.result = result


class RowsFailedError(IncompleteError):
    """The dataset was written without the rows that failed."""

    code = "rows_failed"
