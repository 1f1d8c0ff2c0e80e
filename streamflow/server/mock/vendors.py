"""What each vendor refuses or misreads, for a mock that imitates one. It is written from their errors and docs."""

import re
from collections.abc import Callable, Iterator
from hashlib import blake2b
from itertools import pairwise
from typing import Any

from msgspec.json import encode
from msgspec.structs import replace

from streamflow.llm.errors import ProviderError
from streamflow.llm.messages import Opaque
from streamflow.llm.model import Reply, Request
from streamflow.server.completions import Json

_OLLAMA_WINDOW = 4096
_NOT_AT_THE_TOP = {"anyOf", "oneOf", "allOf"}
_NOT_STRICT = {"default", "oneOf", "allOf", "not", "if", "prefixItems", "uniqueItems", "patternProperties"}
_CHAT_ONLY = {
    "seed",
    "stop",
    "frequency_penalty",
    "presence_penalty",
    "response_format",
    "reasoning_effort",
    "logprobs",
}


def check(vendor: str, path: str, body: Json) -> None:
    """Raise the HTTP 400 with which `vendor` would refuse `body`."""
    if vendor in _REFUSALS and (why := next(_REFUSALS[vendor](path, body), None)):
        raise ProviderError(why, status=400)


def as_read(vendor: str, request: Request) -> Request:
    """What the model gets of `request`: a schema's grammar leaves it no way to call a tool."""
    forbids_calls = vendor in ("vllm", "ollama") and request.output_schema is not None
    return replace(request, tools=()) if forbids_calls else request


def as_sent(vendor: str, reply: Reply, body: Json) -> Reply:
    """`reply` with Anthropic's signature, or Ollama's count of a prompt that it has trimmed."""
    if vendor == "anthropic" and "messages" in body:
        signature = Opaque("signature", _signature(body, len(body["messages"])))
        return replace(reply, message=replace(reply.message, opaque=signature))
    if vendor == "ollama" and reply.usage and (reply.usage.prompt_tokens or 0) > _OLLAMA_WINDOW:
        return replace(reply, usage=replace(reply.usage, prompt_tokens=_OLLAMA_WINDOW // 2 + 2))
    return reply


def _openai(path: str, body: Json) -> Iterator[str]:
    found = re.match(r"gpt-(\d+)(?:\.(\d+))?", body["model"])
    version = (int(found[1]), int(found[2] or 0)) if found else (0, 0)
    effort = body.get("reasoning_effort", "medium" if version >= (5, 6) else "none")
    if path.endswith("/chat/completions") and body.get("tools") and version >= (5, 4) and effort != "none":
        yield "function tools with reasoning_effort are not supported for this model here; use /v1/responses"
    if "prompt_cache_options" in body and version < (5, 6):
        yield "prompt_cache_options is not supported on this model"
    if path.endswith("/responses"):
        yield from (f"unknown parameter: {name}" for name in body.keys() & {*_CHAT_ONLY, "max_tokens"})
    for tool in body.get("tools", ()):
        if tool["type"] == "function":
            yield from _openai_schema(tool.get("function", tool)["parameters"], strict=False)
    wanted = body.get("response_format", {}).get("json_schema") or body.get("text", {}).get("format", {})
    if "schema" in wanted:
        yield from _openai_schema(wanted["schema"], wanted.get("strict", False))


def _openai_schema(schema: Json, strict: bool) -> Iterator[str]:
    if schema.get("type") != "object" or schema.keys() & {*_NOT_AT_THE_TOP, "enum", "not"}:
        yield "a schema must have the type 'object', and no choice at the top level"
    if "properties" not in schema:
        yield "object schema missing properties"
    for node in _schemas_in(schema):
        if node.get("type") == "array" and "items" not in node:
            yield "array schema missing items"
        if strict and (node.keys() & _NOT_STRICT or ("$ref" in node and len(node) > 1)):
            yield f"a strict schema cannot have the keywords {sorted(node)}"
        is_open = node.get("additionalProperties") is not False
        if strict and "properties" in node and (is_open or set(node.get("required", ())) != set(node["properties"])):
            yield "a strict schema must close each object and require all of its properties"


def _schemas_in(node: Any) -> Iterator[Json]:
    if isinstance(node, dict):
        yield node
        named = [*node.get("properties", {}).values(), *node.get("$defs", {}).values()]
        for inner in (*named, *node.get("anyOf", ()), node.get("items"), node.get("additionalProperties")):
            yield from _schemas_in(inner)


def _anthropic(path: str, body: Json) -> Iterator[str]:
    yield from (f"{name}: extra inputs are not permitted" for name in body.keys() & _CHAT_ONLY)
    if isinstance(body.get("tool_choice"), str):
        yield "tool_choice: input should be a valid dictionary"
    if any(tool.get("input_schema", {}).keys() & _NOT_AT_THE_TOP for tool in body.get("tools", ())):
        yield "input_schema does not support oneOf, allOf or anyOf at the top level"
    for index, turn in enumerate(body["messages"]):
        for block in () if isinstance(turn["content"], str) else turn["content"]:
            if block["type"] == "thinking" and block["signature"] != _signature(body, index):
                yield f"messages.{index}: invalid signature in a thinking block, which is bound to another conversation"


def _signature(body: Json, turns: int) -> str:
    """Binds a thinking block to the system prompt, the tools and the turns before it, without cache markers."""
    before = encode([body.get("system"), body.get("tools"), body["messages"][:turns]])
    return blake2b(before.replace(b',"cache_control":{"type":"ephemeral"}', b""), digest_size=12).hexdigest()


def _mistral(path: str, body: Json) -> Iterator[str]:
    unknown = body.keys() & {"seed", "stream_options", "max_completion_tokens"}
    yield from (f"{name}: extra inputs are not permitted" for name in unknown)
    messages = body.get("messages", ())
    if ("tool", "user") in pairwise(message["role"] for message in messages):
        yield "unexpected role 'user' after role 'tool'"
    if not all(re.fullmatch("[A-Za-z0-9]{9}", m["tool_call_id"]) for m in messages if m["role"] == "tool"):
        yield "a tool call's id must be nine letters and digits"
    yield from _groq(path, body)


def _groq(path: str, body: Json) -> Iterator[str]:
    if body.get("tools") and body.get("response_format") and body.get("tool_choice") != "none":
        yield "response_format cannot be combined with tool calling"


_REFUSALS: dict[str, Callable[[str, Json], Iterator[str]]] = {
    "openai": _openai,
    "anthropic": _anthropic,
    "mistral": _mistral,
    "groq": _groq,
}
