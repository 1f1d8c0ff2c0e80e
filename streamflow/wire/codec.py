"""The interface of a codec, and what is done to a request whatever its format."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from hashlib import blake2b
from typing import Any, ClassVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from streamflow.errors import ConfigError
from streamflow.llm.errors import ProviderError
from streamflow.llm.messages import AssistantMessage, Message, SystemMessage, ToolCall
from streamflow.llm.model import Listener, ProviderTool, Reply, Request, ToolSpec
from streamflow.wire import schemas
from streamflow.wire.dialect import THINKING_BLOCKS, Dialect, PrefixHistory, mark_last
from streamflow.wire.errors import UNREADABLE, unreadable
from streamflow.wire.replies import Exchange, Headers, Json, arguments_object
from streamflow.wire.stream import Stream

_REMEMBERED_SCHEMAS = 64
_encode = msgspec.json.Encoder().encode


class _Output(Struct, frozen=True):
    """How an output schema is asked for: in the API's own `format`, in `words`, or both."""

    format: Json | None = None
    words: str | None = None
    wrapped: bool = False


class Codec(ABC):
    """Turns requests into bodies and bodies into replies. It needs no transport, and never changes a request."""

    format: ClassVar[str]
    path: ClassVar[str]
    headers: ClassVar[Mapping[str, str]] = {}
    read: ClassVar["staticmethod[[bytes, Exchange], Reply]"]
    reader: ClassVar[type[Stream[Any]]]
    verbatim: ClassVar[bool] = False

    def __init__(self, model: str, dialect: Dialect | None = None) -> None:
        self.model = model
        self.dialect = (dialect or Dialect()).for_model(model)
        self.reuse = PrefixHistory()
        self._tools: object = ()
        self._encoded_tools: dict[bool, msgspec.Raw] = {}
        self._outputs: dict[tuple[bytes, bool], _Output] = {}
        self._siblings: dict[type[Codec], Codec] = {}

    def encode(self, request: Request) -> bytes:
        """The JSON body of `request`. A parameter that is None is left out, even if the codec would send it."""
        try:
            given, output_format = request.parameters, None
            if has_nulls := None in given.values():
                request = replace(request, parameters={k: v for k, v in given.items() if v is not None})
            if request.output_schema is not None or self.dialect.binds_thinking:
                request, output, _ = self._prepared(request)
                output_format = output.format
            body = self.body(request, output_format)
            if (routing := self.dialect.routing) is not None:
                routing.apply(body, request, self.reuse if self.dialect.cache else None)
            if has_nulls:  # Anthropic's format cannot do without its default cap
                body = {k: v for k, v in body.items() if given.get(k, v) is not None or k == "max_tokens"}
            return _encode(body)
        except UnicodeEncodeError:
            why = "the request holds a lone surrogate, which is not text"
            raise ProviderError(why, code="bad_request", status=400) from None
        except TypeError as error:
            raise ConfigError(f"a parameter or tool is not JSON of the shape that the API takes: {error}") from None

    @abstractmethod
    def body(self, request: Request, output_format: Json | None) -> Json:
        """The body, before routing. Its values may be shared with `request`."""

    def output_format(self, schema: Json) -> Json | None:
        """How this API is told to enforce `schema`, which may be changed, or None if it cannot."""
        return None

    def tool(self, tool: ToolSpec) -> Json:
        """A tool's definition."""
        raise ConfigError(f"the {self.format} API has no tool calling; describe the tools in text with text_tools")

    def tools(self, request: Request, *, cached: bool = False) -> msgspec.Raw:
        """The list of definitions, with a marker if it is to be `cached`. A job's are encoded only once."""
        if request.tools is not self._tools:
            self._tools, self._encoded_tools = request.tools, {}
        if cached not in self._encoded_tools:
            listed = [
                tool.spec
                if isinstance(tool, ProviderTool)
                else self.tool(replace(tool, parameters=schemas.tool_parameters(tool.parameters)))
                for tool in request.tools
            ]
            self._encoded_tools[cached] = msgspec.Raw(_encode(mark_last(listed) if cached else listed))
        return self._encoded_tools[cached]

    def decode(self, body: bytes, request: Request, headers: Headers = None) -> Reply:
        """Read a plain reply, raising a `ProviderError` unless it holds an answer."""
        try:
            return self.read(body, self._exchange(request, headers, body))
        except UNREADABLE as error:
            raise unreadable(error, body) from None

    def stream(self, request: Request, listen: Listener | None = None, headers: Headers = None) -> Stream[Any]:
        """A reader for one streamed reply."""
        return self.reader(self._exchange(request, headers, None), listen)

    def sibling(self, kind: "type[Codec]") -> "Codec":
        """The codec of another API for the same model."""
        if kind not in self._siblings:
            self._siblings[kind] = kind(self.model, self.dialect)
        return self._siblings[kind]

    def replayed(self, message: AssistantMessage) -> Any:
        """The opaque fields that this format left on `message`, if they are to be sent back."""
        opaque = message.opaque
        return opaque.data if opaque and opaque.format == self.format and self.dialect.replay_reasoning else None

    def drop_chat_parameters(self, body: Json) -> None:
        """Leave out what only the chat format has, where that breaks no promise. The rest is the server's to refuse."""
        if not self.dialect.self_hosted:
            body.pop("seed", None)
        for name in ("frequency_penalty", "presence_penalty", "logit_bias", "stop", "logprobs"):
            if not body.get(name, True):
                del body[name]

    def _exchange(self, request: Request, headers: Headers, body: bytes | None) -> Exchange:
        if request.output_schema is None and not self.dialect.binds_thinking:
            return Exchange(request, self.dialect, headers, body, self.verbatim)
        _, output, prefix = self._prepared(request)
        return Exchange(request, self.dialect, headers, body, self.verbatim, output.wrapped, prefix)

    def _prepared(self, request: Request) -> tuple[Request, _Output, str | None]:
        """The request with its messages as they are sent, how its schema is asked for, and the messages' digest."""
        output, messages, prefix = self._output(request), request.messages, None
        if output.words is not None:
            messages = _with_instruction(messages, output.words)
        if self.dialect.binds_thinking:
            messages, prefix = _without_stale_thinking(messages, request.tools)
        return replace(request, messages=messages), output, prefix

    def _output(self, request: Request) -> _Output:
        if request.output_schema is None:
            return _Output()
        may_call = bool(request.tools) and request.parameters.get("tool_choice") not in ("none", {"type": "none"})
        key = _encode(request.output_schema), may_call
        if key not in self._outputs:
            if len(self._outputs) >= _REMEMBERED_SCHEMAS:
                self._outputs.clear()
            self._outputs[key] = self._plan_output(request.output_schema, may_call)
        return self._outputs[key]

    def _plan_output(self, schema: Json, may_call: bool) -> _Output:
        dialect = self.dialect
        wrapped = not (dialect.self_hosted or schemas.has_object_root(schema))
        asked = schemas.wrapped(schema) if wrapped else schema
        enforced = None if may_call and not dialect.schema_with_tools else self.output_format(schemas.copied(asked))
        if enforced is None:
            return _Output(None, schemas.instruction(schema, may_call))
        when = dialect.schema_in_words if dialect.json_schema else "always"
        in_words = when == "always" or (when == "if_described" and schemas.is_described(schema))
        return _Output(
            enforced, schemas.instruction(asked, may_call) if in_words and not self.verbatim else None, wrapped
        )


def _with_instruction(messages: Sequence[Message], words: str) -> Sequence[Message]:
    """Many chat templates take only one system message, so the words join it."""
    if messages and isinstance(messages[0], SystemMessage):
        return [SystemMessage(f"{messages[0].content}\n\n{words}"), *messages[1:]]
    return [SystemMessage(words), *messages]


def _without_stale_thinking(messages: Sequence[Message], tools: object) -> tuple[list[Message], str]:
    """Drop the thinking that was written after other tools, system prompts or messages than now come before it."""
    digest = blake2b(_encode((tools, [m for m in messages if type(m) is SystemMessage])), digest_size=8)
    kept = []
    for message in messages:
        opaque = message.opaque if isinstance(message, AssistantMessage) else None
        if opaque is not None and opaque.prefix not in (None, digest.hexdigest()):
            blocks = opaque.data if isinstance(opaque.data, list) else []
            rest = [block for block in blocks if block.get("type") not in THINKING_BLOCKS]
            message = replace(message, opaque=replace(opaque, data=rest) if rest else None)
        digest.update(_encode(message))
        kept.append(message)
    return kept, digest.hexdigest()


def replayable_arguments(call: ToolCall) -> str:
    """Servers that parse earlier calls refuse the whole request over one that is not JSON."""
    text = call.function.arguments
    return "{}" if arguments_object(text) is None else text


def chosen_tool(tool_choice: Any) -> Any:
    """The name of the one tool that a `tool_choice`, in any format's spelling, asks for; else None."""
    match tool_choice:
        case {"function": {"name": name}} | {"name": name}:
            return name
    return None
