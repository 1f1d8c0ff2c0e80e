"""The loop: a run is made of turns, a turn of steps, and a step is one model call with its tool calls.

    between_turns -> between_steps -> request -> calls
          ^               |  ^           |         |
          +---------------+  +-----------+---------+

What always holds:
- All that a run must remember is in its `LoopState`, so it can pause in `request` (the model deferred) or in `calls` (a
  call waits for a decision) and go on in another process, repeating no hook and no tool.
- The transcript only grows. Compaction, `prepare_step` and redaction change what is sent, never what is kept.
- No call of a reply runs unless the reply is whole and all its calls fit the limit.
- Each step and turn that was announced is closed by an event, however the run ends.
"""

import asyncio
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from msgspec import UNSET
from msgspec.structs import astuple, replace

from streamflow.errors import ConfigError
from streamflow.flow import CancelToken
from streamflow.flow.threads import without_blocking
from streamflow.llm import errors, events, repairs
from streamflow.llm.answers import call_in_text
from streamflow.llm.compaction import Compactor, summarised, with_summary
from streamflow.llm.config import Decision, LoopConfig, has_system, resolved
from streamflow.llm.context import RunContext
from streamflow.llm.errors import ContextOverflowError, LoopError, UnsupportedToolError, describe
from streamflow.llm.messages import (
    AssistantMessage,
    Content,
    Message,
    SystemMessage,
    ToolMessage,
    UserMessage,
    last_text,
    text_of,
    unanswered_calls,
)
from streamflow.llm.model import Generation, Listener, ManagedModel, Model, Output, Reply, Request
from streamflow.llm.options import LoopOptions
from streamflow.llm.redaction import Redactor
from streamflow.llm.request import RequestOverrides, checked_calls, refused_tools, unfinished_error, without_tools
from streamflow.llm.resource import logger
from streamflow.llm.schema import MismatchError
from streamflow.llm.state import Deferred, LoopResult, LoopState, Memory
from streamflow.llm.tool_calls import ToolCalls, check_decisions

_DEFAULT: LoopConfig = LoopConfig()
_NO_OUTPUT: tuple[Any, Any] = UNSET, UNSET
_NO_DECISIONS: Mapping[str, Decision] = {}
_LIMITS = frozenset(("max_steps", "max_tool_calls"))
_WHOLE = frozenset(("stop", "tool_calls", "pause"))
_TRUNCATED = frozenset(("length", "incomplete"))
_PARTING_SECONDS = 1.0
_LONG_ANSWER = 20_000  # characters; checking more, with a problem in every value, would hold up other runs


async def run_loop(
    context: RunContext,
    config: LoopConfig[Output] | None = None,
    turns: Sequence[Content] | None = None,
    *,
    parameters: Mapping[str, Any] | None = None,
    state: LoopState | None = None,
    decisions: Mapping[str, Decision] | None = None,
    memory: Memory | None = None,
    listen: Listener | None = None,
    model: Model | None = None,
) -> LoopResult[Output]:
    """Send each of `turns` and see it answered, appending to `context.messages`. The model must be open.

    `config` and `turns` default to the context's. With no turns there either, a new conversation sends
    `context.prompt`, and any other is answered as it stands. `parameters` override the config's. `listen` hears each
    step's model call. To resume, give a paused result's `state` and one of `decisions` for each pending call's id; the
    state's transcript replaces `context.messages`. `memory` is updated in place, even by a run that fails. `model`
    answers the run's own requests in place of `context.model`, which hooks and tools still see.

    Cancelling `context.token` raises `AbortedError` at once. After any exception the transcript is as far as it got,
    so its last calls may lack results.
    """
    config = config or context.config or _DEFAULT
    resuming = state is not None
    if state is None:
        if context.sample and type(seed := (parameters or {}).get("seed", config.parameters.get("seed"))) is int:
            parameters = {**(parameters or {}), "seed": seed + context.sample}
        state = LoopState(1, memory or Memory(), (), dict(parameters) if parameters else None)
    else:
        if turns:
            raise ConfigError("a paused run has its own turns; resume it first, and then send more")
        check_decisions(config, state.pending, decisions or _NO_DECISIONS)
        context.messages[:] = state.messages
        state = replace(state, messages=(), pending=(), memory=memory or replace(state.memory))
    run = _Run(context, config, state, listen, model)
    try:
        if context.token is context.watched:
            return await run.drive(resuming, turns, decisions)
        with context.token.scope():
            return await run.drive(resuming, turns, decisions)
    except Exception as error:
        await run.report(error)
        raise
    except asyncio.CancelledError as cancellation:
        await run.report_cancelled(cancellation)
        raise


class _Run:
    """One call of `run_loop`. `_events` is None when nobody listens."""

    __slots__ = ("_config", "_context", "_events", "_listen", "_model", "_output", "_redactor", "_reply", "_state")

    def __init__(
        self, context: RunContext, config: LoopConfig, state: LoopState, listen: Listener | None, model: Model | None
    ) -> None:
        self._context, self._config, self._state, self._listen, self._model = context, config, state, listen, model
        on_event = config.hooks.on_event
        self._events = events.Emitter(on_event, context, state, listen) if on_event else None
        self._redactor = Redactor(config.redact) if config.redact else None
        self._reply: Reply | None = None
        self._output = _NO_OUTPUT

    async def _begin(self, turns: Sequence[Content] | None) -> None:
        """Settle what a new run starts from: its transcript, its turns and its system prompt."""
        context, config, state = self._context, self._config, self._state
        messages = context.messages
        is_new = not messages or all(type(message) is SystemMessage for message in messages)
        if config.hooks.before_run:
            covered = summarised(messages, state.memory)
            await config.hooks.before_run(context)
            messages = context.messages
            if covered and covered != summarised(messages, state.memory):
                state.memory.set_summary(None, 0)  # the hook has changed what it stands for
        if turns is None:
            turns = context.take_turns() or ((context.prompt,) if is_new else ())
        state.queue_turns((turns,) if type(turns) is str else tuple(turns))
        if config.options.max_steps:
            config.check_turns(len(state.turns))
        if messages or not state.turns:
            _check_continuable(messages, bool(state.turns))
        if config.system and not (messages and has_system(messages)):
            messages.insert(0, config.system)
            if config.hooks.on_message:
                await config.hooks.on_message(context, config.system)
        if not state.turns:
            state.start_turn()
            if self._events:
                await self._events.emit(events.TurnStarted)

    async def drive(
        self, resuming: bool, turns: Sequence[Content] | None, decisions: Mapping[str, Decision] | None
    ) -> LoopResult:
        """Move from phase to phase until the run ends or pauses."""
        context, state, emitter = self._context, self._state, self._events
        if not resuming:
            decisions = None
            await self._begin(turns)
        while True:
            ending = None
            if state.phase == "between_turns":
                if state.steps and self._out_of_steps():
                    return self._result("max_steps")
                turn = state.start_turn()
                assert turn is not None
                if emitter:
                    await emitter.emit(events.TurnStarted)
                await self._append(UserMessage(turn))
            if state.phase == "between_steps":
                if state.steps and self._out_of_steps():
                    ending = "max_steps"
                else:
                    context.token.raise_if_cancelled()
                    state.start_step()
                    if emitter:
                        await emitter.emit(events.StepStarted)
            if state.phase == "request":
                try:
                    reply = await self._ask()
                except Deferred:
                    return self._result("deferred", paused=True)
                ending = await self._receive(reply)
                state.end_request()
                if emitter and not state.calls:
                    await emitter.emit(events.StepCompleted, reply.stop_reason, reply.text, reply.usage, reply.replayed)
            if state.phase == "calls":
                if pause := await self._tool_calls().run(decisions or _NO_DECISIONS):
                    return self._result(pause, paused=True)
                decisions = None
                if emitter:
                    text, replayed = last_text(context.messages), self._reply is not None and self._reply.replayed
                    await emitter.emit(events.StepCompleted, "tool_calls", text, state.step_usage, replayed)
            if ending:
                state.end_turn(ending)
                if emitter:
                    await emitter.emit(events.TurnEnded, ending)
                if not state.turns or ending in _LIMITS:
                    return self._result(state.stop_reason)

    def _out_of_steps(self) -> bool:
        limit = self._state.step_limit(self._config.options.max_steps)
        if self._state.steps < limit:
            return False
        if self._config.lenient:
            return True
        raise errors.StepLimitError(f"no final answer after {limit} steps; raise max_steps", details={"limit": limit})

    def _result(self, stop_reason: str, paused: bool = False) -> LoopResult:
        return self._state.result(tuple(self._context.messages), stop_reason, self._reply, self._output, paused)

    async def _append(self, message: Message) -> None:
        self._context.messages.append(message)
        if on_message := self._config.hooks.on_message:
            await on_message(self._context, message)

    def _tool_calls(self) -> ToolCalls:
        return ToolCalls(self._context, self._config, self._state, self._events, self._append)

    def _compactor(self) -> Compactor:
        return Compactor(self._context, self._config, self._state, self._events, self._redactor, self._model)

    # The request

    async def _ask(self) -> Reply:
        """Make the step's model call, and make it again in a form that avoids a refusal, if there is one."""
        config, state, emitter = self._config, self._state, self._events
        compactor = self._compactor() if config.options.compact else None
        while True:
            request = self._draft()
            if compactor and state.overrides is None and (state.compact_to or compactor.plan(request)):
                await compactor.compact()
                request = self._draft()
            if config.hooks.prepare_step:
                request = await self._prepared(request)
            if state.memory.unsupported:
                request = without_tools(request, state.memory.unsupported)
            if self._redactor:
                request = self._redactor.request(request)
            model = self._model or self._context.model
            try:
                reply = await (emitter.complete(model, request) if emitter else model.complete(request, self._listen))
            except Deferred:
                state.fix_request(state.overrides or RequestOverrides())
                raise
            except (ContextOverflowError, UnsupportedToolError) as error:
                if not self._recover(request, error, compactor):
                    raise
                if emitter:
                    await emitter.emit(events.StepRetried, *describe(error), 0.0)
                continue
            if compactor:
                compactor.calibrate(request, reply)
            return checked_calls(reply, request) if reply.message.tool_calls else reply

    def _draft(self) -> Request:
        state, messages = self._state, self._context.messages
        sent = messages if state.memory.summary is None else with_summary(messages, state.memory)
        return self._config.request(sent, bool(state.turns), state.parameters)

    async def _prepared(self, draft: Request) -> Request:
        """The request as `prepare_step` wants it. The hook is asked once, whatever pauses or retries follow."""
        state, prepare_step = self._state, self._config.hooks.prepare_step
        if state.overrides is not None:
            request = state.overrides.apply(draft)
        else:
            assert prepare_step
            request = await prepare_step(self._context, replace(draft, parameters=dict(draft.parameters)))
            state.fix_request(RequestOverrides.between(draft, request))
        state.offer(request.tools, self._config.tool_names)
        return request

    def _recover(self, request: Request, error: errors.ProviderError, compactor: Compactor | None) -> bool:
        """Arrange for the next request to avoid `error`, and say whether it can."""
        if isinstance(error, ContextOverflowError):
            self._state.fix_request(None)
            return compactor is not None and compactor.plan(self._draft(), overflowed=True)
        refused = refused_tools(request, str(error))
        self._state.memory.mark_unsupported(refused)
        return bool(refused)

    # The reply

    async def _receive(self, reply: Reply) -> str | None:
        """Take a reply into the transcript. Returns the turn's stop reason, or None if the turn goes on."""
        config, message = self._config, reply.message
        self._reply = reply
        spoke = self._state.take_reply(reply)
        if reply.stop_reason not in _WHOLE:
            return await self._cut_short(reply, spoke)
        if not (spoke or message.tool_calls or reply.stop_reason == "pause"):
            await self._drop_empty(message)
            return None
        await self._append(message)
        if message.tool_calls:
            return await self._admit_calls(message)
        if reply.stop_reason == "pause":
            return None
        if (config.tool_names or config.output or config.check) and not await self._acceptable(self._state.answer):
            return None
        return "stop"

    async def _drop_empty(self, message: AssistantMessage) -> None:
        """Ask once more without the reply, as providers refuse a conversation that holds an empty message."""
        error = errors.EmptyAnswerError(f"the model gave {'only reasoning' if message.thinking else 'no answer'}")
        try:
            self._state.repair(error, min(1, self._config.options.max_repairs))
        except errors.EmptyAnswerError:
            if not self._config.lenient:
                await self._append(message)
            raise

    async def _admit_calls(self, message: AssistantMessage) -> str | None:
        """Queue the calls to be run next, unless they would pass the limit."""
        state, limit = self._state, self._state.call_limit(self._config.options.max_tool_calls)
        if state.tool_calls + len(message.tool_calls) <= limit:
            state.queue_calls(message.tool_calls)
            return None
        if not self._config.lenient:
            why = f"more than {limit} tool calls; raise max_tool_calls"
            raise errors.ToolCallLimitError(why, details={"limit": limit})
        await self._tool_calls().decline(message.tool_calls, "the limit on tool calls was reached")
        return "max_tool_calls"

    async def _cut_short(self, reply: Reply, spoke: bool) -> str:
        """Keep what the reply said and return its stop reason, if the settings allow that. Otherwise raise."""
        config, message, reason = self._config, reply.message, reply.stop_reason
        if config.lenient or (reason in _TRUNCATED and config.options.allow_truncated and spoke):
            if spoke:  # calls that will never have results would spoil the conversation
                await self._append(replace(message, tool_calls=(), opaque=None) if message.tool_calls else message)
            if config.lenient or self._state.turns or not await self._problems(self._state.answer):
                return reason
        else:
            await self._append(message)
        raise unfinished_error(reply, can_keep=spoke and not config.options.allow_truncated)

    async def _acceptable(self, text: str) -> bool:
        """Whether the answer stands. If not, the model has been told why."""
        config, state = self._config, self._state
        problems: Sequence[str]
        error: LoopError
        if config.tool_names and not config.output and (name := call_in_text(text, config.tool_names)):
            problems, advice = ["the call was written as text, so it did not run"], repairs.CALL_PROPERLY
            state.count_invalid_call()
            error, allowed = errors.InvalidToolCallError(f"the model's call to {name!r}", problems), config.call_repairs
        elif not state.turns and (problems := await self._problems(text)):
            advice = repairs.CORRECT_JSON if config.output else repairs.CORRECT_ANSWER
            error, allowed = errors.InvalidAnswerError("the answer", problems), config.options.max_repairs
        else:
            return True
        state.repair(error, allowed)
        await self._append(UserMessage(repairs.complaint(error.details["problems"], advice)))
        return False

    async def _problems(self, text: str) -> Sequence[str]:
        """All that is wrong with the final answer. If nothing is, its value becomes the run's output."""
        output, check = self._config.output, self._config.check
        read = _NO_OUTPUT
        try:
            if output:
                read = output.read(text) if len(text) < _LONG_ANSWER else await without_blocking(output.read, text)
        except MismatchError as mismatch:
            return mismatch.problems
        if check and (problems := await resolved(check(self._context, read[0] if output else text))):
            return [problems] if isinstance(problems, str) else list(problems)
        self._output = read
        return ()

    # Failure

    async def report(self, error: Exception) -> None:
        if isinstance(error, LoopError):
            error.set_usage(self._state.usage)
        try:
            await self._close_events(error)
        finally:
            if on_error := self._config.hooks.on_error:
                await on_error(self._context, error)

    async def report_cancelled(self, cancellation: asyncio.CancelledError) -> None:
        if self._events:
            with suppress(Exception):  # a listener that fails or is stuck must not keep the task alive
                async with asyncio.timeout(_PARTING_SECONDS):
                    await self._close_events(cancellation)

    async def _close_events(self, error: BaseException) -> None:
        if self._events and self._state.phase in ("request", "calls"):
            await self._events.emit(events.StepFailed, *describe(error))
        if self._events and self._state.phase != "between_turns":
            await self._events.emit(events.TurnEnded, "error")


def _check_continuable(messages: Sequence[Message], has_turns: bool) -> None:
    if unanswered_calls(messages):
        raise LoopError("the conversation ends in a tool call with no result; add one", code="bad_conversation")
    if not (has_turns or (messages and isinstance(messages[-1], UserMessage | ToolMessage))):
        raise LoopError("there is nothing to answer: end the conversation with a user message", code="bad_conversation")


async def generate_in_loop(
    model: ManagedModel, messages: Sequence[Message], tools: Iterable[Any], output_schema: Any, options: LoopOptions
) -> Generation[Any]:
    """`model.generate` with tools, a schema or the loop's options: one run in its own context, on an open model."""
    config = LoopConfig(options, tools=tools, output_schema=output_schema)
    if config.needs_approver:
        raise ConfigError("a tool needs approval, which generate cannot ask for: use a ChatSession with an approver")
    prompt = text_of(messages[-1].content)
    context = RunContext(None, secrets.token_hex(8), prompt, {}, list(messages), model, CancelToken(), logger)
    result = await run_loop(context, config, ())
    assert result.reply is not None
    reply = replace(result.reply, usage=result.usage, provider_calls=result.provider_calls)
    return Generation(*astuple(reply), messages=result.messages, output=result.output, instance=result.instance)
