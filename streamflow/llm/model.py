"""The one method that every model has, and what goes in and out of it."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from functools import lru_cache
from types import UnionType
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeAlias, Unpack, overload, runtime_checkable

import msgspec
from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import astuple

from streamflow.errors import ConfigError
from streamflow.flow import Flow
from streamflow.keywords import ChatKeywords
from streamflow.llm.errors import LoopError
from streamflow.llm.messages import (
    AssistantMessage,
    ContentLike,
    Message,
    MessageLike,
    ToolCall,
    UserMessage,
    as_content,
    as_messages,
    with_system,
)
from streamflow.llm.options import REQUEST_OPTIONS, LoopOptions
from streamflow.llm.resource import Resource
from streamflow.llm.usage import Usage

if TYPE_CHECKING:
    from typing_extensions import TypeVar  # type checkers have it built in; `typing` has defaults from Python 3.13

    from streamflow.llm.tools import ToolLike
    from streamflow.providers.prices import Price

    Output = TypeVar("Output", default=Any)
else:
    from typing import TypeVar

    Output = TypeVar("Output")

OutputShape: TypeAlias = type[Output] | Mapping[str, Any] | UnionType
"""What `output_schema=` takes: a msgspec, dataclass or pydantic type, or a JSON Schema."""

StopReason = Literal["stop", "tool_calls", "length", "content_filter", "refusal", "pause", "incomplete"]
"""Why a reply ended.

After `pause` the provider wants the conversation sent again as it stands. `incomplete` is any ending that is not known
to mean a whole answer.
"""

OUTPUT_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
"""The parameters that cap a reply's tokens, in one API or another."""

_EMBEDDING_REQUESTS = 16  # in flight at once for one call of `embed`


class ToolSpec(Struct, frozen=True):
    """A tool as a model sees it. `parameters` is a JSON Schema."""

    name: str
    description: str
    parameters: dict[str, Any]


class ProviderTool(Struct, frozen=True):
    """A tool that the vendor runs itself, such as web search. `spec` is sent as it is."""

    spec: dict[str, Any]


class Request(Struct, frozen=True):
    """One model call. A model never changes it.

    `parameters` go to the provider as they are, except that those of OpenAI's chat format are respelt where the API
    has other names, and a None is left out. `will_continue` says that a later request will begin with these messages,
    so caching them pays. With `embed`, the reply is to hold a vector for each message's text, and no answer.
    """

    messages: Sequence[Message]
    tools: tuple[ToolSpec | ProviderTool, ...] = ()
    output_schema: dict[str, Any] | None = None
    parameters: Mapping[str, Any] = {}
    stream: bool = False
    will_continue: bool = False
    embed: bool = False


class Reply(Struct, frozen=True):
    """What a model answered. A cut-off, filtered or refused reply says so in `stop_reason`.

    `provider_calls` are the tools that the vendor ran itself. `body` is the provider's own JSON, for a plain call, and
    `headers` are the HTTP reply's. `finish_reason` is the provider's own word for an `incomplete` ending, if it gave
    one. Each of `embeddings` is a vector of packed 32-bit floats. `masked` says that a secret was hidden in the
    message. A reply that is `replayed` from a job's journal
    cost nothing this time, and has no `headers`.
    """

    message: AssistantMessage
    stop_reason: StopReason = "stop"
    usage: Usage | None = None
    model: str | None = None
    provider: str | None = None
    request_id: str | None = None
    provider_calls: tuple[ToolCall, ...] = ()
    body: bytes | None = None
    headers: Mapping[str, str] | None = None
    finish_reason: str | None = None
    embeddings: tuple[bytes, ...] = ()
    masked: bool = False
    replayed: bool = False

    @property
    def text(self) -> str:
        return self.message.content or ""

    @property
    def raw(self) -> Any:
        """`body`, parsed."""
        return None if self.body is None else msgspec.json.decode(self.body)


class Generation(Reply, Generic[Output], frozen=True, kw_only=True):
    """What `generate` returns: the last reply, with the `usage` of all that it took and the whole exchange.

    `output` is the structured answer as plain JSON values, or `msgspec.UNSET` if there was no schema.
    """

    messages: tuple[Message, ...]
    output: Any = UNSET
    instance: Output | UnsetType = UNSET

    @property
    def parsed(self) -> Output:
        """The structured answer as an instance of the `output_schema` type. Raises `LoopError` if there is none."""
        return required_output(self.instance, self.stop_reason)


def required_output(instance: Output | UnsetType, stop_reason: str) -> Output:
    if instance is UNSET:
        why = "give an output_schema" if stop_reason == "stop" else f"the run ended with {stop_reason!r}"
        raise LoopError(f"there is no structured answer: {why}", code="no_output")
    return instance


class GenerateKeywords(ChatKeywords, total=False):
    """The loop's options, and the request parameters that are common enough to be keywords of `generate`."""

    top_k: int
    top_a: float
    min_p: float
    frequency_penalty: float
    presence_penalty: float
    repetition_penalty: float
    repeat_penalty: float
    seed: int
    stop: str | Sequence[str]
    stop_sequences: Sequence[str]
    min_tokens: int
    max_completion_tokens: int
    max_output_tokens: int
    logprobs: bool | int
    top_logprobs: int
    prompt_logprobs: int
    logit_bias: Mapping[str, float]
    tool_choice: str | Mapping[str, Any]
    parallel_tool_calls: bool
    response_format: Mapping[str, Any]
    reasoning: Mapping[str, Any]


_GENERATE_KEYWORDS = GenerateKeywords.__optional_keys__
_OTHER_NAMES = {
    "temp": "temperature",
    "params": "parameters",
    "extra_body": "parameters",
    "system_prompt": "system",
    "schema": "output_schema",
    "output_type": "output_schema",
    "response_model": "output_schema",
}
"""What other libraries call these."""
_LOOP_ONLY = frozenset(LoopOptions.__struct_fields__) - {"parameters", *REQUEST_OPTIONS}


class Listener:
    """Hears how a call goes. Times are `time.perf_counter()` readings. Override what you need, and never block."""

    joins_chunks: bool = False
    """Whether to hear the text of all the events in one read as one chunk."""
    times_only: bool = False
    """Whether to hear only the times of the chunks that follow the answer's first text."""

    def sent(self, at: float) -> None:
        """An attempt is leaving, after any wait for a limit."""

    def chunk(self, at: float, text: str, thinking: str) -> None:
        """A streamed event brought output; `at` was read when its bytes arrived. Both are empty for part of a call."""

    def retried(self, error: Exception, delay: float) -> None:
        """The attempt failed, so its chunks are void. Another follows in `delay` seconds or more."""


@runtime_checkable
class Model(Protocol):
    """Anything with this method is a model. It may have a `name` and a `context_window`, and be entered."""

    async def complete(self, request: Request, listen: Listener | None = None) -> Reply: ...


@runtime_checkable
class _Bounded(Protocol):
    context_window: int | None


def context_window_of(model: Model) -> int | None:
    """The model's context window in tokens, if it states one."""
    return model.context_window if isinstance(model, ManagedModel | _Bounded) else None


class Load(Struct, frozen=True):
    """How busy a model is.

    `capacity` is how many requests it would best have in flight now, or None if it has no view. `waiting` requests are
    held back, for the reason in `waiting_for` (such as "the rate limit"). Of those, `backing_off` are asleep before a
    retry, and others may take their place. The other counts are totals since it opened.
    """

    capacity: int | None = None
    in_flight: int = 0
    waiting: int = 0
    waiting_for: str | None = None
    backing_off: int = 0
    retries: int = 0
    throttled: int = 0
    reconnects: int = 0


class ManagedModel(Resource, ABC):
    """The base of the models that `get_model` returns. Enter one to keep its connections or weights warm."""

    name: str
    """The name that it was asked for by, such as "openai:gpt-4o-mini"."""

    context_window: int | None = None

    @abstractmethod
    async def complete(self, request: Request, listen: Listener | None = None) -> Reply:
        """Answer `request`. The model must be open."""

    @property
    def identity(self) -> dict[str, Any]:
        """What shapes its answers, as JSON data: `name`, and any `routing` and `parameters`.

        Its URL, key and limits are no part of it, so a job may go on at another replica of the same model.
        """
        return {"name": self.name}

    @property
    def price(self) -> "Price | None":
        """What its tokens cost, if that is known."""
        return None

    def load(self) -> Load:
        return Load()

    def preview(self, request: Request) -> Any:
        """What would be sent for `request`, as JSON data. It needs no key, and sends nothing."""
        return msgspec.to_builtins(request)

    @overload
    async def generate(
        self,
        prompt: ContentLike | Sequence[MessageLike] | None = None,
        *,
        messages: Iterable[MessageLike] = (),
        system: str | None = None,
        tools: "Iterable[ToolLike]" = (),
        output_schema: None = None,
        **keywords: Unpack[GenerateKeywords],
    ) -> Generation[Any]: ...
    @overload
    async def generate(
        self,
        prompt: ContentLike | Sequence[MessageLike] | None = None,
        *,
        messages: Iterable[MessageLike] = (),
        system: str | None = None,
        tools: "Iterable[ToolLike]" = (),
        output_schema: OutputShape[Output] | None,
        **keywords: Unpack[GenerateKeywords],
    ) -> Generation[Output]: ...
    async def generate(
        self,
        prompt: ContentLike | Sequence[MessageLike] | None = None,
        *,
        messages: Iterable[MessageLike] = (),
        system: str | None = None,
        tools: "Iterable[ToolLike]" = (),
        output_schema: OutputShape[Output] | None = None,
        **keywords: Unpack[GenerateKeywords],
    ) -> Generation[Output]:
        """Answer `prompt`, which is a question or a whole conversation, opening the model for the call if need be.

        `messages` come before it. By itself this is one request, whose reply may be cut off or refused, as its
        `stop_reason` then says. With `tools`, an `output_schema` or one of the loop's other options, it is a run of
        the loop: tools are called, an invalid answer is repaired, and one that is not whole raises an error.
        """
        conversation = _conversation(prompt, messages, system)
        parameters, options = _split(keywords)
        async with self:
            if tools or options or output_schema is not None:
                from streamflow.llm.loop import generate_in_loop  # the loop is built on this module

                parsed = LoopOptions.parse({**options, "parameters": parameters})
                return await generate_in_loop(self, conversation, tools, output_schema, parsed)
            reply = await self.complete(Request(conversation, parameters=parameters))
        return Generation(*astuple(reply), messages=(*conversation, reply.message))

    async def embed(self, texts: Iterable[str], *, batch_size: int = 64, **parameters: Any) -> list[list[float]]:
        """A vector for each of `texts`, in order. `parameters`, such as `dimensions`, go to the provider.

        Each `batch_size` texts make one request, which is paced, retried, counted and saved like any other.
        """
        if isinstance(texts, str):
            raise ConfigError("embed takes a list of texts: write embed([text])")
        if batch_size < 1:
            raise ConfigError(f"batch_size must be 1 or more, not {batch_size}")
        messages = [UserMessage(text) for text in texts]
        for index, message in enumerate(messages):
            if not (isinstance(message.content, str) and message.content):
                raise ConfigError(f"embed takes text that is not empty, and texts[{index}] is {message.content!r:.40}")

        async def vectors_from(start: int) -> list[list[float]]:
            batch = messages[start : start + batch_size]
            reply = await self.complete(Request(batch, parameters=parameters, embed=True))
            if len(reply.embeddings) != len(batch):
                raise ConfigError(f"{self.name} gave {len(reply.embeddings)} embeddings for {len(batch)} texts")
            return [array("f", packed).tolist() for packed in reply.embeddings]

        async with self:
            starts = range(0, len(messages), batch_size)
            if len(starts) == 1:
                return await vectors_from(0)
            batches = await Flow(starts).map(vectors_from, concurrency=_EMBEDDING_REQUESTS).collect()
        return [vector for batch in batches for vector in batch]


def _conversation(prompt: Any, earlier: Iterable[MessageLike], system: str | None) -> list[Message]:
    messages = as_messages(earlier) if earlier else []
    if isinstance(prompt, list | tuple) and any(map(_is_message, prompt)):
        messages += as_messages(prompt, messages)
    elif prompt is not None:
        messages.append(UserMessage(as_content(prompt)))
    if not messages:
        raise ConfigError("generate needs a prompt or messages")
    return messages if system is None else with_system(messages, system)


def _is_message(given: object) -> bool:
    return isinstance(given, Message) or (isinstance(given, Mapping) and "role" in given)


def _split(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keywords of `generate` as the request's parameters, and the options that only the loop has."""
    parameters, options = {}, {}
    for name, value in keywords.items():
        if name in _LOOP_ONLY:
            options[name] = value
        elif name != "parameters":
            if name not in _GENERATE_KEYWORDS:
                _refuse_near_miss(name)
            parameters[name] = value
    if given := keywords.get("parameters"):
        if not isinstance(given, Mapping):
            raise ConfigError("parameters takes a dict, such as {'temperature': 0}")
        return {**given, **parameters}, options
    return parameters, options


@lru_cache(maxsize=256)
def _refuse_near_miss(name: str) -> None:
    """A vendor's own parameter passes, unless it looks like a slip for a common one."""
    known = sorted(_GENERATE_KEYWORDS | {"prompt", "messages", "system", "tools", "output_schema"})
    near = get_close_matches(name, known, n=1, cutoff=0.8)
    if meant := _OTHER_NAMES.get(name) or (near and near[0]):
        raise ConfigError(
            f"generate has no keyword {name!r}; did you mean {meant!r}? To send it as it is, put it in parameters="
        )
