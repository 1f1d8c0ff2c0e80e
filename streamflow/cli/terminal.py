"""Tables and warnings, as the CLI prints them."""

import logging
from collections.abc import Iterator, Sequence

from streamflow.masking import mask
from streamflow.terminal import say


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
