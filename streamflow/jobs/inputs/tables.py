"""Prompts from CSV and TSV. Every cell stays the text that it was."""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from streamflow.jobs.inputs.options import LINE_LIMIT, TOO_LONG
from streamflow.jobs.inputs.rows import PromptMaker
from streamflow.jobs.inputs.source import FRAME, NOT_TEXT, OVERLONG, UNDECODABLE
from streamflow.jobs.prompt import InputError, Prompt

HEADER_SEARCH = 30

_DELIMITERS = ",;\t|"
# A table of one column has no delimiter, so that its commas need no quotes.
_NO_DELIMITER = "\udcfd"
_STRAY_QUOTE = 'a quote is not closed, or one inside a quoted cell is not doubled ("")'
_JOINED = "lines {} to {} may be one row with a quoted cell, or a row each; save the table as CSV or JSON Lines"


class Header(NamedTuple):
    """A line, read as the names of columns. A column with no name has an empty one."""

    line: int
    names: list[str]
    delimiter: str
    spaced: bool

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))


def read_header(text: str, line: int, maker: PromptMaker) -> Header:
    """Split `text` at the delimiter that gives a wanted column, or failing that the most columns."""
    readings = []
    for delimiter in maker.options.delimiter or _DELIMITERS:
        cells = next(csv.reader([text[:100_000].lstrip("\ufeff")], delimiter=delimiter, skipinitialspace=True), [])
        names = maker.respell(cell.strip() for cell in cells)
        spaced = 0 < text.count(delimiter) == text.count(delimiter + " ")
        readings.append(Header(line, names, delimiter if len(names) > 1 else _NO_DELIMITER, spaced))
    return max(readings, key=lambda header: (is_header(header, maker), len(header.names)))


def is_header(header: Header, maker: PromptMaker) -> bool:
    """Whether the line names a column that prompts are made of."""
    return not maker.wanted.isdisjoint(header.names)


def _find_header(lines: Iterator[str], maker: PromptMaker) -> Header | None:
    """Read up to the header, past any title. An input with only blank lines has none."""
    chosen = maker.options.header_line
    first = chosen or 1
    widest: Header | None = None
    for line, text in enumerate(islice(lines, first - 1, chosen or HEADER_SEARCH), first):
        header = read_header(text, line, maker)
        if is_header(header, maker):
            if widest is not None and widest.width >= max(header.width, 2):
                raise InputError(
                    f"{maker.source}:{widest.line}: {maker.no_column(filter(None, widest.names))}; "
                    f"or if line {line} is the header, pass --header-line {line}"
                )
            return _checked(header, maker)
        if header.width > (widest.width if widest else 0) and not re.fullmatch(r"sep=.|#.*", text):
            widest = header
    if widest is not None:
        reason = NOT_TEXT if UNDECODABLE in "".join(widest.names) else maker.no_column(filter(None, widest.names))
        raise InputError(f"{maker.source}:{widest.line}: {reason}")
    if chosen or any(text.strip() for text in lines):
        raise InputError(f"{maker.source}:{first}: there is no header here; give its line with --header-line")
    return None


def _checked(header: Header, maker: PromptMaker) -> Header:
    seen = set()
    for name in filter(None, header.names):
        if UNDECODABLE in name:
            raise InputError(f"{maker.source}:{header.line}: {NOT_TEXT}")
        if name in seen:
            raise InputError(f"{maker.source}:{header.line}: two columns are named {name!r}; rename one")
        seen.add(name)
    return header


def read_table(lines: Iterator[str], maker: PromptMaker) -> Iterator[Prompt]:
    """A prompt for each row that is not blank and does not repeat the header."""
    csv.field_size_limit(max(csv.field_size_limit(), LINE_LIMIT))
    if (header := _find_header(lines, maker)) is None:
        return
    names = [name or f"column_{place}" for place, name in enumerate(header.names, 1)]
    unnamed = [name for name, given in zip(names, header.names, strict=True) if not given]
    width = len(names)
    needed = max(place for place, name in enumerate(header.names, 1) if name)
    last_name = names[needed - 1].casefold()
    for line, cells in _records(lines, header):
        if isinstance(cells, str):
            yield maker.failed(line, cells)
            continue
        text = "".join(cells)
        if not text.isascii() and (UNDECODABLE in text or OVERLONG in text):
            yield maker.failed(line, TOO_LONG if OVERLONG in text else NOT_TEXT)
            continue
        if not text or text.isspace() or (len(cells) == 1 and FRAME.fullmatch(text)):
            continue
        row = dict(zip(names, cells, strict=False))
        if len(cells) != width and (len(cells) < needed or "".join(cells[width:]).strip()):
            advice = "put quotes around a cell that holds the delimiter or a line break"
            yield maker.failed(line, f"the header has {needed} cells and this row {len(cells)}; {advice}", row)
            continue
        if cells[needed - 1].casefold() == last_name and _repeats(header, cells, maker):
            continue
        for name in unnamed:
            if row.get(name) == "":
                del row[name]
        yield maker.from_json(row, line)


def _repeats(header: Header, cells: list[str], maker: PromptMaker) -> bool:
    """Whether this is the header again, as in files joined end to end."""
    return header.width > 1 and maker.respell(cell.strip("\ufeff ") for cell in cells) == header.names


def _records(lines: Iterator[str], header: Header) -> Iterator[tuple[int, list[str] | str]]:
    """Each record's first line, and its cells or what is wrong. A misplaced quote costs no line but its own."""
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while (text := again.popleft() if again else next(lines, None)) is not None:
            taken.append(text)
            yield text + "\n"

    line = header.line + 1
    while True:
        try:
            for cells in csv.reader(feed(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True):
                if len(taken) > 1 and all(_is_bare_tsv(text, header) and text[0] != "\t" for text in taken):
                    yield line, _JOINED.format(line, line + len(taken) - 1)
                else:
                    yield line, cells
                line += len(taken)
                taken.clear()
            return
        except csv.Error:
            yield line, taken[0].split("\t") if _is_bare_tsv(taken[0], header) else _STRAY_QUOTE
            line += 1
            again.extendleft(reversed(taken[1:]))
            taken.clear()


def _is_bare_tsv(text: str, header: Header) -> bool:
    """Whether the line is a whole row if its quotes mean nothing, as in much TSV."""
    return header.delimiter == "\t" and text.count("\t") == len(header.names) - 1
