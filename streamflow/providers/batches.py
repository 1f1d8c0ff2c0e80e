"""Clients for the batch services of OpenAI and Anthropic, and requests and replies as their batches hold them."""

import asyncio
import json
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager
from time import perf_counter
from typing import IO, Any, ClassVar, Generic, TypeVar

import aiohttp
import msgspec
from msgspec import Struct
from msgspec.structs import replace

from streamflow.errors import ConfigError, Disposition
from streamflow.llm.errors import ProviderError
from streamflow.llm.messages import AssistantMessage
from streamflow.llm.model import Listener, Reply, Request
from streamflow.llm.resource import Resource
from streamflow.llm.saved_calls import BatchResult
from streamflow.providers.base import Endpoint
from streamflow.providers.credentials import REFUSALS, Credentials
from streamflow.providers.endpoint import HTTPEndpoint
from streamflow.providers.http.session import BROKEN, CONNECT_TIMEOUT, open_session, read_body, translate
from streamflow.providers.prices import BATCH_SHARE, Price
from streamflow.providers.text_tools import TextTools
from streamflow.wire.batches import (
    TOO_LARGE,
    AnthropicBatch,
    AnthropicLine,
    Line,
    OpenAIBatch,
    OpenAILine,
    Result,
    Status,
)
from streamflow.wire.codec import Codec
from streamflow.wire.errors import MAX_REPLY_BYTES, UNREADABLE, refused, too_large, unreadable
from streamflow.wire.formats import CODECS, codec_for

T = TypeVar("T")

_BLOCK_BYTES = 2**18
_CLOCK_SKEW = 900.0  # the seconds by which a service's clock may differ from ours
_VENDORS = ("openai", "anthropic", None)
_ANY_REQUEST = Request(())
_CUSTOM_ID = re.compile(rb'"custom_id":\s*"([\w-]+)"')
# JSON holds no raw line break, so nothing in the file can pass for a boundary.
_FORM = (
    '--{0}\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
    '--{0}\r\nContent-Disposition: form-data; name="file"; filename="streamflow-{0}.jsonl"\r\n'
    "Content-Type: application/octet-stream\r\n\r\n"
)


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

    def __init__(self, codec: Codec, credentials: Credentials, timeout: float) -> None:
        self.codec, self._credentials, self._timeout = codec, credentials, timeout
        self.label = credentials.shown()
        self.answered = False
        """Whether any reply has come."""

    async def open(self, stack: AsyncExitStack) -> None:
        self._headers = self._credentials.headers_with(self._credentials.read_key(), self.codec.headers)
        if self._credentials.expiring is not None:
            await stack.enter_async_context(self._credentials.expiring)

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
                    elif len(buffer) > MAX_REPLY_BYTES:  # its row fails, and the lines after it are paid for too
                        if not (named := _CUSTOM_ID.search(buffer, 0, _BLOCK_BYTES)):
                            raise too_large()
                        yield [(named[1].decode(), TOO_LARGE)]
                        while block and b"\n" not in block:
                            block = await response.content.read(_BLOCK_BYTES)
                        buffer = bytearray(block.partition(b"\n")[2])
                yield [line.summary() for line in _decoded(decode, buffer)]

    async def _since(self, moment: float) -> list[Status]:
        """The account's batches that may have been made since `moment`."""
        found: list[Status] = []
        while True:
            query = {"limit": "100", **({self._cursor: found[-1].id} if found else {})}
            page = await self._call("GET", (self._path,), _Page[self._batch], params=query)  # type: ignore[name-defined]
            found += [batch.summary() for batch in page.data]
            if not (page.has_more and page.data) or found[-1].created < moment - _CLOCK_SKEW:
                return [status for status in found if status.created >= moment - _CLOCK_SKEW]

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
        url, label = self._credentials.url("/".join(path)), self._credentials.shown("/".join(path))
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
            every = {**(self._credentials.headers_for(key) if key else {}), **self._headers, **headers}
            body = data() if callable(data) else data
            response = await session.request(method, url, headers=every, data=body, allow_redirects=False, **parts)
            self.answered = True
            return response

        if (expiring := self._credentials.expiring) is None:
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


class _File(Struct):
    id: str


class OpenAIBatches(BatchService):
    """A file is uploaded, and a batch is made of it."""

    most_requests, most_bytes = 50_000, 199_000_000
    _path, _cursor, _batch, _line = "batches", "after", OpenAIBatch, OpenAILine

    def entry(self, custom_id: str, body: bytes, first: bool) -> bytes:
        line = b'{"custom_id":"%b","method":"POST","url":"/v1/%b","body":%b}\n'
        return line % (custom_id.encode(), self.codec.path.encode(), body)

    async def submit(self, upload: Upload) -> Status:
        around = _FORM.format(upload.tag).encode(), f"\r\n--{upload.tag}--\r\n".encode()
        content_type = f"multipart/form-data; boundary={upload.tag}"
        file = await self._send_file("files", _File, upload, around, content_type, commits=False)
        await upload.committing(file.id)
        order = {
            "input_file_id": file.id,
            "endpoint": f"/v1/{self.codec.path}",
            "completion_window": "24h",
            "metadata": {"streamflow": upload.tag},
        }
        return (await self._call("POST", (self._path,), OpenAIBatch, data=msgspec.json.encode(order))).summary()

    async def find(self, tag: str, rows: int, sent_at: float, file: str | None) -> tuple[str | None, list[str]]:
        return next((status.id for status in await self._since(sent_at) if status.input_file == file), None), []

    def _output_path(self, output: str) -> tuple[str, ...]:
        return "files", output, "content"


class AnthropicBatches(BatchService):
    """One request holds the whole batch."""

    most_requests, most_bytes = 100_000, 255_000_000
    _path, _cursor, _batch, _line = "messages/batches", "after_id", AnthropicBatch, AnthropicLine

    def entry(self, custom_id: str, body: bytes, first: bool) -> bytes:
        return b'%b{"custom_id":"%b","params":%b}' % (b"" if first else b",", custom_id.encode(), body)

    async def submit(self, upload: Upload) -> Status:
        around = b'{"requests":[', b"]}"
        made = await self._send_file(self._path, AnthropicBatch, upload, around, "application/json", commits=True)
        return made.summary()

    async def find(self, tag: str, rows: int, sent_at: float, file: str | None) -> tuple[str | None, list[str]]:
        # A batch carries no label, and another job's may be as large and as old. Only its results can tell.
        latest = sent_at + self._timeout + _CLOCK_SKEW
        alike = [status for status in await self._since(sent_at) if status.total == rows and status.created <= latest]
        for status in alike:
            if status.ended and (await self._any_custom_id(status)).startswith(tag):
                return status.id, []
        return None, [status.id for status in alike if not status.ended]

    async def _any_custom_id(self, status: Status) -> str:
        async with aclosing(self.results(status)) as blocks:
            async for lines in blocks:
                if lines:
                    return lines[0][0]
        return ""

    def _output_path(self, output: str) -> tuple[str, ...]:
        # Not the batch's `results_url`, which could name another origin.
        return self._path, output, "results"


def service_for(endpoints: Sequence[Endpoint], timeout: float, typical: Request = _ANY_REQUEST) -> BatchService:
    """The batch service behind a model's `endpoints`, not yet open. Raises `ConfigError` if there is none.

    It uses the API format that a `typical` request goes out in.
    """
    endpoint = endpoints[0]
    if endpoint.codec is None or endpoint.credentials is None or endpoint.vendor not in _VENDORS:
        raise ConfigError(
            f"{endpoint.name} has no batch service: use an openai: or anthropic: model, or a bare name with the "
            "--base-url of a server that offers the same service"
        )
    if len(endpoints) > 1:
        raise ConfigError("a batch belongs to one account: give one base URL and one key")
    kind = AnthropicBatches if endpoint.codec.path == "messages" else OpenAIBatches
    return kind(codec_for(endpoint.codec, typical), endpoint.credentials, timeout)


async def request_as_sent(endpoint: Endpoint, request: Request) -> Request:
    """What `endpoint` would encode for `request`: unstreamed, and with its tools in text if it takes them so."""
    sent: list[Request] = []

    def keep(request: Request) -> Reply:
        sent.append(request)
        return Reply(AssistantMessage(None))

    await _through(endpoint, request, keep)
    return sent[0]


def saved_result(result: Result, codec: Codec, price: Price | None) -> tuple[BatchResult, ProviderError | None]:
    """A result as it is saved, with its usage at the batch's share of the usual `price`, and its error if it is one."""
    failure, masked = None, False
    try:
        reply = result.read(codec, _ANY_REQUEST)
        usage, masked = reply.usage, reply.masked
    except ProviderError as error:
        failure, usage = error, error.usage
    if usage is not None and usage.cost_usd is None and price is not None and (cost := price.cost(usage)) is not None:
        usage = replace(usage, cost_usd=cost * BATCH_SHARE)
    body = result.body.decode(errors="replace")
    if masked:  # its tokens would spell the secret
        body = json.dumps(json.loads(body, object_hook=_without_tokens))
    return BatchResult(result.status, body, result.request_id, usage, codec.path, masked=masked), failure


def _without_tokens(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if not name.endswith(("logprobs", "token_ids"))}


async def read_result(endpoint: Endpoint, saved: BatchResult, request: Request) -> Reply:
    """The reply that `endpoint` would have given, or else the `ProviderError` that it would have raised."""
    codec, result = endpoint.codec, Result(saved.status, saved.body.encode(), saved.request_id)
    assert codec is not None
    if saved.path != codec.path:
        codec = codec.sibling(next(kind for kind in CODECS.values() if kind.path == saved.path))
    http = endpoint.inner if isinstance(endpoint, TextTools) else endpoint

    def answer(sent: Request) -> Reply:
        if isinstance(http, HTTPEndpoint) and not saved.seen:
            http.log_batched(codec, sent, result.status, result.body)
        if not saved.masked:
            return result.read(codec, sent)
        reply = result.read(codec, replace(sent, parameters=_without_tokens(sent.parameters)))
        return replace(reply, message=replace(reply.message, opaque=None), masked=True)  # no signature fits it

    return await _through(endpoint, request, answer)


async def _through(endpoint: Endpoint, request: Request, answer: Callable[[Request], Reply]) -> Reply:
    request = replace(request, stream=False) if request.stream else request
    return await TextTools(_Answering(answer)).complete(request) if type(endpoint) is TextTools else answer(request)


class _Answering(Endpoint):
    name = "batch"

    def __init__(self, answer: Callable[[Request], Reply]) -> None:
        self._answer = answer

    async def complete(self, request: Request, listen: Listener | None = None) -> Reply:
        return self._answer(request)
