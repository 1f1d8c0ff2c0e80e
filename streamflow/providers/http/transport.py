"""The `Transport` protocol, and what both transports need: TLS, proxies, keep-alive and when to reuse a connection."""

import asyncio
import errno
import os
import re
import socket
import ssl
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from ipaddress import ip_address, ip_network
from time import perf_counter
from typing import Protocol, runtime_checkable
from urllib.parse import quote, unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

from msgspec import Struct

from streamflow.errors import ConfigError, Disposition
from streamflow.llm.errors import ProviderError
from streamflow.masking import register_secret
from streamflow.wire.errors import MAX_REPLY_BYTES, too_large

CONNECT_SECONDS = 30
LONGEST_HEAD = 1 << 18
HEAD_TOO_LONG = f"the reply's headers are over the limit of {LONGEST_HEAD >> 10} KiB"
# Their values are ordinary words, which masking would blank out of errors.
PUBLIC_HEADERS = ("accept", "content-type", "user-agent", "http-referer", "x-title", "anthropic-version")
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_FRAMING_HEADERS = ("content-length", "transfer-encoding")
_LAST_HEADER = b"content-length: "
_URL_PUNCTUATION = "%/?:@!$&'()*+,;="

IDLE_SECONDS = 15
"""A connection that has been idle for longer is not used again, since a router may have forgotten it."""

_KEEP_ALIVE = {"TCP_KEEPIDLE": 30, "TCP_KEEPALIVE": 30, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 8}  # as each system has
_PROBATION_SECONDS = 0.05
_SOON_SECONDS = 1.0


class HTTPTarget:
    """A request without its body. It is checked and rendered once, and then serves any number of requests.

    `headers` are kept by lower-case name. `label` is the URL without its secrets, for messages.
    """

    def __init__(self, method: str, url: str, headers: Mapping[str, str], label: str) -> None:
        if not _TOKEN.fullmatch(method):
            raise ConfigError(f"{method!r} is no HTTP method")
        check_headers(headers)
        self.method, self.url, self.label = method, url, label
        self.headers = {name.lower(): value for name, value in headers.items() if name.lower() not in _FRAMING_HEADERS}
        parts = urlsplit(url)
        try:
            host = (parts.hostname or "").encode("idna").decode()
        except UnicodeError:
            raise ConfigError(f"the host of {label} is no valid name") from None
        self.origin = (parts.scheme, host, parts.port or (443 if parts.scheme == "https" else 80))

    def with_headers(self, headers: Mapping[str, str]) -> "HTTPTarget":
        """A copy for one request, with more `headers`, by lower-case name. Those that it has already stay."""
        check_headers(added := {name: value for name, value in headers.items() if name not in self.headers})
        lines = "".join(f"{name}: {value}\r\n" for name, value in added.items()).encode()
        copied = object.__new__(HTTPTarget)
        head = self.head.removesuffix(_LAST_HEADER) + lines + _LAST_HEADER
        vars(copied).update(vars(self), headers=self.headers | added, head=head)
        return copied

    @cached_property
    def head(self) -> bytes:
        """The HTTP/1.1 request line and headers, up to the value of Content-Length."""
        parts, (scheme, host, port) = urlsplit(self.url), self.origin
        path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        authority = f"[{host}]" if ":" in host else host
        if (scheme, port) not in (("http", 80), ("https", 443)):
            authority += f":{port}"
        headers = {"host": authority, "accept": "*/*", "accept-encoding": "identity", **self.headers}
        lines = [f"{self.method} {quote(path, _URL_PUNCTUATION)} HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in headers.items()]
        return "\r\n".join([*lines, ""]).encode() + _LAST_HEADER


class Receiver(Protocol):
    """Hears one request's progress, in this order. Each `at` is a reading of `time.perf_counter`."""

    def on_sent(self, at: float) -> None:
        """The request is leaving, on a connection that is ready."""

    def on_head(self, status: int, headers: Mapping[str, str]) -> None:
        """The final reply has begun. `headers` are by lower-case name."""

    def on_body(self, data: bytes, at: float) -> None:
        """A piece of the body, decompressed, arrived at `at`."""


@runtime_checkable
class Transport(Protocol):
    """Carries a model's HTTP requests, any number at once.

    One that is an async context manager is entered by each endpoint that uses it, for as long as that is open.
    """

    async def send(self, target: HTTPTarget, body: bytes, receiver: Receiver) -> None:
        """Send one request, once, and return when `receiver` has had the whole reply. Follow no redirect.

        Raise a `ProviderError` if the connection fails, and pass on whatever `receiver` raises. On that, or when
        cancelled, close the connection, which is what tells a server to stop generating.
        """


class Response(Struct, kw_only=True):
    """A `Receiver` that keeps the reply, and refuses it as soon as it is known to be too large."""

    status: int | None = None
    headers: Mapping[str, str] = {}
    _pieces: list[bytes] = []
    _size: int = 0

    def on_sent(self, at: float) -> None:
        pass

    def on_head(self, status: int, headers: Mapping[str, str]) -> None:
        self.status, self.headers = status, headers
        if (length := headers.get("content-length", "")).isdecimal() and float(length) > MAX_REPLY_BYTES:
            raise too_large()

    def on_body(self, data: bytes, at: float) -> None:
        self._pieces.append(data)
        self._size += len(data)
        if self._size > MAX_REPLY_BYTES:
            raise too_large()

    def body(self) -> bytes:
        return b"".join(self._pieces)


def check_headers(headers: Mapping[str, str]) -> None:
    """Refuse a header that would end its line, and so could start another header or request."""
    for name, value in headers.items():
        if not _TOKEN.fullmatch(name):
            raise ConfigError("a header's name may hold only letters, digits and dashes; give it as NAME=VALUE")
        if not value.isprintable():
            raise ConfigError(f"the header {name} holds a line break or another control character; remove it")


def not_connected(label: str, cause: object, *, untrusted: bool = False) -> ProviderError:
    """Nothing was sent. An `untrusted` certificate will be no better next time."""
    disposition = Disposition.STOP_JOB if untrusted else Disposition.RETRY
    return ProviderError(f"could not connect to {label}: {cause}", disposition=disposition, code="connect")


def connection_lost(label: str, cause: object) -> ProviderError:
    """The server may have taken the request."""
    why = f"the connection to {label} broke: {cause}"
    return ProviderError(why, disposition=Disposition.RETRY, code="connection_lost")


def stale_connection(label: str) -> ProviderError:
    """The server is known not to have taken the request, so sending it again costs nothing."""
    why = f"{label} had closed a kept-alive connection"
    return ProviderError(why, disposition=Disposition.RETRY, code="stale_connection")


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


def proxy_for(url: str) -> str | None:
    """By `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`, which may also list networks such as 10.0.0.0/8."""
    parts, proxies = urlsplit(url), getproxies()
    host, port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(f"{host}:{port}") or _is_in_a_network(host, proxies.get("no", "")):
        return None
    if "://" not in proxy:
        proxy = f"http://{proxy}"
    if not proxy.startswith(("http://", "https://")):
        variable = f"{parts.scheme.upper()}_PROXY"
        raise ConfigError(f"only HTTP proxies work: set {variable} to one, or add the host to NO_PROXY")
    register_secret(unquote(urlsplit(proxy).password or ""), "password")
    return proxy


def through(label: str, proxy: str | None) -> str:
    """`label` with the proxy that its requests take, if any, and without that proxy's credentials."""
    return f"{label} through the proxy {urlsplit(proxy).netloc.rpartition('@')[2]}" if proxy else label


def _is_in_a_network(host: str, no_proxy: str) -> bool:
    for entry in no_proxy.split(","):
        with suppress(ValueError):  # one of the two is a name
            if ip_address(host) in ip_network(entry.strip().replace("[", "").replace("]", ""), strict=False):
                return True
    return False
