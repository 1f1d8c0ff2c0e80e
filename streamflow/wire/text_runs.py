"""Runs of events that differ only in their text, which are most of any streamed reply.

One such event gives a *template*: the bytes before its text and the bytes after. Events that have those same bytes need
only what lies between them decoded. Whatever does not fit is read in full, so a template changes only the speed.
"""

import re
from collections.abc import Callable
from io import BytesIO
from operator import attrgetter
from typing import Any

from msgspec import json

from streamflow.wire.errors import UNREADABLE

STRING = rb'"(?:[^"\\\n]|\\.)*"'
"""The pattern of a JSON string."""


class TextEvents:
    """How a format sends a piece of its answer, and nothing else.

    `pattern` matches such an event, with the groups `before` and `after`. Between them, on the event's last line, is
    the text as a JSON string. If more than the text varies, it is an object of type `kind`, with the text in `field`.
    """

    def __init__(self, pattern: bytes, kind: Any = str, field: str | None = None) -> None:
        self._match = re.compile(pattern).match
        one, many = json.Decoder(kind).decode, json.Decoder(list[kind]).decode
        self.decode: Callable[[bytes], str] = one
        self._decode_list: Callable[[bytes], list[str]] = many
        if field is not None:
            text_of = attrgetter(field)
            self.decode = lambda data: text_of(one(data))
            self._decode_list = lambda data: list(map(text_of, many(data)))

    def template(self, data: bytes) -> re.Match[bytes] | None:
        """The event in the middle of `data`, if it is one of these."""
        gap = data.rfind(b"\n\n", 0, len(data) // 2)
        return self._match(data, 0 if gap < 0 else gap + 2)

    def split(self, data: bytes, template: re.Match[bytes]) -> tuple[bytes, list[str], bytes] | None:
        """What comes before a run of events that fit `template`, their texts, and what follows."""
        before, after = template.group("before", "after")
        if (first := data.find(joint := after + before)) < 0:
            return None
        start, end = first + len(after), data.rfind(joint) + len(after)
        run, above = data[start:end], before.count(b"\n")
        # Far quicker than splitting at a long separator.
        lines = BytesIO(run).readlines()[above :: above + 2]
        left, right = len(before.rpartition(b"\n")[2]), 1 - len(after)
        held = [line[left:right] for line in lines]
        if run != before + joint.join(held) + after:  # an event of another kind interrupts the run
            return None
        try:
            texts = self._decode_list(b"[%b]" % b",".join(held))
        except UNREADABLE:
            return None
        return (data[:start], texts, data[end:]) if len(texts) == len(held) else None
