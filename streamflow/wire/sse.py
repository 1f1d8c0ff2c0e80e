"""Server-sent events, framed on bytes, so that neither a long line nor a split character matters."""

import re
from codecs import BOM_UTF8

from streamflow.wire.errors import MAX_REPLY_BYTES, too_large

data_lines = re.compile(rb"\ndata: ?(.*)").findall
"""What follows `data:` on each line of what a `Framer` returns.

Event names are dropped, since every format repeats them in the JSON.
"""


class Framer:
    """Finds where events end. It holds at most one unfinished event, and never scans it twice."""

    __slots__ = ("_unfinished",)

    def __init__(self) -> None:
        self._unfinished = bytearray()

    def feed(self, data: bytes) -> bytes:
        """The events that `data` completes, with a line feed before every line."""
        data = data.replace(b"\r", b"")  # JSON escapes its own, so any other belongs to a line ending
        unfinished = self._unfinished
        if unfinished or not data.endswith(b"\n\n"):
            scanned = max(len(unfinished) - 1, 0)
            unfinished += data
            end = unfinished.rfind(b"\n\n", scanned)
            if end < 0:
                if len(unfinished) > MAX_REPLY_BYTES:
                    raise too_large()
                return b""
            data = bytes(unfinished[:end])
            del unfinished[: end + 2]
        return b"\n" + data.removeprefix(BOM_UTF8)  # a stream may open with one
