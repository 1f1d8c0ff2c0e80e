"""Prompts from a sheet of an Excel or OpenDocument file. Cells become text, as they would in CSV."""

import re
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import BytesIO
from zipfile import BadZipFile, ZipFile

from streamflow.errors import MissingExtraError
from streamflow.jobs.inputs.header import Header, candidates, find_header
from streamflow.jobs.inputs.rows import PromptMaker, listed
from streamflow.jobs.inputs.source import BLOCK, Source
from streamflow.jobs.prompt import InputError, Prompt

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

_Row = tuple[int, list[str | None]]


def read_spreadsheet(source: Source, blocks: Iterable[bytes], maker: PromptMaker) -> Iterator[Prompt]:
    """A prompt for each row that is not blank, with the row's number as its line. The sheet is held in memory."""
    content = b"".join(blocks)
    try:
        if content.startswith(b"PK") and _lacks_values(content):
            raise InputError(
                f"{source.name} has formulas whose values were never worked out; "
                "open it in Excel or LibreOffice, and save it again"
            )
        with CalamineWorkbook.from_filelike(BytesIO(content)) as workbook:
            sheet = _choose(workbook, maker)
    except (CalamineError, BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OSError) as error:
        raise InputError(f"{source.name} cannot be read as a spreadsheet ({error}); save it as CSV UTF-8") from None
    rows = _rows(sheet)
    if (header := find_header(_readings(rows, maker), maker)) is None:
        return
    source.rows = sheet.total_height + 1 - header.line
    keys = header.keys
    for line, cells in _unmerged(_filled(rows, source), sheet):
        columns = zip(keys, header.names, cells, strict=True)
        yield maker.from_json({key: cell for key, name, cell in columns if name or cell}, line)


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
    return any(reading.serves(maker) for reading in candidates(_readings(_rows(sheet), maker), maker))


def _rows(sheet: CalamineSheet) -> Iterator[_Row]:
    return enumerate(([_text(cell) for cell in row] for row in sheet.iter_rows(preserve_errors=True)), 1)


def _filled(rows: Iterable[_Row], source: Source) -> Iterator[_Row]:
    for line, cells in rows:
        if any(cell is None or cell.strip() for cell in cells):
            yield line, cells
        if line % _ROWS_PER_PAUSE == 0:
            source.pause()


def _unmerged(rows: Iterable[_Row], sheet: CalamineSheet) -> Iterator[_Row]:
    """Give each row the value of a cell that is merged down over it. The file holds that in the top row alone."""
    first_column = sheet.start[1] if sheet.start else 0
    starting: dict[int, list[tuple[int, int]]] = {}
    with suppress(MergedCellsNotSupported):
        for (top, left), (bottom, _) in sheet.merged_cell_ranges:
            if 0 <= left - first_column < sheet.width:
                starting.setdefault(top + 1, []).append((left - first_column, bottom + 1))
    merged: dict[int, tuple[int, str | None]] = {}
    for line, cells in rows:
        for place, last_line in starting.get(line, ()):
            merged[place] = last_line, cells[place]
        for place, (last_line, value) in merged.items():
            if line <= last_line:
                cells[place] = value
        yield line, cells


def _readings(rows: Iterable[_Row], maker: PromptMaker) -> Iterator[Header]:
    return (Header(line, maker.respell((cell or "").strip() for cell in cells)) for line, cells in rows)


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
