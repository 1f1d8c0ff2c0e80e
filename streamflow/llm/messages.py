"""The messages of a conversation. Their JSON is the JSON of a dataset's rows."""

from collections.abc import Sequence
from typing import Any, ClassVar

from msgspec import Struct
from msgspec.structs import replace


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
    role: ClassVar[str] = "system"
    content: str


class UserMessage(_Message, frozen=True, tag="user"):
    role: ClassVar[str] = "user"
    content: Content


class AssistantMessage(_Message, frozen=True, tag="assistant"):
    """`logprobs` and the token ids are there if they were asked for, and cover all that the server reported."""

    role: ClassVar[str] = "assistant"
    content: str | None
    thinking: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    opaque: Opaque | None = None
    logprobs: tuple[Logprob, ...] | None = None
    token_ids: tuple[int, ...] | None = None
    prompt_token_ids: tuple[int, ...] | None = None


class ToolMessage(_Message, frozen=True, tag="tool"):
    role: ClassVar[str] = "tool"
    tool_call_id: str
    name: str
    content: str
    is_error: bool = False


Message = SystemMessage | UserMessage | AssistantMessage | ToolMessage


def text_of(content: Content | None) -> str:
    """The text of a message's content, without its images."""
    if isinstance(content, tuple):
        return "\n".join(part.text for part in content if isinstance(part, TextPart))
    return content or ""


def well_formed(text: str) -> str:
    """`text` with U+FFFD for each lone surrogate, which neither UTF-8 nor a record can hold."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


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


def without_opaque(message: Message) -> Message:
    """`message` as a dataset holds it."""
    if type(message) is AssistantMessage and message.opaque is not None:
        return replace(message, opaque=None)
    return message


class Record(Struct, frozen=True):
    """One row of a dataset."""

    messages: tuple[Message, ...]
    metadata: dict[str, Any] = {}

    @property
    def answer(self) -> str:
        """The text of the last assistant message."""
        return last_text(self.messages)
