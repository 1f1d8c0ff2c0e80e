"""A private directory for each run."""

import asyncio
import os
import shutil
import stat
import tempfile
from collections.abc import Iterable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from streamflow.errors import ConfigError
from streamflow.jobs.environments.base import Ending, Environment, Lease
from streamflow.jobs.environments.options import EnvironmentOptions
from streamflow.jobs.environments.process import finish
from streamflow.jobs.errors import JobStoppedError
from streamflow.llm.context import RunContext


class Workspace(Lease):
    """`cwd` is alone in a folder that only its owner can enter, whatever mode a command gives `cwd` itself."""

    def __init__(self, cwd: Path, environment: "Filesystem") -> None:
        super().__init__(cwd, {"name": environment.name})
        self._made, self._retained = cwd, environment.retained  # user code may point `cwd` at anything

    async def release(self, ending: Ending) -> Path | None:
        if ending in self._retained or "always" in self._retained:
            return self._made
        await asyncio.to_thread(_remove, self._made.parent)
        return None


class Filesystem(Environment):
    """Workspaces are made in the temporary directory. Commands start there, but nothing holds them to it."""

    name = "filesystem"

    def __init__(self, options: EnvironmentOptions) -> None:
        self.retained = frozenset(options.retain or ("failure", "aborted"))
        if "never" in self.retained and len(self.retained) > 1:
            raise ConfigError("--retain never cannot be given with another value")
        self._seed = None if options.workspace_from is None else Path(options.workspace_from).resolve()
        self._left_out: set[Path] = set()

    @property
    def settings(self) -> dict[str, Any]:
        return super().settings | ({"workspace_from": str(self._seed)} if self._seed else {})

    def leave_out(self, paths: Iterable[Path]) -> None:
        # They hold other rows' answers, and closing a copied journal would drop this process's locks on it.
        self._left_out.update(path.resolve() for path in paths)

    async def open(self, stack: AsyncExitStack) -> None:
        if self._seed is None:
            return
        if not self._seed.is_dir():
            raise ConfigError(f"--workspace-from: {self._seed} is not a folder")
        if _temporary().is_relative_to(self._seed):
            raise ConfigError(f"workspaces are made inside {self._seed}, so it cannot be copied; set TMPDIR elsewhere")

    async def lease(self, context: RunContext) -> Lease:
        making = asyncio.ensure_future(asyncio.to_thread(self._make))
        try:
            return self._lease_of(await finish(making))
        except asyncio.CancelledError:
            if making.exception() is None:
                await finish(asyncio.to_thread(_remove, making.result().parent))
            raise
        except OSError as error:
            raise JobStoppedError(f"a workspace cannot be made: {error}", code="workspace") from None

    def _lease_of(self, cwd: Path) -> Lease:
        return Workspace(cwd, self)

    def _make(self) -> Path:
        cwd = Path(tempfile.mkdtemp(prefix="streamflow-", dir=_temporary()), "workspace")
        try:
            if self._seed is None:
                cwd.mkdir()
            else:
                _copy(self._seed, cwd, self._seed, cwd, self._left_out)
        except BaseException:
            _remove(cwd.parent)
            raise
        return cwd


def _temporary() -> Path:
    return Path(tempfile.gettempdir()).resolve()


def _copy(source: Path, target: Path, seed: Path, cwd: Path, left_out: set[Path]) -> None:
    """Copy a folder, writable. Links stay links, and sockets, pipes and devices are left out."""
    target.mkdir()
    for entry in source.iterdir():
        if entry in left_out:
            continue
        copy, mode = target / entry.name, entry.lstat().st_mode
        if stat.S_ISDIR(mode):
            _copy(entry, copy, seed, cwd, left_out)
        elif stat.S_ISREG(mode):
            shutil.copy2(entry, copy)
            if not mode & stat.S_IWUSR:
                copy.chmod(mode | stat.S_IWUSR)
        elif stat.S_ISLNK(mode):
            link = entry.readlink()
            # Left as it is, a link that enters the seed from outside would let a run change the original.
            leaves = link.is_absolute() or os.path.normpath(source.relative_to(seed) / link).startswith("../")
            if leaves and (real := Path(os.path.realpath(entry))).is_relative_to(seed):
                link = Path(os.path.relpath(cwd / real.relative_to(seed), target))
            copy.symlink_to(link)


def _remove(folder: Path) -> None:
    """Remove a tree, and no link's target."""
    try:
        shutil.rmtree(folder)
    except PermissionError:  # some tools, such as Go's, make their folders read-only
        for parent, names, _ in os.walk(folder):
            for inner in (Path(parent, name) for name in names):
                if not inner.is_symlink():
                    inner.chmod(stat.S_IRWXU)
        shutil.rmtree(folder)
