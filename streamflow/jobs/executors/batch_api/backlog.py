"""Where rows wait while a job in batches runs: for a batch to take their requests, for it to end, and for their turn.

None of this outlives the process. The next run reads the input again, and saved calls say where each row stood.
"""

import asyncio
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO

import msgspec
from msgspec import Struct

from streamflow.jobs.journal.writer import Worker

BLOCK, BLOCK_BYTES = 256, 2**21
"""The most items, and about the most bytes, that go to a file or come from it together."""


class Wanted(Struct, frozen=True, array_like=True, gc=False):
    """A request for a batch, whose reply will be the saved call `key`. It may cost `worst`."""

    key: bytes
    body: bytes
    worst: float


class Waiter(Struct, frozen=True, array_like=True, gc=False):
    """A row that needs replies. `log` is its handle in the journal, and `parked` is empty if it waits in memory."""

    log: int
    parked: bytes
    wanted: tuple[Wanted, ...] = ()


class Spool:
    """A queue of which only a block at each end is in memory.

    The rest is in a file with no name in `folder`, since the system's own temporary folder may be in memory.
    """

    def __init__(self, folder: Path, work: Worker) -> None:
        self._folder, self._work = folder, work
        self._head: list[Waiter] = []
        self._tail: list[Waiter] = []
        self._tail_bytes = 0
        self._sizes: deque[int] = deque()  # of the blocks in the file
        self._file: IO[bytes] | None = None
        self._start = self._length = 0

    def __len__(self) -> int:
        return self._length

    async def put(self, waiter: Waiter) -> None:
        self._length += 1
        self._tail.append(waiter)
        self._tail_bytes += len(waiter.parked) + sum(len(each.body) for each in waiter.wanted)
        if len(self._tail) >= BLOCK or self._tail_bytes >= BLOCK_BYTES:
            block = _encode(self._take_tail())
            self._sizes.append(len(block))
            await self._work(self._write, block)

    async def take(self) -> list[Waiter]:
        """The next block."""
        if self._head:
            block, self._head = self._head, []
        elif self._sizes:
            block = _decode(await self._work(self._read, self._sizes.popleft(), not self._sizes))
        else:
            block = self._take_tail()
        self._length -= len(block)
        return block

    def put_back(self, rest: list[Waiter]) -> None:
        """Return the end of the block that was last taken."""
        self._head = rest
        self._length += len(rest)

    async def aclose(self) -> None:
        await self._work(self._close)

    def _take_tail(self) -> list[Waiter]:
        block, self._tail, self._tail_bytes = self._tail, [], 0
        return block

    def _write(self, block: bytes) -> None:
        self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        self._file.seek(0, 2)
        self._file.write(block)

    def _read(self, size: int, is_last: bool) -> bytes:
        assert self._file is not None
        self._file.seek(self._start)
        block, self._start = self._file.read(size), self._start + size
        if is_last:
            self._close()
        return block

    def _close(self) -> None:
        if self._file is not None:
            self._file.close()
        self._file, self._start = None, 0


class Backlog:
    """A row is in `begun` or `new` until a batch takes its requests, then with that batch, and then ready to run again.

    Rows that have had replies go first, so that money goes to the oldest. `wake(log)` wakes one that waits in memory.
    `changed` is set whenever there may be reason to send a batch.
    """

    def __init__(self, folder: Path, work: Worker, wake: Callable[[int], None]) -> None:
        self._spool, self._wake = partial(Spool, folder, work), wake
        self.begun, self.new = self._spool(), self._spool()
        self.changed, self.has_ready = asyncio.Event(), asyncio.Event()
        self._parked: defaultdict[str, Spool] = defaultdict(self._spool)
        self._in_memory: defaultdict[str, list[int]] = defaultdict(list)
        self._ready: deque[Spool] = deque()

    async def queue(self, waiter: Waiter, *, begun: bool) -> None:
        await (self.begun if begun else self.new).put(waiter)

    async def assign(self, waiter: Waiter, batch: str) -> None:
        """Have a row wait for a batch, which takes any requests that it had queued."""
        if waiter.parked:
            await self._parked[batch].put(Waiter(waiter.log, waiter.parked))
        else:
            self._in_memory[batch].append(waiter.log)

    def release(self, batch: str) -> None:
        """The rows of a batch are ready. Any that it left without a reply will ask again."""
        if batch in self._parked:
            self._ready.append(self._parked.pop(batch))
            self.has_ready.set()
        for log in self._in_memory.pop(batch, ()):
            self._wake(log)
        self.changed.set()

    async def take_ready(self) -> list[Waiter]:
        """The next block of rows that are ready, when there is one. Until the next call, `has_ready` stays set."""
        while not (self._ready and self._ready[0]):
            if self._ready:
                self._ready.popleft()
            else:
                self.has_ready.clear()
                self.changed.set()
                await self.has_ready.wait()
        return await self._ready[0].take()

    async def aclose(self) -> None:
        for spool in (self.begun, self.new, *self._parked.values(), *self._ready):
            await spool.aclose()


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(list[Waiter]).decode
