"""Prompts from a sheet of an Excel or OpenDocument file. Cells become text, as they would in CSV."""

import zlib
from collections.abc import Iterable, Iterator
from datetime import date, time
from io import BytesIO
from typing import Any
from xml.etree.ElementTree import ParseError
from xml.parsers.expat import ExpatError
from zipfile import BadZipFile

from streamflow.errors import MissingExtraError
from streamflow.jobs.inputs.csv_rows import Header, candidates, find_header, numbered_header
from streamflow.jobs.inputs.opening import listed
from streamflow.jobs.inputs.rows import PromptMaker
from streamflow.jobs.inputs.source import Content, Source
from streamflow.jobs.inputs.workbooks import Merge, Survey, survey_workbook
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
_DAMAGE = (CalamineError, BadZipFile, zlib.error, ExpatError, ParseError, EOFError, ValueError, RuntimeError, OSError)

_Row = tuple[int, list[Any]]
"""A row's number, and its cells."""


def read_spreadsheet(whole: Content, maker: PromptMaker) -> Iterator[Prompt]:
    """A prompt for each row that is not blank, with the row's number as its line. The sheet is held in memory."""
    source, content = whole.source, b"".join(whole.blocks())
    try:
        survey = survey_workbook(content, source.name)
        with CalamineWorkbook.from_filelike(BytesIO(content)) as workbook:
            sheet = _choose(workbook, survey, maker)
        merges = _merges(sheet, survey)
    except _DAMAGE as error:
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


def _choose(workbook: CalamineWorkbook, survey: Survey, maker: PromptMaker) -> CalamineSheet:
    """The sheet that the options name, or else the only visible one that could be meant."""
    if (name := maker.options.sheet) is not None:
        if name not in workbook.sheet_names:
            raise InputError(f"{maker.source} has no sheet {name!r}, only {listed(workbook.sheet_names)}")
        return _sheet(workbook, survey, name)
    visible = [about.name for about in workbook.sheets_metadata if about.visible == SheetVisibleEnum.Visible]
    sheets = (_sheet(workbook, survey, name) for name in visible)
    filled = [sheet for sheet in sheets if sheet.height]
    if not filled:
        raise InputError(f"{maker.source} has no visible sheet with anything in it")
    meant = [sheet for sheet in filled if _has_prompts(sheet, maker)] or filled
    if len(meant) > 1:
        names = listed(sheet.name for sheet in meant)
        raise InputError(f"{maker.source} has several sheets ({names}); choose one with --sheet")
    return meant[0]


def _sheet(workbook: CalamineWorkbook, survey: Survey, name: str) -> CalamineSheet:
    survey.check_extent(name)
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


def _merges(sheet: CalamineSheet, survey: Survey) -> list[Merge]:
    try:
        return [(left, top, bottom) for (top, left), (bottom, _) in sheet.merged_cell_ranges]
    except MergedCellsNotSupported:
        return survey.merges.get(sheet.name, [])


def _unmerged(rows: Iterable[_Row], merges: list[Merge], sheet: CalamineSheet) -> Iterator[_Row]:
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
