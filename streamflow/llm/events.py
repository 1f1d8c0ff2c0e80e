"""What a run reports as it goes. `msgspec.json.encode` writes an event, and the type `Event` reads any back."""

from typing import Literal

from msgspec import Struct

from streamflow.llm.messages import ToolCall
from streamflow.llm.tools import Call
from streamflow.llm.usage import Usage


class _Event(Struct, frozen=True, omit_defaults=True):
    """`turn`, `step` and `seq` count from 1. `step` is 0 before the run's first."""

    run: str
    turn: int
    step: int
    seq: int

    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class TurnStarted(_Event, frozen=True, tag="turn.started"):
    pass


class TurnEnded(_Event, frozen=True, tag="turn.ended"):
    """`stop_reason` is "error" if the run failed."""

    stop_reason: str


class StepStarted(_Event, frozen=True, tag="step.started"):
    pass


class TextDelta(_Event, frozen=True, tag="text.delta"):
    text: str


class ReasoningDelta(_Event, frozen=True, tag="reasoning.delta"):
    text: str


class StepRetried(_Event, frozen=True, tag="step.retried"):
    """An attempt failed, so the step's deltas so far are void."""

    code: str
    message: str
    delay: float


class ActionsRequested(_Event, frozen=True, tag="actions.requested"):
    calls: tuple[Call, ...]


class ActionResult(_Event, frozen=True, tag="action.result"):
    call_id: str
    name: str
    status: Literal["completed", "failed", "rejected"]
    content: str


class CallInvalid(_Event, frozen=True, tag="call.invalid"):
    call: ToolCall
    problems: tuple[str, ...]


class InputRequested(_Event, frozen=True, tag="input.requested"):
    """The calls wait for approval, or for the results of client tools."""

    reason: Literal["approval", "tool_calls"]
    calls: tuple[ToolCall, ...]


class StepCompleted(_Event, frozen=True, tag="step.completed"):
    """It follows the results of the step's calls. `text` is all that the reply said."""

    finish_reason: str
    text: str
    usage: Usage | None = None


class StepFailed(_Event, frozen=True, tag="step.failed"):
    code: str
    message: str


class CompactionCompleted(_Event, frozen=True, tag="compaction.completed"):
    """From now on `summary` is sent in place of that many `messages`."""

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
