"""Which of the mock's requests are throttled, meet a fault or wait, and for how long."""

import asyncio
import math
import random
from datetime import UTC, datetime, timedelta

from streamflow.server.mock.engine import PrefixCache, RunningBatch
from streamflow.server.mock.options import Fault, MockOptions


class Conditions:
    """The state behind one set of options. Times are the event loop's.

    What `previous` has under way carries on, unless the options that govern it have changed.
    """

    def __init__(self, options: MockOptions, previous: "Conditions | None" = None) -> None:
        self.options = options
        self.slots = asyncio.Semaphore(options.slots) if options.slots else None
        self.cache = PrefixCache(options.prefix_cache) if options.prefix_cache else None
        self.batch = RunningBatch(options.saturation, options.slowdown) if options.saturation else None
        self._random = random.Random(options.seed)
        self._burst = options.burst or max(1, int(options.rate_limit or 0))
        self._allowance, self._counted_at = float(self._burst), 0.0
        self._until_outage, self._outage_ends = options.outage_after, math.inf
        if previous is not None:
            old = previous.options
            if old.slots == options.slots:
                self.slots = previous.slots
            if old.prefix_cache == options.prefix_cache:
                self.cache = previous.cache
            if (old.saturation, old.slowdown) == (options.saturation, options.slowdown):
                self.batch = previous.batch
            if old.seed == options.seed:
                self._random = previous._random
            if old.rate_limit is not None:
                self._allowance, self._counted_at = previous._allowance, previous._counted_at
            if (old.outage, old.outage_after) == (options.outage, options.outage_after):
                self._until_outage, self._outage_ends = previous._until_outage, previous._outage_ends

    def fault(self, now: float) -> Fault | None:
        options = self.options
        if options.outage:
            self._until_outage -= 1
            if self._until_outage == -1:
                self._outage_ends = now + options.outage
            if self._until_outage < 0 and now < self._outage_ends:
                return options.outage_fault
        if options.fault_rate and self._random.random() < options.fault_rate:
            return self._random.choice(options.faults)
        return None

    def latency(self, prompt: str) -> float:
        options = self.options
        if options.slow_prompt is not None and options.slow_prompt in prompt:
            return options.slow_latency
        if options.latency_sigma:
            return options.latency * self._random.lognormvariate(0, options.latency_sigma)
        return options.latency

    def admit(self, now: float, anthropic: bool) -> tuple[bool, bytes]:
        """Whether the rate limit, a token bucket, lets a request in; and the headers that its reply carries."""
        if (rate := self.options.rate_limit) is None:
            return True, b""
        self._allowance = min(self._burst, self._allowance + (now - self._counted_at) * rate)
        self._counted_at = now
        admitted = self._allowance >= 1
        self._allowance -= admitted
        headers = self._announce(rate, anthropic) if self.options.limit_headers else b""
        if not admitted and self.options.retry_after:
            headers += retry_headers((1 - self._allowance) / rate)
        return admitted, headers

    def _announce(self, rate: float, anthropic: bool) -> bytes:
        until_full = (self._burst - self._allowance) / rate
        if anthropic:
            name, reset = "anthropic-ratelimit-requests-{}", (datetime.now(UTC) + timedelta(0, until_full)).isoformat()
        else:
            name, reset = "x-ratelimit-{}-requests", f"{math.ceil(until_full * 1000)}ms"
        values = {"limit": round(rate * 60), "remaining": int(self._allowance), "reset": reset}
        return "".join(f"{name.format(field)}: {value}\r\n" for field, value in values.items()).encode()


def retry_headers(seconds: float) -> bytes:
    return b"retry-after: %d\r\nretry-after-ms: %d\r\n" % (math.ceil(seconds), math.ceil(seconds * 1000))
