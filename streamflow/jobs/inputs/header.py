"""Finding the line of a table or a sheet that names its columns, below any title."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from streamflow.jobs.inputs.rows import PromptMaker
from streamflow.jobs.inputs.source import NOT_TEXT, UNDECODABLE
from streamflow.jobs.prompt import InputError

HEADER_SEARCH = 30

# Excel's hint at the delimiter, or a comment. A lone "#" is the name of a column of numbers.
_REMARK = re.compile(r"sep=.?|#.+")


class Header(NamedTuple):
    """A line, read as the names of columns. A column with no name has an empty one."""

    line: int
    names: list[str]
    delimiter: str = ""
    spaced: bool = False  # a space follows each delimiter
    height: int = 1  # in lines, since a quoted name may hold line breaks

    @property
    def width(self) -> int:
        return sum(map(bool, self.names))

    @property
    def keys(self) -> list[str]:
        """The names, with `column_3` for a third column that has none."""
        return [name or f"column_{place}" for place, name in enumerate(self.names, 1)]

    def serves(self, maker: PromptMaker) -> bool:
        """Whether it names a column that prompts are made of."""
        return not maker.wanted.isdisjoint(self.names)


def candidates(readings: Iterable[Header], maker: PromptMaker) -> Iterator[Header]:
    """The readings of the first lines that are not blank, or only of the line that the options name."""
    chosen = maker.options.header_line
    filled = (reading for reading in readings if reading.width and reading.line >= (chosen or 1))
    return islice(filled, 1 if chosen else HEADER_SEARCH)


def find_header(readings: Iterable[Header], maker: PromptMaker) -> Header | None:
    """Take readings of successive lines, up to the header and no further. A blank input has none."""
    above: list[Header] = []
    for reading in candidates(readings, maker):
        if reading.serves(maker):
            _check_titles(above, reading, maker)
            _check_names(reading, maker)
            return reading
        above.append(reading)
    if above:
        raise InputError(_unserving(max(above, key=_weight), maker))
    if chosen := maker.options.header_line:
        raise InputError(f"{maker.source}:{chosen}: there is no header here; give its line with --header-line")
    return None


def _weight(reading: Header) -> int:
    """How much it looks like a header or a row."""
    return 0 if _REMARK.fullmatch(reading.names[0]) else reading.width


def _check_titles(above: list[Header], header: Header, maker: PromptMaker) -> None:
    """Refuse to skip lines that are as wide as the header, since they may be rows. A single column may have a title."""
    rivals = [reading for reading in above if _weight(reading) >= header.width]
    if rivals and not (len(rivals) == 1 and rivals[0].width == 1):
        advice = f"or if line {header.line} is the header, pass --header-line {header.line}"
        raise InputError(f"{_unserving(max(rivals, key=_weight), maker)}; {advice}")


def _check_names(header: Header, maker: PromptMaker) -> None:
    if UNDECODABLE in "".join(header.names):
        raise InputError(f"{maker.source}:{header.line}: {NOT_TEXT}")
    name, times = Counter(header.keys).most_common(1)[0]
    if times > 1:
        raise InputError(f"{maker.source}:{header.line}: two columns are named {name[:60]!r}; rename one")


def _unserving(reading: Header, maker: PromptMaker) -> str:
    reason = NOT_TEXT if UNDECODABLE in "".join(reading.names) else maker.no_column(filter(None, reading.names))
    return f"{maker.source}:{reading.line}: {reason}"
