"""The flags that choose a model and give it tools, for every command that takes them."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated, Any

from msgspec.structs import asdict

from streamflow.jobs.usercode import load_tools
from streamflow.llm.model import ManagedModel
from streamflow.options import Options, about
from streamflow.providers.factory import get_model
from streamflow.providers.options import ABOUT_MODEL, ModelOptions


class ModelChoice(ModelOptions, frozen=True, kw_only=True):
    model: Annotated[str, ABOUT_MODEL]


def chosen_model(choice: ModelChoice) -> ManagedModel:
    options = asdict(choice)
    return get_model(options.pop("model"), **options)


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
