"""The budget, and the keys, rate limits and pace of shared models, stay with the driver. A worker asks for them.

Workers say what became of their requests, and the driver learns from all of them. A worker that learnt alone would take
the others' load for a slow server, and their share of a rate limit for noise.
"""

import asyncio
import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from itertools import count
from typing import Protocol
from zlib import crc32

from msgspec import Struct
from msgspec.structs import replace

from streamflow.errors import AbortedError, ConfigError, Disposition
from streamflow.flow import CancelToken
from streamflow.flow.limiters import Backoff, with_retries
from streamflow.flow.tasks import cancel_all, start_task
from streamflow.jobs.budget import JobBudget
from streamflow.jobs.executors.ray.protocol import (
    BUDGET,
    EndpointLimits,
    Grant,
    Orders,
    RemoteError,
    Report,
    RequestStats,
    WorkerConfig,
)
from streamflow.llm.errors import ProviderError
from streamflow.llm.usage import Meter, Usage, current_meter
from streamflow.providers.base import Endpoint
from streamflow.providers.credentials import Credentials, ExpiringKey
from streamflow.providers.pacing.limiter import REFUSAL_SECONDS, EndpointLimiter
from streamflow.providers.pacing.rate_limit import AdaptiveRateLimit
from streamflow.providers.retry import RetryingModel

Keys = dict[int, list[tuple[Credentials, bool]]]
"""For each shared model, by its place in the bundle: how to reach each HTTP endpoint, and whether its key expires."""

_KEY_ATTEMPTS = 5
_ROUND_TRIP_SECONDS = 0.1  # from a report to the orders that answer it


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

    def receive(self, orders: Orders) -> None:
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

    def receive(self, report: Report) -> None:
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

    def set_rate(self, rate: float) -> None:
        self.rate = rate

    async def acquire(self, cost: float) -> None:
        await self._client.ask(self._what, cost, lambda: self.refund(cost))

    def refund(self, cost: float) -> None:
        self._client.report.refunds.append((self._what, cost))
        self._client.news.set()


class SharedLimits:
    """On the driver: what is known of one endpoint. It is also the limiter for a rate that refusals have shown."""

    def __init__(self, gate: EndpointLimiter) -> None:
        self._window, self._throttle = gate.window, AdaptiveRateLimit()
        self._clock = asyncio.get_running_loop().time
        self._sent, self._held_until = 0, -math.inf
        self._widen_from = -math.inf

    def advice(self) -> EndpointLimits:
        limiter = self._throttle.limiter
        return EndpointLimits(self._window.size, None if limiter is None else limiter.rate)

    def receive(self, traffic: RequestStats) -> None:
        now = self._clock()
        shift = now - traffic.clock
        if traffic.replies or traffic.timeouts or traffic.refusals:
            self._widen_from = math.inf
        if traffic.unanswered and now >= self._widen_from:  # once for all the workers that say so of the same window
            self._window.widen()
            self._widen_from = now + REFUSAL_SECONDS
        for sent_at, replied_at, level in traffic.replies:
            self._window.replied(sent_at + shift, replied_at + shift, level)
        for sent_at in traffic.timeouts:
            self._window.timed_out(sent_at + shift, now)
        if self._throttle.limiter is not None and not traffic.paced:
            return  # sent before the worker heard of the limit, so its refusals say nothing of the present pace
        if traffic.sent and now >= self._throttle.due:
            self._throttle.tick(now, self._sent)
        self._sent += traffic.sent
        for sent_since, retry_after in traffic.refusals:
            hold = self._throttle.refused(max(1, self._sent - sent_since), self._sent, now, retry_after)
            self._held_until = max(self._held_until, now + hold)

    async def acquire(self, cost: float) -> None:
        while (limiter := self._throttle.limiter) is not None:
            await limiter.acquire(cost)
            if (hold := self._held_until - self._clock()) <= 0:
                return
            await asyncio.sleep(hold)

    def refund(self, cost: float) -> None:
        if (limiter := self._throttle.limiter) is not None:
            limiter.refund(cost)


class RemoteLimits:
    """On a worker: an endpoint's `RemotePace`, which follows the driver's `SharedLimits`."""

    due = -math.inf  # so that the gate calls `tick` for every request

    def __init__(self, gate: EndpointLimiter, client: BudgetClient, limiter: RemoteLimiter) -> None:
        self.size = self._job_size = self._workers = 1
        self.limiter: RemoteLimiter | None = None
        self._gate, self._client, self._remote_limiter = gate, client, limiter
        self._traffic = RequestStats()

    def follow(self, advice: EndpointLimits, place: int, workers: int) -> None:
        self._job_size, self._workers = advice.window, workers
        self.size = max(1, part(advice.window, place, workers))
        self.limiter = None if advice.rate is None else self._remote_limiter
        self._remote_limiter.set_rate((advice.rate or math.inf) / workers)
        self._gate.set_share(1 / workers)

    def take_traffic(self) -> RequestStats:
        traffic, self._traffic = self._traffic, RequestStats()
        traffic.clock, traffic.paced = asyncio.get_running_loop().time(), self.limiter is not None
        return traffic

    def replied(self, sent_at: float, now: float, level: int) -> None:
        # The other workers' parts of the window are taken to be as full as this one's.
        self._traffic.replies.append((sent_at, now, level * self._job_size // self.size))

    def widen(self) -> None:
        self._traffic.unanswered = True
        self._client.news.set()

    def timed_out(self, sent_at: float, now: float) -> None:
        self._traffic.timeouts.append(sent_at)
        self._client.news.set()

    def tick(self, now: float, sent: int) -> None:
        self._traffic.sent += 1

    def refused(self, number: int, sent: int, now: float, retry_after: float | None) -> float:
        """The driver decides on any hold. But a run of refusals stops unpaced requests until it can have answered."""
        refusals = self._traffic.refusals
        refusals.append(((sent - number) * self._workers, retry_after))
        self._client.news.set()
        is_run = len(refusals) > max(2, self._traffic.sent / 4)
        return _ROUND_TRIP_SECONDS if is_run and self.limiter is None else 0.0


class SharedKey:
    """On the driver: a key that expires, for which workers ask as they do of a limiter."""

    def __init__(self, key: ExpiringKey) -> None:
        self._key = key

    async def acquire(self, refused: float) -> str:
        """`refused` is the checksum of a key that the worker has seen refused, or else 0."""
        key = await self._key.current()
        return await self._key.after_refusal(math.inf) if crc32(key.encode()) == refused else key

    def refund(self, cost: float) -> None:
        pass


class RemoteKey(ExpiringKey):
    """On a worker: a key that is fetched from the driver, so that the user's function runs there alone."""

    def __init__(self, first: str, client: BudgetClient, what: int) -> None:
        super().__init__(self._ask)
        self._client, self._what, self._latest = client, what, first
        self.use(first)

    async def _ask(self) -> str:
        refused = crc32(self._latest.encode()) if self._key is None else 0
        self._latest = await self._client.ask(self._what, refused, lambda: None) or ""
        return self._latest


def part(total: int, place: int, workers: int) -> int:
    """One worker's part of `total`. The parts differ by one at most, and add up to it."""
    return len(range(place, total, workers))


class SharedModels(Struct):
    """`paces` has one for each gate of the shared models. A worker names one of `limiters` by its place."""

    keys: Keys = {}
    paces: list[SharedLimits] = []
    limiters: list[Limiter] = []


async def share_models(
    models: Sequence[RetryingModel], main: object, budget: JobBudget, stack: AsyncExitStack
) -> SharedModels:
    """On the driver: open the models that have keys or rate limits, and make any ephemeral keys."""
    shared = SharedModels()
    for number, model in enumerate(models):
        if not (_http(model) or model.options.rpm or model.options.tpm):
            continue
        try:
            await stack.enter_async_context(model)
        except ConfigError:
            if model is main:
                raise
            continue  # a file may define a model that the job never calls
        shared.keys[number] = []
        for endpoint in _http(model):
            credentials = await _with_key(endpoint, budget)
            if (expiring := credentials.expiring) is not None:
                shared.limiters.append(SharedKey(expiring))
                credentials = replace(credentials, key=await expiring.current(), expiring=None)
            shared.keys[number].append((credentials, expiring is not None))
        for gate in model.limiters:
            shared.paces.append(pace := SharedLimits(gate))
            shared.limiters += filter(None, (gate.rpm, gate.tpm, pace))
    return shared


async def open_shared_models(
    models: Sequence[RetryingModel], keys: Keys, client: BudgetClient, stack: AsyncExitStack
) -> list[RemoteLimits]:
    """On a worker: open the same models, with stand-ins for what `share_models` listed, in the same order."""
    paces, places = [], count()
    limiters = map(partial(RemoteLimiter, client), places)
    for number, per_endpoint in keys.items():
        for endpoint, (credentials, expires) in zip(_http(models[number]), per_endpoint, strict=True):
            if expires:
                credentials = replace(
                    credentials, key=None, expiring=RemoteKey(credentials.key or "", client, next(places))
                )
            endpoint.use_credentials(credentials)
        await stack.enter_async_context(models[number])
        for gate in models[number].limiters:
            rpm, tpm = gate.rpm and next(limiters), gate.tpm and next(limiters)
            paces.append(pace := RemoteLimits(gate, client, next(limiters)))
            gate.use_remote(pace, rpm, tpm)
    return paces


async def _with_key(endpoint: Endpoint, budget: JobBudget) -> Credentials:
    assert endpoint.credentials is not None

    def delay(error: Exception, failures: int) -> float | None:
        if isinstance(error, ProviderError) and error.disposition is not Disposition.STOP_JOB:
            return error.retry_after or Backoff().delay(failures) if failures < _KEY_ATTEMPTS else None
        return None

    bound = current_meter.set(Meter(budget))  # an ephemeral key is limited to the budget
    try:
        return replace(endpoint.credentials, key=await with_retries(endpoint.key, delay), key_env=None)
    finally:
        current_meter.reset(bound)


def _http(model: RetryingModel) -> list[Endpoint]:
    return [endpoint for endpoint in model.endpoints if endpoint.credentials is not None]
