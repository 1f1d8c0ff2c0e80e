"""The loop's settings, with the defaults for when somebody is waiting for the answer."""

from typing import Annotated

from streamflow.llm.options import LoopOptions
from streamflow.options import Count, Natural, about


class EndpointOptions(LoopOptions, frozen=True, kw_only=True):
    max_steps: Annotated[Count, about("The most model calls for one answer.")] = 10
    max_tool_calls: Annotated[Natural, about("The most tool calls for one answer.")] = 64


class ChatOptions(EndpointOptions, frozen=True, kw_only=True):
    compact: Annotated[bool, about("Summarise older messages when the context window fills.")] = True
