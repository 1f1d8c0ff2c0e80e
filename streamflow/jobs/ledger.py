"""A job's account with its models."""

from streamflow.flow import CancelToken
from streamflow.jobs.budget import Budget
from streamflow.jobs.journal.writer import Journal
from streamflow.jobs.options import JobOptions


class Ledger(Budget):
    """A budget whose reservations are journalled before their requests are sent, so that it holds across kills."""

    def __init__(self, journal: Journal, options: JobOptions, draining: CancelToken) -> None:
        self._journal, spend = journal, journal.spend
        # Requests that a kill cut off may have been billed in full.
        spend.charged, spend.reserved = spend.charged + spend.reserved, 0.0
        fixed = None if options.concurrency == "auto" else options.concurrency
        super().__init__(
            options.budget, spend, stall_timeout=options.stall_timeout, draining=draining, concurrency=fixed
        )

    async def reserve(self, usd: float) -> None:
        await super().reserve(usd)
        try:
            await self._journal.commit()
        except BaseException:
            self.settle(usd, 0.0)
            raise
