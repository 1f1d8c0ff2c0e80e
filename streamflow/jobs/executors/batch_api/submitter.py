"""Packs waiting requests into batches, sends them as the budget and the queue allow, and follows them to their end."""

import asyncio
import secrets
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from math import inf
from typing import IO

from streamflow.errors import Disposition, JobStoppedError
from streamflow.flow import Backoff, Channel, Flow
from streamflow.jobs.executors.base import ExecutorSetup
from streamflow.jobs.executors.batch_api.backlog import Backlog, BatchedModel, WaitingRow
from streamflow.jobs.executors.batch_api.tracker import UNCONFIRMED, Batch, BatchTracker
from streamflow.jobs.journal.schema import VERSION
from streamflow.jobs.scope import RowScope
from streamflow.llm.errors import ProviderError
from streamflow.llm.usage import Usage
from streamflow.wire.batches import Status

_MOST_BATCHES = 50
_QUEUE_BACKOFF = Backoff(1.0, 600.0)
_RECHECK_SECONDS = 0.05  # for what changes by the clock, or outside this executor
_CAUTION, _MARGIN = 64, 1.2  # times the first round of a row of unknown length, and the mean of those that ended
_BUDGET, _SERVICE = "the budget", "the batch service"


class RowCosts:
    """Counts the rows that are `under_way`, and learns what a whole one costs.

    Rows in batches move in step, so a budget that is spread over too many finishes none. Hence the estimate errs high.
    """

    def __init__(self) -> None:
        self.under_way = self._guessed = self._ended = 0
        self._guesses = self._spent = 0.0

    @property
    def usd(self) -> float:
        return _MARGIN * self._spent / self._ended if self._ended else self._guesses / max(self._guessed, 1)

    def start(self) -> None:
        self.under_way += 1

    def guess(self, first_round: float, turns: int | None) -> None:
        """Hear the most that a new row's first requests can cost, and its `turns` if those are all of its calls."""
        self._guessed += 1
        self._guesses += first_round * (_CAUTION if turns is None else turns * (turns + 1) / 2)  # each sends all before

    def end(self, usage: Usage | None) -> None:
        self.under_way -= 1
        if usage is not None and usage.cost_usd:
            self._ended += 1
            self._spent += usage.cost_usd


class BatchSubmitter:
    """Its two loops run until they are cancelled. `is_still()` says that no more requests are on their way."""

    def __init__(
        self,
        setup: ExecutorSetup,
        scope: RowScope,
        batched: BatchedModel,
        tracker: BatchTracker,
        backlog: Backlog,
        is_still: Callable[[], bool],
    ) -> None:
        self._setup, self._scope, self._service, self._price = setup, scope, batched.service, batched.price
        self._tracker, self._backlog, self._is_still = tracker, backlog, is_still
        self.rows = RowCosts()
        self._most_requests = batched.service.most_requests
        self._next_cost = 0.0  # of the request that the budget had no room for
        self._refusals, self._not_before = 0, 0.0
        self._queue_is_short = False
        self._sent: Channel[Batch] = Channel(_MOST_BATCHES)
        self._collecting = asyncio.Lock()
        # Sent before there was a budget, so that nothing says how much of it they leave.
        self._unreserved = {batch.tag for batch in tracker.note.sent if not batch.reserved}

    @property
    def waiting_for(self) -> str | None:
        return self._obstacle() or (_SERVICE if self._tracker.note.open and not self._scope.in_flight else None)

    async def keep_sending(self) -> None:
        budget, changed = self._setup.budget, self._backlog.changed
        while not self._scope.draining.cancelled:
            changed.clear()
            if (obstacle := self._obstacle()) is None:
                await self._tracker.retrying(self._send)
            elif obstacle == _BUDGET and self._is_idle():
                await budget.reserve(self._next_cost)  # which waits for direct calls, or says that it is used up
                budget.settle(self._next_cost, 0.0)
            else:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_RECHECK_SECONDS if self._backlog.begun or self._backlog.new else None):
                        await changed.wait()

    async def keep_following(self) -> None:
        batches = Flow(self._tracker.note.sent).concat(self._sent)
        await batches.map(self._follow, concurrency=_MOST_BATCHES, ordered=False).drain()

    def _is_settled(self) -> bool:
        return not self._collecting.locked() and self._is_still()

    def _is_idle(self) -> bool:
        return not self._tracker.note.open and self._is_settled()

    def _new_rows(self) -> int:
        """How many rows may send their first requests: as many as the budget would finish, after those before them."""
        waiting, remaining = len(self._backlog.new), self._setup.budget.remaining
        if remaining is None or not self.rows.usd:
            return waiting
        least = int(not self._backlog.begun and self._is_idle())  # so that the budget is spent to the end
        return min(waiting, max(least, int(remaining / self.rows.usd) - (self.rows.under_way - waiting)))

    def _obstacle(self) -> str | None:
        """What keeps the next batch from being sent: None if nothing does, and empty if it lacks only requests."""
        rows, states = len(self._backlog.begun) + self._new_rows(), [batch.state for batch in self._tracker.note.open]
        if not rows:
            return _BUDGET if self._backlog.new else ""
        if self._room() < self._next_cost:
            return _BUDGET
        if time.monotonic() < self._not_before or (self._queue_is_short and "validating" in states):
            return "room in the batch queue"
        if len(states) >= _MOST_BATCHES or UNCONFIRMED in states:
            return _SERVICE
        return None if rows >= self._most_requests or self._is_settled() else ""

    def _room(self) -> float:
        budget = self._setup.budget
        if budget.capped and any(batch.tag in self._unreserved for batch in self._tracker.note.open):
            return -inf
        return budget.unreserved

    async def _send(self) -> None:
        scope, folder = self._scope, self._setup.files.journal.parent
        batch = Batch(secrets.token_hex(8), 0, 0.0, self._price, format=VERSION)
        with await self._setup.journal.work(lambda: tempfile.TemporaryFile(dir=folder)) as file:
            size = await self._pack(batch, file)
            scope.hold()  # an interrupt waits for the confirmation
            try:
                # Direct calls may have taken some of the budget meanwhile.
                if batch.rows and batch.reserved <= self._room() and not scope.draining.cancelled:
                    await self._tracker.submit(batch, file, size)
                    await self._sent.send(batch)
            except ProviderError as error:
                if error.disposition is not Disposition.THROTTLE:
                    raise
                self._wait_for_queue(batch, error.retry_after or 0.0)
            finally:
                scope.release()
                if batch not in self._tracker.note.open:
                    self._backlog.release(batch.tag)

    async def _pack(self, batch: Batch, file: IO[bytes]) -> int:
        """Fill `batch` and its file with as many waiting requests as fit, and return the file's size."""
        backlog, work = self._backlog, self._setup.journal.work
        size, self._next_cost = 0, 0.0
        for spool, most in ((backlog.begun, inf), (backlog.new, self._new_rows())):
            rest: list[WaitingRow] = []
            while not rest and (block := await spool.take()):
                entries: list[bytes] = []
                for place, waiter in enumerate(block):
                    if not (most and (fitting := self._put(batch, waiter, size))):
                        spool.put_back(rest := block[place:])
                        break
                    most -= 1
                    entries += fitting
                    size += sum(map(len, fitting))
                    await backlog.assign(waiter, batch.tag)
                await work(file.writelines, entries)
            if rest:
                break
        await work(file.flush)
        return size

    def _put(self, batch: Batch, waiter: WaitingRow, size: int) -> list[bytes]:
        """Put as many of a row's requests in `batch` as fit, and give their entries. The row will ask for the rest."""
        entries, room = [], self._room()
        for wanted in waiter.wanted:
            entry = self._service.entry(batch.custom_id(waiter.log, wanted.key), wanted.body, first=not batch.rows)
            size += len(entry)
            if batch.reserved + wanted.worst > room:
                self._next_cost = wanted.worst
                break
            if size > self._service.most_bytes or batch.rows >= self._most_requests:
                break
            self._tracker.put(batch, waiter.log, wanted.key, wanted.worst)
            entries.append(entry)
        return entries

    async def _follow(self, batch: Batch) -> None:
        tracker = self._tracker
        while (status := await tracker.retrying(partial(tracker.look, batch))) is None or not status.ended:  # noqa: ASYNC110
            await asyncio.sleep(batch.poll_seconds)
        async with self._collecting:
            await tracker.retrying(partial(self._collect, batch, status))
            self._backlog.release(batch.tag)

    async def _collect(self, batch: Batch, status: Status) -> None:
        ending = await self._tracker.collect(batch, status)
        if ending.problem is not None:
            self._scope.stop(ending.problem)
        elif status.cancelled:
            why = f"the batch {batch.id} was cancelled at the provider; running the job again sends what is missing"
            self._scope.stop(JobStoppedError(why, code="batch_cancelled"))
        elif ending.queue_was_full:
            self._wait_for_queue(batch, 0.0)
        else:
            self._refusals, self._not_before = 0, 0.0
            self._most_requests = min(self._most_requests + batch.rows // 2 + 1, self._service.most_requests)
        self._scope.hold()  # a job that stops for this batch closes it first, or the next run would stop for it too
        try:
            await self._tracker.close(batch, ending)
        finally:
            self._scope.release()

    def _wait_for_queue(self, batch: Batch, at_least: float) -> None:
        """Try again when one of ours has ended, or after a while. A batch that was alone may be too large to fit."""
        self._refusals += 1
        self._queue_is_short = True
        self._not_before = time.monotonic() + max(_QUEUE_BACKOFF.delay(self._refusals), at_least)
        if all(other is batch for other in self._tracker.note.open):
            self._most_requests = max(batch.rows // 2, 1)
