"""What passes from stage to stage: a prompt, the row that it becomes, and that row's outcome."""

import traceback
from copy import copy
from datetime import date, datetime, time
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct, field, msgpack
from msgspec.structs import replace

from streamflow.errors import StreamflowError
from streamflow.llm.messages import Content, Message, Record, SystemMessage, well_formed
from streamflow.llm.model import ToolSpec
from streamflow.llm.usage import Usage
from streamflow.masking import mask

if TYPE_CHECKING:
    pass

_DATE_CELL = 1  # the MessagePack extension for a date or time, as ISO 8601 text

SCHEMA_VERSION = 1


class InputError(StreamflowError):
    """The input, or one line of it, cannot be read. The message starts with its place."""

    code = "bad_input"


class Prompt(Struct, frozen=True, omit_defaults=True, gc=False):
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

    def check(self) -> None:
        """Raise its `error`, if it has one."""
        if self.error is not None:
            # A copy, since the traceback leads back to this prompt, and no cycle through one is ever collected.
            raise copy(self.error)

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


class PlainRecord(Record, frozen=True):
    """A row that is no conversation. It has no messages, and is written as its `fields` beside its metadata."""

    fields: dict[str, Any] = field(default_factory=dict)


class Row(Struct, frozen=True, gc=False):
    """A prompt with its place in the dataset, and what the journal holds for it.

    `key` is a digest of what is asked. `serial` numbers the job's own rows without gaps, and is None for one that has
    failed before. `metadata_json` is the prompt's metadata, encoded before any user code can change it. `identity` is
    the same for this row in every run, and differs between copies of one prompt; it is empty unless the pipeline has
    user code, without which copies cannot be told apart.

    `saved_record` is the journalled answer, if there is one that only awaits a verdict, and `saved_parts` is the same
    for a pipeline that yields. `calls` are the row's saved calls. `retry` says that it failed when it last ran.
    `earlier` is the record that other code or settings made of it, with those settings. `prompt_index` is what
    the samples of one prompt share.
    """

    key: bytes
    index: int
    prompt: Prompt
    sample: int | None = None
    saved_record: Record | None = None
    serial: int | None = None
    metadata_json: bytes = b"{}"
    identity: bytes = b""
    saved_parts: tuple[Record, ...] | None = None
    calls: dict[bytes, bytes] | None = None
    retry: bool = False
    earlier: tuple[Record, dict[str, Any]] | None = None
    prompt_index: int = 0

    @property
    def position_metadata(self) -> dict[str, Any]:
        """The metadata that comes from the present input, whenever the row was answered."""
        if self.sample is None:
            return {"index": self.index, "input": self.prompt.metadata}
        return {
            "index": self.index,
            "sample": self.sample,
            "prompt_index": self.prompt_index,
            "input": self.prompt.metadata,
        }


class Outcome(Struct, frozen=True):
    """How a row ended. A failure is a value: `error` says why, and `transcript` how far the row came.

    `encoded` stands in for `record` when it came from another process and no stage but the last will see it.
    `parts` stand in for it when the pipeline yields: an outcome for each record, with its own verdict.
    """

    row: Row
    status: Literal["accepted", "rejected", "failed"]
    record: Record | None = None
    error: BaseException | None = None
    usage: Usage | None = None
    transcript: tuple[Message, ...] = ()
    encoded: bytes | None = None
    parts: tuple["Outcome", ...] | None = None

    @property
    def records(self) -> list[Record]:
        """Its record, or those of its parts."""
        return [each.record for each in self.parts or (self,) if each.record is not None]

    def rejected(self, reason: str) -> "Outcome":
        """This outcome, kept out of the dataset. It is no failure, and is not bought again."""
        return replace(self, status="rejected", error=StreamflowError(reason, code="rejected"))

    def failed(self, error: BaseException) -> "Outcome":
        return replace(self, status="failed", error=error)

    def with_metadata(self, **metadata: Any) -> "Outcome":
        """This outcome with more metadata on its record, or on that of each part."""
        if self.parts:
            return replace(self, parts=tuple(part.with_metadata(**metadata) for part in self.parts))
        if self.record is None:
            return self
        return replace(self, record=replace(self.record, metadata=self.record.metadata | metadata))


class Reason(Struct, frozen=True, omit_defaults=True):
    """An error as it is stored and shown. An exception from user code keeps its traceback."""

    code: str
    message: str
    traceback: str | None = None

    @classmethod
    def of(cls, error: BaseException | None) -> "Reason":
        if isinstance(error, StreamflowError):
            return cls(error.code, well_formed(str(error)))
        message, trace = f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error))
        return cls("exception", well_formed(mask(message)), well_formed(mask(trace)))


class RecordError(StreamflowError):
    """A pipeline or a stage made something that is not a valid record."""

    code = "invalid_record"
