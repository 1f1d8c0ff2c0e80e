"""The `Transport` protocol: how a request's bytes reach a server, and how the reply's come back."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Protocol, runtime_checkable
from urllib.parse import quote, urlsplit

from msgspec import Struct

from streamflow.errors import ConfigError, Disposition
from streamflow.llm.errors import ProviderError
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
