"""What the mock answers, directly or in a batch, what it records of that, and what a vendor would refuse or misread.

The vendors' rules are written from their errors and docs.
"""

import asyncio
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from hashlib import blake2b
from itertools import pairwise
from typing import Any

from msgspec import Raw, Struct
from msgspec.json import decode, encode
from msgspec.structs import replace

from streamflow.llm.errors import ContextOverflowError, ProviderError
from streamflow.llm.messages import Opaque
from streamflow.llm.model import Reply, Request
from streamflow.llm.resource import logger
from streamflow.providers.scripted import Responder, as_reply, last_prompt, make_up
from streamflow.server.completions import Json
from streamflow.server.mock import messages, responses
from streamflow.server.mock.chat import CHAT, Api, Completions, Embeddings
from streamflow.server.mock.conditions import Conditions
from streamflow.server.mock.options import MockOptions

APIS: dict[str, Api] = {
    "/v1/chat/completions": CHAT,
    "/v1/messages": messages,
    "/v1/responses": responses,
    "/v1/completions": Completions(),
    "/v1/embeddings": Embeddings(),
}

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


class Stats(Struct):
    """Counts of model requests. One that is over was answered, throttled, failed, or dropped by its client.

    `in_flight` includes those that queue for a slot. Tokens are counted when an answer is made, delivered or not.
    `batched` answers are those that were made in a batch.
    """

    requests: int = 0
    answered: int = 0
    throttled: int = 0
    failed: int = 0
    in_flight: int = 0
    peak_in_flight: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    batched: int = 0
    cached_tokens: int = 0


class Received(Struct, frozen=True):
    """A request in the log: its JSON `body` as sent, its last user message, and the loop time of its arrival."""

    path: str
    headers: Mapping[str, str]
    body: dict[str, Any]
    prompt: str
    at: float


class Answerer:
    """Each refusal is a `ProviderError` with the HTTP status to send."""

    def __init__(self, options: MockOptions, respond: Responder | None, logs: bool) -> None:
        self.conditions = Conditions(options)
        self.respond = respond
        self.stats = Stats()
        self.log: list[Received] = []
        self._logs = logs

    def configure(self, options: MockOptions) -> None:
        self.conditions = Conditions(options, self.conditions)

    def answer_with(self, respond: Responder | None) -> None:
        self.respond = respond

    def parse(
        self, api: Api, path: str, headers: Mapping[str, str], raw: bytes | Raw, now: float
    ) -> tuple[str, Request, str]:
        """A body's model, request and prompt."""
        try:
            body = decode(raw)
            if vendor := self.conditions.options.imitate:
                _check_as(vendor, path, body)
            model = body.pop("model")
            request = api.parse(body)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ProviderError(f"the request is malformed: {error!r}", status=400) from None
        prompt = last_prompt(request)
        if self._logs:
            self.log.append(Received(path, headers, decode(raw), prompt, now))
        return model, request, prompt

    def check_prompt(self, prompt: str) -> None:
        options = self.conditions.options
        if any(text in prompt for text in options.fail_prompts):
            raise ProviderError("the mock was set to fail this prompt", status=options.fail_status)

    def check_key(self, headers: Mapping[str, str]) -> None:
        key = self.conditions.options.require_key
        if key is not None and headers.get("Authorization") != f"Bearer {key}" and headers.get("x-api-key") != key:
            raise ProviderError("the API key is missing or wrong", status=401)

    async def reply(self, request: Request, model: str, raw: bytes | Raw, conditions: Conditions) -> Reply:
        vendor, tokens = conditions.options.imitate, conditions.options.answer_tokens
        request = _as_read(vendor, request) if vendor else request
        try:
            answer = make_up(request, tokens, model) if self.respond is None else self.respond(request)
            if not isinstance(answer, str) and inspect.isawaitable(answer):
                answer = await answer
            reply = as_reply(answer, request, model)
        except ProviderError:
            raise
        except Exception as error:
            logger.exception("the mock could not answer")
            raise ProviderError(f"the mock could not answer: {error!r}", status=500) from None
        if vendor:
            reply = _as_sent(vendor, reply, decode(raw))
        if usage := reply.usage:
            if conditions.cache is not None:
                cached = min(conditions.cache.use(request, reply), usage.prompt_tokens or 0)
                reply = replace(reply, usage=replace(usage, cached_tokens=cached))
                self.stats.cached_tokens += cached
            self.stats.prompt_tokens += usage.prompt_tokens or 0
            self.stats.completion_tokens += usage.completion_tokens or 0
        return reply if reply.model else replace(reply, model=model)

    async def in_batch(self, path: str, raw: Raw) -> tuple[int, Json]:
        """A reply's status and body. No latency or rate limit applies, and any fault is a server error."""
        api, stats, now = APIS.get(path, CHAT), self.stats, asyncio.get_running_loop().time()
        stats.requests += 1
        try:
            model, request, prompt = self.parse(api, path, {}, raw, now)
            if self.conditions.fault(now):
                raise ProviderError("the mock was set to fail", status=500)
            if request.stream:
                raise ProviderError("a request in a batch cannot be streamed", status=400)
            self.check_prompt(prompt)
            reply = await self.reply(request, model, raw, self.conditions)
        except ProviderError as error:
            stats.failed += 1
            return error_body(api, error)
        stats.answered += 1
        stats.batched += 1
        return 200, api.render(reply, stats.requests, request)


def error_body(api: Api, error: ProviderError) -> tuple[int, Json]:
    message, code = str(error), None if error.code == ProviderError.code else error.code
    status = error.status or 500
    if isinstance(error, ContextOverflowError):
        message, code, status = f"prompt is too long: {message}", "context_length_exceeded", error.status or 400
    return status, api.error(status, message, code)


def _check_as(vendor: str, path: str, body: Json) -> None:
    """Raise the HTTP 400 with which `vendor` would refuse `body`."""
    if vendor in _REFUSALS and (why := next(_REFUSALS[vendor](path, body), None)):
        raise ProviderError(why, status=400)


def _as_read(vendor: str, request: Request) -> Request:
    """What the model gets of `request`: a schema's grammar leaves it no way to call a tool."""
    forbids_calls = vendor in ("vllm", "ollama") and request.output_schema is not None
    return replace(request, tools=()) if forbids_calls else request


def _as_sent(vendor: str, reply: Reply, body: Json) -> Reply:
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
