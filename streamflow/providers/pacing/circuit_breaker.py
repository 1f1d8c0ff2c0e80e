"""Whether an endpoint is up."""

import asyncio
import math

from streamflow.flow import Backoff
from streamflow.llm.errors import ProviderError

_SUSPECT_RUN = 5
_PROBES = Backoff(0.25, 4.0)


class CircuitBreaker:
    """An endpoint is `down` from the time it is set aside until a request sent after that gets a proper answer.

    `answered` says that it has ever replied as an API does, if only with an error, and `proven_at` when the latest
    request to be answered properly was sent. Whoever holds `checking` may send a canary.
    """

    def __init__(self) -> None:
        self.down = False
        self.answered = False
        self.outages = 0
        self.failures = 0
        self.proven_at = -math.inf
        self.probe_at = self.checked_at = -math.inf
        self.checking = asyncio.Lock()
        self._down_at = -math.inf
        self._probes = 0

    def worked(self, sent_at: float) -> None:
        self.answered = True
        self.failures = 0
        if sent_at > self.proven_at:
            self.proven_at = sent_at
        if self.down and sent_at >= self._down_at:
            self.down = False

    def failed(self, error: ProviderError, now: float) -> None:
        self.failures += 1
        self.answered |= error.status is not None and error.code != "bad_reply"
        if self.down and error.retry_after:
            self.probe_at = max(self.probe_at, now + error.retry_after)

    def is_suspect(self, in_flight: int) -> bool:
        """Failures come back sooner than answers, so a run of them means little while more requests are still out."""
        return self.down or self.failures >= max(_SUSPECT_RUN if self.answered else 2, in_flight)

    def set_aside(self, now: float) -> None:
        if not self.down:
            self.down, self._down_at, self._probes = True, now, 0
            self.outages += 1
            self.probing(now)

    def probing(self, now: float) -> None:
        """Note that a request is being let through, and put off the next."""
        self._probes += 1
        self.probe_at = now + _PROBES.delay(self._probes)
