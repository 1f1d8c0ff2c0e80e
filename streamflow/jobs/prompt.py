"""One row of a job's input."""

from datetime import date, datetime, time
from typing import Any

from msgspec import Struct, msgpack

from streamflow.errors import StreamflowError
from streamflow.llm.messages import Content, Message, SystemMessage
from streamflow.llm.model import ToolSpec

_DATE_CELL = 1  # the MessagePack extension for a date or time, as ISO 8601 text


class InputError(StreamflowError):
    """The input, or one line of it, cannot be read. The message starts with its place."""

    code = "bad_input"


class Prompt(Struct, frozen=True, omit_defaults=True):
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


def date_cell(value: date | time) -> msgpack.Ext:
    """A date or time for `pack_cells`, which `unpack_cells` gives back as one."""
    return msgpack.Ext(_DATE_CELL, value.isoformat().encode())


def _read_date(_: int, data: memoryview) -> date | time:
    text = str(data, "ascii")
    kind = datetime if "T" in text else time if ":" in text else date
    return kind.fromisoformat(text)


pack_cells = msgpack.Encoder().encode
unpack_cells = msgpack.Decoder(ext_hook=_read_date).decode
