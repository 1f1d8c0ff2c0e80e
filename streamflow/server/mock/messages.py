"""The server's side of Anthropic's Messages."""

from msgspec import Raw
from msgspec.json import encode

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
from streamflow.server.completions import Json
from streamflow.server.mock.chat import Events, split_evenly, text_in

_SIGNATURE = "bW9jaw=="
_STOP_REASONS = {
    "stop": "end_turn",
    "tool_calls": "tool_use",
    "length": "max_tokens",
    "content_filter": "refusal",
    "refusal": "refusal",
    "pause": "pause_turn",
    "incomplete": "server_timeout",
}
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    529: "overloaded_error",
}


def parse(body: Json) -> Request:
    if "max_tokens" not in body:
        raise ValueError("max_tokens is required")
    system = body.pop("system", None)
    messages: list[Message] = [SystemMessage(text_in(system))] if system else []
    names: dict[str, str] = {}
    for item in body.pop("messages"):
        text = text_in(item["content"])
        calls, results = [], []
        for block in () if isinstance(item["content"], str) else item["content"]:
            if block["type"] == "tool_use":
                names[block["id"]] = block["name"]
                calls.append(ToolCall(block["id"], FunctionCall(block["name"], encode(block["input"]).decode())))
            elif block["type"] == "tool_result":
                call_id, failed = block["tool_use_id"], block.get("is_error", False)
                results.append(ToolMessage(call_id, names[call_id], text_in(block.get("content")), failed))
        messages += results
        if item["role"] == "assistant":
            messages.append(AssistantMessage(text or None, tool_calls=tuple(calls)))
        elif text or not results:
            messages.append(UserMessage(text))
    tools = tuple(map(_tool, body.pop("tools", ())))
    schema = body.get("output_config", {}).get("format", {}).get("schema")
    return Request(messages, tools, schema, body, bool(body.pop("stream", False)))


def render(reply: Reply, serial: int, request: Request) -> Json:
    message = reply.message
    content: list[Json] = []
    if message.thinking:
        signature = message.opaque.data if message.opaque and message.opaque.format == "signature" else _SIGNATURE
        content.append({"type": "thinking", "thinking": message.thinking, "signature": signature})
    if message.content:
        content.append({"type": "text", "text": message.content})
    for call in message.tool_calls:
        arguments = Raw(call.function.arguments or "{}")
        content.append({"type": "tool_use", "id": call.id, "name": call.function.name, "input": arguments})
    return {
        "id": f"msg_{serial}",
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": content,
        "stop_reason": _STOP_REASONS[reply.stop_reason],
        "stop_sequence": None,
        "usage": _usage(reply.usage or Usage()),
    }


def stream(reply: Reply, serial: int, request: Request, events: Events) -> None:
    whole = render(reply, serial, request)
    opening: Json = {**whole, "content": [], "stop_reason": None, "usage": {**whole["usage"], "output_tokens": 1}}
    events.add({"type": "message_start", "message": opening})
    for index, block in enumerate(whole["content"]):
        _stream_block(block, index, events)
    ending = {"stop_reason": whole["stop_reason"], "stop_sequence": None}
    events.add({"type": "message_delta", "delta": ending, "usage": {"output_tokens": whole["usage"]["output_tokens"]}})
    events.add({"type": "message_stop"})


def error(status: int, message: str, code: str | None) -> Json:
    kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def _tool(tool: Json) -> ToolSpec | ProviderTool:
    if "input_schema" not in tool:
        return ProviderTool(tool)
    return ToolSpec(tool["name"], tool.get("description", ""), tool["input_schema"])


def _stream_block(block: Json, index: int, events: Events) -> None:
    def delta(kind: str, field: str, value: str) -> Json:
        return {"type": "content_block_delta", "index": index, "delta": {"type": f"{kind}_delta", field: value}}

    kind = block["type"]
    empty = {**block, "input": {}} if kind == "tool_use" else {**dict.fromkeys(block, ""), "type": kind}
    events.add({"type": "content_block_start", "index": index, "content_block": empty})
    if kind == "tool_use":
        pieces = split_evenly(bytes(block["input"]).decode(), 2)
        events.output(delta("input_json", "partial_json", piece) for piece in pieces)
    else:
        events.repeat(lambda piece: delta(kind, kind, piece), events.pieces(block[kind]))
    if kind == "thinking":
        events.add(delta("signature", "signature", block["signature"]))
    events.add({"type": "content_block_stop", "index": index})


def _usage(usage: Usage) -> Json:
    cached, stored = usage.cached_tokens or 0, usage.cache_write_tokens or 0
    return {
        "input_tokens": (usage.prompt_tokens or 0) - cached - stored,
        "cache_creation_input_tokens": stored,
        "cache_read_input_tokens": cached,
        "output_tokens": usage.completion_tokens or 0,
    }
