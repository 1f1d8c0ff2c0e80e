"""Where a run stands, and its result. Saved chats and journals hold this JSON, so its keys do not change."""

from collections.abc import Iterable
from typing import Any, Generic, Literal, Self

import msgspec
from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import replace

from streamflow.errors import ConfigError
from streamflow.llm.errors import EmptyAnswerError, InvalidToolCallError, LoopError
from streamflow.llm.messages import Content, Message, ToolCall
from streamflow.llm.model import Output, ProviderTool, Reply, ToolSpec, required_output
from streamflow.llm.options import CALLS_A_TURN, STEPS_A_TURN
from streamflow.llm.request import RequestOverrides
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

    def next_turn(self) -> None:
        self.turn += 1

    def next_seq(self) -> int:
        self.seq += 1
        return self.seq

    def approve(self, tool: str) -> None:
        if tool not in self.approved:
            self.approved += (tool,)

    def mark_unsupported(self, tools: tuple[str, ...]) -> None:
        self.unsupported += tools

    def set_summary(self, summary: str | None, messages: int) -> None:
        self.summary, self.summarised = summary, messages

    def set_uncounted(self, tokens: int) -> None:
        self.uncounted = tokens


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
    masked: bool = False
    stop_reason: str = "stop"
    repair_attempts: tuple[str, ...] = field(default=(), name="strikes")
    """An error's code for each repair in this turn that no valid reply has followed yet."""

    earlier_steps: int = 0
    """How many of `steps` came before this turn."""
    earlier_calls: int = 0

    # The step in progress.
    phase: Literal["between_turns", "between_steps", "request", "calls"] = "between_turns"
    overrides: RequestOverrides | None = field(default=None, name="amendments")
    """Not None once the step's request is fixed, after which neither a hook nor compaction changes it."""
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
    repair_counted: bool = field(default=False, name="struck")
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

    def queue_turns(self, turns: tuple[Content, ...]) -> None:
        self.turns = turns

    def start_turn(self) -> Content | None:
        """Returns the user's message that is to be sent, or None if the conversation is answered as it stands."""
        self.memory.next_turn()
        self.phase, self.answer, self.repair_attempts = "between_steps", "", ()
        self.earlier_steps, self.earlier_calls = self.steps, self.tool_calls
        turns, self.turns = self.turns, self.turns[1:]
        return turns[0] if turns else None

    def end_turn(self, stop_reason: str) -> None:
        self.phase = "between_turns"
        if stop_reason != "stop":
            self.stop_reason = stop_reason  # a later turn does not hide that this one was cut short

    def step_limit(self, max_steps: int | None) -> int:
        """The most steps that the run may have taken by the end of this turn or, between turns, of the next."""
        return max_steps or STEPS_A_TURN + (self.steps if self.phase == "between_turns" else self.earlier_steps)

    def call_limit(self, max_tool_calls: int | None) -> int:
        return CALLS_A_TURN + self.earlier_calls if max_tool_calls is None else max_tool_calls

    def start_step(self) -> None:
        self.steps += 1
        self.phase = "request"

    def fix_request(self, overrides: RequestOverrides | None) -> None:
        self.overrides = overrides

    def offer(self, tools: Iterable[ToolSpec | ProviderTool], usual: frozenset[str]) -> None:
        """Note which tools the step's request has, since only those may be called."""
        names = frozenset(spec.name for spec in tools if isinstance(spec, ToolSpec))
        self.offered = None if names == usual else names

    def spend(self, usage: Usage | None) -> None:
        self.usage = usage if self.usage is None else self.usage + usage

    def take_reply(self, reply: Reply) -> bool:
        """Count the step's reply. Returns whether it has any text, which then is the answer so far."""
        self.overrides, self.step_usage = None, reply.usage
        self.spend(reply.usage)
        if reply.provider_calls:
            self.provider_calls += reply.provider_calls
        if reply.masked:
            self.masked = True
        text = reply.message.content
        if not text or text.isspace():
            return False
        self.answer = text
        return True

    def end_request(self) -> None:
        self.phase = "calls" if self.calls else "between_steps"

    def queue_calls(self, calls: tuple[ToolCall, ...]) -> None:
        self.calls = calls
        self.tool_calls += len(calls)

    def hold_calls(self, left: tuple[ToolCall, ...], pending: tuple[ToolCall, ...]) -> None:
        """Pause with the calls that are `left`, of which the `pending` ones need a decision."""
        self.calls, self.pending = left, pending

    def end_calls(self) -> None:
        if self.repair_attempts:
            self.reset_repairs(EmptyAnswerError)
            if not self.repair_counted:
                self.reset_repairs(InvalidToolCallError)
        self.phase, self.calls, self.repair_counted = "between_steps", (), False

    def count_invalid_call(self) -> None:
        self.invalid_calls += 1

    def repair(self, error: LoopError, allowed: int) -> None:
        """Count another try at what `error` describes, or raise it if the `allowed` tries are used up."""
        if self.repair_attempts.count(error.code) >= allowed:
            raise error
        self.repair_attempts += (error.code,)
        self.repairs += 1

    def repair_calls(self, error: InvalidToolCallError, allowed: int) -> None:
        """As `repair`, but once for all the invalid calls of a reply."""
        if not self.repair_counted:
            self.repair(error, allowed)
            self.repair_counted = True

    def reset_repairs(self, kind: type[LoopError]) -> None:
        """Reset the repair count for one kind of error, after a reply that does not have it."""
        self.repair_attempts = tuple(code for code in self.repair_attempts if code != kind.code)

    def plan_compaction(self, messages: int, part_tokens: int) -> None:
        self.compact_to, self.compact_by = messages, part_tokens

    def take_summary(self, summary: str, messages: int, characters: int) -> None:
        """`summary` now also stands for that many more `messages` or, if none, `characters` of a very long one."""
        self.memory.set_summary(summary, self.memory.summarised + messages)
        self.compact_from = 0 if messages else self.compact_from + characters

    def end_compaction(self) -> None:
        self.memory.set_uncounted(0)
        self.compact_to = 0
        self.compactions += 1

    def result(
        self,
        messages: tuple[Message, ...],
        stop_reason: str,
        reply: Reply | None,
        output: tuple[Any, Any],
        paused: bool,
    ) -> "LoopResult[Any]":
        """`output` is the structured answer, as JSON values and as the user's type."""
        return LoopResult(
            messages,
            self.answer,
            stop_reason,
            steps=self.steps,
            tool_calls=self.tool_calls,
            invalid_calls=self.invalid_calls,
            repairs=self.repairs,
            compactions=self.compactions,
            usage=self.usage,
            provider_calls=self.provider_calls,
            reply=reply,
            memory=self.memory,
            output=output[0],
            instance=output[1],
            masked=self.masked,
            state=replace(self, messages=messages, memory=replace(self.memory)) if paused else None,
        )


class LoopResult(Struct, Generic[Output], frozen=True):
    """The counts and `usage` cover the whole run, across pauses.

    `output` is the structured answer as plain JSON values. With none it is `msgspec.UNSET`; None is a JSON null.
    `reply` is the last one, or None if a resumed run got none. `state` is there only if the run has paused, for the
    `stop_reason` "approval", "tool_calls" (of client tools) or "deferred". `masked` says that a secret was hidden in a
    reply.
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
    instance: Output | UnsetType = UNSET
    masked: bool = False

    @property
    def parsed(self) -> Output:
        """The structured answer as an instance of the `output_schema` type. Raises `LoopError` if there is none."""
        return required_output(self.instance, self.stop_reason)

    @property
    def pending(self) -> tuple[ToolCall, ...]:
        """The calls that need a decision before the run can resume."""
        return self.state.pending if self.state else ()
