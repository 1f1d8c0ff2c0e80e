"""What holds for the whole job. Keys, rate limiters and the budget stay with the driver, and workers draw on them."""

import asyncio
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from itertools import count
from typing import Any

from msgspec.structs import replace

from streamflow.errors import AbortedError, ConfigError, Disposition
from streamflow.flow import Backoff, CancelToken, RateLimiter
from streamflow.jobs.ledger import Ledger
from streamflow.jobs.ray.protocol import BUDGET, Report, Terms, Thrown
from streamflow.llm.errors import ProviderError
from streamflow.llm.usage import Meter, Usage, current_meter
from streamflow.providers.access import Access
from streamflow.providers.stack import Stack

Keys = dict[int, list[Access]]
"""For each model that is shared, by its place in the parcel, how to reach each of its HTTP endpoints."""

_KEY_ATTEMPTS = 5


async def lend(models: Sequence[Stack], main: object, ledger: Ledger, stack: AsyncExitStack) -> Keys:
    """On the driver: open the models that have keys or rate limits, and make any ephemeral keys."""
    keys: Keys = {}
    for number, model in enumerate(models):
        if not (_http(model) or model.options.rpm or model.options.tpm):
            continue
        try:
            await stack.enter_async_context(model)
        except ConfigError:
            if model is main:
                raise
            continue  # a file may define a model that the job never calls
        keys[number] = [await _with_key(endpoint, ledger) for endpoint in _http(model)]
    return keys


async def borrow(models: Sequence[Stack], keys: Keys, account: "Branch", stack: AsyncExitStack) -> None:
    """On a worker: open the same models, with the driver's keys and limiters in place of their own."""
    for number, accesses in keys.items():
        for endpoint, access in zip(_http(models[number]), accesses, strict=True):
            endpoint.borrow(access)
        await stack.enter_async_context(models[number])
    for what, (gate, name) in enumerate(_limits(models, keys)):
        setattr(gate, name, _FarLimiter(account, what))


def limiters(models: Sequence[Stack], keys: Keys) -> list[RateLimiter]:
    return [getattr(gate, name) for gate, name in _limits(models, keys)]


class Branch:
    """A worker's `Account`. What it has to tell or ask the driver goes into `report`, and sets `news`."""

    def __init__(self, terms: Terms) -> None:
        self.stall_timeout, self.concurrency, self.remaining = terms.stall_timeout, terms.concurrency, terms.remaining
        self.draining = CancelToken()
        self.report, self.news = Report(), asyncio.Event()
        self._numbers = count()
        self._asked: dict[int, asyncio.Future[Thrown | None]] = {}

    async def reserve(self, usd: float) -> None:
        await self.ask(BUDGET, usd, lambda: self.settle(usd, 0.0))

    def settle(self, reserved: float, spent: float) -> None:
        self.report.settled.append((reserved, spent))
        self.news.set()

    def record(self, usage: Usage) -> None:
        self.report.usage = usage + self.report.usage

    async def ask(self, what: int, amount: float, undo: Callable[[], None]) -> None:
        """Wait for the driver's grant. If this is cancelled and the grant comes all the same, `undo` is called."""
        number = next(self._numbers)
        answer = self._asked[number] = asyncio.get_running_loop().create_future()
        self.report.asks.append((number, what, amount))
        self.news.set()
        try:
            refusal = await asyncio.shield(answer)
        except asyncio.CancelledError:
            self.report.withdrawn.append(number)
            self.news.set()
            answer.add_done_callback(lambda done: undo() if done.result() is None else None)
            raise
        if refusal is not None:
            raise refusal.error()

    def hear(self, grants: dict[int, Thrown | None]) -> None:
        for number, refusal in grants.items():
            self._asked.pop(number).set_result(refusal)


class Teller:
    """The driver's side of one worker's `Branch`. Asks are granted in the order that they arrive from all workers."""

    def __init__(
        self, ledger: Ledger, shared: Sequence[RateLimiter], answer: Callable[[int, Thrown | None], None]
    ) -> None:
        self._ledger, self._limiters, self._answer = ledger, shared, answer
        self._granting: dict[int, asyncio.Task[None]] = {}
        self._reserved: Counter[float] = Counter()

    def hear(self, report: Report) -> None:
        if report.usage is not None:
            self._ledger.record(report.usage)
        for reserved, spent in report.settled:
            self._reserved[reserved] -= 1
            if not self._reserved[reserved]:
                del self._reserved[reserved]
            self._ledger.settle(reserved, spent)
        for what, amount in report.refunds:
            self._limiters[what].refund(amount)
        for number, what, amount in report.asks:
            task = self._granting[number] = asyncio.create_task(self._grant(what, amount))
            task.add_done_callback(partial(self._granted, number))
        for number in self._granting.keys() & report.withdrawn:
            self._granting[number].cancel()

    async def close(self, *, accounted: bool) -> None:
        """Unless the worker has `accounted` for its requests, each that it may have sent is charged in full."""
        tasks = list(self._granting.values())
        for task in tasks:
            task.cancel()
        try:
            await asyncio.gather(*tasks, return_exceptions=True)
        finally:
            for usd in self._reserved.elements():
                self._ledger.settle(usd, 0.0 if accounted else usd)
            self._reserved.clear()

    async def _grant(self, what: int, amount: float) -> None:
        if what == BUDGET:
            await self._ledger.reserve(amount)
            self._reserved[amount] += 1
        else:
            await self._limiters[what].acquire(amount)

    def _granted(self, number: int, task: asyncio.Task[None]) -> None:
        del self._granting[number]
        error = AbortedError() if task.cancelled() else task.exception()
        self._answer(number, None if error is None else Thrown.of(error))


class _FarLimiter:
    """As much of a `RateLimiter` as a gate uses."""

    def __init__(self, branch: Branch, what: int) -> None:
        self._branch, self._what = branch, what

    async def acquire(self, cost: float) -> None:
        await self._branch.ask(self._what, cost, lambda: self.refund(cost))

    def refund(self, cost: float) -> None:
        self._branch.report.refunds.append((self._what, cost))
        self._branch.news.set()


async def _with_key(endpoint: Any, ledger: Ledger) -> Access:
    bound, failures = current_meter.set(Meter(ledger)), 0  # an ephemeral key is limited to the budget
    try:
        while True:
            try:
                access: Access = replace(endpoint.access, key=await endpoint.key(), key_env=None)
                return access
            except ProviderError as error:
                if error.disposition is Disposition.STOP_JOB or (failures := failures + 1) == _KEY_ATTEMPTS:
                    raise
                await asyncio.sleep(error.retry_after or Backoff().delay(failures))
    finally:
        current_meter.reset(bound)


def _http(model: Stack) -> list[Any]:
    return [endpoint for endpoint in model.endpoints if hasattr(endpoint, "access")]


def _limits(models: Sequence[Stack], keys: Keys) -> list[tuple[object, str]]:
    gates = [gate for number in keys for gate in models[number].gates]
    return [(gate, name) for gate in gates for name in ("rpm", "tpm") if getattr(gate, name) is not None]
