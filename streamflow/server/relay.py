"""Passes a run's output on to a client, as server-sent events."""

import asyncio
from collections import deque
from collections.abc import Coroutine
from typing import Any

from aiohttp import web
from msgspec import Struct
from msgspec.json import encode

from streamflow.flow.tasks import cancel_all
from streamflow.llm.model import Listener, Reply, Request
from streamflow.server.completions import Chunks, Json, text_field
from streamflow.server.failures import HTTPError
from streamflow.server.writing import EVENTS, succeed

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_PIECE = 8192


class _Piece(Struct, gc=False):
    field: str
    text: str


class _Stream(web.StreamResponse):
    _send_headers_immediately = False  # so the head leaves with the first event, in one write


class Relay(Listener):
    """Sends each token as soon as the client can take it. Tokens that have had to wait leave as one event.

    A model cannot be made to wait, so what a slow client has not read is kept here, as text.
    The reply's head is held back until there is output, so that an early failure gets its own status. With
    `hold_back`, so is all output until the run has ended.
    """

    joins_chunks = True

    def __init__(self, http: web.Request, request: Request, chunks: Chunks, hold_back: bool) -> None:
        self._http, self._request, self._chunks, self._hold_back = http, request, chunks, hold_back
        self._response: _Stream | None = None
        self._unsent: deque[_Piece] = deque()
        self._growing: _Piece | None = None
        """The last piece, while it is unsent and its attempt goes on."""
        self._news = asyncio.Event()
        self._heard: set[str] = set()
        """The fields that the current attempt has written to."""
        self._gap = ""

    def sent(self, at: float) -> None:
        if "content" in self._heard:
            self._gap = "\n\n"  # between the texts of two steps
        self._heard.clear()
        self._growing = None

    def chunk(self, at: float, text: str, thinking: str) -> None:
        if self._hold_back:
            return
        if thinking:
            self._add("reasoning_content", thinking)
        if text:
            self._add("content", text)

    def retried(self, error: Exception, delay: float) -> None:
        if self._heard:
            raise error  # the format has no way to take text back

    async def send(self, answering: Coroutine[Any, Any, Reply]) -> web.StreamResponse:
        """Run `answering`, which this listens to. It is cancelled and awaited if the client goes away."""
        run = asyncio.create_task(answering)
        run.add_done_callback(lambda _: self._news.set())
        try:
            while not run.done():
                await self._news.wait()
                self._news.clear()
                while self._unsent and not run.done():
                    await self._write(self._next())
        except BaseException:
            self._unsent.clear()  # a traceback keeps this object until the collector comes
            await cancel_all(run)
            raise
        try:
            ending = self._ending(run.result())
        except Exception as error:
            if self._response is None:
                raise
            ending = _event(HTTPError.of(error).body)
        while len(self._unsent) > 1:
            await self._write(self._next())
        last = self._next() + ending if self._unsent else ending
        if self._response is None:  # it all came at once, so it leaves in one write
            return succeed(self._http, _event(self._chunks.opening()) + last, EVENTS)
        await self._response.write_eof(last)
        return self._response

    def _ending(self, reply: Reply) -> bytes:
        answer = "content" if "content" in self._heard else text_field(reply)
        for field, text in (("reasoning_content", reply.message.thinking), (answer, reply.text)):
            if text and field not in self._heard:
                self._add(field, text)  # it was held back, or the model does not stream
        calls = [self._chunks.call(i, call, call.function.arguments) for i, call in enumerate(reply.message.tool_calls)]
        return b"".join(map(_event, calls + self._chunks.closing(reply, self._request))) + b"data: [DONE]\n\n"

    def _add(self, field: str, text: str) -> None:
        if (piece := self._growing) and piece.field == field and len(piece.text) < _PIECE:
            piece.text += text
            return
        if self._gap and field == "content":
            text, self._gap = self._gap + text, ""
        self._growing = _Piece(field, text)
        self._unsent.append(self._growing)
        self._heard.add(field)
        self._news.set()

    def _next(self) -> bytes:
        piece = self._unsent.popleft()
        if piece is self._growing:
            self._growing = None
        return _event(self._chunks.delta({piece.field: piece.text}))

    async def _write(self, event: bytes) -> None:
        if self._response is None:
            self._response = _Stream(headers=_HEADERS)
            await self._response.prepare(self._http)
            event = _event(self._chunks.opening()) + event
        await self._response.write(event)


def _event(body: Json) -> bytes:
    return b"data: %b\n\n" % encode(body)
