"""All that the OpenAI-compatible endpoint does, on any HTTP server: routes, access, hang-ups, the log and the stop."""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec.json import encode

from streamflow.errors import ConfigError
from streamflow.flow import CancelToken
from streamflow.llm.config import Approver, HookObjects, LoopConfig
from streamflow.llm.hooks import resolved
from streamflow.llm.messages import AssistantMessage, Message
from streamflow.llm.model import Model, Request
from streamflow.llm.options import EndpointOptions
from streamflow.llm.redaction import Redact
from streamflow.llm.resource import Resource
from streamflow.llm.tools import ToolLike
from streamflow.masking import mask
from streamflow.server import auth, completions
from streamflow.server.agent import Agent
from streamflow.server.exchange import Exchange, HTTPError
from streamflow.server.relay import EVENT_HEADERS, Relay, event

AgentFor = Callable[[str], Agent | Awaitable[Agent | None] | None]

access_log = logging.getLogger("streamflow.access")

_JSON_HEADERS = {"Content-Type": "application/json"}
_POLL_SECONDS = 0.2
_LAST_WORDS_SECONDS = 1.0
_HUNG_UP, _HUNG_UP_STATUS = "the client hung up", 499
_STOPPING = "the server is shutting down"
_serials = itertools.count(time.time_ns())
_decode = msgspec.json.Decoder(dict[str, Any]).decode


class Service(Resource):
    """Answers each `Exchange` that a server hands it. Its arguments are those of `create_app`.

    It holds its model open while it is entered. `answers_cut` counts the answers that a stop has cut short.
    """

    def __init__(
        self,
        model: str | Model | None,
        tools: Iterable[ToolLike],
        hooks: HookObjects,
        approver: Approver | None,
        redact: Redact | None,
        require_key: str | None,
        agent_for: AgentFor | None,
        options: Mapping[str, Any],
    ) -> None:
        self._agent: Agent | None = None
        if agent_for is not None:
            if model or tools or hooks or approver or redact or require_key or options:
                raise ConfigError("with agent_for, each Agent has its own model and settings; give nothing else")
        elif model is None:
            raise ConfigError("the endpoint needs a model, or agent_for")
        else:
            settings = EndpointOptions.parse(options)
            config = LoopConfig(settings, tools=tools, hooks=hooks, approver=approver, redact=redact, preset="chat")
            self._agent = Agent(model, config)
            agent_for = None if require_key is None else auth.only_for(require_key, self._agent)
        self._agent_for = agent_for
        self.requires_key = agent_for is not None
        self.answers_cut = 0
        self._runs = _DisconnectMonitor()
        self._in_flight = 0
        self._drained: asyncio.Event | None = None
        """Exists once the server is stopping."""

    async def open(self, stack: AsyncExitStack) -> None:
        self._drained = None
        stack.callback(self._runs.close)
        if self._agent is not None:
            await stack.enter_async_context(self._agent.model)

    async def handle(self, exchange: Exchange) -> None:
        """Answer one request, with an error in OpenAI's shape if it fails."""
        began, status = time.perf_counter(), _HUNG_UP_STATUS
        self._in_flight += 1
        try:
            status = await self._route(exchange)
        except Exception as error:
            if not exchange.has_hung_up():
                failure = HTTPError.of(error)
                with suppress(ConnectionError):
                    status = await self._respond(exchange, failure.body, failure.status, failure.headers)
        finally:
            self._in_flight -= 1
            if self._drained is not None and not self._in_flight:
                self._drained.set()
            if access_log.isEnabledFor(logging.INFO):
                who, path, seconds = exchange.remote or "-", quote(mask(exchange.path)), time.perf_counter() - began
                access_log.info("%s %s %s %d %.3fs", who, exchange.method, path, status, seconds)

    async def drain(self, grace: float) -> None:
        """Refuse new requests, give those under way `grace` seconds, and then end them with an error."""
        self._drained = drained = asyncio.Event()
        if self._in_flight and not await _is_set_within(drained, grace):
            self.cut_short()
            await _is_set_within(drained, _LAST_WORDS_SECONDS)

    def cut_short(self) -> None:
        """End the answers under way with an error."""
        self.answers_cut += self._runs.cancel_all(_STOPPING)

    async def _route(self, exchange: Exchange) -> int:
        """Returns the status for the log."""
        method, path = exchange.method, exchange.path
        if self._drained is not None:
            raise HTTPError(503, _STOPPING, "shutting_down")
        is_get = method in ("GET", "HEAD")
        if is_get and path == "/health":
            return await self._respond(exchange, {"status": "ok"})
        agent = await self._authenticate(exchange)
        if method == "POST" and path == "/v1/chat/completions":
            return await self._complete(exchange, agent)
        card = completions.model_card(agent.model.name)
        if is_get and path == "/v1/models":
            return await self._respond(exchange, {"object": "list", "data": [card]})
        if is_get and path.startswith("/v1/models/"):
            if path.removeprefix("/v1/models/") != agent.model.name:
                raise HTTPError(404, f"this server's one model is {agent.model.name}")
            return await self._respond(exchange, card)
        raise HTTPError(404, "no such route; POST /v1/chat/completions or GET /v1/models", "unknown_url")

    async def _authenticate(self, exchange: Exchange) -> Agent:
        agent = self._agent
        if self._agent_for is None:
            auth.require_local(exchange)
        else:
            key = auth.bearer_key(exchange)
            agent = None if key is None else await resolved(self._agent_for(key))
        if agent is None:
            raise HTTPError(401, "the API key is missing or wrong; send the one that this server requires")
        return agent

    async def _complete(self, exchange: Exchange, agent: Agent) -> int:
        request, serial = _parse(await exchange.read()), next(_serials)
        context = agent.new_context(request, f"chatcmpl-{serial}")
        asked, token, relay = tuple(context.messages), context.token, None
        self._runs.add(token, exchange)
        try:
            if not request.stream:
                return await self._respond(exchange, completions.render(await agent.answer(request, context), serial))
            relay = Relay(exchange, request, completions.Chunks(agent.model.name, serial), agent.may_reject(request))
            if whole := await relay.send(agent.answer(request, context, relay)):
                await exchange.respond(200, EVENT_HEADERS, whole, is_last=self._drained is not None)
            return 200
        except BaseException as error:
            if not isinstance(error, Exception) or exchange.has_hung_up():
                token.cancel(_HUNG_UP)  # for tools in threads, which no cancellation reaches
                raise
            failure = HTTPError.of(error)
            if relay is not None and relay.has_started:
                await exchange.write(event(failure.body))
                return failure.status
            if _calls_in(context.messages) - _calls_in(asked):
                failure.headers["x-should-retry"] = "false"  # or OpenAI's clients would have the tools run again
            raise failure from None
        finally:
            self._runs.remove(token)

    async def _respond(
        self, exchange: Exchange, body: completions.Json, status: int = 200, headers: dict[str, str] | None = None
    ) -> int:
        all_headers = _JSON_HEADERS | headers if headers else _JSON_HEADERS
        await exchange.respond(status, all_headers, encode(body), is_last=self._drained is not None)
        return status


class _DisconnectMonitor:
    """Cancels a run's token when its client hangs up. One timer serves all runs, so a quick one pays nothing."""

    def __init__(self) -> None:
        self._exchanges: dict[CancelToken, Exchange] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add(self, token: CancelToken, exchange: Exchange) -> None:
        self._exchanges[token] = exchange
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_POLL_SECONDS, self._poll)

    def remove(self, token: CancelToken) -> None:
        del self._exchanges[token]

    def cancel_all(self, reason: str) -> int:
        """Returns how many runs that ends."""
        running = [token for token in self._exchanges if not token.cancelled]
        for token in running:
            token.cancel(reason)
        return len(running)

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _poll(self) -> None:
        for token, exchange in self._exchanges.items():
            if exchange.has_hung_up():
                token.cancel(_HUNG_UP)
        self._timer = asyncio.get_running_loop().call_later(_POLL_SECONDS, self._poll) if self._exchanges else None


def _parse(body: bytes) -> Request:
    try:
        return completions.parse(_decode(body))
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise HTTPError(400, f"the request is not a chat completion: {error}") from None


def _calls_in(messages: Sequence[Message]) -> set[int]:
    """By identity, as a model may use one id for many."""
    return {id(call) for message in messages if isinstance(message, AssistantMessage) for call in message.tool_calls}


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()
