"""The client watching itself: how late its event loop runs, and how much of a core it takes."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter, thread_time

from streamflow.jobs.budget import BudgetAccount
from streamflow.reporting.histogram import Histogram, Thinned

_INTERVAL = 0.01


class Monitor:
    """Covers the measured parts of one run. Each point of `timeline` is a time, the prompts in flight and the lag."""

    def __init__(self, origin: float, budget: BudgetAccount) -> None:
        self.lag_ms = Histogram()
        self.timeline = Thinned[tuple[float, int, float]]()
        self.in_flight = 0
        self.held_by_budget = False
        self._origin, self._budget = origin, budget
        self._busy = self._passed = 0.0

    @property
    def cpu(self) -> float:
        return min(self._busy / self._passed, 1.0) if self._passed else 0.0

    @contextmanager
    def watching(self) -> Iterator[None]:
        began, busy = perf_counter(), thread_time()
        self._wait(began)
        try:
            yield
        finally:
            self._timer.cancel()
            self._note_lag(perf_counter())
            self._busy += thread_time() - busy
            self._passed += perf_counter() - began

    def _wait(self, now: float) -> None:
        self._due = now + _INTERVAL
        self._timer = asyncio.get_running_loop().call_later(_INTERVAL, self._tick)

    def _tick(self) -> None:
        now = perf_counter()
        self._note_lag(now)
        self.timeline.add((now - self._origin, self.in_flight, max(now - self._due, 0.0) * 1000))
        self.held_by_budget = self.held_by_budget or self._budget.waiting > 0
        self._wait(now)

    def _note_lag(self, now: float) -> None:
        # The ticks that a long stall swallowed count too, or it would weigh no more than a short one.
        lag = now - self._due
        while lag >= 0:
            self.lag_ms.add(lag * 1000)
            lag -= _INTERVAL
