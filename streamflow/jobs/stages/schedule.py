"""Lets through the rows that the journal has not finished."""

from collections.abc import AsyncIterable, AsyncIterator, Callable

from streamflow.flow import Flow
from streamflow.jobs.job import Job
from streamflow.jobs.journal.numbering import Numbering, PromptBatch, in_batches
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
        return batches.pipe(job.read, name="read").pipe(job.admit)

    return stage


async def _every_row(batches: AsyncIterable[PromptBatch]) -> AsyncIterator[Row]:
    numbering = Numbering(JobOptions())
    async for prompts in batches:
        for row in numbering.rows(prompts):
            yield row
