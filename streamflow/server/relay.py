"""Passes a run's output on to a client, as server-sent events."""

import asyncio
from collections import deque
from collections.abc import Coroutine
from typing import Any

from msgspec import Struct
from msgspec.json import encode

from streamflow.flow.tasks import cancel_all, start_task
from streamflow.llm.model import Listener, Reply, Request
from streamflow.server.completions import Chunks, Json, text_field
from streamflow.server.exchange import Exchange

EVENT_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_PIECE = 8192


class _Piece(Struct, gc=False):
    field: str
    text: str


class Relay(Listener):
    """Sends each token as soon as the client can take it. Tokens that have had to wait leave as one event.

    A model cannot be made to wait, so what a slow client has not read is kept here, as text.
    The reply's head is held back until there is output, so that an early failure gets its own status. With
    `hold_back`, so is all output until the run has ended.
    """

    joins_chunks = True

    def __init__(self, exchange: Exchange, request: Request, chunks: Chunks, hold_back: bool) -> None:
        self._exchange, self._request, self._chunks, self._hold_back = exchange, request, chunks, hold_back
        self.has_started = False
        """Whether the reply's head has been sent."""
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

    async def send(self, answering: Coroutine[Any, Any, Reply]) -> bytes | None:
        """Run `answering`, which this listens to. It is cancelled and awaited if the client goes away.

        An answer that came all at once is returned unsent, so that it can leave with its head in one write.
        """
        run = start_task(answering, "answer")
        run.add_done_callback(lambda _: self._news.set())
        try:
            while not run.done():
                await self._news.wait()
                if not (self.has_started or run.done()):
                    await asyncio.sleep(0)  # the read that brought the first token may have ended the answer too
                self._news.clear()
                while self._unsent and not run.done():
                    await self._write(self._next())
        except BaseException:
            self._unsent.clear()  # a traceback keeps this object until the collector comes
            await cancel_all(run)
            raise
        if self.has_started and not run.cancelled() and run.exception():
            while self._unsent:  # what was said before the failure
                await self._write(self._next())
        ending = self._ending(run.result())
        while len(self._unsent) > 1:
            await self._write(self._next())
        last = self._next() + ending if self._unsent else ending
        if not self.has_started:
            return event(self._chunks.opening()) + last
        await self._exchange.write(last)
        return None

    def _ending(self, reply: Reply) -> bytes:
        answer = "content" if "content" in self._heard else text_field(reply)
        for field, text in (("reasoning_content", reply.message.thinking), (answer, reply.text)):
            if text and field not in self._heard:
                self._add(field, text)  # it was held back, or the model does not stream
        calls = [self._chunks.call(i, call, call.function.arguments) for i, call in enumerate(reply.message.tool_calls)]
        return b"".join(map(event, calls + self._chunks.closing(reply, self._request))) + b"data: [DONE]\n\n"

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
        return event(self._chunks.delta({piece.field: piece.text}))

    async def _write(self, data: bytes) -> None:
        if not self.has_started:
            self.has_started = True
            await self._exchange.start_stream(EVENT_HEADERS)
            data = event(self._chunks.opening()) + data
        await self._exchange.write(data)


def event(body: Json) -> bytes:
    return b"data: %b\n\n" % encode(body)
