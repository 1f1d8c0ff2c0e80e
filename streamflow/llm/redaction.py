"""A user's `redact` function, applied to all the text of a request. The transcript is not touched."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from streamflow.errors import ConfigError
from streamflow.llm.messages import AssistantMessage, FunctionCall, ImagePart, Message, TextPart, ToolCall, ToolMessage
from streamflow.llm.model import ProviderTool, Request, ToolSpec
from streamflow.llm.schema import MismatchError, parse_json

Redact = Callable[[str], str]
_Done = dict[int, tuple[Any, Any]]
"""By its `id`, each part of a request and its redacted form. Holding the part keeps the `id` from being reused."""

_QUOTED = re.compile(r'(?<!\\)"(?:[^"\\\n]++|\\.)*+"')
_SCHEMA_TEXT = {"description", "title", "examples", "default", "enum", "const", "$comment"}
_SCHEMA_MEMBERS = {"properties", "patternProperties", "$defs", "definitions"}


class Redactor:
    """One run's `redact`. A request repeats most of the one before it, so only its new parts are redacted."""

    def __init__(self, redact: Redact) -> None:
        self._redact = redact
        self._done: _Done = {}

    def text(self, text: str) -> str:
        clean = self._redact(text)
        if not isinstance(clean, str):
            raise ConfigError(f"redact must be a sync function that returns a string, not {type(clean).__name__}")
        return clean

    def messages(self, messages: Iterable[Message]) -> list[Message]:
        return [_message(message, self.text) for message in messages]

    def request(self, request: Request) -> Request:
        before, done = self._done, _Done()

        def once(clean: Callable[[Any, Redact], Any], part: Any) -> Any:
            pair = done[id(part)] = before.get(id(part)) or (part, clean(part, self.text))
            return pair[1]

        messages = tuple([once(_message, message) for message in request.messages])
        tools, schema = once(_tools, request.tools), once(_schema, request.output_schema)
        self._done = done
        return replace(request, messages=messages, tools=tools, output_schema=schema)


def _tools(tools: Iterable[ToolSpec | ProviderTool], redact: Redact) -> tuple[ToolSpec | ProviderTool, ...]:
    return tuple(
        ToolSpec(spec.name, redact(spec.description), _schema(spec.parameters, redact))
        if isinstance(spec, ToolSpec)
        else spec
        for spec in tools
    )


def _message(message: Message, redact: Redact) -> Message:
    if isinstance(message, AssistantMessage):
        clean = replace(
            message,
            content=message.content and redact(message.content),
            thinking=message.thinking and redact(message.thinking),
            tool_calls=tuple(_call(call, redact) for call in message.tool_calls),
        )
        # Opaque fields and tokens may repeat the text that was removed, and a signature no longer fits it.
        return message if clean == message else AssistantMessage(clean.content, clean.thinking, clean.tool_calls)
    if isinstance(message, ToolMessage):
        return replace(message, content=redact(_inside_json(message.content, redact)))
    if isinstance(message.content, str):
        return replace(message, content=redact(message.content))
    return replace(message, content=tuple(_part(part, redact) for part in message.content))


def _part(part: TextPart | ImagePart, redact: Redact) -> TextPart | ImagePart:
    if isinstance(part, TextPart):
        return TextPart(redact(part.text))
    image = part.image_url
    return part if image.url.startswith("data:") else ImagePart(replace(image, url=redact(image.url)))


def _call(call: ToolCall, redact: Redact) -> ToolCall:
    inside = _inside_json(call.function.arguments, redact)
    whole = redact(inside)  # a pattern may span a key and its value
    if whole != inside and _is_json(inside) and not _is_json(whole):
        whole = "{}"  # providers refuse broken arguments, and `inside` still holds what was to be removed
    return ToolCall(call.id, FunctionCall(call.function.name, whole))


def _is_json(text: str) -> bool:
    try:
        parse_json(text, "text")
    except MismatchError:
        return False
    return True


def _inside_json(text: str, redact: Redact) -> str:
    """Escapes hide text from a pattern, so the strings of a JSON text are redacted as they read when parsed."""
    try:
        value = parse_json(text, "text")
        clean = map_text(value, redact)
    except (MismatchError, RecursionError):
        # JSON Lines, a log or JSON that was cut short has such strings all the same.
        return _QUOTED.sub(lambda found: _inside_quotes(found[0], redact), text) if "\\" in text else text
    return text if clean == value else msgspec.json.encode(clean).decode()


def _inside_quotes(quoted: str, redact: Redact) -> str:
    return _inside_json(quoted, redact) if "\\" in quoted and _is_json(quoted) else quoted


def map_text(value: Any, redact: Redact) -> Any:
    """A JSON value with `redact` applied to its keys, strings and numbers."""
    match value:
        case str():
            return redact(value)
        case dict():
            return {redact(key): map_text(item, redact) for key, item in value.items()}
        case list() | tuple():
            return [map_text(item, redact) for item in value]
        case bool() | None:
            return value
    clean = redact(str(value))
    return value if clean == str(value) else clean


def _schema(node: Any, redact: Redact) -> Any:
    if isinstance(node, list):
        return [_schema(item, redact) for item in node]
    if not isinstance(node, dict):
        return node
    clean = {}
    for key, item in node.items():
        if key in _SCHEMA_MEMBERS and isinstance(item, dict):
            clean[key] = {name: _schema(member, redact) for name, member in item.items()}
        else:
            clean[key] = (map_text if key in _SCHEMA_TEXT else _schema)(item, redact)
    return clean
