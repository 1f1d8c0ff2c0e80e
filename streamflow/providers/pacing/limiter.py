"""One endpoint's limits: when a request may be sent to it, and what each reply teaches."""

import asyncio
import math
from collections.abc import Callable, Mapping
from logging import DEBUG
from typing import Protocol

from streamflow.errors import Disposition
from streamflow.flow import RateLimiter
from streamflow.flow.tasks import loop_clock
from streamflow.llm.errors import ProviderError
from streamflow.llm.messages import UserMessage
from streamflow.llm.model import Listener, Reply, Request
from streamflow.llm.request import estimate_request
from streamflow.llm.resource import logger
from streamflow.llm.usage import Account, Meter, Usage
from streamflow.providers.base import Endpoint
from streamflow.providers.metering import Metered
from streamflow.providers.options import ModelOptions
from streamflow.providers.pacing.circuit_breaker import CircuitBreaker
from streamflow.providers.pacing.concurrency import AdaptiveConcurrency
from streamflow.providers.pacing.rate_limit import AdaptiveRateLimit, RateLimitHeaders
from streamflow.providers.prices import Price
from streamflow.wire.errors import may_be_billed, timed_out

# The Responses API takes no smaller cap.
_TEST = Request((UserMessage("Say OK."),), parameters={"max_tokens": 16})
_BURST_SECONDS = 0.05
# Reading headers would be the dearest step of a call, so it is done only so often.
_HEADER_CHECK_SECONDS = 0.1
_FIRST_GUESS_OF_OUTPUT = 256.0
_SPARE_ROWS = 16
_UNKNOWN_LATENCY = 60.0
REFUSAL_SECONDS = 0.5  # a hosted API that has not refused a request in this time is working on it


class Bucket(Protocol):
    """A token bucket, in this process or another. `rate` is what this process may take of it each second."""

    @property
    def rate(self) -> float: ...

    async def acquire(self, cost: float) -> None: ...

    def refund(self, cost: float) -> None: ...


class RemotePace(Protocol):
    """Stands in for an `AdaptiveConcurrency` and an `AdaptiveRateLimit` that several processes share."""

    size: int
    due: float

    @property
    def limiter(self) -> Bucket | None: ...

    def replied(self, sent_at: float, now: float, level: int) -> None: ...

    def widen(self) -> None: ...

    def timed_out(self, sent_at: float, now: float) -> None: ...

    def tick(self, now: float, sent: int) -> None: ...

    def refused(self, number: int, sent: int, now: float, retry_after: float | None) -> float: ...


class EndpointLimiter:
    """Send nothing before `held_until`, and unless `is_free`, only after `take`.

    `window` is the adaptive concurrency limit. Jobs admit rows by it; direct callers are not held to it. `lost` counts
    the requests that brought no answer and no usage, and may have been billed.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        options: ModelOptions,
        price: Price | None,
        window: AdaptiveConcurrency,
        on_change: Callable[[], None],
    ) -> None:
        self.endpoint = endpoint
        self.window: AdaptiveConcurrency | RemotePace = window
        self.breaker = CircuitBreaker(self._send_test, on_change)
        self.throttle: AdaptiveRateLimit | RemotePace = AdaptiveRateLimit()
        self.in_flight = self.queued = self.lost = 0
        self.held_until = self._refused_until = -math.inf
        self._name = endpoint.url or endpoint.name
        self._logged_pace = ""
        self._clock = loop_clock()
        self._metered = Metered(endpoint, price)
        self.rpm: Bucket | None = None
        self.tpm: Bucket | None = None
        if options.rpm:
            self.rpm = RateLimiter(options.rpm / 60, max(1.0, options.rpm / 60 * _BURST_SECONDS))
        if options.tpm:
            self.tpm = RateLimiter(options.tpm / 60, options.tpm / 60)
        self._may_widen = endpoint.hosted
        self._sent = 0
        self.requests, self.tokens = RateLimitHeaders("requests"), RateLimitHeaders("tokens")
        self._headers_due = -math.inf
        self._last_tokens = self._latency = 0.0
        self._output = _FIRST_GUESS_OF_OUTPUT

    def use_remote(self, pace: RemotePace, rpm: Bucket | None, tpm: Bucket | None) -> None:
        """Follow limits that another process keeps for all, in place of its own."""
        self.window = self.throttle = pace
        self.rpm, self.tpm = rpm, tpm

    def set_share(self, share: float) -> None:
        """Take only this fraction of what the provider's headers say is left, since other processes draw on it too."""
        self.requests.set_share(share)
        self.tokens.set_share(share)

    @property
    def is_paced(self) -> bool:
        return (self.throttle.limiter or self.rpm or self.tpm) is not None

    def is_free(self, now: float) -> bool:
        """Whether a request may be sent at once, with no `take`."""
        is_open = self.breaker.is_up and now >= self.held_until
        return is_open and (self.throttle.limiter or self.rpm or self.tpm) is None

    @property
    def has_served(self) -> bool:
        return self.breaker.served_at > -math.inf

    @property
    def is_doubtful(self) -> bool:
        """Whether it has answered no row yet, or has failed the latest few."""
        return not self.has_served or self.breaker.streak_weight > 1

    @property
    def fullness(self) -> float:
        """Its load as a share of its window."""
        return self.in_flight / self.window.size + (self.backlog if self.queued else 0.0)

    def rank(self) -> tuple[bool, float]:
        """The lower, the better a place for the next request. Of those with room, a quicker one takes more."""
        fullness = self.fullness
        return (True, fullness) if fullness >= 1 else (False, fullness * (self._latency or _UNKNOWN_LATENCY))

    @property
    def capacity(self) -> int:
        if not self.breaker.is_up:
            return self.in_flight
        capacity = self.endpoint.load().capacity or self.window.size
        if (limiter := self.throttle.limiter) is not None:
            return min(capacity, self.in_flight + int(2 * limiter.rate) + _SPARE_ROWS)
        return capacity

    @property
    def backlog(self) -> float:
        """The requests queued for its limiters, in seconds of a measured rate limit, or else in windows."""
        limiter = self.throttle.limiter
        return self.queued / (self.window.size if limiter is None else limiter.rate)

    async def take(self, request: Request, *, even_if_down: bool) -> float | None:
        """Wait for the rate limiters, and return the tokens charged.

        If the endpoint has closed meanwhile, what was taken is given back and the result is None.
        """
        tokens = self._estimate(request) if self.tpm else 0.0
        charges = ((self.tpm, tokens), (self.rpm, 1.0), (self.throttle.limiter, 1.0))
        taken = []
        self.queued += 1
        try:
            for limiter, cost in charges:
                if limiter is not None:
                    await limiter.acquire(cost)
                    taken.append((limiter, cost))
            if self._clock() < self.held_until or not (self.breaker.is_up or even_if_down):
                return None
            taken.clear()
            return tokens
        finally:
            self.queued -= 1
            for limiter, cost in taken:
                limiter.refund(cost)

    async def complete(
        self, request: Request, listen: Listener | None, meter: Meter | None, tokens: float = 0.0, earlier: int = 0
    ) -> Reply:
        """Make one attempt now, after `earlier` at the same request. `tokens` is what `take` returned."""
        sent_at = self._clock()
        if sent_at >= self.throttle.due:
            self.throttle.tick(sent_at, self._sent)
        number = self._sent = self._sent + 1
        level = self.in_flight = self.in_flight + 1
        if self._may_widen and level >= self.window.size:
            self._may_widen = False
            asyncio.get_running_loop().call_later(REFUSAL_SECONDS, self._widen)
        spent = self._spend(request, tokens) if self.requests.known or self.tokens.known else 0.0
        try:
            reply = await self._metered.complete(request, listen, meter)
        except ProviderError as error:
            self.breaker.failed(error, number, sent_at, is_retry=earlier > 0, in_flight=self.in_flight - 1)
            self._failed(error, number, sent_at)
            self._read(error.limits, number, sent_at, spent)
            self._settle(tokens, error.usage or Usage(total_tokens=0))
            self._log(f"request {number} (attempt {earlier + 1})", sent_at, error)
            raise
        finally:
            self.in_flight -= 1
        now = self._clock()
        self._latency += (now - sent_at - self._latency) / (16 if self._latency else 1)
        self.window.replied(sent_at, now, level)
        self.breaker.served(number, sent_at, now)
        if logger.isEnabledFor(DEBUG):
            self._log(f"request {number} (attempt {earlier + 1})", sent_at, reply.stop_reason)
        if now >= self._headers_due and reply.headers:
            self._read(reply.headers, number, sent_at, spent)
        if tokens or spent:
            self._settle(tokens, reply.usage)
        return reply

    def _widen(self) -> None:
        """A slow model's first replies may be a minute away, which is too long to wait for a larger window."""
        if not self.breaker.reached and self.breaker.last_error is None:
            self.window.widen()
            self._may_widen = True

    async def _send_test(self, account: Account | None) -> None:
        sent_at = self._clock()
        try:
            # A meter of its own charges it to the job, and to no row.
            reply = await self._metered.complete(_TEST, None, Meter(account))
        except ProviderError as error:
            self._log("a test request", sent_at, error)
            raise
        self._log("a test request", sent_at, reply.stop_reason)

    def _failed(self, error: ProviderError, number: int, sent_at: float) -> None:
        now = self._clock()
        if error.disposition is Disposition.THROTTLE:
            if hold := self.throttle.refused(number, self._sent, now, error.retry_after):
                self._refused_until = max(self._refused_until, now + hold)
            return
        if error.usage is None and may_be_billed(error) and error.code != "stale_connection":
            self.lost += 1
        if timed_out(error):
            self.window.timed_out(sent_at, now)

    def _log(self, what: str, sent_at: float, ending: object) -> None:
        """A line for an attempt, and one for the pace if that has changed."""
        if not logger.isEnabledFor(DEBUG):
            return
        logger.debug("%s: %s took %.3f s: %s", self._name, what, self._clock() - sent_at, ending)
        rate = "" if self.throttle.limiter is None else f", {float(f'{self.throttle.limiter.rate:.2g}'):g} requests/s"
        if (pace := f"{self.breaker.state.value}, {self.window.size} at once{rate}") != self._logged_pace:
            self._logged_pace = pace
            logger.debug("%s is %s", self._name, pace)

    def _estimate(self, request: Request) -> float:
        cap = request.parameters.get("max_tokens")
        return estimate_request(request) + (min(cap, self._output) if isinstance(cap, int) else self._output)

    def _spend(self, request: Request, tokens: float) -> float:
        """Count a request against the announced limits, and hold the next one back if they are used up."""
        if self.tokens.known:
            self._last_tokens = tokens or self._estimate(request)
            self.tokens.spend(self._last_tokens)
        self._hold()
        return self.tokens.spent

    def _read(self, headers: Mapping[str, str], number: int, sent_at: float, spent: float) -> None:
        self.requests.read(headers, sent_at, number)
        self.tokens.read(headers, sent_at, spent)
        self._hold()
        self._headers_due = self._clock() + _HEADER_CHECK_SECONDS

    def _hold(self) -> None:
        self.requests.spend(self._sent - self.requests.spent)
        self.held_until = max(self._refused_until, self.requests.ready_at(1), self.tokens.ready_at(self._last_tokens))

    def _settle(self, charged: float, usage: Usage | None) -> None:
        if usage is None:
            return
        if usage.completion_tokens is not None:
            self._output += (usage.completion_tokens - self._output) / 8
        if self.tpm is not None and usage.total_tokens is not None:
            self.tpm.refund(charged - usage.total_tokens)
