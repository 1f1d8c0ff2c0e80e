"""A `Step` calls a function on each item. Timeouts, retries and error handlers are wrappers around that function."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache, partial
from inspect import iscoroutinefunction
from types import CoroutineType
from typing import Any

from streamflow.errors import AbortedError, ConfigError
from streamflow.flow.backoff import Backoff
from streamflow.flow.checks import check_count, check_function, check_number
from streamflow.flow.failures import Blaming
from streamflow.flow.limiters import ConcurrencyLimiter
from streamflow.flow.link import Link
from streamflow.flow.offload import Offloaded
from streamflow.flow.tasks import Turn

Call = Callable[[Any], Any]
ErrorTypes = type[Exception] | tuple[type[Exception], ...]

_MOST_TYPES = 256

# Asked about every result, and several times quicker than `inspect.isawaitable`.
is_awaitable: Callable[[type], bool] = lru_cache(_MOST_TYPES)(lambda kind: issubclass(kind, Awaitable))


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
class Step:
    kind: Kind
    function: Call
    concurrency: int | ConcurrencyLimiter = 1
    ordered: bool = True
    window: int | None = None
    timeout: float | None = None
    executor: Executor | None = None
    name: str | None = None
    wrappers: tuple[Callable[[Call], Call], ...] = ()

    def __post_init__(self) -> None:
        check_function(self.kind.value, self.function)
        if not isinstance(self.concurrency, ConcurrencyLimiter):
            check_count("concurrency", self.concurrency)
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
        return self.concurrency == 1 and self.window is None

    def prepare(self, offloaded: list[Offloaded]) -> Call:
        """Return the whole call for one run, adding to `offloaded` what that run must close."""
        call = self.function
        if self.executor is not None:
            call = Offloaded(call, self.executor)
            offloaded.append(call)
        if self.timeout is not None:
            call = partial(_call_within, self.timeout, call)
        for wrap in self.wrappers:
            call = wrap(call)
        return call


def run_inline(upstream: Link, steps: Sequence[Step]) -> Link:
    """Run consecutive inline steps in a single loop."""
    offloaded: list[Offloaded] = []
    plan = [(step.prepare(offloaded), step.kind is Kind.MAP, step.kind is Kind.FILTER, step.label) for step in steps]
    return Link(steps[-1].label, _apply(upstream, plan), upstream, owns=offloaded)


async def _apply(upstream: Link, plan: list[tuple[Call, bool, bool, str]]) -> AsyncGenerator[Any, None]:
    plain: set[type] = set()  # types of result that need no second look
    in_runs = upstream.runs is not None
    turn, countdown = Turn(), 1
    with upstream.blaming:
        async for read in upstream.runs or upstream.raw:
            for item in read if in_runs else (read,):
                for call, maps, filters, label in plan:
                    try:
                        result = call(item)
                        kind = type(result)
                        if kind is CoroutineType or kind not in plain:
                            if kind is CoroutineType or is_awaitable(kind):
                                result = await result
                            elif result is not DROPPED and len(plain) < _MOST_TYPES:
                                plain.add(kind)
                            if result is DROPPED:
                                break
                        if maps:
                            item = result
                        elif filters and not result:
                            break
                    except BaseException:
                        with Blaming(label):
                            raise
                else:
                    yield item
            if not (in_runs or (countdown := countdown - 1)):  # runs give way by themselves
                countdown = await turn.give_way()


async def _call_within(seconds: float, call: Call, item: Any) -> Any:
    async with asyncio.timeout(seconds):
        result = call(item)
        return await result if is_awaitable(type(result)) else result


def retrying(attempts: int, on: ErrorTypes, backoff: Backoff, call: Call) -> Call:
    async def retried(item: Any) -> Any:
        attempt = 1
        while True:
            try:
                result = call(item)
                return await result if is_awaitable(type(result)) else result
            except on as error:
                if attempt == attempts or _is_stopping(error):
                    raise
            await asyncio.sleep(backoff.delay(attempt))
            attempt += 1

    return retried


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
