"""The OpenAI-compatible endpoint as an ASGI application, for uvicorn, FastAPI and Starlette."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, MutableMapping
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any, Unpack

from streamflow.flow.tasks import cancel_all, start_task
from streamflow.keywords import LoopKeywords
from streamflow.llm.config import Approver, HookObjects
from streamflow.llm.errors import describe
from streamflow.llm.model import Model
from streamflow.llm.redaction import Redact
from streamflow.llm.tools import ToolLike
from streamflow.server.exchange import read_limited
from streamflow.server.service import AgentFor, Service

_Message = MutableMapping[str, Any]
_Receive = Callable[[], Awaitable[_Message]]
_Send = Callable[[_Message], Awaitable[None]]


def create_asgi_app(
    model: str | Model | None = None,
    *,
    tools: Iterable[ToolLike] = (),
    hooks: HookObjects = (),
    approver: Approver | None = None,
    redact: Redact | None = None,
    require_key: str | None = None,
    agent_for: AgentFor | None = None,
    **options: Unpack[LoopKeywords],
) -> "ASGIApp":
    """The endpoint of `create_app`, with the same arguments, for an ASGI server or framework."""
    return ASGIApp(Service(model, tools, hooks, approver, redact, require_key, agent_for, options))


class ASGIApp:
    """Holds its model open for the server's lifespan. Outside one, the model is open only while requests are."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._lifespans = 0

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Hold the model open. A mounted application gets no lifespan events, so its parent enters this."""
        async with self._service:
            self._lifespans += 1
            try:
                yield
            finally:
                self._lifespans -= 1

    async def __call__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        if scope["type"] == "lifespan":
            await self._follow_lifespan(receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            exchange = _ASGIExchange(scope, receive, send)
            try:
                async with nullcontext() if self._lifespans else self._service:
                    await self._service.handle(exchange)
                await exchange.finish()
            finally:
                await exchange.stop_listening()

    async def _follow_lifespan(self, receive: _Receive, send: _Send) -> None:
        await receive()
        try:
            async with self.lifespan():
                await send({"type": "lifespan.startup.complete"})
                await receive()
        except Exception as error:  # only opening raises: a failure to close is logged
            await send({"type": "lifespan.startup.failed", "message": describe(error)[1]})
        else:
            await send({"type": "lifespan.shutdown.complete"})


class _ASGIExchange:
    def __init__(self, scope: _Message, receive: _Receive, send: _Send) -> None:
        self.method: str = scope["method"]
        self.path: str = scope["path"].removeprefix(scope.get("root_path", ""))
        self.remote: str | None = client[0] if (client := scope.get("client")) else None
        self._headers: dict[bytes, bytes] = dict(scope["headers"])
        self._receive, self._send = receive, send
        self._has_body = self._is_gone = self._has_started = self._is_streaming = False
        self._listener: asyncio.Task[None] | None = None

    def header(self, name: str) -> str | None:
        value = self._headers.get(name.encode())
        return None if value is None else value.decode("latin-1")

    def has_hung_up(self) -> bool:
        # ASGI tells only a task that waits for it, which a request that is answered at once need not start.
        if self._has_body and self._listener is None:
            self._listener = start_task(self._listen(), "wait for a disconnect")
        return self._is_gone

    async def read(self) -> bytes:
        length = self.header("content-length") or ""
        return await read_limited(self._pieces(), float(length) if length.isdecimal() else 0)

    async def respond(self, status: int, headers: Mapping[str, str], body: bytes, *, is_last: bool) -> None:
        await self._start(status, {**headers, "Content-Length": str(len(body))})
        await self._emit({"type": "http.response.body", "body": body})

    async def start_stream(self, headers: Mapping[str, str]) -> None:
        self._is_streaming = True
        await self._start(200, headers)

    async def write(self, data: bytes) -> None:
        await self._emit({"type": "http.response.body", "body": data, "more_body": True})

    async def finish(self) -> None:
        """End the reply. A middleware fails if it sees none, even when the client has gone."""
        with suppress(ConnectionResetError):
            if not self._has_started:
                await self.respond(499, {}, b"", is_last=False)
            elif self._is_streaming:
                await self._emit({"type": "http.response.body", "body": b""})

    async def stop_listening(self) -> None:
        if self._listener is not None:
            await cancel_all(self._listener)

    async def _pieces(self) -> AsyncIterator[bytes]:
        while not self._has_body:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                self._is_gone = True
                raise ConnectionResetError
            self._has_body = not message.get("more_body")
            yield message.get("body", b"")

    async def _listen(self) -> None:
        self._is_gone = (await self._receive())["type"] == "http.disconnect"

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        self._has_started = True
        fields = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
        await self._emit({"type": "http.response.start", "status": status, "headers": fields})

    async def _emit(self, message: _Message) -> None:
        try:
            await self._send(message)
        except OSError as error:  # how ASGI says that the client has gone
            self._is_gone = True
            raise ConnectionResetError from error
