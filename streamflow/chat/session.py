"""`ChatSession`: one conversation, a message at a time, and its saved form."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack
from itertools import takewhile
from pathlib import Path
from typing import Any, Generic, Literal, Self, TypedDict, Unpack

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from streamflow.atomic import StrPath, atomic_write
from streamflow.chat.dispatch import Dispatcher, ExecuteTool
from streamflow.errors import AbortedError, ConfigError, StreamflowError
from streamflow.flow import CancelToken
from streamflow.flow.contexts import asynccontextmanager
from streamflow.keywords import ChatKeywords, LoopKeywords
from streamflow.llm.config import Approver, Decision, HookObjects, LoopConfig, has_system
from streamflow.llm.context import RunContext
from streamflow.llm.events import Event
from streamflow.llm.loop import run_loop
from streamflow.llm.messages import (
    AssistantMessage,
    Content,
    ContentLike,
    Message,
    MessageLike,
    ToolCall,
    ToolMessage,
    as_content,
    as_messages,
    last_reply,
    text_of,
    unanswered_calls,
    well_formed,
    with_system,
)
from streamflow.llm.model import Model, Output, OutputShape
from streamflow.llm.options import ChatOptions
from streamflow.llm.redaction import Redact
from streamflow.llm.resource import Resource, logger
from streamflow.llm.state import LoopResult, LoopState, Memory
from streamflow.llm.stream import EventStream, RunKeywords
from streamflow.llm.tools import ToolLike
from streamflow.llm.usage import Usage
from streamflow.masking import hide_credentials
from streamflow.options import refuse_unknown
from streamflow.providers.factory import get_model

VERSION = 1

_INTERRUPTED = "This call was interrupted. It may or may not have taken effect."


class _Header(Struct, frozen=True):
    format: Literal["streamflow.chat"]
    version: int


class SavedChat(_Header, frozen=True, omit_defaults=True):
    """No code, model or key is saved, so a file cannot choose what runs or where the conversation is sent.

    `paused` is the run that waits for approval, without its transcript, which is `messages`.
    """

    messages: tuple[Message, ...]
    memory: Memory
    usage: Usage | None = None
    paused: LoopState | None = None


def _decode(data: str | bytes, source: str) -> SavedChat:
    try:
        if (version := msgspec.json.decode(data, type=_Header).version) == VERSION:
            return msgspec.json.decode(data, type=SavedChat)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ConfigError(f"{source} is not a saved chat: {error}") from None
    raise ConfigError(f"{source} is a chat of version {version}, and this streamflow reads {VERSION}; upgrade it")


def _write(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


class ApprovalNeededError(StreamflowError):
    """There is no answer yet: the chat has paused until `resume` decides its `pending` calls."""

    code = "approval_needed"


class SendOptions(TypedDict, total=False):
    """What one call may set for itself alone."""

    token: CancelToken | None
    parameters: Mapping[str, Any] | None
    execute_tool: ExecuteTool | None
    max_tokens: int
    temperature: float
    top_p: float
    max_steps: int
    max_tool_calls: int


class SessionKeywords(LoopKeywords, total=False):
    """The constructor's settings, which a saved chat does not hold."""

    tools: Iterable[ToolLike | Mapping[str, Any]]
    hooks: HookObjects
    approver: Approver | None
    redact: Redact | None
    execute_tool: ExecuteTool | None


class _Exchange(Struct, frozen=True):
    """One run of the loop, on a copy of the conversation and of its memory."""

    context: RunContext
    config: LoopConfig
    turns: tuple[Content, ...]
    memory: Memory
    arguments: RunKeywords


class _ChatStream(EventStream[Output]):
    """Also knows what its reader has seen."""

    def __init__(self, exchange: _Exchange) -> None:
        super().__init__(exchange.context, exchange.config, exchange.turns, **exchange.arguments)
        self._context = exchange.context
        self._may_pause = exchange.config.approver is None
        self.at_end = False
        """Whether the run has nothing left to do but return."""
        self._shown: list[str] = []
        """The text that has been read of a reply which is not in the transcript yet."""

    async def __anext__(self) -> Event:
        event = await super().__anext__()
        if event.type == "text.delta":
            self._shown.append(event.text)
        elif event.type in ("step.started", "step.retried"):
            self._shown.clear()
        return event

    async def outcome(self) -> LoopResult[Output] | None:
        """The result of a run that is over, if it has one. If it was stopped, the text that was read is kept."""
        shown = "".join(self._shown)
        try:
            return await self.result()
        except Exception as error:  # the reader has had it, or has left before it
            if isinstance(error, AbortedError) and shown.strip():
                self._context.messages.append(AssistantMessage(shown))
            return None

    def on_message(self, context: RunContext, message: Message) -> None:
        self._shown.clear()

    async def on_event(self, context: RunContext, event: Event) -> None:
        ended = event.type == "turn.ended" and event.stop_reason != "error"
        self.at_end = ended or (self._may_pause and event.type == "input.requested")
        await super().on_event(context, event)


class ChatSession(Resource, Generic[Output]):
    """A conversation that takes one message at a time. Entering it keeps its model open between them.

    If a send fails before the model has replied, the history is as before. After that it keeps what was said and done,
    and each call that has no result is marked as interrupted. Inside a job's row, its calls count as that row's.
    """

    def __init__(
        self,
        model: str | Model,
        system: str | None = None,
        tools: Iterable[ToolLike | Mapping[str, Any]] = (),
        messages: Iterable[MessageLike] = (),
        *,
        hooks: HookObjects = (),
        output_schema: OutputShape[Output] | None = None,
        approver: Approver | None = None,
        redact: Redact | None = None,
        execute_tool: ExecuteTool | None = None,
        **options: Unpack[ChatKeywords],
    ) -> None:
        self.model = get_model(model)
        self.result: LoopResult[Output] | None = None
        """The last send's stop reason, counts, usage and structured output."""
        self.usage: Usage | None = None
        """The sum over the sends that ended in an answer."""
        self._dispatcher, self._execute_tool = Dispatcher(tools), execute_tool
        self._config: LoopConfig[Output] = LoopConfig(
            ChatOptions.parse({"system": well_formed(system) if isinstance(system, str) else system, **options}),
            tools=self._dispatcher.tools,
            hooks=hooks,
            output_schema=output_schema,
            approver=approver,
            redact=redact,
            preset="chat",
        )
        self._messages = tuple(as_messages(messages))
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

    def append(self, message: MessageLike) -> None:
        """Add a message to the history, and send nothing."""
        self._check_ready(None)
        self._messages += tuple(as_messages([message], self._messages))

    async def send(self, text: ContentLike, **options: Unpack[SendOptions]) -> str:
        """The answer to `text`. Raises `ApprovalNeededError` if a call needs approval and there is no approver."""
        return await self._answer(self._begin(text, None, options, stream=False))

    async def resume(self, decisions: Mapping[str, Decision] | None = None, **options: Unpack[SendOptions]) -> str:
        """Go on to an answer as `send` does, with a decision for the id of each `pending` call.

        After a failure that followed tool calls, it asks the model again with their results. No tool runs twice.
        """
        return await self._answer(self._begin(None, decisions or {}, options, stream=False))

    @asynccontextmanager
    async def stream(
        self,
        text: ContentLike | None = None,
        *,
        decisions: Mapping[str, Decision] | None = None,
        **options: Unpack[SendOptions],
    ) -> AsyncIterator[EventStream[Output]]:
        """`send`, or with `decisions` `resume`, as events: `async with chat.stream(text) as events`.

        The run waits for its reader. Leaving the block stops it, and updates `history`, `pending` and `result`.
        A reply that is stopped midway stays in the history as far as it was read.
        """
        exchange = self._begin(text, decisions, options, stream=True)
        events: _ChatStream[Output] = _ChatStream(exchange)
        result = None
        try:
            async with self.model:
                try:
                    async with events:
                        yield events
                        if events.at_end:  # a reader that leaves at the answer or at a question still means to use it
                            await events.result()
                finally:
                    result = await events.outcome()
        finally:
            self._end(exchange, result)

    def to_json(self) -> str:
        """The conversation, with any pause, for `from_json`."""
        chat = SavedChat("streamflow.chat", VERSION, self.history, self._memory, self.usage, self._paused)
        return msgspec.json.format(msgspec.json.encode(chat)).decode() + "\n"

    @classmethod
    def from_json(
        cls,
        text: str | bytes,
        model: str | Model,
        *,
        output_schema: OutputShape[Output] | None = None,
        **settings: Unpack[SessionKeywords],
    ) -> Self:
        """A saved conversation. Tools and hooks are not saved, so give them again. `system` replaces the saved one."""
        session = cls(model, messages=(), output_schema=output_schema, **settings)
        session._restore(_decode(text, "the text"))
        return session

    async def save(self, path: StrPath) -> None:
        """Write `to_json` to a file, whole or not at all."""
        await asyncio.to_thread(_write, Path(path), self.to_json())

    @classmethod
    async def load(
        cls,
        path: StrPath,
        model: str | Model,
        *,
        output_schema: OutputShape[Output] | None = None,
        **settings: Unpack[SessionKeywords],
    ) -> Self:
        """As `from_json`, from a file."""
        session = cls(model, messages=(), output_schema=output_schema, **settings)
        session._restore(_decode(await asyncio.to_thread(Path(path).read_bytes), str(path)))
        return session

    def _restore(self, chat: SavedChat) -> None:
        system = self._config.options.system
        self._messages = tuple(with_system(chat.messages, system)) if system else chat.messages
        self._memory, self.usage, self._paused = chat.memory, chat.usage, chat.paused

    async def _answer(self, exchange: _Exchange) -> str:
        result = None
        try:
            async with self.model:
                result = await run_loop(exchange.context, exchange.config, exchange.turns, **exchange.arguments)
        finally:
            self._end(exchange, result)
        if result.pending:
            names = ", ".join(call.function.name for call in result.pending)
            raise ApprovalNeededError(f"approval is needed for {names}: decide the chat's pending calls with resume")
        return result.answer

    def _check_ready(self, decisions: Mapping[str, Decision] | None) -> None:
        """Raise unless the chat can take a message now or, given `decisions`, can be resumed with them."""
        if self._busy:
            raise ConfigError("this chat is still answering; await that first, or give each conversation its own")
        if self._paused and decisions is None:
            raise ConfigError("this chat waits for approval; decide its pending calls with resume first")
        if decisions is not None and not self._paused:
            # The same decisions may come again, from a caller that retries a failed resume.
            turn = list(takewhile(lambda message: message.role != "user", reversed(self._messages)))
            answered = {message.tool_call_id for message in turn if message.role == "tool"}
            if not self._messages or (turn and turn[0].role != "tool") or decisions.keys() - answered:
                raise ConfigError("this chat has no pending calls to decide, and no failed step to try again")

    def _begin(
        self, text: ContentLike | None, decisions: Mapping[str, Decision] | None, options: SendOptions, stream: bool
    ) -> _Exchange:
        """Check a send or a resume, and hold the chat for it until `_end`."""
        if (text is None) == (decisions is None):
            raise ConfigError("give a message to send, or else decisions to resume with")
        self._check_ready(decisions)
        refuse_unknown(options, SendOptions.__optional_keys__)
        changes: dict[str, Any] = {**options, "stream": True} if stream else {**options}
        given, config = changes.pop("token", None), self._config
        token = given or CancelToken()
        # A token that no caller, hook or tool can reach is never cancelled, so the loop need not watch it.
        watched = None if given or config.reads_context else token
        token.raise_if_cancelled()
        self._dispatcher.use(changes.pop("execute_tool", None) or self._execute_tool, config)
        if parameters := changes.pop("parameters", None):
            hide_credentials(dict(parameters))
        if changes:
            config = config.replace(options=ChatOptions.parse(asdict(config.options) | changes))
        turns = () if text is None else (_not_empty(as_content(text)),)
        memory = replace(self._memory)
        arguments: RunKeywords = {"parameters": parameters, "memory": memory}
        if self._paused:
            state = replace(self._paused, messages=self._messages, parameters=parameters or self._paused.parameters)
            arguments = {"state": state, "decisions": decisions, "memory": memory}
        # The loop fills in a paused run's messages once it has accepted the decisions.
        messages = [] if self._paused else list(self._messages)
        prompt = text_of(turns[0]) if turns else ""
        context = RunContext(
            None, self._id, prompt, {}, messages, self.model, token, logger, state=self._state, watched=watched
        )
        self._busy = True
        return _Exchange(context, config, turns, memory, arguments)

    def _end(self, exchange: _Exchange, result: LoopResult[Output] | None) -> None:
        """Keep what came of an exchange. With no `result`, it failed or was stopped."""
        self._busy, self.result, self._memory = False, result, exchange.memory
        messages = exchange.context.messages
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


def _not_empty(content: Content) -> Content:
    if not content or (isinstance(content, str) and content.isspace()):
        raise ConfigError("the message is empty")
    return content
