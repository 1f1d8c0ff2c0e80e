import uuid
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from streamflow.jobs.environments import get_environment


@asynccontextmanager
async def lease_of(name, **options):
    async with get_environment(name, **options) as environment:
        lease = await environment.lease(None)
        try:
            yield lease
        finally:
            await lease.release("success")


class Sleepers:
    """A shell line that leaves two sleeping processes, one of them in a session of its own, and a way to find them."""

    def __init__(self):
        self._command = f"sleep 120.{uuid.uuid4().int % 10**12}"
        self.detached = f"setsid {self._command} >/dev/null 2>&1 &"
        self.line = f"{self.detached} {self._command}"

    def count(self):
        wanted, found = self._command.encode().split(), 0
        for file in Path("/proc").glob("[0-9]*/cmdline"):
            with suppress(OSError):
                found += file.read_bytes().split(b"\0")[:2] == wanted
        return found
