"""The flags that give a model tools, for every command that takes them."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated, Any

from streamflow.jobs.usercode import load_tools
from streamflow.options import Options, about


class ToolOptions(Options, frozen=True, kw_only=True):
    tools: Annotated[str | None, about("A Python file whose tools the model may call.", path=True)] = None
    mcp: Annotated[str | None, about("An mcpServers JSON file whose servers' tools it may call.", path=True)] = None


@asynccontextmanager
async def open_tools(options: ToolOptions) -> AsyncIterator[list[Any]]:
    tools: list[Any] = list(load_tools(options.tools)) if options.tools else []
    async with AsyncExitStack() as stack:
        if options.mcp:
            from streamflow.chat.mcp import open_mcp

            tools += await stack.enter_async_context(open_mcp(options.mcp))
        yield tools
