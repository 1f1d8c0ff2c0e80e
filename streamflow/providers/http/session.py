"""The transport on an aiohttp session, and the translation of aiohttp's errors. aiohttp is slow to import."""

import asyncio
from collections.abc import Sequence
from contextlib import AsyncExitStack
from contextvars import ContextVar
from io import BytesIO
from math import inf
from ssl import SSLContext
from time import perf_counter
from typing import Any
from weakref import WeakKeyDictionary

import aiohttp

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
    connection_lost,
    default_tls,
    enable_keep_alive,
    is_quiet,
    not_connected,
    proxy_for,
    through,
)
from streamflow.wire.errors import MAX_REPLY_BYTES, refused, too_large

BROKEN = aiohttp.ClientError
"""What a request raises when its connection fails."""

CONNECT_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS)
_LARGE_BODY = 1 << 20  # aiohttp warns of more bytes than this in one piece
_WATCH_SECONDS = 0.25
_NOT_CONNECTED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, aiohttp.ClientHttpProxyError)


class SessionTransport(Resource):
    """HTTP through aiohttp, with compression and the environment's proxies.

    Give it a `session` of your own, which you also close, or else the settings of the one that it is to make:
    `ssl` for a client certificate or a private authority, `proxy` in place of the environment's, and `trace_configs`.
    """

    _open_session: aiohttp.ClientSession | None = None

    def __init__(
        self,
        session: aiohttp.ClientSession | None = None,
        *,
        ssl: SSLContext | None = None,
        proxy: str | None = None,
        trace_configs: Sequence[aiohttp.TraceConfig] = (),
    ) -> None:
        if session is not None and (ssl or trace_configs):
            raise ConfigError("give ssl and trace_configs to your own session, and not beside it")
        self._session, self._tls, self._proxy, self._trace_configs = session, ssl, proxy, trace_configs
        self._servers: dict[tuple[str, str, int], tuple[str | None, ReuseAfterStreams]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_open_session": None}

    async def open(self, stack: AsyncExitStack) -> None:
        self._servers.clear()
        self._open_session = self._session or await stack.enter_async_context(
            _new_session(_Connector(self._tls or default_tls()), trace_configs=list(self._trace_configs))
        )
        stack.callback(delattr, self, "_open_session")

    async def send(self, target: HTTPTarget, body: bytes, receiver: Receiver) -> None:
        if self._open_session is None:
            raise ConfigError("the transport is not open: use it inside `async with`")
        if target.origin not in self._servers:
            proxy = self._proxy or (None if self._session else proxy_for(target.url))
            self._servers[target.origin] = (proxy, ReuseAfterStreams())
        proxy, after_streams = self._servers[target.origin]
        exchange = _Exchange(receiver, after_streams)
        if self._session is not None:  # its connector is not ours, and does not say when it has connected
            receiver.on_sent(perf_counter())
        entered = _current_exchange.set(exchange)
        try:
            async with self._open_session.request(
                target.method,
                target.url,
                data=body if len(body) < _LARGE_BODY else BytesIO(body),
                headers=target.headers,
                proxy=proxy,
                timeout=CONNECT_TIMEOUT,
                allow_redirects=False,
                raise_for_status=False,
            ) as response:
                await exchange.receive(response)
        except BaseException as error:
            exchange.abandon(is_lost=isinstance(error, BROKEN))
            if isinstance(error, BROKEN):
                raise _translate(error, through(target.label, proxy)) from None
            raise
        finally:
            _current_exchange.reset(entered)
            exchange.ended.set()


class _Exchange:
    """One request and its reply, and the connection that `_Connector` has found for them."""

    def __init__(self, receiver: Receiver, after_streams: ReuseAfterStreams) -> None:
        self.ended = asyncio.Event()
        self._receiver: Receiver | None = receiver
        self._after_streams = after_streams
        self._socket: asyncio.Transport | None = None
        self._streamed_at = self._previous_streamed_at = -inf
        self._watch: asyncio.TimerHandle | None = None

    async def take(self, socket: asyncio.Transport, previous: "_Exchange | None") -> bool:
        """Take the connection, unless the server has closed it since `previous` or is about to."""
        if previous is None:
            enable_keep_alive(socket)
        else:
            await previous.ended.wait()  # aiohttp frees a connection before its reader has woken
            streamed_at = previous._streamed_at
            if streamed_at > -inf and not await self._after_streams.allows(socket, streamed_at):
                return False
            if socket.is_closing() or not is_quiet(socket):
                return False
            self._previous_streamed_at = streamed_at
        self._socket = socket
        assert self._receiver is not None
        self._receiver.on_sent(perf_counter())
        return True

    async def receive(self, response: aiohttp.ClientResponse) -> None:
        receiver, self._receiver, self._previous_streamed_at = self._receiver, None, -inf
        assert receiver is not None
        if sum(len(name) + len(value) for name, value in response.raw_headers) > LONGEST_HEAD:
            raise aiohttp.ClientPayloadError(HEAD_TOO_LONG)
        # A server may refuse a request by its head, and never read the rest.
        socket = self._socket
        is_unread = response.status >= 300 and socket is not None and socket.get_write_buffer_size() > 0
        receiver.on_head(response.status, {name.lower(): value for name, value in response.headers.items()})
        self._watch_for_hang_up(response, was_closed=False)
        try:
            while piece := await _read_piece(response.content):
                receiver.on_body(piece, perf_counter())
        finally:
            if self._watch is not None:
                self._watch.cancel()
        if is_unread:
            self.abandon(is_lost=False)
        if "event-stream" in response.content_type:
            self._streamed_at = perf_counter()

    def abandon(self, *, is_lost: bool) -> None:
        self._receiver = None
        if self._socket is not None:
            self._socket.abort()  # aiohttp's close would wait for the server to read what is left of the request
        if is_lost:
            self._after_streams.lost(self._previous_streamed_at)

    def _watch_for_hang_up(self, response: aiohttp.ClientResponse, was_closed: bool) -> None:
        """aiohttp hangs up on a body whose framing is wrong, and does not tell its reader."""
        if response.content.is_eof():
            return
        if was_closed:
            response.close()
            return
        is_closed = response.connection is None or response.connection.closed
        self._watch = asyncio.get_running_loop().call_later(
            _WATCH_SECONDS, self._watch_for_hang_up, response, is_closed
        )


_current_exchange: ContextVar[_Exchange] = ContextVar("exchange")


class _Connector(aiohttp.TCPConnector):
    """Offers each connection to the current exchange, which turns down one that has gone stale."""

    def __init__(self, tls: SSLContext) -> None:
        super().__init__(limit=0, ssl=tls, keepalive_timeout=IDLE_SECONDS)
        self._last_exchanges: WeakKeyDictionary[object, _Exchange] = WeakKeyDictionary()

    async def connect(self, *args: Any, **kwargs: Any) -> Any:
        exchange = _current_exchange.get()
        while True:
            connection, is_taken = await super().connect(*args, **kwargs), False
            socket = connection.transport
            try:
                if socket is None:
                    raise aiohttp.ServerDisconnectedError
                protocol = socket.get_protocol()  # it stands for the connection, and can be a weak key
                if is_taken := await exchange.take(socket, self._last_exchanges.get(protocol)):
                    self._last_exchanges[protocol] = exchange
                    return connection
            finally:
                if not is_taken:
                    connection.close()


def open_session(url: str) -> aiohttp.ClientSession:
    """A session for one origin, for uploads and downloads that are too large to hold in memory.

    Give each request its own headers, since a session's would also reach a proxy, and `allow_redirects=False`.
    """
    proxy = proxy_for(url)
    return _new_session(aiohttp.TCPConnector(ssl=default_tls()), proxy=proxy)


async def read_body(content: aiohttp.StreamReader, declared: int | None) -> bytes:
    """The whole body, refused as soon as it is known to be too large."""
    pieces: list[bytes] = []
    size = 0
    while max(size, declared or 0) <= MAX_REPLY_BYTES:
        if not (piece := await _read_piece(content)):
            return b"".join(pieces)
        pieces.append(piece)
        size += len(piece)
    raise too_large()


def translate(error: aiohttp.ClientError, url: str, label: str) -> ProviderError:
    """The `ProviderError` for a failure in `open_session(url)`. `label` is `url` without its secrets."""
    return _translate(error, through(label, proxy_for(url)))


def _translate(error: aiohttp.ClientError, label: str) -> ProviderError:
    if isinstance(error, aiohttp.ClientHttpProxyError) and error.status == 407:
        return refused(error.status, f"{error.message}, for {label}".encode(errors="replace"), None, {})
    # The text of several of aiohttp's errors ends in the URL with its query.
    text = f"{error.status} {error.message}" if isinstance(error, aiohttp.ClientResponseError) else str(error)
    cause = " ".join(word for word in text.split() if "://" not in word)
    if isinstance(error, _NOT_CONNECTED):
        return not_connected(label, cause, untrusted=isinstance(error, aiohttp.ClientConnectorCertificateError))
    return connection_lost(label, cause)


def _new_session(connector: aiohttp.BaseConnector, **settings: Any) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=connector,
        timeout=CONNECT_TIMEOUT,
        cookie_jar=aiohttp.DummyCookieJar(),
        max_field_size=LONGEST_HEAD,
        **settings,
    )


async def _read_piece(content: aiohttp.StreamReader) -> bytes:
    try:
        return await content.readany()
    except Exception as error:  # not all that its parsers raise is a ClientError
        raise aiohttp.ClientPayloadError(str(error)) from None
