"""`RetryingModel`: endpoints that make one attempt each, as one model that retries, keeps pace and counts the cost.

A row is judged by its own attempts, and an endpoint by all rows (see `CircuitBreaker`).

In a job:
1. A failure that may have been billed spends a retry. A refusal (throttling, a 503, no connection) spends none.
2. A call with no retry left fails, once its endpoint is shown to have worked. If the endpoint was bad, the call moves
   once to one that works, which may be the same after its recovery.
3. A refusal is the row's own, and fails it, if the test request passes where the row does not: at once for a firewall's
   block, and for any other after a minute in which the row had the endpoint to itself. A whole crowd of refused rows
   is spared, since a limit on tokens looks the same, unless the user allows no retries.
4. While a call waits, `LoadBalancer.check_progress` may stop the job.

Outside a job somebody is waiting for the answer. So every failure spends a retry, and no wait is long.
"""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cached_property
from typing import Any

from msgspec import Struct

from streamflow.errors import ConfigError, Disposition
from streamflow.flow import Backoff
from streamflow.llm import tracing
from streamflow.llm.errors import ProviderError
from streamflow.llm.model import Listener, Load, ManagedModel, Reply, Request
from streamflow.llm.replay import current_calls
from streamflow.llm.resource import logger
from streamflow.llm.saved_calls import BatchResult, model_version
from streamflow.llm.usage import Account, Meter, current_meter
from streamflow.providers.base import Endpoint
from streamflow.providers.metering import abortable
from streamflow.providers.options import ModelOptions
from streamflow.providers.pacing.limiter import EndpointLimiter
from streamflow.providers.pacing.load_balancer import OUTAGE, RATE_LIMIT, RETRY, LoadBalancer
from streamflow.providers.prices import Price, listing
from streamflow.wire.errors import blocked, is_refusal, may_be_blocked, timed_out

_BACKOFF = Backoff(0.2, 4.0)
_FREE_RECONNECTS = 5
_LONGEST_WAIT = 120.0
_MOMENT = 0.25  # in which other rows may show for free that an endpoint works
_LIMIT_SECONDS, _OWN_REFUSALS = 60.0, 2  # most limits are kept by the minute, and one test may pass by luck


class Ending(Struct, frozen=True, gc=False):
    """How a reply was asked for, how it ended and who served it, under the names that a record's metadata has."""

    text: str
    stop_reason: str
    served_model: str | None
    provider: str | None
    request_id: str | None
    parameters: Mapping[str, Any]


current_endings: ContextVar[list[Ending] | None] = ContextVar("current_endings", default=None)
"""A list that gets each reply's ending, for a row whose own code builds its record and might drop that."""


class RetryingModel(ManagedModel):
    """Each attempt passes the load balancer, then one endpoint's limiter. What it learns lasts while it is open.

    Reading `price` or `context_window` may block once, to import the price list.
    """

    _balancer: LoadBalancer | None = None
    _final_load = Load()

    def __init__(self, name: str, endpoints: Sequence[Endpoint], options: ModelOptions) -> None:
        self.name = name
        self.endpoints = tuple(endpoints)
        self.options = options
        self.runs_user_code = self.endpoints[0].runs_user_code
        self._given_price = None if options.price is None else Price.parse(options.price)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_balancer": None}

    @cached_property
    def identity(self) -> dict[str, Any]:
        endpoint, options = self.endpoints[0], self.options
        parameters: dict[str, Any] = {"api": options.api} if options.api else {}
        if not options.replay_reasoning:
            parameters["replay_reasoning"] = False
        known = {"name": self.name, "routing": dict(endpoint.routing), "parameters": parameters}
        return {name: value for name, value in known.items() if value}

    @cached_property
    def version(self) -> bytes:
        return model_version(self.identity)

    @property
    def price(self) -> Price | None:
        """The user's price, or else the list price, if it is known."""
        return self._given_price or next(filter(None, (listing(each).price for each in self.endpoints)), None)

    @property
    def limiters(self) -> Sequence[EndpointLimiter]:
        """One for each endpoint, while it is open."""
        return () if self._balancer is None else self._balancer.limiters

    @cached_property
    def context_window(self) -> int | None:  # type: ignore[override]
        windows = (each.context_window or listing(each).context_window for each in self.endpoints)
        return self.options.context_window or min(filter(None, windows), default=None)

    async def open(self, stack: AsyncExitStack) -> None:
        for endpoint in self.endpoints:
            await stack.enter_async_context(endpoint)
        self._balancer = LoadBalancer(self.endpoints, self.options, self._given_price)
        stack.callback(self._close)
        for limiter in self._balancer.limiters:
            stack.push_async_callback(limiter.breaker.close)

    async def complete(self, request: Request, listen: Listener | None = None) -> Reply:
        """Answer `request`: from the saved calls of the row that asks, if they hold it, or else as `buy` does."""
        calls = current_calls.get()
        work = self.buy(request, listen) if calls is None else calls.complete(self, request, listen)
        if tracing.tracer is not None:
            answers = "text_completion" if self.options.api == "completions" else "chat"
            operation = "embeddings" if request.embed else answers
            work = tracing.tracer.model_call(self.name, operation, self.endpoints[0].url, request, work)
        reply = await work
        if (endings := current_endings.get()) is not None:
            served = reply.model, reply.provider, reply.request_id
            endings.append(Ending(reply.text, reply.stop_reason, *served, request.parameters))
        return reply

    async def read(self, result: BatchResult, request: Request) -> Reply:
        from streamflow.providers.batches import read_result

        return await read_result(self.endpoints[0], result, request)

    async def buy(self, request: Request, listen: Listener | None) -> Reply:
        """Answer `request`, with as many attempts as it takes and is allowed. Cancelling it ends any wait at once."""
        if (balancer := self._balancer) is None:
            raise ConfigError(f"{self.name} is not open: call it inside `async with model:`")
        meter = current_meter.get()
        if meter is not None and meter.wait_for_turn is not None:
            await meter.wait_for_turn(meter)
        account, now = None if meter is None else meter.account, balancer.clock()
        limiter, slots = balancer.free(request, account, now), balancer.slots(account)
        if limiter is None or (slots is not None and not slots.try_acquire()):
            return await RetryState(balancer, request, listen, meter, now).finish()
        try:
            return await limiter.complete(request, listen, meter)
        except ProviderError as error:
            failure = error
        finally:
            if slots is not None:
                slots.release()
        call = RetryState(balancer, request, listen, meter, now)
        await call.recover(limiter, failure)
        return await call.finish()

    def load(self) -> Load:
        return self._final_load if self._balancer is None else self._balancer.load()

    def preview(self, request: Request) -> Any:
        return self.endpoints[0].preview(request)

    def _close(self) -> None:
        self._final_load, self._balancer = self.load(), None


class RetryState:
    """A call that has to wait or has failed once. A row that has paid for nothing stops waiting when its job drains."""

    def __init__(
        self, balancer: LoadBalancer, request: Request, listen: Listener | None, meter: Meter | None, began: float
    ) -> None:
        self._balancer, self._request, self._listen, self._meter = balancer, request, listen, meter
        self._account = None if meter is None else meter.account
        self._slots = balancer.slots(self._account) or nullcontext()
        self._retries_left = balancer.max_retries
        self._troubled_at = self._sent_at = began
        self._attempts = self._reconnects = self._own_refusals = 0
        self._avoid: set[EndpointLimiter] = set()
        self._moving_since: float | None = None
        self._needs_room = False

    async def finish(self) -> Reply:
        while True:
            async with AsyncExitStack() as held:
                with abortable(self._meter):
                    await held.enter_async_context(self._slots)
                    limiter, tokens = await self._admit()
                self._sent_at = self._balancer.clock()
                try:
                    return await limiter.complete(self._request, self._listen, self._meter, tokens, self._attempts)
                except ProviderError as error:
                    failure = error
            await self.recover(limiter, failure)

    async def recover(self, limiter: EndpointLimiter, error: ProviderError) -> None:
        """Return when it is time for another attempt, or raise."""
        account, is_throttle = self._account, error.disposition is Disposition.THROTTLE
        self._attempts += 1
        if error.code == "stale_connection" and self._reconnects < _FREE_RECONNECTS:
            self._reconnects += 1
            return await self._back_off("reconnects", error, 0.0, RETRY)
        if limiter not in self._avoid:
            self._avoid.add(limiter)
            self._troubled_at = self._sent_at
        backoff = _BACKOFF.delay(self._attempts - self._reconnects)
        delay = (error.retry_after or backoff) if is_throttle else max(backoff, error.retry_after or 0.0)
        if account is not None and may_be_blocked(error):
            if await self._is_own_fault(limiter, account):
                raise blocked(error)
            if limiter.breaker.blocks_tests:
                raise error
        elif not (is_throttle or error.disposition is Disposition.RETRY):
            raise error
        elif account is None:
            if not self._retries_left or delay > _LONGEST_WAIT:
                raise error
            self._retries_left -= 1
        else:
            delay = min(delay, account.stall_timeout)
            await (self._after_refusal if is_refusal(error) else self._after_failure)(limiter, error, account)
        if is_throttle and self._attempts == 1 and self._balancer.has_idle_besides(limiter):
            delay = 0.0
        reason = RATE_LIMIT if is_throttle and limiter.is_paced else RETRY
        return await self._back_off("throttled" if is_throttle else "retries", error, delay, reason)

    async def _after_failure(self, limiter: EndpointLimiter, error: ProviderError, account: Account) -> None:
        was_queued = timed_out(error) and limiter.breaker.served_at > self._sent_at
        self._needs_room = was_queued and account.concurrency is None  # or it would join the same queue again
        if self._retries_left:
            self._retries_left -= 1
            return
        is_own = await self._is_own_fault(limiter, account)
        if self._moving_since is None and (not is_own or self._balancer.has_better_than(limiter, self._avoid)):
            self._moving_since = self._balancer.clock()
            return
        if not is_own:
            await self._admit()  # the row stays pending if the job stops meanwhile
        raise error

    async def _after_refusal(self, limiter: EndpointLimiter, error: ProviderError, account: Account) -> None:
        breaker, now = limiter.breaker, self._balancer.clock()
        is_long = now - max(self._troubled_at, breaker.served_at) >= min(_LIMIT_SECONDS, account.stall_timeout / 2)
        is_spared = breaker.refuses_all and self._balancer.max_retries > 0
        is_odd = is_long and not (limiter.in_flight or is_spared or error.code == "connect")
        with self._waiting(RATE_LIMIT if breaker.is_up else OUTAGE):
            is_own = is_odd and await self._works(limiter, self._sent_at, now, patience=0.0)
            self._own_refusals = self._own_refusals + 1 if is_own else 0
            if self._own_refusals >= _OWN_REFUSALS:
                raise blocked(error)
            while self._check(0.0):
                await self._balancer.changed()

    async def _admit(self) -> tuple[EndpointLimiter, float]:
        """Wait for an endpoint. The one move of rule 2 is not spent on an endpoint that may be bad."""
        balancer, account = self._balancer, self._account
        doubted: set[EndpointLimiter] = set()
        while True:
            limiter, tokens = await balancer.admit(self._request, account, self._avoid, self._check, self._needs_room)
            if self._moving_since is None or account is None:
                return limiter, tokens
            with self._waiting(OUTAGE):
                if not limiter.has_served and any(each.in_flight and not each.has_served for each in balancer.limiters):
                    await balancer.changed()  # their rows will show which endpoint is the good one
                    continue
                if await self._works(limiter, balancer.clock(), self._moving_since, account.stall_timeout):
                    return limiter, tokens
            self._avoid.add(limiter)
            if limiter in doubted or not balancer.has_idle_besides(limiter):
                self._check(0.0)
            if limiter in doubted and limiter.breaker.is_up:  # it throttles every test, and there is no better one
                return limiter, tokens
            doubted.add(limiter)

    async def _is_own_fault(self, limiter: EndpointLimiter, account: Account) -> bool:
        """Whether `limiter`'s endpoint worked when the latest attempt failed."""
        failed_at = self._balancer.clock()
        with self._waiting(OUTAGE):
            if limiter.in_flight and limiter.breaker.is_up:
                await asyncio.sleep(_MOMENT)
            async with self._slots:  # for the test, which counts toward a fixed concurrency
                return await self._works(limiter, self._sent_at, failed_at, account.stall_timeout)

    async def _works(self, limiter: EndpointLimiter, sent_at: float, failed_at: float, patience: float) -> bool:
        """The endpoint's verdict. One that throttles every test for `patience` seconds does not work."""
        breaker, until = limiter.breaker, self._balancer.clock() + patience
        while (verdict := breaker.verdict(sent_at, failed_at)) is None:
            breaker.poll(self._account)
            if not breaker.is_undecided and self._balancer.clock() >= until:
                return False
            await self._balancer.changed()
        return verdict

    async def _back_off(self, total: str, error: ProviderError, delay: float, reason: str) -> None:
        self._balancer.count(total)
        logger.debug("attempt %d follows in %.2f s or more, after: %s", self._attempts + 1, delay, error)
        if self._listen is not None:
            self._listen.retried(error, delay)
        if delay:
            with self._waiting(reason):
                await asyncio.sleep(delay)

    def _check(self, delay: float) -> bool:
        """`check_progress` in a job. Outside one, raise if `delay` is too long to wait."""
        if self._account is not None:
            return self._balancer.check_progress(self._troubled_at, self._account)
        if delay > _LONGEST_WAIT:
            why = f"the provider's rate limit allows no request for {delay:.0f} s"
            raise ProviderError(why, disposition=Disposition.THROTTLE, code="rate_limited", retry_after=delay)
        return False

    @contextmanager
    def _waiting(self, reason: str) -> Iterator[None]:
        with self._balancer.waiting(reason), abortable(self._meter):
            yield
