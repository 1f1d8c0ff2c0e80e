"""The rows that the stage holds. They wait in the journal, and only their ids are in memory."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from functools import partial

from streamflow.flow import Channel, Flow
from streamflow.jobs.executors.batch_api.outstanding import Outstanding
from streamflow.jobs.executors.batch_api.patience import TICK_SECONDS
from streamflow.jobs.executors.batch_api.saved import CHUNK, Entry, Pause, Table
from streamflow.jobs.executors.batch_api.steps import Stepper
from streamflow.jobs.rows import Outcome, Row

MOST_ROWS = 200_000
"""Rows that are under way at once."""
_MOST_FINISHED = 16
# Rows wait this long for company, if more may follow.
_LINGER_SECONDS = 2.0


class Backlog:
    """Each row is `waiting` for a batch, out in one, or ready to read its result. `outcomes` closes after the last."""

    def __init__(self, stepper: Stepper) -> None:
        self._setup, self.stepper = stepper.setup, stepper
        self.outcomes: Channel[Outcome] = Channel(_MOST_FINISHED)
        self.waiting: deque[int] = deque()
        self._ready: deque[int] = deque()
        self._news = asyncio.Event()
        self._held = self._advancing = 0
        self._more = True
        self._grew_at = time.monotonic()

    @property
    def is_still(self) -> bool:
        """Whether no row is about to join those that wait."""
        if self._advancing or not self._more:
            return not self._advancing
        enough = self._setup.target_covered()
        calm = time.monotonic() - self._grew_at
        return calm >= (3 * TICK_SECONDS if enough else _LINGER_SECONDS) and not self.stepper.scope.in_flight

    def put(self, ready: list[int], waiting: list[int]) -> None:
        """Take rows back from a batch. Those that must be sent again go first."""
        self._ready += ready
        self._advancing += len(ready)
        self.waiting.extendleft(reversed(waiting))
        self._news.set()

    async def _finish(self, outcome: Outcome) -> None:
        await self.outcomes.send(outcome)
        self._held -= 1
        self._close_if_done()

    async def take_in(self, chunks: Flow[list[Row]], table: Table) -> None:
        await chunks.map(partial(self._take_in, table)).drain()
        self._more = False
        self._close_if_done()

    async def keep_advancing(self, out: Outstanding) -> None:
        """Have the ready rows read their results and run their tools, several at once and in any order."""
        moved = Flow(self._ready_entries(out)).map(self.advance, concurrency=self.stepper.width, ordered=False)
        async with moved.batch(CHUNK, timeout=TICK_SECONDS / 2).open() as chunks:
            async for chunk in chunks:
                if pauses := list(filter(None, chunk)):
                    await self._setup.journal.work(out.table.pause, pauses)
                    self.waiting += (pause.id for pause in pauses)
                self._advancing -= len(chunk)

    async def advance(self, entry: Entry) -> Pause | None:
        """Run a row until it needs a reply, or else to its end, and then pass on its outcome."""
        moved = await self.stepper.step(entry)
        if not isinstance(moved, Outcome):
            return moved
        await self._finish(moved)
        return None

    async def _take_in(self, table: Table, chunk: list[Row]) -> None:
        setup = self._setup
        while self._held >= MOST_ROWS:  # noqa: ASYNC110
            await asyncio.sleep(TICK_SECONDS)
        # Counted first, since a batch may hand a row back as soon as it is claimed.
        self._held += len(chunk)
        asking = [row for row in chunk if needs_model(row)]
        claims = await setup.journal.work(table.claim, asking, setup.pipeline.reads_metadata)
        self.put([claim[0] for claim in claims if claim and claim[1] == "ready"], [])
        self.waiting += (claim[0] for claim in claims if claim and claim[1] == "waiting")
        added = await setup.journal.work(table.add, [row for row, had in zip(asking, claims, strict=True) if not had])
        self.waiting += added
        self._grew_at = time.monotonic()
        for row in chunk:
            if not needs_model(row):
                await self._finish(await self.stepper.runner.run(row))

    async def _ready_entries(self, out: Outstanding) -> AsyncIterator[Entry]:
        while True:
            while self._ready:
                for entry in await out.load(self._ready):
                    yield entry
            self._news.clear()
            await self._news.wait()

    def _close_if_done(self) -> None:
        if not (self._more or self._held):
            self.outcomes.close()


def needs_model(row: Row) -> bool:
    return row.prompt.error is None and row.saved_record is None
