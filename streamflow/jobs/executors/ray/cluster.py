"""This process's connection to Ray."""

import asyncio
import logging
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from functools import cache
from types import ModuleType
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from streamflow.errors import ConfigError
from streamflow.flow.tasks import finish
from streamflow.llm.resource import Resource

_CONNECT_SECONDS = 10
_QUIET = {"log_to_driver": False, "logging_level": logging.ERROR}  # stdout may be the dataset


def import_ray() -> ModuleType:
    """It blocks."""
    os.environ.setdefault("RAY_DISABLE_FAILURE_SIGNAL_HANDLER", "1")  # or Ray would take SIGTERM for a crash
    import ray

    return ray


def start_local(ray: ModuleType, **options: Any) -> None:
    """Start a Ray that listens on loopback and contacts no other address. It blocks.

    Ray has no options for this, so two of its private names are replaced while it starts. If a release of Ray lacks
    either, nothing is started.
    """
    # Without clusters Ray takes loopback for its address, where it would otherwise look up its route to 8.8.8.8. The
    # variable tells the processes that it starts, and the constant this one.
    os.environ |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    with (
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        # With no dashboard this server only reports usage, and asks the cloud's metadata address even if that is off.
        patch("ray._private.node.Node.start_api_server"),
    ):
        # A TPU that Ray found would be looked up at the metadata address too.
        ray.init("local", include_dashboard=False, resources={"TPU": 0}, **_QUIET, **options)


class Cluster(Resource):
    """Connects to Ray, or for "local" starts it. If the program has called `ray.init`, that is used and left open."""

    def __init__(self, address: str) -> None:
        self._address = address
        self.cpus = 0

    async def open(self, stack: AsyncExitStack) -> None:
        # Not the main thread, where Ray would set signal handlers; and a lasting one, since a local Ray ends with it.
        thread, loop = ThreadPoolExecutor(1, "streamflow-ray"), asyncio.get_running_loop()
        stack.callback(thread.shutdown, wait=False)
        ray = await loop.run_in_executor(thread, import_ray)
        if not ray.is_initialized():
            await self._check_reachable()
            stack.push_async_callback(lambda: finish(loop.run_in_executor(thread, ray.shutdown)))
            await loop.run_in_executor(thread, self._connect, ray)
        self.cpus = int((await loop.run_in_executor(thread, ray.cluster_resources)).get("CPU", 0))

    async def _check_reachable(self) -> None:
        """Ray itself would go on trying for minutes."""
        if self._address in ("local", "auto"):
            return
        try:
            parts = urlsplit(self._address if "://" in self._address else f"//{self._address}")
            if not (parts.hostname and parts.port):
                raise ValueError
            (await asyncio.to_thread(socket.create_connection, (parts.hostname, parts.port), _CONNECT_SECONDS)).close()
        except ValueError:
            raise ConfigError(f"--ray takes local, auto or the head's HOST:PORT, not {self._address!r}") from None
        except OSError as error:
            raise ConfigError(f"no Ray cluster answers at {self._address}: {error.strerror or error}") from None

    def _connect(self, ray: ModuleType) -> None:
        try:
            if self._address == "local":
                start_local(ray)
            else:
                ray.init(self._address, **_QUIET)
        except Exception as error:
            raise ConfigError(f"Ray could not be used at {self._address}: {error}") from None


cluster_at = cache(Cluster)
"""Jobs that run at once share the connection, as a process can have only one."""
