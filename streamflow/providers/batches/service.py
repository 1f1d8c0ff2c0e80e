"""What the batch services have in common: their interface, and HTTP to one origin."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from time import perf_counter
from typing import IO, Any, ClassVar, Generic, TypeVar

import aiohttp
import msgspec
from msgspec import Struct

from streamflow.errors import Disposition
from streamflow.llm.errors import ProviderError
from streamflow.llm.resource import Resource
from streamflow.providers.credentials import Credentials
from streamflow.providers.expiring import REFUSALS
from streamflow.providers.http.session import BROKEN, CONNECT_TIMEOUT, open_session, read_body, translate
from streamflow.wire.batches import AnthropicBatch, AnthropicLine, Line, OpenAIBatch, OpenAILine, Status
from streamflow.wire.codec import Codec
from streamflow.wire.errors import MAX_REPLY_BYTES, UNREADABLE, refused, too_large, unreadable

T = TypeVar("T")

_BLOCK_BYTES = 2**18
CLOCK_SKEW = 900.0
"""The seconds by which a service's clock may differ from ours."""


class Upload(Struct, frozen=True):
    """A batch to submit: `file` holds `size` bytes of entries.

    `committing` is awaited just before the step that makes the service start work, with the id of the uploaded file
    if there is one. Until then a failure has bought nothing.
    """

    tag: str
    file: IO[bytes]
    size: int
    committing: Callable[[str | None], Awaitable[None]]


class _Page(Struct, Generic[T]):
    data: list[T]
    has_more: bool = False


class BatchService(Resource, ABC):
    """Each method makes one attempt, and raises a `ProviderError` if it fails. No redirect is followed."""

    most_requests: ClassVar[int]
    most_bytes: ClassVar[int]
    _path: ClassVar[str]
    _cursor: ClassVar[str]
    _batch: ClassVar[type[OpenAIBatch | AnthropicBatch]]
    _line: ClassVar[type[OpenAILine | AnthropicLine]]

    def __init__(self, codec: Codec, access: Credentials, timeout: float) -> None:
        self.codec, self._access, self._timeout = codec, access, timeout
        self.label = access.shown()
        self.answered = False
        """Whether any reply has come."""

    async def open(self, stack: AsyncExitStack) -> None:
        self._headers = self._access.headers_with(self._access.read_key(), self.codec.headers)
        if self._access.expiring is not None:
            await stack.enter_async_context(self._access.expiring)

    @abstractmethod
    def entry(self, custom_id: str, body: bytes, first: bool) -> bytes:
        """One request, as it stands in an upload. `custom_id` starts with the batch's tag."""

    @abstractmethod
    async def submit(self, upload: Upload) -> Status: ...

    @abstractmethod
    async def find(self, tag: str, rows: int, sent_at: float, file: str | None) -> tuple[str | None, list[str]]:
        """The id of a submission that was not confirmed, or else the ids of running batches that may prove to be it."""

    @abstractmethod
    def _output_path(self, output: str) -> tuple[str, ...]: ...

    async def discard(self, file: str) -> None:
        """Delete an uploaded file."""
        await self._call("DELETE", ("files", file), dict[str, Any])

    async def status(self, batch: str) -> Status:
        return (await self._call("GET", (self._path, batch), self._batch)).summary()

    async def cancel(self, batch: str) -> Status:
        return (await self._call("POST", (self._path, batch, "cancel"), self._batch)).summary()

    async def results(self, status: Status) -> AsyncGenerator[list[Line], None]:
        """The lines of a batch that has ended, in any order, a block at a time."""
        decode = msgspec.json.Decoder(self._line).decode_lines
        for output in status.outputs:
            async with self._request("GET", self._output_path(output)) as response:
                buffer = bytearray()
                while block := await response.content.read(_BLOCK_BYTES):
                    buffer += block
                    if b"\n" in block:
                        whole, _, buffer = buffer.rpartition(b"\n")
                        yield [line.summary() for line in _decoded(decode, whole)]
                    elif len(buffer) > MAX_REPLY_BYTES:
                        raise too_large()
                yield [line.summary() for line in _decoded(decode, buffer)]

    async def _since(self, moment: float) -> list[Status]:
        """The account's batches that may have been made since `moment`."""
        found: list[Status] = []
        while True:
            query = {"limit": "100", **({self._cursor: found[-1].id} if found else {})}
            page = await self._call("GET", (self._path,), _Page[self._batch], params=query)  # type: ignore[name-defined]
            found += [batch.summary() for batch in page.data]
            if not (page.has_more and page.data) or found[-1].created < moment - CLOCK_SKEW:
                return [status for status in found if status.created >= moment - CLOCK_SKEW]

    async def _send_file(
        self, path: str, kind: type[T], upload: Upload, around: tuple[bytes, bytes], content_type: str, *, commits: bool
    ) -> T:
        """POST the upload between a head and a tail. If this `commits`, the tail waits until the caller knows."""
        head, tail = around

        async def blocks() -> AsyncIterator[bytes]:
            yield head
            upload.file.seek(0)
            while block := await asyncio.to_thread(upload.file.read, _BLOCK_BYTES):
                yield block
            if commits:
                await upload.committing(None)
            yield tail

        headers = {"content-type": content_type, "content-length": str(len(head) + upload.size + len(tail))}
        return await self._call("POST", (path,), kind, headers, data=blocks)

    async def _call(
        self, method: str, path: tuple[str, ...], kind: type[T], headers: Mapping[str, str] = {}, **parts: Any
    ) -> T:
        async with self._request(method, path, headers, **parts) as response:
            body = await read_body(response.content, response.content_length)
        return _decoded(msgspec.json.Decoder(kind).decode, body)

    @asynccontextmanager
    async def _request(
        self, method: str, path: tuple[str, ...], headers: Mapping[str, str] = {}, **parts: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url, label = self._access.url("/".join(path)), self._access.shown("/".join(path))
        parts["timeout"] = aiohttp.ClientTimeout(self._timeout, sock_connect=CONNECT_TIMEOUT.sock_connect)
        try:
            # A new connection each time: an old one that the server had dropped would leave a submission in doubt.
            async with (
                open_session(url) as session,
                await self._send(session, method, url, headers, **parts) as response,
            ):
                if response.status >= 300:
                    body = await read_body(response.content, response.content_length)
                    raise refused(response.status, body, None, response.headers)
                yield response
        except BROKEN as error:
            raise translate(error, url, label) from None
        except TimeoutError:
            why = f"{label} gave no whole reply in {self._timeout:g} s; --timeout allows more"
            raise ProviderError(why, disposition=Disposition.RETRY, code="timeout") from None

    async def _send(
        self,
        session: aiohttp.ClientSession,
        method: str,
        url: str,
        headers: Mapping[str, str],
        data: bytes | Callable[[], AsyncIterator[bytes]] | None = None,
        **parts: Any,
    ) -> aiohttp.ClientResponse:
        """Send a request, and once more if a key that expires is refused and there is then another."""

        async def send(key: str | None) -> aiohttp.ClientResponse:
            every = {**(self._access.headers_for(key) if key else {}), **self._headers, **headers}
            body = data() if callable(data) else data
            response = await session.request(method, url, headers=every, data=body, allow_redirects=False, **parts)
            self.answered = True
            return response

        if (expiring := self._access.expiring) is None:
            return await send(None)
        key, sent_at = await expiring.current(), perf_counter()
        response = await send(key)
        if response.status in REFUSALS and (fresh := await expiring.after_refusal(sent_at)) != key:
            response.close()
            return await send(fresh)
        return response


def _decoded(decode: Callable[[Any], T], data: bytes | bytearray) -> T:
    try:
        return decode(data)
    except UNREADABLE as error:
        raise unreadable(error, bytes(data)) from None
