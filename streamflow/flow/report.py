"""Where a running Flow's time goes. Only named stages are measured."""

from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from streamflow.flow.stage_output import StageOutput
from streamflow.flow.tasks import loop_clock


@dataclass(frozen=True, slots=True)
class StageReport:
    """One stage since it was first read. The times are seconds that add up to that span.

    `starved` is spent waiting for input and `blocked` waiting for the output to be taken. In a concurrent stage
    each is the average over its workers.
    """

    name: str
    items_in: int
    items_out: int
    queued: int
    working: float
    starved: float
    blocked: float


@dataclass(frozen=True, slots=True)
class FlowReport:
    """The named stages in order. `report["name"]` looks one up, and `print(report)` shows a table."""

    stages: tuple[StageReport, ...]
    elapsed: float

    def __getitem__(self, name: str) -> StageReport:
        for stage in self.stages:
            if stage.name == name:
                return stage
        raise KeyError(name)

    @property
    def bottleneck(self) -> str | None:
        """The stage that has set the pace, or None if nothing has been measured.

        It is "source", "consumer" or "between A and B" if the time went before, after or between the named stages.
        """
        if not self.stages:
            return None
        costs = [(stage.working, stage.name) for stage in self.stages]
        costs += [(self.stages[0].starved, "source"), (self.stages[-1].blocked, "consumer")]
        for a, b in pairwise(self.stages):
            costs.append((a.blocked + b.starved - self.elapsed, f"between {a.name} and {b.name}"))
        seconds, name = max(costs, key=lambda cost: cost[0])
        return name if seconds > 0 else None

    def __str__(self) -> str:
        width = max(len(name) for name in ["stage", *(stage.name for stage in self.stages)])
        titles = "".join(f"{title:>10}" for title in ("in", "out", "queued", "working", "starved", "blocked"))
        rows = (
            f"{s.name:{width}}{s.items_in:10}{s.items_out:10}{s.queued:10}"
            f"{s.working:9.2f}s{s.starved:9.2f}s{s.blocked:9.2f}s"
            for s in self.stages
        )
        return "\n".join([f"{'stage':{width}}{titles}", *rows, f"bottleneck: {self.bottleneck}"])


class Probe(StageOutput):
    """An output that counts the items passing through it and the time that its reader waits for them."""

    __slots__ = ("_clock", "_ended", "_since", "_started", "_waited", "count")

    def __init__(self, upstream: StageOutput) -> None:
        super().__init__(upstream.label, self._watch(upstream.items), upstream, depth=upstream.depth)
        self.count = 0
        self._clock = loop_clock()
        self._waited = 0.0
        self._since: float | None = None
        self._started: float | None = None
        self._ended: float | None = None

    async def _watch(self, items: AsyncIterator[Any]) -> AsyncGenerator[Any, None]:
        clock = self._clock
        since = self._since = self._started = clock()
        try:
            async for item in items:
                self._waited += clock() - since
                self._since = None
                self.count += 1
                yield item
                since = self._since = clock()
        finally:
            self._ended = clock()

    def _times(self) -> tuple[float, float]:
        """Seconds since the first read, and how many of them the reader spent waiting."""
        if self._started is None:
            return 0.0, 0.0
        now = self._clock() if self._ended is None else self._ended
        return now - self._started, self._waited + (0.0 if self._since is None else now - self._since)

    def report(self, name: str, inlet: "Probe") -> StageReport:
        """Describe the stage that lies between `inlet` and this probe."""
        elapsed, awaited = self._times()
        starved = min(inlet._times()[1], elapsed)
        working = max(0.0, awaited - starved)
        blocked = max(0.0, elapsed - starved - working)
        return StageReport(name, inlet.count, self.count, self.depth(), working, starved, blocked)
