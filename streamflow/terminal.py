"""Writing to a terminal, where text from prompts and models must stay text."""

import os
import re
import sys
from contextlib import suppress
from typing import TextIO

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """`text` with control characters, other than tabs and line breaks, spelled out."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def say(text: str) -> None:
    """Write a line to stderr. A terminal that has been closed is no reason to stop saving rows."""
    with suppress(OSError):
        _write(text, sys.stderr)


def show(text: str) -> None:
    """Write a result to stdout."""
    _write(text, sys.stdout)


def _write(text: str, stream: TextIO) -> None:
    try:
        print(printable(text), file=stream, flush=True)
    except BrokenPipeError:  # the reader has gone, as `head` does, and Python flushes once more as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
