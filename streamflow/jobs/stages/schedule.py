"""Lets through the rows that the journal has not finished."""

from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import aclosing
from functools import partial

from streamflow.flow import Flow
from streamflow.jobs.job import Job
from streamflow.jobs.journal.scheduling import Finished, Scheduler
from streamflow.jobs.numbering import Numbering, PromptBatch, in_batches, source_of
from streamflow.jobs.options import JobOptions
from streamflow.jobs.prompt import Prompt
from streamflow.jobs.rows import Row


def schedule(job: Job | None = None) -> Callable[[AsyncIterable[Prompt]], Flow[Row]]:
    """Make rows of prompts, in order. It reads ahead a thousand prompts or two, or a few MB of long ones.

    With a job it applies `samples`, `shard` and `target`, skips finished rows, and pauses while the journal lags.
    """

    def stage(prompts: AsyncIterable[Prompt]) -> Flow[Row]:
        batches = in_batches(prompts)
        if job is None:
            return batches.pipe(_every_row)
        begun = batches.tap(lambda batch: job.begin(source_of(batch)), name="read")
        return begun.pipe(partial(_unfinished_rows, job))

    return stage


async def _every_row(batches: AsyncIterable[PromptBatch]) -> AsyncIterator[Row]:
    numbering = Numbering(JobOptions())
    async for prompts in batches:
        for row in numbering.rows(prompts):
            yield row


async def _unfinished_rows(job: Job, batches: AsyncIterable[PromptBatch]) -> AsyncIterator[Row]:
    journal, tally, target = job.journal, job.tally, job.options.target
    scheduler = Scheduler(journal, job.options)
    async with aclosing(scheduler.plan(batches)) as plan:
        async for steps in plan:
            for step in steps:
                if target is not None and await _target_reached(job, target):
                    return
                if isinstance(step, Finished):
                    journal.mark_finished(step.upto)
                    tally.read += step.rows
                    tally.count_saved(step.written, step.rejected, step.failed)
                    continue
                tally.read += 1
                if journal.lagging:
                    await journal.keep_up()
                journal.mark_pending(step)
                tally.scheduled += 1
                yield step
    scheduler.end(may_be_shorter=job.options.allow_changes or job.options.overwrite)


async def _target_reached(job: Job, target: int) -> bool:
    """Wait until another row is needed, or cannot be. No row is bought while those under way might suffice."""
    journal, tally = job.journal, job.tally
    while tally.written + journal.pending >= target:
        if journal.pending:
            tally.changed.clear()
            await tally.changed.wait()
            continue
        await journal.commit()
        await job.output.catch_up()  # which may find duplicates
        return tally.written >= target
    return False
