"""The stage that stands in for `generate`."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from functools import partial

from streamflow.errors import ConfigError, StreamflowError
from streamflow.flow import Channel, Flow
from streamflow.flow.tasks import cancel_all
from streamflow.jobs.executors.batch_api.backlog import Backlog
from streamflow.jobs.executors.batch_api.checks import batch_service, described
from streamflow.jobs.executors.batch_api.outstanding import Outstanding
from streamflow.jobs.executors.batch_api.patience import TICK_SECONDS
from streamflow.jobs.executors.batch_api.saved import CHUNK
from streamflow.jobs.executors.batch_api.steps import Stepper
from streamflow.jobs.executors.batch_api.traffic import Traffic
from streamflow.jobs.job import Job
from streamflow.jobs.pipelines.base import Pipeline
from streamflow.jobs.rows import Outcome, Row
from streamflow.jobs.stages.generate import Stage
from streamflow.providers.prices import Price


def generate_in_batches(job: Job) -> Stage:
    """Yield each row's outcome, in any order, having its model calls answered by the provider's batch service.

    Rows wait in the journal, up to 200,000 at once. However the stage is left, its batches go on running, and the
    job's next run collects them.
    """
    if job.files.output is None and job.options.journal is None:
        raise ConfigError(
            "batches outlive this process, and only a journal can find them again: give an output file, or --journal"
        )
    pipeline = job.pipeline
    service = batch_service(pipeline, job.environment)

    async def stage(rows: AsyncIterable[Row]) -> AsyncIterator[Outcome]:
        price = await usual_price(pipeline)
        if price is None and job.options.budget is not None:
            raise ConfigError(
                f"a budget needs the price of {service.codec.model}, which is not known: give its usual price as "
                "--price IN,OUT in USD a million tokens"
            )
        async with job.environment, pipeline, service, in_chunks(rows).open() as chunks:
            backlog = Backlog(job, Stepper(job, service, price))
            out = Outstanding(job.journal, job.ledger, service, job.files.journal.parent, backlog.put)
            first: list[Row] = await anext(chunks, [])  # by which time the job has begun
            await out.attach()
            traffic = Traffic(job, backlog, out)
            parts: list[Callable[[], Awaitable[None]]] = [
                partial(backlog.take_in, Flow([first]).concat(chunks), out.table),
                partial(backlog.keep_advancing, out),
                partial(_winding_down, job, traffic.keep_sending),
                partial(_winding_down, job, traffic.keep_following),
                traffic.keep_showing,
            ]
            working = asyncio.create_task(_together(parts, backlog.outcomes), name="streamflow batches")
            try:
                async for outcome in backlog.outcomes:
                    yield outcome
            finally:
                await cancel_all(working)
                job.waiting_for, job.tally.batches = None, ()
                if out.note.sent:
                    job.logger.warning(
                        "left %s at the provider. Running the job again collects the answers that it needs, and "
                        "`streamflow cancel` stops the work",
                        described(out.note.sent),
                    )

    return stage


def in_chunks(rows: AsyncIterable[Row]) -> Flow[list[Row]]:
    return Flow(rows).batch(CHUNK, timeout=TICK_SECONDS / 2)


async def usual_price(pipeline: Pipeline) -> Price | None:
    price: Price | None = await asyncio.to_thread(getattr, pipeline.model, "price")
    return price


async def _together(parts: list[Callable[[], Awaitable[None]]], outcomes: Channel[Outcome]) -> None:
    """Run all of `parts`. The first error ends the others, and goes to whoever reads `outcomes`."""
    try:
        await Flow(parts).map(lambda part: part(), concurrency=len(parts), ordered=False).drain()
    except Exception as error:
        outcomes.close(error)


async def _winding_down(job: Job, loop: Callable[[], Awaitable[None]]) -> None:
    """Run `loop`. Its error stops the job only after a submission that is under way has had time to be confirmed."""
    try:
        await loop()
    except StreamflowError as error:
        await job.hold(error)
