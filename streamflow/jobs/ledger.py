"""The job's account with its models: what has been spent, and what is left of the budget."""

import asyncio

from streamflow.flow import CancelToken
from streamflow.jobs.journal.writer import Journal
from streamflow.jobs.options import JobOptions
from streamflow.llm.errors import BudgetError
from streamflow.llm.usage import Usage


class Ledger:
    """An `Account` kept in the journal, so that the budget holds across kills."""

    def __init__(self, journal: Journal, options: JobOptions, draining: CancelToken) -> None:
        self.stall_timeout = options.stall_timeout
        self.concurrency = None if options.concurrency == "auto" else options.concurrency
        self.draining = draining
        self._budget = options.budget
        self._journal = journal
        self._spend = spend = journal.spend
        # Requests that a kill cut off may have been billed in full.
        spend.charged, spend.reserved = spend.charged + spend.reserved, 0.0
        self.remaining = None if options.budget is None else options.budget - spend.charged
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
        self._held += 1
        self._spend.reserved += usd
        try:
            await self._journal.commit()
        except BaseException:
            self.settle(usd, 0.0)
            raise

    def settle(self, reserved: float, spent: float) -> None:
        self._held -= 1
        self._spend.reserved = self._spend.reserved - reserved if self._held else 0.0  # rounding leaves no residue
        self._spend.charged += spent
        if self._budget is not None:
            self.remaining = self._budget - self._spend.charged
        self._settled.set()

    def record(self, usage: Usage) -> None:
        self._spend.usage += usage
        if self._budget is None and usage.cost_usd:
            self._spend.charged += usage.cost_usd

    async def _wait_for_room(self, usd: float) -> None:
        while self.remaining is not None and usd > self.remaining - self._spend.reserved:
            if usd > self.remaining:
                raise BudgetError(
                    f"the budget of ${self._budget:g} is used up (${self._spend.charged:.4f} spent, and the next "
                    f"request may cost ${usd:.4f}); raise --budget to go on"
                )
            self._settled.clear()
            await self._settled.wait()
