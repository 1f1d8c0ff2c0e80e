"""Writing a dataset in a trainer's format: streamed, and whole or not at all."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, Unpack

import msgspec
from msgspec import Struct

from streamflow.atomic import StrPath
from streamflow.datasets.dataset import Dataset, DatasetError, State, with_dataset
from streamflow.datasets.formats import Converter, Json, Row
from streamflow.datasets.options import ExportOptions
from streamflow.jobs.tables.formats import TableReport
from streamflow.keywords import ExportKeywords

# Hugging Face `datasets` fixes the types of a JSON file's columns by this much of it.
_SCHEMA_BYTES = 10 * 2**20 - 2**16
_TOOL_SETS = 3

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

    A table has the failed and rejected rows too. If it fails or is cancelled, any earlier `output` is left
    as it was.
    """
    parsed = ExportOptions.parse({"output": output, **options})
    return await with_dataset(dataset, parsed.journal, lambda opened: _export(opened, parsed))


def _export(dataset: Dataset, options: ExportOptions) -> ExportResult:
    path = Path(options.output).absolute()
    if options.format == "table":
        report = dataset.write_table([dataset.results()], path, exact=options.exact_cells)
        return ExportResult(path, dataset.state, report.rows, {}, table_report=report)
    convert = Converter(options.format, options.reasoning)

    def rows() -> Iterator[Json]:
        convert.left_out.clear()
        for number, (row, _) in enumerate(dataset.rows(Row), 1):
            try:
                converted = convert(row)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise DatasetError(f"{dataset.path}:{number}: the metadata is not a dataset's: {error}") from None
            if converted is not None:
                yield converted

    late = _Latecomers()
    with dataset.write_beside(path) as file:
        if options.format == "parquet":
            from streamflow.datasets.parquet import write_parquet

            count = write_parquet(map(_encode, rows()), file)
        else:
            count = late.write(rows(), file)
            if late.messages or late.tools:
                file.seek(0)
                file.truncate()
                file.writelines(_encode(row) + b"\n" for row in late.foreshadowed(rows()))
            convert.left_out["metadata"] = count
        if not count:
            reasons = "".join(f"; left out: {what} ({n:,})" for what, n in convert.left_out.items() if n)
            raise DatasetError(f"{dataset.path} has no rows to export{reasons}")
    return ExportResult(path, dataset.state, count, dict(convert.left_out), len(late.moved))


class _Latecomers:
    """Finds what first turns up too far into a file for `datasets`, which would then refuse to load it."""

    def __init__(self) -> None:
        self.messages = False
        """Whether a kind of message comes late: one with new keys, or with another type of content."""
        self.tools = False
        """Whether the `tools` column, or a new form of it, comes late."""
        self.moved: dict[int, Json] = {}
        self._shapes: set[object] = set()
        self._tool_sets: list[object] = []

    def write(self, rows: Iterable[Json], file: BinaryIO) -> int:
        """Write `rows` as they are, and return their number."""
        size = count = 0
        for count, row in enumerate(rows, 1):
            for turn in row.get("messages", ()):
                if len(turn) > 2 or type(turn["content"]) is not str:
                    self._see_message(turn, late=size > _SCHEMA_BYTES)
            if "tools" in row and len(self._tool_sets) < _TOOL_SETS:
                self._see_tools(count, row, late=size > _SCHEMA_BYTES)
            size += file.write(_encode(row) + b"\n")
        return count

    def _see_message(self, turn: Json, late: bool) -> None:
        if (shape := (*turn, type(turn["content"]))) not in self._shapes:
            self._shapes.add(shape)
            self.messages |= late

    def _see_tools(self, number: int, row: Json, late: bool) -> None:
        if (tools := row["tools"]) in self._tool_sets:
            return
        if late and type(tools) is not str:  # nothing valid can stand for a list of tools but that list
            self.tools, self.moved[number] = True, row
        elif late and not self._tool_sets:
            self.tools = True
        self._tool_sets.append(tools)

    def foreshadowed(self, rows: Iterable[Json]) -> Iterator[Json]:
        """The same rows, with a start that means the same to a trainer but leaves the types open."""
        yield from self.moved.values()
        for count, row in enumerate(rows, 1):
            if count == 1 and self.messages:
                # Messages with unlike keys are read as free-form JSON. A weight of 1 is the default.
                row["messages"][-1]["weight"] = 1
            if count == 1 and self.tools and not self.moved:
                row["tools"] = "null"
            if count not in self.moved:
                yield row
