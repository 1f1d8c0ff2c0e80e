"""`ChatSession`: one conversation, a message at a time."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from streamflow.atomic import StrPath
from streamflow.chat import saved
from streamflow.chat.dispatch import Dispatcher, ExecuteTool
from streamflow.errors import ConfigError, StreamflowError
from streamflow.flow import CancelToken
from streamflow.llm.config import Approver, Decision, LoopConfig, has_system
from streamflow.llm.context import RunContext
from streamflow.llm.events import Event, InputRequested, TurnEnded
from streamflow.llm.loop import run_loop
from streamflow.llm.messages import (
    Content,
    Message,
    ToolCall,
    ToolMessage,
    UserMessage,
    last_reply,
    text_of,
    unanswered_calls,
    well_formed,
)
from streamflow.llm.model import Model
from streamflow.llm.options import ChatOptions
from streamflow.llm.redaction import Redact, map_text
from streamflow.llm.resource import Resource, logger
from streamflow.llm.state import LoopResult, LoopState, Memory
from streamflow.llm.stream import EventStream
from streamflow.llm.usage import Usage
from streamflow.masking import hide_credentials
from streamflow.options import refuse_unknown
from streamflow.providers.factory import get_model

_INTERRUPTED = "This call was interrupted. It may or may not have taken effect."


class ApprovalNeededError(StreamflowError):
    """There is no answer yet: the chat has paused until `resume` decides its `pending` calls."""

    code = "approval_needed"


class SendOptions(TypedDict, total=False):
    """What one call may set for itself alone."""

    token: CancelToken | None
    parameters: Mapping[str, Any] | None
    execute_tool: ExecuteTool | None
    max_tokens: int
    max_steps: int
    max_tool_calls: int


class _Exchange(Struct):
    """One run of the loop, on a copy of the conversation."""

    context: RunContext
    config: LoopConfig
    turns: tuple[Content, ...]
    arguments: dict[str, Any]
    result: LoopResult | None = None


class _EndWatch(Struct):
    """Knows when a run has nothing left to do but return."""

    may_pause: bool
    at_end: bool = False

    def on_event(self, context: RunContext, event: Event) -> None:
        ended = isinstance(event, TurnEnded) and event.stop_reason != "error"
        self.at_end = ended or (self.may_pause and isinstance(event, InputRequested))


class ChatSession(Resource):
    """A conversation that takes one message at a time. Entering it keeps its model open between them.

    `options` are the fields of `LoopOptions`. If a send fails before the model has replied, the history is as before.
    After that it keeps what was said and done, and each call that has no result is marked as interrupted.
    """

    def __init__(
        self,
        model: str | Model,
        system: str | None = None,
        tools: Iterable[Any] = (),
        messages: Iterable[Message | Mapping[str, Any]] = (),
        *,
        hooks: Any = (),
        output_schema: Any = None,
        approver: Approver | None = None,
        redact: Redact | None = None,
        execute_tool: ExecuteTool | None = None,
        **options: Any,
    ) -> None:
        self.model = get_model(model)
        self.result: LoopResult | None = None
        """The last send's stop reason, counts, usage and structured output."""
        self.usage: Usage | None = None
        """The sum over the sends that ended in an answer."""
        self._dispatcher, self._execute_tool = Dispatcher(tools), execute_tool
        self._config = LoopConfig(
            ChatOptions.parse({"system": map_text(system, well_formed), **options}),
            tools=self._dispatcher.tools,
            hooks=hooks,
            output_schema=output_schema,
            approver=approver,
            redact=redact,
            preset="chat",
        )
        self._messages = tuple(map(_as_message, messages))
        self._memory = Memory()
        self._paused: LoopState | None = None
        self._id = secrets.token_hex(8)
        self._state: dict[str, Any] = {}
        self._busy = False

    async def open(self, stack: AsyncExitStack) -> None:
        await stack.enter_async_context(self.model)

    @property
    def history(self) -> tuple[Message, ...]:
        """A snapshot of the whole conversation, neither compacted nor redacted, without any send under way."""
        system = self._config.system
        return (system, *self._messages) if system and not has_system(self._messages) else self._messages

    @property
    def pending(self) -> tuple[ToolCall, ...]:
        """The calls that wait for approval."""
        return self._paused.pending if self._paused else ()

    def append(self, message: Message | Mapping[str, Any]) -> None:
        """Add a message to the history, and send nothing."""
        self._check_ready(resuming=False)
        self._messages += (_as_message(message),)

    async def send(self, text: Content, **options: Unpack[SendOptions]) -> str:
        """The answer to `text`. Raises `ApprovalNeededError` if a call needs approval and there is no approver."""
        return await self._answer(text, None, options)

    async def resume(self, decisions: Mapping[str, Decision], **options: Unpack[SendOptions]) -> str:
        """Go on as `send` does, with a decision for the id of each `pending` call."""
        return await self._answer(None, decisions, options)

    @asynccontextmanager
    async def stream(
        self,
        text: Content | None = None,
        *,
        decisions: Mapping[str, Decision] | None = None,
        **options: Unpack[SendOptions],
    ) -> AsyncIterator[EventStream]:
        """`send`, or with `decisions` `resume`, as events: `async with chat.stream(text) as events`.

        The run waits for its reader. Leaving the block stops it, and updates `history`, `pending` and `result`.
        """
        async with self._exchange(text, decisions, options, stream=True) as exchange:
            watch = _EndWatch(may_pause=exchange.config.approver is None)
            config = exchange.config.with_hooks(watch)
            events = EventStream(exchange.context, config, exchange.turns, **exchange.arguments)
            try:
                async with events:
                    yield events
                    if watch.at_end:  # a reader that leaves at the answer, or at a question, still means to use it
                        await events.result()
            finally:
                with suppress(Exception):  # the reader has had the run's error, or has left before it
                    exchange.result = await events.result()

    def to_json(self) -> str:
        """The conversation, with any pause, for `from_json`."""
        return saved.encode(self.history, self._memory, self.usage, self._paused)

    @classmethod
    def from_json(cls, text: str | bytes, model: str | Model, **settings: Any) -> Self:
        """A saved conversation. `settings` are the constructor's, as tools and hooks are not saved."""
        return cls._restored(saved.decode(text, "the text"), model, settings)

    async def save(self, path: StrPath) -> None:
        """Write `to_json` to a file, whole or not at all."""
        await asyncio.to_thread(saved.write, Path(path), self.to_json())

    @classmethod
    async def load(cls, path: StrPath, model: str | Model, **settings: Any) -> Self:
        """As `from_json`, from a file."""
        return cls._restored(saved.decode(await asyncio.to_thread(Path(path).read_bytes), str(path)), model, settings)

    @classmethod
    def _restored(cls, chat: saved.SavedChat, model: str | Model, settings: dict[str, Any]) -> Self:
        session = cls(model, messages=(), **settings)
        session._messages, session._memory = chat.messages, chat.memory
        session.usage, session._paused = chat.usage, chat.paused
        return session

    async def _answer(
        self, text: Content | None, decisions: Mapping[str, Decision] | None, options: SendOptions
    ) -> str:
        async with self._exchange(text, decisions, options, stream=False) as exchange:
            result = await run_loop(exchange.context, exchange.config, exchange.turns, **exchange.arguments)
            exchange.result = result
        if result.pending:
            names = ", ".join(call.function.name for call in result.pending)
            raise ApprovalNeededError(f"approval is needed for {names}: decide the chat's pending calls with resume")
        return result.answer

    @asynccontextmanager
    async def _exchange(
        self, text: Content | None, decisions: Mapping[str, Decision] | None, options: SendOptions, stream: bool
    ) -> AsyncIterator[_Exchange]:
        """Hold the chat and its model while the block runs the exchange, and then keep what came of it."""
        if (text is None) == (decisions is None):
            raise ConfigError("give a message to send, or else decisions to resume with")
        self._check_ready(resuming=decisions is not None)
        exchange = self._prepare(text, decisions, options, stream)
        self._busy = True
        try:
            async with self:
                yield exchange
        finally:
            self._busy = False
            self._keep(exchange)

    def _check_ready(self, resuming: bool) -> None:
        if self._busy:
            raise ConfigError("this chat is still answering; await that first, or give each conversation its own")
        if self._paused and not resuming:
            raise ConfigError("this chat waits for approval; decide its pending calls with resume first")
        if resuming and not self._paused:
            raise ConfigError("this chat has no pending calls to decide")

    def _prepare(
        self, text: Content | None, decisions: Mapping[str, Decision] | None, options: SendOptions, stream: bool
    ) -> _Exchange:
        refuse_unknown(options, SendOptions.__annotations__)
        changes: dict[str, Any] = {**options, "stream": True} if stream else {**options}
        token, config = changes.pop("token", None) or CancelToken(), self._config
        token.raise_if_cancelled()
        self._dispatcher.use(changes.pop("execute_tool", None) or self._execute_tool, config)
        if parameters := changes.pop("parameters", None):
            hide_credentials(dict(parameters))
        if changes:
            config = config.replace(options=ChatOptions.parse(asdict(config.options) | changes))
        # The loop fills in a paused run's messages once it has accepted the decisions.
        messages = [] if self._paused else list(self._messages)
        context = RunContext(None, self._id, "", {}, messages, self.model, token, logger, state=self._state)
        memory = replace(self._memory)
        if self._paused:
            state = replace(self._paused, messages=self._messages, parameters=parameters or self._paused.parameters)
            return _Exchange(context, config, (), {"state": state, "decisions": decisions, "memory": memory})
        content = _as_content(text)
        context.prompt = text_of(content)
        return _Exchange(context, config, (content,), {"parameters": parameters, "memory": memory})

    def _keep(self, exchange: _Exchange) -> None:
        self.result = result = exchange.result
        messages, self._memory = exchange.context.messages, exchange.arguments["memory"]
        if result is not None:
            self._messages = result.messages
            self._paused = result.state and replace(result.state, messages=())
            if result.usage and not result.state:
                self.usage = result.usage + self.usage
        elif self._paused:
            if messages:  # an approved call may have run, so it must not be offered again
                self._messages, self._paused = _closed(messages), None
        elif (reply := last_reply(messages)) and reply is not last_reply(self._messages):
            self._messages = _closed(messages)  # the run failed after the model had replied


def _closed(messages: Sequence[Message]) -> tuple[Message, ...]:
    """`messages` with a result for every call."""
    calls = unanswered_calls(messages)
    return (*messages, *(ToolMessage(call.id, call.function.name, _INTERRUPTED, is_error=True) for call in calls))


def _as_message(given: Any) -> Message:
    try:
        message: Message = msgspec.convert(map_text(msgspec.to_builtins(given), well_formed), Message)
    except (msgspec.ValidationError, TypeError) as error:
        raise ConfigError(f'a message looks like {{"role": "user", "content": "..."}}: {error}') from None
    return message


def _as_content(given: Any) -> Content:
    message = _as_message(UserMessage(given))
    if not message.content or (isinstance(message.content, str) and message.content.isspace()):
        raise ConfigError("the message is empty")
    return message.content
