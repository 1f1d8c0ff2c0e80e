"""The output of one running stage, which owns that stage and all that is upstream, and the report on its time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice, pairwise
from typing import Any

from streamflow.errors import AbortedError, StreamflowError
from streamflow.flow.cancel import CancelToken
from streamflow.flow.channel import Channel
from streamflow.flow.errors import StageGuard, add_stage_note, check_iterable, raise_first
from streamflow.flow.tasks import Checkpoint, loop_clock

EMPTY: Any = object()


class Abortable(ABC):
    """A stage's iterator whose `aclose` must know a failure from a reader that has simply had enough."""

    @abstractmethod
    def abort(self, cause: BaseException) -> None:
        """Hear, before being closed, that a later stage has failed or that the Flow was cancelled."""


class StageOutput:
    """An async iterator over `items` that is closed explicitly. Nothing runs until it is first read.

    A read runs inside the `inputs` too, so cancelling it ends them all, unless the stage has `own_tasks` to read them.
    A stage that awaits anything but its input does so inside a `guard`: its own, or that input's.
    """

    # As a slot, `__anext__` is the generator's own method, which saves a Python call for each item.
    __slots__ = ("__anext__", "_guards", "_owned", "depth", "guard", "inputs", "items", "label", "raw")

    def __init__(
        self,
        label: str,
        items: AsyncIterator[Any],
        *inputs: StageOutput,
        owns: Iterable[object] = (),
        guard: StageGuard | None = None,
        own_tasks: bool = False,
        depth: Callable[[], int] = int,
        raw: AsyncIterator[Any] | None = None,
    ) -> None:
        self.label = label
        self.items = items
        self.inputs = inputs
        self.guard = guard or StageGuard(label)
        self.depth = depth
        """How many items are queued in the stage."""
        self.raw = items if raw is None else raw
        """A user's async iterator with nothing around it, for a reader that enters `guard` and yields by itself."""
        self._owned = [*reversed([items, *owns])]
        self._guards: list[StageGuard] = [self.guard, *(g for each in inputs if not own_tasks for g in each._guards)]
        self.__anext__: Callable[[], Any] = items.__anext__
        for each in self._guards:
            each.on_cancel(self._mark_interrupted)

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    def through(self, label: str, upstream: StageOutput) -> StageOutput:
        """This output as that of the stage `label`, which a user's function has built on `upstream`."""
        output = StageOutput(label, self.items, self, depth=self.depth)
        output.inputs += (upstream,)  # closed with it; how it is read is that function's business
        return output

    def _mark_interrupted(self) -> None:
        self.__anext__ = partial(_read_after_cancellation, self.items)

    def abort(self, cause: BaseException) -> None:
        """Tell this stage and those before it that they are about to be closed because of a failure."""
        for each in (*self._owned, *self.inputs):
            if isinstance(each, Abortable | StageOutput):
                each.abort(cause)

    async def release(self) -> list[BaseException]:
        """Close this stage, then its inputs, once each and whatever happens. Returns all that was raised."""
        errors = []
        while self._guards:  # they refer back to this, which would wait for the garbage collector
            self._guards.pop().forget(self._mark_interrupted)
        while self._owned:
            resource = self._owned.pop()
            try:
                if aclose := getattr(resource, "aclose", None):
                    await aclose()
                elif isinstance(resource, Iterator) and (close := getattr(resource, "close", None)):
                    close()
            except BaseException as error:
                errors.append(add_stage_note(error, self.label))
        for output in self.inputs:
            errors += await output.release()
        return errors

    async def aclose(self, cause: BaseException | None = None) -> None:
        """Release everything. If that fails, raise the failure, or `cause` if that came first."""
        causes = [] if cause is None or isinstance(cause, GeneratorExit) else [cause]
        if causes:
            self.abort(causes[0])
        if errors := await self.release():
            raise_first([*causes, *errors])

    async def __aenter__(self) -> AsyncIterator[Any]:
        return self.items

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self.aclose(error)


async def _read_after_cancellation(items: AsyncIterator[Any]) -> Any:
    """A cancelled read ends the generators, which must not then look as if the data had run out."""
    with suppress(StopAsyncIteration):
        return await items.__anext__()
    raise StreamflowError(
        "a cancelled read has ended this Flow; to wait with a deadline, keep one read pending in a task",
        code="read_cancelled",
    )


def adopt(source: Any, label: str, drain: CancelToken | None = None) -> StageOutput:
    """Make an output of a user's iterable or async iterable, which ends early if `drain` is cancelled."""
    guard = StageGuard(label)
    if isinstance(source, AsyncIterable):
        reader = aiter(source)
        items = reader if drain is None else _read_until(drain, reader)
        owned = [reader] if drain is None else [items, reader]
        return StageOutput(label, _relay(items, guard), owns=owned, guard=guard, raw=items)
    check_iterable(f"the result of {label}", source)
    iterator = iter(source)
    rest = iterator if drain is None else _iterate_until(drain, iterator)
    return StageOutput(label, _lift(rest, guard), owns=[iterator], guard=guard)


def _iterate_until(drain: CancelToken, items: Iterator[Any]) -> Iterator[Any]:
    while not drain.cancelled and (item := next(items, EMPTY)) is not EMPTY:
        yield item


async def _read_until(drain: CancelToken, items: AsyncIterator[Any]) -> AsyncGenerator[Any, None]:
    """Interrupt a read that is waiting when `drain` is cancelled. What a channel has accepted still comes through."""
    while True:
        item = EMPTY
        try:
            with drain.scope():
                item = await anext(items, EMPTY)
        except AbortedError:
            if not drain.cancelled:
                raise
        if item is EMPTY:
            break
        yield item
    if isinstance(items, Channel):
        items.close()
        async for item in items:
            yield item


async def _lift(items: Iterator[Any], guard: StageGuard) -> AsyncGenerator[Any, None]:
    checkpoint, stride = Checkpoint(), 1
    with guard:
        for first in items:
            yield first
            for item in islice(items, stride - 1):
                yield item
            stride = await checkpoint.maybe_yield()


async def _relay(items: AsyncIterator[Any], guard: StageGuard) -> AsyncGenerator[Any, None]:
    checkpoint, countdown = Checkpoint(), 1
    with guard:
        async for item in items:
            yield item
            if not (countdown := countdown - 1):
                countdown = await checkpoint.maybe_yield()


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

    def report(self, name: str, inlet: Probe) -> StageReport:
        """Describe the stage that lies between `inlet` and this probe."""
        elapsed, awaited = self._times()
        starved = min(inlet._times()[1], elapsed)
        working = max(0.0, awaited - starved)
        blocked = max(0.0, elapsed - starved - working)
        return StageReport(name, inlet.count, self.count, self.depth(), working, starved, blocked)
