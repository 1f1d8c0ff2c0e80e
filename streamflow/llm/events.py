"""What a run reports as it goes. `msgspec.json.encode` writes an event, and the type `Event` reads any back."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, Literal

from msgspec import Struct
from msgspec.structs import replace

from streamflow.flow.tasks import cancel_all, start_task
from streamflow.llm.context import RunContext
from streamflow.llm.errors import describe
from streamflow.llm.messages import ToolCall
from streamflow.llm.model import Listener, Model, Reply, Request
from streamflow.llm.state import LoopState
from streamflow.llm.tools import Call
from streamflow.llm.usage import Usage


class _Event(Struct, frozen=True, omit_defaults=True):
    """`turn`, `step` and `seq` count from 1. `step` is 0 before the run's first."""

    run: str
    turn: int
    step: int
    seq: int


class TurnStarted(_Event, frozen=True, tag="turn.started"):
    type: ClassVar[Literal["turn.started"]] = "turn.started"


class TurnEnded(_Event, frozen=True, tag="turn.ended"):
    """`stop_reason` is "error" if the run failed."""

    type: ClassVar[Literal["turn.ended"]] = "turn.ended"
    stop_reason: str


class StepStarted(_Event, frozen=True, tag="step.started"):
    type: ClassVar[Literal["step.started"]] = "step.started"


class TextDelta(_Event, frozen=True, tag="text.delta"):
    type: ClassVar[Literal["text.delta"]] = "text.delta"
    text: str


class ReasoningDelta(_Event, frozen=True, tag="reasoning.delta"):
    type: ClassVar[Literal["reasoning.delta"]] = "reasoning.delta"
    text: str


class StepRetried(_Event, frozen=True, tag="step.retried"):
    """An attempt failed, so the step's deltas so far are void."""

    type: ClassVar[Literal["step.retried"]] = "step.retried"
    code: str
    message: str
    delay: float


class ActionsRequested(_Event, frozen=True, tag="actions.requested"):
    type: ClassVar[Literal["actions.requested"]] = "actions.requested"
    calls: tuple[Call, ...]


class ActionResult(_Event, frozen=True, tag="action.result"):
    type: ClassVar[Literal["action.result"]] = "action.result"
    call_id: str
    name: str
    status: Literal["completed", "failed", "rejected"]
    content: str


class CallInvalid(_Event, frozen=True, tag="call.invalid"):
    type: ClassVar[Literal["call.invalid"]] = "call.invalid"
    call: ToolCall
    problems: tuple[str, ...]


class InputRequested(_Event, frozen=True, tag="input.requested"):
    """The calls wait for approval, or for the results of client tools."""

    type: ClassVar[Literal["input.requested"]] = "input.requested"
    reason: Literal["approval", "tool_calls"]
    calls: tuple[ToolCall, ...]


class StepCompleted(_Event, frozen=True, tag="step.completed"):
    """It follows the results of the step's calls. `text` is all that the reply said, and it was free if `replayed`."""

    type: ClassVar[Literal["step.completed"]] = "step.completed"
    finish_reason: str
    text: str
    usage: Usage | None = None
    replayed: bool = False


class StepFailed(_Event, frozen=True, tag="step.failed"):
    type: ClassVar[Literal["step.failed"]] = "step.failed"
    code: str
    message: str


class CompactionCompleted(_Event, frozen=True, tag="compaction.completed"):
    """From now on `summary` is sent in place of that many `messages`."""

    type: ClassVar[Literal["compaction.completed"]] = "compaction.completed"
    messages: int
    summary: str


Event = (
    TurnStarted
    | TurnEnded
    | StepStarted
    | TextDelta
    | ReasoningDelta
    | StepRetried
    | ActionsRequested
    | ActionResult
    | CallInvalid
    | InputRequested
    | StepCompleted
    | StepFailed
    | CompactionCompleted
)

_OnEvent = Callable[[RunContext, Event], Awaitable[object]]
_BACKLOG = 256


class Emitter(Listener):
    """Numbers a run's events and hands them to `on_event`, one at a time and in order.

    The run waits for the hook. A reply cannot be made to wait, so deltas are joined once the hook is far behind.
    """

    def __init__(self, hook: _OnEvent, context: RunContext, state: LoopState, also: Listener | None) -> None:
        self._hook: _OnEvent | None = hook
        self._context, self._state, self._also = context, state, also or Listener()
        self._queue: deque[Event] = deque()
        self._news = asyncio.Event()

    async def emit(self, kind: type[Event], *fields: Any) -> None:
        self.put(kind, *fields)
        await self._deliver()

    async def complete(self, model: Model, request: Request) -> Reply:
        """Call the model, delivering events meanwhile. The call is cancelled and awaited if this is left early."""
        call = start_task(model.complete(request, self), "model call")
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
        self._queue.append(kind(self._context.run_id, memory.turn, self._state.steps, memory.next_seq(), *fields))
        self._news.set()

    async def _deliver(self) -> None:
        while self._queue and self._hook:
            try:
                await self._hook(self._context, self._queue.popleft())
            except Exception:
                self._hook = None  # it is not told of the failure that it caused
                raise
