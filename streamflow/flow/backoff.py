"""The one retry loop, and how long to wait between attempts."""

import asyncio
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from streamflow.errors import ConfigError
from streamflow.flow.checks import check_number

T = TypeVar("T")

# A generator of our own leaves a user's seeded `random` sequence alone, and differs between forked processes.
_random = random.SystemRandom()
_MOST_DOUBLINGS = 100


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
