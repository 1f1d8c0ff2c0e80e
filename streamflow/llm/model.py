"""The one method that every model has, and what goes in and out of it."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, runtime_checkable

import msgspec
from msgspec import Struct

from streamflow.errors import ConfigError
from streamflow.flow import Flow
from streamflow.llm.messages import AssistantMessage, Message, SystemMessage, ToolCall, UserMessage
from streamflow.llm.resource import Resource
from streamflow.llm.usage import Usage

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
    one. Each of `embeddings` is a vector of packed 32-bit floats. A reply that is `replayed` from a job's journal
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
    replayed: bool = False

    @property
    def text(self) -> str:
        return self.message.content or ""

    @property
    def raw(self) -> Any:
        """`body`, parsed."""
        return None if self.body is None else msgspec.json.decode(self.body)


class Listener:
    """Hears how a call goes. Times are `time.perf_counter()` readings. Override what you need, and never block."""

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

    def load(self) -> Load:
        return Load()

    def preview(self, request: Request) -> Any:
        """What would be sent for `request`, as JSON data. It needs no key, and sends nothing."""
        return msgspec.to_builtins(request)

    async def generate(self, text: str, *, system: str | None = None, **parameters: Any) -> Reply:
        """Ask one question, opening the model for the call if need be."""
        messages: list[Message] = [UserMessage(text)] if system is None else [SystemMessage(system), UserMessage(text)]
        async with self:
            return await self.complete(Request(messages, parameters=parameters))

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
