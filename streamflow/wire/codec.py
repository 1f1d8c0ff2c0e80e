"""What the codecs share: their interface, the ways in which vendors differ, and the reading of a stream."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, Literal, TypeVar

import msgspec
from msgspec import Struct

from streamflow.errors import ConfigError
from streamflow.llm.errors import ProviderError
from streamflow.llm.messages import AssistantMessage, ToolCall
from streamflow.llm.model import Listener, Reply, Request, StopReason
from streamflow.llm.usage import Usage
from streamflow.wire.cache import Reuse
from streamflow.wire.errors import MAX_REPLY_BYTES, UNREADABLE, reported, too_large, unreadable
from streamflow.wire.routing import Routing
from streamflow.wire.sse import Framer
from streamflow.wire.think import LiveThinking

Json = dict[str, Any]
Headers = Mapping[str, str] | None
Event = TypeVar("Event")

OUTPUT_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")

_encode = msgspec.json.Encoder().encode
_decode_object = msgspec.json.Decoder(Json).decode


class Dialect(Struct, frozen=True, kw_only=True):
    """How one vendor's use of a format differs from the commonest."""

    vendor: str | None = None
    routing: Routing | None = None
    cache: bool = True
    replay_reasoning: bool = True
    schema_in_chat_only: bool = False  # ignores the output schema in the other formats

    # The rest concern the chat format only.
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    nested_effort: bool = False  # takes reasoning.effort
    stream_options: bool = True
    json_schema: bool = True  # else it has only a JSON mode
    short_call_ids: bool = False  # takes only ids of nine letters and digits
    needs_reasoning: bool = False  # wants reasoning_content on every message with tool calls
    needs_signature: bool = False  # wants a thought signature on every message with tool calls


class Identified(Struct, gc=False):
    """What a reply has in every format. A gateway names the `provider` that it chose."""

    id: str | None = None
    model: str | None = None
    provider: str | None = None
    error: Any = None


class Exchange(Struct, gc=False):
    """What is known of a reply before it is read. A stream has no `body`."""

    request: Request
    vendor: str | None
    headers: Headers
    body: bytes | None = None

    def reply(
        self,
        message: AssistantMessage,
        stop: StopReason,
        usage: Usage | None,
        envelope: Identified,
        vendor_calls: tuple[ToolCall, ...],
    ) -> Reply:
        if message.tool_calls and stop == "stop":
            # Some servers close a call that was cut at the cap, and report it whole.
            stop = "length" if reached_cap(self.request, usage) else "tool_calls"
        headers, provider = self.headers, envelope.provider or self.vendor
        ident = (headers and (headers.get("x-request-id") or headers.get("request-id"))) or envelope.id or None
        return Reply(message, stop, usage, envelope.model or None, provider, ident, vendor_calls, self.body, headers)


class Codec(ABC):
    """Turns requests into bodies and bodies into replies. It needs no transport, and never changes a request."""

    format: ClassVar[str]
    path: ClassVar[str]
    headers: ClassVar[Mapping[str, str]] = {}
    read: ClassVar["staticmethod[[bytes, Exchange], Reply]"]
    reader: ClassVar[type["Stream[Any]"]]

    def __init__(self, model: str, dialect: Dialect | None = None) -> None:
        self.model = model
        self.dialect = dialect or Dialect()
        self.reuse = Reuse()

    def encode(self, request: Request) -> bytes:
        """The JSON body of `request`."""
        try:
            body = self.body(request)
            if (routing := self.dialect.routing) is not None:
                routing.apply(body, request, self.reuse if self.dialect.cache else None)
            return _encode(body)
        except UnicodeEncodeError:
            why = "the request holds a lone surrogate, which is not text"
            raise ProviderError(why, code="bad_request", status=400) from None
        except TypeError as error:
            raise ConfigError(f"a parameter or tool is not JSON of the shape that the API takes: {error}") from None

    @abstractmethod
    def body(self, request: Request) -> Json:
        """The body, before routing. Its values may be shared with `request`."""

    def decode(self, body: bytes, request: Request, headers: Headers = None) -> Reply:
        """Read a plain reply, raising a `ProviderError` unless it holds a whole answer."""
        try:
            return self.read(body, Exchange(request, self.dialect.vendor, headers, body))
        except UNREADABLE as error:
            raise unreadable(error, body) from None

    def stream(self, request: Request, listen: Listener | None = None, headers: Headers = None) -> "Stream[Any]":
        """A reader for one streamed reply."""
        return self.reader(Exchange(request, self.dialect.vendor, headers), listen)

    def replayed(self, message: AssistantMessage) -> Any:
        """The opaque fields that this format left on `message`, if they are to be sent back."""
        opaque = message.opaque
        return opaque.data if opaque and opaque.format == self.format and self.dialect.replay_reasoning else None


class Stream(ABC, Generic[Event]):
    """Reads one streamed reply from bytes split anywhere. It holds the answer so far and one unfinished event."""

    decoder: msgspec.json.Decoder[Event]

    def __init__(self, exchange: Exchange, listen: Listener | None) -> None:
        self.exchange = exchange
        self.listen = listen
        self.done = False
        """Whether the provider has said that nothing more follows."""
        self._framer = Framer()
        self._until_weighed = MAX_REPLY_BYTES
        self._tags = LiveThinking()
        self._told_thinking = False
        self._told_at = 0.0

    def feed(self, data: bytes, at: float = 0.0) -> bool:
        """Take bytes that arrived at `at`, and say whether they were progress, which keep-alives are not."""
        if self.done:
            return False
        lines = self._framer.feed(data)
        if b"[DONE]" in lines:
            del lines[lines.index(b"[DONE]") :]
            self.done = True
        documents = b"\n".join(lines)
        try:
            progress = self.take(self.decoder.decode_lines(documents), at)
        except UNREADABLE as error:
            raise unreadable(error, documents, self.usage) from None
        # The limit is on the answer and not on its framing, which can be a hundred times as large.
        self._until_weighed -= len(data)
        if self._until_weighed < 0:
            room = MAX_REPLY_BYTES - len(_encode(self.held()))
            if room < 0:
                raise too_large()
            self._until_weighed = max(room, MAX_REPLY_BYTES // 8)
        return progress

    def finish(self) -> Reply:
        """The reply, once the bytes have ended. Raises a `ProviderError` if they ended early."""
        self.feed(b"\n\n", self._told_at)
        try:
            reply = self.reply()
        except UNREADABLE as error:
            raise unreadable(error, b"", self.usage) from None
        if self.listen is not None and any(held := self._tags.flush()):
            self.listen.chunk(self._told_at, *held)
        return reply

    def tell(self, at: float, text: str, thinking: str) -> None:
        """Pass output on to the listener, with any reasoning in tags taken out of the text."""
        assert self.listen is not None
        self._told_at = at
        if thinking:
            self._told_thinking = True
        if text:
            text, tagged = self._tags.feed(text)
            if tagged and not self._told_thinking:  # llama.cpp can send the reasoning both ways
                thinking = tagged
            if not (text or thinking):
                return
        self.listen.chunk(at, text, thinking)

    def failure(self, error: Any) -> ProviderError:
        """The error for one that the provider sent as an event."""
        return reported(error, self.exchange.request, self.usage)

    @property
    @abstractmethod
    def usage(self) -> Usage | None:
        """What has been reported so far."""

    @abstractmethod
    def take(self, events: list[Event], at: float) -> bool: ...

    @abstractmethod
    def held(self) -> object:
        """Everything that grows with the stream."""

    @abstractmethod
    def reply(self) -> Reply: ...


def new_call_id() -> str:
    """An id for a call that came without one. Nine letters and digits suit every vendor."""
    return os.urandom(5).hex()[:9]


def arguments_text(arguments: Any) -> str:
    """A call's arguments as JSON text, whether they came as text, as an object or not at all."""
    if not arguments:
        return "{}"
    return arguments if isinstance(arguments, str) else _encode(arguments).decode()


def arguments_object(text: str) -> Json | None:
    """The object that `text` spells, if it spells one."""
    try:
        return _decode_object(text)
    except (*UNREADABLE, UnicodeEncodeError):
        return None


def replayable_arguments(call: ToolCall) -> str:
    """Servers that parse earlier calls refuse the whole request over one that is not JSON."""
    text = call.function.arguments
    return "{}" if arguments_object(text) is None else text


def reached_cap(request: Request, usage: Usage | None) -> bool:
    """Whether a reply used every token that `request` allowed."""
    used = usage.completion_tokens if usage else None
    caps = (request.parameters.get(name) for name in OUTPUT_CAPS)
    return used is not None and any(isinstance(cap, int) and 0 < cap <= used for cap in caps)
