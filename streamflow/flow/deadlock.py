"""Finds a Flow whose own stages wait to send to the full `Channel` that it reads, and so would wait for ever."""

import asyncio
import inspect
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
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
        self._sending: Counter[Reader | None] = Counter()
        self._timer: asyncio.TimerHandle | None = None
        watch_senders(channel, self._waiting)

    def add(self, stage: Reader) -> None:
        """Watch the next stage too: a concurrent one, or the generator of one that runs in its reader's task."""
        self._stages.append(stage)

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        stage = next(filter(_is_caller, self._stages), None)
        self._sending[stage] += 1
        if self._timer is None and stage is not None:
            self._check_later()
        try:
            yield
        finally:
            self._sending[stage] -= 1
            if self._timer is not None:
                self._timer.cancel()
                self._check_later()

    def _check_later(self, *, was_stuck: bool = False) -> None:
        self._timer = None
        if any(self._sending[stage] for stage in self._stages):
            self._timer = asyncio.get_running_loop().call_later(_CHECK_SECONDS, self._check, was_stuck)

    def _check(self, was_stuck: bool) -> None:
        """It takes two checks with no send between them, since one may come just before a stage wakes to read."""
        is_stuck = False
        for stage in reversed(self._stages):
            if isinstance(stage, ConcurrentMap):
                is_stuck = stage.is_stuck(self._sending[stage], is_unread=is_stuck)
            elif self._sending[stage]:
                is_stuck = True
        if is_stuck and was_stuck:
            refuse_senders(self._channel, _DEADLOCK)
        else:
            self._check_later(was_stuck=is_stuck)


def _is_caller(stage: Reader) -> bool:
    """Whether the code that is running was called by `stage`. The stack says so at no cost to the stage's items."""
    if isinstance(stage, ConcurrentMap):
        return stage.is_worker(asyncio.current_task())
    frame = inspect.currentframe()
    while frame is not None and frame is not stage.ag_frame:
        frame = frame.f_back
    return frame is not None
