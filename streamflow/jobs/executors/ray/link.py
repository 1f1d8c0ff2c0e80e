"""The driver's line to one actor: orders go out and reports come back, one of each at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from time import monotonic
from typing import Any

import ray
from ray.exceptions import RayError

from streamflow.flow.tasks import cancel_all, finish
from streamflow.jobs.budget import JobBudget
from streamflow.jobs.executors.ray.account import Limiter, Teller
from streamflow.jobs.executors.ray.parcel import Parcel
from streamflow.jobs.executors.ray.protocol import Division, Orders, Report, Task, Terms, Thrown, decode_report, encode
from streamflow.jobs.executors.ray.sharing import Keys
from streamflow.jobs.executors.ray.worker import Worker
from streamflow.jobs.rows import Row

_CLOSE_SECONDS = 10.0


class Link:
    """`rows` are those in the worker's hands, by index, and `latest` is its last report once it has started."""

    def __init__(
        self, budget: JobBudget, limiters: Sequence[Limiter], hear: Callable[["Link", Report], Awaitable[None]]
    ) -> None:
        self.rows: dict[int, Row] = {}
        self.latest: Report | None = None
        self.heard_at = 0.0
        self._hear = hear
        self._teller = Teller(budget, limiters, self._grant)
        self._orders, self._due = Orders(), asyncio.Event()
        self._ending = False

    @property
    def room(self) -> int:
        return max(0, self.latest.wanted - len(self.rows)) if self.latest else 0

    def send(self, rows: list[Row]) -> None:
        tasks = self._orders.tasks
        for row in rows:
            self.rows[row.index], prompt = row, row.prompt
            tasks.append(Task(row.index, row.sample, prompt.turns, prompt.metadata, prompt.messages, prompt.system))
        self._due.set()

    def advise(self, division: Division) -> None:
        self._orders.division = division
        self._due.set()

    def drain(self) -> None:
        self._orders.draining = True
        self._due.set()

    async def serve(self, parcel: Parcel, terms: Terms, keys: Keys, cpus: int) -> None:
        """Run an actor until it is lost, which raises a `RayError`. Cancelling closes it, and hears its last report."""
        actor: Any = ray.remote(Worker).options(num_cpus=cpus, scheduling_strategy="SPREAD").remote()
        calls: list[asyncio.Task[None]] = []
        lost = False
        try:
            for piece in parcel.pieces():
                await actor.take.remote(piece)
            await self._receive(await actor.start.remote(terms, keys))
            calls += map(asyncio.create_task, (self._keep_listening(actor), self._keep_ordering(actor, terms)))
            done, _ = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        except RayError:
            lost = True
            raise
        finally:
            await finish(self._close(actor, calls, lost))

    async def _keep_ordering(self, actor: Any, terms: Terms) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            orders, self._orders = self._orders, Orders()
            pause = terms.pause(urgent=bool(orders.grants))
            await asyncio.gather(actor.obey.remote(encode(orders)), asyncio.sleep(pause))

    async def _keep_listening(self, actor: Any) -> None:
        while not self._ending:
            await self._receive(await actor.report.remote())

    async def _receive(self, message: bytes) -> None:
        report = self.latest = decode_report(message)
        self.heard_at = monotonic()
        self._teller.hear(report)
        await self._hear(self, report)

    async def _close(self, actor: Any, calls: list[asyncio.Task[None]], lost: bool) -> None:
        self._ending, accounted = True, False
        try:
            if self.latest is not None and not lost:
                with suppress(RayError, TimeoutError):
                    async with asyncio.timeout(_CLOSE_SECONDS):
                        last = actor.stop.remote()
                        # The report that is on its way holds answers that were paid for.
                        await asyncio.gather(*calls[:1], return_exceptions=True)
                        await self._receive(await last)
                        accounted = True
        finally:
            ray.kill(actor)  # one that is merely out of reach must not go on spending either
            await cancel_all(*calls)
            await self._teller.close(accounted=accounted)

    def _grant(self, number: int, refusal: Thrown | None) -> None:
        self._orders.grants[number] = refusal
        self._due.set()
