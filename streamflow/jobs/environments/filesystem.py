"""A private directory for each run: made from a seed, confined by bubblewrap if asked, and cleared after a kill."""

# With a `Path` for each file, a copy would take half as long again.
# ruff: noqa: PTH101, PTH102, PTH211

import asyncio
import fcntl
import glob
import os
import shutil
import stat
import tempfile
from collections.abc import Container, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import cached_property
from hashlib import blake2b
from pathlib import Path
from threading import Event
from typing import Any

from streamflow.errors import ConfigError, JobStoppedError
from streamflow.flow.tasks import finish
from streamflow.jobs.environments.base import Ending, Environment, EnvironmentOptions, Lease
from streamflow.llm.context import RunContext

_THREADS = 4

_UNCONFINED = "--environment filesystem needs no sandbox, but runs commands unconfined"
_LARGEST_FILE = 2**30  # or a loop that prints without end would fill the disk, or the memory behind /tmp
_PROGRAMS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")
# Not all of /etc or /usr: they hold the credentials of package managers and, in containers, the application.
_SETTINGS = (
    *("alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "localtime", "os-release", "mime.types"),
    *("passwd", "group", "nsswitch.conf", "hosts", "protocols", "services", "fonts"),
    *("ssl/certs", "ssl/openssl.cnf", "pki/tls/certs", "pki/ca-trust", "ca-certificates", "java-*"),
)

_KEPT = "kept"


class Workspace(Lease):
    """`cwd` is alone in a folder that only its owner can enter, whatever mode a command gives `cwd` itself."""

    def __init__(self, cwd: Path, environment: "Filesystem") -> None:
        super().__init__(cwd, {"name": environment.name})
        self._made, self._environment = cwd, environment  # user code may point `cwd` at anything

    async def release(self, ending: Ending) -> Path | None:
        if self._environment.retained & {ending, "always"}:
            keep(self._made.parent)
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
        await asyncio.to_thread(clear_abandoned, parent, job)
        self._prefix = stack.enter_context(claim(parent, job))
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
        await asyncio.get_running_loop().run_in_executor(self._pool, remove, cwd.parent)

    def _lease_of(self, cwd: Path) -> Lease:
        return Workspace(cwd, self)

    def _make(self, cancelled: Event) -> Path:
        cwd = Path(tempfile.mkdtemp(prefix=self._prefix, dir=self._parent), "workspace")
        try:
            cwd.mkdir()
            if self._seed:
                copy_seed(self._seed, cwd, self._job_files, cancelled)
        except BaseException:
            remove(cwd.parent)
            raise
        return cwd

    async def _unmake(self, making: asyncio.Future[Path]) -> None:
        with suppress(OSError):
            await self.discard(await making)


class Sandbox(Filesystem):
    """Opening it proves that bubblewrap works on this machine."""

    name = "sandbox"

    def __init__(self, options: EnvironmentOptions) -> None:
        super().__init__(options)
        self.shares_network = options.sandbox_network == "host"
        self._readable = [Path(path).absolute() for path in options.sandbox_read]

    async def open(self, stack: AsyncExitStack) -> None:
        await super().open(stack)
        for path in self._readable:
            if not path.exists():
                raise ConfigError(f"--sandbox-read: {path} does not exist")
        with tempfile.TemporaryDirectory() as empty:
            trial = await self._lease_of(Path(empty)).run(["true"])
        if trial.exit_code:
            raise ConfigError(f"bubblewrap cannot make a sandbox here ({trial.stderr.strip()}); {_UNCONFINED}")

    @cached_property
    def command(self) -> list[str]:
        """The part of the command line that all runs share."""
        if (program := shutil.which("bwrap")) is None:
            raise ConfigError(f"the sandbox needs bubblewrap, on Linux: apt install bubblewrap. {_UNCONFINED}")
        words = [program, "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
        words += ["--as-pid-1", "--hostname", "sandbox", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp"]
        if self.shares_network:
            words += ["--share-net", "--ro-bind-try", "/etc/resolv.conf", "/etc/resolv.conf"]
        programs = [Path(prefix, name) for prefix in ("/", "/usr", "/usr/local") for name in _PROGRAMS]
        settings = [path for pattern in _SETTINGS for path in Path("/etc").glob(pattern)]
        visible = [path for path in (*programs, *settings) if path.exists()] + self._readable
        for path in visible:
            linked = path in programs and path.is_symlink()
            words += ["--symlink", str(path.readlink()), str(path)] if linked else ["--ro-bind", str(path), str(path)]
        for private in (Path.home(), Path(tempfile.gettempdir())):
            if any(path in private.parents for path in visible) and private.is_dir():
                words += ["--tmpfs", str(private)]
        return words

    def _lease_of(self, cwd: Path) -> Lease:
        return Confined(cwd, self)


class Confined(Workspace):
    """Its commands know `cwd` as /workspace. Each gets a /tmp of its own, which is also its home."""

    def __init__(self, cwd: Path, sandbox: Sandbox) -> None:
        super().__init__(cwd, sandbox)
        self.shares_network = sandbox.shares_network
        self.metadata["network"] = "host" if sandbox.shares_network else "none"
        self._command = [*sandbox.command, "--bind", str(cwd), "/workspace", "--chdir", "/workspace"]

    def wrap(self, arguments: list[str]) -> list[str]:
        # The shell is process 1, where bubblewrap would show `ps` this machine's paths, and it reaps orphans.
        script = f'ulimit -S -f {_LARGEST_FILE // 512}; "$@"; exit'
        return [*self._command, "--remount-ro", "/", "--", "/bin/sh", "-c", script, "sh", *arguments]

    def variables(self) -> dict[str, str]:
        return {"PATH": "/usr/local/bin:/usr/bin:/bin", "HOME": "/tmp", "LANG": "C.UTF-8"}

    def share(self, path: Path, at: str, *, writable: bool = False) -> str:
        self._command = [*self._command, "--bind" if writable else "--ro-bind", str(path), at]  # a copy keeps its own
        return at


@contextmanager
def claim(parent: Path, owner: str) -> Iterator[str]:
    """A prefix for `tempfile`'s folders in `parent`, which `clear_abandoned` leaves alone while this process lives.

    The claim is a locked file with the same prefix. The system drops the lock if the process dies.
    """
    descriptor, name = tempfile.mkstemp(".lock", f"streamflow-{owner}-", parent)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.write(descriptor, b"claimed")  # so that a file which is about to be locked is not taken for a dead process's
        yield Path(name).name.removesuffix("lock")
    finally:
        Path(name).unlink(missing_ok=True)  # while it is locked, or another job would take it for abandoned
        os.close(descriptor)


def keep(folder: Path) -> None:
    """Have `clear_abandoned` leave this folder alone for good."""
    (folder / _KEPT).touch()


def clear_abandoned(parent: Path, owner: str) -> None:
    """Remove the folders that killed processes had claimed for `owner`. It blocks."""
    for path in parent.glob(f"streamflow-{owner}-*.lock"):
        with suppress(OSError), path.open("r+b") as lock:  # it fails for a live process, and for another user's
            if path.stat().st_size:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Only names as `tempfile` makes them, and so not a copy that someone has saved beside one.
                for folder in parent.glob(f"{glob.escape(path.stem)}.????????"):
                    if not (folder / _KEPT).exists():
                        remove(folder)
                path.unlink()


def remove(folder: Path) -> None:
    """Remove a tree, and no link's target. It blocks."""
    try:
        shutil.rmtree(folder)
    except PermissionError:  # some tools, such as Go's, make their folders read-only
        for parent, names, _ in os.walk(folder):
            for inner in (Path(parent, name) for name in names):
                if not inner.is_symlink():
                    inner.chmod(stat.S_IRWXU)
        shutil.rmtree(folder)


def copy_seed(seed: Path, workspace: Path, left_out: Container[str], cancelled: Event) -> None:
    """Fill `workspace` with a writable copy of `seed`, or until it is `cancelled`. It blocks.

    Links stay links. Sockets, pipes, devices and the paths in `left_out` are not copied.
    """
    pending = [(str(seed), str(workspace))]
    while pending:
        source, target = pending.pop()
        for entry in list(os.scandir(source)):
            if cancelled.is_set():
                return
            if entry.path in left_out:
                continue
            copy = f"{target}/{entry.name}"
            if entry.is_symlink():
                os.symlink(_target_of(Path(entry), seed), copy)
            elif entry.is_dir():
                os.mkdir(copy)
                pending.append((entry.path, copy))
            elif entry.is_file():
                original = entry.stat()
                shutil.copyfile(entry, copy)
                os.chmod(copy, original.st_mode | stat.S_IWUSR)
                os.utime(copy, ns=(original.st_atime_ns, original.st_mtime_ns))  # build tools go by these


def _target_of(link: Path, seed: Path) -> Path:
    """Where the copy of `link` should point.

    A link that goes out of the seed and comes back in is made relative, or a run could change the original through it.
    """
    target = link.readlink()
    goes_out = target.is_absolute() or os.path.normpath(link.parent.relative_to(seed) / target).startswith("../")
    if goes_out and (real := Path(os.path.realpath(link))).is_relative_to(seed):
        return Path(os.path.relpath(real, link.parent))
    return target
