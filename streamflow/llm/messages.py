"""The messages of a conversation. Their JSON is the JSON of a dataset's rows."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, dropwhile
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from streamflow.errors import ConfigError


class TextPart(Struct, frozen=True, tag="text"):
    text: str


class ImageURL(Struct, frozen=True, omit_defaults=True):
    url: str
    detail: str | None = None


class ImagePart(Struct, frozen=True, tag="image_url"):
    """An image at an http(s) URL, or inline as a `data:` URL."""

    image_url: ImageURL


Content = str | tuple[TextPart | ImagePart, ...]


class FunctionCall(Struct, frozen=True, gc=False):
    """`arguments` is the JSON text that the model wrote, which may be invalid."""

    name: str
    arguments: str


class ToolCall(Struct, frozen=True, tag="function", gc=False):
    id: str
    function: FunctionCall


class Opaque(Struct, frozen=True, omit_defaults=True):
    """Provider fields, such as signatures, that only the codec named by `format` reads and sends back.

    `prefix` is a digest of the conversation that came before, for a model whose signatures hold only after it.
    """

    format: str
    data: Any
    prefix: str | None = None


class Logprob(Struct, frozen=True, omit_defaults=True, gc=False):
    """A token and its log probability, with the likeliest tokens at its position if those were asked for.

    `bytes` (its UTF-8, which may be part of a character) and `id` are there if the server gave them.
    """

    token: str
    logprob: float | None
    top_logprobs: "tuple[Logprob, ...]" = ()
    bytes: tuple[int, ...] | None = None
    id: int | None = None


class _Message(Struct, frozen=True, tag_field="role", omit_defaults=True, gc=False):
    pass


class SystemMessage(_Message, frozen=True, tag="system"):
    role: ClassVar[Literal["system"]] = "system"
    content: str


class UserMessage(_Message, frozen=True, tag="user"):
    role: ClassVar[Literal["user"]] = "user"
    content: Content


class AssistantMessage(_Message, frozen=True, tag="assistant"):
    """`logprobs` and the token ids are there if they were asked for, and cover all that the server reported."""

    role: ClassVar[Literal["assistant"]] = "assistant"
    content: str | None
    thinking: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    opaque: Opaque | None = None
    logprobs: tuple[Logprob, ...] | None = None
    token_ids: tuple[int, ...] | None = None
    prompt_token_ids: tuple[int, ...] | None = None


class ToolMessage(_Message, frozen=True, tag="tool"):
    role: ClassVar[Literal["tool"]] = "tool"
    tool_call_id: str
    name: str
    content: str
    is_error: bool = False


Message = SystemMessage | UserMessage | AssistantMessage | ToolMessage
MessageLike = Message | Mapping[str, Any]
"""A message, or a dict in the shape of a record's message or of OpenAI's."""
ContentLike = str | Sequence[TextPart | ImagePart | Mapping[str, Any]]
"""Text, or a list of text and image parts."""


def text_of(content: Content | None) -> str:
    """The text of a message's content, without its images."""
    if isinstance(content, tuple):
        return "\n".join(part.text for part in content if isinstance(part, TextPart))
    return content or ""


def well_formed(text: str) -> str:
    """`text` with U+FFFD for each lone surrogate, which neither UTF-8 nor a record can hold."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def as_messages(given: Iterable[MessageLike], earlier: Sequence[Message] = ()) -> list[Message]:
    """Messages from what a caller wrote. A tool message with no name takes that of its call, here or in `earlier`."""
    messages: list[Message] = []
    try:
        for each in given:
            fields = _well_formed_json(msgspec.to_builtins(each))
            if isinstance(fields, dict):
                fields = _from_openai(fields, chain(reversed(messages), reversed(earlier)))
            messages.append(msgspec.convert(fields, Message))
    except (msgspec.ValidationError, TypeError) as error:
        raise ConfigError(f'a message looks like {{"role": "user", "content": "..."}}: {error}') from None
    return messages


def as_content(given: ContentLike) -> Content:
    """The content of a user's message, from what a caller wrote."""
    if isinstance(given, str):
        return well_formed(given)
    return as_messages([{"role": "user", "content": given}])[0].content or ()


def _from_openai(given: dict[str, Any], latest_first: Iterable[Message]) -> dict[str, Any]:
    """OpenAI's form has nulls for what is absent, a `developer` role, parts in any role, and results with no name."""
    fields: dict[str, Any] = {"content": None} | {key: value for key, value in given.items() if value is not None}
    if fields.get("role") == "developer":
        fields["role"] = "system"
    if fields.get("role") != "user" and isinstance(fields["content"], list):
        fields["content"] = text_of(msgspec.convert(fields["content"], tuple[TextPart, ...]))
    if fields.get("role") == "tool" and "name" not in fields:
        call_id = fields.get("tool_call_id")
        calls = (call for each in latest_first if isinstance(each, AssistantMessage) for call in each.tool_calls)
        if (call := next((call for call in calls if call.id == call_id), None)) is None:
            raise ConfigError(f"a tool message answers {call_id!r}, which no earlier message has called")
        fields["name"] = call.function.name
    return fields


def _well_formed_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _well_formed_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_well_formed_json(item) for item in value]
    return well_formed(value) if isinstance(value, str) else value


def with_system(messages: Iterable[Message], system: str) -> list[Message]:
    """`messages` with `system` in place of any system messages that they open with."""
    return [SystemMessage(well_formed(system)), *dropwhile(lambda message: message.role == "system", messages)]


def last_reply(messages: Sequence[Message]) -> AssistantMessage | None:
    return next((message for message in reversed(messages) if isinstance(message, AssistantMessage)), None)


def unanswered_calls(messages: Sequence[Message]) -> list[ToolCall]:
    """The calls at the end of a conversation that have no result. No provider takes it until they have."""
    answered = set()
    for message in reversed(messages):
        if isinstance(message, AssistantMessage):
            return [call for call in message.tool_calls if call.id not in answered]
        if not isinstance(message, ToolMessage):
            break
        answered.add(message.tool_call_id)
    return []


def last_text(messages: Sequence[Message]) -> str:
    reply = last_reply(messages)
    return text_of(reply.content) if reply else ""


def without_opaque(messages: Sequence[Message]) -> tuple[Message, ...]:
    """`messages` as a dataset holds them."""
    for message in messages:
        if type(message) is AssistantMessage and message.opaque is not None:
            return tuple(replace(each, opaque=None) if type(each) is AssistantMessage else each for each in messages)
    return tuple(messages)


class Record(Struct, frozen=True):
    """One row of a dataset."""

    messages: tuple[Message, ...]
    metadata: dict[str, Any] = {}

    @property
    def answer(self) -> str:
        """The text of the last assistant message."""
        return last_text(self.messages)
