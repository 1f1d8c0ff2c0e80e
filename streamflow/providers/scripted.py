"""Models that need no provider: one that makes up its answers, and one that follows a script.

To both, a token of output is a word: whatever lies between single spaces.
"""

import asyncio
import inspect
import itertools
import math
import re
import zlib
from array import array
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence
from random import Random
from time import perf_counter
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from streamflow.errors import ConfigError
from streamflow.llm.messages import (
    AssistantMessage,
    FunctionCall,
    Logprob,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
    text_of,
)
from streamflow.llm.model import Listener, Reply, Request, StopReason, ToolSpec
from streamflow.llm.request import estimate_request
from streamflow.llm.usage import Usage
from streamflow.providers.base import Endpoint
from streamflow.wire.schemas import instructed

Vectors = Sequence[Sequence[float]]
Answer = str | ToolCall | Sequence[ToolCall] | Vectors | AssistantMessage | Reply | BaseException
Responder = Callable[[Request], Answer | Awaitable[Answer]]

_LONGEST_ECHO = 200
_DIMENSIONS = 64
_VOCABULARY = 50_000
_call_numbers = itertools.count(1)

# Deeper than this, only what the schema requires is made, so that a recursive schema ends.
_FULL_DEPTH = 4
_CHOICES = 5
_FORMATS = {
    "date": "2024-01-01",
    "date-time": "2024-01-01T00:00:00Z",
    "email": "mock@example.com",
    "ipv4": "192.0.2.1",
    "ipv6": "2001:db8::1",
    "time": "00:00:00Z",
    "uri": "https://example.com/",
    "uuid": "00000000-0000-4000-8000-000000000000",
}


def call(name: str, /, **arguments: Any) -> ToolCall:
    """A call of the tool `name`, with an id of its own."""
    return ToolCall(f"call_{next(_call_numbers)}", FunctionCall(name, _json(arguments)))


def last_prompt(request: Request) -> str:
    """The text of the request's last user message."""
    for message in reversed(request.messages):
        if type(message) is UserMessage:
            return text_of(message.content)
    return ""


def make_up(request: Request, tokens: int | None = None, model: str = "") -> str | ToolCall | Vectors:
    """Call the first tool if this turn has called none; else fit the output schema; else echo the turn.

    An echo is "You said: PROMPT", then " | TOOL said: RESULT" for each result, padded or cut to `tokens` if given.
    An embedding counts a text's words, so that texts which share words lie near each other. A `model` whose name
    starts with "random" draws its values and says nonsense, by its name, the messages and the `seed`.
    """
    if request.embed:
        return [_embedding(text_of(m.content), request.parameters.get("dimensions")) for m in request.messages]
    dice = _dice(request, model) if model.startswith("random") else None
    said = ""
    for message in reversed(request.messages):
        if type(message) is UserMessage:
            break
        if type(message) is ToolMessage:
            said = f" | {message.name} said: {_echo(message.content)}{said}"
    if request.tools and not said and request.parameters.get("tool_choice") not in ("none", {"type": "none"}):
        for tool in request.tools:
            if isinstance(tool, ToolSpec):
                arguments = _json(example_of({"type": "object", **tool.parameters}, dice))
                return ToolCall(f"call_at_{len(request.messages)}", FunctionCall(tool.name, arguments))
    if (schema := _wanted_schema(request)) is not None:
        return _json(example_of(schema, dice))
    text = nonsense(dice) if dice else f"You said: {_echo(last_prompt(request))}{said}"
    if tokens is None:
        return text
    missing = tokens - _count(text)
    return text + " mock" * missing if missing >= 0 else _cut(text, tokens)


def as_reply(answer: Answer, request: Request, model: str) -> Reply:
    """Give `answer` its usage, stop reason and token data, cutting its text at `max_tokens`. Exceptions are raised."""
    if request.embed and not isinstance(answer, Reply | BaseException):
        return _embedded(answer, request, model)
    if isinstance(answer, str):
        message = AssistantMessage(answer)
    elif isinstance(answer, Reply):
        return answer
    elif isinstance(answer, BaseException):
        raise answer
    elif isinstance(answer, AssistantMessage):
        message = answer
    else:
        calls = (answer,) if isinstance(answer, ToolCall) else tuple(cast(Sequence[ToolCall], answer))
        message = AssistantMessage(None, tool_calls=calls)
    stop: StopReason = "tool_calls" if message.tool_calls else "stop"
    written = _count(message.content) + _count(message.thinking) + len(message.tool_calls)
    if (limit := request.parameters.get("max_tokens")) is not None and written > limit:
        message, stop, written = AssistantMessage(_cut(message.content or "", limit)), "length", limit
    if request.parameters and message.content:
        message = _with_token_data(message, request)
    read = estimate_request(request)
    return Reply(message, stop, Usage(read, written, read + written), model, "mock")


def words_of(text: str | None) -> list[str]:
    """`text` token by token, each with the space before it."""
    if not text:
        return []
    first, *rest = text.split(" ")
    return [first, *[" " + word for word in rest]]


class MockModel(Endpoint):
    """Answers at once, and always alike: see `make_up`."""

    def __init__(self, name: str = "mock:echo") -> None:
        self.name = name

    async def complete(self, request: Request, listen: Listener | None = None) -> Reply:
        if listen is not None:
            listen.sent(perf_counter())
        await asyncio.sleep(0)  # a real call suspends, and callers rely on that to let timers and cancellation in
        reply = as_reply(await self._answer(request), request, self.name.removeprefix("mock:"))
        if listen is not None and request.stream:
            for word in words_of(reply.message.thinking):
                listen.chunk(perf_counter(), "", word)
            for word in words_of(reply.text) + [""] * len(reply.message.tool_calls):
                listen.chunk(perf_counter(), word, "")
        return reply

    async def _answer(self, request: Request) -> Answer:
        return make_up(request, None, self.name.removeprefix("mock:"))


class ScriptedModel(MockModel):
    """Gives `replies` in order, or whatever a sync or async function of the `Request` returns.

    A reply is a string, a tool call or several, an `AssistantMessage`, a whole `Reply`, or an exception to raise. The
    reply to `embed` is a list of vectors. `requests` holds each request as it was when it came.
    """

    def __init__(self, replies: Iterable[Answer] | Responder, *, name: str = "scripted") -> None:
        super().__init__(name)
        self.requests: list[Request] = []
        self._script = replies if callable(replies) else iter([replies] if isinstance(replies, str) else replies)

    async def _answer(self, request: Request) -> Answer:
        request = replace(request, messages=list(request.messages))
        self.requests.append(request)
        if callable(self._script):
            answer = self._script(request)
            return await answer if inspect.isawaitable(answer) else answer
        for reply in self._script:
            return reply
        raise ConfigError(f"the script has no reply for request {len(self.requests)}; add one")


def _dice(request: Request, model: str) -> Random:
    texts = [text_of(message.content) for message in request.messages]
    return Random(ascii((model, texts, request.parameters.get("seed"))))


def _embedding(text: str, dimensions: int | None) -> list[float]:
    vector = [0.0] * (dimensions or _DIMENSIONS)
    counts = Counter(_token_id(word) % len(vector) for word in re.findall(r"\w+", text.lower()) or [text])
    length = math.hypot(*counts.values())
    for index, count in counts.items():
        vector[index] = count / length
    return vector


def _embedded(vectors: Any, request: Request, model: str) -> Reply:
    try:
        packed = tuple(array("f", vector).tobytes() for vector in vectors)
    except TypeError:
        raise ConfigError(f"the reply to embed must be a list of vectors, not {vectors!r:.40}") from None
    read = estimate_request(request)
    return Reply(AssistantMessage(None), "stop", Usage(read, 0, read), model, "mock", embeddings=packed)


def _with_token_data(message: AssistantMessage, request: Request) -> AssistantMessage:
    """Add the logprobs and token ids that were asked for, unless the script gave its own."""
    top = request.parameters.get("top_logprobs") or 0
    if (top or request.parameters.get("logprobs")) and message.logprobs is None:
        # Each word was the likeliest, at one half, and each rival half as likely as the one before.
        rivals = [Logprob(f"<rival {rank}>", math.log(0.5) * rank) for rank in range(2, top + 1)]
        chosen = (Logprob(word, math.log(0.5)) for word in words_of(message.content))
        message = replace(message, logprobs=tuple(replace(each, top_logprobs=(each, *rivals)[:top]) for each in chosen))
    if request.parameters.get("return_token_ids") and message.token_ids is None:
        prompt = [word for each in request.messages for word in words_of(text_of(each.content))]
        answer_ids = tuple(map(_token_id, words_of(message.content)))
        message = replace(message, token_ids=answer_ids, prompt_token_ids=tuple(map(_token_id, prompt)))
    return message


def _token_id(word: str) -> int:
    return zlib.crc32(word.encode(errors="replace")) % _VOCABULARY


def _wanted_schema(request: Request) -> dict[str, Any] | None:
    first = request.messages[0] if request.messages else None
    if request.output_schema is None and type(first) is SystemMessage:
        return instructed(first.content)
    return request.output_schema


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _echo(text: str) -> str:
    if len(text) <= _LONGEST_ECHO:
        return text
    return f"{text[:_LONGEST_ECHO]}...{zlib.crc32(text.encode(errors='replace')):08x}"


def _count(text: str | None) -> int:
    return text.count(" ") + 1 if text else 0


def _cut(text: str, tokens: int) -> str:
    return " ".join(text.split(" ", tokens)[:tokens])


def example_of(schema: dict[str, Any], dice: Random | None = None) -> Any:
    """A value that heeds types, choices, bounds and formats; for a `pattern`, give `examples`.

    It is the same each time, unless it is drawn with `dice`.
    """
    return _example(schema, schema, 0, 0, dice)


def nonsense(dice: Random) -> str:
    """Eight made-up words, and a number from 1 to 5."""
    words = ("".join(dice.choice("bdklmnprstv") + dice.choice("aeiou") for _ in range(2)) for _ in range(8))
    return f"{' '.join(words)} {dice.randint(1, _CHOICES)}"


def _example(schema: Any, root: dict[str, Any], depth: int, nth: int, dice: Random | None) -> Any:
    """`nth` is the value's place in its array, which keeps the items distinct."""
    if not isinstance(schema, dict):
        return None
    schema = _flatten(schema, root, depth)
    if dice is not None:
        nth = dice.randrange(_CHOICES)
    if "const" in schema:
        return schema["const"]
    if choices := schema.get("enum") or schema.get("examples"):
        return choices[nth % len(choices)]
    kind = schema.get("type") or ("object" if "properties" in schema else "array" if "items" in schema else "string")
    if isinstance(kind, list):
        kind = min(kind, key=lambda name: (name == "null") == (depth < _FULL_DEPTH))
    match kind:
        case "object":
            properties = schema.get("properties", {})
            names = [*(properties if depth < _FULL_DEPTH else ()), *schema.get("required", ())]
            other = schema.get("additionalProperties")
            fields = {name: properties.get(name, other) for name in names}
            return {name: _example(field, root, depth + 1, nth, dice) for name, field in fields.items()}
        case "array":
            first = schema.get("prefixItems", ())
            usual = len(first) or (0 if depth >= _FULL_DEPTH else 1 + nth if dice else 1)
            count = min(max(usual, schema.get("minItems", 0)), schema.get("maxItems", math.inf))
            items = [first[i] if i < len(first) else schema.get("items", {}) for i in range(count)]
            return [_example(item, root, depth + 1, i, dice) for i, item in enumerate(items)]
        case "string":
            text = nonsense(dice) if dice else f"{nth or ''}mock"
            text = text.ljust(schema.get("minLength", 0), "k")[: schema.get("maxLength")]
            return _FORMATS.get(schema.get("format"), text)
        case "integer" | "number":
            return _number(schema, kind == "integer", nth)
        case "boolean":
            return nth % 2 == 0
    return None


def _flatten(schema: dict[str, Any], root: dict[str, Any], depth: int) -> Any:
    """Merge into `schema` its reference, all of its `allOf`, and one branch of each choice."""
    parts = list(schema.get("allOf", ()))
    if reference := schema.get("$ref"):
        target = root
        for step in reference.split("/")[1:]:
            target = target.get(step, {})
        parts.append(target)
    for keyword in ("anyOf", "oneOf"):
        if branches := [branch for branch in schema.get(keyword, ()) if isinstance(branch, dict)]:
            parts.append(branches[0] if depth < _FULL_DEPTH else min(branches, key=lambda branch: len(str(branch))))
    for part in parts:
        merged = {**(flat := _flatten(part, root, depth)), **schema}
        if "properties" in merged:
            merged["properties"] = {**flat.get("properties", {}), **schema.get("properties", {})}
            merged["required"] = [*flat.get("required", ()), *schema.get("required", ())]
        schema = merged
    return schema


def _number(schema: dict[str, Any], whole: bool, nth: int) -> Any:
    step = schema.get("multipleOf", 1)
    low, high = schema.get("minimum", -math.inf), schema.get("maximum", math.inf)
    above, below = schema.get("exclusiveMinimum", -math.inf), schema.get("exclusiveMaximum", math.inf)
    floor, ceiling = max(low, above), min(high, below)
    start = math.floor(min(max(1, floor), ceiling) / step)
    for offset in (nth, nth + 1, -nth, -nth - 1, 0, 1):
        value = (start + offset) * step
        if low <= value <= high and above < value < below:
            return int(value) if whole else value
    return (floor + ceiling) / 2
