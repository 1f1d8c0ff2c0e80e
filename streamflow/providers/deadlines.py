"""Deadlines for many requests at once, kept by one timer rather than one for each request and chunk."""

import asyncio
from time import perf_counter
from typing import Any

from msgspec import Struct


class Deadline(Struct, eq=False):
    """One request's deadlines, as `perf_counter` readings. Move `quiet_until` on at each sign of progress."""

    task: asyncio.Task[Any]
    cancelling: int
    until: float
    quiet_until: float
    expired: bool = False

    def timed_out(self) -> bool:
        """On a `CancelledError`: whether it is ours alone. If anyone else asked for it too, theirs wins."""
        return self.expired and self.task.uncancel() <= self.cancelling


class Deadlines:
    """Cancels the task of each deadline that is overdue, late by at most a tenth of `shortest` or half a second."""

    def __init__(self, shortest: float) -> None:
        self._interval = min(shortest / 10, 0.5)
        self._loop = asyncio.get_running_loop()
        self._pending: set[Deadline] = set()
        self._timer: asyncio.TimerHandle | None = None
        self.stop = self._pending.discard

    def start(self, until: float, quiet_until: float) -> Deadline:
        """Deadline the current task, which must pass the result to `stop` on every way out."""
        task = asyncio.current_task(self._loop)
        assert task is not None
        deadline = Deadline(task, task.cancelling(), until, quiet_until)
        self._pending.add(deadline)
        if self._timer is None:
            self._timer = self._loop.call_later(self._interval, self._sweep)
        return deadline

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _sweep(self) -> None:
        now = perf_counter()
        for deadline in [deadline for deadline in self._pending if now > deadline.until or now > deadline.quiet_until]:
            self._pending.remove(deadline)
            deadline.expired = True
            deadline.task.cancel()
        self._timer = self._loop.call_later(self._interval, self._sweep) if self._pending else None
