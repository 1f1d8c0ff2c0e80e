"""Finds a Flow whose own stages wait to send to the full `Channel` that it reads, and so would wait for ever."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from types import AsyncGeneratorType
from typing import Any, TypeAlias

from streamflow.flow.channel import Channel, refuse_senders, watch_senders
from streamflow.flow.concurrent_map import ConcurrentMap

_CHECK_SECONDS = 0.5
_DEADLOCK = (
    "a stage waits to send to its own Flow's full Channel, which only that Flow can empty; "
    "feed the items back with map(follow=...) instead"
)

Reader: TypeAlias = "ConcurrentMap | AsyncGeneratorType[Any, None]"


class DeadlockDetector:
    """Watches the `map`, `filter` and `tap` stages straight after a channel. It does nothing until that is full."""

    def __init__(self, channel: Channel[Any]) -> None:
        self._channel = channel
        self._stages: list[Reader] = []
        self._sending: Counter[Reader] = Counter()
        self._timer: asyncio.TimerHandle | None = None
        watch_senders(channel, self._watch)

    def add(self, stage: Reader) -> None:
        """Watch the next stage too: a concurrent one, or the generator of one that runs in its reader's task."""
        self._stages.append(stage)

    def _watch(self) -> AbstractContextManager[None] | None:
        """What a sender waits inside, if it is one of the stages."""
        for stage in self._stages:
            if stage.is_worker(asyncio.current_task()) if isinstance(stage, ConcurrentMap) else _is_on_stack(stage):
                return self._waiting(stage)
        return None

    @contextmanager
    def _waiting(self, stage: Reader) -> Iterator[None]:
        self._sending[stage] += 1
        self._check_later()
        try:
            yield
        finally:
            self._sending[stage] -= 1
            self._check_later()

    def _check_later(self, stuck_at: list[int] | None = None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._sending.total():
            self._timer = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check, stuck_at)

    def _check(self, stuck_at: list[int] | None) -> None:
        """It takes two checks with nothing read between them, since one may come just before a stage wakes to read."""
        is_stuck, items_read = False, []
        for stage in reversed(self._stages):
            if isinstance(stage, ConcurrentMap):
                is_stuck = stage.is_stuck(self._sending[stage], is_unread=is_stuck)
                items_read.append(stage.report().items_in)
            elif self._sending[stage]:
                is_stuck = True
        if is_stuck and items_read == stuck_at:
            refuse_senders(self._channel, _DEADLOCK)
        else:
            self._check_later(items_read if is_stuck else None)


def _is_on_stack(generator: "AsyncGeneratorType[Any, None]") -> bool:
    """Whether `generator` called the code that is running. Asking the stack costs its items nothing."""
    frame = inspect.currentframe()
    while frame is not None and frame is not generator.ag_frame:
        frame = frame.f_back
    return frame is not None
