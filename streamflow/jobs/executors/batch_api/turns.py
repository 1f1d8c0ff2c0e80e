"""One row between two batches: it runs from the top on its saved calls, until it ends or needs replies."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from streamflow.jobs.executors.batch_api.backlog import Wanted
from streamflow.llm.errors import ProviderError
from streamflow.llm.model import Listener, Reply, Request
from streamflow.llm.replay import TRANSIENT, Inside, PaidModel, Role, Save, SavedCalls
from streamflow.llm.saved_calls import Awaited, BatchResult, Paid, SavedReply, loaded
from streamflow.providers.batches import BatchService, request_as_sent
from streamflow.providers.prices import BATCH_SHARE, Price
from streamflow.providers.retrying_model import RetryingModel
from streamflow.wire.formats import codec_for

_ENTRY_BYTES = 200  # more than surrounds a request in a batch
_QUIET_TURNS = 6  # of the event loop: more than a branch of a row takes from one call to its next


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

    async def wanted(self, key: bytes, request: Request) -> Wanted:
        sent = await request_as_sent(self.model.endpoints[0], request)
        body = self.service.codec.encode(sent)
        if len(body) + _ENTRY_BYTES > self.service.most_bytes:
            raise ProviderError("the request is larger than a whole batch may be", code="request_too_large")
        return Wanted(key, body, self.price.worst(sent) * BATCH_SHARE if self.price and self.is_budgeted else 0.0)


class Turn:
    """What passes between a running row and the executor. `failures` counts each request's, over all rounds.

    After its first turn in this process, what a row replays is not counted, and while it is `catching_up` with where it
    was parked, its events are not reported again.
    """

    def __init__(self, batched: BatchedModel, failures: dict[bytes, int], *, is_first: bool) -> None:
        self.batched, self.failures, self.is_first = batched, failures, is_first
        self.catching_up, self.is_parked = not is_first, False
        self._calls: _BatchedCalls
        self._needs: dict[bytes, tuple[Wanted, str | None]] = {}
        self._busy = 0
        self._news, self._answered = asyncio.Event(), asyncio.Event()

    @property
    def can_park(self) -> bool:
        """Whether running the row again would repeat no side effect, and would find the replies that it waits for."""
        return self._calls.is_repeatable()

    def saved_calls(self, identity: bytes, saved: dict[bytes, bytes], save: Save, role: Role) -> SavedCalls:
        self._calls = _BatchedCalls(self, identity, saved, save, role)
        return self._calls

    def notify(self, _: object = None) -> None:
        self._news.set()

    async def needs(self, row: asyncio.Task[Any]) -> list[tuple[Wanted, str | None]]:
        """Wait until the row can only wait, and give its requests, each with the batch that it was last put in.

        There are none if it has ended. Its end must `notify`.
        """
        while not row.done():
            if self._needs and not self._busy:
                self._news.clear()
                for _ in range(_QUIET_TURNS if self._calls.role.own_code else 0):
                    await asyncio.sleep(0)
                if not (self._news.is_set() or row.done()):
                    return list(self._needs.values())
            else:
                self._news.clear()
                await self._news.wait()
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

    async def wait_for(self, wanted: Wanted, batch: str | None) -> None:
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

    def __init__(self, turn: Turn, identity: bytes, saved: dict[bytes, bytes], save: Save, role: Role) -> None:
        super().__init__(identity, saved, save, replace(role, plain=False))
        self._turn = turn
        self._asked_for: set[bytes] = set()
        self._has_side_effects = False

    @property
    def muted(self) -> bool:
        return self._turn.catching_up or self._turn.is_parked

    def note_side_effect(self) -> None:
        self._has_side_effects = True

    def is_repeatable(self) -> bool:
        unasked = (loaded(data) for key, data in self._saved.items() if key not in self._asked_for)
        wasted = (type(each) is Awaited or (type(each) is BatchResult and not each.seen) for each in unasked)
        return not (self._has_side_effects or any(wasted))

    def learn(self, saved: dict[bytes, bytes]) -> None:
        self._saved.update(saved)

    async def _answer(
        self, key: bytes, place: bytes, model: PaidModel, request: Request, listen: Listener | None
    ) -> Reply:
        turn, batched = self._turn, self._turn.batched
        self._asked_for.add(key)
        is_batched = self._outer() is None and batched.takes(model, request)
        while is_batched and type(found := loaded(self._saved.get(key))) is not SavedReply:
            if type(found) is not BatchResult:
                turn.go_live()
                self._note_miss(request)
                await turn.wait_for(await batched.wanted(key, request), found.batch if type(found) is Awaited else None)
                continue
            if not found.seen:
                turn.go_live()
            turn.notify()
            try:
                return await self._read(key, found, model, request, listen)
            except ProviderError as error:
                failures = turn.failures[key] = turn.failures.get(key, 0) + 1
                if error.disposition not in TRANSIENT or failures > batched.model.options.max_retries:
                    raise
                if listen is not None:
                    listen.retried(error, 0.0)
        with turn.busy():
            return await super()._answer(key, place, model, request, listen)

    def _count_replayed(self, calls: tuple[Paid, ...]) -> None:
        super()._count_replayed(calls)
        if not self._turn.is_first:
            self.counts.replayed -= len(calls)

    @contextmanager
    def _inside(self, place: bytes) -> Iterator[Inside]:
        with self._turn.busy(), super()._inside(place) as inside:
            yield inside
