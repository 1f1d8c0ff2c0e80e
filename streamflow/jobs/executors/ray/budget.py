"""The budget, the rate limiters and keys that expire stay with the driver, and a worker asks for what it needs."""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count
from typing import Protocol

from streamflow.errors import AbortedError
from streamflow.flow import CancelToken
from streamflow.flow.tasks import cancel_all, start_task
from streamflow.jobs.budget import JobBudget
from streamflow.jobs.executors.ray.protocol import BUDGET, Grant, Orders, RemoteError, Report, WorkerConfig
from streamflow.llm.usage import Usage


class Limiter(Protocol):
    async def acquire(self, cost: float, /) -> str | None:
        """What it returns goes to the worker."""

    def refund(self, cost: float) -> None: ...


class BudgetClient:
    """A worker's `Account`. What it has to tell or ask the driver goes into `report`, and sets `news`."""

    def __init__(self, config: WorkerConfig) -> None:
        self.stall_timeout, self.concurrency = config.stall_timeout, config.concurrency
        self.remaining = config.remaining
        self.draining = CancelToken()
        self.report, self.news = Report(), asyncio.Event()
        self._numbers, self._requests = count(), 0
        self._asked: dict[int, asyncio.Future[Grant]] = {}

    async def reserve(self, usd: float) -> None:
        await self.ask(BUDGET, usd, lambda: self._release(usd, 0.0))
        self._requests += 1

    def settle(self, reserved: float, spent: float) -> None:
        self._requests -= 1
        self._release(reserved, spent)

    def has_requests_out(self) -> bool:
        return bool(self._requests or self._asked)

    def take_report(self) -> Report:
        report, self.report = self.report, Report()
        self.news.clear()
        return report

    def record(self, usage: Usage) -> None:
        self.report.usage = usage + self.report.usage

    async def ask(self, what: int, amount: float, undo: Callable[[], None]) -> str | None:
        """Wait for the driver's grant. If this is cancelled and the grant comes all the same, `undo` is called."""
        number = next(self._numbers)
        answer = self._asked[number] = asyncio.get_running_loop().create_future()
        self.report.asks.append((number, what, amount))
        self.news.set()
        try:
            grant: Grant = await asyncio.shield(answer)
        except asyncio.CancelledError:
            self.report.withdrawn.append(number)
            self.news.set()
            answer.add_done_callback(lambda done: undo() if done.result() is None else None)
            raise
        if isinstance(grant, RemoteError):
            raise grant.error()
        return grant

    def hear(self, orders: Orders) -> None:
        if orders.remaining is not None:
            self.remaining = orders.remaining
        for number, grant in orders.grants.items():
            self._asked.pop(number).set_result(grant)
        if orders.draining:
            self.draining.cancel()
            self.news.set()

    def _release(self, reserved: float, spent: float) -> None:
        self.report.settled.append((reserved, spent))
        self.news.set()


class BudgetServer:
    """The driver's side of one worker's `BudgetClient`. All workers' asks are granted in order of arrival."""

    def __init__(self, budget: JobBudget, shared: Sequence[Limiter], answer: Callable[[int, Grant], None]) -> None:
        self._budget, self._limiters, self._answer = budget, shared, answer
        self._granting: dict[int, asyncio.Task[str | None]] = {}
        self._reserved: Counter[float] = Counter()

    def hear(self, report: Report) -> None:
        if report.usage is not None:
            self._budget.record(report.usage)
        for reserved, spent in report.settled:
            self._reserved[reserved] -= 1
            if not self._reserved[reserved]:
                del self._reserved[reserved]
            self._budget.settle(reserved, spent)
        for what, amount in report.refunds:
            self._limiters[what].refund(amount)
        for number, what, amount in report.asks:
            task = self._granting[number] = start_task(self._grant(what, amount), "streamflow grant")
            task.add_done_callback(partial(self._granted, number))
        for number in self._granting.keys() & report.withdrawn:
            self._granting[number].cancel()

    async def close(self, *, accounted: bool) -> None:
        """Unless the worker has `accounted` for its requests, each that it may have sent is charged in full."""
        try:
            await cancel_all(*self._granting.values())
        finally:
            for usd in self._reserved.elements():
                self._budget.settle(usd, 0.0 if accounted else usd)
            self._reserved.clear()

    async def _grant(self, what: int, amount: float) -> str | None:
        if what != BUDGET:
            return await self._limiters[what].acquire(amount)
        await self._budget.reserve(amount)
        self._reserved[amount] += 1
        return None

    def _granted(self, number: int, task: asyncio.Task[str | None]) -> None:
        del self._granting[number]
        error = AbortedError() if task.cancelled() else task.exception()
        self._answer(number, task.result() if error is None else RemoteError.of(error))


class RemoteLimiter:
    """A worker's stand-in for one of the driver's limiters. `rate` is about the worker's part of it."""

    rate = math.inf

    def __init__(self, client: BudgetClient, what: int) -> None:
        self._client, self._what = client, what

    async def acquire(self, cost: float) -> None:
        await self._client.ask(self._what, cost, lambda: self.refund(cost))

    def refund(self, cost: float) -> None:
        self._client.report.refunds.append((self._what, cost))
        self._client.news.set()
