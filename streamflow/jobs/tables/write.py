"""Laying out a table's columns and writing it, in bounded memory. Everything here blocks."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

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
from streamflow.jobs.tables.rows import Results, TableRow, table_rows

_BATCH_BYTES = 4 * 2**20
_SMALL_BATCH_BYTES = 2**17  # quicker, since it stays in the processor's cache
_FORMULA = re.compile(r"[\t\r]|\s*+[-=+@\uff0d\uff1d\uff0b\uff20]")
_NUMBER = re.compile(r"\s*+[-+](?:[0-9][0-9,]*+\.?[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?%?\s*+")


def write_table(
    parts: list[Results], file: BinaryIO, path: Path, *, exact: bool, check: Callable[[], None] = lambda: None
) -> TableReport:
    """Write the results of a job, or of its shards, in the format that `path` names. `check` may raise to cancel."""
    return fill(_open_writer(path, parts[0], exact), parts, file, check)


def to_arrow(results: Results) -> Any:
    """The results of a job as a `pyarrow.Table`."""
    from streamflow.jobs.tables.arrow import TableMaker

    fill(writer := TableMaker(results.columns), [results], io.BytesIO(), lambda: None)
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


def fill(writer: Writer, parts: list[Results], file: BinaryIO, check: Callable[[], None]) -> TableReport:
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
