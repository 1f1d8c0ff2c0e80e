"""The concurrent form of map, filter and tap: long-lived workers, started on demand."""

import asyncio
import sys
from collections import deque
from collections.abc import Callable, Hashable
from types import CoroutineType
from typing import Any

from streamflow.flow.buffers import BufferedStage
from streamflow.flow.limiters import ConcurrencyLimiter
from streamflow.flow.operators import DROPPED, Kind, MapSpec, is_awaitable
from streamflow.flow.stage_output import EMPTY, StageOutput, StageReport
from streamflow.flow.tasks import STRIDE, TaskSet, interrupt, loop_clock
from streamflow.flow.threads import ExecutorCalls

# Default windows, per worker. In order, workers stay busy behind an item that takes this many times the mean.
ORDERED_WINDOW = 32
UNORDERED_WINDOW = 2

# Shorter spans of time are counted together with the next one.
_GRAIN = 0.0001
# A stage that finishes an item in fewer seconds than this reads ahead.
_QUICK = 0.0001
_WARM_UP = 1000  # items, before which it does not
_ROUNDS_AHEAD = 4  # items for each worker
# So many calls start in a turn of the event loop, within these bounds, that it takes this many seconds.
_TURN = 0.0004
_FEWEST_A_TURN, _MOST_A_TURN = 16, 256
_LEAST_STARTS = 1000  # a second, however long other tasks make the turns


def _next_starts(starts: int, seconds: float) -> int:
    """How many calls may start in the next turn of the event loop, if one with `starts` took that long."""
    fitting = min(starts * _TURN / max(seconds, _TURN / 2), _MOST_A_TURN)
    return int(max(_FEWEST_A_TURN, fitting, seconds * _LEAST_STARTS))


class ConcurrentMap(BufferedStage):
    """Holds at most a window of items, from before each is read until it is taken.

    The feeder reads an item only when a worker is free for it, unless the calls have proved so quick that the task
    switches would cost more than they do. It then reads ahead, and a worker that finishes goes straight on. A failed
    call cancels the others at once; after a failure upstream they finish.

    Only a few calls start in each turn of the event loop, unless they take next to no time. So when the CPU sets the
    pace, calls finish before others start, and the few that are under way stay in its cache and die before the garbage
    collector sees them.
    """

    def __init__(self, upstream: StageOutput, spec: MapSpec) -> None:
        super().__init__(spec.label, upstream)
        self._spec = spec
        self._offloaded: list[ExecutorCalls] = []
        self._call = spec.prepare(self._offloaded)
        self._limiter: ConcurrencyLimiter | None = None
        if isinstance(spec.concurrency, int):
            self._most_busy = spec.concurrency
        else:
            self._limiter, self._most_busy = spec.concurrency, sys.maxsize
        self._window = self._current_window()
        self._workers = TaskSet(f"Flow {spec.label} worker")
        self._idle: list[asyncio.Future[Any]] = []
        self._ahead: deque[tuple[int, Any]] = deque()  # items that were read before a worker was free
        self._most_ahead = 0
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

    def is_worker(self, task: asyncio.Task[Any] | None) -> bool:
        return task in self._workers.tasks

    def is_stuck(self, stuck_calls: int, *, is_unread: bool) -> bool:
        """Whether it will read no more if that many calls never end and, with `is_unread`, no result is taken."""
        if stuck_calls < self._busy or self._limiter is not None:  # a limiter can be resized
            return False
        return self._busy >= self._most_busy or (self._held >= self._window and (is_unread or not self._ready))

    def _current_window(self) -> int:
        workers = self._most_busy if self._limiter is None else self._limiter.limit
        waits_its_turn = self._spec.ordered or self._spec.key is not None
        return self._spec.window or workers * (ORDERED_WINDOW if waits_its_turn else UNORDERED_WINDOW)

    async def _feed(self, upstream: StageOutput) -> None:
        limiter, idle, ahead, key = self._limiter, self._idle, self._ahead, self._spec.key
        clock = loop_clock()
        if self._spec.name is not None:
            self._clock, self._stamp = clock, clock()
        limit = 0
        starts = starts_left = _FEWEST_A_TURN
        await self._wait_for_room(clock)
        async for item in upstream.items:
            if self._stopped:
                return
            if key is None or not self._queue_behind(key(item), item):
                if limiter is not None and not limiter.try_acquire():
                    await limiter.acquire()
                if self._busy >= self._most_busy:
                    ahead.append((self._read, item))
                else:
                    if self._clock is not None and (now := clock()) - self._stamp > _GRAIN:
                        self._account(now)
                    self._busy += 1
                    starts_left -= 1
                    if idle:
                        idle.pop().set_result((self._read, item))
                    else:
                        self._workers.start(self._work(self._read, item))
                self._read += 1
            if not starts_left:
                since = clock()
                await asyncio.sleep(0)
                starts = starts_left = _next_starts(starts, clock() - since)
            if (
                self._held >= self._window
                or (self._busy >= self._most_busy and len(ahead) >= self._most_ahead)
                or (limiter is not None and (limiter.limit != limit or limiter.active >= limit))
            ):
                await self._wait_for_room(clock)
                limit = 0 if limiter is None else limiter.limit
            else:
                self._held += 1
            if self._stopped:
                return

    async def _wait_for_room(self, clock: Callable[[], float]) -> None:
        """Wait until another item may be read, and count it as held."""
        while not self._stopped:
            self._window = self._current_window()
            if self._held >= self._window or (self._busy >= self._most_busy and len(self._ahead) >= self._most_ahead):
                since, started = clock(), self._read - len(self._ahead) - self._busy
                self._room.clear()
                await self._room.wait()
                finished = self._read - len(self._ahead) - self._busy - started
                is_quick = self._read > _WARM_UP and clock() - since < finished * _QUICK
                self._most_ahead = _ROUNDS_AHEAD * self._most_busy if is_quick else 0
                continue
            if self._limiter is not None and self._limiter.active >= self._limiter.limit:
                # The slot is not kept during the read: whoever shares the limiter may be upstream.
                await self._limiter.acquire()
                self._limiter.release()
            break
        self._held += 1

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
        call, limiter, ready, early, ahead = self._call, self._limiter, self._ready, self._early, self._ahead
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
                if ahead:
                    if streak >= STRIDE:
                        streak = 0
                        await asyncio.sleep(0)
                    if ahead:
                        last, (index, item) = index, ahead.popleft()
                        streak = streak + 1 if index == last + 1 else 0
                        if len(ahead) == self._most_ahead // 2:
                            self._room.set()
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
        if self._held == self._window - 1:
            self._room.set()
        return self._ready.popleft()

    def _vacate(self) -> None:
        self._held -= 1
        self._room.set()

    def _stop_reading(self) -> None:
        self._settle()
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
            self._ahead.clear()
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
