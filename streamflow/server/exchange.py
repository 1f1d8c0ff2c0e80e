"""One HTTP request and its reply, as the endpoint sees them on any server, and the limit on a request's size."""

from collections.abc import AsyncIterable, Mapping
from typing import TYPE_CHECKING, Protocol

from streamflow.llm.errors import ProviderError

if TYPE_CHECKING:
    from aiohttp import web

LARGEST_REQUEST = 64 * 2**20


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
