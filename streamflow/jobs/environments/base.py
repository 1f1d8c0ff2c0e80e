"""What an environment and its lease are, and how a lease runs a program so that nothing of it is left behind."""

import asyncio
import atexit
import copy
import os
import sys
from abc import ABC, abstractmethod
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, ExitStack, suppress
from functools import cache
from importlib.resources import as_file, files
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Struct

from streamflow.errors import Disposition, StreamflowError
from streamflow.flow import Flow
from streamflow.flow.contexts import add_note, asynccontextmanager
from streamflow.flow.tasks import finish
from streamflow.jobs.rows import Outcome
from streamflow.llm.context import RunContext
from streamflow.llm.resource import Resource
from streamflow.options import Options, about

Retain = Literal["success", "failure", "aborted", "always", "never"]

LARGEST_OUTPUT = 64 * 2**20
_BLOCK = 2**16

Ending = Literal["success", "failure", "aborted"]

# Any other variable may hold a key, and what a command prints goes into records.
_INHERITED = ("PATH", "HOME", "USER", "LANG", "LC_ALL", "TZ", "TMPDIR")


class EnvironmentOptions(Options, frozen=True, kw_only=True):
    environment: Annotated[
        Literal["current-directory", "filesystem", "sandbox"] | None,
        about("Where each row's commands run. By default here, and for trace in a sandbox."),
    ] = None
    workspace_from: Annotated[str | None, about("A folder that each workspace starts as a copy of.", path=True)] = None
    retain: Annotated[
        tuple[Retain, ...], about("Which runs' workspaces to keep. By default those of failure and aborted.")
    ] = ()
    sandbox_network: Annotated[
        Literal["none", "host"] | None,
        about("What the sandbox can connect to: nothing, which is the default, or all that this machine can."),
    ] = None
    sandbox_read: Annotated[tuple[str, ...], about("A further path that the sandbox may read.", path=True)] = ()


class CommandError(StreamflowError):
    """A command ran for too long or printed too much, and was ended."""

    code = "command"


class CommandResult(Struct, frozen=True):
    """As in a shell, the exit code is 127 for a program that is missing, and 128 + N after the signal N."""

    exit_code: int
    stdout: str
    stderr: str


@cache
def package_file(package: str, name: str) -> Path:
    """A file of ours for another program to read. If the package is in a zip, it is a copy that lasts until exit."""
    held = ExitStack()
    atexit.register(held.close)
    return held.enter_context(as_file(files(package) / name))


@asynccontextmanager
async def supervised(arguments: list[str], cwd: Path, env: Mapping[str, str]) -> AsyncIterator[Process]:
    """Start a program under the reaper. No read of its pipes may be under way when the block is left."""
    watched, lifeline = os.pipe()
    starting = asyncio.ensure_future(
        asyncio.create_subprocess_exec(
            *(sys.executable, "-I", "-S", str(package_file(__package__, "reaper.py")), str(watched), *arguments),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            cwd=cwd,
            env=env,
            limit=LARGEST_OUTPUT,
            pass_fds=[watched],
            start_new_session=True,  # Ctrl-C is for the job, which lets the rows under way finish
        )
    )
    try:
        yield await finish(starting)
    finally:
        os.close(watched)
        os.close(lifeline)
        if starting.exception() is None:
            await finish(_wait(starting.result()))


async def communicate(process: Process, stdin: str, timeout: float | None) -> CommandResult:
    assert process.stdin and process.stdout and process.stderr
    process.stdin.write(stdin.encode())
    process.stdin.close()
    reading = Flow([process.stdout, process.stderr]).map(_read, concurrency=2)
    try:
        async with asyncio.timeout(timeout):
            stdout, stderr = await reading.collect()
            return CommandResult(await process.wait(), stdout, stderr)
    except TimeoutError:
        raise CommandError(f"the command was ended after {timeout:g} seconds", code="command_timeout") from None


async def _read(pipe: asyncio.StreamReader) -> str:
    data = bytearray()
    while block := await pipe.read(_BLOCK):
        data += block
        if len(data) > LARGEST_OUTPUT:
            raise CommandError(f"the command printed over {LARGEST_OUTPUT >> 20} MiB; send its output to a file")
    return data.decode(errors="replace")


async def _wait(process: Process) -> None:
    assert process.stdin and process.stdout and process.stderr
    process.stdin.close()
    for pipe in (process.stdout, process.stderr):
        while await pipe.read(_BLOCK):  # a pipe that is full would never be seen to close
            pass
    with suppress(ConnectionError):
        await process.stdin.wait_closed()
    await process.wait()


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


async def leased(environment: Environment, context: RunContext, answer: Callable[[], Awaitable[Outcome]]) -> Outcome:
    """Await `answer` with a lease in the context. The lease is released before this ends, even if it is cancelled."""
    lease = context.environment = await environment.lease(context)
    try:
        outcome = await answer()
    except BaseException as error:
        stopped = isinstance(error, StreamflowError) and error.disposition is Disposition.STOP_JOB
        aborted = stopped or not isinstance(error, Exception)
        kept = await _release(lease, "aborted" if aborted else "failure", context)
        if kept is None:
            raise
        if aborted:
            context.logger.warning("the workspace of an aborted run is kept in %s", kept)
            raise
        remark = f"the workspace is kept in {kept}"
        if not isinstance(error, StreamflowError):
            add_note(error, remark)
            raise
        own = copy.copy(error)  # one error may fail several rows
        own.args = (f"{error} ({remark})",)
        raise own.with_traceback(error.__traceback__) from error.__cause__
    kept = await _release(lease, "success", context)
    metadata = lease.metadata if kept is None else lease.metadata | {"path": str(kept)}
    return outcome.with_metadata(environment=metadata) if metadata else outcome


async def _release(lease: Lease, ending: Ending, context: RunContext) -> Path | None:
    try:
        return await finish(lease.release(ending))
    except Exception as error:
        context.logger.error("could not clean up %s: %s", lease.cwd, error)
        return None
