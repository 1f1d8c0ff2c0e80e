"""Server-sent events, framed on bytes, so that neither a long line nor a split character matters."""

import re

from streamflow.wire.errors import MAX_REPLY_BYTES, too_large

_data_lines = re.compile(rb"\ndata: ?(.*)").findall


class Framer:
    """Finds the `data` lines of whole events. It holds at most one unfinished event, and never scans it twice.

    Event names are dropped, since every format repeats them in the JSON. So are the bounds between events: JSON marks
    its own end, which lets a decoder take all the lines of one read at once.
    """

    __slots__ = ("_unfinished",)

    def __init__(self) -> None:
        self._unfinished = bytearray()

    def feed(self, data: bytes) -> list[bytes]:
        """What follows `data:` on each line of the events that `data` completes."""
        data = data.replace(b"\r", b"")  # JSON escapes its own, so any other belongs to a line ending
        unfinished = self._unfinished
        if unfinished or not data.endswith(b"\n\n"):
            scanned = max(len(unfinished) - 1, 0)
            unfinished += data
            end = unfinished.rfind(b"\n\n", scanned)
            if end < 0:
                if len(unfinished) > MAX_REPLY_BYTES:
                    raise too_large()
                return []
            data = bytes(unfinished[:end])
            del unfinished[: end + 2]
        return _data_lines(b"\n" + data)
