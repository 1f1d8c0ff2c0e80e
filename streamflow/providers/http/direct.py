"""The default transport: connections straight to the server, kept in a list while they are idle."""

import asyncio
import socket
from contextlib import AsyncExitStack
from math import inf
from ssl import SSLCertVerificationError, SSLContext
from time import perf_counter
from typing import Any

from aiohappyeyeballs import AddrInfoType, start_connection

from streamflow.errors import ConfigError
from streamflow.llm.errors import ProviderError
from streamflow.llm.resource import Resource
from streamflow.providers.http.connection import Connection
from streamflow.providers.http.sockets import IDLE_SECONDS, ReuseAfterStreams, default_tls, enable_keep_alive
from streamflow.providers.http.transport import CONNECT_SECONDS, HTTPTarget, Receiver, not_connected

_DNS_SECONDS = 10
_NEXT_ADDRESS_SECONDS = 0.25
_INBOX_BYTES = 1 << 18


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
        self._resolving = asyncio.Lock()
        self._addresses: list[AddrInfoType] = []
        self._resolved_at = -inf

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
        async with self._resolving:  # so that a thousand new connections make one look-up
            if perf_counter() - self._resolved_at > _DNS_SECONDS:
                self._addresses = list(await loop.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM))
                self._resolved_at = perf_counter()
        raw = await start_connection(self._addresses, happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS)
        _, connection = await loop.create_connection(
            lambda: Connection(self._inbox, self._forget),
            sock=raw,
            ssl=self._tls,
            server_hostname=self._host.rstrip(".") if self._tls else None,
        )
        return connection

    def _forget(self, connection: Connection) -> None:
        self._open.discard(connection)
        self._idle.pop(connection, None)
        self._unproven.pop(connection, None)
