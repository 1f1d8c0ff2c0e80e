"""Which tools are replayed when a row runs again, and what is saved of them: the result, and the change of state."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec import Struct

from streamflow.errors import ConfigError
from streamflow.llm.config import LoopConfig
from streamflow.llm.context import RunContext
from streamflow.llm.messages import AssistantMessage, ToolCall, well_formed
from streamflow.llm.replay import SavedCalls
from streamflow.llm.saved_calls import UNENCODABLE, encode, version_of
from streamflow.llm.tools import Tool, ToolResult
from streamflow.masking import mask_secrets

_Entry = tuple[int, str]
"""A key of `context.state`, after a 0, or of `context.metadata`, after a 1."""


class _Finished(Struct, frozen=True, array_like=True, omit_defaults=True):
    """A call that was the `order`th of its step to finish. Other code's entries are not saved, as that may change."""

    content: str
    is_error: bool
    order: int
    assigned: tuple[tuple[_Entry, Any], ...] = ()
    removed: tuple[_Entry, ...] = ()


class SavedTools:
    """Runs or replays the tool calls of one step."""

    def __init__(self, calls: SavedCalls, context: RunContext) -> None:
        self._calls, self._context = calls, context
        self._finished = 0
        self._changed_by: dict[_Entry, int] = {}  # calls that ran together are replayed in another order

    async def result(self, tool: Tool, call: ToolCall, run: Callable[[], Awaitable[ToolResult]]) -> ToolResult:
        what = ("tool", tool.name, call.function.arguments)
        if not self._replays(tool):
            with self._calls.unsaved(what):
                return await run()
        ran: ToolResult | None = None

        async def produce() -> tuple[_Finished, bool]:
            nonlocal ran
            before, _ = self._snapshot(tool)
            ran = await run()
            after, is_whole = self._snapshot(tool)
            self._finished += 1
            assigned = [(entry, msgspec.Raw(data)) for entry, data in after.items() if before.get(entry) != data]
            content, removed = mask_secrets(well_formed(ran.content)), [entry for entry in before if entry not in after]
            return _Finished(content, ran.is_error, self._finished, tuple(assigned), tuple(removed)), is_whole

        saved = await self._calls.remember(what, self._version(tool), produce)
        return ran or self._replay(msgspec.convert(saved, _Finished))

    def _replays(self, tool: Tool) -> bool:
        own = self._context.config
        is_own = own is not None and own.tools_by_name.get(tool.name) is tool
        return _is_replayed(tool, is_own and self._calls.in_batches, self._calls.role.has_workspace)

    def _version(self, tool: Tool) -> object:
        """A tool that can read the run's state may answer otherwise after other calls, so those count too."""
        replies = self._context.messages if tool.context_parameter else ()
        earlier = [call.function for reply in replies if type(reply) is AssistantMessage for call in reply.tool_calls]
        return version_of(tool), earlier

    def _snapshot(self, tool: Tool) -> tuple[dict[_Entry, bytes], bool]:
        """The JSON of each entry that JSON gives back as it is, and whether that is all that `tool` can reach."""
        found, dicts = {}, (self._context.state, self._context.metadata)
        for number, values in enumerate(dicts):
            for name, value in list(values.items()):
                with suppress(*UNENCODABLE):
                    if type(name) is str and msgspec.json.decode(data := encode(value)) == value:
                        found[number, name] = data
        is_whole = not tool.context_parameter or len(found) == sum(map(len, dicts))
        if tool.replay and not is_whole:
            raise ConfigError(
                f"context.state is saved with each result of {tool.name!r}, which has replay=True, so keep only JSON "
                "values in it: dicts with text keys, lists, text, numbers, booleans and None"
            )
        return found, is_whole

    def _replay(self, call: _Finished) -> ToolResult:
        self._finished, dicts = max(self._finished, call.order), (self._context.state, self._context.metadata)
        for (number, name), value in (*call.assigned, *((entry, msgspec.UNSET) for entry in call.removed)):
            if call.order >= self._changed_by.get((number, name), 0):
                self._changed_by[number, name] = call.order
                _assign(dicts[number], name, value)
        return ToolResult(call.content, call.is_error)


def unsaved_tools(config: LoopConfig, *, in_batches: bool, has_workspace: bool) -> list[str]:
    """The names of a pipeline's tools that run whenever a row does."""
    tools = [each for each in config.tools if isinstance(each, Tool)]
    return [each.name for each in tools if not _is_replayed(each, in_batches, has_workspace)]


def _is_replayed(tool: Tool, in_batches: bool, has_workspace: bool) -> bool:
    if tool.replay is not None:
        return tool.replay
    if tool.context_parameter and has_workspace:  # the new workspace would lack its work
        return False
    return tool.approval != "never" or in_batches


def _assign(values: dict[str, Any], name: str, new: Any) -> None:
    """A list or a dict is filled in place, since other code may hold it."""
    old = values.get(name)
    if new is msgspec.UNSET:
        values.pop(name, None)
    elif type(old) is list and type(new) is list:
        old[:] = new
    elif type(old) is dict and type(new) is dict:
        old.clear()
        old.update(new)
    else:
        values[name] = new
