"""What the benchmarks share: peers' environments, network isolation, pinned processes and the table. Linux only."""

import argparse
import compileall
import fcntl
import json
import os
import resource
import socket
import struct
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parent.parent
STREAMFLOW = str(Path(sys.executable).with_name("streamflow"))
CLIENT_CORE, SERVER_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))

_ISOLATED = "STREAMFLOW_BENCHMARK_ISOLATED"
_NO_REPORTING = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "NEMO_TELEMETRY_ENABLED": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    "TELEMETRY_ENABLED": "false",
}
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
# A child's peak RSS starts at its parent's, so the client's parent is this, which is smaller than any client.
_LAUNCHER = """
import os, sys, time
_, core, report, *command = sys.argv
os.sched_setaffinity(0, {int(core)})
start = time.perf_counter()
_, status, used = os.wait4(os.posix_spawnp(command[0], command, os.environ), 0)
with open(report, "w") as file:
    print(time.perf_counter() - start, used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6, file=file)
sys.exit(os.waitstatus_to_exitcode(status))
"""


def parse_with_cases(parser: argparse.ArgumentParser, cases: Collection[str]) -> argparse.Namespace:
    """Parse a command line that may also name some of `cases`. With none named, the result's `cases` are all."""
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", default=cases, help=f"any of {', '.join(cases)}; by default all"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(cases):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    return arguments


def peer_python(name: str, *requirements: str) -> str:
    """The interpreter of .tools/NAME, with `requirements` installed on first use. Call it before `isolate`."""
    folder = ROOT / ".tools" / name
    python, stamp, wanted = folder / "bin" / "python", folder / "requirements.txt", "\n".join(requirements)
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"installing {', '.join(requirements)} in .tools/{name}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "--disable-pip-version-check", *requirements], check=True)
        stamp.write_text(wanted)
    return str(python)


def isolate() -> None:
    """Start this program again where there is no network but loopback, and peers report no usage; return there."""
    if _ISOLATED not in os.environ:
        # pip compiles the peers. Under PYTHONDONTWRITEBYTECODE, a checkout would be compiled in every timed run.
        compileall.compile_dir(ROOT / "streamflow", quiet=1)
        sys.stdout.flush()
        kept = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        command = ["unshare", "-n" if os.geteuid() == 0 else "-rn", sys.executable, *sys.orig_argv[1:]]
        os.execvpe(command[0], command, kept | _NO_REPORTING | {_ISOLATED: "1"})
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))


class Server(NamedTuple):
    """A running `streamflow mock`."""

    url: str
    process: subprocess.Popen[str]

    def stats(self) -> dict[str, int]:
        return self._call("/stats")

    def configure(self, **options: Any) -> None:
        self._call("/options", json.dumps(options).encode())

    def cpu(self) -> float:
        """The seconds of CPU that it has used."""
        fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def _call(self, path: str, body: bytes | None = None) -> Any:
        with urllib.request.urlopen(self.url.removesuffix("/v1") + path, body) as reply:
            return json.load(reply)


@contextmanager
def mock_server(**options: Any) -> Iterator[Server]:
    """A `streamflow mock` on the server's core. `options` are the fields of `MockOptions`, but for `port`."""
    command = ["taskset", "-c", str(SERVER_CORE), STREAMFLOW, "mock"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not (url := process.stdout.readline().strip()):
                raise SystemExit("the mock did not start")
            server = Server(url, process)
            server.configure(**options)
            yield server
        finally:
            process.kill()


class Run(NamedTuple):
    """One whole process, in seconds and MB. `server_share` is the part of a core that the server used meanwhile."""

    wall: float
    cpu: float
    rss: float
    server_share: float
    stdout: str = ""


def run_client(
    command: Sequence[object],
    server: Server | None = None,
    env: Mapping[str, str] | None = None,
    ok: Sequence[int] = (0,),
) -> Run:
    """Run `command` on the client's core, from the project's root. An exit code not in `ok` ends the benchmark."""
    words = [str(word) for word in command]
    before = server.cpu() if server else 0.0
    with tempfile.NamedTemporaryFile("r") as report:
        launch = [sys.executable, "-IS", "-c", _LAUNCHER, str(CLIENT_CORE), report.name, *words]
        done = subprocess.run(launch, capture_output=True, text=True, cwd=ROOT, env={**os.environ, **(env or {})})
        if done.returncode not in ok:
            raise SystemExit(f"{' '.join(words)} exited with {done.returncode}:\n{done.stderr[-3000:]}")
        wall, cpu, rss = map(float, report.read().split())
    return Run(wall, cpu, rss, (server.cpu() - before) / wall if server else 0.0, done.stdout)


def interleave(contenders: Mapping[str, Callable[[], Run]], repeats: int = 3) -> dict[str, Run]:
    """Run the contenders in turn, `repeats` times over, so that drift hits all alike; give each one's medians."""
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(repeats)]
    return {
        name: Run(*map(median, zip(*(each[name][:-1] for each in rounds), strict=True)), rounds[-1][name].stdout)
        for name in contenders
    }


class Table:
    """A Markdown table on stdout, printed a row at a time. `missed` counts the targets not met."""

    def __init__(self) -> None:
        self.missed = 0
        print("| case | figure | target | met |\n|---|---|---|---|", flush=True)

    def row(self, case: str, figure: str, target: str = "", met: bool | None = None) -> None:
        self.missed += met is False
        print(f"| {case} | {figure} | {target} | {'' if met is None else 'yes' if met else '**no**'} |", flush=True)
