"""The concurrent form of map, filter and tap: long-lived workers, started on demand."""

import asyncio
import sys
from collections import deque
from collections.abc import Callable, Hashable
from types import CoroutineType
from typing import Any

from streamflow.flow.buffers import BufferedStage
from streamflow.flow.failures import add_stage_note
from streamflow.flow.limiters import ConcurrencyLimiter
from streamflow.flow.mapping import DROPPED, Kind, MapSpec, is_awaitable
from streamflow.flow.report import StageReport
from streamflow.flow.stage_output import EMPTY, StageOutput
from streamflow.flow.tasks import STRIDE, TaskSet, interrupt, loop_clock
from streamflow.flow.threads import ExecutorCalls

# Default windows, per worker. In order, workers stay busy behind an item that takes this many times the mean.
ORDERED_WINDOW = 32
UNORDERED_WINDOW = 2

# Shorter spans of time are counted together with the next one.
_GRAIN = 0.0001


class ConcurrentMap(BufferedStage):
    """Holds at most a window of items, from before each is read until it is taken.

    The feeder reads an item only when a worker is free for it. A worker that finishes takes its next item itself
    when the input can be polled, which saves two task switches. A failed call cancels the others at once; after a
    failure upstream they finish.
    """

    def __init__(self, upstream: StageOutput, spec: MapSpec) -> None:
        super().__init__(spec.label, upstream)
        self._spec = spec
        self._offloaded: list[ExecutorCalls] = []
        self._call = spec.prepare(self._offloaded)
        self._limiter: ConcurrencyLimiter | None = None
        self._poll: Callable[[], Any] | None = None
        if isinstance(spec.concurrency, int):
            self._most_busy = spec.concurrency
        else:
            self._limiter, self._most_busy = spec.concurrency, sys.maxsize
        self._window = self._current_window()
        self._workers = TaskSet(f"Flow {spec.label} worker")
        self._idle: list[asyncio.Future[Any]] = []
        self._early: dict[int, Any] = {}  # results that wait for an earlier one
        self._keys: dict[int, Hashable] = {}  # of the items that are running
        self._queued: dict[Hashable, deque[tuple[int, Any]]] = {}  # for each of those keys, the items that wait for it
        self._busy = 0
        self._held = 0
        self._read = 0
        self._next = 0
        self._taken = 0
        self._aborted = False
        self._clock: Callable[[], float] | None = None
        self._stamp = self._working = self._starved = self._blocked = 0.0

    def report(self) -> StageReport:
        self._settle()
        queued = len(self._ready) + len(self._early)
        return StageReport(self._label, self._read, self._taken, queued, self._working, self._starved, self._blocked)

    def _current_window(self) -> int:
        workers = self._most_busy if self._limiter is None else self._limiter.limit
        waits_its_turn = self._spec.ordered or self._spec.key is not None
        return self._spec.window or workers * (ORDERED_WINDOW if waits_its_turn else UNORDERED_WINDOW)

    async def _feed(self, upstream: StageOutput) -> None:
        limiter, read, idle, key = self._limiter, upstream.items.__anext__, self._idle, self._spec.key
        if limiter is None and key is None:
            self._poll = upstream.poll
        if self._spec.name is not None:
            self._clock = loop_clock()
            self._stamp = self._clock()
        limit = 0
        while not self._stopped:
            if limiter is not None and limiter.limit != limit:
                limit, self._window = limiter.limit, self._current_window()
            if self._busy >= self._most_busy or self._held >= self._window:
                self._room.clear()
                await self._room.wait()
                continue
            if limiter is not None and limiter.active >= limit:
                # The slot is not kept during the read: whoever shares the limiter may be upstream.
                await limiter.acquire()
                limiter.release()
            self._held += 1
            try:
                item = await read()
            except StopAsyncIteration:
                return
            if self._stopped:
                return
            if key is not None and self._queue_behind(key(item), item):
                continue
            if limiter is not None and not limiter.try_acquire():
                await limiter.acquire()
            if self._clock is not None and (now := self._clock()) - self._stamp > _GRAIN:
                self._account(now)
            self._busy += 1
            if idle:
                idle.pop().set_result((self._read, item))
            else:
                self._workers.start(self._work(self._read, item))
            self._read += 1

    def _queue_behind(self, key: Hashable, item: Any) -> bool:
        """Leave `item` to the worker that is running its key, if there is one. Otherwise claim the key for it."""
        if key not in self._queued:
            self._keys[self._read], self._queued[key] = key, deque()
            return False
        self._queued[key].append((self._read, item))
        self._read += 1
        return True

    def _next_of_key(self, index: int) -> tuple[int, Any]:
        """The next item with the key of the finished item `index`, or EMPTY, in which case the key is forgotten."""
        key = self._keys.pop(index)
        if not self._queued[key]:
            del self._queued[key]
            return index, EMPTY
        index, item = self._queued[key].popleft()
        self._keys[index] = key
        return index, item

    async def _work(self, index: int, item: Any) -> None:
        call, limiter, ready, early = self._call, self._limiter, self._ready, self._early
        ordered, maps, taps = self._spec.ordered, self._spec.kind is Kind.MAP, self._spec.kind is Kind.TAP
        create_future = asyncio.get_running_loop().create_future
        streak = 0
        try:
            while True:
                result = call(item)
                if type(result) is CoroutineType or is_awaitable(type(result)):
                    result = await result
                if self._aborted:
                    return
                if not maps and result is not DROPPED:
                    result = item if taps or result else DROPPED
                if self._clock is not None and (now := self._clock()) - self._stamp > _GRAIN:
                    self._account(now)

                if ordered and index != self._next:
                    early[index] = result
                else:
                    while result is not EMPTY:
                        if result is DROPPED:
                            self._vacate()
                        else:
                            if not ready:
                                self._arrived.set()
                            ready.append(result)
                        self._next += 1
                        result = early.pop(self._next, EMPTY) if early else EMPTY
                item = result = EMPTY
                if self._keys:
                    index, item = self._next_of_key(index)
                    if item is not EMPTY:
                        continue

                # Consecutive indexes suggest a function that never suspends, so that worker sits out a checkpoint.
                streak = streak + 1 if self._read == index + 1 else 0
                if self._poll is not None and self._held < self._window and streak < STRIDE:
                    try:
                        item = self._poll()
                    except BaseException as error:
                        self._fail(add_stage_note(error, self._inputs[0].label))
                    if item is not EMPTY:
                        index = self._read
                        self._read += 1
                        self._held += 1
                        continue

                streak = 0
                self._busy -= 1
                if limiter is not None:
                    limiter.release()
                if self._stopped:
                    return
                if self._held < self._window:
                    self._room.set()
                self._idle.append(create_future())
                index, item = await self._idle[-1]
                if item is EMPTY:
                    return
        except BaseException as error:
            self._fail(error, requested=self._aborted)
            self._abort()

    def _take(self) -> Any:
        if not self._ready:
            return EMPTY
        if self._clock is not None and (self._stopped or self._held >= self._window):
            self._account(self._clock())
        self._taken += 1
        self._held -= 1
        if self._busy < self._most_busy:
            self._room.set()
        return self._ready.popleft()

    def _vacate(self) -> None:
        self._held -= 1
        self._room.set()

    def _stop_reading(self) -> None:
        self._settle()
        self._poll = None
        super()._stop_reading()

    def _abort(self) -> None:
        self._stop_reading()
        if not self._aborted:
            self._aborted = True
            self._idle.clear()
            interrupt(self._workers.tasks)

    async def _clean_up(self, upstream: StageOutput) -> None:
        self._stop_reading()
        for waiter in self._idle:
            if not waiter.cancelled():
                waiter.set_result((0, EMPTY))
        try:
            if self._aborted:  # calls may be using something that the source owns
                await self._join_calls()
            await super()._clean_up(upstream)
            await self._join_calls()
        finally:
            self._early.clear()
            self._queued.clear()
            self._free_slots()

    async def _join_calls(self) -> None:
        await self._workers.join()
        for calls in self._offloaded:
            await calls.aclose()
        self._free_slots()

    def _free_slots(self) -> None:
        """Give back what the calls that failed or were cancelled still hold."""
        self._settle()
        busy, self._busy = self._busy, 0
        if self._limiter is not None:
            for _ in range(busy):
                self._limiter.release()

    def _settle(self) -> None:
        if self._clock is not None:
            self._account(self._clock())

    def _account(self, now: float) -> None:
        """Share out the time since the last change among the workers' states."""
        elapsed, self._stamp = now - self._stamp, now
        if self._stopped and not self._busy:
            self._blocked += elapsed if self._ready else 0.0
            return
        limiter = self._limiter
        idle = 1 - (self._busy / self._most_busy if limiter is None else limiter.active / limiter.limit)
        full = self._stopped or self._held >= self._window  # either way, it wants no input
        if idle <= 0 or (full and not self._ready and self._busy):  # a straggler is this stage's own doing
            self._working += elapsed
            return
        self._working += elapsed * (1 - idle)
        if full and self._ready:
            self._blocked += elapsed * idle
        else:
            self._starved += elapsed * idle
