"""The options of a trace, and finding the Pi and Node that they name."""

import asyncio
import os
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Literal

import msgspec
from msgspec import Struct

from streamflow.errors import ConfigError
from streamflow.jobs.environments import Lease
from streamflow.llm.options import LoopOptions, MaxSteps, MaxToolCalls
from streamflow.options import Positive, about

PiTool = Literal["read", "bash", "edit", "write", "grep", "find", "ls"]

_PACKAGE = "@earendil-works/pi-coding-agent"
_OLDEST_NODE = (22, 19)
_GET_NODE = "Pi needs Node 22.19 or newer on PATH: get it from nodejs.org, or as conda-forge's nodejs"
_GET_PI = f"run npm install -g {_PACKAGE}, or give its command with --pi"
_ABOUT_NODE = "[process.versions.node, process.execPath, ...process.report.getReport().sharedObjects].join('\\n')"
_HELPERS = {"grep": ("ripgrep", "command -v rg"), "find": ("fd-find", "command -v fd || command -v fdfind")}


class TraceOptions(LoopOptions, frozen=True, kw_only=True):
    system: Annotated[str | None, about("A system prompt in place of Pi's, for rows that have none.")] = None
    append_system: Annotated[str | None, about("Text to add to the system prompt.")] = None
    pi_tools: Annotated[tuple[PiTool, ...], about("Which of Pi's tools the model gets, with commas between.")] = (
        "read",
        "bash",
        "edit",
        "write",
    )
    deadline: Annotated[Positive, about("Seconds after which a row fails, with all its processes ended.")] = 1800.0
    max_steps: MaxSteps = 100
    max_tool_calls: MaxToolCalls = 400
    pi: Annotated[str | None, about("The pi command, if it is not on PATH.", path=True)] = None


class Installation(Struct, frozen=True):
    """`libraries` are those that Node loads from its own `lib`. `modules` holds Pi's `script` and all it imports."""

    node: Path
    node_version: str
    libraries: tuple[Path, ...]
    modules: Path
    script: Path
    version: str

    def command(self, lease: Lease) -> tuple[str, str]:
        """Node and Pi's script, as `lease` knows them. Nothing else of the folders above them is shared."""
        for library in self.libraries:  # not their folder, which may be ~/.local/lib
            lease.share(library, f"/opt/node/{library.relative_to(self.node.parent.parent)}")
        modules = lease.share(self.modules, "/opt/pi/node_modules")
        return lease.share(self.node, "/opt/node/bin/node"), str(modules / self.script.relative_to(self.modules))


class _Manifest(Struct):
    version: str


async def find_installation(pi: str | None) -> Installation:
    modules, script, version = await asyncio.to_thread(_find_pi, pi or "pi")
    # Node is asked for its path because the command may be a version manager's shim.
    found = await Lease(Path.cwd()).run(["node", "-p", _ABOUT_NODE])
    if found.exit_code:
        raise ConfigError(f"{_GET_NODE} ({found.stderr.strip()})")
    release, node, *loaded = found.stdout.splitlines()
    if tuple(map(int, release.split(".")[:2])) < _OLDEST_NODE:
        raise ConfigError(f"{_GET_NODE} (this is {release})")
    own = Path(node).parent.parent / "lib"
    libraries = tuple(path for path in map(Path, map(os.path.normpath, loaded)) if path.is_relative_to(own))
    return Installation(Path(node), release, libraries, modules, script, version)


async def check_helpers(lease: Lease, tools: Collection[str]) -> None:
    """Refuse a tool that would fail at every call, since Pi is offline and cannot fetch the program behind it."""
    for tool, (package, look) in _HELPERS.items():
        if tool in tools and (await lease.run(look)).exit_code:
            raise ConfigError(f"Pi's {tool} tool needs a program: apt install {package}, or leave it out of --pi-tools")


def _find_pi(command: str) -> tuple[Path, Path, str]:
    if (found := shutil.which(command)) is None:
        raise ConfigError(f"Pi was not found as {command!r}: {_GET_PI}")
    script = Path(found).resolve()
    package = next((folder for folder in script.parents if folder.match(f"node_modules/{_PACKAGE}")), None)
    if package is None:
        raise ConfigError(f"{found} is not the Pi that npm installs: {_GET_PI}")
    modules = next(folder for folder in reversed(script.parents) if folder.name == "node_modules")
    return modules, script, msgspec.json.decode((package / "package.json").read_bytes(), type=_Manifest).version
