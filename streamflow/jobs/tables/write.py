"""From a job's records and errors to the rows and columns of its table, in bounded memory. Everything here blocks."""

import csv
import heapq
import io
import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, Self

import msgspec
from msgspec import Raw, Struct

from streamflow.jobs.inputs.opening import CONVERSATION, PROMPT, SYSTEM, Columns
from streamflow.jobs.rows import unpack_cells
from streamflow.jobs.tables.formats import (
    ADDED,
    ANSWER,
    ERROR,
    INPUT,
    OWN,
    Key,
    TableReport,
    Writer,
    as_text,
    check_writable,
    free_name,
    table_format,
)

if TYPE_CHECKING:
    from streamflow.jobs.journal.store import JournalReader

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

_BATCH_BYTES = 4 * 2**20
_SMALL_BATCH_BYTES = 2**17  # quicker, since it stays in the processor's cache
_FORMULA = re.compile(r"[\t\r]|\s*+[-=+@\uff0d\uff1d\uff0b\uff20]")
_NUMBER = re.compile(r"\s*+[-+](?:[0-9][0-9,]*+\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?%?\s*+")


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


def write_table(
    parts: list[Results], file: BinaryIO, path: Path, *, exact: bool, check: Callable[[], None] = lambda: None
) -> TableReport:
    """Write the results of a job, or of its shards, in the format that `path` names. `check` may raise to cancel."""
    return _fill(_open_writer(path, parts[0], exact), parts, file, check)


def to_arrow(results: Results) -> Any:
    """The results of a job as a `pyarrow.Table`."""
    from streamflow.jobs.tables.arrow import TableMaker

    _fill(writer := TableMaker(results.columns), [results], io.BytesIO(), lambda: None)
    return writer.table


def _open_writer(path: Path, results: Results, exact: bool) -> Writer:
    check_writable(path)
    if (suffix := table_format(path)) == ".parquet":
        from streamflow.jobs.tables.arrow import ParquetWriter

        return ParquetWriter(results.columns)
    if suffix == ".xlsx":
        from streamflow.jobs.tables.excel import ExcelWriter

        return ExcelWriter(path.resolve())
    from_csv = bool(results.columns.formats) and results.columns.formats <= {"csv", "tsv"}
    return _CsvWriter("\t" if suffix == ".tsv" else ",", exact=exact, from_csv=from_csv)


def _fill(writer: Writer, parts: list[Results], file: BinaryIO, check: Callable[[], None]) -> TableReport:
    """The columns and their types are taken from the first rows. If a later row adds to them, it is written again."""
    layout = _Layout(writer, parts[0])
    while True:
        rows, fits = 0, True
        with closing(writer):
            for number, batch in enumerate(_batches(parts, writer.needs_large_batches)):
                check()
                widened = layout.widen(batch)
                if number == 0:
                    names = layout.names()
                    writer.start(file, names)
                elif widened:
                    fits = False
                if fits and batch.size:
                    writer.write([batch.column(key) for key in names])
                rows += batch.size
            if fits:
                return writer.finish(rows)
        file.seek(0)
        file.truncate()


class _Batch:
    """Some rows, as columns."""

    def __init__(self, rows: list[TableRow]) -> None:
        self.size = len(rows)
        self.columns: dict[Key, list[Any]] = {}
        groups = list(zip(*rows, strict=True))[2:]
        for group, values in zip((INPUT, ANSWER, OWN, ADDED, ERROR), groups, strict=False):
            for name in dict.fromkeys(chain.from_iterable(values)):
                self.columns[group, name] = [row.get(name) for row in values]
        # A plain row often hands its input's columns back beside its own.
        self.echoes = {
            (OWN, name)
            for group, name in self.columns
            if group == OWN
            and (INPUT, name) in self.columns
            and all(
                own[name] == given.get(name)
                for given, own in zip(groups[INPUT], groups[OWN], strict=True)
                if name in own
            )
        }

    def column(self, key: Key) -> list[Any]:
        return self.columns.get(key) or [None] * self.size


def _batches(parts: list[Results], large: bool) -> Iterator[_Batch]:
    """At least one, which may be empty. The first is always large, since the columns are taken from it."""
    rows, size, limit = [], 0, _BATCH_BYTES
    for row in table_rows(parts):
        rows.append(row)
        if (size := size + row[1]) > limit:
            yield _Batch(rows)
            rows, size, limit = [], 0, limit if large else min(limit, _SMALL_BATCH_BYTES)
    yield _Batch(rows)


class _Layout:
    """The columns that the rows so far have had."""

    def __init__(self, writer: Writer, results: Results) -> None:
        self._writer, self._headings = writer, results.columns.headings
        self._keys = dict.fromkeys([*((ANSWER, name) for name in results.fields), (ERROR, "error")])

    def widen(self, batch: _Batch) -> bool:
        """Make room for `batch`, and say whether anything had to change."""
        new = [key for key in batch.columns if key not in self._keys and key not in batch.echoes]
        self._keys |= dict.fromkeys(new)
        return any([*new, *(self._writer.widen(key, values) for key, values in batch.columns.items())])

    def names(self) -> dict[Key, str]:
        """The columns in order. A new one never takes the name of an input's, in any case, since SQL ignores case."""
        groups = {group for group, _ in self._keys}
        named = [(INPUT, key) for key, heading in self._headings.items() if heading and INPUT not in groups]
        keys = [*named, *self._keys]
        places = {(INPUT, key): place for place, key in enumerate(self._headings)}
        if groups.isdisjoint((ANSWER, OWN)):
            keys.append((ANSWER, "answer"))
        names: dict[Key, str] = {}
        spelled: set[str] = set()
        folded: set[str] = set()
        for group, key in sorted(keys, key=lambda each: (each[0], places.get(each, len(places)))):
            if group == INPUT:
                name = free_name(self._headings.get(key) or key, spelled)
            else:
                name = key + free_name(key.casefold(), folded).removeprefix(key.casefold())
            names[group, key] = name
            spelled.add(name)
            folded.add(name.strip().casefold())
        return names


class _CsvWriter:
    """CSV or TSV in UTF-8. Unless it is `exact`, text that a spreadsheet would run as a formula gets an apostrophe."""

    needs_large_batches = False

    def __init__(self, delimiter: str, *, exact: bool, from_csv: bool) -> None:
        self._delimiter, self._exact, self._from_csv = delimiter, exact, from_csv

    def widen(self, key: Key, values: list[Any]) -> bool:
        return False

    def start(self, file: BinaryIO, names: dict[Key, str]) -> None:
        self._file, self._guarded = file, 0
        self._is_exact = [self._exact or (self._from_csv and group == INPUT) for group, _ in names]
        self.write([[name] for name in names.values()])

    def write(self, columns: list[list[Any]]) -> None:
        texts = [self._texts(values, exact) for values, exact in zip(columns, self._is_exact, strict=True)]
        csv.writer(block := io.StringIO(), delimiter=self._delimiter).writerows(zip(*texts, strict=True))
        self._file.write(block.getvalue().encode())

    def finish(self, rows: int) -> TableReport:
        return TableReport(rows, guarded=self._guarded)

    def close(self) -> None:
        pass

    def _texts(self, values: list[Any], exact: bool) -> list[str | None]:
        texts = [value if type(value) is str or value is None else as_text(value) for value in values]
        if not exact:
            for place, text in enumerate(texts):
                if text and _FORMULA.match(text) and type(values[place]) is str and not _NUMBER.fullmatch(text):
                    texts[place] = f"'{text}"
                    self._guarded += 1
        return texts
