"""The same POST again and again, on aiohttp's connector and parser.

A session works out the URL, headers and proxy anew for every request, which takes about half of a row's CPU time. Here
aiohttp does that once, and only the body differs. No redirect is followed.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from time import perf_counter
from typing import Any

import aiohttp
from aiohttp.connector import Connection
from msgspec import Struct
from yarl import URL

from streamflow.providers.http.session import (
    CONNECT_TIMEOUT,
    LONGEST_HEADER,
    StaleConnectionError,
    proxy_for,
    read_body,
)
from streamflow.providers.http.tap import Take, Tap

_STALE_SECONDS = 5  # a server that hangs up later than this had taken the request


class Response(Struct):
    """A reply whose head has arrived. Call `release` when done with it, however that comes about."""

    status: int
    headers: Mapping[str, str]
    _content: aiohttp.StreamReader
    _connection: Connection
    _tap: Tap

    async def read(self) -> bytes:
        content = self._content
        if content.is_eof() and "Content-Encoding" not in self.headers:
            return content.read_nowait()
        self._tap.awaited = content
        declared = self.headers.get("Content-Length", "")
        return await read_body(content, int(declared) if declared.isdecimal() else None)

    def stream(self, take: Take) -> Awaitable[None]:
        return self._tap.stream(self._content, take)

    def release(self) -> None:
        """Keep the connection for another request if this one was all sent and all read, and otherwise close it."""
        if self._content.at_eof() and (self.status < 300 or not self._is_sending()):
            self._connection.release()
        else:
            _drop(self._connection)

    def _is_sending(self) -> bool:
        """A server may refuse a request by its head, and never read the rest."""
        socket = self._connection.transport
        return socket is not None and socket.get_write_buffer_size() > 0


class Route:
    """Posts bodies to `url` with `headers`, over the connections of `session`."""

    def __init__(self, session: aiohttp.ClientSession, url: str, headers: Mapping[str, str]) -> None:
        assert session.connector is not None
        self._connect = session.connector.connect
        target, loop = URL(url), asyncio.get_running_loop()
        self._request = aiohttp.ClientRequest("POST", target, headers=headers, proxy=proxy_for(target), loop=loop)
        self._head = b""

    async def post(self, body: bytes, on_sent: Callable[[float], None] | None) -> Response:
        """Return once the reply's head has arrived. `on_sent` is told when the request leaves, after connecting."""
        try:
            connection = await self._connect(self._request, [], CONNECT_TIMEOUT)
        except TimeoutError:
            raise aiohttp.ConnectionTimeoutError(f"no connection in {CONNECT_TIMEOUT.sock_connect} s") from None
        reused, began = False, perf_counter()
        try:
            socket, protocol = connection.transport, connection.protocol
            if socket is None or protocol is None:
                raise aiohttp.ServerDisconnectedError
            tap: Any = socket.get_protocol()
            if not (reused := type(tap) is Tap):
                socket.set_protocol(tap := Tap(protocol))
                # This makes a parser, and one serves all of a connection's replies.
                protocol.set_response_params(read_until_eof=True, max_field_size=LONGEST_HEADER)
            tap.expects_head = True
            if on_sent is not None:
                on_sent(began)
            socket.write(b"%b%d\r\n\r\n%b" % (self._head or self._render_head(), len(body), body))
            head, content = await protocol.read()
            while 100 <= head.code < 200:  # an interim reply, such as early hints
                head, content = await protocol.read()
        except BaseException as error:
            _drop(connection)
            # A disconnect carries the part of the head that had arrived, if any had.
            silent = isinstance(error, aiohttp.ClientConnectionError) and isinstance(getattr(error, "message", ""), str)
            if reused and silent and perf_counter() - began < _STALE_SECONDS:
                raise StaleConnectionError from error
            raise
        return Response(head.code, head.headers, content, connection, tap)

    def _render_head(self) -> bytes:
        """Up to the body's length. It is made after connecting, which adds a plain proxy's credentials."""
        request = self._request
        target = str(request.url) if request.proxy and not request.is_ssl() else request.url.raw_path_qs
        fields = [f"{name}: {value}" for name, value in request.headers.items() if name.lower() != "content-length"]
        self._head = "\r\n".join([f"POST {target} HTTP/1.1", *fields, "Content-Length: "]).encode()
        return self._head


def _drop(connection: Connection) -> None:
    if (socket := connection.transport) is not None:
        socket.abort()  # closing would wait for the server to read what is left of the request
    connection.close()
