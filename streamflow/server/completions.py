"""The server's side of OpenAI's chat completions: requests read, and replies, chunks and errors written. No I/O."""

import time
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from streamflow.llm.messages import (
    AssistantMessage,
    Content,
    FunctionCall,
    Message,
    SystemMessage,
    TextPart,
    ToolCall,
    ToolMessage,
    UserMessage,
    text_of,
)
from streamflow.llm.model import ProviderTool, Reply, Request, ToolSpec
from streamflow.llm.usage import Usage

Json = dict[str, Any]

_Text = str | tuple[TextPart, ...]
_FINISH_REASONS = {"refusal": "stop", "pause": "stop"}
_ERROR_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}


class _System(Struct, tag_field="role", tag="system"):
    content: _Text


class _Developer(_System, tag="developer"):
    pass


class _User(Struct, tag_field="role", tag="user"):
    content: Content


class _Assistant(Struct, tag_field="role", tag="assistant"):
    content: _Text | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    tool_calls: tuple[ToolCall, ...] | None = None


class _Result(Struct, tag_field="role", tag="tool"):
    tool_call_id: str
    content: _Text | None = None


class _Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None


class _NamedSchema(Struct):
    schema: Json | None = None


class _Format(Struct):
    type: str
    json_schema: _NamedSchema | None = None


class _Body(Struct):
    # Each one costs time on the event loop, and 64 MiB could hold millions.
    messages: Annotated[list[_System | _Developer | _User | _Assistant | _Result], Meta(max_length=100_000)]
    tools: Annotated[list[Json], Meta(max_length=1024)] | None = None
    response_format: _Format | None = None
    stream: bool | None = None
    model: Any = None


def parse(body: Json) -> Request:
    """Take `body` apart; what is left of it becomes the parameters. A `ValueError` says what is wrong with it."""
    parts = msgspec.convert(body, _Body)
    for name in _Body.__struct_fields__:
        body.pop(name, None)
    if (cap := body.pop("max_completion_tokens", None)) is not None:
        body["max_tokens"] = cap
    tools = tuple(tool_of(t["function"]) if "function" in t else ProviderTool(t) for t in parts.tools or ())
    schema = None
    if (wanted := parts.response_format) and wanted.type != "text":
        schema = (wanted.json_schema and wanted.json_schema.schema) or {"type": "object"}
    return Request(_messages(parts), tools, schema, body, bool(parts.stream))


def tool_of(function: Json) -> ToolSpec:
    given = msgspec.convert(function, _Function)
    return ToolSpec(given.name, given.description or "", given.parameters or {"type": "object", "properties": {}})


def _messages(body: _Body) -> list[Message]:
    messages: list[Message] = []
    names: dict[str, str] = {}
    for item in body.messages:
        if isinstance(item, _User):
            messages.append(UserMessage(item.content))
        elif isinstance(item, _System):
            messages.append(SystemMessage(text_of(item.content)))
        elif isinstance(item, _Assistant):
            calls = item.tool_calls or ()
            names.update((call.id, call.function.name) for call in calls)
            messages.append(AssistantMessage(text_of(item.content) or item.refusal, item.reasoning_content, calls))
        elif item.tool_call_id in names:
            messages.append(ToolMessage(item.tool_call_id, names[item.tool_call_id], text_of(item.content)))
        else:
            raise ValueError(f"a tool message answers {item.tool_call_id!r}, which no earlier message has called")
    return messages


def _wants_usage(request: Request) -> bool:
    """Whether a stream is to end with a chunk of usage."""
    options = request.parameters.get("stream_options")
    return isinstance(options, dict) and bool(options.get("include_usage"))


def render(reply: Reply, serial: int) -> Json:
    message: Json = {"role": "assistant", "content": None, "refusal": None}
    message[text_field(reply)] = reply.message.content
    if reply.message.thinking:
        message["reasoning_content"] = reply.message.thinking
    if reply.message.tool_calls:
        message["tool_calls"] = reply.message.tool_calls
    body = _envelope("chat.completion", reply.model, serial)
    body["choices"] = [{"index": 0, "message": message, "finish_reason": _finish_reason(reply)}]
    if reply.usage is not None:
        body["usage"] = _usage(reply.usage)
    return body


class Chunks:
    """Makes the chunks of one streamed reply."""

    def __init__(self, model: str | None, serial: int) -> None:
        self._envelope = _envelope("chat.completion.chunk", model, serial)

    def opening(self) -> Json:
        return self.delta({"role": "assistant", "content": ""})

    def delta(self, delta: Json, finish_reason: str | None = None) -> Json:
        return {**self._envelope, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    def call(self, index: int, call: ToolCall, arguments: str) -> Json:
        """The first chunk of a call, with that much of its arguments."""
        function = FunctionCall(call.function.name, arguments)
        return self.delta({"tool_calls": [{"index": index, "id": call.id, "type": "function", "function": function}]})

    def closing(self, reply: Reply, request: Request) -> list[Json]:
        chunks = [self.delta({}, _finish_reason(reply))]
        if reply.usage is not None and _wants_usage(request):
            chunks.append({**self._envelope, "choices": [], "usage": _usage(reply.usage)})
        return chunks


def error(status: int, message: str, code: str | None) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code or _ERROR_CODES.get(status)}}


def model_card(name: str) -> Json:
    return {"id": name, "object": "model", "created": 0, "owned_by": "streamflow"}


def text_field(reply: Reply) -> str:
    return "refusal" if reply.stop_reason == "refusal" else "content"


def _envelope(kind: str, model: str | None, serial: int) -> Json:
    return {"id": f"chatcmpl-{serial}", "object": kind, "created": int(time.time()), "model": model}


def _finish_reason(reply: Reply) -> str:
    return _FINISH_REASONS.get(reply.stop_reason, reply.stop_reason)


def _usage(usage: Usage) -> Json:
    read, written = usage.prompt_tokens or 0, usage.completion_tokens or 0
    counts: Json = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
    if usage.cached_tokens is not None:
        counts["prompt_tokens_details"] = {"cached_tokens": usage.cached_tokens}
    if usage.reasoning_tokens is not None:
        counts["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
    if usage.cost_usd is not None:
        counts["cost"] = usage.cost_usd
    return counts
