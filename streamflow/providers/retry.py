"""One call's attempts: which failures count against it, how long it waits, and when it gives up."""

import asyncio
from contextlib import AbstractContextManager, nullcontext, suppress

from streamflow.errors import Disposition
from streamflow.flow import Backoff
from streamflow.llm.errors import ProviderError, StalledError
from streamflow.llm.messages import UserMessage
from streamflow.llm.model import Listener, Reply, Request
from streamflow.llm.usage import Meter
from streamflow.providers.gate import Gate
from streamflow.providers.pool import OUTAGE, RATE_LIMIT, RETRY, Pool

_BACKOFF = Backoff()
_FREE_RECONNECTS = 5
# Outside a job somebody is waiting for the answer, and would rather have the error than a longer wait.
_LONGEST_WAIT = 120.0
# The Responses API takes no smaller cap.
_CANARY = Request((UserMessage("Say OK."),), parameters={"max_tokens": 16})
_CANARY_TRIES = 3
_NAP = 1.0


class Call:
    """A call that has to wait or has failed once.

    In a job, throttling and outages spend no retries, and a row fails only at an endpoint that is shown to work: by
    another row, or else by a tiny canary request. A row that has paid for nothing stops waiting when the job drains.
    """

    def __init__(
        self, pool: Pool, max_retries: int, request: Request, listen: Listener | None, meter: Meter | None
    ) -> None:
        self._pool = pool
        self._max_retries = max_retries
        self._request = request
        self._listen = listen
        self._meter = meter
        self._account = meter and meter.account
        self._began = pool.clock()
        self._failures = self._refusals = self._reconnects = 0

    async def finish(self) -> Reply:
        while True:
            with self._abortable():
                gate, tokens = await self._pool.admit(self._request, self._check, patient=self._account is not None)
            try:
                return await gate.complete(self._request, self._listen, self._meter, tokens)
            except ProviderError as error:
                await self.recover(gate, error)

    async def recover(self, gate: Gate, error: ProviderError) -> None:
        """Return when it is time for another attempt, or raise."""
        if error.disposition is Disposition.THROTTLE:
            await self._after_refusal(gate, error)
        elif error.disposition is not Disposition.RETRY:
            raise error
        elif error.code == "stale_connection" and self._reconnects < _FREE_RECONNECTS:
            self._reconnects += 1
            self._pool.reconnects += 1
            await self._wait(error, 0.0, RETRY)
        elif self._account is None:
            if gate.health.is_suspect(gate.in_flight):
                gate.health.set_aside(self._pool.clock())
            # A probe's failure says nothing of the call, which another endpoint can take at once.
            await self._retry(error, excused=gate.health.down and not self._pool.is_down)
        else:
            await self._after_failure_in_job(gate, error)

    async def _after_refusal(self, gate: Gate, error: ProviderError) -> None:
        self._pool.throttled += 1
        self._refusals += 1
        delay = error.retry_after or _BACKOFF.delay(self._refusals)
        if self._account is None:
            self._spend_retry(error, delay)
        elsewhere = any(other.trouble is None for other in self._pool.gates if other is not gate)
        await self._wait(error, 0.0 if elsewhere else delay, RATE_LIMIT if gate.is_paced else RETRY)

    async def _after_failure_in_job(self, gate: Gate, error: ProviderError) -> None:
        health, failed_at = gate.health, self._pool.clock()
        outages = health.outages
        if health.is_suspect(gate.in_flight):
            await self._examine(gate, error, failed_at, only_if_suspect=True)
        if health.down or health.outages != outages:
            self._failures = 0
            await self._retry(error, excused=True)
        elif error.code == "connect":  # it cannot be the row's fault
            self._refusals += 1
            self._pool.retries += 1
            await self._wait(error, _BACKOFF.delay(self._refusals), RETRY)
        else:
            if self._max_retries:
                await self._retry(error, excused=False)
            else:
                await self._sleep(_BACKOFF.delay(1), RETRY)
            if self._failures == self._max_retries:
                await self._examine(gate, error, failed_at, only_if_suspect=False)
            if health.down or health.outages != outages:
                self._failures = 0
                if not self._max_retries:
                    await self._retry(error, excused=True)
            elif not self._max_retries:
                raise error

    async def _examine(self, gate: Gate, error: ProviderError, since: float, *, only_if_suspect: bool) -> None:
        """Set the endpoint aside, unless a request that was sent after `since` gets an answer."""
        health, was_down = gate.health, gate.health.down
        self._pool.waiting[OUTAGE] += 1
        try:
            with self._abortable():
                await health.checking.acquire()
        finally:
            self._pool.waiting[OUTAGE] -= 1
        try:
            settled = health.proven_at >= since or health.down != was_down
            if not settled and (health.is_suspect(gate.in_flight) or not only_if_suspect):
                if error.code == "connect" or not await self._canary_lives(gate):
                    health.set_aside(self._pool.clock())
        finally:
            health.checking.release()
        if self._pool.is_down and not any(other.health.answered for other in self._pool.gates):
            raise ProviderError(
                f"{error}. It has never answered: check the URL, and that the server is running",
                disposition=Disposition.STOP_JOB,
                code="unreachable",
            ) from None

    async def _canary_lives(self, gate: Gate) -> bool:
        began = self._pool.clock()
        if gate.health.down and began - gate.health.checked_at < _NAP / 4:
            return False
        for _ in range(1 if gate.health.down else _CANARY_TRIES):
            with suppress(ProviderError):
                # A meter of its own charges the canary to the job, and to no row.
                await gate.complete(_CANARY, None, Meter(self._account), 0.0)
            gate.health.checked_at = self._pool.clock()
            if gate.health.proven_at >= began:
                return True
        return False

    async def _retry(self, error: ProviderError, *, excused: bool) -> None:
        delay = 0.0
        if not excused:
            delay = max(_BACKOFF.delay(self._failures + 1), error.retry_after or 0.0)
            self._spend_retry(error, delay)
        self._pool.retries += 1
        await self._wait(error, delay, RETRY)

    def _spend_retry(self, error: ProviderError, delay: float) -> None:
        if self._failures >= self._max_retries or (self._account is None and delay > _LONGEST_WAIT):
            raise error
        self._failures += 1

    async def _wait(self, error: ProviderError, delay: float, reason: str) -> None:
        if self._listen is not None:
            self._listen.retried(error, delay)
        await self._sleep(delay, reason)

    async def _sleep(self, delay: float, reason: str) -> None:
        self._check(0.0)
        self._pool.waiting[reason] += 1
        try:
            with self._abortable():
                while delay > 0:
                    await asyncio.sleep(min(delay, _NAP))
                    delay -= _NAP
                    self._check(0.0)
        finally:
            self._pool.waiting[reason] -= 1

    def _check(self, delay: float) -> None:
        """Raise if this call has waited long enough, or outside a job, if `delay` more would be too long."""
        gates = self._pool.gates
        trouble = next((gate.trouble for gate in gates if gate.trouble is not None), None)
        if self._account is None:
            if delay > _LONGEST_WAIT:
                why = f"the provider's rate limit allows no request for {delay:.0f} s"
                raise ProviderError(why, disposition=Disposition.THROTTLE, code="rate_limit", retry_after=delay)
            return
        waited = self._pool.clock() - max(self._began, *(gate.succeeded_at for gate in gates))
        if waited >= self._account.stall_timeout and (trouble or not any(gate.in_flight for gate in gates)):
            why = trouble or "the provider's rate limit is used up"
            raise StalledError(f"no request has succeeded for {waited:.0f} s (--stall-timeout allows more): {why}")

    def _abortable(self) -> AbstractContextManager[None, None]:
        if self._meter is None or self._account is None or self._meter.usage is not None:
            return nullcontext()
        return self._account.draining.scope()
