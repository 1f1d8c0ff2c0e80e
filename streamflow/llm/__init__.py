"""Messages, the Model protocol, tools and the loop. Nothing here touches a network or a file."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from streamflow.llm.config import LoopConfig
    from streamflow.llm.context import RunContext
    from streamflow.llm.loop import run_loop
    from streamflow.llm.model import ProviderTool
    from streamflow.llm.options import LoopOptions
    from streamflow.llm.state import Deferred, LoopResult, LoopState, Memory
    from streamflow.llm.stream import EventStream
    from streamflow.llm.tools import Call, Tool, ToolContext, ToolError, ToolResult, tool

__all__ = [
    "Call",
    "Deferred",
    "EventStream",
    "LoopConfig",
    "LoopOptions",
    "LoopResult",
    "LoopState",
    "Memory",
    "ProviderTool",
    "RunContext",
    "Tool",
    "ToolContext",
    "ToolError",
    "ToolResult",
    "run_loop",
    "tool",
]


def __getattr__(name: str) -> Any:
    # Loaded on demand, so that importing the options or the messages does not import the loop.
    if name in __all__:
        for module in ("options", "model", "context", "state", "tools", "config", "loop", "stream"):
            if name in (names := vars(import_module(f"{__name__}.{module}"))):
                return names[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
