"""The mock provider's server."""

import asyncio
import inspect
import os
from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import msgspec
from aiohttp import web
from msgspec import Raw, Struct
from msgspec.json import decode, encode

from streamflow.errors import ConfigError
from streamflow.llm.errors import ContextOverflowError, ProviderError
from streamflow.llm.model import Reply, Request
from streamflow.llm.resource import Resource, logger
from streamflow.providers.scripted import Responder, as_reply, last_prompt, make_up
from streamflow.server.completions import Json, model_card
from streamflow.server.guard import LARGEST_REQUEST, refusal
from streamflow.server.mock import chat, messages, responses, sending
from streamflow.server.mock.api import Api, Events
from streamflow.server.mock.batches import BatchServices, MockBatch
from streamflow.server.mock.conditions import Conditions, retry_headers
from streamflow.server.mock.options import MockOptions

_APIS: dict[str, Api] = {"/v1/chat/completions": chat, "/v1/messages": messages, "/v1/responses": responses}
_BACKLOG = 8192
_MODELS = {"object": "list", "data": [model_card("mock")]}


class Stats(Struct):
    """Counts of model requests. One that is over was answered, throttled, failed, or dropped by its client.

    `in_flight` includes those that queue for a slot. Tokens are counted when an answer is made, delivered or not.
    `batched` answers are those that were made in a batch.
    """

    requests: int = 0
    answered: int = 0
    throttled: int = 0
    failed: int = 0
    in_flight: int = 0
    peak_in_flight: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    batched: int = 0


class Received(Struct, frozen=True):
    """A request in the log: its JSON `body` as sent, its last user message, and the loop time of its arrival."""

    path: str
    headers: Mapping[str, str]
    body: dict[str, Any]
    prompt: str
    at: float


class MockProvider(Resource):
    """Serves OpenAI chat, Anthropic Messages and OpenAI Responses, direct and in batches, at `url` while it is open.

    `options` are the fields of `MockOptions`. With `log`, every well-formed model request is kept in `self.log`.
    `respond`, sync or async, answers in place of the mock model with anything that a `ScriptedModel` takes; a
    `ProviderError` becomes an HTTP error with its status, code and `retry_after`. Leaving drops every connection.
    """

    url: str

    def __init__(self, *, respond: Responder | None = None, log: bool = False, **options: Any) -> None:
        self.respond = respond
        self.stats = Stats()
        self.log: list[Received] = []
        self._logging = log
        self._conditions = Conditions(MockOptions.parse(options))
        self._batching = BatchServices(lambda: self.options, self._answer_in_batch)

    @property
    def batches(self) -> list[MockBatch]:
        """Every batch that was made, oldest first."""
        return list(self._batching.batches.values())

    @property
    def options(self) -> MockOptions:
        return self._conditions.options

    def configure(self, **changes: Any) -> None:
        """Change options for the requests that arrive from now on. POST /options does the same."""
        options = MockOptions.parse(msgspec.structs.asdict(self.options) | changes)
        self._conditions = Conditions(options, self._conditions)

    async def open(self, stack: AsyncExitStack) -> None:
        loop = self._loop = asyncio.get_running_loop()
        self._timetable = sending.Timetable()
        new_request = partial(web.BaseRequest, loop=loop, client_max_size=LARGEST_REQUEST)
        server = web.Server(self._handle, request_factory=new_request, handler_cancellation=True, access_log=None)
        try:
            listener = await loop.create_server(server, "127.0.0.1", self.options.port, backlog=_BACKLOG)
        except OSError as error:
            reason = os.strerror(error.errno or 0).lower()
            raise ConfigError(f"cannot listen on port {self.options.port} ({reason}); choose another") from None
        self.url = f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}/v1"
        stack.push_async_callback(_close, listener, server)

    async def _handle(self, http: web.BaseRequest) -> web.StreamResponse:
        if (transport := http.transport) is None:
            return sending.CLOSE
        headers = http.headers
        api = _APIS.get(http.path) if http.method == "POST" else None
        try:
            if reason := refusal(headers.get("Host"), headers.get("Origin")):
                raise ProviderError(reason, status=403)
            if api is not None:
                await self._serve(api, http, transport)
            elif self._batching.serves(http.path):
                await self._serve_batches(http, transport)
            else:
                transport.write(sending.json_reply(200, encode(await self._manage(http))))
        except ProviderError as error:
            transport.write(_error_reply(api or (messages if http.path.startswith("/v1/messages") else chat), error))
        return sending.KEEP_OPEN if http.keep_alive else sending.CLOSE

    async def _manage(self, http: web.BaseRequest) -> object:
        match http.method, http.path:
            case "GET", "/v1/models":
                self._check_key(http)
                return _MODELS
            case "GET", "/stats":
                return self.stats
            case "POST", "/options":
                try:
                    self.configure(**decode(await _read(http), type=dict[str, Any]))
                except (ConfigError, msgspec.DecodeError) as error:
                    raise ProviderError(str(error), status=400) from None
                return {}
        raise ProviderError(f"no such route; POST to one of {', '.join(_APIS)}", status=404, code="unknown_url")

    async def _serve_batches(self, http: web.BaseRequest, transport: asyncio.Transport) -> None:
        self._check_key(http)
        if (body := await self._batching.handle(http)) is None:
            sending.reset(transport)
        else:
            transport.write(sending.json_reply(200, body))

    async def _answer_in_batch(self, path: str, raw: Raw) -> tuple[int, Json]:
        """No latency or rate limit applies, and any fault is a server error."""
        api, stats, now = _APIS.get(path, chat), self.stats, self._loop.time()
        stats.requests += 1
        try:
            model, request, prompt = self._parse(api, path, {}, raw, now)
            if self._conditions.fault(now):
                raise ProviderError("the mock was set to fail", status=500)
            if request.stream:
                raise ProviderError("a request in a batch cannot be streamed", status=400)
            self._check_prompt(prompt)
            reply = await self._reply(request, model, self.options.answer_tokens)
        except ProviderError as error:
            stats.failed += 1
            return _error_body(api, error)
        stats.answered += 1
        stats.batched += 1
        return 200, api.render(reply, stats.requests)

    def _parse(
        self, api: Api, path: str, headers: Mapping[str, str], raw: bytes | Raw, now: float
    ) -> tuple[str, Request, str]:
        """A body's model, request and prompt."""
        try:
            body = decode(raw)
            model = body.pop("model")
            request = api.parse(body)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ProviderError(f"the request is malformed: {error!r}", status=400) from None
        prompt = last_prompt(request)
        if self._logging:
            self.log.append(Received(path, headers, decode(raw), prompt, now))
        return model, request, prompt

    def _check_prompt(self, prompt: str) -> None:
        if any(text in prompt for text in self.options.fail_prompts):
            raise ProviderError("the mock was set to fail this prompt", status=self.options.fail_status)

    def _check_key(self, http: web.BaseRequest) -> None:
        key, headers = self.options.require_key, http.headers
        if key is not None and headers.get("Authorization") != f"Bearer {key}" and headers.get("x-api-key") != key:
            raise ProviderError("the API key is missing or wrong", status=401)

    async def _serve(self, api: Api, http: web.BaseRequest, transport: asyncio.Transport) -> None:
        stats = self.stats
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
        conditions = self._conditions
        options = conditions.options
        raw = await _read(http)
        now = self._loop.time()
        model, request, prompt = self._parse(api, http.path, http.headers, raw, now)
        self._check_key(http)

        fault = conditions.fault(now)
        if fault == "reset":
            self.stats.failed += 1
            return sending.reset(transport)
        if fault in ("500", "503"):
            raise ProviderError("the mock was set to fail", status=int(fault))
        admitted, headers = conditions.admit(now, api is messages)
        if not admitted:
            self.stats.throttled += 1
            return transport.write(_error_reply(api, ProviderError("rate limit reached", status=429), headers))
        if options.fail_prompts:
            self._check_prompt(prompt)

        if slots := conditions.slots:
            await slots.acquire()
            now = self._loop.time()
        try:
            reply = await self._reply(request, model, options.answer_tokens)
            frames = _frames(api, request, reply, serial, headers, options.chunks)
            if fault == "cut":
                frames = _cut(frames)
            latency = conditions.latency(prompt)
            if latency or options.token_rate:
                await self._pace(transport, frames, request, reply, now + latency, options.token_rate)
            else:
                transport.write(b"".join(frames))
        finally:
            if slots:
                slots.release()
        if fault == "cut":
            self.stats.failed += 1
            return transport.close()
        self.stats.answered += 1
        return None

    async def _reply(self, request: Request, model: str, tokens: int | None) -> Reply:
        try:
            answer = make_up(request, tokens) if self.respond is None else self.respond(request)
            if not isinstance(answer, str) and inspect.isawaitable(answer):
                answer = await answer
            reply = as_reply(answer, request, model)
        except ProviderError:
            raise
        except Exception as error:
            logger.exception("the mock could not answer")
            raise ProviderError(f"the mock could not answer: {error!r}", status=500) from None
        if usage := reply.usage:
            self.stats.prompt_tokens += usage.prompt_tokens or 0
            self.stats.completion_tokens += usage.completion_tokens or 0
        return reply if reply.model else msgspec.structs.replace(reply, model=model)

    async def _pace(
        self,
        transport: asyncio.Transport,
        frames: list[bytes],
        request: Request,
        reply: Reply,
        first_token: float,
        token_rate: float | None,
    ) -> None:
        tokens = (reply.usage and reply.usage.completion_tokens) or 1
        writing = (tokens - 1) / token_rate if token_rate else 0.0
        if request.stream and len(frames) > 1:
            transport.write(frames.pop(0))
        if len(frames) > 1 and writing:
            await self._timetable.send(transport, frames, first_token, writing / (len(frames) - 1))
        else:
            await self._timetable.send(transport, [b"".join(frames)], first_token + writing, 0)


async def _read(http: web.BaseRequest) -> bytes:
    if http.content.is_eof():  # it came with its headers, as small ones do, and this way is cheaper
        return http.content.read_nowait()
    try:
        return await http.read()
    except web.HTTPRequestEntityTooLarge:
        raise ProviderError(f"the request is over the limit of {LARGEST_REQUEST >> 20} MiB", status=413) from None


def _frames(api: Api, request: Request, reply: Reply, serial: int, headers: bytes, chunks: int | None) -> list[bytes]:
    headers += b"x-request-id: req_%d\r\n" % serial if api is not messages else b"request-id: req_%d\r\n" % serial
    if not request.stream:
        return [sending.json_reply(200, encode(api.render(reply, serial)), headers)]
    events = Events(chunks)
    events.frames[0] = sending.stream_head(headers)
    api.stream(reply, serial, request, events)
    events.frames[-1] += sending.END_OF_STREAM
    return events.frames


def _cut(frames: list[bytes]) -> list[bytes]:
    """A reply that stops in the middle of its body."""
    *kept, last = frames[: len(frames) // 2 + 1]
    head, blank_line, body = last.partition(b"\r\n\r\n") if not kept else (b"", b"", last.partition(b"\n\n")[0])
    return [*kept, head + blank_line + body[: len(body) // 2]]


def _error_body(api: Api, error: ProviderError) -> tuple[int, Json]:
    message, code = str(error), None if error.code == ProviderError.code else error.code
    status = error.status or 500
    if isinstance(error, ContextOverflowError):
        message, code, status = f"prompt is too long: {message}", "context_length_exceeded", error.status or 400
    return status, api.error(status, message, code)


def _error_reply(api: Api, error: ProviderError, headers: bytes = b"") -> bytes:
    status, body = _error_body(api, error)
    if error.retry_after is not None:
        headers += retry_headers(error.retry_after)
    return sending.json_reply(status, encode(body), headers)


async def _close(listener: asyncio.Server, server: web.Server) -> None:
    listener.close()
    await asyncio.sleep(0)  # lets connections that were just accepted register
    for connection in server.connections:
        if connection.transport is not None:
            connection.transport.abort()
    await asyncio.sleep(0)  # lets them hear of it, which cancels their handlers
    await server.shutdown()
