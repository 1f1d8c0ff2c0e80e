"""The mock provider: its settings, its socket and its routes."""

import asyncio
from contextlib import AsyncExitStack
from typing import Any, Unpack

import msgspec
from aiohttp import web
from msgspec.json import decode, encode

from streamflow.errors import ConfigError
from streamflow.keywords import MockKeywords
from streamflow.llm.errors import ProviderError
from streamflow.llm.resource import Resource
from streamflow.providers.scripted import Responder
from streamflow.server.auth import refusal
from streamflow.server.completions import model_card
from streamflow.server.exchange import cannot_listen, read_body
from streamflow.server.mock import messages
from streamflow.server.mock.answerer import APIS, Answerer
from streamflow.server.mock.batches import BatchServices, MockBatch
from streamflow.server.mock.chat import CHAT
from streamflow.server.mock.conditions import Conditions
from streamflow.server.mock.direct import CLOSE, KEEP_OPEN, DirectService, error_reply, reset, whole_reply
from streamflow.server.mock.options import MockOptions

_HOST = "127.0.0.1"
_BACKLOG = 8192
_MODELS = {"object": "list", "data": [model_card("mock")]}


class MockProvider(Resource):
    """Serves Anthropic's Messages and OpenAI's chat, Responses, completions and embeddings at `url` while it is open.

    `options` are the fields of `MockOptions`. With `log`, every well-formed model request is kept in `self.log`.
    `respond`, sync or async, answers in place of the mock model with anything that a `ScriptedModel` takes; a
    `ProviderError` becomes an HTTP error with its status, code and `retry_after`. Leaving drops every connection.
    """

    url: str

    def __init__(self, *, respond: Responder | None = None, log: bool = False, **options: Unpack[MockKeywords]) -> None:
        answerer = self._answerer = Answerer(Conditions(MockOptions.parse(options)), respond, log)
        self.stats, self.log = answerer.stats, answerer.log
        self._batching = BatchServices(lambda: self.options, answerer.in_batch)

    @property
    def respond(self) -> Responder | None:
        return self._answerer.respond

    @respond.setter
    def respond(self, respond: Responder | None) -> None:
        self._answerer.respond = respond

    @property
    def batches(self) -> list[MockBatch]:
        """Every batch that was made, oldest first."""
        return list(self._batching.batches.values())

    @property
    def options(self) -> MockOptions:
        return self._answerer.conditions.options

    def configure(self, **changes: Unpack[MockKeywords]) -> None:
        """Change options for the requests that arrive from now on. POST /options does the same."""
        options = MockOptions.parse(msgspec.structs.asdict(self.options) | changes)
        self._answerer.conditions = Conditions(options, self._answerer.conditions)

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
