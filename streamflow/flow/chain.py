"""`Flow`: the typed, immutable description of a source and its stages."""

from __future__ import annotations

import os
import warnings
from collections.abc import AsyncIterable, Awaitable, Callable, Hashable, Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from inspect import iscoroutinefunction
from math import inf
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypedDict, TypeGuard, TypeVar, Unpack, overload

from streamflow.errors import ConfigError
from streamflow.flow import operators
from streamflow.flow.buffers import MERGE_BURST, Buffer, TimedBatcher
from streamflow.flow.cancel import CancelToken
from streamflow.flow.channel import Broadcast, Consumer
from streamflow.flow.errors import (
    StageGuard,
    check_count,
    check_error_types,
    check_function,
    check_iterable,
    check_number,
)
from streamflow.flow.limiters import Backoff, ConcurrencyLimiter, RateLimiter
from streamflow.flow.operators import Call, ErrorTypes, Kind, MapSpec, describe, handling, retrying
from streamflow.flow.running import Chain, RunningFlow, Stage, Wiring, single_use
from streamflow.flow.stage_output import StageOutput

T_co = TypeVar("T_co", covariant=True)
U = TypeVar("U")
V = TypeVar("V")
Source: TypeAlias = "Flow[U] | AsyncIterable[U] | Iterable[U]"

_BACKOFF = Backoff()


class MapOptions(TypedDict, total=False):
    """The keywords of `map`, `filter` and `tap`."""

    concurrency: int | ConcurrencyLimiter
    ordered: bool
    key: Callable[[Any], Hashable] | None
    follow: Callable[[Any], Iterable[Any]] | None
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
        check_iterable("a Flow's source", source)
        if isinstance(source, str) and "." in source and os.path.isfile(source):  # noqa: PTH113 (never raises)
            raise TypeError(f"a Flow of {source!r} would give its letters; for its rows, pass read_prompts({source!r})")
        self._source = single_use(source)
        self._stages = ()

    if not TYPE_CHECKING:  # hidden, so that type checkers refuse the loop too

        def __aiter__(self):
            raise TypeError("open a Flow to iterate: `async with flow.open() as items: async for item in items: ...`")

    # The second overload repeats the first so that mypy does not give up on a lambda that returns a coroutine.
    @overload
    def map(self, function: Callable[[T_co], Awaitable[U]], /, **options: Unpack[MapOptions]) -> Flow[U]: ...
    @overload
    def map(self, function: Callable[[T_co], Awaitable[U] | U], /, **options: Unpack[MapOptions]) -> Flow[U]: ...
    def map(self, function: Call, /, **options: Unpack[MapOptions]) -> Flow[Any]:
        """Replace each item with `function(item)`, awaited if it is awaitable.

        `concurrency` calls run at once (1 by default; a `ConcurrencyLimiter` can be resized and shared), and results
        keep the input's order unless `ordered=False`. The stage holds at most `window` items: by default 32 a worker
        if ordered, otherwise 2. A call that outlasts `timeout` seconds fails with `TimeoutError`. With an `executor`,
        a plain function runs there.

        Items with the same `key(item)` run one after another, retries included. The items in `follow(result)` are fed
        back into the stage, as a crawler's links are; it ends when its input has ended and none is left.
        """
        return self._map(Kind.MAP, function, options)

    @overload
    def filter(self, predicate: Callable[[T_co], TypeGuard[U]], /, **options: Unpack[MapOptions]) -> Flow[U]: ...
    @overload
    def filter(self, predicate: Callable[[T_co], object], /, **options: Unpack[MapOptions]) -> Flow[T_co]: ...
    def filter(self, predicate: Call, /, **options: Unpack[MapOptions]) -> Flow[Any]:
        """Keep the items for which `predicate`, sync or async, is true. Takes the keywords of `map`."""
        return self._map(Kind.FILTER, predicate, options)

    def tap(self, function: Callable[[T_co], object], /, **options: Unpack[MapOptions]) -> Flow[T_co]:
        """Call `function`, sync or async, on each item and pass the item on. Takes the keywords of `map`."""
        return self._map(Kind.TAP, function, options)

    def retry(self, attempts: int = 3, *, on: ErrorTypes = Exception, backoff: Backoff = _BACKOFF) -> Flow[T_co]:
        """Give each item up to `attempts` calls in the `map`, `filter` or `tap` just before, each with its timeout.

        The item keeps its worker and its place while it backs off.
        """
        check_count("attempts", attempts)
        if not isinstance(backoff, Backoff):
            raise TypeError(f"backoff must be a Backoff, not {type(backoff).__name__}")
        return self._wrap("retry", tuple(Kind), on, partial(retrying, attempts, on, backoff))

    @overload
    def recover(
        self, handler: Callable[[Exception, Any], Awaitable[U]], /, *, on: ErrorTypes = Exception
    ) -> Flow[T_co | U]: ...
    @overload
    def recover(
        self, handler: Callable[[Exception, Any], Awaitable[U] | U], /, *, on: ErrorTypes = Exception
    ) -> Flow[T_co | U]: ...
    def recover(self, handler: Callable[[Exception, Any], Any], /, *, on: ErrorTypes = Exception) -> Flow[Any]:
        """When the `map` just before fails on an item, use `handler(error, item)`, sync or async, as its result."""
        check_function("recover", handler)
        return self._wrap("recover", (Kind.MAP,), on, partial(handling, handler, on, False))

    def catch(self, handler: Callable[[Exception, Any], object], /, *, on: ErrorTypes = Exception) -> Flow[T_co]:
        """When the `map`, `filter` or `tap` just before fails on an item, call `handler(error, item)` and drop it."""
        check_function("catch", handler)
        return self._wrap("catch", tuple(Kind), on, partial(handling, handler, on, True))

    @overload
    def flat_map(self, function: Callable[[T_co], Awaitable[Source[U]]], /, *, name: str | None = None) -> Flow[U]: ...
    @overload
    def flat_map(
        self, function: Callable[[T_co], Awaitable[Source[U]] | Source[U]], /, *, name: str | None = None
    ) -> Flow[U]: ...
    def flat_map(self, function: Call, /, *, name: str | None = None) -> Flow[Any]:
        """Replace each item with the items of the iterable, async iterable or Flow that `function` gives for it.

        Each is read to its end and closed before the next item is read.
        """
        check_function("flat_map", function)
        label = name or describe("flat_map", function)
        return self._inline(label, name, partial(operators.flat_map, function=function, label=label, open_source=_open))

    def batch(
        self,
        size: int,
        *,
        timeout: float | None = None,
        weigh: Callable[[T_co], float] | None = None,
        name: str | None = None,
    ) -> Flow[list[T_co]]:
        """Group items into lists of `size`; shorter at the end, or once the first is `timeout` seconds old.

        With `weigh`, a list is full once its items' weights add up to `size` or more.
        """
        check_count("size", size)
        if timeout is None and weigh is None:
            return self._inline("batch", name, partial(operators.batch, size=size))
        if timeout is not None:
            check_number("timeout", timeout)
        if weigh is not None:
            check_function("weigh", weigh)
        return self._stage(
            "batch", name, lambda label, up, _: TimedBatcher(label, up, size, timeout or inf, weigh).output()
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

        def build(label: str, upstream: StageOutput, wiring: Wiring) -> StageOutput:
            with StageGuard(label):
                return wiring.connect(stage(upstream), label).through(label, upstream)

        return self._stage(describe("pipe", stage), name, build)

    def take(self, count: int, *, name: str | None = None) -> Flow[T_co]:
        """Stop after `count` items and close all that is upstream, without reading another."""
        check_count("count", count, 0)
        return self._inline("take", name, partial(operators.take, count=count))

    def skip(self, count: int, *, name: str | None = None) -> Flow[T_co]:
        """Drop the first `count` items."""
        check_count("count", count, 0)
        return self._inline("skip", name, partial(operators.skip, count=count))

    def buffer(self, size: int, *, name: str | None = None) -> Flow[T_co]:
        """Run the stages so far in a task of their own, up to `size` items ahead of those that follow."""
        check_count("size", size)
        return self._stage("buffer", name, lambda label, upstream, _: Buffer(label, upstream, capacity=size).output())

    def throttle(self, rate: float | RateLimiter, *, name: str | None = None) -> Flow[T_co]:
        """Pass `rate` items a second, evenly spaced. A `RateLimiter` can allow bursts and be shared."""
        if not isinstance(rate, RateLimiter):
            check_number("rate", rate)
        return self._inline("throttle", name, partial(operators.throttle, rate=rate))

    def merge(self, *others: Source[U], name: str | None = None) -> Flow[T_co | U]:
        """Interleave with `others` as items arrive, keeping each one's order. Holds up to 16 items of each."""
        return self._combine(
            "merge",
            name,
            others,
            lambda label, outputs: Buffer(label, *outputs, capacity=1, burst=MERGE_BURST).output(),
        )

    def concat(self, *others: Source[U], name: str | None = None) -> Flow[T_co | U]:
        """Go on with each of `others`, which starts once the one before has ended and been closed."""
        return self._combine(
            "concat", name, others, lambda label, outputs: StageOutput(label, operators.concat(outputs), *outputs)
        )

    @overload
    def zip(self, a: Source[U], /, *, name: str | None = None) -> Flow[tuple[T_co, U]]: ...
    @overload
    def zip(self, a: Source[U], b: Source[V], /, *, name: str | None = None) -> Flow[tuple[T_co, U, V]]: ...
    @overload
    def zip(self, *others: Source[Any], name: str | None = None) -> Flow[tuple[Any, ...]]: ...
    def zip(self, *others: Source[Any], name: str | None = None) -> Flow[Any]:
        """Make tuples of one item from each, read in turn, until the shortest ends."""
        return self._combine(
            "zip", name, others, lambda label, outputs: StageOutput(label, operators.zip_rows(outputs), *outputs)
        )

    def open(self, *, token: CancelToken | None = None, drain: CancelToken | None = None) -> RunningFlow[T_co]:
        """Run the Flow: `async with flow.open() as items: async for item in items: ...`.

        Leaving the block, by any route, cancels and awaits every task, closes every source and raises any failure
        that has not been seen yet. Cancelling `token` interrupts the block with `AbortedError`. Cancelling `drain` ends
        the sources instead, so that what has been read comes through and the Flow ends normally.
        """
        return RunningFlow(self, token, drain)

    async def collect(self, *, token: CancelToken | None = None) -> list[T_co]:
        """Run to the end and return the items."""
        async with self.open(token=token) as items:
            return [item async for item in items]

    async def drain(self, *, token: CancelToken | None = None) -> None:
        """Run to the end and discard the items."""
        async with self.open(token=token) as items:
            async for _ in items:
                pass

    @overload
    async def broadcast(
        self,
        a: Callable[[AsyncIterable[T_co]], Awaitable[U]],
        b: Callable[[AsyncIterable[T_co]], Awaitable[V]],
        /,
        *,
        buffer: int = 64,
        token: CancelToken | None = None,
    ) -> tuple[U, V]: ...
    @overload
    async def broadcast(
        self,
        a: Callable[[AsyncIterable[T_co]], Awaitable[object]],
        b: Callable[[AsyncIterable[T_co]], Awaitable[object]],
        c: Callable[[AsyncIterable[T_co]], Awaitable[object]],
        /,
        *more: Callable[[AsyncIterable[T_co]], Awaitable[object]],
        buffer: int = 64,
        token: CancelToken | None = None,
    ) -> tuple[Any, ...]: ...
    async def broadcast(self, *consumers: Consumer, buffer: int = 64, token: CancelToken | None = None) -> Any:
        """Run once, giving every item to each of `consumers`, and return what they return.

        The slowest sets the pace, with up to `buffer` items queued for it. One that returns early is left out from
        then on. A failure anywhere cancels them all.
        """
        count = len(consumers)
        check_count("the number of consumers", count)
        check_count("buffer", buffer)
        for consumer in consumers:
            check_function("broadcast", consumer)
        broadcast = Broadcast(consumers, buffer)
        finished = Flow(range(count)).map(broadcast.consume, concurrency=count, ordered=False)
        await self.pipe(broadcast.deal).merge(finished).filter(bool).take(count).drain(token=token)
        return tuple(broadcast.results)

    def _map(self, kind: Kind, function: Call, options: MapOptions) -> Flow[Any]:
        flow = self._then(MapSpec(kind, function, **options))
        if options.get("executor") is not None and "concurrency" not in options:
            advice = "give concurrency=N to use N of its workers, or concurrency=1 if that is meant"
            warnings.warn(f"this {kind.value} gives its executor one item at a time: {advice}", stacklevel=3)
        return flow

    def _then(self, stage: MapSpec | Stage, *, replacing: bool = False) -> Flow[Any]:
        if stage.name is not None and not (isinstance(stage.name, str) and stage.name):
            raise ConfigError(f"name must be a non-empty string, not {stage.name!r}")
        flow: Flow[Any] = Flow.__new__(Flow)
        flow._source = self._source
        flow._stages = (*(self._stages[:-1] if replacing else self._stages), stage)
        return flow

    def _stage(
        self, operator: str, name: str | None, build: Callable[[str, StageOutput, Wiring], StageOutput]
    ) -> Flow[Any]:
        return self._then(Stage(name or operator, name, build))

    def _inline(self, operator: str, name: str | None, generate: Callable[[StageOutput], operators.Items]) -> Flow[Any]:
        return self._stage(operator, name, lambda label, upstream, _: StageOutput(label, generate(upstream), upstream))

    def _combine(
        self,
        operator: str,
        name: str | None,
        others: Sequence[object],
        join: Callable[[str, list[StageOutput]], StageOutput],
    ) -> Flow[Any]:
        for other in others:
            check_iterable(f"each argument of {operator}", other)
        sources = [*map(single_use, others)]
        return self._stage(operator, name, lambda label, up, wiring: join(label, [up, *map(wiring.connect, sources)]))

    def _wrap(self, operator: str, kinds: Sequence[Kind], on: object, wrapper: Callable[[Call], Call]) -> Flow[Any]:
        check_error_types(on)
        step = self._stages[-1] if self._stages else None
        if not isinstance(step, MapSpec) or step.kind not in kinds:
            raise ConfigError(f"{operator} must come straight after a {' or '.join(kind.value for kind in kinds)}")
        return self._then(replace(step, wrappers=(*step.wrappers, wrapper)), replacing=True)


def _open(source: object, label: str) -> Awaitable[StageOutput]:
    return Wiring().open(source, label)
