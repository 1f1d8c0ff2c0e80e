"""The OpenAI-compatible endpoint, as an aiohttp application."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from streamflow.errors import ConfigError
from streamflow.flow import CancelToken
from streamflow.llm.config import Approver, LoopConfig
from streamflow.llm.messages import AssistantMessage, Message
from streamflow.llm.model import Model, Request
from streamflow.llm.options import EndpointOptions
from streamflow.llm.redaction import Redact
from streamflow.server import auth, completions
from streamflow.server.agent import Agent
from streamflow.server.failures import HTTPError, cannot_listen
from streamflow.server.guard import is_loopback, read_body
from streamflow.server.relay import Relay
from streamflow.server.writing import UNWATCHED, succeed

_Route = Callable[[web.Request, Agent], Awaitable[web.StreamResponse]]

_REQUIRES_KEY = web.AppKey("requires_key", bool)
_WATCH_SECONDS = 0.2
_HUNG_UP = "the client hung up"
_BACKLOG = 4096
_serials = itertools.count(time.time_ns())
_decode = msgspec.json.Decoder(dict[str, Any]).decode


def create_app(
    model: str | Model | None = None,
    *,
    tools: Iterable[Any] = (),
    hooks: Any = (),
    approver: Approver | None = None,
    redact: Redact | None = None,
    require_key: str | None = None,
    agent_for: auth.AgentFor | None = None,
    **options: Any,
) -> web.Application:
    """An application that serves `/v1/chat/completions` and `/v1/models`, and holds `model` open while it runs.

    `options` are the fields of `LoopOptions`. Clients must send `require_key` as their API key; with none, only
    programs on this machine are served. In place of all these, `agent_for` maps a client's key to its `Agent`, or None.
    """
    app = web.Application()
    if agent_for is not None:
        if model or tools or hooks or approver or redact or require_key or options:
            raise ConfigError("with agent_for, each Agent has its own model and settings; give create_app nothing else")
        admit = auth.by_key(agent_for)
    elif model is None:
        raise ConfigError("create_app needs a model, or agent_for")
    else:
        settings = EndpointOptions.parse(options)
        config = LoopConfig(settings, tools=tools, hooks=hooks, approver=approver, redact=redact, preset="chat")
        agent = Agent(model, config)
        admit = auth.on_loopback(agent) if require_key is None else auth.with_key(require_key, agent)

        async def hold_open(_: web.Application) -> AsyncIterator[None]:
            async with agent.model:
                yield

        app.cleanup_ctx.append(hold_open)

    def guarded(route: _Route) -> Callable[[web.Request], Awaitable[web.StreamResponse]]:
        async def handle(http: web.Request) -> web.StreamResponse:
            try:
                return await route(http, await admit(http))
            except Exception as error:
                if http.transport is None or http.transport.is_closing():
                    return web.Response(status=499)  # for the access log; nobody is left to read it
                failure = HTTPError.of(error)
                return _json(failure.body, failure.status, failure.headers)

        return handle

    app[_REQUIRES_KEY] = require_key is not None or agent_for is not None
    app.router.add_post("/v1/chat/completions", guarded(partial(_complete, _Watch())))
    app.router.add_get("/v1/models", guarded(_list_models))
    app.router.add_get("/v1/models/{name:.+}", guarded(_show_model))
    app.router.add_route("*", "/v1/{rest:.*}", guarded(_no_route))
    return app


@asynccontextmanager
async def serving(app: web.Application, host: str = "127.0.0.1", port: int = 0) -> AsyncIterator[str]:
    """Serve `app` for the block, which gets its URL, ending in /v1. Leaving cancels the runs under way."""
    if not (is_loopback(host) or app.get(_REQUIRES_KEY)):
        raise ConfigError(f"other machines can reach {host!r}, so clients need a key; give --require-key-env")
    app.setdefault(UNWATCHED, not (app.middlewares or app.on_response_prepare))
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=_BACKLOG).start()
        except OSError as error:
            raise cannot_listen(host, port, error) from None
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}/v1"
    finally:
        await runner.cleanup()


class _Watch:
    """Cancels a request's token when its client hangs up. aiohttp tells a handler so only if its runner is set to."""

    def __init__(self) -> None:
        self.requests: dict[CancelToken, web.Request] = {}
        self._is_set = False

    def add(self, token: CancelToken, http: web.Request) -> None:
        self.requests[token] = http
        if not self._is_set:
            self._look()

    def _look(self) -> None:
        for token, http in self.requests.items():
            if http.transport is None:
                token.cancel(_HUNG_UP)
        self._is_set = bool(self.requests)
        if self._is_set:
            asyncio.get_running_loop().call_later(_WATCH_SECONDS, self._look)


async def _complete(watch: _Watch, http: web.Request, agent: Agent) -> web.StreamResponse:
    request, serial = await _read(http), next(_serials)
    context = agent.new_context(request, f"chatcmpl-{serial}")
    asked, token = tuple(context.messages), context.token
    watch.add(token, http)
    try:
        if request.stream:
            relay = Relay(http, request, completions.Chunks(agent.model.name, serial), agent.may_reject(request))
            return await relay.send(agent.answer(request, context, relay))
        return succeed(http, msgspec.json.encode(completions.render(await agent.answer(request, context), serial)))
    except (asyncio.CancelledError, ConnectionResetError):
        token.cancel(_HUNG_UP)  # for tools in threads, which no cancellation reaches
        raise
    except Exception as error:
        failure = HTTPError.of(error)
        if _calls_in(context.messages) - _calls_in(asked):
            failure.headers["x-should-retry"] = "false"  # or OpenAI's clients would have the tools run again
        raise failure from None
    finally:
        del watch.requests[token]


def _calls_in(messages: Sequence[Message]) -> set[int]:
    """By identity, as a model may use one id for many."""
    return {id(call) for message in messages if isinstance(message, AssistantMessage) for call in message.tool_calls}


async def _read(http: web.Request) -> Request:
    try:
        return completions.parse(_decode(await read_body(http)))
    except (msgspec.DecodeError, ValueError, RecursionError, web.RequestPayloadError) as error:
        raise HTTPError(400, f"the request is not a chat completion: {error}") from None


async def _list_models(http: web.Request, agent: Agent) -> web.Response:
    return _json({"object": "list", "data": [completions.model_card(agent.model.name)]})


async def _show_model(http: web.Request, agent: Agent) -> web.Response:
    if http.match_info["name"] != agent.model.name:
        raise HTTPError(404, f"this server's one model is {agent.model.name}")
    return _json(completions.model_card(agent.model.name))


async def _no_route(http: web.Request, agent: Agent) -> web.Response:
    raise HTTPError(404, "no such route; POST /v1/chat/completions or GET /v1/models", "unknown_url")


def _json(body: completions.Json, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, headers=headers, content_type="application/json")
