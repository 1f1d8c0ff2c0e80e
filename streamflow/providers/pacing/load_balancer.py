"""Several endpoints as one: each request goes to the least loaded that is open, or waits for one to open."""

import asyncio
import math
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress

from streamflow.flow import ConcurrencyLimiter
from streamflow.flow.tasks import loop_clock
from streamflow.llm.model import Load, Request
from streamflow.llm.usage import Account
from streamflow.providers.base import Endpoint
from streamflow.providers.options import ModelOptions
from streamflow.providers.pacing.limiter import EndpointLimiter
from streamflow.providers.prices import Price

# Each is shown after both "waiting for" and "paced by".
RATE_LIMIT = "the rate limit"
OUTAGE = "the endpoint's recovery"
RETRY = "retries"

MOST_IN_FLIGHT = 4096
# Each request holds a socket. The rest of the limit is left to other models, tools and the job's own files.
_SHARE_OF_FILES = 0.7
_SHORTEST_NAP, _LONGEST_NAP = 0.001, 1.0
_BACKLOG_NAP = 0.05


class LoadBalancer:
    """Requests that find every gate closed wait first come, first served. `waiting` counts them by reason."""

    def __init__(self, endpoints: Sequence[Endpoint], options: ModelOptions, price: Price | None) -> None:
        self.clock = loop_clock()
        self.waiting: Counter[str] = Counter()
        self.retries = self.throttled = self.reconnects = 0
        self._turn = asyncio.Lock()
        self._recovered = asyncio.Event()
        self._in_line = 0
        self._slots: dict[tuple[int, int], ConcurrencyLimiter] = {}
        self._ceiling = int(min(MOST_IN_FLIGHT * len(endpoints), _file_limit() * _SHARE_OF_FILES))
        each = min(self._ceiling, MOST_IN_FLIGHT)
        self.limiters = [EndpointLimiter(endpoint, options, price, each, self._recovered.set) for endpoint in endpoints]
        self._only = self.limiters[0] if len(self.limiters) == 1 else None

    @property
    def is_down(self) -> bool:
        return all(gate.health.down for gate in self.limiters)

    def slots(self, account: Account | None) -> ConcurrencyLimiter | None:
        """What holds a job to its fixed concurrency, though it admits extra rows while some are in back-off."""
        if account is None or account.concurrency is None:
            return None
        key = id(account), account.concurrency
        return self._slots.get(key) or self._slots.setdefault(key, ConcurrencyLimiter(account.concurrency))

    def free(self) -> EndpointLimiter | None:
        """The gate for a request that need not wait for anything."""
        gate = self._only or self._least_loaded(self.clock())
        if gate is None or self._in_line or gate.health.down or gate.is_paced or self.clock() < gate.held_until:
            return None
        return gate

    async def admit(
        self, request: Request, check: Callable[[float], None], *, patient: bool
    ) -> tuple[EndpointLimiter, float]:
        """Wait until `request` may be sent, and return its gate and the tokens charged there.

        `check` gets the seconds until a gate opens, now and then, and ends the wait by raising. If every endpoint is
        down, a request that is not `patient` tries one all the same.
        """
        while True:
            if not patient and self.is_down:
                return min(self.limiters, key=lambda gate: gate.health.failures), 0.0
            gate = None if self._in_line else self._least_loaded(self.clock())
            gate = gate or await self._wait_in_line(check)
            if gate.health.down:
                gate.health.probing(self.clock())
                return gate, 0.0
            if (tokens := await gate.take(request)) is not None:
                return gate, tokens

    def load(self) -> Load:
        waiting = self.waiting + Counter({RATE_LIMIT: sum(gate.queued for gate in self.limiters)})
        waiting += Counter({OUTAGE if self.is_down else RATE_LIMIT: self._in_line})
        in_flight = sum(gate.in_flight for gate in self.limiters)
        reason = max(waiting, key=waiting.__getitem__, default=None)
        if reason == RETRY and waiting[RETRY] < in_flight:  # other rows have taken their places
            reason = None
        return Load(
            capacity=max(1, min(sum(gate.capacity for gate in self.limiters), self._ceiling)),
            in_flight=in_flight,
            waiting=waiting.total(),
            waiting_for=reason,
            backing_off=0 if self._in_line else waiting[RETRY],
            retries=self.retries,
            throttled=self.throttled,
            reconnects=self.reconnects,
        )

    def _least_loaded(self, now: float) -> EndpointLimiter | None:
        best, lowest = None, math.inf
        for gate in self.limiters:
            if gate.ready_at <= now:
                if gate.health.down:  # its probe is due
                    return gate
                backlog = gate.backlog if gate.queued and self._only is None else 0.0
                # A request that is queued at one gate cannot move to another, so no gate may hoard them.
                if backlog < 1 and (share := backlog + (gate.in_flight + 1) / gate.window.size) < lowest:
                    best, lowest = gate, share
        return best

    async def _wait_in_line(self, check: Callable[[float], None]) -> EndpointLimiter:
        self._in_line += 1
        try:
            async with self._turn:
                while (gate := self._least_loaded(now := self.clock())) is None:
                    delay = min(gate.ready_at for gate in self.limiters) - now
                    check(delay)
                    self._recovered.clear()
                    # With no delay, a gate is open and its queue is full.
                    nap = min(max(delay, _SHORTEST_NAP), _LONGEST_NAP) if delay > 0 else _BACKLOG_NAP
                    with suppress(TimeoutError):
                        async with asyncio.timeout(nap):
                            await self._recovered.wait()
                return gate
        finally:
            self._in_line -= 1


def _file_limit() -> float:
    if sys.platform == "win32":
        return math.inf
    import resource

    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return math.inf if soft == resource.RLIM_INFINITY else soft
