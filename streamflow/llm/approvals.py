"""Calls that wait for somebody: for a yes before they run, or for the client that runs them."""

from collections.abc import Mapping

from streamflow.errors import ConfigError
from streamflow.llm.actions import Action, Pause
from streamflow.llm.config import Decision
from streamflow.llm.events import InputRequested
from streamflow.llm.hooks import resolved
from streamflow.llm.run import Run
from streamflow.llm.threads import without_blocking
from streamflow.llm.tools import ToolResult

_DENIED = ToolResult("The user denied this call, so it was not run.", is_error=True)


async def clear(run: Run, actions: list[Action], decisions: Mapping[str, Decision]) -> list[Action]:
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
                _decide(run, action, await without_blocking(approver, run.context, action.parsed()))
        blocked = blocked or action.waits_for == "approval"
        if not (blocked or action.waits_for):
            ready.append(action)
    return ready


async def _needs_approval(run: Run, action: Action) -> bool:
    if action.tool is None or action.problems:
        return False
    approval = action.tool.approval
    if callable(approval):
        return bool(await resolved(approval(action.parsed().arguments)))
    return approval == "always" or (approval == "once" and action.tool.name not in run.state.memory.approved)


def _decide(run: Run, action: Action, decision: Decision) -> None:
    memory, tool = run.state.memory, action.tool
    if not isinstance(decision, bool | ToolResult):
        raise ConfigError(f"an approver must return True, False or a ToolResult, not {type(decision).__name__}")
    if decision is not True:
        action.given, action.rejected = decision or _DENIED, action.waits_for != "tool_calls"
    elif tool is not None and tool.approval == "once" and tool.name not in memory.approved:
        memory.approved += (tool.name,)
    action.waits_for = None


async def pause(run: Run, left: list[Action]) -> Pause:
    """Put the calls that are `left` in the state, and say what they wait for."""
    reason: Pause = "approval" if any(action.waits_for == "approval" for action in left) else "tool_calls"
    state = run.state
    state.calls = tuple(action.call for action in left)
    state.pending = tuple(action.call for action in left if action.waits_for == reason)
    if run.events:
        await run.events.emit(InputRequested, reason, state.pending)
    return reason
