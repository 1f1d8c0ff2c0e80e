"""The executor that sends rows through a batch service."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from functools import partial

from streamflow.errors import ConfigError, StreamflowError
from streamflow.flow import Channel, Flow
from streamflow.flow.tasks import background
from streamflow.jobs.executors.base import ExecutorSetup, ExecutorStatus
from streamflow.jobs.executors.batch_api.backlog import Backlog
from streamflow.jobs.executors.batch_api.checks import batch_service, described
from streamflow.jobs.executors.batch_api.outstanding import Outstanding
from streamflow.jobs.executors.batch_api.patience import TICK_SECONDS
from streamflow.jobs.executors.batch_api.saved import CHUNK
from streamflow.jobs.executors.batch_api.steps import Stepper
from streamflow.jobs.executors.batch_api.traffic import Traffic
from streamflow.jobs.pipelines.base import Pipeline
from streamflow.jobs.rows import Outcome, Row
from streamflow.jobs.scope import RowScope
from streamflow.providers.prices import Price


class BatchExecutor:
    """Has the rows' model calls answered by the provider's batch service.

    Rows wait in the journal, up to 200,000 at once. However a run ends, its batches go on running, and the job's next
    run collects them.
    """

    def __init__(self, setup: ExecutorSetup) -> None:
        if setup.files.output is None and setup.options.journal is None:
            raise ConfigError(
                "batches outlive this process, and only a journal can find them again: give an output file, or "
                "--journal"
            )
        self._setup, self._service = setup, batch_service(setup.pipeline, setup.environment)
        self._traffic: Traffic | None = None

    async def run(self, rows: AsyncIterable[Row], scope: RowScope) -> AsyncIterator[Outcome]:
        setup, service = self._setup, self._service
        price = await usual_price(setup.pipeline)
        if price is None and setup.options.budget is not None:
            raise ConfigError(
                f"a budget needs the price of {service.codec.model}, which is not known: give its usual price as "
                "--price IN,OUT in USD a million tokens"
            )
        async with setup.environment, setup.pipeline, service, in_chunks(rows).open() as chunks:
            backlog = Backlog(Stepper(setup, scope, service, price))
            out = Outstanding(setup.journal, setup.budget, service, setup.files.journal.parent, backlog.put)
            first: list[Row] = await anext(chunks, [])  # by which time the job has begun
            await out.attach()
            traffic = self._traffic = Traffic(backlog, out)
            parts: list[Callable[[], Awaitable[None]]] = [
                partial(_until_drained, scope, partial(backlog.take_in, Flow([first]).concat(chunks), out.table)),
                partial(backlog.keep_advancing, out),
                partial(_until_drained, scope, traffic.keep_sending),
                partial(_until_drained, scope, traffic.keep_following),
                scope.raise_when_drained,
            ]
            try:
                async with background(_together(parts, backlog.outcomes), "streamflow batches"):
                    async for outcome in backlog.outcomes:
                        yield outcome
            finally:
                self._traffic = None
                if out.note.sent:
                    scope.logger.warning(
                        "left %s at the provider. Running the job again collects the answers that it needs, and "
                        "`streamflow cancel` stops the work",
                        described(out.note.sent),
                    )

    def status(self) -> ExecutorStatus:
        return ExecutorStatus() if self._traffic is None else self._traffic.status()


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


async def _until_drained(scope: RowScope, loop: Callable[[], Awaitable[None]]) -> None:
    """Run `loop`. Its error stops the job only after a submission that is under way has had time to be confirmed."""
    try:
        await loop()
    except StreamflowError as error:
        scope.stop(error)
