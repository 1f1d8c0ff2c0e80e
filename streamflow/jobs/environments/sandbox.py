"""A private directory whose commands run under bubblewrap. What is not listed here does not exist for them."""

import shutil
import tempfile
from contextlib import AsyncExitStack
from functools import cached_property
from pathlib import Path

from streamflow.errors import ConfigError
from streamflow.jobs.environments.base import Lease
from streamflow.jobs.environments.filesystem import Filesystem, Workspace
from streamflow.jobs.environments.options import EnvironmentOptions

_UNCONFINED = "--environment filesystem needs no sandbox, but runs commands unconfined"
_LARGEST_FILE = 2**30  # or a loop that prints without end would fill the disk, or the memory behind /tmp
_PROGRAMS = ("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "share")
# Not all of /etc or /usr: they hold the credentials of package managers and, in containers, the application.
_SETTINGS = (
    *("alternatives", "ld.so.cache", "ld.so.conf", "ld.so.conf.d", "localtime", "os-release", "mime.types"),
    *("passwd", "group", "nsswitch.conf", "hosts", "protocols", "services", "fonts"),
    *("ssl/certs", "ssl/openssl.cnf", "pki/tls/certs", "pki/ca-trust", "ca-certificates", "java-*"),
)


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
