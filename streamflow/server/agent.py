"""What answers the endpoint's requests: a model, and the loop around it."""

import asyncio
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from streamflow.errors import ConfigError
from streamflow.flow import CancelToken
from streamflow.llm.answers import OutputSchema
from streamflow.llm.config import LoopConfig
from streamflow.llm.context import RunContext
from streamflow.llm.loop import run_loop
from streamflow.llm.messages import AssistantMessage, Message, UserMessage, text_of
from streamflow.llm.model import Listener, Model, ProviderTool, Reply, Request, StopReason
from streamflow.llm.resource import logger
from streamflow.llm.state import LoopResult
from streamflow.llm.usage import Meter, current_meter
from streamflow.providers.factory import get_model
from streamflow.server.backstage import Backstage
from streamflow.server.failures import HTTPError
from streamflow.server.parameters import allowed

_LARGEST_SCHEMA = 128 * 2**10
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
        self._backstage = Backstage()

    def may_reject(self, request: Request) -> bool:
        """Whether an answer to `request` is checked, and so might be sent back for repair."""
        return bool(request.output_schema is not None or self._plain.output or self._plain.check)

    def new_context(self, request: Request, run_id: str) -> RunContext:
        messages = self._backstage.restore(request.messages)
        prompt = next((text_of(m.content) for m in reversed(messages) if type(m) is UserMessage), "")
        return RunContext(None, run_id, prompt, {}, messages, self.model, CancelToken(), logger)

    async def answer(self, request: Request, context: RunContext, listen: Listener | None = None) -> Reply:
        """Run the loop until it has an answer or calls of the client's tools, and give the whole run as one reply."""
        if not request.messages:
            raise HTTPError(400, "messages is empty; send at least one user message")
        config = self._streamed if request.stream else self._plain
        if request.tools or request.output_schema is not None:
            config = await _extended(config, request)
        parameters = self._parameters(request) if request.parameters else None
        metering = current_meter.set(self._meter)
        try:
            result = await run_loop(context, config, (), parameters=parameters, listen=listen)
        finally:
            current_meter.reset(metering)
        assert result.reply is not None
        calls = result.pending and self._backstage.keep(_since_first_call(result), result.pending)
        message = AssistantMessage(_content(result, result.reply), result.reply.message.thinking, calls)
        return Reply(message, _STOP_REASONS.get(result.stop_reason, "length"), result.usage, self.model.name)

    def _parameters(self, request: Request) -> dict[str, Any]:
        return allowed(request, self._plain.parameters)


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
        left -= len(getattr(result.messages[start], "tool_calls", ()))
    return result.messages[start:]


def _content(result: LoopResult, last: Reply) -> str | None:
    if result.output is not UNSET:
        return msgspec.json.encode(result.output).decode()  # the answer itself may stand in a code fence
    return last.message.content if result.pending else last.text
