"""Finding the line of a table or a sheet that names its columns, below any title."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from streamflow.jobs.inputs.rows import PromptMaker
from streamflow.jobs.inputs.source import NOT_TEXT, UNDECODABLE
from streamflow.jobs.prompt import InputError

HEADER_SEARCH = 30

# Excel's hint at the delimiter, a code fence or a comment. A lone "#" is the name of a column of numbers.
_REMARK = re.compile(r"sep=.?|```\w*|#.+")
# A sentence, a long text or a number is seldom the name of a column.
_LIKE_A_VALUE = re.compile(r".{60,}|.*[?!]|.* .*\.|[-+]?[\d.,]+", re.DOTALL)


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
