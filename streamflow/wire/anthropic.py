"""Anthropic's Messages format: its replies, plain and streamed, and then its requests."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from msgspec import Struct
from msgspec.structs import asdict, replace

from streamflow.errors import ConfigError
from streamflow.llm.messages import (
    AssistantMessage,
    FunctionCall,
    ImagePart,
    Message,
    Opaque,
    SystemMessage,
    TextPart,
    ToolCall,
    ToolMessage,
)
from streamflow.llm.model import Listener, Reply, Request, ToolSpec
from streamflow.llm.usage import Usage
from streamflow.wire import schemas
from streamflow.wire.codec import Codec, chosen_tool
from streamflow.wire.dialect import THINKING_BLOCKS, THINKING_BUDGET_MODELS, mark_last, mark_message
from streamflow.wire.errors import incomplete, reported, truncated
from streamflow.wire.replies import (
    Billed,
    Count,
    Decoder,
    Exchange,
    Identified,
    Json,
    arguments_object,
    arguments_text,
    call_id,
    convert,
    known,
)
from streamflow.wire.stream import Stream
from streamflow.wire.text_runs import STRING, TextEvents

_FORMAT = "messages"

_DEFAULT_MAX_TOKENS = 16384  # the format has no default of its own
_LEAST_BUDGET = 1024
_BUDGETS = {"minimal": _LEAST_BUDGET, "low": 2048, "medium": 4096, "high": 8192, "xhigh": 16384, "max": 32768}
_CALL_KEYS = ("type", "id", "name", "input")
_NOT_IN_ID = re.compile(r"[^a-zA-Z0-9_-]")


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


def _read(body: bytes, exchange: Exchange) -> Reply:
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
    opaque = None if plain else Opaque(_FORMAT, content)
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
    text_events = TextEvents(
        rb'(?P<before>event: content_block_delta\ndata: \{"type":"content_block_delta","index":(?P<index>\d{1,9}),'
        rb'"delta":\{"type":"text_delta","text":)%b(?P<after>\}\}\n\n)' % STRING
    )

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

    def pieces(self, template: re.Match[bytes]) -> list[str] | None:
        block = self._blocks.get(int(template["index"]))
        return None if block is None else block.text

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


class MessagesCodec(Codec):
    format = _FORMAT
    path = "messages"
    headers: ClassVar[Mapping[str, str]] = {"anthropic-version": "2023-06-01"}
    read = staticmethod(_read)
    reader = MessagesStream

    def body(self, request: Request, output_format: Json | None) -> Json:
        system: list[Json] = []
        turns: list[Json] = []
        for message in request.messages:
            if isinstance(message, SystemMessage):
                system += _text(message.content)
            elif blocks := self._blocks(message):
                # The results of a step's calls must share one turn.
                role = "assistant" if isinstance(message, AssistantMessage) else "user"
                if turns and turns[-1]["role"] == role:
                    turns[-1]["content"] += blocks
                else:
                    turns.append({"role": role, "content": blocks})
        body: Json = {"model": self.model, "max_tokens": _DEFAULT_MAX_TOKENS, "messages": turns}
        config: Json = {} if output_format is None else {"format": output_format}
        cache_tools = cache_system = cache_end = False
        may_repeat = system or request.tools or request.will_continue or len(turns) > 1
        # Vercel's gateway places its own markers.
        if self.dialect.cache and may_repeat and self.dialect.vendor != "vercel":
            cache_tools, cache_system, cache_end = self.reuse.of(request)
        if cache_end and turns:
            turns[-1] = mark_message(turns[-1])
        if system:
            body["system"] = mark_last(system) if cache_system else system
        if request.tools:
            body["tools"] = self.tools(request, cached=cache_tools)
        if request.stream:
            body["stream"] = True
        if request.parameters:
            body.update(request.parameters)
            self._respell(body)
            if effort := body.pop("reasoning_effort", None):
                self._think(body, config, effort, capped="max_tokens" in request.parameters)
        if config:
            body["output_config"] = config | (body.get("output_config") or {})
        return body

    def output_format(self, schema: Json) -> Json | None:
        closed = schemas.closed(schema)
        return None if closed is None else {"type": "json_schema", "schema": closed}

    def tool(self, tool: ToolSpec) -> Json:
        return {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}

    def _respell(self, body: Json) -> None:
        """Give parameters of OpenAI's chat format their names in this one."""
        self.drop_chat_parameters(body)
        if stop := body.pop("stop", None):
            body.setdefault("stop_sequences", [stop] if isinstance(stop, str) else stop)
        choice, one_call = body.get("tool_choice"), body.pop("parallel_tool_calls", True) is False
        if isinstance(choice, str):
            choice = {"type": "any" if choice == "required" else choice}
        elif isinstance(choice, dict) and choice.get("type") == "function":
            choice = {"type": "tool", "name": chosen_tool(choice)}
        if one_call and "tools" in body and choice != {"type": "none"}:
            choice = (choice or {"type": "auto"}) | {"disable_parallel_tool_use": True}
        if choice:
            body["tool_choice"] = choice

    def _blocks(self, message: Message) -> list[Json]:
        if isinstance(message, AssistantMessage):
            return self._assistant(message)
        if isinstance(message, ToolMessage):
            result = {"type": "tool_result", "tool_use_id": _id(message.tool_call_id), "content": message.content}
            return [{**result, "is_error": True} if message.is_error else result]
        if isinstance(message.content, str):
            return _text(message.content)
        parts = (_text(part.text) if isinstance(part, TextPart) else [_image(part)] for part in message.content)
        return [block for blocks in parts for block in blocks]

    def _assistant(self, message: AssistantMessage) -> list[Json]:
        calls = [
            {
                "type": "tool_use",
                "id": _id(call.id),
                "name": call.function.name,
                "input": arguments_object(call.function.arguments) or {},
            }
            for call in message.tool_calls
        ]
        kept: list[Json] | None = self.replayed(message)
        if not kept:
            return _text(message.content) + calls
        text = "".join(block.get("text") or "" for block in kept if block["type"] == "text")
        kept_calls = [{key: block.get(key) for key in _CALL_KEYS} for block in kept if block["type"] == "tool_use"]
        if text == (message.content or "") and kept_calls == calls:
            return [block for block in kept if block["type"] != "text" or block.get("text")]
        # A hook that has redacted or shortened the message is not to be undone.
        return [*(block for block in kept if block["type"] in THINKING_BLOCKS), *_text(message.content), *calls]

    def _think(self, body: Json, config: Json, effort: str, *, capped: bool) -> None:
        if "thinking" in body:
            return
        if effort == "none":
            body["thinking"] = {"type": "disabled"}
        elif not re.search(THINKING_BUDGET_MODELS, self.model):
            body["thinking"] = {"type": "adaptive", "display": "summarized"}
            config["effort"] = "low" if effort == "minimal" else effort
        elif effort not in _BUDGETS:
            raise ConfigError(f"the reasoning effort is one of none, {', '.join(_BUDGETS)}, not {effort!r}")
        else:
            budget = _BUDGETS[effort]
            if not capped:
                body["max_tokens"] += budget
            elif body["max_tokens"] <= _LEAST_BUDGET:
                raise ConfigError(f"{self.model} can reason only with max_tokens above {_LEAST_BUDGET}")
            budget = max(min(budget, body["max_tokens"] * 3 // 4), _LEAST_BUDGET)  # leaves room for the answer
            body["thinking"] = {"type": "enabled", "budget_tokens": budget}


def _text(text: str | None) -> list[Json]:
    """Blank blocks are refused."""
    return [{"type": "text", "text": text}] if text and not text.isspace() else []


def _image(part: ImagePart) -> Json:
    url = part.image_url.url
    source = {"type": "url", "url": url}
    if url.startswith("data:"):
        head, _, data = url[5:].partition(",")
        source = {"type": "base64", "media_type": head.partition(";")[0], "data": data}
    return {"type": "image", "source": source}


def _id(given: str) -> str:
    return _NOT_IN_ID.sub("_", given)
