"""The server's side of OpenAI's Responses."""

import itertools
import time
from collections.abc import Callable
from typing import Any

from streamflow.llm.messages import (
    AssistantMessage,
    FunctionCall,
    Message,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from streamflow.llm.model import ProviderTool, Reply, Request
from streamflow.llm.usage import Usage
from streamflow.server import completions
from streamflow.server.completions import Json
from streamflow.server.mock.chat import Events, listed_logprobs, split_evenly, text_in

_INCOMPLETE = {"length": "max_output_tokens", "content_filter": "content_filter", "incomplete": "incomplete"}
_ROLES: dict[str, Callable[[str], Message]] = {
    "user": UserMessage,
    "assistant": AssistantMessage,
    "system": SystemMessage,
    "developer": SystemMessage,
}
# For each type of part: the names of its own events and of its text's events, and the field that holds the text.
_PARTS = {
    "output_text": ("content_part", "output_text", "text"),
    "refusal": ("content_part", "refusal", "refusal"),
    "summary_text": ("reasoning_summary_part", "reasoning_summary_text", "text"),
}

error = completions.error


def parse(body: Json) -> Request:
    system, items = body.pop("instructions", None), body.pop("input")
    messages: list[Message] = [SystemMessage(system)] if system else []
    names: dict[str, str] = {}
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        match item.get("type", "message"):
            case "message":
                messages.append(_ROLES[item["role"]](text_in(item["content"])))
            case "function_call":
                names[item["call_id"]] = item["name"]
                call = ToolCall(item["call_id"], FunctionCall(item["name"], item["arguments"]))
                messages.append(AssistantMessage(None, tool_calls=(call,)))
            case "function_call_output":
                messages.append(ToolMessage(item["call_id"], names[item["call_id"]], text_in(item["output"])))
    offered = body.pop("tools", ())
    tools = tuple(completions.tool_of(tool) if tool["type"] == "function" else ProviderTool(tool) for tool in offered)
    if "max_output_tokens" in body:
        body["max_tokens"] = body.pop("max_output_tokens")
    if "message.output_text.logprobs" in body.get("include", ()):
        body["logprobs"] = True
    schema = body.get("text", {}).get("format", {}).get("schema")
    return Request(messages, tools, schema, body, bool(body.pop("stream", False)))


def render(reply: Reply, serial: int, request: Request) -> Json:
    message = reply.message
    output: list[Json] = []
    if message.thinking:
        summary = [{"type": "summary_text", "text": message.thinking}]
        output.append({"type": "reasoning", "id": f"rs_{serial}", "summary": summary, "encrypted_content": "bW9jaw=="})
    if message.content:
        part: Json = {"type": "output_text", "text": message.content, "annotations": []}
        if message.logprobs:
            part["logprobs"] = listed_logprobs(message.logprobs)
        if reply.stop_reason == "refusal":
            part = {"type": "refusal", "refusal": message.content}
        output.append(
            {"type": "message", "id": f"msg_{serial}", "role": "assistant", "status": "completed", "content": [part]}
        )
    for call in message.tool_calls:
        function = {"name": call.function.name, "arguments": call.function.arguments}
        output.append({"type": "function_call", "id": f"fc_{call.id}", "call_id": call.id, **function})
    reason = _INCOMPLETE.get(reply.stop_reason)
    return {
        "id": f"resp_{serial}",
        "object": "response",
        "created_at": int(time.time()),
        "model": reply.model,
        "status": "incomplete" if reason else "completed",
        "incomplete_details": reason and {"reason": reason},
        "error": None,
        "output": output,
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": reply.usage and _usage(reply.usage),
    }


def stream(reply: Reply, serial: int, request: Request, events: Events) -> None:
    numbers = itertools.count()

    def event(kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(numbers), **fields}

    whole = render(reply, serial, request)
    opening: Json = {**whole, "status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    events.add(event("created", response=opening))
    for index, item in enumerate(whole["output"]):
        at = {"item_id": item["id"], "output_index": index}
        if item["type"] == "function_call":
            events.add(event("output_item.added", output_index=index, item={**item, "arguments": ""}))
            pieces = split_evenly(item["arguments"], 2)
            events.output(event("function_call_arguments.delta", **at, delta=piece) for piece in pieces)
            events.add(event("function_call_arguments.done", **at, name=item["name"], arguments=item["arguments"]))
        else:
            parts = "summary" if item["type"] == "reasoning" else "content"
            [part] = item[parts]
            part_name, text_name, field = _PARTS[part["type"]]
            at |= {f"{parts}_index": 0, "logprobs": []} if text_name == "output_text" else {f"{parts}_index": 0}
            events.add(event("output_item.added", output_index=index, item={**item, parts: []}))
            events.add(event(f"{part_name}.added", **at, part={**part, field: ""}))
            events.repeat_numbered({"type": f"response.{text_name}.delta", **at}, events.pieces(part[field]), numbers)
            events.add(event(f"{text_name}.done", **at, **{field: part[field]}))
            events.add(event(f"{part_name}.done", **at, part=part))
        events.add(event("output_item.done", output_index=index, item=item))
    events.add(event(whole["status"], response=whole))


def _usage(usage: Usage) -> Json:
    read, written = usage.prompt_tokens or 0, usage.completion_tokens or 0
    return {
        "input_tokens": read,
        "input_tokens_details": {
            "cached_tokens": usage.cached_tokens or 0,
            "cache_write_tokens": usage.cache_write_tokens or 0,
        },
        "output_tokens": written,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens or 0},
        "total_tokens": read + written,
    }
