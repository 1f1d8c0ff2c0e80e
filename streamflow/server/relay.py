"""Passes a run's output on to a client, as server-sent events."""

import asyncio
from collections import deque
from collections.abc import Awaitable
from contextlib import suppress

from aiohttp import web
from msgspec.json import encode

from streamflow.llm.model import Listener, Reply, Request
from streamflow.server.completions import Chunks, Json, text_field
from streamflow.server.failures import HTTPError

_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_PIECE = 8192


class Relay(Listener):
    """A model cannot be made to wait. So what a slow client has not read waits here as text, not as events.

    The reply's head is held back until there is output, so that an early failure gets its own status. With
    `hold_back`, so is all output until the run has ended.
    """

    def __init__(self, http: web.Request, request: Request, chunks: Chunks, hold_back: bool) -> None:
        self._http, self._request, self._chunks, self._hold_back = http, request, chunks, hold_back
        self._response: web.StreamResponse | None = None
        self._unsent: deque[tuple[str, str]] = deque()
        self._writer: asyncio.Handle | asyncio.Task[None] | None = None
        self._news: asyncio.Future[None] | None = None
        self._over = False
        self._heard: set[str] = set()
        """The fields that the current attempt has written to."""
        self._gap = ""

    def sent(self, at: float) -> None:
        if "content" in self._heard:
            self._gap = "\n\n"  # between the texts of two steps
        self._heard.clear()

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

    async def send(self, answering: Awaitable[Reply]) -> web.StreamResponse:
        """Await `answering`, which this listens to, and write the rest. No write outlasts this call."""
        try:
            try:
                reply = await answering
            except Exception as error:
                await self._stop_writing()
                if self._response is None:
                    raise
                ending = _event(HTTPError.of(error).body)
            else:
                await self._stop_writing()
                ending = self._ending(reply)
        finally:
            self._over = True
            if self._writer is not None:
                self._writer.cancel()
                self._writer = None  # a cancelled task refers back to this, which would keep the unread text alive
        while len(self._unsent) > 1:
            await self._write(self._next())
        last = self._next() + ending if self._unsent else ending
        if self._response is None:  # it all came at once, so it leaves in one write
            return web.Response(body=_event(self._chunks.opening()) + last, headers=_HEADERS)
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
        if self._gap and field == "content":
            text, self._gap = self._gap + text, ""
        unsent = self._unsent
        if unsent and unsent[-1][0] == field and len(unsent[-1][1]) < _PIECE:
            text = unsent.pop()[1] + text
        unsent.append((field, text))
        self._heard.add(field)
        if self._news is not None:
            self._wake()
        elif self._writer is None and not self._over:
            # An answer that comes all at once is over before this, and so needs no task.
            self._writer = asyncio.get_running_loop().call_soon(self._start_writing)

    def _start_writing(self) -> None:
        self._writer = asyncio.create_task(self._keep_writing())

    async def _keep_writing(self) -> None:
        with suppress(ConnectionError):  # the client has hung up, which stops its run
            while not self._over:
                if self._unsent:
                    await self._write(self._next())
                else:
                    self._news = asyncio.get_running_loop().create_future()
                    await self._news

    def _wake(self) -> None:
        news, self._news = self._news, None
        if news is not None and not news.done():
            news.set_result(None)

    async def _stop_writing(self) -> None:
        self._over = True
        if isinstance(self._writer, asyncio.Task):
            self._wake()
            await self._writer

    def _next(self) -> bytes:
        field, text = self._unsent.popleft()
        return _event(self._chunks.delta({field: text}))

    async def _write(self, event: bytes) -> None:
        if self._response is None:
            self._response = web.StreamResponse(headers=_HEADERS)
            await self._response.prepare(self._http)
            event = _event(self._chunks.opening()) + event
        await self._response.write(event)


def _event(body: Json) -> bytes:
    return b"data: %b\n\n" % encode(body)
