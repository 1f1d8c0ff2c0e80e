"""The server's side of OpenAI's chat completions."""

import time

from streamflow.llm.messages import (
    AssistantMessage,
    FunctionCall,
    Message,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from streamflow.llm.model import ProviderTool, Reply, Request, ToolSpec
from streamflow.llm.usage import Usage
from streamflow.server.mock.api import Events, Json, split_evenly, text_in

_FINISH_REASONS = {"refusal": "stop", "pause": "stop"}
_ERROR_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}


def parse(body: Json) -> Request:
    messages: list[Message] = []
    names: dict[str, str] = {}
    for item in body.pop("messages"):
        text = text_in(item.get("content"))
        match item["role"]:
            case "user":
                messages.append(UserMessage(text))
            case "system" | "developer":
                messages.append(SystemMessage(text))
            case "assistant":
                calls = []
                for call in item.get("tool_calls") or ():
                    name = names[call["id"]] = call["function"]["name"]
                    calls.append(ToolCall(call["id"], FunctionCall(name, call["function"]["arguments"])))
                messages.append(AssistantMessage(text or None, tool_calls=tuple(calls)))
            case "tool":
                messages.append(ToolMessage(item["tool_call_id"], names[item["tool_call_id"]], text))
            case role:
                raise ValueError(f"unknown role {role!r}")
    tools: tuple[ToolSpec | ProviderTool, ...] = ()
    if offered := body.pop("tools", None):
        tools = tuple(tool_of(tool["function"]) if "function" in tool else ProviderTool(tool) for tool in offered)
    if "max_completion_tokens" in body:
        body["max_tokens"] = body.pop("max_completion_tokens")
    schema = (
        body.pop("response_format").get("json_schema", {}).get("schema", {"type": "object"})
        if _wants_json(body)
        else None
    )
    return Request(messages, tools, schema, body, bool(body.pop("stream", False)))


def tool_of(function: Json) -> ToolSpec:
    return ToolSpec(function["name"], function.get("description") or "", function.get("parameters") or {})


def render(reply: Reply, serial: int) -> Json:
    message: Json = {"role": "assistant", "content": None, "refusal": None}
    message[_text_field(reply)] = reply.message.content
    if reply.message.thinking:
        message["reasoning_content"] = reply.message.thinking
    if reply.message.tool_calls:
        message["tool_calls"] = reply.message.tool_calls
    body = _envelope("chat.completion", reply, serial)
    body["choices"] = [{"index": 0, "message": message, "finish_reason": _finish_reason(reply)}]
    if reply.usage is not None:
        body["usage"] = _usage(reply.usage)
    return body


def stream(reply: Reply, serial: int, request: Request, events: Events) -> None:
    envelope = _envelope("chat.completion.chunk", reply, serial)

    def chunk(delta: Json, finish_reason: str | None = None) -> Json:
        return {**envelope, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    field = _text_field(reply)
    events.add(chunk({"role": "assistant", "content": ""}))
    events.repeat(lambda piece: chunk({"reasoning_content": piece}), events.pieces(reply.message.thinking))
    events.repeat(lambda piece: chunk({field: piece}), events.pieces(reply.text))
    for index, call in enumerate(reply.message.tool_calls):
        parts: list[Json] = [{"id": call.id, "type": "function", "function": FunctionCall(call.function.name, "")}]
        parts += [{"function": {"arguments": piece}} for piece in split_evenly(call.function.arguments, 2)]
        events.output(chunk({"tool_calls": [{"index": index, **part}]}) for part in parts)
    events.add(chunk({}, _finish_reason(reply)))
    if reply.usage is not None and (request.parameters.get("stream_options") or {}).get("include_usage"):
        events.add({**envelope, "choices": [], "usage": _usage(reply.usage)})
    events.add(b"[DONE]")


def error(status: int, message: str, code: str | None) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code or _ERROR_CODES.get(status)}}


def _wants_json(body: Json) -> bool:
    return bool(body.get("response_format")) and body["response_format"]["type"] != "text"


def _envelope(kind: str, reply: Reply, serial: int) -> Json:
    return {"id": f"chatcmpl-{serial}", "object": kind, "created": int(time.time()), "model": reply.model}


def _text_field(reply: Reply) -> str:
    return "refusal" if reply.stop_reason == "refusal" else "content"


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
