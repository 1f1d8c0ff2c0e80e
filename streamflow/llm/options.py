"""The loop's settings that are plain data."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from streamflow.options import Count, Natural, Options, Positive, about

Parameters = Annotated[dict[str, Any], about("A request parameter, as KEY=JSON, such as seed=7.", flag="--param")]
_Number = Annotated[int, Meta(ge=0)] | Annotated[float, Meta(ge=0)]  # 0 stays 0, as it does after --param
Temperature = Annotated[_Number | None, about("The sampling temperature.")]
TopP = Annotated[_Number | None, about("Sample only from the likeliest tokens, up to this total probability.")]
REQUEST_OPTIONS = ("max_tokens", "reasoning_effort", "temperature", "top_p")
"""The options that are short for a request parameter of the same name."""

MaxSteps = Annotated[Count, about("The most model calls in one row, over all its follow-ups.")]
MaxToolCalls = Annotated[Natural, about("The most tool calls in one row, over all its follow-ups.")]
STEPS_A_TURN, CALLS_A_TURN = 16, 64
_Compact = Annotated[bool, about("Summarise older messages when the context window fills.")]


class LoopOptions(Options, frozen=True, kw_only=True):
    system: Annotated[str | None, about("The system prompt, for conversations that have none of their own.")] = None
    parameters: Parameters = {}  # noqa: RUF012 (msgspec copies it)
    max_tokens: Annotated[Count | None, about("The most tokens in one reply.")] = None
    reasoning_effort: Annotated[str | None, about("How hard a reasoning model thinks, such as low or high.")] = None
    temperature: Temperature = None
    top_p: TopP = None
    stream: Annotated[bool, about("Ask for streamed replies.")] = False
    max_steps: Annotated[
        Count | None, about(f"The most model calls in one row; by default {STEPS_A_TURN} for each of its turns.")
    ] = None
    max_tool_calls: Annotated[
        Natural | None, about(f"The most tool calls in one row; by default {CALLS_A_TURN} for each of its turns.")
    ] = None
    max_repairs: Annotated[Natural, about("How often the model may try an invalid call or answer again.")] = 2
    parallel_tools: Annotated[bool, about("Run the tool calls of one reply together.")] = False
    tool_timeout: Annotated[Positive | None, about("The seconds that one tool call may take.")] = 1800.0
    on_invalid_call: Annotated[
        Literal["repair", "raise"], about("Tell the model what is wrong with a tool call, or fail at once.")
    ] = "repair"
    allow_truncated: Annotated[bool, about("Keep an answer that was cut off at the token limit.")] = False
    compact: _Compact = False

    def request_parameters(self) -> dict[str, Any]:
        """`parameters`, with the options that are short for one."""
        return self.parameters | {name: value for name in REQUEST_OPTIONS if (value := getattr(self, name)) is not None}


class EndpointOptions(LoopOptions, frozen=True, kw_only=True):
    """The defaults for when somebody is waiting for the answer."""

    max_steps: Annotated[Count, about("The most model calls for one answer.")] = 10
    max_tool_calls: Annotated[Natural, about("The most tool calls for one answer.")] = 64


class ChatOptions(EndpointOptions, frozen=True, kw_only=True):
    compact: _Compact = True
