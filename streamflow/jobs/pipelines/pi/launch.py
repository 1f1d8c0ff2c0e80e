"""Starts Pi in a lease, with our settings and nobody else's."""

import asyncio
import copy
import os
import tempfile
from asyncio.subprocess import Process
from collections.abc import AsyncIterator
from hashlib import blake2b
from pathlib import Path

import msgspec

from streamflow.flow.contexts import asynccontextmanager
from streamflow.jobs.environments import Lease
from streamflow.jobs.environments.process import package_file
from streamflow.jobs.pipelines.pi.endpoint import Endpoint
from streamflow.jobs.pipelines.pi.install import Installation, check_helpers
from streamflow.jobs.pipelines.pi.options import TraceOptions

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
