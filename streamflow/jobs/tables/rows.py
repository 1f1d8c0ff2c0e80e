"""From a job's records and errors to the rows of its table. Everything here blocks."""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Self

import msgspec
from msgspec import Raw, Struct

from streamflow.jobs.inputs.opening import CONVERSATION, PROMPT, SYSTEM, Columns
from streamflow.jobs.prompt import unpack_cells
from streamflow.jobs.tables.formats import free_name

if TYPE_CHECKING:
    from streamflow.jobs.journal.reader import JournalReader

STANDARD_METADATA = frozenset(
    (
        *("schema_version", "job_id", "run_id", "pipeline", "created_at", "duration_ms", "environment", "usage"),
        *("index", "sample", "prompt_index", "part", "shard", "input", "output"),
        *("model", "served_model", "provider", "request_id", "parameters", "tools", "stop_reason"),
        *("invalid_calls", "repairs", "compactions", "provider_calls", "masked", "tool_ms", "harness_version"),
    )
)
"""What a job itself says of a record. Any other key of its metadata is the user's, and becomes a column."""

Values = dict[str, Any]
TableRow = tuple[tuple[int, int], int, Values, Values, Values, Values, Values]
"""A row's index and part, its size in bytes, and its values in each group of columns."""

_NONE: Values = {}


class Results(Struct, frozen=True):
    """What a table is made of. Each function starts its lines anew, in input order.

    Rows with no `cells` get their input's columns from their records. `fields` are those of the answers' schema.
    """

    records: Callable[[], Iterable[bytes]]
    errors: Callable[[], Iterable[bytes]]
    cells: Callable[[], Iterable[tuple[int, bytes]]] = tuple
    columns: Columns = msgspec.field(default_factory=Columns)
    fields: tuple[str, ...] = ()

    @classmethod
    def of(cls, journal: "JournalReader") -> Self:
        job = journal.job
        schema = (job.settings[-1].get("schema") if job else None) or {}
        columns = journal.note("columns", Columns) or Columns()
        fields = tuple(schema.get("properties") or ())
        return cls(journal.accepted_lines, journal.error_lines, journal.cells, columns, fields)


class _Turn(Struct, gc=False):
    role: str
    content: Any = None
    tool_calls: Any = None
    logprobs: Any = None
    token_ids: Any = None


class _Conversation(Struct, gc=False):
    messages: list[_Turn]
    metadata: dict[str, Raw] = {}


class _Part(Struct, gc=False):
    part: int = 0


class _Failure(Struct, gc=False):
    index: int
    message: str
    prompt: Any = None
    input: Values = {}
    messages: list[_Turn] = []
    metadata: _Part = msgspec.field(default_factory=_Part)


_decode = msgspec.json.Decoder().decode
_decode_conversation = msgspec.json.Decoder(_Conversation).decode
_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode
_decode_failure = msgspec.json.Decoder(_Failure).decode


def table_rows(parts: list[Results]) -> Iterator[TableRow]:
    """The rows of one job, or of all the shards of one, in input order."""
    streams = [stream(results) for results in parts for stream in (_accepted, _failed)]
    return heapq.merge(*streams, key=itemgetter(0))


class _Cells:
    """Gives the input's columns for rising indexes."""

    def __init__(self, results: Results) -> None:
        self._cells = iter(results.cells())
        self._index: float = -1
        self._packed = b""

    def at(self, index: int) -> Values | None:
        while self._index < index:
            self._index, self._packed = next(self._cells, (math.inf, b""))
        return unpack_cells(self._packed) if self._index == index else None


def _accepted(results: Results) -> Iterator[TableRow]:
    cells = _Cells(results)
    for place, line in enumerate(results.records()):
        answer = own = added = _NONE
        if line.startswith(b'{"messages":') or "messages" in (fields := _decode_fields(line)):
            record = _decode_conversation(line)
            turns, metadata = record.messages, record.metadata
            output = metadata.get("output")
            answer = _answer(turns) if output is None else _output(_decode(output))
            if turns and (turns[-1].logprobs or turns[-1].token_ids):
                tokens = {"logprobs": turns[-1].logprobs, "token_ids": turns[-1].token_ids}
                answer = answer | {free_name(name, answer): value for name, value in tokens.items() if value}
        else:
            turns, metadata = [], _decode_fields(fields.pop("metadata", b"{}"))
            own = {name: _decode(value) for name, value in fields.items()}
        if not STANDARD_METADATA.issuperset(metadata):
            added = {name: _decode(value) for name, value in metadata.items() if name not in STANDARD_METADATA}
        index = _decode(metadata["index"]) if "index" in metadata else place
        if (given := cells.at(index)) is None:
            given = _from_record(_decode(metadata.get("input", b"{}")), turns, None, results.columns)
        if "metadata" in given or "schema_version" in given:
            given = _unchained(given)
        part = _decode(metadata["part"]) if "part" in metadata else 0
        yield (index, part), len(line), given, answer, own, added, _NONE


def _failed(results: Results) -> Iterator[TableRow]:
    cells = _Cells(results)
    for line in results.errors():
        failure = _decode_failure(line)
        if (given := cells.at(failure.index)) is None:
            given = _from_record(failure.input, failure.messages, failure.prompt, results.columns)
        place = failure.index, failure.metadata.part
        yield place, len(line), _unchained(given), _NONE, _NONE, _NONE, {"error": failure.message}


def _answer(turns: list[_Turn]) -> Values:
    for turn in reversed(turns):
        if turn.role == "assistant":
            if turn.tool_calls:
                return {"answer": turn.content, "tool_calls": [call.get("function") for call in turn.tool_calls]}
            return {"answer": turn.content}
    return _NONE


def _output(value: Any) -> Values:
    return value if type(value) is dict else {"answer": value}


def _text(content: Any) -> Any:
    if type(content) is list and all(type(part) is dict for part in content):
        return "\n".join(part["text"] for part in content if "text" in part)
    return content


def _from_record(given: Values, turns: list[_Turn], asked: Any, columns: Columns) -> Values:
    """A row's columns when its job kept no cells: its `input`, with the prompt that became a message put back."""
    roles, row = columns.roles, dict(given)
    questions = [turn.content for turn in turns if turn.role == "user"] or [asked]
    question = _text(questions[-1 if CONVERSATION in roles else 0])
    if question is not None and (PROMPT in roles or CONVERSATION in roles or not columns.headings):
        row.setdefault(roles.get(PROMPT, "prompt"), question)
    if SYSTEM in roles and turns and turns[0].role == "system":
        row[roles[SYSTEM]] = turns[0].content
    return {key: row[key] for key in columns.headings if key in row} | row


def _is_jobs(metadata: Any) -> bool:
    """Whether this is the metadata that a job gave a record."""
    return type(metadata) is dict and "schema_version" in metadata and "run_id" in metadata


def _unchained(row: Values) -> Values:
    """If the row is an earlier job's record, the columns of that job's table: its input's, and then its results."""
    metadata: Any = row.get("metadata")
    if _is_jobs(metadata):
        own = {name: value for name, value in row.items() if name not in ("metadata", "messages")}
        turns = msgspec.convert(row.get("messages") or [], list[_Turn])
        questions = [_text(turn.content) for turn in turns if turn.role == "user"]
        row = {**({"prompt": questions[0]} if questions else {}), **_answer(turns), **metadata, **own}
    elif not _is_jobs(row):
        return row
    columns = _unchained(dict(row["input"])) if type(row.get("input")) is dict else {}
    results = {name: value for name, value in row.items() if name not in STANDARD_METADATA}
    if "output" in row:
        results.pop("answer", None)
        results |= _output(row["output"])
    for name, value in results.items():
        columns[free_name(name, columns)] = value
    return columns
