"""The options of a trace."""

from typing import Annotated, Literal

from streamflow.llm.options import LoopOptions, MaxSteps, MaxToolCalls
from streamflow.options import Positive, about

PiTool = Literal["read", "bash", "edit", "write", "grep", "find", "ls"]


class TraceOptions(LoopOptions, frozen=True, kw_only=True):
    system: Annotated[str | None, about("A system prompt in place of Pi's, for rows that have none.")] = None
    append_system: Annotated[str | None, about("Text to add to the system prompt.")] = None
    pi_tools: Annotated[tuple[PiTool, ...], about("Which of Pi's tools the model gets, with commas between.")] = (
        "read",
        "bash",
        "edit",
        "write",
    )
    deadline: Annotated[Positive, about("Seconds after which a row fails, with all its processes ended.")] = 1800.0
    max_steps: MaxSteps = 100
    max_tool_calls: MaxToolCalls = 400
    pi: Annotated[str | None, about("The pi command, if it is not on PATH.", path=True)] = None
