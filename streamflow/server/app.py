"""The OpenAI-compatible endpoint, as an aiohttp application."""

import asyncio
import hmac
import itertools
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import msgspec
from aiohttp import web

from streamflow.chat.options import EndpointOptions
from streamflow.errors import ConfigError, register_secret
from streamflow.flow import CancelToken
from streamflow.llm.config import Approver, LoopConfig
from streamflow.llm.hooks import resolved
from streamflow.llm.messages import AssistantMessage, Message
from streamflow.llm.model import Model, Request
from streamflow.llm.redaction import Redact
from streamflow.server import completions
from streamflow.server.agent import Agent
from streamflow.server.failures import HTTPError
from streamflow.server.guard import LARGEST_REQUEST, is_loopback, refusal
from streamflow.server.relay import Relay

AgentFor = Callable[[str], Agent | Awaitable[Agent | None] | None]
_Route = Callable[[web.Request, Agent], Awaitable[web.StreamResponse]]

_NEEDS_TOKEN = web.AppKey("needs_token", bool)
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
    token: str | None = None,
    agent_for: AgentFor | None = None,
    **options: Any,
) -> web.Application:
    """An application that serves `/v1/chat/completions` and `/v1/models`, and holds `model` open while it runs.

    `options` are the fields of `LoopOptions`. Clients must send `token` as their API key; with none, only programs on
    this machine are served. In place of all these, `agent_for` maps a client's key to its `Agent`, or to None.
    """
    app = web.Application(client_max_size=LARGEST_REQUEST)
    admit: Callable[[web.Request], Awaitable[Agent]]
    if agent_for is not None:
        if model or tools or hooks or approver or redact or token or options:
            raise ConfigError("with agent_for, each Agent has its own model and settings; give create_app nothing else")
        admit = _by_token(agent_for)
    elif model is None:
        raise ConfigError("create_app needs a model, or agent_for")
    else:
        settings = EndpointOptions.parse(options)
        config = LoopConfig(settings, tools=tools, hooks=hooks, approver=approver, redact=redact, preset="chat")
        agent = Agent(model, config)
        admit = _on_loopback(agent) if token is None else _by_token(_holder_of(token, agent))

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

    app[_NEEDS_TOKEN] = token is not None or agent_for is not None
    app.router.add_post("/v1/chat/completions", guarded(partial(_complete, _Watch())))
    app.router.add_get("/v1/models", guarded(_list_models))
    app.router.add_get("/v1/models/{name:.+}", guarded(_show_model))
    app.router.add_route("*", "/v1/{rest:.*}", guarded(_no_route))
    return app


@asynccontextmanager
async def serving(app: web.Application, host: str = "127.0.0.1", port: int = 0) -> AsyncIterator[str]:
    """Serve `app` for the block, which gets its URL, ending in /v1. Leaving cancels the runs under way."""
    if not (is_loopback(host) or app.get(_NEEDS_TOKEN)):
        raise ConfigError(f"other machines can reach {host!r}, so the server needs a token (--token-env)")
    runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, host, port, backlog=_BACKLOG).start()
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise ConfigError(f"cannot listen on {host}, port {port} ({reason}); choose another") from None
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}/v1"
    finally:
        await runner.cleanup()


def _on_loopback(agent: Agent) -> Callable[[web.Request], Awaitable[Agent]]:
    async def admit(http: web.Request) -> Agent:
        if reason := refusal(http.headers.get("Host"), http.headers.get("Origin")):
            raise HTTPError(403, reason)
        # The application that this is mounted in may listen anywhere, and a program can send any Host.
        if http.remote and http.remote != "127.0.0.1" and not is_loopback(http.remote):
            raise HTTPError(403, "this server has no token, so it answers only programs on its own machine")
        return agent

    return admit


def _by_token(agent_for: AgentFor) -> Callable[[web.Request], Awaitable[Agent]]:
    async def admit(http: web.Request) -> Agent:
        if (origin := http.headers.get("Origin")) is not None and origin.partition("://")[2] != http.host:
            raise HTTPError(403, "this server does not answer web pages of another origin; call it from a program")
        scheme, _, key = http.headers.get("Authorization", "").partition(" ")
        agent: Agent | None = await resolved(agent_for(key)) if key and scheme.lower() == "bearer" else None
        if agent is None:
            raise HTTPError(401, "the API key is missing or wrong; send the server's token as the key")
        return agent

    return admit


def _holder_of(token: str, agent: Agent) -> AgentFor:
    if not (isinstance(token, str) and token.strip()):
        raise ConfigError("the server's token must be text that is not empty")
    register_secret(token)
    expected = token.strip().encode()
    return lambda key: agent if hmac.compare_digest(key.encode(errors="replace"), expected) else None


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
        return _json(completions.render(await agent.answer(request, context), serial))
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
        if (http.content_length or 0) > LARGEST_REQUEST:
            raise web.HTTPRequestEntityTooLarge(LARGEST_REQUEST, http.content_length or 0)
        if http.client_max_size != LARGEST_REQUEST and http.can_read_body:
            http = http.clone(client_max_size=LARGEST_REQUEST)  # a mounted application has its parent's limit
        return completions.parse(_decode(await http.read()))
    except web.HTTPRequestEntityTooLarge:
        raise HTTPError(413, f"the request is over the limit of {LARGEST_REQUEST >> 20} MiB") from None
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
