"""The interface of a codec, and the ways in which vendors differ."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct

from streamflow.errors import ConfigError
from streamflow.llm.errors import ProviderError
from streamflow.llm.messages import AssistantMessage, ToolCall
from streamflow.llm.model import Listener, ProviderTool, Reply, Request, ToolSpec
from streamflow.wire.cache import Reuse, mark_last
from streamflow.wire.errors import UNREADABLE, unreadable
from streamflow.wire.replies import Exchange, Headers, Json, arguments_object
from streamflow.wire.routing import Routing
from streamflow.wire.stream import Stream

_encode = msgspec.json.Encoder().encode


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


class Codec(ABC):
    """Turns requests into bodies and bodies into replies. It needs no transport, and never changes a request."""

    format: ClassVar[str]
    path: ClassVar[str]
    headers: ClassVar[Mapping[str, str]] = {}
    read: ClassVar["staticmethod[[bytes, Exchange], Reply]"]
    reader: ClassVar[type[Stream[Any]]]

    def __init__(self, model: str, dialect: Dialect | None = None) -> None:
        self.model = model
        self.dialect = dialect or Dialect()
        self.reuse = Reuse()
        self._tools: object = ()
        self._encoded_tools: dict[bool, msgspec.Raw] = {}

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

    @abstractmethod
    def tool(self, tool: ToolSpec) -> Json:
        """A tool's definition."""

    def tools(self, request: Request, *, cached: bool = False) -> msgspec.Raw:
        """The list of definitions, with a marker if it is to be `cached`. A job's are encoded only once."""
        if request.tools is not self._tools:
            self._tools, self._encoded_tools = request.tools, {}
        if cached not in self._encoded_tools:
            listed = [tool.spec if isinstance(tool, ProviderTool) else self.tool(tool) for tool in request.tools]
            self._encoded_tools[cached] = msgspec.Raw(_encode(mark_last(listed) if cached else listed))
        return self._encoded_tools[cached]

    def decode(self, body: bytes, request: Request, headers: Headers = None) -> Reply:
        """Read a plain reply, raising a `ProviderError` unless it holds a whole answer."""
        try:
            return self.read(body, Exchange(request, self.dialect.vendor, headers, body))
        except UNREADABLE as error:
            raise unreadable(error, body) from None

    def stream(self, request: Request, listen: Listener | None = None, headers: Headers = None) -> Stream[Any]:
        """A reader for one streamed reply."""
        return self.reader(Exchange(request, self.dialect.vendor, headers), listen)

    def replayed(self, message: AssistantMessage) -> Any:
        """The opaque fields that this format left on `message`, if they are to be sent back."""
        opaque = message.opaque
        return opaque.data if opaque and opaque.format == self.format and self.dialect.replay_reasoning else None


def replayable_arguments(call: ToolCall) -> str:
    """Servers that parse earlier calls refuse the whole request over one that is not JSON."""
    text = call.function.arguments
    return "{}" if arguments_object(text) is None else text
