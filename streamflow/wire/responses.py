"""OpenAI's Responses format. Nothing is stored on the server, so each request replays the conversation."""

import re
from collections import deque
from collections.abc import MutableSequence
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from streamflow.llm.messages import (
    AssistantMessage,
    FunctionCall,
    ImagePart,
    Logprob,
    Message,
    Opaque,
    TextPart,
    ToolCall,
    ToolMessage,
)
from streamflow.llm.model import Listener, Reply, Request, ToolSpec
from streamflow.llm.usage import Usage
from streamflow.wire import schemas
from streamflow.wire.codec import Codec, chosen_tool, replayable_arguments
from streamflow.wire.dialect import limit_cache_writes
from streamflow.wire.errors import incomplete, reported, truncated
from streamflow.wire.replies import (
    Billed,
    Count,
    Decoder,
    Details,
    Exchange,
    Identified,
    Json,
    arguments_text,
    call_id,
    convert,
    known,
    reached_cap,
    text_in,
)
from streamflow.wire.stream import Stream
from streamflow.wire.text_runs import TextEvents

_FORMAT = "responses"

_WITHOUT_REASONING = ("gpt-3", "gpt-4", "chatgpt-")  # these refuse to be asked for it
_INCLUDE = ("reasoning.encrypted_content",)

_TEXT_DELTAS = ("response.output_text.delta", "response.refusal.delta")
_THINKING_DELTAS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
_ENDS = ("response.completed", "response.incomplete", "response.failed")
_NO_PROGRESS = ("keepalive", "ping", "response.in_progress", "response.queued", None)


class _Counts(Billed, gc=False):
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    input_tokens_details: Details | None = None
    output_tokens_details: Details | None = None

    def usage(self) -> Usage | None:
        prompt, output = self.input_tokens, self.output_tokens
        total = None if prompt is None or output is None else prompt + output
        cache = self.input_tokens_details or Details()
        reasoning = self.output_tokens_details.reasoning_tokens if self.output_tokens_details else None
        usage = Usage(prompt, output, total, cache.cached_tokens, cache.cache_write_tokens, reasoning, self.usd())
        return known(usage)


class _Part(Struct, gc=False):
    text: str | None = None
    refusal: str | None = None
    logprobs: tuple[Logprob, ...] | None = None


class _Item(Struct, gc=False):
    """The fields that are read. An item is replayed from its own JSON, with any others."""

    type: str
    content: Any = None
    summary: Any = None
    status: Any = None
    phase: str | None = None
    namespace: str | None = None
    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: Any = None
    action: Any = None

    @property
    def is_answer(self) -> bool:
        return self.type == "message" and self.phase != "commentary"

    def parts(self) -> list[_Part]:
        content = self.content if isinstance(self.content, list) else [self.content or ""]
        return [_Part(part) if isinstance(part, str) else convert(part, _Part) for part in content]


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


class _TextDelta(Struct, gc=False):
    type: Literal["response.output_text.delta"]
    delta: str


_decode = Decoder(_Response).decode


def _read(body: bytes, exchange: Exchange) -> Reply:
    return _assemble(_decode(body), exchange)


def _text_and_calls(output: list[Json]) -> tuple[str, list[tuple[str | None, str | None, str]]]:
    """The answer in some items, and the id, name and arguments of each call among them."""
    items = _items(output)
    text = "".join(part.text or "" for item in items if item.is_answer for part in item.parts())
    return text, [(i.call_id, i.name, arguments_text(i.arguments)) for i in items if i.type == "function_call"]


def _items(output: list[Json]) -> list[_Item]:
    return [convert(item, _Item) for item in output]


def _assemble(response: _Response, exchange: Exchange) -> Reply:
    usage = response.usage.usage() if response.usage else None
    if response.error or response.status == "failed":
        raise reported(response.error or "the response failed", exchange.request, usage)
    if response.output is None:
        raise incomplete(f"the reply has no output (its status is {response.status})", usage)
    items = _items(response.output)
    parts: list[_Part] = []
    thoughts: list[str] = []
    calls: dict[str, ToolCall] = {}
    vendor_calls: list[ToolCall] = []
    for item in items:
        if item.is_answer:
            parts += item.parts()
        elif item.type == "function_call":
            call = ToolCall(call_id(item.call_id, calls), FunctionCall(item.name or "", arguments_text(item.arguments)))
            calls[call.id] = call
        elif item.type in ("reasoning", "message"):  # such a message is commentary on the way to the answer
            given = item.content or item.summary
            thoughts += filter(None, map(text_in, given if isinstance(given, list) else [given]))
        elif item.type.endswith("_call"):
            name = item.name or item.type.removesuffix("_call")
            function = FunctionCall(name, arguments_text(item.arguments or item.action))
            vendor_calls.append(ToolCall(call_id(item.id), function))
    if usage and (searches := sum(call.function.name == "web_search" for call in vendor_calls)):
        usage = replace(usage, web_searches=searches)
    text, refusal = "".join(part.text or "" for part in parts), "".join(part.refusal or "" for part in parts)
    plain = all(item.type in ("message", "function_call") and not (item.phase or item.namespace) for item in items)
    message = AssistantMessage(
        text or refusal or None,
        "\n\n".join(thoughts) or None,
        tuple(calls.values()),
        None if plain else Opaque(_FORMAT, response.output),
        tuple(logprob for part in parts for logprob in part.logprobs or ()) or None,
    )
    finish = "refusal" if refusal else _finish(response, items)
    if finish == "completed" and not exchange.request.output_schema and reached_cap(exchange.request, usage):
        finish = "length"  # llama.cpp calls a cut answer completed, however low the cap
    return exchange.reply(message, finish, usage, response, tuple(vendor_calls))


def _finish(response: _Response, items: list[_Item]) -> str | None:
    """The most telling of the response's words for how it ended."""
    if response.incomplete_details and response.incomplete_details.reason:
        return response.incomplete_details.reason
    cut = any(item.status == "incomplete" for item in items if item.type in ("message", "function_call"))
    return "incomplete" if cut and response.status in ("completed", None) else response.status


class ResponsesStream(Stream[_Event]):
    """The last event repeats the whole response, so deltas are only passed on to the listener."""

    decoder = Decoder(_Event)
    text_events = TextEvents(  # each has a number of its own
        rb"(?P<before>event: response\.output_text\.delta\ndata: ).*(?P<after>\n\n)", _TextDelta, "delta"
    )

    def __init__(self, exchange: Exchange, listen: Listener | None) -> None:
        super().__init__(exchange, listen)
        self._items: list[Json] = []
        self._response: _Response | None = None
        self._commentary = False  # whether the open item is such a message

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
                    is_text = kind in _TEXT_DELTAS
                    is_thinking = kind in _THINKING_DELTAS or (is_text and self._commentary)
                    self.tell(at, delta if is_text and not is_thinking else "", delta if is_thinking else "")
        return progress

    def pieces(self, template: re.Match[bytes]) -> MutableSequence[str] | None:
        return None if self._commentary else deque(maxlen=0)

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
        if event.type == "response.output_item.added":
            self._commentary = (event.item or {}).get("phase") == "commentary"
        elif event.type == "response.output_item.done" and event.item is not None:
            self._items.append(event.item)
        elif event.type in _ENDS and event.response is not None:
            self._response, self.done = event.response, True
            event.response.status = event.response.status or event.type.removeprefix("response.")


class ResponsesCodec(Codec):
    format = _FORMAT
    path = "responses"
    read = staticmethod(_read)
    reader = ResponsesStream

    def body(self, request: Request, output_format: Json | None) -> Json:
        dialect = self.dialect
        items = [item for message in request.messages for item in self._items(message)]
        body: Json = {"model": self.model, "input": items, "store": False}
        if dialect.replay_reasoning and not self.model.startswith(_WITHOUT_REASONING):
            body["include"] = _INCLUDE
        if request.tools:
            body["tools"] = self.tools(request)
        if request.stream:
            body["stream"] = True
        if dialect.cache_breakpoints:
            limit_cache_writes(body, items, "input_text", request, self.reuse if dialect.cache else None)
        if request.parameters:
            body.update(request.parameters)
            self._respell(body)
        if output_format is not None:
            body["text"] = {"format": output_format} | (body.get("text") or {})
        return body

    def output_format(self, schema: Json) -> Json:
        return {"type": "json_schema", **schemas.openai_format(schema)}

    def tool(self, tool: ToolSpec) -> Json:
        # Unless told otherwise the server makes every parameter required.
        return {"type": "function", **asdict(tool), "strict": False}

    def _items(self, message: Message) -> list[Json]:
        if isinstance(message, AssistantMessage):
            return self._assistant(message)
        if isinstance(message, ToolMessage):
            return [{"type": "function_call_output", "call_id": message.tool_call_id, "output": message.content}]
        content = message.content
        return [
            {"role": message.role, "content": content if isinstance(content, str) else [*map(_input_part, content)]}
        ]

    def _assistant(self, message: AssistantMessage) -> list[Json]:
        calls = [(call.id, call.function.name, replayable_arguments(call)) for call in message.tool_calls]
        kept: list[Json] = message.opaque.data if message.opaque and message.opaque.format == self.format else []
        unchanged = bool(kept) and _text_and_calls(kept) == (message.content or "", calls)
        # The items go back as they came or not at all, since reasoning is refused without the item that followed it.
        if unchanged and self.dialect.replay_reasoning:
            return kept
        said = [(item.get("phase"), text_in(item.get("content"))) for item in kept if item["type"] == "message"]
        if not unchanged:
            said = [(next((phase for phase, _ in said if phase != "commentary"), None), message.content or "")]
        namespaces = {str(item.get("call_id")): item.get("namespace") for item in kept}
        items = [
            {"type": "message", "role": "assistant", "content": text, "phase": phase} for phase, text in said if text
        ]
        items += [
            {"type": "function_call", "call_id": i, "name": name, "arguments": given, "namespace": namespaces.get(i)}
            for i, name, given in calls
        ]
        return [{name: value for name, value in item.items() if value is not None} for item in items]

    def _respell(self, body: Json) -> None:
        """Give parameters of the chat format their names in this one."""
        self.drop_chat_parameters(body)
        for name in ("max_completion_tokens", "max_tokens"):
            if name in body:
                body.setdefault("max_output_tokens", body.pop(name))
        if effort := body.pop("reasoning_effort", None):
            # A summary is all of the reasoning that OpenAI shows.
            asked = {"effort": effort} if effort == "none" else {"effort": effort, "summary": "auto"}
            body["reasoning"] = asked | (body.get("reasoning") or {})
        if verbosity := body.pop("verbosity", None):
            body["text"] = {"verbosity": verbosity} | (body.get("text") or {})
        if isinstance(shape := body.pop("response_format", None), dict):
            flat = {"type": shape.get("type"), **shape.get("json_schema", {})}
            body["text"] = {"format": flat} | (body.get("text") or {})
        if body.pop("logprobs", None) or body.get("top_logprobs"):
            body["include"] = [*body.get("include", ()), "message.output_text.logprobs"]
        if isinstance(choice := body.get("tool_choice"), dict) and "function" in choice:
            body["tool_choice"] = {"type": "function", "name": chosen_tool(choice)}


def _input_part(part: TextPart | ImagePart) -> Json:
    if isinstance(part, TextPart):
        return {"type": "input_text", "text": part.text}
    return {"type": "input_image", "image_url": part.image_url.url, "detail": part.image_url.detail or "auto"}
