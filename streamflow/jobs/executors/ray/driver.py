"""Deals a job's rows to the workers that have room for them, and takes in what they report."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Sequence

from msgspec import Raw

from streamflow.flow import Flow
from streamflow.flow.tasks import cancel_all, finish, start_task
from streamflow.jobs.executors.base import ExecutorSetup, ExecutorStatus
from streamflow.jobs.executors.ray.link import Link
from streamflow.jobs.executors.ray.parcel import Parcel
from streamflow.jobs.executors.ray.protocol import Report, decode_transcript, decode_usage
from streamflow.jobs.executors.ray.staff import Staff
from streamflow.jobs.journal.schema import decode_record
from streamflow.jobs.pipelines.runner import Runner
from streamflow.jobs.rows import Outcome, Row
from streamflow.jobs.scope import RowScope
from streamflow.providers.retrying_model import RetryingModel

_READ_AHEAD = 512


class Driver:
    """Holds the rows that the workers want, as many finished ones, and a few hundred that wait for a worker."""

    def __init__(self, setup: ExecutorSetup, scope: RowScope, parcel: Parcel, models: Sequence[RetryingModel]) -> None:
        self._setup, self._scope = setup, scope
        self._staff = Staff(setup, scope, parcel, models, self._hear, self._take_back)
        self._waiting: deque[Row] = deque()
        self._finished: deque[Outcome] = deque()
        self._unfinished = 0
        self._served: str | None = None
        self._may_read, self._may_deal = asyncio.Event(), asyncio.Event()
        self._workers_needed, self._news = asyncio.Event(), asyncio.Event()

    def status(self) -> ExecutorStatus:
        return self._staff.status()

    async def outcomes(self, rows: AsyncIterable[Row]) -> AsyncGenerator[Outcome, None]:
        """Each outcome as it finishes. After a failure upstream, the rows under way finish first."""
        scope, finished = self._scope, self._finished
        work = (self._read(rows), self._keep_dealing(), self._employ(), scope.raise_when_drained())
        reading, *endless = tasks = [start_task(each, "streamflow ray") for each in work]
        for task in tasks:
            task.add_done_callback(lambda _: self._news.set())
        try:
            while self._unfinished or not reading.done():
                await self._news.wait()
                self._news.clear()
                while finished:
                    self._unfinished -= 1
                    yield finished.popleft()
                for task in endless:
                    if task.done() and (self._unfinished or not reading.done()):
                        task.result()
                self._may_deal.set()
            reading.result()
        finally:
            try:
                await finish(cancel_all(*tasks))
            finally:
                # Answers that no later stage will see in this run are not bought again in the next.
                for outcome in () if scope.saves_answers else finished:
                    self._setup.journal.save_answer(outcome)

    async def _employ(self) -> None:
        await self._workers_needed.wait()  # a job with nothing to buy never needs Ray
        await self._staff.employ()

    async def _read(self, rows: AsyncIterable[Row]) -> None:
        runner, waiting = Runner(self._setup.pipeline, self._scope, self._setup.environment), self._waiting
        async with Flow(rows).open() as opened:
            async for row in opened:
                self._unfinished += 1
                if row.saved_record is not None or row.prompt.error is not None:  # no model is needed
                    self._finished.append(await runner.run(row))
                    self._news.set()
                else:
                    if not waiting:
                        self._workers_needed.set()
                        self._may_deal.set()
                    waiting.append(row)
                while len(waiting) >= _READ_AHEAD or (not waiting and self._backed_up()):
                    self._may_read.clear()
                    await self._may_read.wait()

    def _backed_up(self) -> bool:
        """Whether the later stages are the slower ones."""
        done = len(self._finished)
        return done > _READ_AHEAD and done > sum(report.wanted for report in self._staff.reports)

    async def _keep_dealing(self) -> None:
        waiting = self._waiting
        while True:
            await self._may_deal.wait()
            self._may_deal.clear()
            if waiting and not self._scope.draining.cancelled and not self._backed_up():
                links = sorted(self._staff.links, key=lambda link: link.room)
                for place, link in enumerate(links):
                    if count := min(link.room, len(waiting) // (len(links) - place)):
                        link.send([waiting.popleft() for _ in range(count)])
                        self._scope.hold(count)
            self._may_read.set()

    async def _hear(self, link: Link, report: Report) -> None:
        scope = self._scope
        self._take_answers(link, report)
        for failure in report.failures:
            row, error = link.rows.pop(failure.index), failure.thrown.error()
            if not scope.leaves_pending(error):
                transcript = decode_transcript(failure.transcript)
                self._finished.append(Outcome(row, "failed", None, error, failure.usage, transcript))
        scope.release(len(report.answers) + len(report.failures))
        self._take_back(link, report.returned)
        self._news.set()
        for level, message in report.logs:
            scope.logger.log(level, "%s", message)
        if scope.events is not None:
            for event in report.events:
                await scope.events.on_event(None, Raw(event))
        if report.crash is not None:
            raise report.crash.error()

    def _take_answers(self, link: Link, report: Report) -> None:
        scope, finished, rows = self._scope, self._finished, link.rows
        for index, body, served, usage in report.answers:
            row = rows.pop(index)
            # Decoding and encoding again would be much of the driver's work. The last stage reads only the model.
            if served == self._served and not scope.saves_answers:
                finished.append(Outcome(row, "accepted", encoded=body))
                continue
            self._served, record = served, decode_record(body)
            record.metadata.update(row.position_metadata)
            outcome = Outcome(row, "accepted", record, None, decode_usage(usage))
            finished.append(scope.save_answer(outcome))

    def _take_back(self, link: Link, indexes: list[int]) -> None:
        self._waiting.extendleft(map(link.rows.pop, reversed(indexes)))
        self._scope.release(len(indexes))
        self._may_deal.set()
