"""One HTTP request and its reply or failure, as the endpoint sees them on any server, and the limit on its size."""

import math
import os
from collections.abc import AsyncIterable, Mapping
from typing import TYPE_CHECKING, Protocol

from streamflow.errors import AbortedError, ConfigError, Disposition, StreamflowError
from streamflow.llm.errors import LoopError, ProviderError, describe
from streamflow.llm.resource import logger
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
