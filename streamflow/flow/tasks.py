"""The one place that starts tasks, and the ways to wait for their end."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager, nullcontext
from time import monotonic, perf_counter
from typing import Any, TypeVar

from streamflow.flow.contexts import asynccontextmanager

T = TypeVar("T")

STRIDE = 32
"""The most items that a loop which may never suspend handles before it considers yielding to other tasks."""

SLICE = 0.002  # seconds after which it yields
TOO_LONG = 0.01  # seconds after which its items count as slow


def loop_clock() -> Callable[[], float]:
    """The running loop's clock, without the Python wrapper if it is the standard one."""
    loop = asyncio.get_running_loop()
    return monotonic if getattr(loop.time, "__func__", None) is asyncio.BaseEventLoop.time else loop.time


def start_task(coroutine: Coroutine[Any, Any, T], name: str) -> asyncio.Task[T]:
    """Start a named task, which the caller must await or pass to `cancel_all`. None of it runs before this returns."""
    # Not create_task: under an eager task factory the coroutine would run before its owner has recorded it.
    return asyncio.Task(coroutine, loop=asyncio.get_running_loop(), name=name)


@asynccontextmanager
async def background(coroutine: Coroutine[Any, Any, T], name: str) -> AsyncIterator[asyncio.Task[T]]:
    """Run a task for the length of a block, then cancel and await it. Its result is for the block to read."""
    task = start_task(coroutine, name)
    try:
        yield task
    finally:
        await cancel_all(task)


async def wait_shielded(event: asyncio.Event) -> None:
    """Wait for `event` even if cancelled meanwhile, and only then pass the cancellation on."""
    cancellation = None
    while not event.is_set():
        try:
            with nullcontext() if cancellation is None else _anyio_shield():
                await event.wait()
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation is not None:
        raise cancellation


async def finish(work: Awaitable[T]) -> T:
    """Await `work` to its end. A cancellation meanwhile is passed on only then."""
    task, done = asyncio.ensure_future(work), asyncio.Event()
    task.add_done_callback(lambda _: done.set())
    await wait_shielded(done)
    return task.result()


async def cancel_all(*tasks: asyncio.Task[Any]) -> None:
    """Cancel `tasks` and wait until they have ended, whatever they raise."""
    for task in tasks:
        task.cancel()
    with _anyio_shield():
        await asyncio.gather(*tasks, return_exceptions=True)


def _anyio_shield() -> AbstractContextManager[object]:
    """A cancelled anyio scope cancels its task again on every turn of the loop, so a wait in one would spin a core."""
    anyio = sys.modules.get("anyio")
    return nullcontext() if anyio is None else anyio.CancelScope(shield=True)


class Checkpoint:
    """Keeps a loop that may never suspend from holding the event loop for more than a few milliseconds.

    Reading the clock costs as much as a quick item does, so it is read only once in a stride of items. The stride grows
    from 1 for as long as they prove quick. Time counts only since the event loop last turned: a task that was charged
    for the others' time would yield at every stride, and fall behind them.
    """

    __slots__ = ("_began", "_has_turned", "_stride")

    def __init__(self) -> None:
        self._stride = 1
        self._start_timing()

    async def maybe_yield(self) -> int:
        """Let other tasks run if it is time, and return the next stride. Call it with no item in hand."""
        elapsed = perf_counter() - self._began
        if elapsed > TOO_LONG:
            self._stride = (self._stride + 1) // 2 if self._has_turned else 1
        elif self._stride < STRIDE:
            self._stride = min(2 * self._stride, STRIDE)
        if self._has_turned:
            self._start_timing()
        elif elapsed > SLICE:
            await asyncio.sleep(0)
            self._start_timing()
        return self._stride

    def _start_timing(self) -> None:
        self._began, self._has_turned = perf_counter(), False
        asyncio.get_running_loop().call_soon(self._note_turn)

    def _note_turn(self) -> None:
        self._has_turned = True


class TaskSet:
    """Tasks that are awaited together. Each must deal with its own exceptions."""

    def __init__(self, name: str, on_finished: Callable[[], object] = lambda: None) -> None:
        self.tasks: dict[asyncio.Task[None], None] = {}
        self._name = name
        self._on_finished = on_finished
        self._finished = asyncio.Event()

    def start(self, coroutine: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = start_task(coroutine, self._name)
        self.tasks[task] = None
        task.add_done_callback(self._forget)
        return task

    async def join(self) -> None:
        if self.tasks:
            self._finished.clear()
            await wait_shielded(self._finished)

    def _forget(self, task: asyncio.Task[None]) -> None:
        del self.tasks[task]
        if not self.tasks:
            self._finished.set()
            self._on_finished()


def interrupt(tasks: dict[Any, None]) -> None:
    """Cancel each of `tasks` but the current one."""
    current = asyncio.current_task()
    for task in tasks:
        if task is not current:
            task.cancel()
