"""Reads a reply in the OpenAI chat format, with each vendor's deviations. Every field may be null or absent."""

from typing import Any

import msgspec
from msgspec import Struct

from streamflow.llm.messages import AssistantMessage, FunctionCall, Opaque, ToolCall
from streamflow.llm.model import ProviderTool, Reply, Request, StopReason, ToolSpec
from streamflow.llm.usage import Usage
from streamflow.wire.errors import incomplete, reported
from streamflow.wire.replies import Billed, Details, Exchange, Identified, Json, arguments_text, believed, call_id
from streamflow.wire.think import split_thinking

FORMAT = "chat"

# Any other reason is a normal end. None stands for a failure of the server's, which is worth another attempt.
_STOPS: dict[str, StopReason | None] = {
    **dict.fromkeys(("length", "model_length", "max_tokens", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("max_output_tokens", "repetition"), "length"),
    **dict.fromkeys(("content_filter", "safety", "recitation", "sensitive"), "content_filter"),
    **dict.fromkeys(("content_filtered", "guardrail_intervened", "prohibited_content", "blocklist"), "content_filter"),
    **dict.fromkeys(("error", "abort", "insufficient_system_resource", "network_error"), None),
    **dict.fromkeys(("function_call_filter", "malformed_function_call", "cancelled", "canceled", "timeout"), None),
    "refusal": "refusal",
}


class Counts(Billed, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: Details | None = None
    completion_tokens_details: Details | None = None
    prompt_cache_hit_tokens: int | None = None
    num_cached_tokens: int | None = None
    cached_tokens: int | None = None

    def usage(self) -> Usage | None:
        prompt, completion, total = self.prompt_tokens, self.completion_tokens, self.total_tokens
        cached, written = self.prompt_cache_hit_tokens or self.num_cached_tokens or self.cached_tokens, None
        if (details := self.prompt_tokens_details) is not None:
            cached, written = cached or details.cached_tokens, details.cache_write_tokens
        reasoning = self.completion_tokens_details.reasoning_tokens if self.completion_tokens_details else None
        if prompt is not None and completion is not None:
            if total is not None and total > prompt + completion:  # Gemini and xAI count reasoning in the total only
                reasoning, completion = reasoning or total - prompt - completion, total - prompt
            total = prompt + completion
        return believed(Usage(prompt, completion, total, cached, written, reasoning, self.usd()))


class Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class Call(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: Function | None = None
    extra_content: Any = None


class Part(Struct, gc=False):
    text: str | None = None
    thinking: "str | list[Part] | None" = None


class Said(Struct, gc=False):
    """A whole message, or one delta of it."""

    content: str | list[Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Call] | None = None
    refusal: str | None = None
    reasoning_details: list[Json] | None = None
    function_call: Function | None = None
    extra_content: Any = None


class _Choice(Struct, gc=False):
    message: Said | None = None
    finish_reason: str | None = None
    error: Any = None


class Envelope(Identified, gc=False):
    """What a completion and a chunk share. An old vLLM's errors are flat, and so have a `message` here."""

    usage: Counts | None = None
    message: Any = None
    code: Any = None

    def failure(self) -> Any:
        return self.error or (self.message and {"message": self.message, "code": self.code})


class _Completion(Envelope, gc=False):
    choices: list[_Choice] | None = None


_decode = msgspec.json.Decoder(_Completion, strict=False).decode


def read(body: bytes, exchange: Exchange) -> Reply:
    completion = _decode(body)
    usage = completion.usage.usage() if completion.usage else None
    if not completion.choices:
        if failure := completion.failure():
            raise reported(failure, exchange.request, usage)
        raise incomplete("the reply has no choices", usage)
    choice = completion.choices[0]
    if failure := completion.error or choice.error:
        raise reported(failure, exchange.request, usage)
    if choice.message is None and choice.finish_reason in (None, "stop"):
        raise incomplete("the reply has no message", usage)
    return assemble(choice.message or Said(), choice.finish_reason, completion, usage, exchange)


def assemble(said: Said, finish: str | None, envelope: Envelope, usage: Usage | None, exchange: Exchange) -> Reply:
    """The reply for a whole message, plain or put together from a stream."""
    stop: StopReason | None = "stop"
    if finish and finish != "stop":
        stop = _STOPS.get(finish.partition(":")[0].lower(), "stop")
        if finish in ("tool_calls", "function_call") and not (said.tool_calls or said.function_call):
            raise incomplete("the reply says that it calls a tool, and holds no call", usage)
    if stop is None:
        raise incomplete(f"the provider gave up on the answer ({finish})", usage, "server_error")

    kept: Json = {}
    content, thinking = said.content, said.reasoning_content or said.reasoning
    if said.reasoning_content is not None or thinking or said.reasoning_details or said.extra_content:
        kept["message"] = _echoed(said)
        thinking = thinking or details_text(said.reasoning_details or [])
    if isinstance(content, list):
        content, thought = split_parts(content)
        if thought:
            thinking = thought
            kept["parts"] = [{"type": "thinking", "thinking": [{"type": "text", "text": thought}]}]
    if content:
        content, thinking = split_thinking(content, thinking)
    if said.refusal:
        content, stop = content or said.refusal, "refusal"

    calls, vendor_calls = _calls(said, kept, exchange.request) if said.tool_calls or said.function_call else ((), ())
    message = AssistantMessage(content or None, thinking or None, calls, Opaque(FORMAT, kept) if kept else None)
    return exchange.reply(message, stop, usage, envelope, vendor_calls)


def split_parts(parts: list[Part]) -> tuple[str, str]:
    """The text and the reasoning in a list of content parts."""
    thoughts = (split_parts(p.thinking)[0] if isinstance(p.thinking, list) else p.thinking or "" for p in parts)
    return "".join(part.text or "" for part in parts), "".join(thoughts)


def details_text(details: list[Json]) -> str:
    return "".join(str(detail.get("text") or detail.get("summary") or "") for detail in details)


def _echoed(said: Said) -> Json:
    """The fields that go back to the provider, under the names that they came by."""
    fields = {"reasoning_content": said.reasoning_content, "extra_content": said.extra_content}
    if said.reasoning_details:
        fields["reasoning_details"] = said.reasoning_details
    else:
        fields["reasoning"] = said.reasoning or None
    return {name: value for name, value in fields.items() if value is not None}


def _calls(said: Said, kept: Json, request: Request) -> tuple[tuple[ToolCall, ...], tuple[ToolCall, ...]]:
    """The calls for us to run, and those of the vendor's own tools. Their signatures are added to `kept`."""
    calls: dict[str, ToolCall] = {}
    for call in said.tool_calls or [Call(function=said.function_call)]:
        function = call.function
        if function is None or not (function.name or function.arguments):
            continue
        ident = call_id(call.id, calls)
        calls[ident] = ToolCall(ident, FunctionCall(function.name or "", arguments_text(function.arguments)))
        if call.extra_content:
            kept.setdefault("calls", {})[ident] = {"extra_content": call.extra_content}
    theirs = {tool.spec.get("name") or tool.spec.get("type") for tool in request.tools if type(tool) is ProviderTool}
    if not theirs:
        return tuple(calls.values()), ()
    theirs -= {tool.name for tool in request.tools if isinstance(tool, ToolSpec)}
    return (
        tuple(call for call in calls.values() if call.function.name not in theirs),
        tuple(call for call in calls.values() if call.function.name in theirs),
    )
