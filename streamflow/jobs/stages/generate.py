"""Runs each row through the pipeline, as many at once as its model can take."""

import asyncio
import sys
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Literal

from streamflow.errors import ConfigError
from streamflow.flow import CancelToken, ConcurrencyLimiter, Flow
from streamflow.jobs.job import Job, guarded
from streamflow.jobs.options import JobOptions
from streamflow.jobs.pipelines.base import Pipeline
from streamflow.jobs.pipelines.runner import Runner
from streamflow.jobs.rows import Outcome, Row

Stage = Callable[[AsyncIterable[Row]], AsyncIterator[Outcome]]

_RESIZE_SECONDS = 0.02
_MOST_ASLEEP = 4  # rows in back-off that are made up for, per row of concurrency


def generate(pipeline: Pipeline, job: Job | None = None, *, concurrency: int | Literal["auto"] | None = None) -> Stage:
    """Yield each row's outcome as it finishes, in any order. The pipeline and environment are open meanwhile.

    A row's failure is an outcome; an error that is about no one row is raised. With a job, its concurrency and budget
    apply, each answer is journalled before any later stage sees it, and `batch_api` sends the rows in batches.
    """
    if job is not None:
        check_pipeline(pipeline, job)
        if job.options.batch_api:
            from streamflow.jobs.executors.batch_api.stage import generate_in_batches

            return generate_in_batches(job)
    options = job.options if job and concurrency is None else JobOptions.parse({"concurrency": concurrency or "auto"})

    async def stage(rows: AsyncIterable[Row]) -> AsyncIterator[Outcome]:
        runner = Runner(pipeline, pipeline.config, CancelToken()) if job is None else job.runner()
        async with runner.environment, pipeline:
            with admission(pipeline, runner, options.concurrency) as limiter:
                answered = Flow(rows).map(_answer(runner, job), concurrency=limiter, ordered=False)
                async with answered.open() as outcomes:
                    async for outcome in outcomes:
                        yield outcome

    return stage if job is None else keeping_batch_replies(job, stage)


def keeping_batch_replies(job: Job, stage: Stage) -> Stage:
    """`stage`, kept from buying again what the job's earlier batches bought."""
    if not job.has_batch_rows:
        return stage
    from streamflow.jobs.executors.batch_api.direct import after_batches

    return after_batches(job, stage)


def check_pipeline(pipeline: Pipeline, job: Job) -> None:
    if job.pipeline is not pipeline:
        raise ConfigError("generate needs the pipeline that the job was opened with, whose settings it has checked")


def _answer(runner: Runner, job: Job | None) -> Callable[[Row], Awaitable[Outcome]]:
    async def answer(row: Row) -> Outcome:
        if job is not None and job.draining.cancelled:
            await job.hold()
        outcome = await guarded(job, runner.run(row))
        return job.journal.save_answer(outcome) if job is not None and job.keeps_answers else outcome

    return answer


@contextmanager
def admission(
    pipeline: Pipeline, runner: Runner, concurrency: int | str, most: int = sys.maxsize
) -> Iterator[ConcurrencyLimiter]:
    """A limiter that follows the model up to `most`, with room besides for rows that are not using it just now."""
    limiter, model = ConcurrencyLimiter(1), pipeline.model
    timer: asyncio.TimerHandle

    def resize() -> None:
        nonlocal timer
        wanted = concurrency if isinstance(concurrency, int) else min(pipeline.capacity(), most)
        asleep = min(model.load().backing_off, wanted * _MOST_ASLEEP) if model and pipeline.rows_are_light else 0
        in_tools = 0 if isinstance(concurrency, int) else min(runner.config.tools_running, wanted)
        limiter.resize(wanted + asleep + in_tools)
        timer = asyncio.get_running_loop().call_later(_RESIZE_SECONDS, resize)

    resize()
    try:
        yield limiter
    finally:
        timer.cancel()
