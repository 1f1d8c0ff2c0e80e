"""The tool calls of one step: checked, approved, run, and answered in the order of the reply."""

import asyncio
import json
from collections.abc import Mapping, Sequence
from functools import partial
from os import PathLike, fspath
from typing import Any, Literal

import msgspec
from msgspec import Struct

from streamflow.errors import ConfigError
from streamflow.llm.config import Decision
from streamflow.llm.emitter import describe, well_formed
from streamflow.llm.events import ActionResult, ActionsRequested, CallInvalid, InputRequested
from streamflow.llm.failures import EmptyAnswerError, InvalidToolCallError
from streamflow.llm.hooks import resolved
from streamflow.llm.messages import ToolCall, ToolMessage
from streamflow.llm.run import Run, feedback
from streamflow.llm.schema import MismatchError, parse_json
from streamflow.llm.tools import Call, Tool, ToolError, ToolResult, call_in_thread, is_async

Pause = Literal["approval", "tool_calls"]

_DENIED = ToolResult("The user denied this call, so it was not run.", is_error=True)


class _Action(Struct):
    """A call on its way to a result. `arguments` is None if no hook may see them."""

    call: ToolCall
    tool: Tool | None = None
    arguments: dict[str, Any] | None = None
    bound: dict[str, Any] | None = None
    problems: Sequence[str] = ()
    given: ToolResult | None = None
    waits_for: Pause | None = None
    rejected: bool = False
    announced: bool = False


async def run_calls(run: Run, decisions: Mapping[str, Decision]) -> Pause | None:
    """Answer `state.calls`, or say why the run must pause. No call overtakes one that waits for approval."""
    config, state = run.config, run.state
    actions = ready = [_examine(run, call) for call in state.calls]
    config.tools_running += 1
    try:
        if config.may_pause:
            ready = await _clear(run, actions, decisions)
        if run.events:
            await _announce(run, [action for action in ready if not action.problems])
        if config.options.parallel_tools and len(ready) > 1:
            await _perform_together(run, ready)
        else:
            for action in ready:
                await _settle(run, action, await _perform(run, action))
    except (Exception, asyncio.CancelledError) as error:
        if run.events:
            _abandon(run, ready, error)
        raise
    finally:
        config.tools_running -= 1
    if len(ready) < len(actions):
        return await _pause(run, [action for action in actions if not any(action is done for done in ready)])
    if state.strikes:
        run.forgive(EmptyAnswerError, *(() if state.struck else (InvalidToolCallError,)))
    state.calls, state.struck = (), False
    return None


async def decline_calls(run: Run, reason: str) -> None:
    """Answer `state.calls` without running them, so that the conversation can go on later."""
    for call in run.state.calls:
        action = _examine(run, call)
        action.rejected = True
        if action.problems:
            action.arguments = None
        await _settle(run, action, ToolResult(reason, is_error=True))
    run.state.calls = ()


def _examine(run: Run, call: ToolCall) -> _Action:
    config, name = run.config, call.function.name
    offered = config.tool_names if run.state.offered is None else run.state.offered
    tool = config.tools_by_name.get(name) if name in offered else None
    action = _Action(call, tool)
    if tool is None and name in offered and any(name == spec.name for spec in config.client_tools):
        action.waits_for = "tool_calls"
        return action
    try:
        action.arguments = _arguments(call)
        if tool is not None:
            action.bound = tool.bind(action.arguments)
    except MismatchError as mismatch:
        action.problems = mismatch.problems
    if tool is None:
        known = f"the tools are {', '.join(sorted(offered))}" if offered else "there are no tools"
        action.problems = [f"there is no tool named {name!r}; {known}", *action.problems]
    # A hook may do a tool's work, so it must not see a call that was withheld or has missed its approval.
    if action.problems and (name in config.tools_by_name if tool is None else tool.approval != "never"):
        action.arguments = None
    return action


def _arguments(call: ToolCall) -> dict[str, Any]:
    arguments = parse_json(call.function.arguments.strip() or "{}", "arguments")
    if type(arguments) is not dict:
        raise MismatchError("arguments must be a JSON object")
    return arguments


def _parsed(call: ToolCall) -> Call:
    """With arguments of its own, which the tool cannot change later."""
    return Call(call.id, call.function.name, _arguments(call))


async def _clear(run: Run, actions: list[_Action], decisions: Mapping[str, Decision]) -> list[_Action]:
    """Apply or ask for the decisions that calls need, and return the actions that can go ahead now."""
    ready, blocked = [], False
    for action in actions:
        if action.call.id in decisions:
            _decide(run, action, decisions[action.call.id])
        elif await _needs_approval(run, action):
            action.waits_for = "approval"
            if approver := run.config.approver:
                if run.events:
                    await run.events.emit(InputRequested, "approval", (action.call,))
                ask = partial(approver, run.context, _parsed(action.call))
                _decide(run, action, await (resolved(ask()) if is_async(approver) else call_in_thread(ask)))
        blocked = blocked or action.waits_for == "approval"
        if not (blocked or action.waits_for):
            ready.append(action)
    return ready


async def _needs_approval(run: Run, action: _Action) -> bool:
    if action.tool is None or action.problems:
        return False
    approval = action.tool.approval
    if callable(approval):
        return bool(await resolved(approval(_arguments(action.call))))
    return approval == "always" or (approval == "once" and action.tool.name not in run.state.memory.approved)


def _decide(run: Run, action: _Action, decision: Decision) -> None:
    memory, tool = run.state.memory, action.tool
    if not isinstance(decision, bool | ToolResult):
        raise ConfigError(f"an approver must return True, False or a ToolResult, not {type(decision).__name__}")
    if decision is not True:
        action.given, action.rejected = decision or _DENIED, action.waits_for != "tool_calls"
    elif tool is not None and tool.approval == "once" and tool.name not in memory.approved:
        memory.approved += (tool.name,)
    action.waits_for = None


async def _pause(run: Run, left: list[_Action]) -> Pause:
    reason: Pause = "approval" if any(action.waits_for == "approval" for action in left) else "tool_calls"
    state = run.state
    state.calls = tuple(action.call for action in left)
    state.pending = tuple(action.call for action in left if action.waits_for == reason)
    if run.events:
        await run.events.emit(InputRequested, reason, state.pending)
    return reason


async def _perform(run: Run, action: _Action) -> ToolResult | None:
    """The call's result, or None if it is invalid."""
    if action.given is not None:
        return action.given
    context, tool, call = run.context, action.tool, action.call
    if (on_tool_call := run.config.hooks.on_tool_call) and action.arguments is not None:
        try:
            stand_in: ToolResult | None = await on_tool_call(context, _parsed(call))
        except ToolError as error:
            stand_in = ToolResult(str(error), is_error=True)
        if stand_in is not None:
            return stand_in
    if tool is None or action.bound is None:
        return None
    try:
        value = await tool.start(action.bound, context, call.id)
        if type(value) is ToolResult:
            return ToolResult(_serialise(value.content), value.is_error)
        return ToolResult(_serialise(value))
    except ToolError as error:
        return ToolResult(str(error), is_error=True)
    except SystemExit as error:  # in a task, it would end the whole program
        raise RuntimeError(f"the tool {tool.name!r} tried to exit the program") from error
    except Exception as error:
        if not run.config.lenient or context.token.cancelled:
            error.add_note(f"in tool {tool.name!r}")
            raise
        context.logger.warning("tool %s failed: %s: %s", tool.name, *describe(error))
        return ToolResult(": ".join(describe(error)), is_error=True)


async def _perform_together(run: Run, actions: list[_Action]) -> None:
    tasks = [asyncio.create_task(_perform(run, action)) for action in actions]
    try:
        for action, task in zip(actions, tasks, strict=True):
            while not task.done():
                await asyncio.wait([other for other in tasks if not other.done()], return_when="FIRST_COMPLETED")
                for other in tasks:
                    if other.done():
                        other.result()  # a failure does not wait for slower calls
            await _settle(run, action, task.result())
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def _settle(run: Run, action: _Action, result: ToolResult | None) -> None:
    call = action.call
    invalid = result is None
    if result is None:
        result = await _object_to(run, action)
    message = ToolMessage(call.id, call.function.name, well_formed(_serialise(result.content)), result.is_error)
    if on_tool_result := run.config.hooks.on_tool_result:
        await on_tool_result(run.context, message)
    await run.append(message)
    if run.events and not invalid:
        await _announce(run, [action])
        if action.announced:
            action.announced = False
            status = "rejected" if action.rejected else "failed" if result.is_error else "completed"
            await run.events.emit(ActionResult, call.id, message.name, status, message.content)


async def _object_to(run: Run, action: _Action) -> ToolResult:
    state = run.state
    state.invalid_calls += 1
    if run.events:
        await run.events.emit(CallInvalid, action.call, tuple(action.problems))
    error = InvalidToolCallError(f"the model's call to {action.call.function.name!r}", action.problems)
    if not state.struck:  # the invalid calls of one reply are one slip
        run.repair_call(error)
        state.struck = True
    return ToolResult(feedback(error, "Correct the call and try again."), is_error=True)


async def _announce(run: Run, actions: list[_Action]) -> None:
    shown = [a for a in actions if not a.announced and a.arguments is not None and not (a.tool and a.tool.hidden)]
    if shown and run.events:
        for action in shown:
            action.announced = True
        await run.events.emit(ActionsRequested, tuple(_parsed(action.call) for action in shown))


def _abandon(run: Run, actions: list[_Action], error: BaseException) -> None:
    """Queue a result for each announced call that has none. They are delivered with the step's failure."""
    for action in actions:
        if action.announced and run.events:
            run.events.put(
                ActionResult, action.call.id, action.call.function.name, "failed", ": ".join(describe(error))
            )


def _plain(value: Any) -> Any:
    if isinstance(value, PathLike):
        return fspath(value)
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    raise TypeError(f"a tool's result must be a string or something that JSON can hold, not {type(value).__name__}")


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def _serialise(value: Any) -> str:
    if isinstance(value, str):
        return value
    try:
        return _encode(value).decode()
    except UnicodeEncodeError:  # a lone surrogate, which only the standard encoder lets through to be replaced
        return json.dumps(msgspec.to_builtins(value, enc_hook=_plain), ensure_ascii=False, separators=(",", ":"))
