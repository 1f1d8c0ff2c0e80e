"""The tool calls of one step: checked, approved, run, and answered in the order of the reply."""

import asyncio
import json
from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any

import msgspec

from streamflow.llm import approvals
from streamflow.llm.actions import Action, Pause, examine
from streamflow.llm.config import Decision
from streamflow.llm.errors import EmptyAnswerError, InvalidToolCallError, describe
from streamflow.llm.events import ActionResult, ActionsRequested, CallInvalid
from streamflow.llm.messages import ToolMessage, well_formed
from streamflow.llm.run import Run, feedback
from streamflow.llm.tools import ToolError, ToolResult
from streamflow.masking import mask_secrets


async def run_calls(run: Run, decisions: Mapping[str, Decision]) -> Pause | None:
    """Answer `state.calls`, or say why the run must pause. No call overtakes one that waits for approval."""
    config, state = run.config, run.state
    actions = ready = [examine(run, call) for call in state.calls]
    config.tools_running += 1
    try:
        if config.may_pause:
            ready = await approvals.clear(run, actions, decisions)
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
        answered = {action.call.id for action in ready}
        return await approvals.pause(run, [action for action in actions if action.call.id not in answered])
    if state.strikes:
        run.forgive(EmptyAnswerError)
        if not state.struck:
            run.forgive(InvalidToolCallError)
    state.calls, state.struck = (), False
    return None


async def decline_calls(run: Run, reason: str) -> None:
    """Answer `state.calls` without running them, so that the conversation can go on later."""
    for call in run.state.calls:
        action = examine(run, call)
        action.rejected = True
        if action.problems:
            action.visible = False
        await _settle(run, action, ToolResult(reason, is_error=True))
    run.state.calls = ()


async def _perform(run: Run, action: Action) -> ToolResult | None:
    """The call's result, or None if it is invalid."""
    if action.given is not None:
        return action.given
    context, tool, call = run.context, action.tool, action.call
    if (on_tool_call := run.config.hooks.on_tool_call) and action.visible:
        try:
            stand_in: ToolResult | None = await on_tool_call(context, action.parsed())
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


async def _perform_together(run: Run, actions: list[Action]) -> None:
    tasks = [asyncio.create_task(_perform(run, action)) for action in actions]
    together = asyncio.gather(*tasks)  # it ends at the first failure, which so does not wait for slower calls
    try:
        for action, task in zip(actions, tasks, strict=True):
            await asyncio.wait((task, together), return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                together.result()
            await _settle(run, action, task.result())
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(together, *tasks, return_exceptions=True)


async def _settle(run: Run, action: Action, result: ToolResult | None) -> None:
    """Append the call's tool message, and report it."""
    call = action.call
    invalid = result is None
    if result is None:
        result = await _object_to(run, action)
    content = mask_secrets(well_formed(_serialise(result.content)))
    message = ToolMessage(call.id, call.function.name, content, result.is_error)
    if on_tool_result := run.config.hooks.on_tool_result:
        await on_tool_result(run.context, message)
    await run.append(message)
    if run.events and not invalid:
        await _announce(run, [action])
        if action.announced:
            action.announced = False
            status = "rejected" if action.rejected else "failed" if result.is_error else "completed"
            await run.events.emit(ActionResult, call.id, message.name, status, message.content)


async def _object_to(run: Run, action: Action) -> ToolResult:
    state = run.state
    state.invalid_calls += 1
    if run.events:
        await run.events.emit(CallInvalid, action.call, tuple(action.problems))
    error = InvalidToolCallError(f"the model's call to {action.call.function.name!r}", action.problems)
    if not state.struck:  # the invalid calls of one reply are one slip
        run.repair_call(error)
        state.struck = True
    return ToolResult(feedback(error, "Correct the call and try again."), is_error=True)


async def _announce(run: Run, actions: list[Action]) -> None:
    shown = [a for a in actions if not a.announced and a.visible and not (a.tool and a.tool.hidden)]
    if shown and run.events:
        for action in shown:
            action.announced = True
        await run.events.emit(ActionsRequested, tuple(action.parsed() for action in shown))


def _abandon(run: Run, actions: list[Action], error: BaseException) -> None:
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
