"""A run's events as an async iterator."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Self, TypedDict, Unpack

from streamflow.errors import AbortedError
from streamflow.flow.tasks import cancel_all, start_task
from streamflow.llm.config import Decision, LoopConfig
from streamflow.llm.context import RunContext
from streamflow.llm.events import Event
from streamflow.llm.loop import run_loop
from streamflow.llm.messages import Content
from streamflow.llm.model import Listener, Model, Output
from streamflow.llm.state import LoopResult, LoopState, Memory


class RunKeywords(TypedDict, total=False):
    """The keywords of `run_loop`."""

    parameters: Mapping[str, Any] | None
    state: LoopState | None
    decisions: Mapping[str, Decision] | None
    memory: Memory | None
    listen: Listener | None
    model: Model | None


class EventStream(Generic[Output]):
    """`async with EventStream(context, config) as events`, and then `async for event in events`.

    The arguments are those of `run_loop`. The run waits for its reader, so a tool does not start before its
    `actions.requested` has been read. The run's error is raised after its last event. Leaving the block cancels a run
    that has not ended, and awaits it; its error is then an `AbortedError`.
    """

    _task: asyncio.Task[LoopResult[Output]] | None = None
    _left = False

    def __init__(
        self,
        context: RunContext,
        config: LoopConfig[Output] | None = None,
        turns: Sequence[Content] | None = None,
        **arguments: Unpack[RunKeywords],
    ) -> None:
        self._run = (context, (config or context.config or LoopConfig()).with_hooks(self), turns)
        self._arguments = arguments
        self._events: asyncio.Queue[Event | None] = asyncio.Queue()

    async def __aenter__(self) -> Self:
        self._task = start_task(run_loop(*self._run, **self._arguments), "run")
        self._task.add_done_callback(lambda _: self._events.put_nowait(None))
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._left = True
        await cancel_all(self._started())

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        task = self._started()
        if not (task.done() and self._events.empty()):
            event = await self._events.get()
            self._events.task_done()
            if event is not None:
                return event
        if task.cancelled():
            raise AbortedError("the run was stopped before its end")
        task.result()
        raise StopAsyncIteration

    async def result(self) -> LoopResult[Output]:
        """The run's result or error. Events that are still unread are dropped."""
        async for _ in self:
            pass
        return self._started().result()

    async def on_event(self, context: RunContext, event: Event) -> None:
        if not self._left:
            self._events.put_nowait(event)
            await self._events.join()

    def _started(self) -> asyncio.Task[LoopResult[Output]]:
        if self._task is None:
            raise TypeError("open the stream first: async with EventStream(...) as events")
        return self._task
