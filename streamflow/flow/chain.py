"""`Flow`: the typed, immutable description of a source and its stages."""

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from inspect import iscoroutinefunction
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypedDict, TypeGuard, TypeVar, Unpack, overload

from streamflow.errors import ConfigError
from streamflow.flow import operators
from streamflow.flow.backoff import Backoff
from streamflow.flow.cancel import CancelToken
from streamflow.flow.checks import check_count, check_error_types, check_function, check_iterable, check_number
from streamflow.flow.failures import Blaming
from streamflow.flow.limiters import ConcurrencyLimiter, RateLimiter
from streamflow.flow.link import Link
from streamflow.flow.pumps import Buffer, TimedBatcher
from streamflow.flow.running import Chain, RunningFlow, Stage, Wiring
from streamflow.flow.steps import Call, ErrorTypes, Kind, Step, describe, handling, retrying

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")
V = TypeVar("V")
Source: TypeAlias = "Flow[U] | AsyncIterable[U] | Iterable[U]"

# How many items in a row one input of a merge may contribute.
MERGE_BURST = 16
_BACKOFF = Backoff()


class StepOptions(TypedDict, total=False):
    """The keywords of `map`, `filter` and `tap`."""

    concurrency: int | ConcurrencyLimiter
    ordered: bool
    window: int | None
    timeout: float | None
    executor: Executor | None
    name: str | None


class Flow(Chain, Generic[T_co]):
    """A source and a chain of stages. Each operator returns a new Flow, and nothing runs until one is opened.

    Every buffer is bounded. A failure stops its stage at once and is raised, as itself, after the items that had
    already left that stage. A stage with a `name` appears in the open Flow's `report()`.
    """

    __slots__ = ()

    def __init__(self, source: Source[T_co]) -> None:
        if not isinstance(source, Flow):
            check_iterable("a Flow's source", source)
        self._source = source
        self._stages = ()

    if not TYPE_CHECKING:  # hidden, so that type checkers refuse the loop too

        def __aiter__(self):
            raise TypeError("open a Flow to iterate: `async with flow.open() as items: async for item in items: ...`")

    @overload
    def map(self, function: Callable[[T_co], Awaitable[U]], /, **options: Unpack[StepOptions]) -> Flow[U]: ...
    @overload
    def map(self, function: Callable[[T_co], U], /, **options: Unpack[StepOptions]) -> Flow[U]: ...
    def map(self, function: Call, /, **options: Unpack[StepOptions]) -> Flow[Any]:
        """Replace each item with `function(item)`, awaited if it is awaitable.

        `concurrency` calls run at once (1 by default; a `ConcurrencyLimiter` can be resized and shared), and results
        keep the input's order unless `ordered=False`. The stage holds at most `window` items: by default 32 a worker
        if ordered, otherwise 2. A call that outlasts `timeout` seconds fails with `TimeoutError`. With an `executor`,
        a plain function runs there.
        """
        return self._then(Step(Kind.MAP, function, **options))

    @overload
    def filter(self, predicate: Callable[[T_co], TypeGuard[U]], /, **options: Unpack[StepOptions]) -> Flow[U]: ...
    @overload
    def filter(self, predicate: Callable[[T_co], object], /, **options: Unpack[StepOptions]) -> Flow[T_co]: ...
    def filter(self, predicate: Call, /, **options: Unpack[StepOptions]) -> Flow[Any]:
        """Keep the items for which `predicate`, sync or async, is true. Takes the keywords of `map`."""
        return self._then(Step(Kind.FILTER, predicate, **options))

    def tap(self, function: Callable[[T_co], object], /, **options: Unpack[StepOptions]) -> Flow[T_co]:
        """Call `function`, sync or async, on each item and pass the item on. Takes the keywords of `map`."""
        return self._then(Step(Kind.TAP, function, **options))

    def batch(self, size: int, *, timeout: float | None = None, name: str | None = None) -> Flow[list[T_co]]:
        """Group items into lists of `size`; shorter at the end, or once the first is `timeout` seconds old."""
        check_count("size", size)
        if timeout is None:
            return self._inline("batch", name, partial(operators.batch, size=size))
        check_number("timeout", timeout)
        return self._stage(
            "batch", name, lambda label, up, _: TimedBatcher(label, up, size=size, timeout=timeout).link()
        )

    def pipe(
        self, stage: Callable[[AsyncIterable[T_co]], AsyncIterable[U] | Flow[U]], /, *, name: str | None = None
    ) -> Flow[U]:
        """Pass the stream through `stage`, such as an async generator function. It starts no task and buffers nothing.

        The stage is called each time the Flow is opened. A Flow that it returns becomes part of this one.
        """
        check_function("pipe", stage)
        if iscoroutinefunction(stage):
            raise TypeError("pipe takes a stage that yields items; for an async function of one item, use map")

        def build(label: str, upstream: Link, wiring: Wiring) -> Link:
            with Blaming(label):
                inner = wiring.connect(stage(upstream), label)
            link = Link(label, inner.items, inner, upstream)
            link.poll, link.depth = inner.poll, inner.depth
            return link

        return self._stage(describe("pipe", stage), name, build)

    # OPERATORS

    def open(self, *, token: CancelToken | None = None) -> RunningFlow[T_co]:
        """Run the Flow: `async with flow.open() as items: async for item in items: ...`.

        Leaving the block, by any route, cancels and awaits every task, closes every source and raises any failure
        that has not been seen yet. Cancelling `token` interrupts the block with `AbortedError`.
        """
        return RunningFlow(self, token)

    async def collect(self, *, token: CancelToken | None = None) -> list[T_co]:
        """Run to the end and return the items."""
        async with self.open(token=token) as items:
            return [item async for item in items]

    async def drain(self, *, token: CancelToken | None = None) -> None:
        """Run to the end and discard the items."""
        async with self.open(token=token) as items:
            async for _ in items:
                pass

    def _then(self, stage: Step | Stage, *, replacing: bool = False) -> Flow[Any]:
        if stage.name is not None and not (isinstance(stage.name, str) and stage.name):
            raise ConfigError(f"name must be a non-empty string, not {stage.name!r}")
        flow: Flow[Any] = Flow.__new__(Flow)
        flow._source = self._source
        flow._stages = (*(self._stages[:-1] if replacing else self._stages), stage)
        return flow

    def _stage(self, operator: str, name: str | None, build: Callable[[str, Link, Wiring], Link]) -> Flow[Any]:
        return self._then(Stage(name or operator, name, build))

    def _inline(self, operator: str, name: str | None, generate: Callable[[Link], operators.Items]) -> Flow[Any]:
        return self._stage(operator, name, lambda label, upstream, _: Link(label, generate(upstream), upstream))
