"""What a provider's rate-limit headers say may still be sent."""

import math
import time
from collections.abc import Mapping
from datetime import datetime

from streamflow.wire.errors import duration

_SPELLINGS = ("x-ratelimit-{part}-{unit}", "anthropic-ratelimit-{unit}-{part}")
# Kept in hand, since requests do not reach the provider in just the order and at just the times that they left.
_SPARE_SECONDS = 0.02


class RateLimitHeaders:
    """The provider's bucket of "requests" or "tokens", as of the latest request whose reply described it.

    The bucket refills evenly, and is full at the time of the reset. `spent` counts all that was ever sent, in `unit`.
    `share` is the part of the bucket that is ours, when several processes draw on it.
    """

    def __init__(self, unit: str) -> None:
        self.spent = 0.0
        self.share = 1.0
        self.known = False
        self._names = [
            [spelling.format(part=part, unit=unit) for part in ("remaining", "limit", "reset")]
            for spelling in _SPELLINGS
        ]
        self._as_of = -math.inf
        self._allowed = 0.0
        self._rate = math.inf

    def read(self, headers: Mapping[str, str], sent_at: float, spent_then: float) -> None:
        """Take in the reply to a request that was sent at `sent_at`, and brought `spent` to `spent_then`."""
        for remaining_name, limit_name, reset_name in self._names:
            if sent_at >= self._as_of and remaining_name in headers:
                try:
                    remaining, limit = float(headers[remaining_name]), float(headers[limit_name])
                    reset = _seconds(headers[reset_name])
                except (KeyError, ValueError):
                    return
                if 0 <= remaining < limit < math.inf and 0 < reset < math.inf:
                    self.known, self._as_of = True, sent_at
                    # Some providers state a limit for a minute, and keep a bucket that holds a few seconds of it.
                    self._rate = min((limit - remaining) / reset, limit / 60) * self.share
                    self._allowed = spent_then + remaining * self.share - self._rate * _SPARE_SECONDS

    def ready_at(self, cost: float) -> float:
        """When `cost` more can be sent."""
        return self._as_of + (self.spent + cost - self._allowed) / self._rate


def _seconds(reset: str) -> float:
    """Reads a duration such as "6m0s", a bare number of seconds, or an RFC 3339 time."""
    if "T" in reset:
        return datetime.fromisoformat(reset).timestamp() - time.time()
    return float(reset) if (seconds := duration(reset)) is None else seconds
