"""Sorts the input's rows into those that earlier runs finished and those that this run must work on."""

from collections.abc import AsyncGenerator, AsyncIterable
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from streamflow.errors import ConflictError
from streamflow.jobs.journal.matching import Saved
from streamflow.jobs.journal.schema import PASSED, Status, decode_record
from streamflow.jobs.journal.writer import Journal
from streamflow.jobs.numbering import BATCH_BYTES, BATCH_ROWS, Numbering, PromptBatch
from streamflow.jobs.options import JobOptions
from streamflow.jobs.prompt import InputError
from streamflow.jobs.rows import Row


class Finished(Struct, frozen=True, gc=False):
    """Consecutive `rows` that need no work, the last just before index `upto`, with the verdicts of their records."""

    upto: int
    rows: int
    written: int
    rejected: int
    failed: int


class Scheduler:
    def __init__(self, journal: Journal, options: JobOptions) -> None:
        self._journal, self._numbering, self._known_rows = journal, Numbering(options), journal.note.rows
        # A job that stops at a failure could never get past one that it kept.
        self._retries = options.retry_failed or options.on_failure == "stop"

    async def plan(self, batches: AsyncIterable[PromptBatch]) -> AsyncGenerator[list[Row | Finished]]:
        """The input's rows in order, a few MB at a time. A row to work on carries what the journal holds for it."""
        journal = self._journal
        async for prompts in batches:
            remaining = self._numbering.rows(prompts)
            while rows := list(islice(remaining, BATCH_ROWS)):
                if journal.matcher.exhausted:
                    yield [*rows]
                    continue
                found = await journal.work(journal.matcher.match, rows)
                unread = (each.answer for each in found if each and each.answer and self._is_unfinished(each))
                bodies: dict[int, bytes] = {}
                steps: list[Row | Finished] = []
                for row, saved in zip(rows, found, strict=True):
                    if saved and saved.answer and self._is_unfinished(saved) and saved.answer not in bodies:
                        yield steps
                        steps, bodies = [], await journal.work(journal.store.bodies, unread, BATCH_BYTES)
                    steps.append(row if saved is None else self._step(row, saved, bodies))
                yield steps

    def end(self, *, may_be_shorter: bool) -> int:
        """Call it when the input has run out. Returns how many fewer rows it has than before."""
        journal, rows = self._journal, self._numbering.length
        if not rows:
            raise InputError("the input has no prompts")
        if rows < self._known_rows and not may_be_shorter:
            raise ConflictError(
                f"the input makes {rows:,} rows, but it made {self._known_rows:,} before, so the output was left "
                "as it is. If that is intended, pass --allow-changes"
            )
        journal.mark_input_ended(rows, self._numbering.shard(journal.note.settings[-1]))
        return max(0, self._known_rows - rows)

    def _is_unfinished(self, saved: Saved) -> bool:
        return saved.status == Status.ANSWERED or (saved.status == Status.FAILED and self._retries)

    def _step(self, row: Row, saved: Saved, bodies: dict[int, bytes]) -> Row | Finished:
        status = saved.status
        if not self._is_unfinished(saved):
            return Finished(row.index + 1, 1, status in PASSED, status == Status.REJECTED, status == Status.FAILED)
        record = None
        if saved.answer is not None:
            self._journal.offer(row.index, (saved.answer, bodies[saved.answer]))
            record = decode_record(bodies[saved.answer])
            record.metadata.update(row.position_metadata)
        return replace(row, saved_record=record, serial=None if status == Status.FAILED else row.serial)
