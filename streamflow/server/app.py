"""The OpenAI-compatible endpoint as an aiohttp application, and a server for it."""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import Unpack

from aiohttp import web

from streamflow.errors import ConfigError
from streamflow.keywords import LoopKeywords
from streamflow.llm.config import Approver, HookObjects
from streamflow.llm.errors import ProviderError
from streamflow.llm.model import Model
from streamflow.llm.redaction import Redact
from streamflow.llm.tools import ToolLike
from streamflow.server.exchange import HTTPError, cannot_listen, is_loopback, read_body
from streamflow.server.service import AgentFor, Service

SERVICE = web.AppKey("service", Service)
_BACKLOG = 4096


def create_app(
    model: str | Model | None = None,
    *,
    tools: Iterable[ToolLike] = (),
    hooks: HookObjects = (),
    approver: Approver | None = None,
    redact: Redact | None = None,
    require_key: str | None = None,
    agent_for: AgentFor | None = None,
    **options: Unpack[LoopKeywords],
) -> web.Application:
    """An application that serves `/v1/chat/completions`, `/v1/models` and `/health`, and holds `model` open meanwhile.

    `options` are the fields of `LoopOptions`. Clients must send `require_key` as their API key; with none, only
    programs on this machine are served. In place of all these, `agent_for` maps a client's key to its `Agent`, or None.
    """
    app = web.Application()
    service = app[SERVICE] = Service(model, tools, hooks, approver, redact, require_key, agent_for, options)

    async def hold_open(_: web.Application) -> AsyncIterator[None]:
        async with service:
            yield

    async def handle(http: web.Request) -> web.StreamResponse:
        exchange = _AiohttpExchange(http, http.match_info.get("path", "v1/chat/completions"))
        await service.handle(exchange)
        return web.Response(status=499) if exchange.response is None else exchange.response  # nobody is left to read it

    app.cleanup_ctx.append(hold_open)
    app.router.add_post("/v1/chat/completions", handle)  # a plain route is quicker to find than a pattern
    app.router.add_route("*", "/{path:health|v1/.*}", handle)
    return app


@asynccontextmanager
async def serving(
    app: web.Application, host: str = "127.0.0.1", port: int = 0, *, grace: float = 0.0
) -> AsyncIterator[str]:
    """Serve `app` for the block, which gets its URL, ending in /v1.

    Leaving stops listening, gives the answers under way `grace` seconds to finish, and then cancels them.
    """
    service = app.get(SERVICE)  # none if the endpoint is mounted in `app`
    if not (is_loopback(host) or (service is not None and service.requires_key)):
        raise ConfigError(f"other machines can reach {host!r}, so clients need a key; give --require-key-env")
    # The service waits for its own answers, and aiohttp then only for replies that are on their way out.
    linger = max(0.05, grace if service is None else min(grace, 1.0))
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=linger)
    await runner.setup()
    try:
        site = web.TCPSite(runner, host, port, backlog=_BACKLOG)
        try:
            await site.start()
        except OSError as error:
            raise cannot_listen(host, port, error) from None
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}/v1"
        await site.stop()
        if service is not None:
            await service.drain(grace)
    finally:
        await runner.cleanup()


class _AiohttpExchange:
    """`response` is for the handler to return, so that a middleware sees it before it is sent."""

    response: web.StreamResponse | None = None

    def __init__(self, http: web.Request, path: str) -> None:
        self._http = http
        self.method, self.path, self.remote = http.method, f"/{path}", http.remote

    def header(self, name: str) -> str | None:
        return self._http.headers.get(name)

    def has_hung_up(self) -> bool:
        return self._http.transport is None or self._http.transport.is_closing()

    async def read(self) -> bytes:
        try:
            return await read_body(self._http)
        except (ProviderError, ConnectionError):
            raise
        except Exception as error:  # its framing or its compression is broken
            raise HTTPError(400, f"the request's body cannot be read: {error}") from None

    async def respond(self, status: int, headers: Mapping[str, str], body: bytes, *, is_last: bool) -> None:
        response = self.response = web.Response(body=body, status=status, headers=headers)
        if is_last:
            response.force_close()
            await response.prepare(self._http)
            await response.write_eof()

    async def start_stream(self, headers: Mapping[str, str]) -> None:
        self.response = web.StreamResponse(headers=headers)
        await self.response.prepare(self._http)

    async def write(self, data: bytes) -> None:
        assert self.response is not None
        await self.response.write(data)
