"""Lets through the rows that the journal has not finished."""

from collections.abc import AsyncIterable, AsyncIterator, Callable, Sequence
from functools import partial
from itertools import islice

from msgspec.structs import replace

from streamflow.errors import ConflictError
from streamflow.flow import Flow
from streamflow.jobs.job import Job
from streamflow.jobs.journal.matching import Saved
from streamflow.jobs.journal.schema import PASSED, Status, decode_record
from streamflow.jobs.journal.writer import Answer
from streamflow.jobs.numbering import Encoded, Numbering, encoded
from streamflow.jobs.options import JobOptions
from streamflow.jobs.prompt import InputError, Prompt
from streamflow.jobs.rows import Row

# Prompts are looked up in the journal together, and a slow source's wait no longer than this for company.
_BATCH, _BATCH_BYTES, _BATCH_SECONDS = 1024, 2**21, 0.005
_BYTES_A_PROMPT = _BATCH_BYTES // _BATCH  # a longer one counts as several
_UNDECIDED = (Status.ANSWERED, Status.FAILED)


def schedule(job: Job | None = None) -> Callable[[AsyncIterable[Prompt]], Flow[Row]]:
    """Make rows of prompts, in order. It reads ahead a thousand prompts or two, or a few MB of long ones.

    With a job it applies `samples`, `shard` and `target`, skips finished rows, and pauses while the journal lags.
    """

    def stage(prompts: AsyncIterable[Prompt]) -> Flow[Row]:
        batches = Flow(prompts).map(encoded).batch(_BATCH, timeout=_BATCH_SECONDS, weigh=_weight)
        if job is None:
            return batches.pipe(_every_row)
        begun = batches.tap(lambda batch: job.begin(batch[0][0].source), name="read")
        return begun.pipe(partial(_unfinished_rows, job))

    return stage


def _weight(each: Encoded) -> int:
    _, asked, given = each
    return 1 + (len(asked) + len(given)) // _BYTES_A_PROMPT


async def _every_row(batches: AsyncIterable[list[Encoded]]) -> AsyncIterator[Row]:
    numbering = Numbering(JobOptions())
    async for prompts in batches:
        for row in numbering.rows(prompts):
            yield row


async def _unfinished_rows(job: Job, batches: AsyncIterable[list[Encoded]]) -> AsyncIterator[Row]:
    journal, tally, options = job.journal, job.tally, job.options
    numbering, known_length = Numbering(options), journal.note.rows
    journal.holds_output = options.shard is not None  # each line will name the whole input
    async for prompts in batches:
        remaining = numbering.rows(prompts)
        while rows := list(islice(remaining, _BATCH)):
            found = [None] * len(rows) if job.matcher.exhausted else await journal.work(job.matcher.match, rows)
            answers = _Answers(job, found)
            for row, saved in zip(rows, found, strict=True):
                if options.target is not None and await _target_reached(job, options.target):
                    return
                tally.read += 1
                if saved is not None and _count_if_finished(job, saved):
                    journal.horizon = row.index + 1
                    continue
                if journal.lagging:
                    await journal.keep_up()
                answer = None if saved is None else await answers.take(saved)
                journal.expect(row.index, answer)
                tally.scheduled += 1
                yield row if saved is None else _again(row, saved, answer)
    if not numbering.length:
        raise InputError("the input has no prompts")
    if numbering.length < known_length and not (options.allow_changes or options.overwrite):
        raise ConflictError(
            f"the input makes {numbering.length:,} rows, but it made {known_length:,} before, so the output was left "
            "as it is. If that is intended, pass --allow-changes"
        )
    journal.note.rows = journal.horizon = numbering.length
    if (shard := numbering.shard(journal.note.settings[-1])) is not None:
        journal.store.line_end, journal.holds_output = shard.ending, False


def _count_if_finished(job: Job, saved: Saved) -> bool:
    if saved.status in PASSED:
        job.tally.written += 1
    elif saved.status == Status.REJECTED:
        job.tally.rejected += 1
    # A job that stops at a failure could never get past one that it kept.
    elif saved.status == Status.FAILED and not (job.options.retry_failed or job.options.on_failure == "stop"):
        job.tally.failed += 1
    else:
        return False
    return True


class _Answers:
    """Reads the answers that have to be judged again, a few MB at a time."""

    def __init__(self, job: Job, found: Sequence[Saved | None]) -> None:
        self._journal = job.journal
        self._unread = (each.answer for each in found if each and each.answer and each.status in _UNDECIDED)
        self._bodies: dict[int, bytes] = {}

    async def take(self, saved: Saved) -> Answer | None:
        """It must be called in the order of the rows."""
        if saved.answer is None:
            return None
        while saved.answer not in self._bodies:
            self._bodies = await self._journal.work(self._journal.store.bodies, self._unread, _BATCH_BYTES)
        return saved.answer, self._bodies[saved.answer]


def _again(row: Row, saved: Saved, answer: Answer | None) -> Row:
    state = None if answer is None else decode_record(answer[1])
    if state is not None:
        state.metadata.update(row.place)
    return replace(row, state=state, serial=None if saved.status == Status.FAILED else row.serial)


async def _target_reached(job: Job, target: int) -> bool:
    """Wait until another row is needed, or cannot be. No row is bought while those under way might suffice."""
    journal, tally = job.journal, job.tally
    while tally.written + len(journal.pending) >= target:
        if journal.pending:
            tally.changed.clear()
            await tally.changed.wait()
            continue
        await journal.commit()
        await job.output.catch_up()  # which may find duplicates
        return tally.written >= target
    return False
