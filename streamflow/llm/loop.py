"""The loop: turns are made of steps, and a step is one model call with its tool calls."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any

from msgspec.structs import replace

from streamflow.errors import ConfigError
from streamflow.llm.asking import ask
from streamflow.llm.calls import run_calls
from streamflow.llm.compaction import summarised
from streamflow.llm.config import Decision, LoopConfig, has_system
from streamflow.llm.context import RunContext
from streamflow.llm.emitter import Emitter
from streamflow.llm.errors import LoopError, StepLimitError, describe
from streamflow.llm.events import StepCompleted, StepFailed, StepStarted, TurnEnded, TurnStarted
from streamflow.llm.messages import (
    Content,
    Message,
    SystemMessage,
    ToolMessage,
    UserMessage,
    last_text,
    unanswered_calls,
)
from streamflow.llm.model import Listener, Model
from streamflow.llm.redaction import Redactor
from streamflow.llm.replies import receive
from streamflow.llm.run import Run
from streamflow.llm.state import LoopResult, LoopState, Memory
from streamflow.llm.tools import ToolResult

_DEFAULT = LoopConfig()
_WATCHED = nullcontext()
_NO_DECISIONS: Mapping[str, Decision] = {}
_PAUSES = frozenset(("approval", "tool_calls", "deferred"))
_LIMITS = frozenset(("max_steps", "max_tool_calls"))
_PARTING_SECONDS = 1.0


async def run_loop(
    context: RunContext,
    config: LoopConfig | None = None,
    turns: Sequence[Content] | None = None,
    *,
    parameters: Mapping[str, Any] | None = None,
    state: LoopState | None = None,
    decisions: Mapping[str, Decision] | None = None,
    memory: Memory | None = None,
    listen: Listener | None = None,
    model: Model | None = None,
) -> LoopResult:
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
        state = _restore(context, config, state, turns, decisions or _NO_DECISIONS)
        state.memory = memory or replace(state.memory)
    on_event = config.hooks.on_event
    events = Emitter(on_event, context, state, listen) if on_event else None
    run = Run(context, config, state, listen, events, Redactor(config.redact) if config.redact else None, model)
    try:
        # A pipeline's runner watches the token once for all its rows, which is far cheaper.
        with context.token.scope() if context.config is None else _WATCHED:
            if not resuming:
                await _begin(run, turns)
            stop_reason = await _drive(run, decisions if resuming and decisions else _NO_DECISIONS)
    except Exception as error:
        await _report(run, error)
        raise
    except asyncio.CancelledError as cancellation:
        if run.events:
            with suppress(Exception):  # a listener that fails or is stuck must not keep the task alive
                async with asyncio.timeout(_PARTING_SECONDS):
                    await _close_events(run, cancellation)
        raise
    messages = tuple(context.messages)
    paused = stop_reason in _PAUSES
    if paused:
        state.messages = messages
    return LoopResult(
        messages,
        state.answer,
        stop_reason,
        state.steps,
        state.tool_calls,
        state.invalid_calls,
        state.repairs,
        state.compactions,
        state.usage,
        state.provider_calls,
        run.reply,
        state.memory,
        run.output,
        replace(state, memory=replace(state.memory)) if paused else None,
    )


def _restore(
    context: RunContext,
    config: LoopConfig,
    state: LoopState,
    turns: Sequence[Content] | None,
    decisions: Mapping[str, Decision],
) -> LoopState:
    if turns:
        raise ConfigError("a paused run has its own turns; resume it first, and then send more")
    waiting = {call.id: call.function.name for call in state.pending}
    if waiting.keys() != decisions.keys():
        raise ConfigError(f"decisions must answer exactly the calls {list(waiting)}, not {list(decisions)}")
    for call_id, decision in decisions.items():
        approvable = waiting[call_id] in config.tools_by_name
        if not (isinstance(decision, ToolResult) or (approvable and isinstance(decision, bool))):
            raise ConfigError(f"the decision for {call_id!r} must be {'True, False or ' * approvable}a ToolResult")
    context.messages[:] = state.messages
    return replace(state, messages=(), pending=())


async def _begin(run: Run, turns: Sequence[Content] | None) -> None:
    """Settle what a new run starts from: its transcript, its turns and its system prompt."""
    context, config = run.context, run.config
    messages = context.messages
    is_new = not messages or all(type(message) is SystemMessage for message in messages)
    if config.hooks.before_run:
        memory, covered = run.state.memory, summarised(run)
        await config.hooks.before_run(context)
        if covered and covered != summarised(run):  # the hook has changed what the summary stands for
            memory.summary, memory.summarised = None, 0
        messages = context.messages
    if turns is None:
        turns, context.turns = context.turns or ((context.prompt,) if is_new else ()), ()
    run.state.turns = (turns,) if type(turns) is str else tuple(turns)
    if messages or not run.state.turns:
        _check_continuable(messages, bool(run.state.turns))
    if config.system and not (messages and has_system(messages)):
        messages.insert(0, config.system)
        if config.hooks.on_message:
            await config.hooks.on_message(context, config.system)
    if not run.state.turns:
        await _start_turn(run)


def _check_continuable(messages: Sequence[Message], has_turns: bool) -> None:
    if unanswered_calls(messages):
        raise LoopError("the conversation ends in a tool call with no result; add one", code="bad_conversation")
    if not (has_turns or (messages and isinstance(messages[-1], UserMessage | ToolMessage))):
        raise LoopError("there is nothing to answer: end the conversation with a user message", code="bad_conversation")


async def _start_turn(run: Run) -> None:
    state = run.state
    state.memory.turn += 1
    state.phase, state.answer, state.strikes = "between_steps", "", ()
    if run.events:
        await run.events.emit(TurnStarted)


async def _drive(run: Run, decisions: Mapping[str, Decision]) -> str:
    """Move from phase to phase until the run ends or pauses, and say why it did."""
    state, events = run.state, run.events
    while True:
        ending = None
        if state.phase == "between_turns":
            if state.steps and _out_of_steps(run):
                return "max_steps"
            await _start_turn(run)
            turn, state.turns = state.turns[0], state.turns[1:]
            await run.append(UserMessage(turn))
        if state.phase == "between_steps":
            if state.steps and _out_of_steps(run):
                ending = "max_steps"
            else:
                run.context.token.raise_if_cancelled()
                state.steps += 1
                state.phase = "request"
                if events:
                    await events.emit(StepStarted)
        if state.phase == "request":
            reply = await ask(run)
            if reply is None:
                return "deferred"
            ending = await receive(run, reply)
            if state.calls:
                state.phase = "calls"
            else:
                state.phase = "between_steps"
                if events:
                    await events.emit(StepCompleted, reply.stop_reason, reply.text, reply.usage)
        if state.phase == "calls":
            if pause := await run_calls(run, decisions):
                return pause
            decisions, state.phase = _NO_DECISIONS, "between_steps"
            if events:
                await events.emit(StepCompleted, "tool_calls", last_text(run.context.messages), state.step_usage)
        if ending:
            state.phase = "between_turns"
            if events:
                await events.emit(TurnEnded, ending)
            if ending != "stop":
                state.stop_reason = ending  # a later turn does not hide that this one was cut short
            if not state.turns or ending in _LIMITS:
                return state.stop_reason


def _out_of_steps(run: Run) -> bool:
    limit = run.config.options.max_steps
    if run.state.steps < limit:
        return False
    if run.config.lenient:
        return True
    raise StepLimitError(f"no final answer after {limit} steps; raise max_steps", details={"limit": limit})


async def _report(run: Run, error: Exception) -> None:
    if isinstance(error, LoopError):
        error.usage = run.state.usage
    try:
        await _close_events(run, error)
    finally:
        if run.config.hooks.on_error:
            await run.config.hooks.on_error(run.context, error)


async def _close_events(run: Run, error: BaseException) -> None:
    if run.events and run.state.phase in ("request", "calls"):
        await run.events.emit(StepFailed, *describe(error))
    if run.events and run.state.phase != "between_turns":
        await run.events.emit(TurnEnded, "error")
