"""The endpoint that Pi takes for its model. A request buys nothing by itself: it waits for its row to answer."""

import asyncio
import secrets
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AsyncExitStack
from pathlib import Path

from aiohttp import web

from streamflow.flow.contexts import contextmanager
from streamflow.jobs.environments.folders import claim, clear_abandoned
from streamflow.llm.context import RunContext
from streamflow.llm.model import Listener, ManagedModel, Model, Reply, Request
from streamflow.server.agent import Agent
from streamflow.server.app import create_app

Answer = Callable[[Request], Awaitable[Reply]]

_PARENT = Path("/tmp")  # a socket's path holds about 100 bytes, which TMPDIR alone may pass


class Endpoint:
    """Listens at `port` on loopback, and at `socket`, for a Pi whose sandbox has no network."""

    port: int
    socket: Path

    def __init__(self, model: ManagedModel) -> None:
        self.model = model
        self._agents: dict[str, Agent] = {}

    async def open(self, stack: AsyncExitStack) -> None:
        await asyncio.to_thread(clear_abandoned, _PARENT, "pi")
        prefix = stack.enter_context(claim(_PARENT, "pi"))
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=prefix, dir=_PARENT))
        app = create_app(agent_for=self._agents.get)
        runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.05)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.port, self.socket = runner.addresses[0][1], Path(folder, "endpoint")
        await web.UnixSite(runner, self.socket).start()

    @contextmanager
    def admitting(self, answer: Answer) -> Iterator[str]:
        """A token whose requests go to `answer`, until the block ends."""
        token = secrets.token_hex(24)
        self._agents[token] = _RowAgent(self.model, answer)
        try:
            yield token
        finally:
            del self._agents[token]


class _RowAgent(Agent):
    def __init__(self, model: Model, answer: Answer) -> None:
        super().__init__(model)
        self._answer = answer

    async def answer(self, request: Request, context: RunContext, listen: Listener | None = None) -> Reply:
        return await self._answer(request)
