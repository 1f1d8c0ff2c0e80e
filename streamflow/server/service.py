"""All that the OpenAI-compatible endpoint does, on any HTTP server: routes, access, hang-ups, the log and the stop."""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from typing import Any
from urllib.parse import quote

import msgspec
from msgspec import Struct
from msgspec.json import encode

from streamflow.errors import ConfigError
from streamflow.flow import CancelToken
from streamflow.flow.tasks import cancel_all, start_task
from streamflow.llm.config import Approver, HookObjects, LoopConfig, resolved
from streamflow.llm.messages import AssistantMessage, Message
from streamflow.llm.model import Listener, Model, Reply, Request
from streamflow.llm.options import EndpointOptions
from streamflow.llm.redaction import Redact
from streamflow.llm.resource import Resource
from streamflow.llm.tools import ToolLike
from streamflow.masking import mask
from streamflow.server import completions
from streamflow.server.agent import Agent
from streamflow.server.completions import Chunks, Json, text_field
from streamflow.server.exchange import Exchange, HTTPError, bearer_key, only_for, require_local

AgentFor = Callable[[str], Agent | Awaitable[Agent | None] | None]

access_log = logging.getLogger("streamflow.access")

_JSON_HEADERS = {"Content-Type": "application/json"}
_POLL_SECONDS = 0.2
_LAST_WORDS_SECONDS = 1.0
_HUNG_UP, _HUNG_UP_STATUS = "the client hung up", 499
_STOPPING = "the server is shutting down"
_serials = itertools.count(time.time_ns())
_decode = msgspec.json.Decoder(dict[str, Any]).decode

EVENT_HEADERS = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
_PIECE = 8192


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
            agent_for = None if require_key is None else only_for(require_key, self._agent)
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
            require_local(exchange)
        else:
            key = bearer_key(exchange)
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
                failure.forbid_retry()  # or the tools would run again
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


class _Piece(Struct, gc=False):
    field: str
    text: str


class Relay(Listener):
    """Sends each token as soon as the client can take it. Tokens that have had to wait leave as one event.

    A model cannot be made to wait, so what a slow client has not read is kept here, as text.
    The reply's head is held back until there is output, so that an early failure gets its own status. With
    `hold_back`, so is all output until the run has ended.
    """

    joins_chunks = True

    def __init__(self, exchange: Exchange, request: Request, chunks: Chunks, hold_back: bool) -> None:
        self._exchange, self._request, self._chunks, self._hold_back = exchange, request, chunks, hold_back
        self.has_started = False
        """Whether the reply's head has been sent."""
        self._unsent: deque[_Piece] = deque()
        self._growing: _Piece | None = None
        """The last piece, while it is unsent and its attempt goes on."""
        self._news = asyncio.Event()
        self._heard: set[str] = set()
        """The fields that the current attempt has written to."""
        self._gap = ""

    def sent(self, at: float) -> None:
        if "content" in self._heard:
            self._gap = "\n\n"  # between the texts of two steps
        self._heard.clear()
        self._growing = None

    def chunk(self, at: float, text: str, thinking: str) -> None:
        if self._hold_back:
            return
        if thinking:
            self._add("reasoning_content", thinking)
        if text:
            self._add("content", text)

    def retried(self, error: Exception, delay: float) -> None:
        if self._heard:
            raise error  # the format has no way to take text back

    async def send(self, answering: Coroutine[Any, Any, Reply]) -> bytes | None:
        """Run `answering`, which this listens to. It is cancelled and awaited if the client goes away.

        An answer that came all at once is returned unsent, so that it can leave with its head in one write.
        """
        run = start_task(answering, "answer")
        run.add_done_callback(lambda _: self._news.set())
        try:
            while not run.done():
                await self._news.wait()
                if not (self.has_started or run.done()):
                    await asyncio.sleep(0)  # the read that brought the first token may have ended the answer too
                self._news.clear()
                while self._unsent and not run.done():
                    await self._write(self._next())
        except BaseException:
            self._unsent.clear()  # a traceback keeps this object until the collector comes
            await cancel_all(run)
            raise
        if self.has_started and not run.cancelled() and run.exception():
            while self._unsent:  # what was said before the failure
                await self._write(self._next())
        ending = self._ending(run.result())
        while len(self._unsent) > 1:
            await self._write(self._next())
        last = self._next() + ending if self._unsent else ending
        if not self.has_started:
            return event(self._chunks.opening()) + last
        await self._exchange.write(last)
        return None

    def _ending(self, reply: Reply) -> bytes:
        answer = "content" if "content" in self._heard else text_field(reply)
        for field, text in (("reasoning_content", reply.message.thinking), (answer, reply.text)):
            if text and field not in self._heard:
                self._add(field, text)  # it was held back, or the model does not stream
        calls = [self._chunks.call(i, call, call.function.arguments) for i, call in enumerate(reply.message.tool_calls)]
        return b"".join(map(event, calls + self._chunks.closing(reply, self._request))) + b"data: [DONE]\n\n"

    def _add(self, field: str, text: str) -> None:
        if (piece := self._growing) and piece.field == field and len(piece.text) < _PIECE:
            piece.text += text
            return
        if self._gap and field == "content":
            text, self._gap = self._gap + text, ""
        self._growing = _Piece(field, text)
        self._unsent.append(self._growing)
        self._heard.add(field)
        self._news.set()

    def _next(self) -> bytes:
        piece = self._unsent.popleft()
        if piece is self._growing:
            self._growing = None
        return event(self._chunks.delta({piece.field: piece.text}))

    async def _write(self, data: bytes) -> None:
        if not self.has_started:
            self.has_started = True
            await self._exchange.start_stream(EVENT_HEADERS)
            data = event(self._chunks.opening()) + data
        await self._exchange.write(data)


def event(body: Json) -> bytes:
    return b"data: %b\n\n" % encode(body)
