"""Tools that are given only as schemas, and the one function that runs them."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from streamflow.errors import ConfigError
from streamflow.flow.threads import without_blocking
from streamflow.llm.config import LoopConfig
from streamflow.llm.tools import Tool, ToolContext

ExecuteTool = Callable[[str, dict[str, Any], str], Any]
"""Takes a tool's name, its checked arguments and the call's id. It is sync or async."""


class Dispatcher:
    """Gives each tool that has no function one that calls `execute`, so that checks, approval and errors apply."""

    execute: ExecuteTool | None = None

    def __init__(self, tools: Iterable[Any]) -> None:
        if not isinstance(tools, Iterable) or isinstance(tools, Mapping):
            raise ConfigError("tools takes a list: write tools=[...]")
        self._names: list[str] = []
        self.tools = [self._adopt(given) for given in tools]

    def use(self, execute: ExecuteTool | None, config: LoopConfig) -> None:
        """Have `execute` run the calls from now on."""
        if not (execute is None or callable(execute)):
            raise ConfigError("execute_tool must be a function of (name, arguments, call_id)")
        if self._names and execute is None and config.hooks.on_tool_call is None:
            raise ConfigError(f"tool {self._names[0]!r} is only a schema: pass execute_tool to run it")
        self.execute = execute

    def _adopt(self, given: Any) -> Any:
        if isinstance(given, Mapping):
            fields = given.get("function", given)
            schema = fields.get("parameters") or fields.get("input_schema") or {}
            given = Tool(fields.get("name"), fields.get("description", ""), schema, self._run)
        elif isinstance(given, Tool) and given.execute is None:
            name, description, schema = given.name, given.spec.description, given.spec.parameters
            given = Tool(name, description, schema, self._run, approval=given.approval, hidden=given.hidden)
        else:
            return given
        self._names.append(given.name)
        return given

    async def _run(self, arguments: dict[str, Any], context: ToolContext) -> Any:
        if self.execute is None:
            raise ConfigError(f"tool {context.tool_name!r} has no function, and no hook answered its call")
        return await without_blocking(self.execute, context.tool_name, arguments, context.call_id)
