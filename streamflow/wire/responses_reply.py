"""Reads a reply in OpenAI's Responses format, plain or streamed."""

from typing import Any

import msgspec
from msgspec import Struct

from streamflow.llm.messages import AssistantMessage, FunctionCall, Opaque, ToolCall
from streamflow.llm.model import Listener, Reply, StopReason
from streamflow.llm.usage import Usage
from streamflow.wire.errors import incomplete, reported, truncated
from streamflow.wire.replies import (
    Billed,
    Details,
    Exchange,
    Identified,
    Json,
    arguments_text,
    believed,
    call_id,
    reached_cap,
)
from streamflow.wire.stream import Stream
from streamflow.wire.think import split_thinking

FORMAT = "responses"

_TEXT_DELTAS = ("response.output_text.delta", "response.refusal.delta")
_THINKING_DELTAS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
_ENDS = ("response.completed", "response.incomplete", "response.failed")
_NO_PROGRESS = ("keepalive", "ping", "response.in_progress", "response.queued", None)


class _Counts(Billed, gc=False):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: Details | None = None
    output_tokens_details: Details | None = None

    def usage(self) -> Usage | None:
        prompt, output = self.input_tokens, self.output_tokens
        total = None if prompt is None or output is None else prompt + output
        cache = self.input_tokens_details or Details()
        reasoning = self.output_tokens_details.reasoning_tokens if self.output_tokens_details else None
        usage = Usage(prompt, output, total, cache.cached_tokens, cache.cache_write_tokens, reasoning, self.usd())
        return believed(usage)


class _Part(Struct, gc=False):
    text: str | None = None
    refusal: str | None = None


class _Item(Struct, gc=False):
    """The fields that are read. An item is replayed from its own JSON, with any others."""

    type: str
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    action: Any = None


class _Incomplete(Struct, gc=False):
    reason: str | None = None


class _Response(Identified, gc=False):
    status: str | None = None
    output: list[Json] | None = None
    incomplete_details: _Incomplete | None = None
    usage: _Counts | None = None


class _Event(Struct, gc=False):
    type: str | None = None
    delta: Any = None
    item: Json | None = None
    response: _Response | None = None
    error: Any = None
    code: Any = None
    message: Any = None


_decode = msgspec.json.Decoder(_Response, strict=False).decode
_Items = list[_Item]


def read(body: bytes, exchange: Exchange) -> Reply:
    return _assemble(_decode(body), exchange)


def text_and_calls(output: list[Json]) -> tuple[str, list[tuple[str | None, str | None, str]]]:
    """The text of some items, and the id, name and arguments of each call among them."""
    items = msgspec.convert(output, _Items)
    text = "".join(part.text or "" for item in items if item.type == "message" for part in item.content or ())
    return text, [(i.call_id, i.name, arguments_text(i.arguments)) for i in items if i.type == "function_call"]


def _assemble(response: _Response, exchange: Exchange) -> Reply:
    usage = response.usage.usage() if response.usage else None
    if response.error or response.status == "failed":
        raise reported(response.error or "the response failed", exchange.request, usage)
    if response.output is None or response.status not in ("completed", "incomplete", None):
        raise incomplete(f"the reply is not finished (its status is {response.status})", usage)
    text, refusal, thoughts, plain = "", "", [], True
    calls: dict[str, ToolCall] = {}
    vendor_calls: list[ToolCall] = []
    for item in msgspec.convert(response.output, _Items):
        if item.type == "message":
            for part in item.content or ():
                text += part.text or ""
                refusal += part.refusal or ""
        elif item.type == "function_call":
            call = ToolCall(call_id(item.call_id, calls), FunctionCall(item.name or "", arguments_text(item.arguments)))
            calls[call.id] = call
        else:
            plain = False
            if item.type == "reasoning":
                thoughts += [part.text for part in item.content or item.summary or () if part.text]
            elif item.type.endswith("_call"):
                name = item.name or item.type.removesuffix("_call")
                function = FunctionCall(name, arguments_text(item.arguments or item.action))
                vendor_calls.append(ToolCall(call_id(item.id), function))
    text, thinking = split_thinking(text, "\n\n".join(thoughts))
    stop: StopReason = "stop"
    if refusal:
        stop = "refusal"
    elif response.incomplete_details and response.incomplete_details.reason == "content_filter":
        stop = "content_filter"
    elif response.status == "incomplete" or reached_cap(exchange.request, usage):
        stop = "length"  # llama.cpp calls a cut answer completed
    opaque = None if plain else Opaque(FORMAT, response.output)
    message = AssistantMessage(text or refusal or None, thinking or None, tuple(calls.values()), opaque)
    return exchange.reply(message, stop, usage, response, tuple(vendor_calls))


class ResponsesStream(Stream[_Event]):
    """The last event repeats the whole response, so deltas are only passed on to the listener."""

    decoder = msgspec.json.Decoder(_Event, strict=False)

    def __init__(self, exchange: Exchange, listen: Listener | None) -> None:
        super().__init__(exchange, listen)
        self._items: list[Json] = []
        self._response: _Response | None = None

    @property
    def usage(self) -> Usage | None:
        return self._response.usage.usage() if self._response and self._response.usage else None

    def take(self, events: list[_Event], at: float) -> bool:
        progress = False
        for event in events:
            kind, delta = event.type, event.delta
            if delta is None:
                self._take_other(event)
                progress |= kind not in _NO_PROGRESS
                if self.done:
                    break
            elif delta:
                progress = True
                if self.listen is not None and isinstance(delta, str):
                    self.tell(at, delta if kind in _TEXT_DELTAS else "", delta if kind in _THINKING_DELTAS else "")
        return progress

    def held(self) -> list[Json]:
        return (self._response and self._response.output) or self._items

    def reply(self) -> Reply:
        if (response := self._response) is None:
            raise truncated(self.usage)
        response.output = self.held()
        return _assemble(response, self.exchange)

    def _take_other(self, event: _Event) -> None:
        if event.error or event.type == "error":
            raise self.failure(event.error or {"code": event.code, "message": event.message})
        if event.type == "response.output_item.done" and event.item is not None:
            self._items.append(event.item)
        elif event.type in _ENDS and event.response is not None:
            self._response, self.done = event.response, True
            event.response.status = event.response.status or event.type.removeprefix("response.")
