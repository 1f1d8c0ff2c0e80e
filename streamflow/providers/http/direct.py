"""The default transport: HTTP/1.1 connections straight to the server, each an asyncio protocol that httptools parses.

A connection carries one request at a time, at the cost of one write and one future. The receiver is called from the
socket's own callback, once for each read, so a stream needs no task switch for a token and its stamps hold no queueing.
A connection on which anything unusual has happened is closed, and never used again.
"""

import asyncio
import socket
import zlib
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from math import inf
from ssl import SSLCertVerificationError, SSLContext
from time import perf_counter
from typing import Any, cast

from aiohappyeyeballs import AddrInfoType, start_connection
from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

from streamflow.errors import ConfigError
from streamflow.llm.errors import ProviderError
from streamflow.llm.resource import Resource
from streamflow.providers.http.transport import (
    CONNECT_SECONDS,
    HEAD_TOO_LONG,
    IDLE_SECONDS,
    LONGEST_HEAD,
    HTTPTarget,
    Receiver,
    ReuseAfterStreams,
    closed_before_reading,
    connection_lost,
    default_tls,
    enable_keep_alive,
    not_connected,
    stale_connection,
)

_LARGE_REQUEST = 1 << 16
_INFLATED_PIECE = 1 << 20

_DNS_SECONDS = 10
_NEXT_ADDRESS_SECONDS = 0.25
_INBOX_BYTES = 1 << 18


class Connection(asyncio.BufferedProtocol):
    """`inbox` is the buffer that it reads into, which the connections of one event loop can share.

    `idle_since` is when its last reply ended, or 0 before the first has. `streamed` says if that was an event stream.
    """

    socket: asyncio.Transport
    _target: HTTPTarget
    _finished: asyncio.Future[None]

    def __init__(self, inbox: memoryview, on_closed: Callable[["Connection"], None]) -> None:
        self.idle_since = 0.0
        self.streamed = False
        self.reusable = False
        """Whether the last request was all sent, and its reply all read, on a connection that stays open."""
        self.answered = False
        """Whether any byte has come since the last request."""
        self._inbox = inbox
        self._on_closed = on_closed
        self._loop = asyncio.get_running_loop()
        self._receiver: Receiver | None = None
        self._is_large = False
        self._fields: dict[bytes, bytes] = {}
        self._head: dict[str, str] | None = None
        """The reply's headers, from when they are parsed until the receiver has them."""
        self._status = 0
        self._complete = True
        self._keeps_alive = self._ends_at_close = False
        self._bytes_without_body = 0
        self._inflater: zlib._Decompress | None = None
        self._pieces: list[bytes] = []
        # The parser then runs no Python for a header or a chunk.
        self.on_header, self.on_body = self._fields.__setitem__, self._pieces.append
        self._parser = HttpResponseParser(self)
        # What servers get wrong in practice, and aiohttp lets pass too.
        self._parser.set_dangerous_leniencies(
            lenient_headers=True, lenient_optional_cr_before_lf=True, lenient_spaces_after_chunk_size=True
        )

    def request(self, target: HTTPTarget, body: bytes, receiver: Receiver) -> asyncio.Future[None]:
        """Send a request. The future ends with its reply; a caller that gives up on it must call `close`."""
        self._target, self._receiver = target, receiver
        self._status = self._bytes_without_body = 0
        self._complete = self.reusable = self.answered = False
        self._is_large = len(body) > _LARGE_REQUEST
        finished = self._finished = self._loop.create_future()
        self.socket.write(b"%b%d\r\n\r\n%b" % (target.head, len(body), body))
        if self.idle_since and self.socket.is_closing():  # it had been reset, so the write failed
            self._fail(stale_connection(target.label))
        return finished

    def close(self) -> None:
        self.reusable = False
        self.socket.abort()  # an orderly close would wait for the server to read what is left of the request

    # What asyncio calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.socket = cast(asyncio.Transport, transport)

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._inbox

    def buffer_updated(self, nbytes: int) -> None:
        at = perf_counter()
        self.answered = True
        problem = None
        try:
            self._parser.feed_data(self._inbox[:nbytes])
        except (HttpParserError, HttpParserUpgrade) as error:
            problem = f"the reply is not valid HTTP ({error})"
        if (receiver := self._receiver) is not None and not self._finished.done():
            try:
                if self._head is not None:
                    self._deliver_head(receiver, self._head)
                if self._pieces:
                    self._deliver_body(receiver, at)
                else:
                    self._bytes_without_body += nbytes
            except Exception as error:
                self._fail(error)
                return
            if self._bytes_without_body > LONGEST_HEAD:
                problem = HEAD_TOO_LONG
            if self._complete:
                self._finish(at)
        if problem is not None:
            self._break(problem)

    def eof_received(self) -> None:
        if self._receiver is not None:
            if self._status and self._ends_at_close:
                self._finish(perf_counter())
            elif self.idle_since and not self.answered and closed_before_reading(self.socket):
                self._fail(stale_connection(self._target.label))
        self._break("the server closed it")

    def connection_lost(self, exc: Exception | None) -> None:
        self._on_closed(self)
        if self._receiver is not None and self.idle_since and not self.answered and isinstance(exc, BrokenPipeError):
            self._fail(stale_connection(self._target.label))  # the request could not even be written
        self._break(exc or "it was closed")

    # What the parser calls, besides `on_header` and `on_body`.

    def on_message_begin(self) -> None:
        if self._complete:
            raise ValueError("a reply that nothing asked for")

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:  # any other is an interim reply, such as early hints
            self._status = status
            self._head = {
                name.decode("latin-1").lower(): value.decode("latin-1").strip() for name, value in self._fields.items()
            }
        self._fields.clear()

    def on_message_complete(self) -> None:
        if self._status:
            self._complete = True
            self._keeps_alive = self._parser.should_keep_alive()
        self._fields.clear()  # trailers

    def _deliver_head(self, receiver: Receiver, headers: dict[str, str]) -> None:
        self._head = self._inflater = None
        self.streamed = "event-stream" in headers.get("content-type", "")
        self._ends_at_close = "content-length" not in headers and "transfer-encoding" not in headers
        # It was not asked for, but the answer has been paid for.
        if "content-encoding" in headers and headers["content-encoding"].lower() in ("gzip", "deflate"):
            self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
        receiver.on_head(self._status, headers)

    def _deliver_body(self, receiver: Receiver, at: float) -> None:
        data = b"".join(self._pieces)
        self._pieces.clear()
        self._bytes_without_body = 0
        if self._inflater is None:
            receiver.on_body(data, at)
            return
        try:
            while piece := self._inflater.decompress(data, _INFLATED_PIECE):
                receiver.on_body(piece, at)
                data = self._inflater.unconsumed_tail
        except zlib.error as error:
            raise connection_lost(self._target.label, error) from None

    def _finish(self, at: float) -> None:
        self._receiver, self.idle_since = None, at
        # A server may answer a large request by its head alone, and never read the rest.
        unread = self._is_large and (self._status >= 300 or self.socket.get_write_buffer_size() > 0)
        self.reusable = self._keeps_alive and not unread
        if not self._finished.done():
            self._finished.set_result(None)

    def _break(self, cause: object) -> None:
        if self._receiver is None:
            self.close()
        else:
            self._fail(connection_lost(self._target.label, cause))

    def _fail(self, error: Exception) -> None:
        if not self._finished.done():
            self._finished.set_exception(error)
        self._receiver = None
        self.close()


class DirectTransport(Resource):
    """HTTP/1.1 on as many connections as its callers need. It uses no proxy, and asks for no compression.

    `ssl` replaces the default TLS settings.
    """

    _pools: dict[tuple[str, str, int], "_Pool"] | None = None

    def __init__(self, *, ssl: SSLContext | None = None) -> None:
        self._tls = ssl

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_pools": None}

    async def open(self, stack: AsyncExitStack) -> None:
        self._pools = {}
        stack.push_async_callback(self._close)

    async def send(self, target: HTTPTarget, body: bytes, receiver: Receiver) -> None:
        if self._pools is None:
            raise ConfigError("the transport is not open: use it inside `async with`")
        if (pool := self._pools.get(target.origin)) is None:
            pool = self._pools[target.origin] = _Pool(*target.origin, self._tls)
        connection = pool.take_idle() or await pool.acquire(target.label)
        streamed_at = connection.idle_since if connection.streamed else -inf
        try:
            receiver.on_sent(perf_counter())
            await connection.request(target, body, receiver)
        except BaseException as error:
            connection.close()
            if isinstance(error, ProviderError) and not connection.answered:
                pool.after_streams.lost(streamed_at)
            raise
        pool.release(connection)

    async def _close(self) -> None:
        pools, self._pools = self._pools or {}, None
        for pool in pools.values():
            pool.close()
        await asyncio.sleep(0)  # asyncio closes the sockets on its next turn


class _Pool:
    """The connections to one origin. The one that was used last is used next."""

    def __init__(self, scheme: str, host: str, port: int, tls: SSLContext | None) -> None:
        self.after_streams = ReuseAfterStreams()
        self._host, self._port = host, port
        self._tls = (tls or default_tls()) if scheme == "https" else None
        self._open: set[Connection] = set()
        self._idle: dict[Connection, None] = {}
        self._unproven: dict[Connection, None] = {}
        """Idle after a stream, at a server that is not known to keep such a connection open."""
        self._is_closed = False
        # asyncio would allocate this much for every read, which glibc may map and unmap at twice a token's cost.
        self._inbox = memoryview(bytearray(_INBOX_BYTES))
        self._lookup: asyncio.Future[Sequence[AddrInfoType]] | None = None
        self._lookup_expires = inf

    def take_idle(self) -> Connection | None:
        while self._idle:
            connection, _ = self._idle.popitem()
            is_open = connection.reusable and not connection.socket.is_closing()
            if is_open and perf_counter() - connection.idle_since < IDLE_SECONDS:
                return connection
            connection.close()
        return None

    async def acquire(self, label: str) -> Connection:
        """A connection for when none is ready."""
        while self._unproven:
            connection, _ = self._unproven.popitem()
            is_fit = False
            try:
                if perf_counter() - connection.idle_since < IDLE_SECONDS:
                    is_fit = await self.after_streams.allows(connection.socket, connection.idle_since)
            finally:
                if not is_fit:
                    connection.close()
            if connection.reusable:
                return connection
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                connection = await self._connect()
        except OSError as error:
            cause = str(error) or f"no connection in {CONNECT_SECONDS} s"
            raise not_connected(label, cause, untrusted=isinstance(error, SSLCertVerificationError)) from None
        if self._is_closed or connection.socket.is_closing():
            connection.close()
            raise not_connected(label, "the connection was closed at once")
        enable_keep_alive(connection.socket)
        self._open.add(connection)
        return connection

    def release(self, connection: Connection) -> None:
        if not connection.reusable:
            connection.close()
        elif connection.streamed and not self.after_streams.is_safe:
            self._unproven[connection] = None
        else:
            self._idle[connection] = None

    def close(self) -> None:
        self._is_closed = True
        for connection in self._open:
            connection.close()

    async def _connect(self) -> Connection:
        loop = asyncio.get_running_loop()
        # A thousand new connections share one look-up. A lock would let only one of them on in each turn of the loop.
        if self._lookup is None or perf_counter() > self._lookup_expires:
            look_up = partial(socket.getaddrinfo, self._host, self._port, type=socket.SOCK_STREAM)
            self._lookup, self._lookup_expires = loop.run_in_executor(None, look_up), inf
            self._lookup.add_done_callback(self._looked_up)
        raw = await start_connection(await asyncio.shield(self._lookup), happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS)
        _, connection = await loop.create_connection(
            lambda: Connection(self._inbox, self._forget),
            sock=raw,
            ssl=self._tls,
            server_hostname=self._host.rstrip(".") if self._tls else None,
        )
        return connection

    def _looked_up(self, lookup: asyncio.Future[Any]) -> None:
        self._lookup_expires = -inf if lookup.cancelled() or lookup.exception() else perf_counter() + _DNS_SECONDS

    def _forget(self, connection: Connection) -> None:
        self._open.discard(connection)
        self._idle.pop(connection, None)
        self._unproven.pop(connection, None)
