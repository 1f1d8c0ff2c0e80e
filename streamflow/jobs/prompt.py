"""One row of a job's input."""

from typing import Any

from msgspec import Struct

from streamflow.errors import StreamflowError
from streamflow.llm.messages import Content, Message, SystemMessage
from streamflow.llm.model import ToolSpec

DATE_CELL = 1
"""The MessagePack extension by which `Prompt.cells` has a sheet's date or time, as ISO 8601 text."""


class InputError(StreamflowError):
    """The input, or one line of it, cannot be read. The message starts with its place."""

    code = "bad_input"


class Prompt(Struct, frozen=True):
    """What to ask: `turns` are the user's messages, the first and its follow-ups, sent after any `messages`.

    A line that could not be read is a prompt with an `error`, so that it fails one row and keeps its place.
    `tools` and `parameters` are the row's own, which add to the pipeline's. `cells` is the row as it was read, in
    MessagePack, if the reader was asked to keep it for a table output.
    """

    turns: tuple[Content, ...] = ()
    metadata: dict[str, Any] = {}
    messages: tuple[Message, ...] = ()
    system: str | None = None
    source: str = "<prompt>"
    line: int = 1
    error: InputError | None = None
    tools: tuple[ToolSpec, ...] = ()
    parameters: dict[str, Any] | None = None
    cells: bytes | None = None

    @property
    def place(self) -> str:
        return f"{self.source}:{self.line}"

    @property
    def opening(self) -> list[Message]:
        """The transcript before the first turn."""
        return [*self.messages] if self.system is None else [SystemMessage(self.system), *self.messages]
