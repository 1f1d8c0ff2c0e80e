"""What the mock's API formats have in common.

They share no code with the clients' codecs, so that a mistake on one side shows up against the other.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from msgspec.json import encode

from streamflow.llm.messages import Logprob
from streamflow.llm.model import Reply, Request
from streamflow.providers.scripted import words_of
from streamflow.server.completions import Json


class Events:
    """A stream of server-sent events, each rendered as an HTTP chunk of its own.

    `frames[0]` holds the events before any output. Each later frame starts with one piece of output.
    """

    def __init__(self, chunks: int | None) -> None:
        self.frames = [b""]
        self._chunks = chunks

    def pieces(self, text: str | None) -> list[str]:
        if not text or self._chunks is None:
            return words_of(text)
        return split_evenly(text, self._chunks)

    def add(self, event: Json | bytes) -> None:
        """Append an event that goes out together with the one before it."""
        self.frames[-1] += _frame(event)

    def output(self, events: Iterable[Json]) -> None:
        self.frames += map(_frame, events)

    def repeat(self, event: Callable[[str], Json], pieces: list[str]) -> None:
        """As `output`, with an event for each piece; equal pieces, such as padding, are rendered once."""
        rendered = {piece: _frame(event(piece)) for piece in set(pieces)}
        self.frames += map(rendered.__getitem__, pieces)


class Api(Protocol):
    """One format. `serial` numbers the reply."""

    def parse(self, body: Json) -> Request:
        """Take `body` apart; what is left of it becomes the parameters."""

    def render(self, reply: Reply, serial: int, request: Request) -> Json: ...

    def stream(self, reply: Reply, serial: int, request: Request, events: Events) -> None: ...

    def error(self, status: int, message: str, code: str | None) -> Json: ...


def split_evenly(text: str, count: int) -> list[str]:
    size = len(text)
    count = min(count, size)
    return [text[i * size // count : (i + 1) * size // count] for i in range(count)]


def listed_logprobs(logprobs: Sequence[Logprob]) -> list[Json]:
    """As both the chat format and Responses list them."""

    def entry(each: Logprob) -> Json:
        return {"token": each.token, "logprob": each.logprob, "bytes": each.bytes or list(each.token.encode())}

    return [entry(each) | {"top_logprobs": [*map(entry, each.top_logprobs)]} for each in logprobs]


def text_in(content: str | list[Json] | None) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content or () if "text" in part)


def _frame(event: Json | bytes) -> bytes:
    if isinstance(event, bytes):
        data = b"data: %b\n\n" % event
    elif "type" in event:
        data = b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))
    else:
        data = b"data: %b\n\n" % encode(event)
    return b"%x\r\n%b\r\n" % (len(data), data)
