"""Lets a job go on without batches, keeping the replies that earlier batches bought."""

from collections import deque
from collections.abc import AsyncIterable, AsyncIterator

from streamflow.flow import Channel, Flow
from streamflow.jobs.executors.base import Executor, ExecutorSetup, ExecutorStatus
from streamflow.jobs.executors.batch_api.backlog import needs_model
from streamflow.jobs.executors.batch_api.checks import batch_service
from streamflow.jobs.executors.batch_api.outstanding import Outstanding
from streamflow.jobs.executors.batch_api.saved import Entry
from streamflow.jobs.executors.batch_api.stage import in_chunks, usual_price
from streamflow.jobs.executors.batch_api.steps import Stepper
from streamflow.jobs.rows import Outcome, Row
from streamflow.jobs.scope import RowScope


class AfterBatches:
    """Another executor, except that a row which has replies from batches goes on from there, in this process.

    No batch may be out.
    """

    def __init__(self, setup: ExecutorSetup, executor: Executor) -> None:
        self._setup, self._executor = setup, executor
        self._service = batch_service(setup.pipeline, setup.environment)

    def status(self) -> ExecutorStatus:
        return self._executor.status()

    async def run(self, rows: AsyncIterable[Row], scope: RowScope) -> AsyncIterator[Outcome]:
        setup, pipeline, journal = self._setup, self._setup.pipeline, self._setup.journal
        stepper = Stepper(setup, scope, self._service, await usual_price(pipeline), direct=True)
        out = Outstanding(journal, setup.budget, self._service, setup.files.journal.parent)
        begun: Channel[Entry] = Channel(stepper.width)

        async def others(chunks: AsyncIterable[list[Row]]) -> AsyncIterator[Row]:
            attached = False
            async for chunk in chunks:
                if not attached:  # only now has the job begun
                    await out.attach()
                    attached = True
                asking = [row for row in chunk if needs_model(row)]
                claims = await journal.work(out.table.claim, asking, pipeline.reads_metadata)
                ids, taken = deque(claim[0] for claim in claims if claim), set()
                while ids:
                    for entry in await out.load(ids):
                        taken.add(entry.row.index)
                        await begun.send(entry)
                for row in chunk:
                    if row.index not in taken:
                        yield row
            begun.close()

        async def until_stopped(unbegun: AsyncIterable[Row]) -> AsyncIterator[Outcome]:
            try:
                async with Flow(self._executor.run(unbegun, scope)).open() as outcomes:
                    async for outcome in outcomes:
                        yield outcome
            except Exception:
                if not scope.draining.cancelled:  # or else the rows that go on here finish first
                    raise
                begun.close()

        finished = Flow(begun).map(stepper.step, concurrency=stepper.width, ordered=False)
        async with pipeline, in_chunks(rows).pipe(others).pipe(until_stopped).merge(finished).open() as outcomes:
            async for outcome in outcomes:
                if isinstance(outcome, Outcome):
                    yield outcome
        if scope.draining.cancelled:
            raise scope.stop_error
