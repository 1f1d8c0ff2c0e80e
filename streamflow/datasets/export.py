"""Writing a dataset in a trainer's format: streamed, and whole or not at all."""

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Unpack

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from streamflow.atomic import StrPath
from streamflow.datasets.dataset import Dataset, DatasetError, State, with_dataset
from streamflow.datasets.formats import Converter, Json, Layout, Row, WiderLayoutError
from streamflow.datasets.options import ExportOptions
from streamflow.datasets.ranking import Candidate, Ranking
from streamflow.jobs.tables.formats import TableReport
from streamflow.keywords import ExportKeywords

# Hugging Face `datasets` fixes the types of a JSON file's columns by this much of it.
_SCHEMA_BYTES = 10 * 2**20 - 2**16
_TOOL_SETS = 3
_MESSAGE_COLUMNS = ("messages", "prompt", "chosen", "rejected", "completion")
_NO_PAIRS = "; a pair needs --samples 2 or more, with validators that reject some of them, or a --score"

_encode = msgspec.json.Encoder().encode


class ExportResult(Struct, frozen=True):
    """`left_out` counts each kind of thing that the file lacks. `moved` rows stand first, out of their order."""

    path: Path
    state: State
    rows: int
    left_out: dict[str, int]
    moved: int = 0
    table_report: TableReport | None = None


async def export_dataset(dataset: StrPath, output: StrPath, **options: Unpack[ExportKeywords]) -> ExportResult:
    """Write the accepted rows of a running, stopped or finished job, in order. `options` are `ExportOptions`.

    Preference formats and tables have the rejected rows too. If it fails or is cancelled, any earlier `output` is left
    as it was.
    """
    parsed = ExportOptions.parse({"output": output, **options})
    return await with_dataset(dataset, parsed.journal, lambda opened: _export(opened, parsed))


def _export(dataset: Dataset, options: ExportOptions) -> ExportResult:
    path = Path(options.output).absolute()
    rows = _Rows(dataset, options)
    if options.format == "table":
        results = dataset.results()
        if options.best:
            results = replace(results, records=rows.best_lines, errors=tuple)
        report = dataset.write_table([results], path, exact=options.exact_cells)
        return ExportResult(path, dataset.state, report.rows, dict(+rows.left_out), table_report=report)
    moved = 0
    with dataset.write_beside(path) as file:
        if options.format == "parquet":
            from streamflow.datasets.parquet import write_parquet

            count = write_parquet(map(_encode, rows), file)
        else:
            count, moved = _write_lines(rows, file)
            rows.left_out["metadata"] = count
        left_out = dict(+rows.left_out)
        if not count:
            reasons = "".join(f"; left out: {what} ({n:,})" for what, n in left_out.items())
            raise DatasetError(f"{dataset.path} has no rows to export{reasons}{_NO_PAIRS * (options.format == 'dpo')}")
    return ExportResult(path, dataset.state, count, left_out, moved)


class _Rows:
    """The rows of an export. Each reading starts them, and `left_out`, anew."""

    def __init__(self, dataset: Dataset, options: ExportOptions) -> None:
        self.left_out = Counter[str]()
        self._dataset, self._options, self._layout = dataset, options, Layout.PLAIN
        self._ranking = Ranking(dataset, options, self.left_out)

    def widen(self, layout: Layout) -> None:
        self._layout = layout

    def best_lines(self) -> Iterator[bytes]:
        self.left_out.clear()
        return (row.line for row in self._ranking.best())

    def __iter__(self) -> Iterator[Json]:
        self.left_out.clear()
        convert = Converter(self._options, self._layout, self.left_out)
        ranked = self._options.best or self._options.format in ("dpo", "kto")
        return filter(None, self._ranked(convert) if ranked else self._all(convert))

    def _all(self, convert: Converter) -> Iterator[Json | None]:
        dataset = self._dataset
        for number, (row, line) in enumerate(dataset.rows(Row), 1):
            try:
                if row.messages is None:
                    yield convert.plain(dataset.plain_fields(line, number), row.metadata)
                else:
                    yield convert.conversation(row.messages, row.metadata)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise DatasetError(f"{dataset.path}:{number}: the metadata is not a dataset's: {error}") from None

    def _ranked(self, convert: Converter) -> Iterator[Json | None]:
        ranking, kind = self._ranking, self._options.format
        chosen: Iterable[tuple[Candidate, Candidate | bool | None]]
        if kind in ("dpo", "kto"):
            chosen = ranking.pairs() if kind == "dpo" else ranking.labelled()
        else:
            chosen = ((row, None) for row in ranking.best())
        for row, other in chosen:
            metadata = Raw(_encode(row.metadata))
            try:
                if row.fields:
                    yield convert.plain(row.fields, metadata)
                elif isinstance(other, Candidate):
                    yield convert.pair(row.messages, other.messages, metadata)
                elif other is not None:
                    yield convert.labelled(row.messages, other, metadata)
                else:
                    yield convert.conversation(row.messages, metadata)
            except msgspec.DecodeError as error:
                raise DatasetError(f"{self._dataset.path} has metadata that is not a dataset's: {error}") from None


def _write_lines(rows: _Rows, file: BinaryIO) -> tuple[int, int]:
    """Write JSON Lines that `datasets` can load. Returns the number of rows, and how many moved to the top."""
    while True:
        late = _Latecomers()
        try:
            count = late.write(rows, file)
        except WiderLayoutError as wider:
            rows.widen(wider.layout)
            file.seek(0)
            file.truncate()
        else:
            break
    if late.columns or late.tools or late.moved:
        file.seek(0)
        file.truncate()
        file.writelines(_encode(row) + b"\n" for row in late.foreshadowed(rows))
    return count, len(late.moved)


class _Latecomers:
    """Finds what first turns up too far into a file for `datasets`, which would then refuse to load it."""

    def __init__(self) -> None:
        self.columns: set[str] = set()
        """Those in which a kind of message comes late: one with new keys, or with another type of content."""
        self.tools = False
        """Whether the `tools` column, or a new form of it, comes late."""
        self.moved: dict[int, Json] = {}
        self._shapes: set[object] = set()
        self._tool_sets: list[object] = []
        self._has_images = False

    def write(self, rows: Iterable[Json], file: BinaryIO) -> int:
        """Write `rows` as they are, and return their number."""
        size = count = 0
        for count, row in enumerate(rows, 1):
            late = size > _SCHEMA_BYTES
            for column, turns in row.items():
                for turn in turns if column in _MESSAGE_COLUMNS and type(turns) is list else ():
                    if type(turn) is not dict or len(turn) != 2 or type(turn.get("content")) is not str:
                        self._see_message(column, turn, late)
            if "tools" in row and len(self._tool_sets) < _TOOL_SETS:
                self._see_tools(count, row, late)
            if not self._has_images and row.get("images"):
                self._has_images = True
                if late:  # empty lists tell no type
                    self.moved[count] = row
            size += file.write(_encode(row) + b"\n")
        return count

    def _see_message(self, column: str, turn: object, late: bool) -> None:
        shape = (column, *turn, type(turn.get("content"))) if type(turn) is dict else column
        if shape not in self._shapes:
            self._shapes.add(shape)
            if late:
                self.columns.add(column)

    def _see_tools(self, number: int, row: Json, late: bool) -> None:
        if (tools := row["tools"]) in self._tool_sets:
            return
        if late and type(tools) is not str:  # nothing valid can stand for a list of tools but that list
            self.moved[number] = row
        elif late and not self._tool_sets:
            self.tools = True
        self._tool_sets.append(tools)

    def foreshadowed(self, rows: Iterable[Json]) -> Iterator[Json]:
        """The same rows, with a start that means the same to a trainer but leaves the types open."""
        yield from self.moved.values()
        for count, row in enumerate(rows, 1):
            if count == 1:
                for turns in (row.get(column) for column in self.columns):
                    # Messages with unlike keys are read as free-form JSON. A weight of 1 is the default.
                    if turns and type(turns[-1]) is dict:
                        turns[-1]["weight"] = 1
                if self.tools:
                    row["tools"] = "null"
            if count not in self.moved:
                yield row
