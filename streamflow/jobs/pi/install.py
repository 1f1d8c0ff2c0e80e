"""Finds Pi and Node, or says how to get them."""

import asyncio
import shutil
from pathlib import Path

import msgspec
from msgspec import Struct

from streamflow.errors import ConfigError
from streamflow.jobs.environments import Lease

_PACKAGE = "@earendil-works/pi-coding-agent"
_OLDEST_NODE = (22, 19)
_GET_NODE = "Pi needs Node 22.19 or newer on PATH: get it from nodejs.org, or as conda-forge's nodejs"
_GET_PI = f"run npm install -g {_PACKAGE}, or give its command with --pi"


class Installation(Struct, frozen=True):
    """`modules` is the folder that holds Pi's `script` and all that it imports."""

    node: Path
    node_version: str
    modules: Path
    script: Path
    version: str

    def command(self, lease: Lease) -> tuple[str, str]:
        """Node and Pi's script, as `lease` knows them. Nothing else of the folders above them is shared."""
        if (libraries := self.node.parent.parent / "lib").is_dir():
            lease.share(libraries, "/opt/node/lib")
        modules = lease.share(self.modules, "/opt/pi/node_modules")
        return lease.share(self.node, "/opt/node/bin/node"), str(modules / self.script.relative_to(self.modules))


class _Manifest(Struct):
    version: str


async def find_installation(pi: str | None) -> Installation:
    modules, script, version = await asyncio.to_thread(_find_pi, pi or "pi")
    # Node is asked for its path because the command may be a version manager's shim.
    found = await Lease(Path.cwd()).run(["node", "-p", "process.versions.node + ' ' + process.execPath"])
    if found.exit_code:
        raise ConfigError(f"{_GET_NODE} ({found.stderr.strip()})")
    release, _, node = found.stdout.strip().partition(" ")
    if tuple(map(int, release.split(".")[:2])) < _OLDEST_NODE:
        raise ConfigError(f"{_GET_NODE} (this is {release})")
    return Installation(Path(node), release, modules, script, version)


def _find_pi(command: str) -> tuple[Path, Path, str]:
    if (found := shutil.which(command)) is None:
        raise ConfigError(f"Pi was not found as {command!r}: {_GET_PI}")
    script = Path(found).resolve()
    package = next((folder for folder in script.parents if folder.match(f"node_modules/{_PACKAGE}")), None)
    if package is None:
        raise ConfigError(f"{found} is not the Pi that npm installs: {_GET_PI}")
    modules = next(folder for folder in reversed(script.parents) if folder.name == "node_modules")
    return modules, script, msgspec.json.decode((package / "package.json").read_bytes(), type=_Manifest).version
