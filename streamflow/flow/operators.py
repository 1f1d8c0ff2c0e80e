"""Stages that run in their reader's task, and the call that `map`, `filter` and `tap` make on each item."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache, partial
from inspect import iscoroutinefunction
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any

from streamflow.errors import AbortedError, ConfigError
from streamflow.flow.cancel import CancelToken
from streamflow.flow.errors import StageGuard, check_count, check_function, check_number
from streamflow.flow.limiters import Backoff, ConcurrencyLimiter, RateLimiter, with_retries
from streamflow.flow.stage_output import EMPTY, StageOutput, adopt
from streamflow.flow.tasks import Checkpoint
from streamflow.flow.threads import ExecutorCalls, is_async

Call = Callable[[Any], Any]
ErrorTypes = type[Exception] | tuple[type[Exception], ...]

_MOST_TYPES = 256

# Asked about every result, and several times quicker than `inspect.isawaitable`.
is_awaitable: Callable[[type], bool] = lru_cache(_MOST_TYPES)(lambda kind: issubclass(kind, Awaitable))

Items = AsyncGenerator[Any, None]

# These need no closing once they have run to their end, which saves flat_map an output for each item.
_COMMON = frozenset({list, tuple, range, str, set, dict, GeneratorType, AsyncGeneratorType})


class _Dropped:
    """The result for an item that goes no further."""


DROPPED = _Dropped()


class Kind(Enum):
    MAP = "map"
    FILTER = "filter"
    TAP = "tap"


def describe(operator: str, function: object) -> str:
    return f"{operator}({getattr(function, '__name__', type(function).__name__)})"


@dataclass(frozen=True, slots=True)
class MapSpec:
    """One `map`, `filter` or `tap`, as its Flow describes it. `wrappers` are its retries and error handlers."""

    kind: Kind
    function: Call
    concurrency: int | ConcurrencyLimiter = 1
    ordered: bool = True
    key: Callable[[Any], Hashable] | None = None
    follow: Callable[[Any], Iterable[Any]] | None = None
    window: int | None = None
    timeout: float | None = None
    executor: Executor | None = None
    name: str | None = None
    wrappers: tuple[Callable[[Call], Call], ...] = ()

    def __post_init__(self) -> None:
        check_function(self.kind.value, self.function)
        if not isinstance(self.concurrency, ConcurrencyLimiter):
            check_count("concurrency", self.concurrency)
        for name, function in (("key", self.key), ("follow", self.follow)):
            if function is not None:
                check_function(name, function)
                if is_async(function):
                    raise TypeError(f"{name} takes a plain function: do what must be awaited in the stage's own")
        if self.follow is not None and self.kind is not Kind.MAP:
            raise ConfigError(f"follow is given the results of a map, and a {self.kind.value} has none")
        if self.window is not None:
            check_count("window", self.window, self.concurrency if isinstance(self.concurrency, int) else 1)
        if self.timeout is not None:
            check_number("timeout", self.timeout)
        if self.executor is not None:
            if not isinstance(self.executor, Executor):
                raise TypeError(f"executor must be a concurrent.futures.Executor, not {type(self.executor).__name__}")
            if iscoroutinefunction(self.function):
                raise ConfigError("an executor runs plain functions: drop it, or the function's `async`")

    @property
    def label(self) -> str:
        return self.name or describe(self.kind.value, self.function)

    @property
    def inline(self) -> bool:
        """Whether it runs in its reader's task, one item at a time."""
        return self.concurrency == 1 and self.window is None and self.follow is None

    def prepare(self, offloaded: list[ExecutorCalls]) -> Call:
        """Return the whole call for one run, adding to `offloaded` what that run must close."""
        call = self.function
        if self.executor is not None:
            call = ExecutorCalls(call, self.executor)
            offloaded.append(call)
        if self.timeout is not None:
            call = partial(_call_within, self.timeout, call)
        for wrap in self.wrappers:
            call = wrap(call)
        return call


def run_inline(upstream: StageOutput, steps: Sequence[MapSpec]) -> StageOutput:
    """Run consecutive inline steps in a single loop."""
    offloaded: list[ExecutorCalls] = []
    plan = [(step.prepare(offloaded), step.kind is Kind.MAP, step.kind is Kind.FILTER, step.label) for step in steps]
    return StageOutput(steps[-1].label, _apply(upstream, plan), upstream, owns=offloaded)


async def _apply(upstream: StageOutput, plan: list[tuple[Call, bool, bool, str]]) -> AsyncGenerator[Any, None]:
    plain: set[type] = set()  # types of result that need no second look
    checkpoint, countdown = Checkpoint(), 1
    with upstream.guard:
        async for item in upstream.raw:
            for call, maps, filters, label in plan:
                try:
                    result = call(item)
                    if type(result) not in plain:
                        if type(result) is CoroutineType or is_awaitable(type(result)):
                            result = await result
                        elif result is not DROPPED and len(plain) < _MOST_TYPES:
                            plain.add(type(result))
                        if result is DROPPED:
                            break
                    if maps:
                        item = result
                    elif filters and not result:
                        break
                except BaseException:
                    with StageGuard(label):
                        raise
            else:
                yield item
            if not (countdown := countdown - 1):
                countdown = await checkpoint.maybe_yield()


async def _awaited(call: Call, item: Any) -> Any:
    result = call(item)
    return await result if is_awaitable(type(result)) else result


async def _call_within(seconds: float, call: Call, item: Any) -> Any:
    async with asyncio.timeout(seconds):
        result = call(item)
        return await result if is_awaitable(type(result)) else result


def retrying(attempts: int, on: ErrorTypes, backoff: Backoff, call: Call) -> Call:
    def delay(error: Exception, failures: int) -> float | None:
        again = failures < attempts and isinstance(error, on) and not _is_stopping(error)
        return backoff.delay(failures) if again else None

    return lambda item: with_retries(partial(_awaited, call, item), delay)


def handling(handler: Callable[[Any, Any], Any], on: ErrorTypes, drop: bool, call: Call) -> Call:
    """Wrap `call`, which stays synchronous for as long as it and the handler are."""

    def handle(error: Exception, item: Any) -> Any:
        if _is_stopping(error):
            raise error
        result = handler(error, item)
        if not drop:
            return result
        return _drop_after(result) if is_awaitable(type(result)) else DROPPED

    async def finish(pending: Awaitable[Any], item: Any) -> Any:
        try:
            return await pending
        except on as error:
            result = handle(error, item)
            return await result if is_awaitable(type(result)) else result

    def handled(item: Any) -> Any:
        try:
            result = call(item)
        except on as error:
            return handle(error, item)
        return finish(result, item) if is_awaitable(type(result)) else result

    return handled


class Frontier:
    """The items that a map's results have led to and that it has yet to read.

    They are kept as iterators, and the newest is read first, so memory grows with the depth of the search.
    """

    def __init__(self, follow: Callable[[Any], Iterable[Any]]) -> None:
        self._follow = follow
        self._stack: list[Iterator[Any]] = []
        self._unfinished = 1  # items that may yet lead to more, and 1 until the input has ended
        self._changed = asyncio.Event()

    async def count_seeds(self, seeds: AsyncIterator[Any]) -> AsyncGenerator[Any, None]:
        async for seed in seeds:
            self._unfinished += 1
            yield seed
        self._finish_one()

    async def followed(self) -> AsyncGenerator[Any, None]:
        while self._stack or self._unfinished:
            if not self._stack:
                self._changed.clear()
                await self._changed.wait()
            elif (item := next(self._stack[-1], EMPTY)) is EMPTY:
                self._stack.pop()
            else:
                self._unfinished += 1
                yield item

    def wrap(self, call: Call) -> Call:
        async def following(item: Any) -> Any:
            result = await _awaited(call, item)
            if result is not DROPPED:
                if isinstance(more := self._follow(result), str | bytes) or not isinstance(more, Iterable):
                    raise TypeError(f"follow must return an iterable of items, not {type(more).__name__}")
                self._stack.append(iter(more))
            self._finish_one()
            return result

        return following

    def _finish_one(self) -> None:
        self._unfinished -= 1
        self._changed.set()


async def _drop_after(pending: Awaitable[object]) -> _Dropped:
    await pending
    return DROPPED


def _is_stopping(error: Exception) -> bool:
    """Whether `error` comes of stopping the work. Handling it would swallow the request to stop."""
    if isinstance(error, AbortedError):
        return True
    # The count of requests is not enough: before Python 3.13 a TaskGroup that fails can leave it raised.
    origin: BaseException | None = error
    while isinstance(origin, Exception) and not isinstance(origin, TimeoutError):
        origin = origin.__context__
    return isinstance(origin, asyncio.CancelledError) and bool((task := asyncio.current_task()) and task.cancelling())


async def take(upstream: StageOutput, count: int) -> Items:
    async with upstream as items:
        if count:
            async for item in items:
                yield item
                if not (count := count - 1):
                    break


async def skip(upstream: StageOutput, count: int) -> Items:
    async for item in upstream.items:
        if count:
            count -= 1
        else:
            yield item


async def batch(upstream: StageOutput, size: int) -> Items:
    gathered = []
    try:
        async for item in upstream.items:
            gathered.append(item)
            if len(gathered) == size:
                yield gathered
                gathered = []
    except Exception:
        if gathered:
            with suppress(GeneratorExit):  # a reader that stops after this last batch still gets the failure
                yield gathered
        raise
    if gathered:
        yield gathered


async def throttle(upstream: StageOutput, rate: float | RateLimiter) -> Items:
    limiter = rate if isinstance(rate, RateLimiter) else RateLimiter(rate)
    with upstream.guard:
        async for item in upstream.items:
            if not limiter.try_acquire(1.0):
                await limiter.acquire(1.0)
            yield item


async def flat_map(
    upstream: StageOutput,
    function: Callable[[Any], Any],
    label: str,
    open_source: Callable[[Any, str], Awaitable[StageOutput]],
) -> Items:
    checkpoint, countdown = Checkpoint(), 1
    with upstream.guard, StageGuard(label):
        async for item in upstream.items:
            parts = function(item)
            if type(parts) not in _COMMON and is_awaitable(type(parts)):
                parts = await parts
            if type(parts) not in _COMMON:
                async with await open_source(parts, label) as parts:
                    async for part in parts:
                        yield part
            elif type(parts) is AsyncGeneratorType:
                try:
                    async for part in parts:
                        yield part
                        if not (countdown := countdown - 1):
                            countdown = await checkpoint.maybe_yield()
                except BaseException as error:
                    await StageOutput(label, parts).aclose(error)
                    raise
            else:
                try:
                    for part in parts:
                        yield part
                        if not (countdown := countdown - 1):
                            countdown = await checkpoint.maybe_yield()
                except BaseException as error:
                    await adopt(parts, label).aclose(error)
                    raise


async def concat(outputs: Sequence[StageOutput]) -> Items:
    for output in outputs:
        with output.guard:
            async with output as items:
                async for item in items:
                    yield item


async def zip_rows(outputs: Sequence[StageOutput]) -> Items:
    first, *others = outputs
    reads = [output.items.__anext__ for output in others]
    async for item in first.items:
        row = [item]
        try:
            for read in reads:
                row.append(await read())
        except StopAsyncIteration:
            break
        yield tuple(row)


async def until_cancelled(upstream: StageOutput, token: CancelToken) -> Items:
    """Notice the token at the very next item, though no await may suspend until much later."""
    token.raise_if_cancelled()
    async for item in upstream.items:
        if token.cancelled:
            break
        yield item
        if token.cancelled:
            break
    token.raise_if_cancelled()
