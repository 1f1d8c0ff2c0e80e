"""The mock provider: its socket and routes, and how each request meets the faults and limits and is paced."""

import asyncio
import math
import socket
import struct
from collections.abc import Iterator
from contextlib import AsyncExitStack
from typing import Any, Unpack

import msgspec
from aiohttp import web
from msgspec.json import decode, encode

from streamflow.errors import ConfigError
from streamflow.keywords import MockKeywords
from streamflow.llm.errors import ProviderError
from streamflow.llm.model import Reply, Request
from streamflow.llm.resource import Resource
from streamflow.providers.scripted import Responder
from streamflow.server.completions import model_card
from streamflow.server.exchange import cannot_listen, read_body, refusal
from streamflow.server.mock import messages
from streamflow.server.mock.answerer import APIS, Answerer, error_body
from streamflow.server.mock.batches import BatchServices, MockBatch
from streamflow.server.mock.chat import CHAT, Api, Events
from streamflow.server.mock.conditions import RunningBatch, retry_headers
from streamflow.server.mock.options import MockOptions

_HOST = "127.0.0.1"
_BACKLOG = 8192
_MODELS = {"object": "list", "data": [model_card("mock")]}

_TICKS_A_SECOND = 2000
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n%b\r\n"


class MockProvider(Resource):
    """Serves Anthropic's Messages and OpenAI's chat, Responses, completions and embeddings at `url` while it is open.

    `options` are the fields of `MockOptions`. With `log`, every well-formed model request is kept in `self.log`.
    `respond`, sync or async, answers in place of the mock model with anything that a `ScriptedModel` takes; a
    `ProviderError` becomes an HTTP error with its status, code and `retry_after`. Leaving drops every connection.
    """

    url: str

    def __init__(self, *, respond: Responder | None = None, log: bool = False, **options: Unpack[MockKeywords]) -> None:
        answerer = self._answerer = Answerer(MockOptions.parse(options), respond, log)
        self.stats, self.log = answerer.stats, answerer.log
        self._batching = BatchServices(lambda: self.options, answerer.in_batch)

    @property
    def respond(self) -> Responder | None:
        return self._answerer.respond

    @respond.setter
    def respond(self, respond: Responder | None) -> None:
        self._answerer.answer_with(respond)

    @property
    def batches(self) -> list[MockBatch]:
        """Every batch that was made, oldest first."""
        return list(self._batching.batches.values())

    @property
    def options(self) -> MockOptions:
        return self._answerer.conditions.options

    def configure(self, **changes: Unpack[MockKeywords]) -> None:
        """Change options for the requests that arrive from now on. POST /options does the same."""
        self._answerer.configure(MockOptions.parse(msgspec.structs.asdict(self.options) | changes))

    async def open(self, stack: AsyncExitStack) -> None:
        self._direct = DirectService(self._answerer)
        server, port = web.Server(self._handle, handler_cancellation=True, access_log=None), self.options.port
        try:
            listener = await asyncio.get_running_loop().create_server(server, _HOST, port, backlog=_BACKLOG)
        except OSError as error:
            raise cannot_listen(_HOST, port, error) from None
        self.url = f"http://{_HOST}:{listener.sockets[0].getsockname()[1]}/v1"
        stack.push_async_callback(_close, listener, server)

    async def _handle(self, http: web.BaseRequest) -> web.StreamResponse:
        if (transport := http.transport) is None:
            return CLOSE
        if http.method == "HEAD":  # every reply below has a body, which the client would take for the next reply
            return web.Response(status=405, headers={"Allow": "GET, POST"})
        headers = http.headers
        api = APIS.get(http.path) if http.method == "POST" else None
        try:
            if reason := refusal(headers.get("Host"), headers.get("Origin")):
                raise ProviderError(reason, status=403)
            if api is not None:
                await self._direct.serve(api, http, transport)
            elif self._batching.serves(http.path):
                await self._serve_batches(http, transport)
            else:
                transport.write(whole_reply(200, encode(await self._manage(http))))
        except ProviderError as error:
            transport.write(error_reply(api or (messages if http.path.startswith("/v1/messages") else CHAT), error))
        return KEEP_OPEN if http.keep_alive else CLOSE

    async def _manage(self, http: web.BaseRequest) -> object:
        match http.method, http.path:
            case "GET", "/v1/models":
                self._answerer.check_key(http.headers)
                return _MODELS
            case "GET", "/stats":
                return self.stats
            case "POST", "/options":
                try:
                    self.configure(**decode(await read_body(http), type=dict[str, Any]))
                except (ConfigError, msgspec.DecodeError) as error:
                    raise ProviderError(str(error), status=400) from None
                return {}
        raise ProviderError(f"no such route; POST to one of {', '.join(APIS)}", status=404, code="unknown_url")

    async def _serve_batches(self, http: web.BaseRequest, transport: asyncio.Transport) -> None:
        self._answerer.check_key(http.headers)
        if (body := await self._batching.handle(http)) is None:
            reset(transport)
        else:
            transport.write(whole_reply(200, body))


async def _close(listener: asyncio.Server, server: web.Server) -> None:
    listener.close()
    await asyncio.sleep(0)  # lets connections that were just accepted register
    for connection in server.connections:
        if connection.transport is not None:
            connection.transport.abort()
    await asyncio.sleep(0)  # lets them hear of it, which cancels their handlers
    await server.shutdown()


class _Written(web.StreamResponse):
    """Tells aiohttp that the reply has been written already."""

    def __init__(self, keep_alive: bool) -> None:
        super().__init__()
        self._reuse = keep_alive

    @property
    def keep_alive(self) -> bool:
        return self._reuse

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass


KEEP_OPEN, CLOSE = _Written(True), _Written(False)


def whole_reply(status: int, body: bytes, headers: bytes = b"") -> bytes:
    reply = b"HTTP/1.1 %d %b\r\nContent-Type: application/json\r\nContent-Length: %d\r\n%b\r\n%b"
    return reply % (status, b"OK" if status == 200 else b"Error", len(body), headers, body)


def reset(transport: asyncio.Transport) -> None:
    """End the connection with a TCP reset."""
    transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    transport.abort()


class _Pacer:
    """Paces every stream from one timer a tick, where a timer and a task switch for each token would not keep up."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: dict[int, list[Iterator[int]]] = {}
        self._now = 0.0

    async def send(self, transport: asyncio.Transport, frames: list[bytes], start: float, gap: float) -> None:
        """Write frame `i` at the loop time `start + i * gap`. A late frame delays no later one."""
        done = self._loop.create_future()

        def writes() -> Iterator[int]:
            for index, frame in enumerate(frames):
                if (due := start + index * gap) > self._now:
                    yield math.ceil(due * _TICKS_A_SECOND)
                if transport.is_closing() or done.cancelled():
                    break
                transport.write(frame)
            if not done.cancelled():
                done.set_result(None)

        self._advance([writes()])
        await done

    def _tick(self, tick: int) -> None:
        self._advance(self._due.pop(tick))

    def _advance(self, streams: list[Iterator[int]]) -> None:
        self._now, due = self._loop.time(), self._due
        for stream in streams:
            if (tick := next(stream, None)) is None:
                continue
            if tick in due:
                due[tick].append(stream)
            else:
                due[tick] = [stream]
                self._loop.call_at(tick / _TICKS_A_SECOND, self._tick, tick)


class DirectService:
    def __init__(self, answerer: Answerer) -> None:
        self._answerer, self._stats = answerer, answerer.stats
        self._loop = asyncio.get_running_loop()
        self._pacer = _Pacer()

    async def serve(self, api: Api, http: web.BaseRequest, transport: asyncio.Transport) -> None:
        """Write the reply to `transport`, or raise the `ProviderError` that is to be written."""
        stats = self._stats
        stats.requests += 1
        stats.in_flight += 1
        stats.peak_in_flight = max(stats.peak_in_flight, stats.in_flight)
        try:
            await self._admit(api, http, transport, stats.requests)
        except ProviderError:
            stats.failed += 1
            raise
        finally:
            stats.in_flight -= 1

    async def _admit(self, api: Api, http: web.BaseRequest, transport: asyncio.Transport, serial: int) -> None:
        """Refuse the request, or answer it once it has a slot."""
        answerer, conditions = self._answerer, self._answerer.conditions
        options = conditions.options
        raw = await read_body(http)
        now = self._loop.time()
        model, request, prompt = answerer.parse(api, http.path, http.headers, raw, now)
        answerer.check_key(http.headers)

        fault = conditions.fault(now)
        if fault == "reset":
            self._stats.failed += 1
            return reset(transport)
        if fault in ("429", "500", "503"):
            raise ProviderError("the mock was set to fail", status=int(fault))
        admitted, headers = conditions.admit(now, api is messages)
        if not admitted:
            self._stats.throttled += 1
            return transport.write(error_reply(api, ProviderError("rate limit reached", status=429), headers))
        if options.fail_prompts:
            answerer.check_prompt(prompt)

        if slots := conditions.slots:
            await slots.acquire()
            now = self._loop.time()
        try:
            reply = await answerer.reply(request, model, raw, conditions)
            frames = _frames(api, request, reply, serial, headers, options.chunks)
            if fault == "cut":
                frames = _cut(frames)
            latency = conditions.latency(prompt)
            if options.prefill_rate and (usage := reply.usage):
                latency += ((usage.prompt_tokens or 0) - (usage.cached_tokens or 0)) / options.prefill_rate
            if latency or options.token_rate:
                tokens = (reply.usage and reply.usage.completion_tokens) or 1
                writing = (tokens - 1) / options.token_rate if options.token_rate else 0.0
                if request.stream and len(frames) > 1:
                    transport.write(frames.pop(0))
                if conditions.batch is None:
                    await self._pace(transport, frames, now + latency, writing)
                else:
                    await self._pace_in_batch(conditions.batch, transport, frames, latency, writing)
            else:
                transport.write(b"".join(frames))
        finally:
            if slots:
                slots.release()
        if fault == "cut":
            self._stats.failed += 1
            return transport.close()
        self._stats.answered += 1
        return None

    async def _pace_in_batch(
        self, batch: RunningBatch, transport: asyncio.Transport, frames: list[bytes], latency: float, writing: float
    ) -> None:
        """A stream keeps the pace that the batch had at its first token."""
        if len(frames) == 1:
            latency, writing = latency + writing, 0.0
        with batch.joined():
            await batch.work(latency)
            await self._pace(transport, frames, self._loop.time() if writing else 0.0, writing * batch.slowness)

    async def _pace(
        self, transport: asyncio.Transport, frames: list[bytes], first_token: float, writing: float
    ) -> None:
        if len(frames) > 1 and writing:
            await self._pacer.send(transport, frames, first_token, writing / (len(frames) - 1))
        else:
            await self._pacer.send(transport, [b"".join(frames)], first_token + writing, 0)


def _frames(api: Api, request: Request, reply: Reply, serial: int, headers: bytes, chunks: int | None) -> list[bytes]:
    headers += b"x-request-id: req_%d\r\n" % serial if api is not messages else b"request-id: req_%d\r\n" % serial
    if not request.stream:
        return [whole_reply(200, encode(api.render(reply, serial, request)), headers)]
    events = Events(_STREAM_HEAD % headers, chunks)
    api.stream(reply, serial, request, events)
    return events.finish()


def _cut(frames: list[bytes]) -> list[bytes]:
    """A reply that stops in the middle of its body."""
    *kept, last = frames[: len(frames) // 2 + 1]
    head, blank_line, body = last.partition(b"\r\n\r\n") if not kept else (b"", b"", last.partition(b"\n\n")[0])
    return [*kept, head + blank_line + body[: len(body) // 2]]


def error_reply(api: Api, error: ProviderError, headers: bytes = b"") -> bytes:
    status, body = error_body(api, error)
    if error.retry_after is not None:
        headers += retry_headers(error.retry_after)
    return whole_reply(status, encode(body), headers)
