"""One call's attempts. A row is judged by its own attempts, and an endpoint by all rows (see `CircuitBreaker`).

In a job:
1. A failure that may have been billed spends a retry. A refusal, or a failure to connect, spends none.
2. A call with no retry left fails, once its endpoint is shown to have worked. If the endpoint was bad, the call moves
   once to one that works, which may be the same after its recovery.
3. A refusal is the row's own, and fails it, if the test request passes where the row does not: at once for a firewall's
   block, and for throttling after a minute in which the row had the endpoint to itself.
4. The job stops when no request is in flight and nothing has been answered for the stall timeout, or every endpoint is
   hopeless or has never been reached.

Outside a job somebody is waiting for the answer. So every failure spends a retry, and no wait is long.
"""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, nullcontext

from streamflow.errors import Disposition
from streamflow.flow import Backoff
from streamflow.llm.errors import ProviderError, StalledError
from streamflow.llm.model import Listener, Reply, Request
from streamflow.llm.resource import logger
from streamflow.llm.usage import Meter
from streamflow.providers.metering import abortable
from streamflow.providers.pacing.circuit_breaker import State
from streamflow.providers.pacing.limiter import EndpointLimiter
from streamflow.providers.pacing.load_balancer import OUTAGE, RATE_LIMIT, RETRY, LoadBalancer
from streamflow.wire.errors import blocked, may_be_blocked, timed_out

_BACKOFF = Backoff(0.2, 4.0)
_FREE_RECONNECTS = 5
_LONGEST_WAIT = 120.0
_MOMENT = 0.25  # in which other rows may show for free that an endpoint works
# Most limits are kept by the minute. One test may pass by luck, and a crowd of refused rows is not at fault.
_LIMIT_SECONDS, _OWN_REFUSALS, _CROWD = 60.0, 2, 8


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
        self._tried: set[EndpointLimiter] = set()
        self._failed_at: set[EndpointLimiter] = set()
        self._avoid = self._failed_at  # by the next attempt
        self._moving_since: float | None = None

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
        if limiter not in self._tried:
            self._tried.add(limiter)
            self._troubled_at = self._sent_at
        self._attempts += 1
        if error.code == "stale_connection" and self._reconnects < _FREE_RECONNECTS:
            self._reconnects += 1
            await self._back_off("reconnects", error, 0.0, RETRY)
        elif error.disposition is Disposition.THROTTLE:
            await self._after_refusal(limiter, error)
        elif error.disposition is Disposition.RETRY:
            await self._after_failure(limiter, error)
        elif self._account is not None and may_be_blocked(error) and await self._is_own_fault(limiter):
            raise blocked(error)
        else:
            raise error

    async def _admit(self) -> tuple[EndpointLimiter, float]:
        """Wait for an endpoint. The one move of rule 2 is not spent on an endpoint that may be bad."""
        while True:
            limiter, tokens = await self._balancer.admit(self._request, self._account, self._avoid, self._check)
            if self._moving_since is None:
                return limiter, tokens
            with self._waiting(OUTAGE):
                if await self._works(limiter, self._balancer.clock(), self._moving_since):
                    return limiter, tokens
            self._avoid = self._avoid | {limiter}
            if not self._balancer.has_idle_besides(limiter):
                self._check(0.0)

    async def _after_failure(self, limiter: EndpointLimiter, error: ProviderError) -> None:
        self._avoid = self._failed_at = self._failed_at | {limiter}
        delay = self._delay(error)
        if self._account is None:
            self._spend_retry(error, delay)
        elif await self._is_excused(limiter, error):
            pass
        elif self._retries_left:
            self._retries_left -= 1
        elif self._moving_since is not None:
            if not await self._is_own_fault(limiter):
                await self._admit()  # the row stays pending if the job stops meanwhile
            raise error
        elif await self._is_own_fault(limiter) and not self._balancer.has_better_than(limiter):
            raise error
        else:
            self._moving_since = self._balancer.clock()
        await self._back_off("retries", error, delay, RETRY)

    async def _is_excused(self, limiter: EndpointLimiter, error: ProviderError) -> bool:
        """A 503 is not billed, but a server may keep giving one to a prompt that it cannot handle."""
        if error.status == 503 and not (limiter.breaker.is_up and self._retries_left):
            return not await self._is_own_fault(limiter)
        return error.code == "connect"

    async def _after_refusal(self, limiter: EndpointLimiter, error: ProviderError) -> None:
        delay, self._avoid = self._delay(error), self._failed_at
        if self._account is None:
            self._spend_retry(error, delay)
        else:
            delay = min(delay, self._account.stall_timeout)
            alone_for = self._balancer.clock() - max(self._troubled_at, limiter.breaker.served_at)
            is_odd = alone_for >= min(_LIMIT_SECONDS, self._account.stall_timeout / 2) and not limiter.in_flight
            is_own = is_odd and limiter.breaker.streak < _CROWD and await self._is_refused_alone(limiter)
            self._own_refusals = self._own_refusals + 1 if is_own else 0
            if self._own_refusals >= _OWN_REFUSALS:
                raise blocked(error)
            with self._waiting(RATE_LIMIT):
                while self._check(0.0):
                    await self._balancer.changed()
        if self._attempts == 1 and self._balancer.has_idle_besides(limiter):
            delay, self._avoid = 0.0, {limiter}
        await self._back_off("throttled", error, delay, RATE_LIMIT if limiter.is_paced else RETRY)

    async def _is_refused_alone(self, limiter: EndpointLimiter) -> bool:
        """Whether a test that follows the refusal at once is answered."""
        breaker, refused_at = limiter.breaker, self._balancer.clock()
        with self._waiting(RATE_LIMIT):
            breaker.poll(self._account)
            while breaker.is_undecided:
                await self._balancer.changed()
                if breaker.is_undecided:
                    breaker.poll(self._account)
        return bool(breaker.verdict(self._sent_at, refused_at))

    async def _is_own_fault(self, limiter: EndpointLimiter) -> bool:
        """Whether `limiter`'s endpoint worked when the latest attempt failed."""
        failed_at = self._balancer.clock()
        with self._waiting(OUTAGE):
            if limiter.in_flight and limiter.breaker.is_up:
                await asyncio.sleep(_MOMENT)
            async with self._slots:  # for the test, which counts toward a fixed concurrency
                return await self._works(limiter, self._sent_at, failed_at)

    async def _works(self, limiter: EndpointLimiter, sent_at: float, failed_at: float) -> bool:
        """The endpoint's verdict. One that throttles every test for the stall timeout does not work."""
        assert self._account is not None
        breaker, until = limiter.breaker, self._balancer.clock() + self._account.stall_timeout
        while breaker.verdict(sent_at, failed_at) is None and (breaker.is_undecided or self._balancer.clock() < until):
            breaker.poll(self._account)
            await self._balancer.changed()
        return bool(breaker.verdict(sent_at, failed_at))

    def _delay(self, error: ProviderError) -> float:
        backoff = _BACKOFF.delay(self._attempts - self._reconnects)
        if error.disposition is Disposition.THROTTLE:
            return error.retry_after or backoff
        return max(backoff, error.retry_after or 0.0)

    def _spend_retry(self, error: ProviderError, delay: float) -> None:
        if not self._retries_left or delay > _LONGEST_WAIT:
            raise error
        self._retries_left -= 1

    async def _back_off(self, total: str, error: ProviderError, delay: float, reason: str) -> None:
        self._balancer.count(total)
        logger.debug("attempt %d follows in %.2f s or more, after: %s", self._attempts + 1, delay, error)
        if self._listen is not None:
            self._listen.retried(error, delay)
        if delay:
            with self._waiting(reason):
                await asyncio.sleep(delay)

    def _check(self, delay: float) -> bool:
        """Raise if the job should stop, or outside a job, if `delay` is too long to wait.

        Returns whether the job has stalled but for the requests in flight, whose outcome decides.
        """
        if self._account is None:
            if delay > _LONGEST_WAIT:
                why = f"the provider's rate limit allows no request for {delay:.0f} s"
                raise ProviderError(why, disposition=Disposition.THROTTLE, code="rate_limited", retry_after=delay)
            return False
        breakers = [limiter.breaker for limiter in self._balancer.limiters]
        since = self._troubled_at
        if not any(breaker.is_up for breaker in breakers):
            since = min(since, max(breaker.failing_since for breaker in breakers))
        waited = self._balancer.clock() - max(since, *(breaker.answered_at for breaker in breakers))
        is_stalled = waited >= self._account.stall_timeout
        if any(limiter.in_flight or limiter.breaker.is_undecided for limiter in self._balancer.limiters):
            return is_stalled
        error = next(filter(None, (breaker.last_error for breaker in breakers)), None)
        if all(breaker.state is State.DOWN and not breaker.reached for breaker in breakers):
            why = f"{error}. It has never answered: check the URL, and that the server is running"
            raise ProviderError(why, disposition=Disposition.STOP_JOB, code="unreachable")
        if error is not None and all(breaker.state is State.HOPELESS for breaker in breakers):
            raise StalledError(_hopeless(error) + self._lost(), code="hopeless")
        if is_stalled:
            cause = f"{error or 'the rate limit is used up'}{self._lost()}"
            raise StalledError(f"no request has succeeded for {waited:.0f} s (--stall-timeout allows more): {cause}")
        return False

    def _lost(self) -> str:
        lost = sum(limiter.lost for limiter in self._balancer.limiters)
        return f". Requests that brought no answer, and may have been billed: {lost:,}" if lost else ""

    @contextmanager
    def _waiting(self, reason: str) -> Iterator[None]:
        with self._balancer.waiting(reason), abortable(self._meter):
            yield


def _hopeless(error: ProviderError) -> str:
    advice = "Shorter answers (--max-tokens), --stream or a lower --concurrency may help. " if timed_out(error) else ""
    return (
        f"one prompt after another fails, although the endpoint answers a short test request: {error}. {advice}"
        "If just these prompts are at fault, --max-retries 0 fails them and goes on"
    )
