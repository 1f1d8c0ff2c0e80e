"""What has been spent, and the reservations that keep it under a cap."""

import asyncio
from collections.abc import Awaitable, Callable

from msgspec import Struct

from streamflow.flow import CancelToken
from streamflow.jobs.options import JobOptions
from streamflow.llm.errors import BudgetError
from streamflow.llm.usage import Usage


class Spend(Struct):
    """`charged` counts against a budget. `reserved` is set aside for requests whose cost is not known yet."""

    usage: Usage = Usage()
    charged: float = 0.0
    reserved: float = 0.0


class Budget:
    """An `Account` that keeps `spend` under `cap`, if there is one. `waiting` requests are held back by it."""

    def __init__(
        self, cap: float | None, spend: Spend, *, stall_timeout: float, draining: CancelToken, concurrency: int | None
    ) -> None:
        self.stall_timeout, self.draining, self.concurrency = stall_timeout, draining, concurrency
        self.spend, self._cap = spend, cap
        self.remaining = None if cap is None else cap - spend.charged
        self.waiting = 0
        self._held = 0
        self._queue = asyncio.Lock()
        self._settled = asyncio.Event()

    async def reserve(self, usd: float) -> None:
        """Reservations are granted in the order asked."""
        self.waiting += 1
        try:
            async with self._queue:
                await self._wait_for_room(usd)
        finally:
            self.waiting -= 1
        self.hold(usd)

    def hold(self, usd: float) -> None:
        """Reserve at once, whatever room there is. It is for the caller to journal it."""
        self._held += 1
        self.spend.reserved += usd

    def settle(self, reserved: float, spent: float) -> None:
        self._held -= 1
        self.spend.reserved = self.spend.reserved - reserved if self._held else 0.0  # rounding leaves no residue
        self.spend.charged += spent
        if self._cap is not None:
            self.remaining = self._cap - self.spend.charged
        self._settled.set()

    def record(self, usage: Usage) -> None:
        self.spend.usage += usage
        if self._cap is None and usage.cost_usd:
            self.spend.charged += usage.cost_usd

    async def _wait_for_room(self, usd: float) -> None:
        while self.remaining is not None and usd > self.remaining - self.spend.reserved:
            if usd > self.remaining:
                raise BudgetError(
                    f"the budget of ${self._cap:g} is used up (${self.spend.charged:.4f} spent, and the next "
                    f"request may cost ${usd:.4f}); raise --budget to go on"
                )
            self._settled.clear()
            await self._settled.wait()


class JobBudget(Budget):
    """A job's account. `save` journals each reservation before its request is sent, so the cap holds across kills."""

    def __init__(
        self, options: JobOptions, spend: Spend, draining: CancelToken, save: Callable[[], Awaitable[None]]
    ) -> None:
        # Requests that a kill cut off may have been billed in full.
        spend.charged, spend.reserved = spend.charged + spend.reserved, 0.0
        fixed = None if options.concurrency == "auto" else options.concurrency
        super().__init__(
            options.budget, spend, stall_timeout=options.stall_timeout, draining=draining, concurrency=fixed
        )
        self._save = save

    async def reserve(self, usd: float) -> None:
        await super().reserve(usd)
        try:
            await self._save()
        except BaseException:
            self.settle(usd, 0.0)
            raise
