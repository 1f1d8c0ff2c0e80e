"""What Flow asks of the event loop. This is the one place that starts tasks."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any


def loop_clock() -> Callable[[], float]:
    """The running loop's clock, without the Python wrapper if it is the standard one."""
    loop = asyncio.get_running_loop()
    return time.monotonic if getattr(loop.time, "__func__", None) is asyncio.BaseEventLoop.time else loop.time


async def outlast(event: asyncio.Event) -> None:
    """Wait for `event` even if cancelled meanwhile, and only then pass the cancellation on."""
    cancellation = None
    while not event.is_set():
        try:
            await event.wait()
        except asyncio.CancelledError as error:
            cancellation = error
    if cancellation is not None:
        raise cancellation


class Crew:
    """Tasks that are awaited together. Each must deal with its own exceptions."""

    def __init__(self, name: str, on_finished: Callable[[], object] = lambda: None) -> None:
        self.tasks: dict[asyncio.Task[None], None] = {}
        self._name = name
        self._on_finished = on_finished
        self._finished = asyncio.Event()

    def start(self, coroutine: Coroutine[Any, Any, None]) -> None:
        # Not create_task: under an eager task factory the coroutine would run before it is on the list.
        task = asyncio.Task(coroutine, loop=asyncio.get_running_loop(), name=self._name)
        self.tasks[task] = None
        task.add_done_callback(self._forget)

    async def join(self) -> None:
        if self.tasks:
            self._finished.clear()
            await outlast(self._finished)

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
