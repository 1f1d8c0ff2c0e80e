"""A private directory for each run."""

import asyncio
import tempfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, suppress
from hashlib import blake2b
from pathlib import Path
from threading import Event
from typing import Any

from streamflow.errors import ConfigError
from streamflow.flow.tasks import finish
from streamflow.jobs.environments import folders
from streamflow.jobs.environments.base import Ending, Environment, Lease
from streamflow.jobs.environments.options import EnvironmentOptions
from streamflow.jobs.environments.seed import copy_seed
from streamflow.jobs.errors import JobStoppedError
from streamflow.llm.context import RunContext

_THREADS = 4


class Workspace(Lease):
    """`cwd` is alone in a folder that only its owner can enter, whatever mode a command gives `cwd` itself."""

    def __init__(self, cwd: Path, environment: "Filesystem") -> None:
        super().__init__(cwd, {"name": environment.name})
        self._made, self._environment = cwd, environment  # user code may point `cwd` at anything

    async def release(self, ending: Ending) -> Path | None:
        if self._environment.retained & {ending, "always"}:
            folders.keep(self._made.parent)
            return self._made
        await self._environment.discard(self._made)
        return None


class Filesystem(Environment):
    """Workspaces are made in the temporary directory. Commands start there, but nothing holds them to it.

    Opening it removes the workspaces that were in use when the same job was killed.
    """

    name = "filesystem"

    def __init__(self, options: EnvironmentOptions) -> None:
        self.retained = frozenset(options.retain or ("failure", "aborted"))
        if "never" in self.retained and len(self.retained) > 1:
            raise ConfigError("--retain never cannot be given with another value")
        self._seed = None if options.workspace_from is None else Path(options.workspace_from).resolve()
        self._job_files: set[str] = set()

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | ({"workspace_from": str(self._seed)} if self._seed else {})

    def leave_out(self, paths: Iterable[Path]) -> None:
        # They hold other rows' answers, and closing a copied journal would drop this process's locks on it.
        self._job_files.update(str(path.resolve()) for path in paths)

    async def open(self, stack: AsyncExitStack) -> None:
        parent = self._parent = Path(tempfile.gettempdir()).resolve()  # noqa: ASYNC240 (once, and quick)
        if self._seed and not self._seed.is_dir():
            raise ConfigError(f"--workspace-from: {self._seed} is not a folder")
        if self._seed and parent.is_relative_to(self._seed):
            raise ConfigError(f"workspaces are made inside {self._seed}, so it cannot be copied; set TMPDIR elsewhere")
        job = blake2b(repr(sorted(self._job_files)).encode(), digest_size=4).hexdigest()
        await asyncio.to_thread(folders.clear_abandoned, parent, job)
        self._prefix = stack.enter_context(folders.claim(parent, job))
        # Large copies would fill the loop's own threads, which also look up host names and run tools.
        self._pool = ThreadPoolExecutor(_THREADS, "streamflow-workspace")
        stack.callback(self._pool.shutdown, wait=False)
        stack.callback(delattr, self, "_pool")  # it cannot be pickled

    async def lease(self, context: RunContext) -> Lease:
        cancelled = Event()
        making = asyncio.get_running_loop().run_in_executor(self._pool, self._make, cancelled)
        try:
            return self._lease_of(await asyncio.shield(making))
        except asyncio.CancelledError:
            cancelled.set()
            await finish(self._unmake(making))
            raise
        except OSError as error:
            raise JobStoppedError(f"a workspace cannot be made: {error}", code="workspace") from None

    async def discard(self, cwd: Path) -> None:
        await asyncio.get_running_loop().run_in_executor(self._pool, folders.remove, cwd.parent)

    def _lease_of(self, cwd: Path) -> Lease:
        return Workspace(cwd, self)

    def _make(self, cancelled: Event) -> Path:
        cwd = Path(tempfile.mkdtemp(prefix=self._prefix, dir=self._parent), "workspace")
        try:
            cwd.mkdir()
            if self._seed:
                copy_seed(self._seed, cwd, self._job_files, cancelled)
        except BaseException:
            folders.remove(cwd.parent)
            raise
        return cwd

    async def _unmake(self, making: asyncio.Future[Path]) -> None:
        with suppress(OSError):
            await self.discard(await making)
