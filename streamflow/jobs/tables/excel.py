"""Writing a table as an .xlsx file. Text is always a string cell, never a formula, a link or a number."""

import math
import shutil
from contextlib import ExitStack, suppress
from datetime import date, datetime, time
from pathlib import Path
from traceback import walk_tb
from typing import Any, BinaryIO
from zipfile import ZipFile

import xlsxwriter
from xlsxwriter.exceptions import FileCreateError

from streamflow.jobs.tables.formats import (
    CELL_CHARACTERS,
    SHEET_COLUMNS,
    SHEET_ROWS,
    Key,
    TableReport,
    as_text,
    too_large,
)

_EXACT_INTEGERS = 10**15  # a sheet keeps 15 digits
_WAY_OUT = "export the job with --format table to .csv or .parquet, which costs nothing"
_DATE_FORMATS = {datetime: "yyyy-mm-dd hh:mm:ss", date: "yyyy-mm-dd", time: "hh:mm:ss"}


class ExcelWriter:
    """The rows wait in a temporary folder beside `path`, since the system's own may be held in memory."""

    needs_large_batches = False

    def __init__(self, path: Path) -> None:
        self._scratch, self._held = path.with_name(f".{path.name}.sheet"), ExitStack()

    def widen(self, key: Key, values: list[Any]) -> bool:
        return False

    def start(self, file: BinaryIO, names: dict[Key, str]) -> None:
        if len(names) > SHEET_COLUMNS:
            raise too_large(len(names), SHEET_COLUMNS, "columns", _WAY_OUT)
        shutil.rmtree(self._scratch, ignore_errors=True)  # a kill may have left it
        self._scratch.mkdir(0o700)
        self._held.callback(shutil.rmtree, self._scratch, ignore_errors=True)
        self._book = xlsxwriter.Workbook(file, {"constant_memory": True, "tmpdir": self._scratch, "use_zip64": True})
        self._sheet = self._book.add_worksheet()
        self._is_open = True
        self._held.callback(self._abandon)
        self._sheet.freeze_panes(1, 0)
        self._dates = {kind: self._book.add_format({"num_format": code}) for kind, code in _DATE_FORMATS.items()}
        self._row = self._cut = 0
        self.write([[name] for name in names.values()])

    def write(self, columns: list[list[Any]]) -> None:
        if (rows := self._row - 1 + len(columns[0])) > SHEET_ROWS:
            raise too_large(rows, SHEET_ROWS, "rows", _WAY_OUT)
        for values in zip(*columns, strict=True):
            for column, value in enumerate(values):
                if type(value) is str:
                    self._write_text(column, value)
                elif value is not None:
                    self._write_value(column, value)
            self._row += 1

    def finish(self, rows: int) -> TableReport:
        self._close_book()
        return TableReport(rows, cut=self._cut)

    def close(self) -> None:
        self._held.close()

    def _abandon(self) -> None:
        if self._is_open:  # only closing the workbook closes its temporary file
            with suppress(OSError):
                self._close_book()

    def _close_book(self) -> None:
        self._is_open = False
        try:
            self._book.close()
        except FileCreateError as error:
            cause = error.args[0]  # the OSError, such as that of a full disk
            # XlsxWriter leaves its archive open, and that would print a traceback when it is collected.
            for frame, _ in walk_tb(cause.__traceback__):
                for archive in [each for each in frame.f_locals.values() if isinstance(each, ZipFile)]:
                    with suppress(OSError):
                        archive.close()
            raise cause from None

    def _write_value(self, column: int, value: Any) -> None:
        kind = type(value)
        if kind is bool:
            self._sheet.write_boolean(self._row, column, value)
        elif (kind is int and abs(value) < _EXACT_INTEGERS) or (kind is float and math.isfinite(value)):
            self._sheet.write_number(self._row, column, value)
        elif kind in self._dates and _fits_a_sheet(value):
            self._sheet.write_datetime(self._row, column, value, self._dates[kind])
        else:
            self._write_text(column, as_text(value) or "")

    def _write_text(self, column: int, text: str) -> None:
        # Excel counts in UTF-16, where an emoji is two characters.
        if len(text) > CELL_CHARACTERS // 2 and len(units := text.encode("utf-16-le")) > 2 * CELL_CHARACTERS:
            text = units[: 2 * CELL_CHARACTERS].decode("utf-16-le", "ignore")
            self._cut += 1
        if text.startswith("<r>"):  # XlsxWriter would take it for rich text's XML, and write it unescaped
            self._sheet.write_rich_string(self._row, column, *text[:2], text[2:])
        elif text:
            self._sheet.write_string(self._row, column, text)


def _fits_a_sheet(value: date | time) -> bool:
    """A sheet has no time zones, and programs disagree on its dates before March 1900."""
    return getattr(value, "tzinfo", None) is None and (isinstance(value, time) or value.isoformat() >= "1900-03")
