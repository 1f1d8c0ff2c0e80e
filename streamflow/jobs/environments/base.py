"""What an environment is, and the one that costs nothing."""

import asyncio
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any, Literal

from streamflow.jobs.environments.process import CommandResult, communicate, supervised
from streamflow.llm.context import RunContext
from streamflow.llm.resource import Resource

Ending = Literal["success", "failure", "aborted"]

# Any other variable may hold a key, and what a command prints goes into records.
_INHERITED = ("PATH", "HOME", "USER", "LANG", "LC_ALL", "TZ", "TMPDIR")


class Lease:
    """One run's place to work. `metadata`, if there is any, becomes the `environment` of its record."""

    shares_network = True
    """Whether its commands can reach this machine's loopback."""

    def __init__(self, cwd: Path, metadata: dict[str, Any] | None = None) -> None:
        self.cwd = cwd
        self.metadata = metadata or {}

    async def run(
        self,
        command: str | Sequence[str],
        *,
        stdin: str = "",
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> CommandResult:
        """Run a shell line, or a program with its arguments, and return how it ended, whatever its exit code.

        Nothing that it starts outlives it, a timeout, a cancellation or this process.
        """
        async with self.spawn(["/bin/sh", "-c", command] if isinstance(command, str) else command, env) as process:
            return await communicate(process, stdin, timeout)

    def spawn(
        self, arguments: Sequence[str], env: Mapping[str, str] | None = None
    ) -> AbstractAsyncContextManager[asyncio.subprocess.Process]:
        """A program with three pipes. Leaving the block ends it and all that it started."""
        return supervised(self.wrap([*map(os.fspath, arguments)]), self.cwd, {**self.variables(), **(env or {})})

    def wrap(self, arguments: list[str]) -> list[str]:
        """The command line that runs `arguments` in this place."""
        return arguments

    def variables(self) -> dict[str, str]:
        """The environment variables that every command gets."""
        return {name: os.environ[name] for name in _INHERITED if name in os.environ}

    def share(self, path: Path, at: str, *, writable: bool = False) -> str:
        """Let later commands use `path`, and return their name for it, which is `at` if they have their own root."""
        return str(path)

    async def release(self, ending: Ending) -> Path | None:
        """Clean up, and return the workspace if it is kept. It is called once, and no cancellation interrupts it."""
        return None


class Environment(Resource, ABC):
    """Gives each run a lease. It is open while rows run, and can be pickled while it is not."""

    name = "custom"

    @property
    def settings(self) -> dict[str, Any]:
        """What shapes its runs. A job is not continued with other settings unless it is told to."""
        return {"environment": self.name}

    def leave_out(self, paths: Iterable[Path]) -> None:
        """Hear of a job's own files, which no workspace may be given. It blocks."""

    @abstractmethod
    async def lease(self, context: RunContext) -> Lease:
        """A place for this run. If it raises, it must leave nothing behind, and the row fails."""


class CurrentDirectory(Environment):
    """Every run works in the process's own directory, through one lease that needs no release."""

    name = "current-directory"

    @property
    def settings(self) -> dict[str, Any]:
        return {}

    @property
    def shared(self) -> Lease:
        return Lease(Path.cwd())

    async def lease(self, context: RunContext) -> Lease:
        return self.shared
