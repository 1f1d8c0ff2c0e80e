"""What replies have in common, whatever their format."""

import os
from collections.abc import Container, Mapping
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from streamflow.llm.messages import AssistantMessage, FunctionCall, ToolCall
from streamflow.llm.model import OUTPUT_CAPS, Reply, Request, StopReason
from streamflow.llm.usage import Usage
from streamflow.masking import mask_secrets
from streamflow.wire.errors import UNREADABLE

Json = dict[str, Any]
Headers = Mapping[str, str] | None

_LARGEST_FIGURE = 10**9
_decode_object = msgspec.json.Decoder(Json).decode


class Details(Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None
    upstream_inference_cost: float | None = None


class Billed(Struct, gc=False):
    """The cost that a gateway adds to the usage of any format."""

    cost: float | None = None
    is_byok: bool | None = None
    cost_details: Details | None = None

    def usd(self) -> float | None:
        # With the user's own upstream key, `cost` is only the gateway's fee.
        upstream = self.cost_details.upstream_inference_cost if self.is_byok and self.cost_details else None
        return self.cost if upstream is None else upstream + (self.cost or 0.0)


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
        message = _without_secrets(message)
        headers, provider = self.headers, envelope.provider or self.vendor
        ident = (headers and (headers.get("x-request-id") or headers.get("request-id"))) or envelope.id
        ident = mask_secrets(ident) if ident else None
        return Reply(message, stop, usage, envelope.model or None, provider, ident, vendor_calls, self.body, headers)


def _without_secrets(message: AssistantMessage) -> AssistantMessage:
    """A server may echo what it was sent, key and all. The opaque fields then go too, since they repeat the text."""
    content = message.content and mask_secrets(message.content)
    thinking = message.thinking and mask_secrets(message.thinking)
    calls = message.tool_calls and tuple(
        ToolCall(call.id, FunctionCall(call.function.name, mask_secrets(call.function.arguments)))
        for call in message.tool_calls
    )
    if content == message.content and thinking == message.thinking and calls == message.tool_calls:
        return message
    return AssistantMessage(content, thinking, calls)


def believed(usage: Usage) -> Usage | None:
    """`usage`, unless it holds a figure such as -1 or NaN, which would corrupt a job's totals and its budget."""
    for figure in astuple(usage):
        if figure is not None and not 0 <= figure < _LARGEST_FIGURE:
            return None
    return usage


def call_id(given: str | None = None, taken: Container[str] = ()) -> str:
    """The `given` id, or a new one if it is missing or `taken`. Nine letters and digits suit every vendor."""
    return given if given and given not in taken else os.urandom(5).hex()[:9]


def arguments_text(arguments: Any) -> str:
    """A call's arguments as JSON text, whether they came as text, as an object or not at all."""
    if not arguments:
        return "{}"
    return arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()


def arguments_object(text: str) -> Json | None:
    """The object that `text` spells, if it spells one."""
    try:
        return _decode_object(text)
    except (*UNREADABLE, UnicodeEncodeError):
        return None


def reached_cap(request: Request, usage: Usage | None) -> bool:
    """Whether a reply used every token that `request` allowed."""
    used = usage.completion_tokens if usage else None
    caps = (request.parameters.get(name) for name in OUTPUT_CAPS)
    return used is not None and any(isinstance(cap, int) and 0 < cap <= used for cap in caps)
