"""Prompts from CSV and TSV, where every cell stays the text that it was, and finding the header of any table."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from streamflow.jobs.inputs.opening import listed
from streamflow.jobs.inputs.options import LINE_LIMIT, TOO_LONG
from streamflow.jobs.inputs.rows import PromptMaker
from streamflow.jobs.inputs.source import (
    FRAME,
    NOT_TEXT,
    OVERLONG,
    UNDECODABLE,
    Content,
    LineEndings,
    flaw_in,
    split_lines,
)
from streamflow.jobs.rows import InputError, Prompt

HEADER_SEARCH = 30

# Excel's hint at the delimiter, a code fence or a comment. A lone "#" is the name of a column of numbers.
_REMARK = re.compile(r"sep=.?|```\w*|#.+")
# A sentence, a long text or a number is seldom the name of a column.
_LIKE_A_VALUE = re.compile(r".{60,}|.*[?!]|.* .*\.|[-+]?[\d.,]+", re.DOTALL)

_HEADER_LIMIT = 2**20
_LINES_REMEMBERED = 1024
_NO_ROW = re.compile(rf"|sep=.|{FRAME.pattern}")
_DELIMITERS = ",;\t|"
# A table of one column has no delimiter, so that its commas need no quotes.
_NO_DELIMITER = "\udcfd"
_STRAY_QUOTE = 'a quote is not closed, or one inside a quoted cell is not doubled ("")'
_JOINED = "lines {} to {} may be one row with a quoted cell, or a row each; save the table as CSV or JSON Lines"

_Record = tuple[int, list[str] | str]
"""A row's first line, and its cells or what is wrong with it."""


class Header(NamedTuple):
    """A line, read as the names of columns. A column with no name has an empty one."""

    line: int
    names: list[str]
    delimiter: str = ""
    spaced: bool = False  # a space follows each delimiter
    height: int = 1  # in lines, since a quoted name may hold line breaks
    headings: tuple[str, ...] = ()  # the names as the input spells them
    cell_counts: Mapping[str, int] = {}  # how many cells each delimiter would make of the line

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))

    @property
    def keys(self) -> list[str]:
        """The names, with `column_3` for a third column that has none."""
        return [name or f"column_{place}" for place, name in enumerate(self.names, 1)]

    def serves(self, maker: PromptMaker) -> bool:
        """Whether it names a column that prompts are made of."""
        return maker.serves(self.names)

    def announce(self, maker: PromptMaker) -> None:
        """Tell `maker` the table's columns."""
        spelled = zip(self.headings or self.names, self.names, strict=True)
        maker.columns.add(self.keys, (heading if name else "" for heading, name in spelled))


def numbered_header(line: int, filled: int, width: int, maker: PromptMaker) -> Header:
    """The header of a table that has none, and starts on `line`. Columns past `filled` count where not empty."""
    names = [f"column_{place}" if place <= filled else "" for place in range(1, width + 1)]
    header = Header(line, names, height=0)
    if maker.needs_prompt and not header.serves(maker):
        raise InputError(_unserving(header, maker))
    return header


def candidates(readings: Iterable[Header], maker: PromptMaker) -> Iterator[Header]:
    """The readings of the first lines that are not blank, or only of the line that the options name."""
    chosen = maker.options.header_line
    filled = (reading for reading in readings if reading.width and reading.line >= (chosen or 1))
    return islice(filled, 1 if chosen else HEADER_SEARCH)


def find_header(readings: Iterable[Header], maker: PromptMaker) -> Header | None:
    """Take readings of successive lines, up to the first that names a wanted column. A blank input has none.

    If no column is needed and no line names one, the header is the likeliest line, which the readings have passed.
    """
    above: list[Header] = []
    for reading in candidates(readings, maker):
        if reading.serves(maker) and (maker.needs_prompt or not _rivals(above, reading)):
            return _checked(reading, above, maker)
        above.append(reading)
    if above:
        likeliest = _likeliest(above)
        if maker.needs_prompt:
            raise InputError(_unserving(likeliest, maker))
        titles = above[: above.index(likeliest)]
        if any(_may_be_header(title, likeliest) for title in titles):
            raise InputError(
                f"{maker.source}: the header may be line {above[0].line} or line {likeliest.line}; "
                "name it with --header-line"
            )
        return _checked(likeliest, [], maker)
    if chosen := maker.options.header_line:
        raise InputError(f"{maker.source}:{chosen}: there is no header here; give its line with --header-line")
    return None


def check_distinct(keys: list[str], place: str) -> None:
    for name, times in Counter(keys).most_common(1):
        if times > 1:
            raise InputError(f"{place}: two columns are named {name[:60]!r}; rename one")


def _weight(reading: Header) -> int:
    """How much it looks like a header or a row."""
    return 0 if _REMARK.fullmatch(reading.names[0]) else reading.width


def _may_be_header(title: Header, below: Header) -> bool:
    """A title that a spreadsheet saved has one cell, padded with delimiters. A comment is narrower than the table."""
    if _weight(title):
        return len(title.names) == 1 or title.width > 1
    return title.width >= below.width > 1


def _likeliest(readings: list[Header]) -> Header:
    """The line to call the header when none names a wanted column: the first of the widest that look like names."""

    def likeness(reading: Header) -> tuple[bool, int, int]:
        # A delimiter that is the table's own splits many lines alike; one inside a cell does not.
        alike = sum(_splits_alike(reading, other) for other in readings)
        names = _weight(reading) > 0 and not any(map(_LIKE_A_VALUE.fullmatch, reading.names))
        return names, min(alike, len(readings) // 2 + 1), _weight(reading)

    best = max(readings, key=likeness)
    if not likeness(best)[0]:
        return next((reading for reading in readings if _weight(reading) > 1), readings[0])
    # An earlier line that is as wide is the header, whatever its names.
    return next(each for each in readings if each.delimiter == best.delimiter and _weight(each) >= best.width)


def _rivals(above: list[Header], header: Header) -> list[Header]:
    """The lines above `header` that may be the real one: as wide, or split as it is by a delimiter of their own."""
    rivals = [
        each
        for each in above
        if _weight(each) >= header.width
        or (_weight(each) > 1 and each.delimiter != header.delimiter and _splits_alike(each, header))
    ]
    return [] if len(rivals) == 1 and rivals[0].width == 1 else rivals  # a single column may have one title


def _splits_alike(one: Header, other: Header) -> bool:
    return other.cell_counts.get(one.delimiter) == len(one.names)


def _checked(header: Header, above: list[Header], maker: PromptMaker) -> Header:
    """Refuse to skip lines that may be rows, and names that cannot be used."""
    if rivals := _rivals(above, header):
        advice = f"or if line {header.line} is the header, pass --header-line {header.line}"
        raise InputError(f"{_unserving(_likeliest(rivals), maker)}; {advice}")
    if UNDECODABLE in "".join(header.names):
        raise InputError(f"{maker.source}:{header.line}: {NOT_TEXT}")
    check_distinct(header.keys, f"{maker.source}:{header.line}")
    return header


def _unserving(reading: Header, maker: PromptMaker) -> str:
    reason = NOT_TEXT if UNDECODABLE in "".join(reading.names) else maker.no_column(filter(None, reading.names))
    if reading.height and any(map(_LIKE_A_VALUE.fullmatch, reading.names)):
        reason += "; or if the table has no header, pass --header-line 0"
    return f"{maker.source}:{reading.line}: {reason}"


def read_table(content: Content, maker: PromptMaker) -> Iterator[Prompt]:
    endings = LineEndings() if maker.keep_cells else None
    return Table(split_lines(content.text(endings)), maker).prompts(endings)


class Table:
    """Reads a table from its lines. Only the parser knows where a row ends, so lines that it took can be put back."""

    def __init__(self, lines: Iterable[str], maker: PromptMaker) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), 2 * LINE_LIMIT))  # the limit on rows is checked here
        self._lines, self._maker = iter(lines), maker
        self._again: deque[str] = deque()
        self._taken: list[str] = []
        self._line = 1  # the number of the first line taken

    def prompts(self, endings: LineEndings | None = None) -> Iterator[Prompt]:
        """A prompt for each row that is not blank and does not repeat the header."""
        maker = self._maker
        if (header := self._header()) is None:
            return
        self._skip(header.line + header.height - self._line)
        header.announce(maker)
        keys = header.keys
        unnamed = [key for key, name in zip(keys, header.names, strict=True) if not name]
        needed = max(place for place, name in enumerate(header.names, 1) if name)
        last_name = keys[needed - 1].casefold()
        for line, cells in self._records(header):
            if isinstance(cells, str):
                yield maker.failed(line, cells)
                continue
            text = "".join(cells)
            if not text.isascii() and (flaw := flaw_in(text)):
                legible = (cell.encode(errors="replace").decode() for cell in cells)
                yield maker.failed(line, flaw, {key: cell for key, cell in zip(keys, legible, strict=False) if cell})
                continue
            if not text or text.isspace() or (len(cells) == 1 and FRAME.fullmatch(text)):
                continue
            row = dict(zip(keys, cells, strict=False))
            if len(cells) != len(keys) and (len(cells) < needed or "".join(cells[len(keys) :]).strip()):
                advice = "put quotes around a cell that holds the delimiter or a line break"
                yield maker.failed(line, f"the header has {needed} cells and this row {len(cells)}; {advice}", row)
                continue
            if cells[needed - 1].casefold() == last_name and header.width > 1 and self._names(cells) == header.names:
                continue  # the header again, as in files joined end to end
            for key in unnamed:
                if row.get(key) == "":
                    del row[key]
            if endings is not None and "\n" in text:
                yield maker.from_json(row, line, 0, endings.restore(list(row.values()), line))
                continue
            if endings is not None and line % _LINES_REMEMBERED == 0:
                endings.forget(line)
            yield maker.from_json(row, line)

    def _header(self) -> Header | None:
        if self._maker.options.header_line == 0:
            return self._no_header()
        if self._maker.needs_prompt:
            return find_header(self.readings(), self._maker)
        # The search may then pass the header, so it runs on a copy of the first lines.
        return find_header(Table(self._peek(2 * HEADER_SEARCH), self._maker).readings(), self._maker)

    def _no_header(self) -> Header | None:
        """Number the columns. The delimiter is the one that splits most of the first rows alike."""
        while (first := self._peek(1)) and _NO_ROW.fullmatch(first[0].strip()):
            self._skip(1)
        if not first:
            return None
        lines = [f"{text}\n" for text in self._peek(HEADER_SEARCH)]
        chosen, splits = self._maker.options.delimiter, []
        for delimiter in chosen or _DELIMITERS:
            rows = [cells for cells in csv.reader(lines, delimiter=delimiter) if "".join(cells).strip()] or [[""]]
            width, times = Counter(map(len, rows)).most_common(1)[0]
            if chosen or (width > 1 and 2 * times > len(rows)):
                splits.append((times / len(rows), delimiter == "\t", delimiter, [r for r in rows if len(r) == width]))
        *best, delimiter, rows = max(splits, default=(1, False, _NO_DELIMITER, [first]))
        if len(rivals := [each for *score, each, _ in splits if score == best]) > 1:
            raise InputError(f"{self._maker.source}: {listed(rivals)} may each separate its cells; pass --delimiter")
        filled = max((place for cells in rows for place, cell in enumerate(cells, 1) if cell.strip()), default=1)
        header = numbered_header(self._line, filled, len(rows[0]), self._maker)
        return header._replace(delimiter=delimiter, spaced=_is_spaced(first[0], delimiter))

    def readings(self) -> Iterator[Header]:
        """Each line as a header, split at the delimiter that gives a wanted column, or else the most columns."""
        delimiters = self._maker.options.delimiter or _DELIMITERS
        while (text := next(self._take(), None)) is not None:
            self._advance(0)
            if len(text) > _HEADER_LIMIT or OVERLONG in text:
                raise InputError(f"{self._maker.source}:{self._line}: a header is larger than the limit of 1 MiB")
            if not text.isspace():
                options = [self._read_header(text, delimiter) for delimiter in delimiters]
                best = max(options, key=lambda header: (header.serves(self._maker), len(header.names)))
                yield best._replace(cell_counts={each.delimiter: len(each.names) for each in options})
            self._skip(1)

    def _read_header(self, text: str, delimiter: str) -> Header:
        lines = (line.lstrip("\ufeff") for line in islice(self._take(), HEADER_SEARCH))
        try:
            cells = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
            height = len(self._taken)
        except csv.Error:
            cells, height = text.split(delimiter), 1
        self._advance(0)
        spaced = _is_spaced(text, delimiter)
        delimiter = delimiter if len(cells) > 1 else _NO_DELIMITER
        return Header(self._line, self._names(cells), delimiter, spaced, height, tuple(cells))

    def _names(self, cells: list[str]) -> list[str]:
        return self._maker.respell(cell.lstrip("\ufeff").strip() for cell in cells)

    def _records(self, header: Header) -> Iterator[_Record]:
        """A misplaced quote costs no line but its own."""
        taken = self._taken
        while True:
            try:
                for cells in _parse(self._take(), header):
                    if len(taken) > 1 and all(_is_bare_tsv(text, header) and text[0] != "\t" for text in taken):
                        yield self._line, _JOINED.format(self._line, self._line + len(taken) - 1)
                    else:
                        yield self._line, cells
                    self._line += len(taken)
                    taken.clear()
                return
            except csv.Error:
                # The last line may start a sound row. Any other that left a quote open would fail as the first did.
                apart = taken[:-1] or taken
                yield from enumerate((_parse_alone(text, header) for text in apart), self._line)
                self._advance(len(apart))

    def _take(self) -> Iterator[str]:
        """The next lines, each of which is held until the reading advances past it."""
        again, lines, taken, size = self._again, self._lines, self._taken, 0
        while (text := again.popleft() if again else next(lines, None)) is not None:
            size = size + 1 + len(text) if taken else len(text)
            if size > LINE_LIMIT:
                raise InputError(f"{self._maker.source}:{self._line}: {TOO_LONG}, or a quote in it is not closed")
            taken.append(text)
            yield text + "\n"

    def _advance(self, count: int) -> None:
        """Move past `count` of the lines taken, and put back the rest."""
        self._again.extendleft(reversed(self._taken[count:]))
        self._taken.clear()
        self._line += count

    def _peek(self, count: int) -> list[str]:
        lines = [text[:-1] for text in islice(self._take(), count)]
        self._advance(0)
        return lines

    def _skip(self, count: int) -> None:
        self._advance(len(list(islice(self._take(), count))))


def _is_spaced(text: str, delimiter: str) -> bool:
    return 0 < text.count(delimiter) == text.count(delimiter + " ")


def _parse(lines: Iterable[str], header: Header) -> Iterator[list[str]]:
    return csv.reader(lines, delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)


def _parse_alone(text: str, header: Header) -> list[str] | str:
    try:
        return next(_parse([text], header))
    except csv.Error:
        return text.split("\t") if _is_bare_tsv(text, header) else _STRAY_QUOTE


def _is_bare_tsv(text: str, header: Header) -> bool:
    """Whether the line is a whole row if its quotes mean nothing, as in much TSV."""
    return header.delimiter == "\t" and text.count("\t") == len(header.names) - 1
