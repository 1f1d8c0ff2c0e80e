"""The one place that crosses threads: a single call, a stream of batches, or calls in a user's executor."""

import asyncio
import contextvars
import inspect
import os
import threading
from collections import deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from streamflow.flow.tasks import background, wait_shielded

T = TypeVar("T")

_IDLE_SECONDS = 2.0
# Only a read from a pipe on Windows cannot be interrupted; its thread is left to end with the process.
_CLOSING_SECONDS = 5.0

_Outcome = tuple[Any, BaseException | None]
_Work = tuple[Callable[[], Any], contextvars.Context, asyncio.Future[_Outcome]]
_idle: list[SimpleQueue[_Work]] = []

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


async def without_blocking(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function: here if it is async, and otherwise in a thread."""
    return await (function(*arguments) if is_async(function) else in_thread(partial(function, *arguments)))


async def in_thread(function: Callable[[], Any]) -> Any:
    """Call `function` with this task's context variables. If cancelled, it runs on and its result is dropped.

    Each call in progress has a daemon thread, which is reused while calls keep coming. A ThreadPoolExecutor would have
    a fixed size, and joins its threads at exit, where one stuck tool would hold up the process.
    """
    done: asyncio.Future[_Outcome] = asyncio.get_running_loop().create_future()
    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox,), name="streamflow", daemon=True).start()
    inbox.put((function, contextvars.copy_context(), done))
    value, error = await done
    if error is not None:
        raise error
    return await value if inspect.isawaitable(value) else value  # a plain wrapper around an async function


def _serve(inbox: SimpleQueue[_Work]) -> None:
    while True:
        try:
            _perform(inbox, *inbox.get(timeout=_IDLE_SECONDS))
        except Empty:
            with suppress(ValueError):  # a caller has just taken this thread, so work is coming
                _idle.remove(inbox)
                return


def _perform(
    inbox: SimpleQueue[_Work], function: Callable[[], Any], context: contextvars.Context, done: asyncio.Future[_Outcome]
) -> None:
    outcome: _Outcome
    try:
        outcome = context.run(function), None
    except BaseException as error:
        outcome = None, error
    _idle.append(inbox)
    with suppress(RuntimeError):  # the loop closed while the function ran
        done.get_loop().call_soon_threadsafe(_deliver, done, outcome)


def _deliver(done: asyncio.Future[_Outcome], outcome: _Outcome) -> None:
    if not done.cancelled():
        done.set_result(outcome)


class _ClosedError(Exception):
    """The consumer has gone."""


class ThreadBatches(Generic[T]):
    """Items from blocking code. Its thread appends to `items` and calls `flush`, and gets at most two batches ahead."""

    def __init__(self) -> None:
        self.items: list[T] = []
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[list[T] | None] = asyncio.Queue()
        self._room = threading.Semaphore(1)
        self._closed = False

    def flush(self) -> None:
        """Hand over `items`, waiting for room. Once the consumer has gone this raises, which ends the thread."""
        if self.items and not self._closed:
            self._room.acquire()
            self._loop.call_soon_threadsafe(self._queue.put_nowait, self.items.copy())
            self.items.clear()
        if self._closed:
            raise _ClosedError

    async def batches(self, produce: Callable[[], None]) -> AsyncGenerator[list[T], None]:
        """Run `produce` and yield its batches, then raise what it raised. Closing waits for the thread to end."""

        def run() -> None:
            produce()
            self.flush()

        async with background(in_thread(run), "streamflow reader") as thread:
            thread.add_done_callback(lambda _: self._queue.put_nowait(None))
            try:
                while (batch := await self._queue.get()) is not None:
                    self._room.release()
                    yield batch
                thread.result()
            finally:
                self._closed = True
                self._room.release()
                await asyncio.wait([thread], timeout=_CLOSING_SECONDS)


class ExecutorCalls:
    """Calls a function in an executor. A call that has begun cannot be interrupted, so closing waits for it."""

    def __init__(self, function: Callable[[Any], Any], executor: Executor) -> None:
        self._function = function
        self._executor = executor
        self._loop = asyncio.get_running_loop()
        self._unfinished = 0
        self._finished: deque[asyncio.Future[None]] = deque()
        self._waking = False
        self._idle = asyncio.Event()

    async def __call__(self, item: Any) -> Any:
        job = self._executor.submit(self._function, item)
        waiter = self._loop.create_future()
        self._unfinished += 1
        job.add_done_callback(lambda _: self._announce(waiter))
        try:
            await waiter
        except asyncio.CancelledError:
            job.cancel()
            raise
        return job.result()

    async def aclose(self) -> None:
        if self._unfinished:
            self._idle.clear()
            await wait_shielded(self._idle)

    def _announce(self, waiter: asyncio.Future[None]) -> None:
        # Runs in the executor's thread. Waking the loop is a system call, so calls that end together share one.
        self._finished.append(waiter)
        if not self._waking:
            self._waking = True
            self._loop.call_soon_threadsafe(self._collect)

    def _collect(self) -> None:
        self._waking = False
        while self._finished:
            waiter = self._finished.popleft()
            self._unfinished -= 1
            if not waiter.cancelled():
                waiter.set_result(None)
        if not self._unfinished:
            self._idle.set()
