"""A `Step` calls a function on each item. Timeouts, retries and error handlers are wrappers around that function."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from enum import Enum
from functools import partial
from inspect import isawaitable, iscoroutinefunction
from typing import Any

from streamflow.errors import AbortedError, ConfigError
from streamflow.flow.backoff import Backoff
from streamflow.flow.checks import check_count, check_function, check_number
from streamflow.flow.failures import Blaming
from streamflow.flow.limiters import ConcurrencyLimiter
from streamflow.flow.link import Link
from streamflow.flow.tasks import outlast

Call = Callable[[Any], Any]
ErrorTypes = type[Exception] | tuple[type[Exception], ...]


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
    blaming = Blaming(upstream.label)
    with blaming:
        async for item in upstream.items:
            for call, maps, filters, blaming.stage in plan:
                result = call(item)
                if type(result) not in plain:
                    if isawaitable(result):
                        result = await result
                    else:
                        plain.add(type(result))
                    if result is DROPPED:
                        break
                if maps:
                    item = result
                elif filters and not result:
                    break
            else:
                yield item


async def _call_within(seconds: float, call: Call, item: Any) -> Any:
    async with asyncio.timeout(seconds):
        result = call(item)
        return await result if isawaitable(result) else result


def retrying(attempts: int, on: ErrorTypes, backoff: Backoff, call: Call) -> Call:
    async def retried(item: Any) -> Any:
        attempt = 1
        while True:
            try:
                result = call(item)
                return await result if isawaitable(result) else result
            except on as error:
                if attempt == attempts or _is_stopping(error):
                    raise
            await asyncio.sleep(backoff.delay(attempt))
            attempt += 1

    return retried


def handling(handler: Callable[[Any, Any], Any], on: ErrorTypes, drop: bool, call: Call) -> Call:
    async def handled(item: Any) -> Any:
        try:
            result = call(item)
            return await result if isawaitable(result) else result
        except on as error:
            if _is_stopping(error):
                raise
            result = handler(error, item)
            if isawaitable(result):
                result = await result
            return DROPPED if drop else result

    return handled


def _is_stopping(error: Exception) -> bool:
    """Whether `error` comes of stopping the work. Handling it would swallow the request to stop."""
    task = asyncio.current_task()
    return isinstance(error, AbortedError) or (task is not None and task.cancelling() > 0)


class Offloaded:
    """Calls a function in an executor. A call that has begun cannot be interrupted, so closing waits for it."""

    def __init__(self, function: Call, executor: Executor) -> None:
        self._function = function
        self._executor = executor
        self._unfinished: set[asyncio.Future[None]] = set()
        self._idle = asyncio.Event()

    async def __call__(self, item: Any) -> Any:
        loop = asyncio.get_running_loop()
        job = self._executor.submit(self._function, item)
        waiter = loop.create_future()
        self._unfinished.add(waiter)
        job.add_done_callback(lambda _: loop.call_soon_threadsafe(self._finish, waiter))
        try:
            await waiter
        except asyncio.CancelledError:
            job.cancel()
            raise
        return job.result()

    def _finish(self, waiter: asyncio.Future[None]) -> None:
        self._unfinished.discard(waiter)
        if not waiter.cancelled():
            waiter.set_result(None)
        if not self._unfinished:
            self._idle.set()

    async def aclose(self) -> None:
        if self._unfinished:
            self._idle.clear()
            await outlast(self._idle)
