"""Lets through the rows that the journal has not finished."""

from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import aclosing
from functools import partial

from streamflow.flow import Flow
from streamflow.jobs.job import Job
from streamflow.jobs.journal.numbering import Numbering, PromptBatch, in_batches, source_of
from streamflow.jobs.journal.scheduling import Finished, Scheduler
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
        job.expect_rows()
        begun = batches.pipe(job.scope.until_draining).tap(lambda batch: job.begin(source_of(batch)), name="read")
        return begun.pipe(partial(_unfinished_rows, job))

    return stage


async def _every_row(batches: AsyncIterable[PromptBatch]) -> AsyncIterator[Row]:
    numbering = Numbering(JobOptions())
    async for prompts in batches:
        for row in numbering.rows(prompts):
            yield row


async def _unfinished_rows(job: Job, batches: AsyncIterable[PromptBatch]) -> AsyncIterator[Row]:
    journal, options = job.journal, job.options
    scheduler = Scheduler(journal, options)
    async with aclosing(scheduler.plan(batches)) as plan:
        async for steps in plan:
            for step in steps:
                if options.target is not None and await job.target_reached():
                    return
                if isinstance(step, Finished):
                    job.skip(step)
                    continue
                if journal.lagging:
                    await journal.keep_up()
                job.admit(step)
                yield step
    scheduler.end(may_be_shorter=options.allow_changes or options.overwrite)
