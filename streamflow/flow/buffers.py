"""Stages that read ahead of their consumer.

Each input is read and closed by one task of its own, so a generator never moves between tasks. The end and any
failure are state, never a message in the queue, so stopping cannot block on a full one.
"""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import AsyncGenerator, Callable
from typing import Any

from streamflow.flow.errors import StageGuard, add_stage_note, raise_first, stray, suppressed_errors
from streamflow.flow.stage_output import EMPTY, StageOutput
from streamflow.flow.tasks import Checkpoint, TaskSet, interrupt

MERGE_BURST = 16
"""How many items in a row one input of a merge may contribute."""


class BufferedStage(ABC):
    """Moves items from its inputs to `_ready`. A failure stops it, and is raised after the items that are ready."""

    def __init__(self, label: str, *inputs: StageOutput) -> None:
        self._label = label
        self._inputs = inputs
        self._guard = StageGuard(label)
        self._ready: deque[Any] = deque()
        self._arrived = asyncio.Event()
        self._room = asyncio.Event()
        self._feeders = TaskSet(f"Flow {label}", self._arrived.set)
        self._reading: dict[asyncio.Task[Any] | None, None] = {}  # feeders that are not yet cleaning up
        self._stopped = False
        self._errors: list[BaseException] = []

    def output(self) -> StageOutput:
        return StageOutput(
            self._label,
            self._emit(),
            *self._inputs,
            owns=[self],
            guard=self._guard,
            own_tasks=True,
            depth=self._ready.__len__,
        )

    async def aclose(self) -> None:
        """Stop and await every task. Raises any failure that the consumer has not seen."""
        self._abort()
        try:
            await self._feeders.join()
        except asyncio.CancelledError as cancellation:
            self._errors.append(cancellation)
        self._ready.clear()
        self._raise_failure()

    @abstractmethod
    async def _feed(self, upstream: StageOutput) -> None:
        """Read `upstream` until it ends or this stage is stopped."""

    @abstractmethod
    def _take(self) -> Any:
        """Remove and return the next output, or EMPTY."""

    async def _emit(self) -> AsyncGenerator[Any, None]:
        for upstream in self._inputs:
            self._feeders.start(self._run_feeder(upstream))
        take, checkpoint, countdown = self._take, Checkpoint(), 1
        with self._guard:
            while True:
                while (item := take()) is not EMPTY:
                    yield item
                    if not (countdown := countdown - 1):
                        countdown = await checkpoint.maybe_yield()
                if not self._feeders.tasks:
                    break
                self._arrived.clear()
                await self._arrived.wait()
        self._raise_failure()

    async def _run_feeder(self, upstream: StageOutput) -> None:
        task = asyncio.current_task()
        self._reading[task] = None
        try:
            if not self._stopped:
                await self._feed(upstream)
        except BaseException as error:
            self._fail(error, requested=self._stopped)
        del self._reading[task]
        await self._clean_up(upstream)

    async def _clean_up(self, upstream: StageOutput) -> None:
        for error in await upstream.release():
            self._fail(error)

    def _fail(self, error: BaseException, *, requested: bool = False) -> None:
        self._errors += suppressed_errors(error)
        if not isinstance(error, asyncio.CancelledError):
            self._errors.append(add_stage_note(error, self._label))
        elif not requested:
            self._errors.append(add_stage_note(stray(error), self._label))
        for upstream in self._inputs if self._errors else ():
            upstream.abort(self._errors[0])
        self._stop_reading()

    def _stop_reading(self) -> None:
        if not self._stopped:
            self._stopped = True
            interrupt(self._reading)

    def _abort(self) -> None:
        self._stop_reading()

    def _raise_failure(self) -> None:
        errors, self._errors = self._errors, []
        raise_first(errors)


class Buffer(BufferedStage):
    """Reads each input `burst` items at a time, while fewer than `capacity` are queued."""

    def __init__(self, label: str, *inputs: StageOutput, capacity: int, burst: int = 1) -> None:
        super().__init__(label, *inputs)
        self._capacity = capacity
        self._burst = burst

    async def _feed(self, upstream: StageOutput) -> None:
        ready, left = self._ready, self._burst
        async for item in upstream.items:
            if self._stopped:
                return
            if not ready:
                self._arrived.set()
            ready.append(item)
            if not (left := left - 1):
                left = self._burst
                # Not `while`: every input that is woken gets its turn, even if another has refilled the queue.
                if len(ready) >= self._capacity:
                    self._room.clear()
                    await self._room.wait()

    def _take(self) -> Any:
        if not self._ready:
            return EMPTY
        if len(self._ready) == self._capacity:
            self._room.set()
        return self._ready.popleft()


class TimedBatcher(BufferedStage):
    """Offers what it has gathered once that weighs `size`, or is `timeout` seconds old, or is all there is."""

    def __init__(
        self, label: str, upstream: StageOutput, size: int, timeout: float, weigh: Callable[[Any], float] | None
    ) -> None:
        super().__init__(label, upstream)
        self._size = size
        self._weigh = weigh
        self._timeout = timeout
        self._timer: asyncio.TimerHandle | None = None
        self._due = False

    async def _feed(self, upstream: StageOutput) -> None:
        loop, ready, size, weigh = asyncio.get_running_loop(), self._ready, self._size, self._weigh
        try:
            async for item in upstream.items:
                if self._stopped:
                    return
                if not ready:
                    weight = 0.0
                    self._timer = loop.call_later(self._timeout, self._offer)
                ready.append(item)
                weight += 1 if weigh is None else weigh(item)
                if weight >= size:
                    self._offer()
                    self._room.clear()
                    await self._room.wait()
        finally:
            self._offer()

    def _offer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._due = bool(self._ready)
        self._arrived.set()

    def _take(self) -> Any:
        if not self._due:
            return EMPTY
        batch = list(self._ready)
        self._ready.clear()
        self._due = False
        self._room.set()
        return batch
