"""Packs waiting rows into batches, sends them as the budget and the queue allow, and follows them to their end."""

import asyncio
import secrets
import time
from functools import partial
from math import inf
from typing import IO

from streamflow.errors import Disposition
from streamflow.flow import Backoff, Flow
from streamflow.jobs.errors import JobStoppedError
from streamflow.jobs.executors.base import ExecutorStatus
from streamflow.jobs.executors.batch_api.backlog import Backlog
from streamflow.jobs.executors.batch_api.outstanding import UNCONFIRMED, Outstanding
from streamflow.jobs.executors.batch_api.patience import TICK_SECONDS, patiently, poll_seconds
from streamflow.jobs.executors.batch_api.saved import CHUNK, Batch
from streamflow.jobs.progress import BatchProgress
from streamflow.llm.errors import ProviderError

_MOST_BATCHES = 50
_QUEUE_BACKOFF = Backoff(1.0, 600.0)


class Traffic:
    """Its two loops run side by side until they are cancelled."""

    def __init__(self, backlog: Backlog, out: Outstanding) -> None:
        self._setup, self._scope, self._backlog, self._out = backlog.stepper.setup, backlog.stepper.scope, backlog, out
        self._service = backlog.stepper.service
        self._most_rows = self._service.most_requests
        self._next_cost = 0.0  # of the request that the budget had no room for
        self._refusals, self._not_before = 0, 0.0
        self._queue_is_short = False
        self._sending: Batch | None = None
        self._collecting = False
        # Sent before there was a budget, so that nothing says how much of it they leave.
        self._unreserved = {batch.tag for batch in out.note.sent if not batch.reserved}

    async def keep_sending(self) -> None:
        setup, scope = self._setup, self._scope
        while not scope.draining.cancelled:
            obstacle = self._obstacle()
            if obstacle is None:
                await patiently(self._send, self._service, setup.options.stall_timeout)
            elif obstacle == "the budget" and self._backlog.is_still and not (self._out.note.open or self._collecting):
                await setup.budget.reserve(self._next_cost)  # which waits for direct calls, or says that it is used up
                setup.budget.settle(self._next_cost, 0.0)
            else:
                await asyncio.sleep(TICK_SECONDS)

    async def keep_following(self) -> None:
        due: dict[str, float] = {}
        while True:
            for batch in self._out.note.sent:
                if batch is not self._sending and batch in self._out.note.open and due.get(batch.tag, 0) <= time.time():
                    await patiently(partial(self._follow, batch), self._service, self._setup.options.stall_timeout)
                    due[batch.tag] = time.time() + poll_seconds(batch)
            await asyncio.sleep(TICK_SECONDS)

    def status(self) -> ExecutorStatus:
        batches = tuple(BatchProgress(each.name, each.state, each.rows, each.done) for each in self._out.note.open)
        idle = "the batch service" if batches and not self._scope.in_flight else None
        stepper = self._backlog.stepper
        return ExecutorStatus(stepper.model.load(), self._obstacle() or idle, stepper.runner.in_tools, batches)

    def _obstacle(self) -> str | None:
        """What keeps the next batch from being sent: None if nothing does, and empty if it lacks only rows."""
        waiting, states = self._backlog.waiting, [batch.state for batch in self._out.note.open]
        if not waiting:
            return ""
        if self._room() < self._next_cost:
            return "the budget"
        if time.monotonic() < self._not_before or (self._queue_is_short and "validating" in states):
            return "room in the batch queue"
        if len(states) >= _MOST_BATCHES or UNCONFIRMED in states:
            return "the batch service"
        return None if len(waiting) >= self._most_rows or (self._backlog.is_still and not self._collecting) else ""

    def _room(self) -> float:
        budget = self._setup.budget
        if budget.remaining is None:
            return inf
        if any(batch.tag in self._unreserved for batch in self._out.note.open):
            return -inf
        return budget.remaining - budget.spend.reserved

    async def _send(self) -> None:
        setup, scope, out = self._setup, self._scope, self._out
        batch = Batch(secrets.token_hex(8), 0, 0.0, self._backlog.stepper.price)
        with await out.scratch_file() as file:
            size = await self._pack(batch, file)
            # Direct calls may have taken some of the budget meanwhile.
            if not batch.rows or batch.reserved > self._room() or scope.draining.cancelled:
                self._backlog.put(*await setup.journal.work(out.table.release, batch.tag))
                return
            scope.hold()  # an interrupt waits for the confirmation
            self._sending = batch
            try:
                await out.submit(batch, file, size)
            except ProviderError as error:
                if error.disposition is not Disposition.THROTTLE:
                    raise
                self._wait_for_queue(batch, error.retry_after or 0.0)
            finally:
                scope.release()
                self._sending = None

    async def _pack(self, batch: Batch, file: IO[bytes]) -> int:
        """Fill `batch` and its file with as many waiting rows as fit, and return the file's size."""
        backlog, table, work, service = self._backlog, self._out.table, self._setup.journal.work, self._service
        size, self._next_cost = 0, 0.0
        while backlog.waiting and batch.rows < self._most_rows:
            loaded = await self._out.load(backlog.waiting, min(CHUNK, self._most_rows - batch.rows))
            stepped = await Flow(loaded).map(backlog.advance, concurrency=backlog.stepper.width).collect()
            pauses, entries, room = list(filter(None, stepped)), [], self._room()
            for pause in pauses:
                entry = service.entry(f"{batch.tag}-{pause.id}", pause.body, first=not size)
                if batch.reserved + pause.worst > room:
                    self._next_cost = pause.worst
                    break
                if size + len(entry) > service.most_bytes:
                    break
                entries.append(entry)
                size += len(entry)
                batch.reserved += pause.worst
            await work(table.pause, pauses[: len(entries)], batch.tag, batch.rows + 1)
            await work(file.writelines, entries)
            batch.rows += len(entries)
            if left := pauses[len(entries) :]:
                await work(table.pause, left)
                backlog.put([], [pause.id for pause in left])
                break
        await work(file.flush)
        return size

    async def _follow(self, batch: Batch) -> None:
        status = await self._out.look(batch)
        if status is None or not status.ended:
            return
        self._collecting = True
        try:
            ending = await self._out.collect(batch, status)
            # Heeded before the rows are let go, or they might be sent again at once.
            if ending.problem is not None:
                self._scope.stop(ending.problem)
            elif status.cancelled:
                why = f"the batch {batch.id} was cancelled at the provider; running the job again sends what is missing"
                self._scope.stop(JobStoppedError(why, code="batch_cancelled"))
            elif ending.queue_was_full:
                self._wait_for_queue(batch, 0.0)
            else:
                self._refusals, self._not_before = 0, 0.0
                self._most_rows = min(self._most_rows + batch.rows // 2 + 1, self._service.most_requests)
            self._scope.hold()  # a drain waits for the batch to be counted
            try:
                await self._out.close(batch, ending)
            finally:
                self._scope.release()
        finally:
            self._collecting = False

    def _wait_for_queue(self, batch: Batch, at_least: float) -> None:
        """Try again when one of ours has ended, or after a while. A batch that was alone may be too large to fit."""
        self._refusals += 1
        self._queue_is_short = True
        self._not_before = time.monotonic() + max(_QUEUE_BACKOFF.delay(self._refusals), at_least)
        if all(other is batch for other in self._out.note.open):
            self._most_rows = max(batch.rows // 2, 1)
