"""Rows between two batches: where they wait, and the round in which one runs on its saved calls until it needs replies.

A row waits for a batch to take its requests, for that to end, and to run again. None of this outlives the process. The
next run reads the input again, and saved calls say where each row stood.
"""

import asyncio
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from streamflow.jobs.journal.writer import JournalThread
from streamflow.llm.errors import ProviderError
from streamflow.llm.model import Listener, Reply, Request
from streamflow.llm.replay import TRANSIENT, Inside, PaidModel, Role, Save, SavedCalls
from streamflow.llm.saved_calls import Awaited, BatchResult, Paid, SavedReply, loaded
from streamflow.providers.batches import BatchService, request_as_sent
from streamflow.providers.prices import BATCH_SHARE, Price
from streamflow.providers.retry import RetryingModel
from streamflow.wire.formats import codec_for

BLOCK, BLOCK_BYTES = 256, 2**21
"""The most items, and about the most bytes, that go to a file or come from it together."""

_ENTRY_BYTES = 200  # more than surrounds a request in a batch
_QUIET_TURNS = 6  # of the event loop: more than a branch of a row takes from one call to its next


class PendingRequest(Struct, frozen=True, array_like=True, gc=False):
    """A request for a batch, whose reply will be the saved call `key`. It may cost `worst`."""

    key: bytes
    body: bytes
    worst: float


class WaitingRow(Struct, frozen=True, array_like=True, gc=False):
    """A row that needs replies. `log` is its handle in the journal, and `parked` is empty if it waits in memory."""

    log: int
    parked: bytes
    wanted: tuple[PendingRequest, ...] = ()


class Spool:
    """A queue of which only a block at each end is in memory.

    The rest is in a file with no name in `folder`, since the system's own temporary folder may be in memory.
    """

    def __init__(self, folder: Path, work: JournalThread) -> None:
        self._folder, self._work = folder, work
        self._head: list[WaitingRow] = []
        self._tail: list[WaitingRow] = []
        self._tail_bytes = 0
        self._sizes: deque[int] = deque()  # of the blocks in the file
        self._file: IO[bytes] | None = None
        self._start = self._length = 0

    def __len__(self) -> int:
        return self._length

    async def put(self, waiter: WaitingRow) -> None:
        self._length += 1
        self._tail.append(waiter)
        self._tail_bytes += len(waiter.parked) + sum(len(each.body) for each in waiter.wanted)
        if len(self._tail) >= BLOCK or self._tail_bytes >= BLOCK_BYTES:
            block = _encode(self._take_tail())
            self._sizes.append(len(block))
            await self._work(self._write, block)

    async def take(self) -> list[WaitingRow]:
        """The next block."""
        if self._head:
            block, self._head = self._head, []
        elif self._sizes:
            block = _decode(await self._work(self._read, self._sizes.popleft(), not self._sizes))
        else:
            block = self._take_tail()
        self._length -= len(block)
        return block

    def put_back(self, rest: list[WaitingRow]) -> None:
        """Return the end of the block that was last taken."""
        self._head = rest
        self._length += len(rest)

    async def aclose(self) -> None:
        await self._work(self._close)

    def _take_tail(self) -> list[WaitingRow]:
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

    def __init__(self, folder: Path, work: JournalThread, wake: Callable[[int], None]) -> None:
        self._spool, self._wake = partial(Spool, folder, work), wake
        self.begun, self.new = self._spool(), self._spool()
        self.changed, self.has_ready = asyncio.Event(), asyncio.Event()
        self._parked: defaultdict[str, Spool] = defaultdict(self._spool)
        self._in_memory: defaultdict[str, list[int]] = defaultdict(list)
        self._ready: deque[Spool] = deque()

    async def queue(self, waiter: WaitingRow, *, begun: bool) -> None:
        await (self.begun if begun else self.new).put(waiter)

    async def assign(self, waiter: WaitingRow, batch: str) -> None:
        """Have a row wait for a batch, which takes any requests that it had queued."""
        if waiter.parked:
            await self._parked[batch].put(WaitingRow(waiter.log, waiter.parked))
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

    async def take_ready(self) -> list[WaitingRow]:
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

_decode = msgspec.msgpack.Decoder(list[WaitingRow]).decode


class BatchedModel(Struct, frozen=True):
    """The model whose requests go to `service`. `price` is its usual one, and is known if it `is_budgeted`."""

    model: RetryingModel
    service: BatchService
    price: Price | None
    is_budgeted: bool

    def takes(self, model: PaidModel, request: Request) -> bool:
        """Whether `request` is for this model, and may be sent in the service's format."""
        usual = self.model.endpoints[0].codec
        assert usual is not None
        return model.version == self.model.version and codec_for(usual, request) in (usual, self.service.codec)

    async def wanted(self, key: bytes, request: Request) -> PendingRequest:
        sent = await request_as_sent(self.model.endpoints[0], request)
        body = self.service.codec.encode(sent)
        if len(body) + _ENTRY_BYTES > self.service.most_bytes:
            raise ProviderError("the request is larger than a whole batch may be", code="request_too_large")
        return PendingRequest(
            key, body, self.price.worst(sent) * BATCH_SHARE if self.price and self.is_budgeted else 0.0
        )


class Round:
    """What passes between a running row and the executor. `failures` counts each request's, over all rounds.

    After its first round in this process, what a row replays is not counted, and while it is `catching_up` with where
    it was parked, its events are not reported again.
    """

    def __init__(self, batched: BatchedModel, failures: dict[bytes, int], *, is_first: bool) -> None:
        self.batched, self.failures, self.is_first = batched, failures, is_first
        self.catching_up, self.is_parked = not is_first, False
        self._calls: _BatchedCalls
        self._needs: dict[bytes, tuple[PendingRequest, str | None]] = {}
        self._busy = 0
        self._changed, self._answered = asyncio.Event(), asyncio.Event()

    @property
    def can_park(self) -> bool:
        """Whether running the row again would repeat no side effect, and would find the replies that it waits for."""
        return not (self._calls.has_side_effects or self.has_strayed)

    @property
    def has_strayed(self) -> bool:
        """Whether the row has not asked again for a reply that it ordered in an earlier round."""
        return self._calls.has_unused_replies()

    def saved_calls(self, identity: bytes, saved: dict[bytes, bytes], save: Save, role: Role) -> SavedCalls:
        self._calls = _BatchedCalls(self, identity, saved, save, role)
        return self._calls

    def notify(self, _: object = None) -> None:
        self._changed.set()

    async def needs(self, row: asyncio.Task[Any]) -> list[tuple[PendingRequest, str | None]]:
        """Wait until the row can only wait, and give its requests, each with the batch that it was last put in.

        There are none if it has ended. Its end must `notify`.
        """
        while not row.done():
            if self._needs and not self._busy:
                self._changed.clear()
                for _ in range(_QUIET_TURNS if self._calls.role.own_code else 0):
                    await asyncio.sleep(0)
                if not (self._changed.is_set() or row.done()):
                    return list(self._needs.values())
            else:
                self._changed.clear()
                await self._changed.wait()
        return []

    def park(self) -> None:
        """The row is about to be cancelled, and will run again."""
        self.is_parked = True

    def answer(self, saved: dict[bytes, bytes]) -> None:
        """Let a row that has waited in memory look for its replies in `saved`."""
        self._calls.learn({key: saved[key] for key in self._needs if key in saved})
        self._needs.clear()
        answered, self._answered = self._answered, asyncio.Event()
        answered.set()

    def go_live(self) -> None:
        self.catching_up = False

    async def wait_for(self, wanted: PendingRequest, batch: str | None) -> None:
        if self.is_parked:  # the row has caught its cancellation, and asks again
            raise asyncio.CancelledError
        self._needs[wanted.key] = wanted, batch
        self.notify()
        try:
            await self._answered.wait()
        finally:
            self._needs.pop(wanted.key, None)

    @contextmanager
    def busy(self) -> Iterator[None]:
        """A block that parking must not cut short, such as a tool or a direct call."""
        self._busy += 1
        try:
            yield
        finally:
            self._busy -= 1
            self.notify()


class _BatchedCalls(SavedCalls):
    """The pipeline's own calls to its model wait for a batch. Those inside tools and hooks go direct."""

    in_batches = True

    def __init__(self, this_round: Round, identity: bytes, saved: dict[bytes, bytes], save: Save, role: Role) -> None:
        super().__init__(identity, saved, save, replace(role, plain=False))
        self._round = this_round
        self._asked_for: set[bytes] = set()
        self.has_side_effects = False

    @property
    def muted(self) -> bool:
        return self._round.catching_up or self._round.is_parked

    def note_side_effect(self) -> None:
        self.has_side_effects = True

    def has_unused_replies(self) -> bool:
        unasked = (loaded(data) for key, data in self._saved.items() if key not in self._asked_for)
        return any(type(each) is Awaited or (type(each) is BatchResult and not each.seen) for each in unasked)

    def learn(self, saved: dict[bytes, bytes]) -> None:
        self._saved.update(saved)

    async def _answer(
        self, key: bytes, place: bytes, model: PaidModel, request: Request, listen: Listener | None
    ) -> Reply:
        this_round, batched = self._round, self._round.batched
        self._asked_for.add(key)
        is_batched = self._outer() is None and batched.takes(model, request)
        while is_batched and type(found := loaded(self._saved.get(key))) is not SavedReply:
            if type(found) is not BatchResult:
                this_round.go_live()
                self._note_miss(request)
                await this_round.wait_for(
                    await batched.wanted(key, request), found.batch if type(found) is Awaited else None
                )
                continue
            if not found.seen:
                this_round.go_live()
            this_round.notify()
            try:
                return await self._read(key, found, model, request, listen)
            except ProviderError as error:
                failures = this_round.failures[key] = this_round.failures.get(key, 0) + 1
                if error.disposition not in TRANSIENT or failures > batched.model.options.max_retries:
                    raise
                if listen is not None:
                    listen.retried(error, 0.0)
        with this_round.busy():
            return await super()._answer(key, place, model, request, listen)

    def _count_replayed(self, calls: tuple[Paid, ...]) -> None:
        super()._count_replayed(calls)
        if not self._round.is_first:
            self.counts.replayed -= len(calls)

    @contextmanager
    def _inside(self, place: bytes) -> Iterator[Inside]:
        with self._round.busy(), super()._inside(place) as inside:
            yield inside
