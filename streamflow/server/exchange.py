"""One HTTP request and its reply or failure, as the endpoint sees them on any server, and who may make one.

A server answers programs on this machine, or whoever has a key, and never a web page of another origin. A page can make
a browser send requests to 127.0.0.1. They then carry the page's Origin or, if the page has pointed its own domain name
at 127.0.0.1, that name as the Host.
"""

import hmac
import math
import os
from collections.abc import AsyncIterable, Callable, Mapping
from functools import lru_cache
from ipaddress import ip_address
from typing import TYPE_CHECKING, Protocol, TypeVar
from urllib.parse import urlsplit

from streamflow.errors import AbortedError, ConfigError, Disposition, StreamflowError
from streamflow.llm.errors import LoopError, ProviderError, describe
from streamflow.llm.resource import logger
from streamflow.masking import register_secret
from streamflow.server import completions

if TYPE_CHECKING:
    from aiohttp import web

LARGEST_REQUEST = 64 * 2**20
# The provider's own status would mislead: its 401 is about the server's key, not the client's.
_STATUS_OF_CODE = {
    "bad_conversation": 400,
    "bad_request": 400,
    "content_filter": 400,
    "context_overflow": 400,
    "unsupported_parameter": 400,
    "budget": 402,
    "request_too_large": 413,
    "timeout": 504,
}
_OPENAI_CODES = {"context_overflow": "context_length_exceeded"}

T = TypeVar("T")

_OTHER_ORIGIN = "this server does not answer web pages of another origin; call it from a program"


class Exchange(Protocol):
    """Reading and writing raise a `ConnectionError` if the client is known to have gone."""

    method: str
    path: str
    """Decoded, and without the prefix at which the application is mounted."""
    remote: str | None
    """The client's address, if it came over a network."""

    def header(self, name: str) -> str | None:
        """By its lower-case name."""

    def has_hung_up(self) -> bool:
        """Asked again and again while an answer is made, so it may be late in saying so."""

    async def read(self) -> bytes:
        """The whole body, within `LARGEST_REQUEST`."""

    async def respond(self, status: int, headers: Mapping[str, str], body: bytes, *, is_last: bool) -> None:
        """Give the whole reply. With `is_last` the server is stopping, and will not wait for anything later."""

    async def start_stream(self, headers: Mapping[str, str]) -> None:
        """Begin a 200 in place of `respond`. Its body ends when the handler returns."""

    async def write(self, data: bytes) -> None:
        """Send more of the stream, waiting for a client that is slow to read."""


async def read_limited(pieces: AsyncIterable[bytes], declared: float) -> bytes:
    """A request's body. One that is too large is refused as soon as that is known."""
    body = bytearray()
    if declared <= LARGEST_REQUEST:
        async for piece in pieces:
            body += piece
            if len(body) > LARGEST_REQUEST:
                break
        else:
            return bytes(body)
    message = f"the request is over the limit of {LARGEST_REQUEST >> 20} MiB"
    raise ProviderError(message, status=413, code="request_too_large")


async def read_body(http: "web.BaseRequest") -> bytes:
    """The body of a request to aiohttp, whatever its application's own limit is."""
    content = http.content
    if content.at_eof():  # there is none, or a middleware has read it
        return await http.read()
    if content.is_eof():  # it came with its headers, as small ones do, and this way is cheaper
        return content.read_nowait()
    return await read_limited(content.iter_any(), http.content_length or 0)


class HTTPError(Exception):
    """A reply that is no success."""

    def __init__(self, status: int, message: str, code: str | None = None, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.body = completions.error(status, message, code)
        self.headers = {} if retry_after is None else {"Retry-After": str(math.ceil(retry_after))}

    def forbid_retry(self) -> None:
        """Tell OpenAI's clients not to send the request again."""
        self.headers["x-should-retry"] = "false"

    @classmethod
    def of(cls, error: Exception) -> "HTTPError":
        """What a client may know of `error`. A fault of the server's is logged."""
        if isinstance(error, HTTPError):
            return error
        if not isinstance(error, StreamflowError):
            logger.error("a request failed: %s: %s", *describe(error))
            return cls(500, "the server failed; its log says why")
        if isinstance(error, ProviderError) and error.disposition is Disposition.THROTTLE:
            return cls(429, str(error), retry_after=error.retry_after)
        if isinstance(error, AbortedError):
            return cls(503, str(error), error.code)
        status = _STATUS_OF_CODE.get(error.code, 502 if isinstance(error, ProviderError | LoopError) else 500)
        if status >= 500:
            logger.warning("a request failed: %s", error)
        return cls(status, str(error), _OPENAI_CODES.get(error.code, error.code))


def cannot_listen(host: str, port: int, error: OSError) -> ConfigError:
    # asyncio's own text repeats the address. A number below 0 is the resolver's, which the system has no text for.
    reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
    return ConfigError(f"cannot listen on port {port} of {host} ({reason}); choose another")


@lru_cache(maxsize=64)
def is_loopback(name: str) -> bool:
    """Whether the host name or address `name` can only mean this machine."""
    try:
        return name == "localhost" or ip_address(name).is_loopback
    except ValueError:
        return False


@lru_cache(maxsize=64)
def refusal(host: str | None, origin: str | None) -> str | None:
    """Why a server with no key must give a 403 to these Host and Origin headers, or None if it need not."""
    try:
        name = urlsplit(f"//{host or ''}").hostname or ""
    except ValueError:
        name = ""
    if not is_loopback(name):
        return "this server answers only to a loopback Host; address it as 127.0.0.1 or localhost"
    return None if origin in (None, f"http://{host}") else _OTHER_ORIGIN


def require_local(exchange: Exchange) -> None:
    """Raise `HTTPError` unless the request comes from a program on this machine."""
    if reason := refusal(exchange.header("host"), exchange.header("origin")):
        raise HTTPError(403, reason)
    # The application that this is mounted in may listen anywhere, and a program can send any Host.
    if exchange.remote and not is_loopback(exchange.remote):
        raise HTTPError(403, "this server requires no key, so it answers only programs on its own machine")


def bearer_key(exchange: Exchange) -> str | None:
    """The request's API key, if it has one. Raises `HTTPError` for a web page of another origin."""
    if (origin := exchange.header("origin")) is not None and origin.partition("://")[2] != exchange.header("host"):
        raise HTTPError(403, _OTHER_ORIGIN)
    scheme, _, key = (exchange.header("authorization") or "").partition(" ")
    return key if key and scheme.lower() == "bearer" else None


def only_for(required: str, granted: T) -> Callable[[str], T | None]:
    """A function of a key that gives `granted` for the `required` one, and None for any other."""
    if not (isinstance(required, str) and required.strip()):
        raise ConfigError("require_key must be text that is not empty")
    register_secret(required)
    expected = required.strip().encode()
    return lambda key: granted if hmac.compare_digest(key.encode(errors="replace"), expected) else None
