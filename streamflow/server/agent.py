"""What answers the endpoint's requests: a model, and the loop around it."""

import asyncio
import secrets
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import UNSET, Struct
from msgspec.structs import replace

from streamflow.errors import ConfigError
from streamflow.flow import CancelToken
from streamflow.llm.answers import OutputSchema
from streamflow.llm.config import LoopConfig
from streamflow.llm.context import RunContext
from streamflow.llm.loop import run_loop
from streamflow.llm.messages import AssistantMessage, Message, ToolCall, ToolMessage, UserMessage, text_of
from streamflow.llm.model import Listener, Model, ProviderTool, Reply, Request, StopReason, ToolSpec
from streamflow.llm.resource import logger
from streamflow.llm.state import LoopResult
from streamflow.llm.usage import Meter, current_meter
from streamflow.providers.factory import get_model
from streamflow.server.exchange import HTTPError
from streamflow.wire.codec import chosen_tool

_LARGEST_SCHEMA = 128 * 2**10
_CACHE_BYTES = 64 * 2**20
# Any other, such as a gateway's list of fallback models, would let a client choose what the server's key pays for.
_ALLOWED_PARAMETERS = frozenset(
    (
        *("max_tokens", "reasoning_effort", "temperature", "top_p", "top_k", "min_p", "seed", "stop"),
        *("frequency_penalty", "presence_penalty", "logit_bias", "tool_choice", "parallel_tool_calls"),
    )
)
# Any other way for a run to end is a limit.
_STOP_REASONS: dict[str, StopReason] = {r: r for r in ("stop", "tool_calls", "content_filter", "refusal")}


class Agent:
    """Answers any number of requests at once. Its model must be open while it does.

    `meter` hears of every attempt.
    """

    def __init__(self, model: str | Model, config: LoopConfig | None = None, *, meter: Meter | None = None) -> None:
        config = config or LoopConfig(preset="chat")
        if config.needs_approver:
            raise ConfigError("a tool needs approval, and a server has nobody to ask: give it an approver")
        self.model = get_model(model)
        self._plain = config
        self._streamed = config.replace(options=replace(config.options, stream=True))
        self._meter = meter
        self._hidden = HiddenMessageCache()

    def may_reject(self, request: Request) -> bool:
        """Whether an answer to `request` is checked, and so might be sent back for repair."""
        return bool(request.output_schema is not None or self._plain.output or self._plain.check)

    def new_context(self, request: Request, run_id: str) -> RunContext:
        messages = self._hidden.restore(request.messages)
        prompt = next((text_of(m.content) for m in reversed(messages) if type(m) is UserMessage), "")
        return RunContext(None, run_id, prompt, {}, messages, self.model, CancelToken(), logger)

    async def answer(self, request: Request, context: RunContext, listen: Listener | None = None) -> Reply:
        """Run the loop until it has an answer or calls of the client's tools, and give the whole run as one reply."""
        if not request.messages:
            raise HTTPError(400, "messages is empty; send at least one user message")
        config = self._streamed if request.stream else self._plain
        if request.tools or request.output_schema is not None:
            config = await _extended(config, request)
        parameters = _allowed(request, self._plain.parameters) if request.parameters else None
        metering = current_meter.set(self._meter)
        try:
            result = await run_loop(context, config, (), parameters=parameters, listen=listen)
        finally:
            current_meter.reset(metering)
        assert result.reply is not None
        calls = result.pending and self._hidden.keep(_since_first_call(result), result.pending)
        message = AssistantMessage(_content(result, result.reply), result.reply.message.thinking, calls)
        return Reply(message, _STOP_REASONS.get(result.stop_reason, "length"), result.usage, self.model.name)


class _Kept(Struct, frozen=True):
    messages: bytes
    ids: dict[str, str]
    """The model's id for each that the client was given."""


_decode_messages = msgspec.json.Decoder(list[Message]).decode


class HiddenMessageCache:
    """What a client never sees of a turn, kept while it runs its own tools: 64 MiB of the most recently used.

    A client sends back only what it was given. Without the server's calls and their results the model would make them
    again, and without its signatures some providers refuse the conversation.
    """

    def __init__(self) -> None:
        self._kept: OrderedDict[str, _Kept] = OrderedDict()
        self._size = 0

    def keep(self, added: Sequence[Message], calls: tuple[ToolCall, ...]) -> tuple[ToolCall, ...]:
        """Remember the messages that a run has `added`, and return `calls` as the client is to get them."""
        if len(added) == 1 and not (isinstance(added[0], AssistantMessage) and added[0].opaque):
            return calls
        # Some models number their calls from 0 in every conversation, and what is kept is one client's alone.
        shown = tuple(replace(call, id=f"call_{secrets.token_hex(12)}") for call in calls)
        kept = _Kept(msgspec.json.encode(added), {new.id: old.id for new, old in zip(shown, calls, strict=True)})
        self._kept[shown[0].id] = kept
        self._size += len(kept.messages)
        while self._size > _CACHE_BYTES:
            self._size -= len(self._kept.popitem(last=False)[1].messages)
        return shown

    def restore(self, messages: Sequence[Message]) -> list[Message]:
        """A client's conversation, with what was kept put back."""
        if not self._kept:
            return list(messages)
        whole: list[Message] = []
        ids: dict[str, str] = {}
        for message in messages:
            if isinstance(message, ToolMessage) and message.tool_call_id in ids:
                message = replace(message, tool_call_id=ids[message.tool_call_id])
            elif isinstance(message, AssistantMessage) and message.tool_calls:
                key = message.tool_calls[0].id
                if kept := self._kept.get(key):
                    self._kept.move_to_end(key)
                    whole += _decode_messages(kept.messages)
                    ids = kept.ids
                    continue
            whole.append(message)
        return whole


def _allowed(request: Request, own: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters of `request` that a client may set over the server's `own`. Raises `HTTPError`."""
    given = request.parameters
    if given.get("n") not in (None, 1) or given.get("logprobs"):
        raise HTTPError(400, "this server gives one choice and no logprobs; leave out n and logprobs")
    chosen = {name: value for name, value in given.items() if name in _ALLOWED_PARAMETERS and value is not None}
    if chosen.get("tool_choice") == "auto":
        del chosen["tool_choice"]  # it is the default everywhere
    elif (choice := chosen.get("tool_choice", "none")) != "none":
        # The choice binds every step, so a tool of the server's would run again and again.
        names = [tool.name for tool in request.tools if isinstance(tool, ToolSpec)]
        if not names or chosen_tool(choice) not in (None, *names):
            raise HTTPError(400, "tool_choice may ask only for the tools that the request lists")
    if (cap := chosen.get("max_tokens")) is not None:
        if type(cap) is not int or cap < 1:
            raise HTTPError(400, "max_tokens must be a whole number, 1 or more")
        chosen["max_tokens"] = min(cap, own.get("max_tokens", cap))
    return chosen


async def _extended(config: LoopConfig, request: Request) -> LoopConfig:
    """`config` with the request's own tools and schema."""
    if any(isinstance(tool, ProviderTool) for tool in request.tools):
        raise HTTPError(400, 'this server takes only tools of the type "function"')
    output = config.output
    try:
        if request.output_schema:
            if len(schema := msgspec.json.encode(request.output_schema)) > _LARGEST_SCHEMA:
                raise ConfigError(f"the schema in response_format is over the limit of {_LARGEST_SCHEMA >> 10} KiB")
            output = await asyncio.to_thread(_compiled, schema)
        return config.replace(client_tools=request.tools, output_schema=output)
    except ConfigError as error:
        raise HTTPError(400, str(error)) from None


@lru_cache(maxsize=32)
def _compiled(schema: bytes) -> OutputSchema:
    """Compiling takes far longer than all the rest of a request, and a client sends the same schema every time."""
    return OutputSchema(msgspec.json.decode(schema))


def _since_first_call(result: LoopResult) -> Sequence[Message]:
    """The run's messages from its first call on. They are counted from the end, as a hook may have changed the rest."""
    start, left = len(result.messages), result.tool_calls
    while left > 0:
        start -= 1
        if isinstance(message := result.messages[start], AssistantMessage):
            left -= len(message.tool_calls)
    return result.messages[start:]


def _content(result: LoopResult, last: Reply) -> str | None:
    if result.output is not UNSET:
        return msgspec.json.encode(result.output).decode()  # the answer itself may stand in a code fence
    return last.message.content if result.pending else last.text
