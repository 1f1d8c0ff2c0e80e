"""What both transports need of a connection: TLS, TCP keep-alive, and whether it is safe to use again."""

import asyncio
import errno
import os
import socket
import ssl
import sys
from contextlib import suppress
from functools import lru_cache
from time import perf_counter

IDLE_SECONDS = 15
"""A connection that has been idle for longer is not used again, since a router may have forgotten it."""

_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 8}  # as each system has
_PROBATION_SECONDS = 0.05
_SOON_SECONDS = 1.0


def default_tls() -> ssl.SSLContext:
    """Trusts the system's authorities, or those in `SSL_CERT_FILE` and `SSL_CERT_DIR`."""
    return _load_tls(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@lru_cache(maxsize=1)
def _load_tls(*cache_key: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    context.set_alpn_protocols(["http/1.1"])
    return context


def enable_keep_alive(connection: asyncio.BaseTransport) -> None:
    """Probe a silent connection, so that a NAT does not drop it while a long answer is being written."""
    with suppress(OSError):  # it has closed already, which the request will find out
        if (raw := connection.get_extra_info("socket")) is not None:
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for name in _KEEP_ALIVE.keys() & vars(socket).keys():
                raw.setsockopt(socket.IPPROTO_TCP, vars(socket)[name], _KEEP_ALIVE[name])


def is_quiet(connection: asyncio.BaseTransport) -> bool:
    """Whether an idle connection is open with nothing to read, by the system's word and not the event loop's."""
    try:
        with connection.get_extra_info("socket").dup() as raw:
            raw.recv(1, socket.MSG_PEEK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def closed_before_reading(connection: asyncio.BaseTransport) -> bool:
    """At the end of a connection's input: whether TCP proves that the server closed it without reading the request.

    A server's FIN acknowledges all that it had received, and a reset follows it only if bytes went unread.
    """
    raw = connection.get_extra_info("socket")
    if raw is None or raw.fileno() < 0:
        return False
    if raw.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.EPIPE:
        return True
    if sys.platform == "linux":
        from fcntl import ioctl
        from termios import TIOCOUTQ

        with suppress(OSError):
            return any(ioctl(raw.fileno(), TIOCOUTQ, bytes(4)))  # the number of bytes not acknowledged
    return False


class ReuseAfterStreams:
    """Learns whether one server keeps a connection open after an event stream.

    Some, such as llama.cpp, offer keep-alive and then hang up. A request that is sent in that moment is lost, and
    cannot always be told from one that was taken. So the first such connection is watched briefly before it is used.
    """

    def __init__(self) -> None:
        self.is_safe: bool | None = None

    async def allows(self, connection: asyncio.BaseTransport, ended_at: float) -> bool:
        """Whether to send on `connection`, whose stream ended at `ended_at`."""
        if self.is_safe is None:
            await asyncio.sleep(ended_at + _PROBATION_SECONDS - perf_counter())
        is_open = not connection.is_closing() and (self.is_safe is not None or is_quiet(connection))
        if self.is_safe is None and (is_open or perf_counter() - ended_at < _SOON_SECONDS):
            self.is_safe = is_open
        return is_open and bool(self.is_safe)

    def lost(self, ended_at: float) -> None:
        """A request got no reply on a connection whose stream ended at `ended_at`."""
        if perf_counter() - ended_at < _SOON_SECONDS:
            self.is_safe = False
