"""The tool calls of one step: checked, approved, run, and answered.

What always holds:
- Results are appended in the order of the reply, even if the calls ran together.
- No call overtakes one that waits for approval, and no hook sees a call that was withheld or has missed its approval.
- Each call that `actions.requested` has named gets one `action.result`, however the step ends.
- All the invalid calls of one reply use up one repair between them.
"""

import asyncio
import json
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from os import PathLike, fspath
from typing import Any, Literal

import msgspec
from msgspec import Struct

from streamflow.errors import ConfigError
from streamflow.flow.contexts import add_note
from streamflow.flow.tasks import cancel_all, start_task
from streamflow.flow.threads import without_blocking
from streamflow.llm import tracing
from streamflow.llm.config import Decision, LoopConfig, as_hook, resolved
from streamflow.llm.context import RunContext, current_row
from streamflow.llm.errors import InvalidToolCallError, ToolTimeoutError, describe
from streamflow.llm.events import ActionResult, ActionsRequested, CallInvalid, Emitter, InputRequested
from streamflow.llm.messages import Message, ToolCall, ToolMessage, well_formed
from streamflow.llm.repairs import CORRECT_CALL, complaint
from streamflow.llm.replay import current_calls
from streamflow.llm.saved_tools import SavedTools
from streamflow.llm.schema import MismatchError, parse_json
from streamflow.llm.state import LoopState
from streamflow.llm.tools import Call, Tool, ToolError, ToolResult
from streamflow.masking import mask_secrets

Pause = Literal["approval", "tool_calls"]

_DENIED = ToolResult("The user denied this call, so it was not run.", is_error=True)


class _Action(Struct):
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

    def parsed(self) -> Call:
        """The call with arguments of its own, which the tool cannot change later."""
        return Call(self.call.id, self.call.function.name, _arguments(self.call))

    def require_approval(self) -> None:
        self.waits_for = "approval"

    def decide(self, decision: Decision) -> None:
        if not isinstance(decision, bool | ToolResult):
            raise ConfigError(f"an approver must return True, False or a ToolResult, not {type(decision).__name__}")
        if decision is not True:
            self.given, self.rejected = decision or _DENIED, self.waits_for != "tool_calls"
        self.waits_for = None

    def reject(self) -> None:
        self.rejected, self.visible = True, self.visible and not self.problems


def check_decisions(config: LoopConfig, pending: Sequence[ToolCall], decisions: Mapping[str, Decision]) -> None:
    """Raise unless each of the `pending` calls has a decision of a kind that it can take."""
    waiting = {call.id: call.function.name for call in pending}
    if waiting.keys() != decisions.keys():
        raise ConfigError(f"decisions must answer exactly the calls {list(waiting)}, not {list(decisions)}")
    for call_id, decision in decisions.items():
        approvable = waiting[call_id] in config.tools_by_name
        if not (isinstance(decision, ToolResult) or (approvable and isinstance(decision, bool))):
            raise ConfigError(f"the decision for {call_id!r} must be {'True, False or ' * approvable}a ToolResult")


class ToolCalls:
    """Answers the calls of one reply. `append` adds a message to the transcript."""

    def __init__(
        self,
        context: RunContext,
        config: LoopConfig,
        state: LoopState,
        events: Emitter | None,
        append: Callable[[Message], Awaitable[None]],
    ) -> None:
        self._context, self._config, self._state, self._events, self._append = context, config, state, events, append
        # A job watches its pipeline's config and knows its rows, whatever config and context this run was given.
        self._row = context if context.config else current_row.get() or context
        self._running = (self._row.config or config).running_tools
        self._saved: SavedTools | None = None
        self._announced: dict[str, ToolCall] = {}
        """The calls that `actions.requested` has named, and whose `action.result` is still to come."""

    async def run(self, decisions: Mapping[str, Decision]) -> Pause | None:
        """Answer the state's `calls`, or say why the run must pause."""
        actions = ready = [self._examine(call) for call in self._state.calls]
        try:
            if self._config.may_pause:
                ready = await self._approve(actions, decisions)
            if self._events:
                await self._announce([action for action in ready if not action.problems])
            if self._config.options.parallel_tools and len(ready) > 1:
                await self._perform_together(ready)
            else:
                for action in ready:
                    await self._answer(action, await self._perform(action))
        except (Exception, asyncio.CancelledError) as error:
            self._abandon(error)
            raise
        if len(ready) < len(actions):
            answered = {action.call.id for action in ready}
            return await self._pause([action for action in actions if action.call.id not in answered])
        self._state.end_calls()
        return None

    async def decline(self, calls: Sequence[ToolCall], reason: str) -> None:
        """Answer `calls` without running them, so that the conversation can go on later."""
        for action in map(self._examine, calls):
            action.reject()
            await self._answer(action, ToolResult(f"This call was not run: {reason}.", is_error=True))

    def _examine(self, call: ToolCall) -> _Action:
        """Find the call's tool and check its arguments. No tool, hook or approver is called."""
        config, name = self._config, call.function.name
        offered = config.tool_names if self._state.offered is None else self._state.offered
        tool = config.tools_by_name.get(name) if name in offered else None
        if tool is None and name in offered and any(name == spec.name for spec in config.client_tools):
            return _Action(call, waits_for="tool_calls")
        visible, bound, problems = False, None, []
        try:
            arguments = _arguments(call)
            visible = True
            if tool is not None:
                bound = tool.bind(arguments)
        except MismatchError as mismatch:
            problems = mismatch.problems
        if tool is None:
            known = f"the tools are {', '.join(sorted(offered))}" if offered else "there are no tools"
            problems = [f"there is no tool named {name!r}; {known}", *problems]
        # A hook may do a tool's work, so it must not see a call that was withheld or has missed its approval.
        if problems and (name in config.tools_by_name if tool is None else tool.approval != "never"):
            visible = False
        return _Action(call, tool, visible, bound, problems)

    # Approval

    async def _approve(self, actions: list[_Action], decisions: Mapping[str, Decision]) -> list[_Action]:
        """Apply or ask for the decisions that calls need, and return the actions that can go ahead now."""
        ready, blocked = [], False
        for action in actions:
            if action.call.id in decisions:
                self._decide(action, decisions[action.call.id])
            elif await self._needs_approval(action):
                action.require_approval()
                if approver := self._config.approver:
                    if self._events:
                        await self._events.emit(InputRequested, "approval", (action.call,))
                    with self._running.track(self._row, f"the approval of {action.call.function.name}"):
                        self._decide(
                            action, await as_hook(partial(without_blocking, approver), self._context, action.parsed())
                        )
            blocked = blocked or action.waits_for == "approval"
            if not (blocked or action.waits_for):
                ready.append(action)
        return ready

    async def _needs_approval(self, action: _Action) -> bool:
        if action.tool is None or action.problems:
            return False
        approval = action.tool.approval
        if callable(approval):
            return bool(await resolved(approval(action.parsed().arguments)))
        return approval == "always" or (approval == "once" and action.tool.name not in self._state.memory.approved)

    def _decide(self, action: _Action, decision: Decision) -> None:
        action.decide(decision)
        if decision is True and action.tool is not None and action.tool.approval == "once":
            self._state.memory.approve(action.tool.name)

    async def _pause(self, left: list[_Action]) -> Pause:
        """Keep the calls that are `left` in the state, and say what they wait for."""
        reason: Pause = "approval" if any(action.waits_for == "approval" for action in left) else "tool_calls"
        pending = tuple(action.call for action in left if action.waits_for == reason)
        self._state.hold_calls(tuple(action.call for action in left), pending)
        if self._events:
            await self._events.emit(InputRequested, reason, pending)
        return reason

    # Running

    async def _perform(self, action: _Action) -> ToolResult | None:
        """The call's result, or None if it is invalid."""
        if action.given is not None:
            return action.given
        name, seconds = action.call.function.name, self._config.options.tool_timeout
        with self._running.track(self._row, name):
            try:
                async with asyncio.timeout(seconds) as deadline:
                    return await self._call(action)
            except TimeoutError:
                if not deadline.expired():
                    raise
        error = ToolTimeoutError(f"the tool {name!r} gave no result in {seconds:g} s; raise tool_timeout")
        if not self._config.lenient:
            raise error
        return self._told_of(name, error)

    async def _call(self, action: _Action) -> ToolResult | None:
        context, tool = self._context, action.tool
        if (on_tool_call := self._config.hooks.on_tool_call) and action.visible:
            try:
                stand_in: ToolResult | None = await on_tool_call(context, action.parsed())
            except ToolError as error:
                stand_in = ToolResult(str(error), is_error=True)
            if stand_in is not None:
                return stand_in
        if tool is None or action.bound is None:
            return None
        run = partial(self._run, tool, action.bound, action.call.id)
        if (calls := current_calls.get()) is None:
            return await run()
        self._saved = self._saved or SavedTools(calls, context)
        return await self._saved.result(tool, action.call, run)

    async def _run(self, tool: Tool, bound: dict[str, Any], call_id: str) -> ToolResult:
        context = self._context
        try:
            running = tool.start(bound, context, call_id)
            if tracing.tracer is not None:
                running = tracing.tracer.tool_call(tool.name, call_id, bound, running)
            value = await running
            if type(value) is ToolResult:
                return ToolResult(_serialise(value.content), value.is_error)
            return ToolResult(_serialise(value))
        except ToolError as error:
            return ToolResult(str(error), is_error=True)
        except SystemExit as error:  # in a task, it would end the whole program
            raise RuntimeError(f"the tool {tool.name!r} tried to exit the program") from error
        except Exception as error:
            if self._config.lenient and not context.token.cancelled:
                return self._told_of(tool.name, error)
            add_note(error, f"in tool {tool.name!r}")
            raise

    def _told_of(self, name: str, error: Exception) -> ToolResult:
        """A tool's failure as its result, for a run that carries on."""
        self._context.logger.warning("tool %s failed: %s: %s", name, *describe(error))
        return ToolResult(": ".join(describe(error)), is_error=True)

    async def _perform_together(self, actions: list[_Action]) -> None:
        tasks = [start_task(self._perform(action), f"tool {action.call.function.name}") for action in actions]
        together = asyncio.gather(*tasks)  # it ends at the first failure, which so does not wait for slower calls
        try:
            for action, task in zip(actions, tasks, strict=True):
                await asyncio.wait((task, together), return_when=asyncio.FIRST_COMPLETED)
                if not task.done():
                    together.result()
                await self._answer(action, task.result())
        finally:
            await cancel_all(*tasks)
            await asyncio.gather(together, return_exceptions=True)

    # Results

    async def _answer(self, action: _Action, result: ToolResult | None) -> None:
        """Append the call's tool message, and report it."""
        call = action.call
        invalid = result is None
        if result is None:
            result = await self._object_to(action)
        content = mask_secrets(well_formed(_serialise(result.content)))
        message = ToolMessage(call.id, call.function.name, content, result.is_error)
        if on_tool_result := self._config.hooks.on_tool_result:
            await on_tool_result(self._context, message)
        await self._append(message)
        if self._events and not invalid:
            await self._announce([action])
            if self._announced.pop(call.id, None):
                status = "rejected" if action.rejected else "failed" if result.is_error else "completed"
                await self._events.emit(ActionResult, call.id, message.name, status, message.content)

    async def _object_to(self, action: _Action) -> ToolResult:
        self._state.count_invalid_call()
        if self._events:
            await self._events.emit(CallInvalid, action.call, tuple(action.problems))
        error = InvalidToolCallError(f"the model's call to {action.call.function.name!r}", action.problems)
        self._state.repair_calls(error, self._config.call_repairs)
        return ToolResult(complaint(error.details["problems"], CORRECT_CALL), is_error=True)

    async def _announce(self, actions: list[_Action]) -> None:
        shown = [a for a in actions if a.call.id not in self._announced and a.visible]
        shown = [a for a in shown if not (a.tool and a.tool.hidden)]
        if shown and self._events:
            self._announced.update((action.call.id, action.call) for action in shown)
            await self._events.emit(ActionsRequested, tuple(action.parsed() for action in shown))

    def _abandon(self, error: BaseException) -> None:
        """Queue a result for each announced call that has none. They are delivered with the step's failure."""
        if self._events:
            for call in self._announced.values():
                self._events.put(ActionResult, call.id, call.function.name, "failed", ": ".join(describe(error)))


def _arguments(call: ToolCall) -> dict[str, Any]:
    arguments = parse_json(call.function.arguments.strip() or "{}", "arguments")
    if type(arguments) is not dict:
        raise MismatchError("arguments must be a JSON object")
    return arguments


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
