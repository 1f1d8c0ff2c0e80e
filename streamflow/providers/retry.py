"""One call's attempts: which failures count against it, how long it waits, and when it gives up."""

import asyncio
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, nullcontext, suppress

from streamflow.errors import Disposition
from streamflow.flow import Backoff
from streamflow.llm.errors import ProviderError, StalledError
from streamflow.llm.messages import UserMessage
from streamflow.llm.model import Listener, Reply, Request
from streamflow.llm.usage import Meter
from streamflow.providers.metering import abortable
from streamflow.providers.pacing.limiter import EndpointLimiter
from streamflow.providers.pacing.load_balancer import OUTAGE, RATE_LIMIT, RETRY, LoadBalancer

_BACKOFF = Backoff(0.2, 4.0)
_FREE_RECONNECTS = 5
# Outside a job somebody is waiting for the answer, and would rather have the error than a longer wait.
_LONGEST_WAIT = 120.0
# The Responses API takes no smaller cap.
_CANARY = Request((UserMessage("Say OK."),), parameters={"max_tokens": 16})
_CANARY_TRIES = 3
_MOMENT = 0.25
_NAP = 1.0


class RetryState:
    """A call that has to wait or has failed once.

    In a job, throttling and outages spend no retries, and a row fails only at an endpoint that is shown to work: by
    another row, or else by a tiny canary request. A row that has paid for nothing stops waiting when the job drains.
    """

    def __init__(
        self, balancer: LoadBalancer, max_retries: int, request: Request, listen: Listener | None, meter: Meter | None
    ) -> None:
        self._balancer = balancer
        self._max_retries = max_retries
        self._request = request
        self._listen = listen
        self._meter = meter
        self._account = None if meter is None else meter.account
        self._troubled_at = balancer.clock()
        self._failures = self._refusals = self._reconnects = 0

    async def finish(self) -> Reply:
        slots = self._balancer.slots(self._account)
        while True:
            async with AsyncExitStack() as held:
                with abortable(self._meter):
                    if slots is not None:
                        await held.enter_async_context(slots)
                    gate, tokens = await self._balancer.admit(
                        self._request, self._check, patient=self._account is not None
                    )
                try:
                    return await gate.complete(self._request, self._listen, self._meter, tokens)
                except ProviderError as error:
                    failure = error
            await self.recover(gate, failure)

    async def recover(self, gate: EndpointLimiter, error: ProviderError) -> None:
        """Return when it is time for another attempt, or raise."""
        if error.disposition is Disposition.THROTTLE:
            await self._after_refusal(gate, error)
        elif error.disposition is not Disposition.RETRY:
            raise error
        elif error.code == "stale_connection" and self._reconnects < _FREE_RECONNECTS:
            self._reconnects += 1
            self._balancer.reconnects += 1
            await self._wait(error, 0.0, RETRY)
        elif self._account is None:
            if gate.health.is_suspect(gate.in_flight):
                gate.health.set_aside(self._balancer.clock())
            # A probe's failure says nothing of the call, which another endpoint can take at once.
            await self._retry(error, excused=gate.health.down and not self._balancer.is_down)
        else:
            await self._after_failure_in_job(gate, error)

    async def _after_refusal(self, gate: EndpointLimiter, error: ProviderError) -> None:
        self._balancer.throttled += 1
        self._refusals += 1
        delay = error.retry_after or _BACKOFF.delay(self._refusals)
        if self._account is None:
            self._spend_retry(error, delay)
        elsewhere = any(other.trouble is None for other in self._balancer.limiters if other is not gate)
        await self._wait(error, 0.0 if elsewhere else delay, RATE_LIMIT if gate.is_paced else RETRY)

    async def _after_failure_in_job(self, gate: EndpointLimiter, error: ProviderError) -> None:
        health, now = gate.health, self._balancer.clock()
        outages = health.outages
        if self._failures >= self._max_retries and error.code != "connect":
            await self._examine(gate, error, since=self._troubled_at if self._failures else now)
        elif health.is_suspect(gate.in_flight):
            await self._examine(gate, error, since=now)
        if self._balancer.is_down or health.outages != outages:
            self._failures = 0
        if health.down or health.outages != outages:
            await self._retry(error, excused=True)
        elif error.code == "connect":  # it cannot be the row's fault
            self._refusals += 1
            self._balancer.retries += 1
            await self._wait(error, _BACKOFF.delay(self._refusals), RETRY)
        else:
            self._troubled_at = now
            await self._retry(error, excused=False)

    async def _examine(self, gate: EndpointLimiter, error: ProviderError, since: float) -> None:
        """Set the endpoint aside, unless a request that was sent after `since` gets a proper answer."""
        health, was_down = gate.health, gate.health.down
        with self._waiting(OUTAGE):
            async with health.checking:
                in_doubt = health.proven_at < since and health.down == was_down
                if in_doubt and (error.code == "connect" or not await self._is_alive(gate, since)):
                    health.set_aside(self._balancer.clock())
        if self._balancer.is_down and not any(other.health.answered for other in self._balancer.limiters):
            raise ProviderError(
                f"{error}. It has never answered: check the URL, and that the server is running",
                disposition=Disposition.STOP_JOB,
                code="unreachable",
            ) from None

    async def _is_alive(self, gate: EndpointLimiter, since: float) -> bool:
        health = gate.health
        if health.down:
            if self._balancer.clock() - health.checked_at >= _MOMENT:
                await self._send_canary(gate)
            return not health.down
        if gate.in_flight and not health.is_suspect(gate.in_flight):
            await asyncio.sleep(_MOMENT)  # other rows may answer the question for free
        for _ in range(_CANARY_TRIES):
            if health.proven_at < since:
                async with self._balancer.slots(self._account) or nullcontext():
                    await self._send_canary(gate)
        return health.proven_at >= since

    async def _send_canary(self, gate: EndpointLimiter) -> None:
        with suppress(ProviderError):
            # A meter of its own charges the canary to the job, and to no row.
            await gate.complete(_CANARY, None, Meter(self._account), 0.0)
        gate.health.checked_at = self._balancer.clock()

    async def _retry(self, error: ProviderError, *, excused: bool) -> None:
        delay = 0.0
        if not excused:
            delay = max(_BACKOFF.delay(self._failures + 1), error.retry_after or 0.0)
            self._spend_retry(error, delay)
        self._balancer.retries += 1
        await self._wait(error, delay, RETRY)

    def _spend_retry(self, error: ProviderError, delay: float) -> None:
        if self._failures >= self._max_retries or (self._account is None and delay > _LONGEST_WAIT):
            raise error
        self._failures += 1

    async def _wait(self, error: ProviderError, delay: float, reason: str) -> None:
        if self._listen is not None:
            self._listen.retried(error, delay)
        self._check(0.0)
        with self._waiting(reason):
            while delay > 0:
                await asyncio.sleep(min(delay, _NAP))
                delay -= _NAP
                self._check(0.0)

    def _check(self, delay: float) -> None:
        """Raise if this call has waited long enough, or outside a job, if `delay` more would be too long."""
        limiters = self._balancer.limiters
        trouble = next((gate.trouble for gate in limiters if gate.trouble is not None), None)
        if self._account is None:
            if delay > _LONGEST_WAIT:
                why = f"the provider's rate limit allows no request for {delay:.0f} s"
                raise ProviderError(why, disposition=Disposition.THROTTLE, code="rate_limited", retry_after=delay)
            return
        waited = self._balancer.clock() - max(self._troubled_at, *(gate.succeeded_at for gate in limiters))
        if waited >= self._account.stall_timeout and (trouble or not any(gate.in_flight for gate in limiters)):
            cause = trouble or "the provider's rate limit is used up"
            raise StalledError(f"no request has succeeded for {waited:.0f} s (--stall-timeout allows more): {cause}")

    @contextmanager
    def _waiting(self, reason: str) -> Iterator[None]:
        self._balancer.waiting[reason] += 1
        try:
            with abortable(self._meter):
                yield
        finally:
            self._balancer.waiting[reason] -= 1
