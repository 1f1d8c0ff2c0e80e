"""What a tool call turns out to be, before anything is done about it."""

from collections.abc import Sequence
from typing import Any, Literal

from msgspec import Struct

from streamflow.llm.messages import ToolCall
from streamflow.llm.run import Run
from streamflow.llm.schema import MismatchError, parse_json
from streamflow.llm.tools import Call, Tool, ToolResult

Pause = Literal["approval", "tool_calls"]


class Action(Struct):
    """A call on its way to a result."""

    call: ToolCall
    tool: Tool | None = None
    visible: bool = False
    """Whether hooks and events may see the call."""
    bound: dict[str, Any] | None = None
    """The arguments as the tool takes them, if they are valid."""
    problems: Sequence[str] = ()
    waits_for: Pause | None = None
    given: ToolResult | None = None
    """The result that a decision gave, in place of running the tool."""
    rejected: bool = False
    announced: bool = False
    """Whether `actions.requested` has named it, and its `action.result` is still to come."""

    def parsed(self) -> Call:
        """The call with arguments of its own, which the tool cannot change later."""
        return Call(self.call.id, self.call.function.name, _arguments(self.call))


def examine(run: Run, call: ToolCall) -> Action:
    """Find the call's tool and check its arguments. No tool, hook or approver is called."""
    config, name = run.config, call.function.name
    offered = config.tool_names if run.state.offered is None else run.state.offered
    tool = config.tools_by_name.get(name) if name in offered else None
    action = Action(call, tool)
    if tool is None and name in offered and any(name == spec.name for spec in config.client_tools):
        action.waits_for = "tool_calls"
        return action
    try:
        arguments = _arguments(call)
        action.visible = True
        if tool is not None:
            action.bound = tool.bind(arguments)
    except MismatchError as mismatch:
        action.problems = mismatch.problems
    if tool is None:
        known = f"the tools are {', '.join(sorted(offered))}" if offered else "there are no tools"
        action.problems = [f"there is no tool named {name!r}; {known}", *action.problems]
    # A hook may do a tool's work, so it must not see a call that was withheld or has missed its approval.
    if action.problems and (name in config.tools_by_name if tool is None else tool.approval != "never"):
        action.visible = False
    return action


def _arguments(call: ToolCall) -> dict[str, Any]:
    arguments = parse_json(call.function.arguments.strip() or "{}", "arguments")
    if type(arguments) is not dict:
        raise MismatchError("arguments must be a JSON object")
    return arguments
