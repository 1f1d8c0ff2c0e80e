"""Writing to a terminal, where text from prompts and models must stay text."""

import logging
import re
import sys

from streamflow.errors import mask

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """`text` with control characters, other than tabs and line breaks, spelled out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def say(text: str) -> None:
    """Write a line to stderr."""
    print(printable(text), file=sys.stderr, flush=True)


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        cause = f": {record.exc_info[1]}" if record.exc_info else ""
        say(mask(f"{record.levelname.lower()}: {record.getMessage()}{cause}"))


def log_to_stderr() -> None:
    """Show streamflow's warnings, a line each."""
    logging.getLogger("streamflow").handlers = [_Stderr(logging.WARNING)]
