"""Calls that run in a thread or process executor."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

from streamflow.flow.tasks import outlast


class Offloaded:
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
            await outlast(self._idle)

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
