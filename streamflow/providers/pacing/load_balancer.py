"""Several endpoints as one. A request goes to the least loaded that is open, or waits for one to open.

A conversation stays at the endpoint that holds its prefix in cache, and so do the samples of one prompt, unless that
endpoint is closed or clearly the most loaded.
"""

import asyncio
import math
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress

from streamflow.errors import Disposition
from streamflow.flow import ConcurrencyLimiter
from streamflow.flow.tasks import loop_clock
from streamflow.llm.errors import ProviderError, StalledError
from streamflow.llm.messages import AssistantMessage
from streamflow.llm.model import Load, Request
from streamflow.llm.usage import Account
from streamflow.providers.base import Endpoint
from streamflow.providers.options import ModelOptions
from streamflow.providers.pacing.circuit_breaker import State
from streamflow.providers.pacing.concurrency import AdaptiveConcurrency
from streamflow.providers.pacing.limiter import EndpointLimiter
from streamflow.providers.prices import Price
from streamflow.wire.errors import timed_out

# Each is shown after both "waiting for" and "paced by".
RATE_LIMIT = "the rate limit"
OUTAGE = "the endpoint's recovery"
RETRY = "retries"

MOST_IN_FLIGHT = 4096
# Each request holds a socket. The rest of the limit is left to other models, tools and the job's own files.
_SHARE_OF_FILES = 0.7
_SHORTEST_NAP, _LONGEST_NAP = 0.001, 1.0
_SHORT_NAP = 0.05
_REMEMBERED = 1 << 16  # requests, at least; twice as many at most
# A request leaves its endpoint when that holds so many times the requests of another, and so many more. A follow-up
# would have its whole history read again there, and a sample only a prompt, once for all the samples after it.
_FOLLOW_UP_OVERLOAD, _SAMPLE_OVERLOAD, _OVERLOAD_REQUESTS = 3.0, 1.5, 8


class LoadBalancer:
    """Requests that find every endpoint closed wait first come, first served."""

    def __init__(self, endpoints: Sequence[Endpoint], options: ModelOptions, price: Price | None) -> None:
        self.clock = loop_clock()
        self.max_retries = options.max_retries
        self._waiting: Counter[str] = Counter()
        self._totals: Counter[str] = Counter()
        self._turn = asyncio.Lock()
        self._change = asyncio.Event()
        self._in_line = 0
        self._slots: dict[tuple[int, int], ConcurrencyLimiter] = {}
        self._ceiling = int(min(MOST_IN_FLIGHT * len(endpoints), _file_limit() * _SHARE_OF_FILES))
        windows: list[AdaptiveConcurrency] = []
        most, timeout = min(self._ceiling, MOST_IN_FLIGHT), min(options.timeout, options.idle_timeout)
        windows += (AdaptiveConcurrency(most, timeout, peers=windows) for _ in endpoints)
        self.limiters = [
            EndpointLimiter(endpoint, options, price, window, self._wake)
            for endpoint, window in zip(endpoints, windows, strict=True)
        ]
        self._only = self.limiters[0] if len(self.limiters) == 1 else None
        self._affinity = _Affinity()

    def slots(self, account: Account | None) -> ConcurrencyLimiter | None:
        """What holds a job to its fixed concurrency, though it admits extra rows while some are in back-off."""
        if account is None or account.concurrency is None:
            return None
        key = id(account), account.concurrency
        return self._slots.get(key) or self._slots.setdefault(key, ConcurrencyLimiter(account.concurrency))

    def free(self, request: Request, account: Account | None, now: float) -> EndpointLimiter | None:
        """The endpoint for a request that need not wait for anything."""
        if self._in_line:
            return None
        limiter = self._only or self._choose(request, self._candidates(account, ()), now)
        return limiter if limiter is not None and limiter.is_free(now) else None

    async def admit(
        self,
        request: Request,
        account: Account | None,
        avoid: Collection[EndpointLimiter],
        check: Callable[[float], object],
        needs_room: bool = False,
    ) -> tuple[EndpointLimiter, float]:
        """Wait until `request` may be sent, and return where to and the tokens charged there.

        It goes to one of `avoid` only if no other is up. Now and then `check` gets the seconds until one opens, and
        ends the wait by raising. If it `needs_room`, it also waits for a place in the endpoint's window.
        """
        while True:
            limiter = None if self._in_line else self._choose(request, self._candidates(account, avoid), self.clock())
            limiter = limiter or await self._wait_in_line(request, account, avoid, check)
            if needs_room and limiter.in_flight >= limiter.window.size:
                with self.waiting(OUTAGE):
                    await self.changed(_LONGEST_NAP)
            elif (tokens := await limiter.take(request, even_if_down=account is None)) is not None:
                return limiter, tokens

    def check_progress(self, since: float, account: Account) -> bool:
        """For a call that has waited `since` then: raise if its job should stop.

        A job stops when no request is in flight and nothing has been answered for the stall timeout, not even a test
        after the latest timeout, or when every endpoint is hopeless or has never been reached. Returns whether it has
        stalled but for the requests in flight.
        """
        breakers, stall_timeout = [limiter.breaker for limiter in self.limiters], account.stall_timeout
        if not any(breaker.is_up for breaker in breakers):
            since = min(since, max(breaker.failing_since for breaker in breakers))
        waited = self.clock() - max(since, *(breaker.answered_at for breaker in breakers))
        is_busy = any(limiter.in_flight for limiter in self.limiters)
        for breaker in breakers if waited >= stall_timeout and not is_busy else ():
            if breaker.examined_at < max(each.timed_out_at for each in breakers):
                breaker.poll(account)
        if is_busy or any(breaker.is_undecided for breaker in breakers):
            return waited >= stall_timeout
        error = next(filter(None, (breaker.last_error for breaker in breakers)), None)
        lost = sum(limiter.lost for limiter in self.limiters)
        cost = f". Requests that brought no answer, and may have been billed: {lost:,}" if lost else ""
        if all(breaker.state is State.DOWN and not breaker.reached for breaker in breakers):
            why = f"{error}. It has never answered: check the URL, and that the server is running"
            raise ProviderError(why, disposition=Disposition.STOP_JOB, code="unreachable")
        if error is not None and all(breaker.state is State.HOPELESS for breaker in breakers):
            raise StalledError(_hopeless(error) + cost, code="hopeless")
        if waited >= stall_timeout:
            cause = f"{error or 'the rate limit is used up'}{cost}"
            if any(breaker.refuses_all and breaker.state is not State.DOWN for breaker in breakers):
                cause += ". If just these prompts are at fault, --max-retries 0 fails them and goes on"
            raise StalledError(f"no request has succeeded for {waited:.0f} s (--stall-timeout allows more): {cause}")
        return False

    def has_better_than(self, limiter: EndpointLimiter, tried: Collection[EndpointLimiter]) -> bool:
        """Whether rows do not get through at `limiter`'s endpoint, and may at another."""
        up = (other for other in self.limiters if other.breaker.is_up)
        return limiter.is_doubtful and any(other not in tried or not other.is_doubtful for other in up)

    def has_idle_besides(self, limiter: EndpointLimiter) -> bool:
        """Whether another endpoint is up and has refused nothing since its last answer."""
        others = (other.breaker for other in self.limiters if other is not limiter)
        return any(breaker.is_up and not breaker.streak for breaker in others)

    async def changed(self, seconds: float = _SHORT_NAP * 5) -> None:
        """Wait until an endpoint changes its state or a test ends, for `seconds` at most."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._change.wait()

    @contextmanager
    def waiting(self, reason: str) -> Iterator[None]:
        """Count a request as held back for `reason`."""
        self._waiting[reason] += 1
        try:
            yield
        finally:
            self._waiting[reason] -= 1

    def count(self, total: str) -> None:
        """Add one to the field of `Load` that is so named."""
        self._totals[total] += 1

    def load(self) -> Load:
        is_up = any(limiter.breaker.is_up for limiter in self.limiters)
        waiting = self._waiting + Counter({RATE_LIMIT: sum(limiter.queued for limiter in self.limiters)})
        waiting += Counter({RATE_LIMIT if is_up else OUTAGE: self._in_line})
        in_flight = sum(limiter.in_flight for limiter in self.limiters)
        reason = max(waiting, key=waiting.__getitem__, default=None)
        if reason == RETRY and waiting[RETRY] < in_flight:  # other rows have taken their places
            reason = None
        return Load(
            capacity=max(1, min(self._capacity(), self._ceiling)),
            in_flight=in_flight,
            waiting=waiting.total(),
            waiting_for=reason,
            backing_off=0 if self._in_line else waiting[RETRY],
            retries=self._totals["retries"],
            throttled=self._totals["throttled"],
            reconnects=self._totals["reconnects"],
        )

    def _capacity(self) -> int:
        """The sum of the endpoints'. What one holds over its own takes nothing from another that has room."""
        capacities = [(limiter.capacity, limiter.in_flight) for limiter in self.limiters]
        has_room = any(in_flight < capacity for capacity, in_flight in capacities)
        return sum(max(capacity, in_flight) if has_room else capacity for capacity, in_flight in capacities)

    def _wake(self) -> None:
        self._change.set()
        self._change = asyncio.Event()

    def _candidates(self, account: Account | None, avoid: Collection[EndpointLimiter]) -> list[EndpointLimiter]:
        """The endpoints that are up, testing the others. Outside a job, if none is up, all are worth a try."""
        up = [limiter for limiter in self.limiters if limiter.breaker.is_up]
        if len(up) < len(self.limiters):
            if not up and account is None:
                up = self.limiters
            for limiter in self.limiters:
                if limiter not in up:
                    limiter.breaker.poll(account)
        if not avoid:
            return up
        untried = [limiter for limiter in up if limiter not in avoid]
        sound = [each for each in up if not each.is_doubtful] or [each for each in untried if each.has_served]
        return [limiter for limiter in untried if limiter in sound] or sound or untried or up

    def _choose(self, request: Request, candidates: list[EndpointLimiter], now: float) -> EndpointLimiter | None:
        if self._only is not None:
            return self._only if candidates and self._only.held_until <= now else None
        # A request that is queued at one endpoint cannot move to another, so no endpoint may hoard them.
        ready = [each for each in candidates if each.held_until <= now and (not each.queued or each.backlog < 1)]
        if not ready:
            return None
        best = min(ready, key=EndpointLimiter.rank)
        key, home, overload = self._affinity.look_up(request)
        if home in ready and not _is_overloaded(home, best, overload):
            best = home
        self._affinity.remember(key, best)
        return best

    async def _wait_in_line(
        self,
        request: Request,
        account: Account | None,
        avoid: Collection[EndpointLimiter],
        check: Callable[[float], object],
    ) -> EndpointLimiter:
        self._in_line += 1
        try:
            async with self._turn:
                while True:
                    candidates, now = self._candidates(account, avoid), self.clock()
                    if (limiter := self._choose(request, candidates, now)) is not None:
                        return limiter
                    delay = min((each.held_until for each in candidates), default=now + 5 * _SHORT_NAP) - now
                    check(delay)
                    # With no delay, an endpoint is open and its queue is full.
                    await self.changed(min(max(delay, _SHORTEST_NAP), _LONGEST_NAP) if delay > 0 else _SHORT_NAP)
        finally:
            self._in_line -= 1


class _Affinity:
    """Which endpoint served each recent request, by a hash of its messages."""

    def __init__(self) -> None:
        self._recent: dict[int, EndpointLimiter] = {}
        self._older: dict[int, EndpointLimiter] = {}

    def look_up(self, request: Request) -> tuple[int, EndpointLimiter | None, float]:
        """Its key, the endpoint of the request that it follows or else equals, and the overload at which it leaves."""
        key = followed = 0
        for message in request.messages:
            if type(message) is AssistantMessage:
                followed = key
            key = hash((key, message.content))  # a string remembers its hash, so the text is read only once
        recent, older = self._recent, self._older
        if home := recent.get(followed) or older.get(followed):
            return key, home, _FOLLOW_UP_OVERLOAD
        return key, recent.get(key) or older.get(key), _SAMPLE_OVERLOAD

    def remember(self, key: int, limiter: EndpointLimiter) -> None:
        if len(self._recent) >= _REMEMBERED:
            self._recent, self._older = {}, self._recent
        self._recent[key] = limiter


def _hopeless(error: ProviderError) -> str:
    advice = "Shorter answers (--max-tokens), --stream or a lower --concurrency may help. " if timed_out(error) else ""
    return (
        f"one prompt after another fails, although the endpoint answers a short test request: {error}. {advice}"
        "If just these prompts are at fault, --max-retries 0 fails them and goes on"
    )


def _is_overloaded(home: EndpointLimiter, best: EndpointLimiter, times: float) -> bool:
    """A larger server rightly holds more requests, and windows grow in leaps, so both measures must agree."""
    return home.in_flight > times * best.in_flight + _OVERLOAD_REQUESTS and home.fullness > times * best.fullness


def _file_limit() -> float:
    if sys.platform == "win32":
        return math.inf
    import resource

    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return math.inf if soft == resource.RLIM_INFINITY else soft
