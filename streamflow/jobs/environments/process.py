"""Runs a program so that nothing of it is left behind."""

import asyncio
import atexit
import os
import sys
from asyncio.subprocess import PIPE, Process
from collections.abc import AsyncIterator, Mapping
from contextlib import ExitStack, suppress
from functools import cache
from importlib.resources import as_file, files
from pathlib import Path

from msgspec import Struct

from streamflow.errors import StreamflowError
from streamflow.flow import Flow
from streamflow.flow.contexts import asynccontextmanager
from streamflow.flow.tasks import finish

LARGEST_OUTPUT = 64 * 2**20
_BLOCK = 2**16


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
