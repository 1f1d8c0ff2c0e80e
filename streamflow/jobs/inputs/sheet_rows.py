"""Prompts from a sheet of an Excel or OpenDocument file. Cells become text, as they would in CSV."""

import re
import zlib
from collections.abc import Iterable, Iterator
from datetime import date, time
from io import BytesIO
from typing import Any
from xml.parsers import expat
from zipfile import BadZipFile, ZipFile

from streamflow.errors import MissingExtraError
from streamflow.jobs.inputs.csv_rows import Header, candidates, find_header, numbered_header
from streamflow.jobs.inputs.opening import listed
from streamflow.jobs.inputs.rows import PromptMaker
from streamflow.jobs.inputs.source import BLOCK, Content, Source
from streamflow.jobs.rows import InputError, Prompt, date_cell

try:
    from python_calamine import (
        CalamineError,
        CalamineSheet,
        CalamineWorkbook,
        CellError,
        MergedCellsNotSupported,
        SheetVisibleEnum,
    )
except ImportError:
    raise MissingExtraError("Reading a spreadsheet that is not saved as CSV", "spreadsheet") from None

_ROWS_PER_PAUSE = 256
# A cell with a formula, and no value or a 0. The type "str" is for a formula whose value is text, which may be empty.
_FORMULA = re.compile(
    rb"""<(?:\w+:)?c\b(?![^<>]*t="str")[^<>]*+>\s*+
    <(?:\w+:)?f\b[^<>]*+>(?:[^<]*+</(?:\w+:)?f>)?\s*+
    (?:<(?:\w+:)?v\s*/>|<(?:\w+:)?v>(?P<zero>0)?</(?:\w+:)?v>)?\s*+</(?:\w+:)?c>""",
    re.VERBOSE,
)

_Row = tuple[int, list[Any]]
"""A row's number, and its cells."""

_Merge = tuple[int, int, int]
"""A merged cell's column, first row and last row, counted from 0."""


def read_spreadsheet(whole: Content, maker: PromptMaker) -> Iterator[Prompt]:
    """A prompt for each row that is not blank, with the row's number as its line. The sheet is held in memory."""
    source, content = whole.source, b"".join(whole.blocks())
    try:
        if content.startswith(b"PK") and _lacks_values(content):
            raise InputError(
                f"{source.name} has formulas whose values were never worked out; "
                "open it in Excel or LibreOffice, and save it again"
            )
        with CalamineWorkbook.from_filelike(BytesIO(content)) as workbook:
            sheet = _choose(workbook, maker)
        merges = _merges(sheet, content)
    except (CalamineError, BadZipFile, zlib.error, expat.error, EOFError, ValueError, RuntimeError, OSError) as error:
        raise InputError(f"{source.name} cannot be read as a spreadsheet ({error}); save it as CSV UTF-8") from None
    if maker.options.header_line == 0:
        header = numbered_header(0, sheet.width, sheet.width, maker) if sheet.height else None
    else:
        header = find_header(_readings(sheet, maker), maker)
    if header is None:
        return
    header.announce(maker)
    source.expect(sheet.total_height + 1 - header.line)
    keys, unnamed = header.keys, [place for place, name in enumerate(header.names) if not name]
    for line, cells in _unmerged(_filled(sheet, header.line, source), merges, sheet):
        row = dict(zip(keys, cells, strict=True))
        for place in unnamed:
            if not _text(cells[place]):
                del row[keys[place]]
        texts = {key: cell if type(cell) is str else _text(cell) for key, cell in row.items()}
        yield maker.from_json(texts, line, 0, list(map(_exact, row.values())) if maker.keep_cells else None)


def _lacks_values(content: bytes) -> bool:
    """Whether a program wrote formulas without their values, which calamine would give as empty cells or as 0.

    Reading the archive also compares its checksums. Calamine does not, so a damaged one could give only some rows.
    """
    with ZipFile(BytesIO(content)) as archive:
        empty = zero = unworked = False
        for name in archive.namelist():
            with archive.open(name) as part:
                window = b""
                while block := part.read(16 * BLOCK):
                    window = window[-BLOCK:] + block
                    unworked |= name == "xl/workbook.xml" and b'fullCalcOnLoad="1"' in window
                    if name.startswith("xl/worksheets/") and (b"<f" in window or b":f" in window):
                        values = set(_FORMULA.findall(window))
                        empty, zero = empty or b"" in values, zero or b"0" in values
    return empty or (zero and unworked)


def _choose(workbook: CalamineWorkbook, maker: PromptMaker) -> CalamineSheet:
    """The sheet that the options name, or else the only visible one that could be meant."""
    if (name := maker.options.sheet) is not None:
        if name not in workbook.sheet_names:
            raise InputError(f"{maker.source} has no sheet {name!r}, only {listed(workbook.sheet_names)}")
        return _sheet(workbook, name)
    visible = [about.name for about in workbook.sheets_metadata if about.visible == SheetVisibleEnum.Visible]
    sheets = (_sheet(workbook, name) for name in visible)
    filled = [sheet for sheet in sheets if sheet.height]
    if not filled:
        raise InputError(f"{maker.source} has no visible sheet with anything in it")
    meant = [sheet for sheet in filled if _has_prompts(sheet, maker)] or filled
    if len(meant) > 1:
        names = listed(sheet.name for sheet in meant)
        raise InputError(f"{maker.source} has several sheets ({names}); choose one with --sheet")
    return meant[0]


def _sheet(workbook: CalamineWorkbook, name: str) -> CalamineSheet:
    try:
        return workbook.get_sheet_by_name(name, load_merged_cells=True)
    except MergedCellsNotSupported:  # OpenDocument
        return workbook.get_sheet_by_name(name, load_merged_cells=False)


def _has_prompts(sheet: CalamineSheet, maker: PromptMaker) -> bool:
    return any(reading.serves(maker) for reading in candidates(_readings(sheet, maker), maker))


def _rows(sheet: CalamineSheet) -> Iterator[_Row]:
    return enumerate(sheet.iter_rows(preserve_errors=True), 1)


def _filled(sheet: CalamineSheet, below: int, source: Source) -> Iterator[_Row]:
    for line, cells in _rows(sheet):
        if line > below and any(type(cell) is not str or cell.strip() for cell in cells):
            yield line, cells
        if line % _ROWS_PER_PAUSE == 0:
            source.pause()


def _merges(sheet: CalamineSheet, content: bytes) -> list[_Merge]:
    try:
        return [(left, top, bottom) for (top, left), (bottom, _) in sheet.merged_cell_ranges]
    except MergedCellsNotSupported:
        with ZipFile(BytesIO(content)) as archive:
            xml = archive.read("content.xml") if "content.xml" in archive.namelist() else b""
        return _OpenDocumentMerges(sheet.name).parse(xml)


class _OpenDocumentMerges:
    """Finds the merged cells of a sheet in an .ods file, which calamine does not report."""

    def __init__(self, sheet: str) -> None:
        self._sheet, self._inside = sheet, False
        self._row = self._next_row = self._column = 0
        self._merges: list[_Merge] = []

    def parse(self, xml: bytes) -> list[_Merge]:
        if b"number-rows-spanned" in xml:
            parser = expat.ParserCreate()
            parser.StartElementHandler = self._start
            parser.Parse(xml, True)
        return self._merges

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "table:table":
            self._inside = attributes.get("table:name") == self._sheet
        elif self._inside and tag == "table:table-row":
            self._row, self._column = self._next_row, 0
            self._next_row += int(attributes.get("table:number-rows-repeated", 1))
        elif self._inside and tag in ("table:table-cell", "table:covered-table-cell"):
            if (height := int(attributes.get("table:number-rows-spanned", 1))) > 1:
                self._merges.append((self._column, self._row, self._row + height - 1))
            self._column += int(attributes.get("table:number-columns-repeated", 1))


def _unmerged(rows: Iterable[_Row], merges: list[_Merge], sheet: CalamineSheet) -> Iterator[_Row]:
    """Give each row the value of a cell that is merged down over it. The file holds that in the top row alone."""
    first_column = sheet.start[1] if sheet.start else 0
    starting: dict[int, list[tuple[int, int]]] = {}
    for column, top, bottom in merges:
        if 0 <= column - first_column < sheet.width:
            starting.setdefault(top + 1, []).append((column - first_column, bottom + 1))
    merged: dict[int, tuple[int, Any]] = {}
    for line, cells in rows:
        for place, last_line in starting.get(line, ()):
            merged[place] = last_line, cells[place]
        for place, (last_line, value) in merged.items():
            if line <= last_line:
                cells[place] = value
        yield line, cells


def _readings(sheet: CalamineSheet, maker: PromptMaker) -> Iterator[Header]:
    for line, cells in _rows(sheet):
        headings = tuple(_text(cell) or "" for cell in cells)
        yield Header(line, maker.respell(heading.strip() for heading in headings), headings=headings)


def _exact(cell: object) -> object:
    """A cell as a table output gives it back: a number as a number, and a date as a date."""
    if type(cell) is float:
        return int(cell) if cell.is_integer() and abs(cell) < 2**53 else cell
    if type(cell) in (str, bool, int):
        return None if cell == "" else cell
    return date_cell(cell) if isinstance(cell, date | time) else _text(cell)


def _text(cell: object) -> str | None:
    """An error, such as #N/A, is None, so that it is never asked as a prompt."""
    match cell:
        case str():
            return cell
        case bool():
            return str(cell).upper()
        case float():
            # A sheet shows 15 digits, so that 0.1 + 0.2 is 0.3.
            return repr(cell).removesuffix(".0") if cell.is_integer() else f"{cell:.15g}"
        case CellError():
            return None
    return str(cell)
