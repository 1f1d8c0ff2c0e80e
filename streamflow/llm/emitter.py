"""Numbers a run's events and hands them to `on_event`, one at a time and in order."""

import asyncio
from collections import deque
from typing import Any

from msgspec.structs import replace

from streamflow.flow.tasks import cancel_all
from streamflow.llm.context import RunContext
from streamflow.llm.errors import describe
from streamflow.llm.events import Event, ReasoningDelta, StepRetried, TextDelta
from streamflow.llm.hooks import Hook
from streamflow.llm.model import Listener, Model, Reply, Request
from streamflow.llm.state import LoopState

_BACKLOG = 256


class Emitter(Listener):
    """The run waits for the hook. A reply cannot be made to wait, so deltas are joined once the hook is far behind."""

    def __init__(self, hook: Hook, context: RunContext, state: LoopState, also: Listener | None) -> None:
        self._hook: Hook | None = hook
        self._context, self._state, self._also = context, state, also or Listener()
        self._queue: deque[Event] = deque()
        self._news = asyncio.Event()

    async def emit(self, kind: type[Event], *fields: Any) -> None:
        self.put(kind, *fields)
        await self._deliver()

    async def complete(self, model: Model, request: Request) -> Reply:
        """Call the model, delivering events meanwhile. The call is cancelled and awaited if this is left early."""
        call = asyncio.ensure_future(model.complete(request, self))
        call.add_done_callback(lambda _: self._news.set())
        try:
            while not call.done():
                await self._news.wait()
                self._news.clear()
                await self._deliver()
        except BaseException:
            await cancel_all(call)
            raise
        return call.result()

    def sent(self, at: float) -> None:
        self._also.sent(at)

    def chunk(self, at: float, text: str, thinking: str) -> None:
        self._also.chunk(at, text, thinking)
        if thinking:
            self._delta(ReasoningDelta, thinking)
        if text:
            self._delta(TextDelta, text)

    def retried(self, error: Exception, delay: float) -> None:
        self._also.retried(error, delay)
        self.put(StepRetried, *describe(error), delay)

    def _delta(self, kind: type[TextDelta | ReasoningDelta], text: str) -> None:
        if len(self._queue) >= _BACKLOG and isinstance(last := self._queue[-1], kind) and len(last.text) < 4096:
            self._queue[-1] = replace(last, text=last.text + text)
        else:
            self.put(kind, text)

    def put(self, kind: type[Event], *fields: Any) -> None:
        memory = self._state.memory
        memory.seq += 1
        self._queue.append(kind(self._context.run_id, memory.turn, self._state.steps, memory.seq, *fields))
        self._news.set()

    async def _deliver(self) -> None:
        while self._queue and self._hook:
            try:
                await self._hook(self._context, self._queue.popleft())
            except Exception:
                self._hook = None  # it is not told of the failure that it caused
                raise
