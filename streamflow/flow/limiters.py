"""Limits on how often and how many at once, and the one retry loop with its back-off.

Both limiters serve waiters first come, first served, on one loop at a time.
"""

import asyncio
import random
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from streamflow.errors import ConfigError
from streamflow.flow.errors import check_count, check_number
from streamflow.flow.tasks import loop_clock

# Timers fire late. Crediting that much lets a rate above the loop's timer resolution be reached.
_TIMER_SLACK = 0.005
_ROUNDING = 1e-9

T = TypeVar("T")

# A generator of our own leaves a user's seeded `random` sequence alone, and differs between forked processes.
_random = random.SystemRandom()
_MOST_DOUBLINGS = 100


class ConcurrencyLimiter:
    """A semaphore whose `limit` can change while it is in use. A cancelled `acquire` holds no slot."""

    __slots__ = ("_waiters", "active", "limit")

    def __init__(self, limit: int) -> None:
        check_count("limit", limit)
        self.limit = limit
        self.active = 0
        self._waiters: OrderedDict[asyncio.Future[None], None] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.limit,)

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    def try_acquire(self) -> bool:
        """Take a slot if one is free."""
        if self.active >= self.limit:
            return False
        self.active += 1
        return True

    async def acquire(self) -> None:
        """Take a slot, without suspending if one is free."""
        if self.try_acquire():
            return
        waiter = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = None
        try:
            await waiter
        except asyncio.CancelledError:
            if waiter.cancelled():
                self._waiters.pop(waiter, None)
            else:
                self.release()
            raise

    def release(self) -> None:
        if not self.active:
            raise RuntimeError("release() was called more often than acquire()")
        self.active -= 1
        if self._waiters:
            self._admit()

    def resize(self, limit: int) -> None:
        """Change the limit. Slots held above a lower one are kept until they are released."""
        check_count("limit", limit)
        self.limit = limit
        self._admit()

    def _admit(self) -> None:
        while self._waiters and self.active < self.limit:
            waiter, _ = self._waiters.popitem(last=False)
            if not waiter.cancelled():
                self.active += 1
                waiter.set_result(None)

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(self, *exc_info: object) -> None:
        self.release()


class RateLimiter:
    """A token bucket that starts full, holds `burst` and refills at `rate_per_second`.

    A cost above the burst is admitted once the bucket is full and leaves a debt, which later callers wait out.
    A cancelled `acquire` costs nothing.
    """

    __slots__ = ("_clock", "_level", "_rate", "_stamp", "_timer", "_waiters", "burst")

    def __init__(self, rate_per_second: float, burst: float = 1) -> None:
        check_number("rate", rate_per_second)
        check_number("burst", burst)
        self._level = self.burst = float(burst)
        self._rate = float(rate_per_second)
        self._stamp = 0.0
        self._clock: Callable[[], float] = self._find_clock
        self._timer: asyncio.TimerHandle | None = None
        self._waiters: OrderedDict[asyncio.Future[None], float] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._rate, self.burst)

    @property
    def waiting(self) -> int:
        return len(self._waiters)

    @property
    def rate(self) -> float:
        """The refill per second. A new value applies at once, also to those who are waiting."""
        return self._rate

    @rate.setter
    def rate(self, rate: float) -> None:
        self.adjust(rate, self.burst)

    def adjust(self, rate_per_second: float, burst: float) -> None:
        """Change the rate and the burst at once, also for those who are waiting."""
        check_number("rate", rate_per_second)
        check_number("burst", burst)
        self._refill()
        self._rate, self.burst = rate_per_second, burst
        self._admit()

    def try_acquire(self, cost: float = 1.0) -> bool:
        """Pay `cost` if the bucket holds it and nobody is waiting."""
        if not cost >= 0.0:
            check_number("cost", cost, zero=True)
        if self._waiters:
            return False
        self._refill()
        if self._level < cost:
            return False
        self._level -= cost
        return True

    async def acquire(self, cost: float = 1.0) -> None:
        """Wait until `cost` can be paid and pay it, without suspending if it can be paid now."""
        self._clock = loop_clock()
        if self.try_acquire(cost):
            return
        waiter = asyncio.get_running_loop().create_future()
        self._waiters[waiter] = cost
        if len(self._waiters) == 1:
            self._admit()
        try:
            await waiter
        except asyncio.CancelledError:
            self._waiters.pop(waiter, None)
            self.refund(0 if waiter.cancelled() else cost)
            raise

    def refund(self, cost: float) -> None:
        """Give back part of what was paid, or charge more with a negative `cost`."""
        self._refill()
        self._level = min(self._level + cost, max(self._level, self.burst))
        self._admit()

    def _find_clock(self) -> float:
        try:
            self._clock = loop_clock()
        except RuntimeError:  # no loop has used it yet
            return self._stamp
        return self._clock()

    def _refill(self) -> None:
        now = self._clock()
        ceiling = self.burst + self._rate * _TIMER_SLACK if self._waiters else self.burst
        if self._level < ceiling and now > self._stamp:
            level = self._level + (now - self._stamp) * self._rate
            self._level = level if level < ceiling else ceiling
        self._stamp = now

    def _admit(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        self._refill()
        while self._waiters:
            waiter, cost = next(iter(self._waiters.items()))
            if not waiter.cancelled():
                delay = (min(cost, self.burst) - self._level) / self._rate
                if delay > _ROUNDING:
                    self._timer = waiter.get_loop().call_later(delay, self._admit)
                    return
                self._level -= cost
                waiter.set_result(None)
            del self._waiters[waiter]


@dataclass(frozen=True, slots=True)
class Backoff:
    """Delays that double from `initial` up to `maximum` seconds, each shortened by a random share up to `jitter`."""

    initial: float = 0.5
    maximum: float = 8.0
    jitter: float = 0.25

    def __post_init__(self) -> None:
        for name in ("initial", "maximum", "jitter"):
            check_number(name, getattr(self, name), zero=True)
        if self.jitter > 1:
            raise ConfigError(f"jitter must be between 0 and 1, not {self.jitter!r}")

    def delay(self, attempt: int) -> float:
        """Seconds to wait after attempt number `attempt` has failed, counting from 1."""
        full = min(self.maximum, self.initial * 2.0 ** min(attempt - 1, _MOST_DOUBLINGS))
        return full * (1 - self.jitter * _random.random())


async def with_retries(attempt: Callable[[], Awaitable[T]], delay: Callable[[Exception, int], float | None]) -> T:
    """Repeat `attempt` until it succeeds.

    After each failure, `delay(error, failures so far)` gives the seconds to wait, or None to raise that error.
    """
    failures = 0
    while True:
        try:
            return await attempt()
        except Exception as error:
            failures += 1
            if (seconds := delay(error, failures)) is None:
                raise
        await asyncio.sleep(seconds)
