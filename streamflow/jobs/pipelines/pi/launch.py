"""Starts Pi in a lease, with our settings and nobody else's, and serves the endpoint that it takes for its model."""

import asyncio
import copy
import os
import secrets
import tempfile
from asyncio.subprocess import Process
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack
from hashlib import blake2b
from pathlib import Path

import msgspec
from aiohttp import web

from streamflow.flow.contexts import asynccontextmanager, contextmanager
from streamflow.jobs.environments import Lease
from streamflow.jobs.environments.base import package_file
from streamflow.jobs.environments.filesystem import claim, clear_abandoned
from streamflow.jobs.pipelines.pi.install import Installation, TraceOptions, check_helpers
from streamflow.llm.context import RunContext
from streamflow.llm.model import Listener, ManagedModel, Model, Reply, Request
from streamflow.server.agent import Agent
from streamflow.server.app import create_app

Answer = Callable[[Request], Awaitable[Reply]]

_PARENT = Path("/tmp")  # a socket's path holds about 100 bytes, which TMPDIR alone may pass

_FLAGS = (
    *("--mode", "rpc", "--no-session"),
    # A workspace or a home may hold any of these, and they would run code or change the prompt.
    *("--no-approve", "--no-extensions", "--no-skills", "--no-prompt-templates", "--no-themes", "--no-context-files"),
)
_OFFLINE = {"PI_OFFLINE": "1", "PI_SKIP_VERSION_CHECK": "1"}
# Retries, compaction and waiting are the job's business.
_SETTINGS = {
    "defaultProvider": "streamflow",
    "retry": {"enabled": False},
    "compaction": {"enabled": False},
    "httpIdleTimeoutMs": 0,
    "cacheWarming": "off",
    "enableAnalytics": False,
}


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


class Launcher:
    """The first row to start also checks for the programs behind Pi's tools, and has Pi compile itself."""

    def __init__(self, installation: Installation, endpoint: Endpoint, options: TraceOptions) -> None:
        self._installation, self._endpoint, self._options = installation, endpoint, options
        self._caches: dict[str, Path | None] = {}
        self._preparing = asyncio.Lock()

    @asynccontextmanager
    async def running(self, lease: Lease, token: str, system: str | None) -> AsyncIterator[Process]:
        """Pi, waiting for a prompt. Leaving the block ends it and all that it started."""
        place = copy.copy(lease)  # what Pi may read is not for the row's other commands
        node, script = self._installation.command(place)
        env = dict(_OFFLINE)
        async with self._preparing:
            if script not in self._caches:
                await check_helpers(place, self._options.pi_tools)
                self._caches[script] = await self._warm(place, node, script)
        if cache := self._caches[script]:
            env["NODE_COMPILE_CACHE"] = place.share(cache, "/opt/pi/cache")
        if not place.shares_network:
            env["STREAMFLOW_SOCKET"] = place.share(self._endpoint.socket, "/opt/pi/endpoint")
            env["STREAMFLOW_PORT"] = str(self._endpoint.port)
        tools = ("--tools", ",".join(self._options.pi_tools)) if self._options.pi_tools else ("--no-tools",)
        preload = place.share(package_file(__package__, "preload.cjs"), "/opt/pi/preload.cjs")
        command = [node, "--require", preload, script, *_FLAGS, *tools]
        with tempfile.TemporaryDirectory(dir=self._endpoint.socket.parent) as folder:
            for name, content in self._files(token, system).items():
                (file := Path(folder, name)).write_bytes(content)
                # One by one, as Pi makes locks beside them, which then stay in the sandbox's own /tmp.
                env["PI_CODING_AGENT_DIR"] = str(Path(place.share(file, f"/tmp/.pi/agent/{name}")).parent)
            async with place.spawn(command, env) as process:
                yield process

    def _files(self, token: str, system: str | None) -> dict[str, bytes]:
        provider = {
            "baseUrl": f"http://127.0.0.1:{self._endpoint.port}/v1",
            "api": "openai-completions",
            "apiKey": token,
            "models": [{"id": self._endpoint.model.name}],
        }
        prompts = {"SYSTEM.md": system, "APPEND_SYSTEM.md": self._options.append_system}
        return {
            "models.json": msgspec.json.encode({"providers": {"streamflow": provider}}),
            "settings.json": msgspec.json.encode({**_SETTINGS, "defaultModel": self._endpoint.model.name}),
            **{name: text.encode() for name, text in prompts.items() if text},
        }

    async def _warm(self, place: Lease, node: str, script: str) -> Path | None:
        """The folder of Pi's compiled code, which takes a quarter off its start.

        It is filled here, by a Pi that no model drives, so that a sandbox can keep it read-only for all the others.
        """
        key = blake2b(repr((self._installation, script)).encode(), digest_size=8).hexdigest()
        cache, is_cold = await asyncio.to_thread(_cache_folder, key)
        if cache and is_cold:
            trusted = copy.copy(place)
            seen = trusted.share(cache, "/opt/pi/cache", writable=True)
            env = {**_OFFLINE, "NODE_COMPILE_CACHE": seen, "PI_CODING_AGENT_DIR": seen}
            await trusted.run([node, script, "--version"], env=env)
        return cache


def _cache_folder(key: str) -> tuple[Path | None, bool]:
    try:
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "streamflow", "pi", key).absolute()
        cache.mkdir(parents=True, exist_ok=True)
    except OSError:  # a home that is read-only costs only time
        return None, False
    return cache, not any(cache.glob("*/*"))
