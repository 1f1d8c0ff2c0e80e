"""Where a run stands, as data, and what it comes to."""

from typing import Any, Literal, Self

import msgspec
from msgspec import UNSET, Struct

from streamflow.errors import ConfigError
from streamflow.llm.messages import Content, Message, ToolCall
from streamflow.llm.model import Reply
from streamflow.llm.usage import Usage


class Deferred(Exception):
    """A model raises it to pause the run just before this request. A resumed run makes the same request."""


class Memory(Struct, omit_defaults=True, gc=False):
    """What outlasts a run. Give one to every run of a conversation, which updates it, and save it with the messages."""

    turn: int = 0
    seq: int = 0
    approved: tuple[str, ...] = ()
    """The tools that needed approval once, and have had it."""
    unsupported: tuple[str, ...] = ()
    """The provider's tools that it has refused."""
    summary: str | None = None
    summarised: int = 0
    """How many messages after the system prompt `summary` stands for."""
    uncounted: int = 0
    """The tokens by which the last request was longer than its estimate."""


class Amendments(Struct, frozen=True, omit_defaults=True):
    """What `prepare_step` changed in a request. The rest, which may hold credentials, comes from the config."""

    messages: tuple[Message, ...] | None = None
    fields: dict[str, Any] = {}
    parameters: dict[str, Any] = {}
    removed_parameters: tuple[str, ...] = ()


class LoopState(Struct, omit_defaults=True):
    """All that is needed to resume a run, given the same config. Resuming does not change it."""

    version: Literal[1]
    memory: Memory
    turns: tuple[Content, ...] = ()
    """The user's messages that are still to be sent."""
    parameters: dict[str, Any] | None = None
    messages: tuple[Message, ...] = ()
    """The transcript, filled in when the run pauses."""
    pending: tuple[ToolCall, ...] = ()
    """The calls that wait for a decision."""

    answer: str = ""
    steps: int = 0
    tool_calls: int = 0
    invalid_calls: int = 0
    repairs: int = 0
    compactions: int = 0
    usage: Usage | None = None
    provider_calls: tuple[ToolCall, ...] = ()
    stop_reason: str = "stop"
    strikes: tuple[str, ...] = ()
    """The code of each error that has been repaired, and not yet got right, in this turn."""

    # The step in progress.
    phase: Literal["between_turns", "between_steps", "request", "calls"] = "between_turns"
    amendments: Amendments | None = None
    offered: frozenset[str] | None = None
    """The names of the tools in the request, if `prepare_step` changed them."""
    compact_to: int = 0
    """What `memory.summarised` will be when the compaction under way is over."""
    compact_by: int = 0
    """The most tokens that it shows the model at once."""
    compact_from: int = 0
    """The characters that it has already shown of a message too long for that."""
    calls: tuple[ToolCall, ...] = ()
    """The reply's calls that have no result yet."""
    struck: bool = False
    """Whether an invalid call in this reply has already used up a repair."""
    step_usage: Usage | None = None

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        try:
            return msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError as error:
            raise ConfigError(f"this is not a paused run that this version of streamflow saved: {error}") from None


class LoopResult(Struct, frozen=True):
    """The counts and `usage` cover the whole run, across pauses.

    `output` is the structured answer as plain JSON values. With none it is `msgspec.UNSET`; None is a JSON null.
    `reply` is the last one, or None if a resumed run got none. `state` is there only if the run has paused, for the
    `stop_reason` "approval", "tool_calls" (of client tools) or "deferred".
    """

    messages: tuple[Message, ...]
    answer: str
    stop_reason: str
    steps: int
    tool_calls: int
    invalid_calls: int
    repairs: int
    compactions: int
    usage: Usage | None
    provider_calls: tuple[ToolCall, ...]
    reply: Reply | None
    memory: Memory
    output: Any = UNSET
    state: LoopState | None = None

    @property
    def pending(self) -> tuple[ToolCall, ...]:
        """The calls that need a decision before the run can resume."""
        return self.state.pending if self.state else ()
