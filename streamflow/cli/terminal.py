"""Writing to a terminal, where text from prompts and models must stay text."""

import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from typing import TextIO

from streamflow.masking import mask

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """`text` with control characters, other than tabs and line breaks, spelled out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def say(text: str) -> None:
    """Write a line to stderr."""
    _write(text, sys.stderr)


def show(text: str) -> None:
    """Write a result to stdout."""
    _write(text, sys.stdout)


def _write(text: str, stream: TextIO) -> None:
    try:
        print(printable(text), file=stream, flush=True)
    except BrokenPipeError:  # the reader has gone, as `head` does, and Python flushes once more as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def one_line(text: str) -> str:
    return " ".join(text.split())


def table(columns: Sequence[str | float], rows: Sequence[Sequence[str | float | None]]) -> Iterator[str]:
    """A blank line and then aligned lines, with numbers to the right; nothing if there are no rows."""
    from rich.cells import cell_len

    from streamflow.reporting.page import number

    if not rows:
        return
    texts = [[one_line(cell) if isinstance(cell, str) else number(cell) for cell in row] for row in (columns, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*texts, strict=True)]

    def aligned(text: str, place: int) -> str:
        padding = " " * (widths[place] - cell_len(text))
        return text + padding if isinstance(rows[0][place], str) else padding + text

    yield ""
    for row in texts:
        yield "  ".join(aligned(text, place) for place, text in enumerate(row)).rstrip()


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        cause = f": {record.exc_info[1]}" if record.exc_info else ""
        say(mask(f"{record.levelname.lower()}: {record.getMessage()}{cause}"))


def log_to_stderr() -> None:
    """Show streamflow's warnings, a line each."""
    logging.getLogger("streamflow").handlers = [_Stderr(logging.WARNING)]
