"""Whole replies, written straight to the socket. aiohttp's response objects cost a tenth of a request's time."""

from aiohttp import HttpVersion11, web

UNWATCHED = web.AppKey("unwatched", bool)
"""Set on an application whose replies no middleware, signal or access log has to see."""

JSON, EVENTS = b"application/json", b"text/event-stream"


class _Written(web.StreamResponse):
    """Tells aiohttp that the reply has been written already."""

    def __init__(self, keep_alive: bool) -> None:
        super().__init__()
        self._reuse = keep_alive

    @property
    def keep_alive(self) -> bool:
        return self._reuse

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass


KEEP_OPEN, CLOSE = _Written(True), _Written(False)


def whole_reply(status: int, body: bytes, headers: bytes = b"", kind: bytes = JSON) -> bytes:
    reply = b"HTTP/1.1 %d %b\r\nContent-Type: %b\r\nContent-Length: %d\r\n%b\r\n%b"
    return reply % (status, b"OK" if status == 200 else b"Error", kind, len(body), headers, body)


def succeed(http: web.Request, body: bytes, kind: bytes = JSON) -> web.StreamResponse:
    """What a handler returns to answer 200 with `body`."""
    transport, ordinary = http.transport, http.keep_alive and http.version == HttpVersion11
    # If an earlier reply is still unread, aiohttp must do the writing, since it then waits for the client.
    if ordinary and http.app.get(UNWATCHED) and transport and not transport.get_write_buffer_size():
        transport.write(whole_reply(200, body, kind=kind))
        return KEEP_OPEN
    return web.Response(body=body, content_type=kind.decode())
