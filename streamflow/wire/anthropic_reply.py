"""Reads a reply in Anthropic's Messages format, plain or streamed."""

from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

from streamflow.llm.messages import AssistantMessage, FunctionCall, Opaque, ToolCall
from streamflow.llm.model import Listener, Reply
from streamflow.llm.usage import Usage
from streamflow.wire.decoding import Decoder, convert
from streamflow.wire.errors import incomplete, reported, truncated
from streamflow.wire.replies import (
    Billed,
    Count,
    Exchange,
    Identified,
    Json,
    arguments_object,
    arguments_text,
    call_id,
    known,
)
from streamflow.wire.stream import Stream

FORMAT = "messages"


class _OutputDetails(Struct, gc=False):
    thinking_tokens: Count | None = None


class _ServerTools(Struct, gc=False):
    web_search_requests: Count | None = None


class _Counts(Billed, gc=False):
    input_tokens: Count | None = None
    output_tokens: Count | None = None
    cache_creation_input_tokens: Count | None = None
    cache_read_input_tokens: Count | None = None
    output_tokens_details: _OutputDetails | None = None
    server_tool_use: _ServerTools | None = None
    iterations: "list[_Counts] | None" = None

    def usage(self) -> Usage | None:
        counts = self._with_iterations() if self.iterations else self
        read, written, output = counts.cache_read_input_tokens, counts.cache_creation_input_tokens, counts.output_tokens
        prompt = None if counts.input_tokens is None else counts.input_tokens + (read or 0) + (written or 0)
        total = None if prompt is None or output is None else prompt + output
        thinking = self.output_tokens_details.thinking_tokens if self.output_tokens_details else None
        searches = self.server_tool_use.web_search_requests if self.server_tool_use else None
        return known(Usage(prompt, output, total, read, written, thinking, self.usd(), searches or None))

    def _with_iterations(self) -> "_Counts":
        """Each iteration is billed, though the counts at the top leave out those that compact or advise."""
        top, parts = asdict(self), [asdict(each) for each in self.iterations or ()]
        sums = {name: sum(part[name] or 0 for part in parts) for name in top if name.endswith("_tokens")}
        return replace(self, **{name: count for name, count in sums.items() if count > (top[name] or 0)})


class _Block(Struct, gc=False):
    """The fields that are read. A block is replayed from its own JSON, with any others."""

    type: str
    text: str | None = None
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: Any = None


class _Message(Identified, gc=False):
    content: list[Json] | None = None
    stop_reason: str | None = None
    usage: _Counts | None = None


class _Delta(Struct, gc=False):
    text: str | None = None
    thinking: str | None = None
    partial_json: str | None = None
    signature: str | None = None
    content: Any = None
    citation: Any = None
    stop_reason: str | None = None


class _Event(Struct, gc=False):
    type: str | None = None
    index: int | None = None
    delta: _Delta | None = None
    content_block: Json | None = None
    message: _Message | str | None = None
    usage: _Counts | None = None
    error: Any = None


_decode = Decoder(_Message).decode


def read(body: bytes, exchange: Exchange) -> Reply:
    return _assemble(_decode(body), exchange)


def _assemble(message: _Message, exchange: Exchange) -> Reply:
    usage = message.usage.usage() if message.usage else None
    if message.error:
        raise reported(message.error, exchange.request, usage)
    if message.content is None and message.stop_reason is None:
        raise incomplete("the reply has no content", usage)
    content = message.content or []
    text, thoughts, plain = "", [], True
    calls: dict[str, ToolCall] = {}
    vendor_calls: list[ToolCall] = []
    for block in (convert(each, _Block) for each in content):
        if block.type == "text":
            text += block.text or ""
            continue
        if block.thinking:
            thoughts.append(block.thinking)
        elif block.type.endswith("tool_use"):
            call = ToolCall(call_id(block.id, calls), FunctionCall(block.name or "", arguments_text(block.input)))
            if block.type == "tool_use":
                calls[call.id] = call
            else:
                vendor_calls.append(call)
        plain = plain and block.type == "tool_use"
    opaque = None if plain else Opaque(FORMAT, content)
    said = AssistantMessage(text or None, "\n\n".join(thoughts) or None, tuple(calls.values()), opaque)
    return exchange.reply(said, message.stop_reason, usage, message, tuple(vendor_calls))


class _OpenBlock(Struct):
    start: Json
    text: list[str] = []
    thinking: list[str] = []
    signature: list[str] = []
    input: list[str] = []
    content: list[str] = []  # the summary in a compaction block
    citations: list[Any] = []

    def whole(self) -> Json:
        block = dict(self.start)
        joined = {"text": self.text, "thinking": self.thinking, "signature": self.signature, "content": self.content}
        for field, pieces in joined.items():
            if pieces:
                block[field] = f"{block.get(field) or ''}{''.join(pieces)}"
        if text := "".join(self.input):
            # Text that is no object stays text, so that the model can be told what it wrote.
            block["input"] = text if (parsed := arguments_object(text)) is None else parsed
        if self.citations:
            block["citations"] = self.citations
        return block


class MessagesStream(Stream[_Event]):
    decoder = Decoder(_Event)

    def __init__(self, exchange: Exchange, listen: Listener | None) -> None:
        super().__init__(exchange, listen)
        self._message = _Message()
        self._blocks: dict[int | None, _OpenBlock] = {}

    @property
    def usage(self) -> Usage | None:
        return self._message.usage.usage() if self._message.usage else None

    def take(self, events: list[_Event], at: float) -> bool:
        progress, blocks = False, self._blocks
        for event in events:
            delta = event.delta
            if event.type != "content_block_delta" or delta is None:
                progress |= self._take_other(event, at)
                if self.done:
                    break
                continue
            if (block := blocks.get(event.index)) is None:
                raise incomplete("the stream added to a block that it had not begun", self.usage)
            if delta.text:
                block.text.append(delta.text)
            elif delta.thinking:
                block.thinking.append(delta.thinking)
            elif delta.partial_json:
                block.input.append(delta.partial_json)
            else:
                if delta.signature:
                    block.signature.append(delta.signature)
                elif delta.citation:
                    block.citations.append(delta.citation)
                elif isinstance(delta.content, str):
                    block.content.append(delta.content)
                continue
            progress = True
            if self.listen is not None:
                self.tell(at, delta.text or "", delta.thinking or "")
        return progress

    def held(self) -> object:
        return [block.whole() for block in self._blocks.values()]

    def reply(self) -> Reply:
        if self._message.stop_reason is None:
            raise truncated(self.usage)
        self._message.content = [block.whole() for block in self._blocks.values()]
        return _assemble(self._message, self.exchange)

    def _take_other(self, event: _Event, at: float) -> bool:
        message = self._message
        if event.error or event.type == "error":
            raise self.failure(event.error or event.message)
        if isinstance(event.message, _Message):
            self._message = event.message
        elif (block := event.content_block) is not None:
            self._blocks[event.index] = _OpenBlock(block)
            if self.listen is not None and (block.get("text") or block.get("type") == "tool_use"):
                self.tell(at, str(block.get("text") or ""), "")
            return True
        elif event.type == "message_delta":
            message.stop_reason = (event.delta.stop_reason if event.delta else None) or message.stop_reason
            if event.usage is not None:  # its counts are totals, and those that it leaves out still stand
                counts = {name: count for name, count in asdict(event.usage).items() if count is not None}
                message.usage = replace(message.usage or event.usage, **counts)
        elif event.type == "message_stop":
            self.done = True
        return False
