"""Deals a job's rows to the workers that have room for them, and takes in what they report."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Sequence

from msgspec import Raw

from streamflow.flow import Flow
from streamflow.flow.tasks import cancel_all, finish, start_task
from streamflow.jobs.executors.base import ExecutorSetup, ExecutorStatus
from streamflow.jobs.executors.ray.bundle import PipelineBundle
from streamflow.jobs.executors.ray.pool import WorkerHandle, WorkerPool
from streamflow.jobs.executors.ray.protocol import Answer, Report, decode_transcript, decode_usage, encode_row
from streamflow.jobs.journal.schema import decode_record, split_answer
from streamflow.jobs.pipelines.runner import Runner
from streamflow.jobs.rows import Outcome, Row
from streamflow.jobs.scope import RowScope
from streamflow.providers.retry import RetryingModel

_READ_AHEAD = 512
_MOST_BYTES = 2**23  # of the rows that wait for a worker, and again of the answers that wait for the next stage


class Driver:
    """Holds the rows that the workers have, and up to a few hundred, or a few MB, on their way there and back."""

    def __init__(
        self, setup: ExecutorSetup, scope: RowScope, bundle: PipelineBundle, models: Sequence[RetryingModel]
    ) -> None:
        self._setup, self._scope = setup, scope
        self._pool = WorkerPool(setup, scope, bundle, models, self)
        self._waiting: deque[tuple[Row, Raw]] = deque()
        self._finished: deque[Outcome] = deque()
        self._unfinished = self._waiting_bytes = self._finished_bytes = 0
        self._served: str | None = None
        self._may_read, self._may_deal = asyncio.Event(), asyncio.Event()
        self._workers_needed, self._changed = asyncio.Event(), asyncio.Event()

    def status(self) -> ExecutorStatus:
        return self._pool.status()

    async def outcomes(self, rows: AsyncIterable[Row]) -> AsyncGenerator[Outcome, None]:
        """Each outcome as it finishes. After a failure upstream, the rows under way finish first."""
        scope, finished = self._scope, self._finished
        work = (self._read(rows), self._keep_dealing(), self._keep_workers(), scope.raise_when_drained())
        reading, *endless = tasks = [start_task(each, "streamflow ray") for each in work]
        for task in tasks:
            task.add_done_callback(lambda _: self._changed.set())
        try:
            while self._unfinished or not reading.done():
                await self._changed.wait()
                self._changed.clear()
                while finished:
                    self._unfinished -= 1
                    yield finished.popleft()
                self._finished_bytes = 0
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

    async def _keep_workers(self) -> None:
        await self._workers_needed.wait()  # a job with nothing to buy never needs Ray
        await self._pool.run()

    async def _read(self, rows: AsyncIterable[Row]) -> None:
        runner, waiting = Runner(self._setup.pipeline, self._scope, self._setup.environment), self._waiting
        async with Flow(rows).open() as opened:
            async for row in opened:
                self._unfinished += 1
                if row.prompt.error or row.saved_record is not None or row.saved_parts is not None:
                    self._finished.append(await runner.run(row))
                    self._changed.set()
                else:
                    if not waiting:
                        self._workers_needed.set()
                        self._may_deal.set()
                    waiting.append(self._encoded(row))
                while self._has_enough():
                    self._may_read.clear()
                    await self._may_read.wait()

    def _encoded(self, row: Row) -> tuple[Row, Raw]:
        self._waiting_bytes += len(encoded := encode_row(row))
        return row, encoded

    def _has_enough(self) -> bool:
        if not self._waiting:
            return self._backed_up()
        return len(self._waiting) >= _READ_AHEAD or self._waiting_bytes >= _MOST_BYTES

    def _backed_up(self) -> bool:
        """Whether the later stages are the slower ones."""
        done = len(self._finished)
        return done > _READ_AHEAD and done > sum(report.wanted for report in self._pool.reports)

    async def _keep_dealing(self) -> None:
        waiting = self._waiting
        while True:
            await self._may_deal.wait()
            self._may_deal.clear()
            if waiting and not self._scope.draining.cancelled and not self._backed_up():
                workers = sorted(self._pool.workers, key=lambda worker: worker.room)
                for place, worker in enumerate(workers):
                    self._scope.hold(count := min(worker.room, len(waiting) // (len(workers) - place)))
                    for _ in range(count):
                        row, encoded = waiting.popleft()
                        self._waiting_bytes -= len(encoded)
                        worker.send(row, encoded)
            self._may_read.set()

    def answer_bytes(self) -> int:
        return 0 if self._finished_bytes >= _MOST_BYTES else _MOST_BYTES

    async def receive(self, worker: WorkerHandle, report: Report) -> None:
        scope = self._scope
        scope.calls.add(report.counts)
        for index, key, value in report.calls:
            if index in worker.rows:  # or else a task has outlived its row
                scope.save_call(worker.rows[index], key, value)
        for answer in report.answers:
            self._finished_bytes += len(answer.body)
            self._finished.append(self._outcome(worker.rows.pop(answer.index), answer))
        for failure in report.failures:
            row, error = worker.rows.pop(failure.index), failure.raised.error()
            if not scope.leaves_pending(error):
                transcript = decode_transcript(failure.transcript)
                self._finished.append(Outcome(row, "failed", None, error, failure.usage, transcript))
        scope.release(len(report.answers) + len(report.failures))
        self.take_back(worker, report.returned)
        self._changed.set()
        for level, message in report.logs:
            scope.logger.log(level, "%s", message)
        if scope.events is not None:
            for event in report.events:
                await scope.events.on_event(None, Raw(event))
        if report.crash is not None:
            raise report.crash.error()

    def take_back(self, worker: WorkerHandle, indexes: list[int]) -> None:
        """Have these rows of a worker's dealt again."""
        self._waiting.extendleft(self._encoded(worker.rows.pop(index)) for index in reversed(indexes))
        self._scope.release(len(indexes))
        self._may_deal.set()

    def _outcome(self, row: Row, answer: Answer) -> Outcome:
        # Decoding and encoding again would be much of the driver's work. The last stage reads only the model.
        if answer.served_model == self._served and not (self._scope.saves_answers or answer.has_parts):
            return Outcome(row, "accepted", encoded=answer.body)
        self._served, usage = answer.served_model, decode_usage(answer.usage)
        records = [decode_record(line) for line in split_answer(answer.body)]
        for record in records:
            record.metadata.update(row.position_metadata)
        if answer.has_parts:
            parts = tuple(Outcome(row, "accepted", record) for record in records)
            return self._scope.save_answer(Outcome(row, "accepted", usage=usage, parts=parts))
        return self._scope.save_answer(Outcome(row, "accepted", records[0], None, usage))
