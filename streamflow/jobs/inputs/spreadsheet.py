"""Prompts from a sheet of an Excel or OpenDocument file. Cells become text, as they would in CSV."""

import zlib
from collections.abc import Iterable, Iterator
from io import BytesIO
from zipfile import BadZipFile, ZipFile

from streamflow.errors import MissingExtraError
from streamflow.jobs.inputs.header import Header, candidates, find_header
from streamflow.jobs.inputs.rows import PromptMaker, listed
from streamflow.jobs.inputs.source import Source
from streamflow.jobs.prompt import InputError, Prompt

try:
    from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, CellError, SheetVisibleEnum
except ImportError:
    raise MissingExtraError("Reading a spreadsheet that is not saved as CSV", "spreadsheet") from None

_ROWS_PER_PAUSE = 256

_Row = tuple[int, list[str | None]]


def read_spreadsheet(source: Source, blocks: Iterable[bytes], maker: PromptMaker) -> Iterator[Prompt]:
    """A prompt for each row that is not blank, with the row's number as its line. The sheet is held in memory."""
    content = b"".join(blocks)
    try:
        _verify(content)
        with CalamineWorkbook.from_filelike(BytesIO(content)) as workbook:
            sheet = _choose(workbook, maker)
    except (CalamineError, BadZipFile, zlib.error, EOFError, ValueError, RuntimeError, OSError) as error:
        raise InputError(f"{source.name} cannot be read as a spreadsheet ({error}); save it as CSV UTF-8") from None
    rows = _rows(sheet)
    if (header := find_header(_readings(rows, maker), maker)) is None:
        return
    source.rows = sheet.total_height + 1 - header.line
    keys = header.keys
    for line, cells in rows:
        if any(cell is None or cell.strip() for cell in cells):
            columns = zip(keys, header.names, cells, strict=True)
            yield maker.from_json({key: cell for key, name, cell in columns if name or cell}, line)
        if line % _ROWS_PER_PAUSE == 0:
            source.pause()


def _verify(content: bytes) -> None:
    """Calamine does not compare an archive's checksums, so a damaged one could give only some of its rows."""
    if content.startswith(b"PK"):
        with ZipFile(BytesIO(content)) as archive:
            if archive.testzip() is not None:
                raise BadZipFile("it is damaged")


def _choose(workbook: CalamineWorkbook, maker: PromptMaker) -> CalamineSheet:
    """The sheet that the options name, or else the only visible one that could be meant."""
    if (name := maker.options.sheet) is not None:
        if name not in workbook.sheet_names:
            raise InputError(f"{maker.source} has no sheet {name!r}, only {listed(workbook.sheet_names)}")
        return workbook.get_sheet_by_name(name, load_merged_cells=False)
    visible = [about.name for about in workbook.sheets_metadata if about.visible == SheetVisibleEnum.Visible]
    sheets = (workbook.get_sheet_by_name(name, load_merged_cells=False) for name in visible)
    filled = [sheet for sheet in sheets if sheet.height]
    if not filled:
        raise InputError(f"{maker.source} has no visible sheet with anything in it")
    meant = [sheet for sheet in filled if _has_prompts(sheet, maker)] or filled
    if len(meant) > 1:
        names = listed(sheet.name for sheet in meant)
        raise InputError(f"{maker.source} has several sheets ({names}); choose one with --sheet")
    return meant[0]


def _has_prompts(sheet: CalamineSheet, maker: PromptMaker) -> bool:
    return any(reading.serves(maker) for reading in candidates(_readings(_rows(sheet), maker), maker))


def _rows(sheet: CalamineSheet) -> Iterator[_Row]:
    return enumerate(([_text(cell) for cell in row] for row in sheet.iter_rows(preserve_errors=True)), 1)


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
            return repr(cell).removesuffix(".0")
        case CellError():
            return None
    return str(cell)
