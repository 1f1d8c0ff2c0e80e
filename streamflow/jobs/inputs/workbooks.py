"""What must be known of an .xlsx or .ods file that calamine does not tell, or tells only once it has loaded a sheet."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from io import BytesIO
from pathlib import PurePosixPath
from xml.etree import ElementTree
from xml.parsers import expat
from zipfile import ZipFile

from streamflow.jobs.inputs.source import BLOCK
from streamflow.jobs.rows import InputError

# Calamine takes 32 bytes for each cell of the rectangle around a sheet's filled ones.
_SMALL_AREA = 2**21
_MOST_AREA_PER_FILLED = 100

# A cell with something in it, and its column and row. Some programs give those only after a gap.
_FILLED = re.compile(
    rb"""<(?:\w+:)?c\b(?=(?:[^<>]*?\sr=["']([A-Z]{1,3})([0-9]{1,9})["'])?)
    (?:[^<>]*+(?<!/)>\s*+<(?!/|(?:\w+:)?v\s*+(?:/>|></))
    |[^<>]*?\st=["']s[^<>]*+(?<!/)>\s*+<[^/])  # an empty value is nothing, unless it is text""",
    re.VERBOSE,
)
# A cell with a formula, and no value or a 0. The type "str" is for a formula whose value is text, which may be empty.
_FORMULA = re.compile(
    rb"""<(?:\w+:)?c\b(?![^<>]*t="str")[^<>]*+>\s*+
    <(?:\w+:)?f\b[^<>]*+>(?:[^<]*+</(?:\w+:)?f>)?\s*+
    (?:<(?:\w+:)?v\s*/>|<(?:\w+:)?v>(?P<zero>0)?</(?:\w+:)?v>)?\s*+</(?:\w+:)?c>""",
    re.VERBOSE,
)

Merge = tuple[int, int, int]
"""A merged cell's column, first row and last row, counted from 0."""


class _Extent:
    """The rectangle around a sheet's filled cells. Rows and columns are counted from 1."""

    def __init__(self) -> None:
        self.filled = self.bottom = self.right = 0
        self._top = self._left = 2**63

    def add(self, rows: Collection[int], columns: Collection[int], filled: int) -> None:
        self._top, self.bottom = min([self._top, *rows]), max([self.bottom, *rows])
        self._left, self.right = min([self._left, *columns]), max([self.right, *columns])
        self.filled += filled

    @property
    def area(self) -> int:
        return (self.bottom - self._top + 1) * (self.right - self._left + 1) if self.bottom else 0


class Survey:
    """The `extents` of a workbook's sheets, by name, and the `merges` of those in OpenDocument."""

    def __init__(self, source: str, extents: dict[str, _Extent], merges: dict[str, list[Merge]]) -> None:
        self._source, self._extents, self.merges = source, extents, merges

    def check_extent(self, sheet: str) -> None:
        """Refuse a sheet whose empty cells would take far more memory than its filled ones."""
        extent = self._extents.get(sheet, _Extent())
        if extent.area > max(_SMALL_AREA, _MOST_AREA_PER_FILLED * extent.filled):
            raise InputError(
                f"{self._source}: the sheet {sheet!r} is nearly empty, but has something as far out as column "
                f"{_column_name(extent.right)} and row {extent.bottom}, and the empty cells between would take too "
                "much memory; delete the stray cells, or copy the table to a new file"
            )


def survey_workbook(content: bytes, source: str) -> Survey:
    """Look through a workbook, and refuse one that calamine would misread. Nothing is learnt of an .xls file."""
    if not content.startswith(b"PK"):
        return Survey(source, {}, {})
    with ZipFile(BytesIO(content)) as archive:
        extents = _scan_parts(archive, source)
        if "content.xml" not in archive.namelist():
            return Survey(source, {sheet: extents[part] for sheet, part in _sheet_parts(archive)}, {})
        document = _OpenDocument(archive)
    survey = Survey(source, document.extents, document.merges)
    for sheet in document.extents:  # calamine loads all of them as it opens the file
        survey.check_extent(sheet)
    return survey


def _scan_parts(archive: ZipFile, source: str) -> defaultdict[str, _Extent]:
    """The extent of each worksheet of an .xlsx file, by the name of its part, without the folder.

    It refuses formulas that a program wrote without their values, which calamine would give as empty cells or as 0.
    Reading the archive also compares its checksums. Calamine does not, so a damaged one could give only some rows.
    """
    extents: defaultdict[str, _Extent] = defaultdict(_Extent)
    empty = zero = unworked = False
    for name in archive.namelist():
        for window in _windows(archive, name):
            unworked |= name == "xl/workbook.xml" and b'fullCalcOnLoad="1"' in window
            if not name.startswith("xl/worksheets/"):
                continue
            if b"<f" in window or b":f" in window:
                values = set(_FORMULA.findall(window))
                empty, zero = empty or b"" in values, zero or b"0" in values
            if cells := _FILLED.findall(window):
                rows, columns = {int(row) for _, row in cells if row}, {column for column, _ in cells if column}
                extents[PurePosixPath(name).name].add(rows, list(map(_column_number, columns)), len(cells))
    if empty or (zero and unworked):
        raise InputError(
            f"{source} has formulas whose values were never worked out; "
            "open it in Excel or LibreOffice, and save it again"
        )
    return extents


def _windows(archive: ZipFile, name: str) -> Iterator[bytes]:
    """A part's bytes, in pieces that overlap, so that each cell is whole in one of them."""
    with archive.open(name) as part:
        window = b""
        while block := part.read(16 * BLOCK):
            yield (window := window[-BLOCK:] + block)


def _sheet_parts(archive: ZipFile) -> Iterator[tuple[str, str]]:
    """The name of each sheet of an .xlsx file, and that of its part, without the folder."""
    names = "xl/workbook.xml", "xl/_rels/workbook.xml.rels"
    if set(names) <= set(archive.namelist()):
        workbook, links = (ElementTree.fromstring(archive.read(name)) for name in names)
        targets = {link.get("Id"): link.get("Target", "") for link in links}
        for sheet in workbook.iterfind(".//{*}sheet"):
            link = next((value for key, value in sheet.items() if key.endswith("}id")), None)
            yield sheet.get("name", ""), PurePosixPath(targets.get(link, "")).name


def _column_number(name: bytes) -> int:
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(name)))


def _column_name(number: int) -> str:
    before, last = divmod(number - 1, 26)
    return (_column_name(before) if before else "") + chr(ord("A") + last)


class _OpenDocument:
    """The extent and the merged cells of each sheet of an .ods file."""

    def __init__(self, archive: ZipFile) -> None:
        self.extents: defaultdict[str, _Extent] = defaultdict(_Extent)
        self.merges: defaultdict[str, list[Merge]] = defaultdict(list)
        self._sheet = ""
        self._row = self._next_row = self._column = 0
        parser = expat.ParserCreate()
        parser.StartElementHandler = self._start
        with archive.open("content.xml") as part:
            parser.ParseFile(part)

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "table:table":
            self._sheet, self._next_row = attributes.get("table:name", ""), 0
        elif tag == "table:table-row":
            self._row, self._column = self._next_row, 0
            self._next_row += int(attributes.get("table:number-rows-repeated", 1))
        elif tag in ("table:table-cell", "table:covered-table-cell"):
            column, width = self._column, int(attributes.get("table:number-columns-repeated", 1))
            self._column += width
            if (height := int(attributes.get("table:number-rows-spanned", 1))) > 1:
                self.merges[self._sheet].append((column, self._row, self._row + height - 1))
            if "office:value-type" in attributes:
                filled = width * (self._next_row - self._row)
                self.extents[self._sheet].add((self._row + 1, self._next_row), (column + 1, self._column), filled)
