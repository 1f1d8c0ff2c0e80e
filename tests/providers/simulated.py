"""Servers and a job on the virtual clock, for testing pace over minutes in milliseconds."""

import asyncio
import math
import random
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, field

from streamflow.errors import Disposition
from streamflow.flow import CancelToken, ConcurrencyLimiter
from streamflow.llm.errors import BudgetError, ProviderError
from streamflow.llm.messages import AssistantMessage, UserMessage
from streamflow.llm.model import Reply, Request
from streamflow.llm.request import estimate_request
from streamflow.llm.usage import Meter, Usage, current_meter
from streamflow.providers.base import Endpoint
from streamflow.providers.options import ModelOptions
from streamflow.providers.retry import RetryingModel
from streamflow.server.mock.conditions import PrefixCache
from tests.flow.clock import now

USAGE = Usage(10, 20, 30)


def ask(text="hi", **parameters):
    return Request([UserMessage(text)], parameters=parameters)


def server_error(**fields):
    return ProviderError("HTTP 500", **{"disposition": Disposition.RETRY, "status": 500} | fields)


def no_connection():
    return ProviderError("could not connect", disposition=Disposition.RETRY, code="connect")


def throttled(retry_after=None):
    return ProviderError("HTTP 429", disposition=Disposition.THROTTLE, status=429, retry_after=retry_after)


def stacked(*endpoints, **options):
    return RetryingModel("simulated", endpoints, ModelOptions(**options))


class Bucket:
    """A rate limit as most providers keep it."""

    def __init__(self, rate, burst=None, *, retry_after=False, announce=False):
        self.rate, self.burst, self.retry_after, self.announce = rate, burst or max(1, rate), retry_after, announce
        self.level, self.at = self.burst, 0.0

    def __call__(self):
        self.level, self.at = min(self.burst, self.level + (now() - self.at) * self.rate), now()
        if self.level < 1:
            raise throttled(math.ceil((1 - self.level) / self.rate) if self.retry_after else None)
        self.level -= 1
        reset = (self.burst - self.level) / self.rate
        values = {"limit": self.rate * 60, "remaining": int(self.level), "reset": f"{reset * 1000:.0f}ms"}
        return {f"x-ratelimit-{name}-requests": str(value) for name, value in values.items()} if self.announce else None


class FixedWindow:
    """A rate limit that starts afresh every `seconds`."""

    def __init__(self, count, seconds, *, retry_after=False):
        self.count, self.seconds, self.retry_after, self.used = count, seconds, retry_after, Counter()

    def __call__(self):
        period, into = divmod(now(), self.seconds)
        self.used[period] += 1
        if self.used[period] > self.count:
            raise throttled(math.ceil(self.seconds - into) if self.retry_after else None)


class Server(Endpoint):
    """`latency` is seconds or a function of the prompt. `fault` gets the prompt, and may return an error to raise.

    `prompts` counts each prompt's requests, and `refused` those of them that were not billed.
    """

    name = "simulated"
    refusal_delay = staticmethod(lambda: 0.002)

    def __init__(self, latency=0.1, *, sigma=0.0, slots=None, limit=None, fault=None, timeout=None, batch=None, seed=0):
        self.latency, self.sigma, self.limit, self.fault, self.timeout = latency, sigma, limit, fault, timeout
        self.slots = asyncio.Semaphore(slots) if slots else nullcontext()
        self.batch, self.answer_times = batch, []
        self.random = random.Random(seed)
        self.arrivals, self.cancelled, self.prompts, self.refused = [], [], Counter(), Counter()
        self.active = self.peak = self.answered = self.errors = 0

    async def complete(self, request, listen=None):
        prompt = request.messages[-1].content
        self.arrivals.append(now())
        self.prompts[prompt] += 1
        try:
            if error := self.fault and self.fault(prompt):
                raise error
            headers = self.limit and self.limit()
        except ProviderError as error:
            self.errors += 1
            self.refused[prompt] += error.code == "connect" or error.status in (403, 429, 503)
            await asyncio.sleep(self.refusal_delay())
            raise
        self.active += 1
        self.peak = max(self.peak, self.active)
        try:
            async with asyncio.timeout(self.timeout), self.slots:
                latency = self.latency(prompt) if callable(self.latency) else self.latency
                with nullcontext() if self.batch is None else self.batch.joined():
                    work = asyncio.sleep if self.batch is None else self.batch.work
                    await work(latency * self.random.lognormvariate(0, self.sigma))
        except TimeoutError:
            self.errors += 1
            raise server_error(code="timeout", status=None) from None
        except asyncio.CancelledError:
            self.cancelled.append(prompt)
            raise
        finally:
            self.active -= 1
        self.answered += 1
        self.answer_times.append(now())
        return Reply(AssistantMessage(prompt), usage=USAGE, headers=headers)


@dataclass
class Account:
    stall_timeout: float = 600.0
    concurrency: int | None = None
    remaining: float | None = None
    draining: CancelToken = field(default_factory=CancelToken)
    usage: Usage = field(default_factory=Usage)
    settled: list = field(default_factory=list)

    async def reserve(self, usd):
        if usd > self.remaining:
            raise BudgetError("used up")

    def settle(self, reserved, spent):
        self.settled.append((reserved, spent))
        self.remaining -= spent

    def record(self, usage):
        self.usage += usage


async def row(model, request, account):
    binding = current_meter.set(Meter(account))
    try:
        return await model.complete(request)
    finally:
        current_meter.reset(binding)


async def echo(model, prompt, account):
    assert (await row(model, ask(prompt), account)).text == prompt


async def job(model, prompts, work=echo, **account_fields):
    """Admit rows as a job does, and return the prompts of those that failed. An error that stops a job is raised."""
    account, limiter, failed = Account(**account_fields), ConcurrencyLimiter(1), []

    async def follow():
        while True:
            load = model.load()
            wanted = account.concurrency or load.capacity
            limiter.resize(wanted + min(load.backing_off, 4 * wanted))
            await asyncio.sleep(max(0.02, now() / 2000))

    async def run(prompt):
        try:
            await work(model, prompt, account)
        except ProviderError as error:
            if error.disposition is Disposition.STOP_JOB:
                raise
            failed.append(prompt)
        finally:
            limiter.release()

    try:
        async with model, asyncio.TaskGroup() as outer:
            follower = outer.create_task(follow())
            async with asyncio.TaskGroup() as rows:
                for prompt in map(str, range(prompts)) if isinstance(prompts, int) else prompts:
                    await limiter.acquire()
                    rows.create_task(run(prompt))
            follower.cancel()
    except ExceptionGroup as group:
        raise group.exceptions[0].exceptions[0] from None
    return failed


class Replica(Endpoint):
    """A server with the mock's prefix cache, where reading a prompt takes longer than answering it."""

    name = "simulated"

    def __init__(self, slots=16, cache_tokens=10**7):
        self.slots, self.cache, self.served = asyncio.Semaphore(slots), PrefixCache(cache_tokens), []

    async def complete(self, request, listen=None):
        reply = Reply(AssistantMessage(f"answer {len(request.messages)}"))
        async with self.slots:
            unread = estimate_request(request) - self.cache.use(request, reply)
            await asyncio.sleep(0.05 + max(unread, 0) / 5000)
        self.served.append((request.messages[0].content, len(request.messages)))
        return reply
