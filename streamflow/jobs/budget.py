"""What has been spent, and the reservations that keep it under a cap.

A `Budget` is the cap, and each job that draws on it has an account. Before a request is sent its worst cost is
reserved, and when it ends that is settled against what it did cost. `OldestFirst` decides which rows may ask at all.
"""

import asyncio
import math
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from itertools import takewhile
from operator import attrgetter
from pathlib import Path
from time import monotonic
from typing import Protocol

from msgspec import Struct

from streamflow.errors import ConfigError
from streamflow.flow import CancelToken
from streamflow.jobs.options import JobOptions
from streamflow.llm.errors import BudgetError
from streamflow.llm.usage import Meter, Usage, money

_AHEAD_SECONDS = 0.25  # how much spending is journalled before it happens
_AHEAD_SHARE = 0.02  # and the most of what is left, since a kill is charged it
_MOST_GROWTH = 4
# Until a row has ended nothing says how long rows are, so each is taken to cost this many times the dearest so far.
_CAUTION = 16
_IDLE_SECONDS = 1.0
_REVIEW_SECONDS = 0.05  # what other jobs on the budget need can change with no row of this one ending

_charged: Callable[["BudgetAccount"], float] = attrgetter("spend.charged")
_reserved: Callable[["BudgetAccount"], float] = attrgetter("spend.reserved")
_joining = threading.Lock()  # each job joins a budget from its own thread


class Spend(Struct):
    """A job's totals, as its journal keeps them.

    `charged` counts against a budget: what was billed, and the worst cost of requests whose fate is unknown. `reserved`
    is set aside for those in flight. Up to `ceiling`, which takes in both, requests go out with no commit first.
    """

    usage: Usage = Usage()
    charged: float = 0.0
    reserved: float = 0.0
    ceiling: float = 0.0

    @property
    def held(self) -> float:
        """The part of `charged` that no reply reported."""
        return max(0.0, round(self.charged - (self.usage.cost_usd or 0.0), 9))

    @property
    def at_worst(self) -> float:
        """What a run that left these totals is charged, since requests that a kill cut off may have been billed."""
        return max(self.charged + self.reserved, self.ceiling)


class Budget:
    """A hard cap in USD on several jobs together. Give the same one to each, as `budget=`.

    Its spend is the sum of the journals of the jobs that have been opened with it, and of those that followed them in
    earlier runs, so it holds across kills and edits.
    """

    def __init__(self, usd: float) -> None:
        if isinstance(usd, bool) or not isinstance(usd, int | float) or not usd > 0:
            raise ConfigError(f"a budget is a positive number of USD, not {usd!r}")
        self.usd = usd
        self._accounts: dict[Path | None, BudgetAccount] = {}  # by their journals, in the order opened
        self._unopened: dict[Path, float] = {}
        self._spent_unopened = 0.0
        self._waiters: deque[tuple[BudgetAccount, float, asyncio.Future[None]]] = deque()

    @property
    def spent(self) -> float:
        """USD that were billed, or are held for requests that were lost."""
        return sum(map(_charged, self._accounts.values()), self._spent_unopened)

    @property
    def remaining(self) -> float:
        return self.usd - self.spent

    @property
    def reserved(self) -> float:
        """USD that are set aside for requests in flight and for batches."""
        return sum(map(_reserved, self._accounts.values()))

    def _join(self, journal: Path | None, account: "BudgetAccount") -> None:
        with _joining:
            self._accounts = self._accounts | {journal: account}  # a new dict, since other jobs may be reading it
            if journal is not None and self._unopened.pop(journal, 0.0):
                self._spent_unopened = sum(self._unopened.values())

    def _counts(self, journal: Path) -> bool:
        return journal in self._accounts or journal in self._unopened

    def _count_unopened(self, journal: Path, usd: float) -> None:
        with _joining:
            if not self._counts(journal):
                self._unopened[journal] = usd
                self._spent_unopened += usd

    def _in_flight(self) -> tuple[float, float]:
        """What is reserved for requests in flight, and the most that may be.

        That is half of what batches leave, so that a kill, which is charged all that was reserved, cannot use it up.
        """
        reserved, free, share = 0.0, self.usd - self._spent_unopened, 1.0
        for account in self._accounts.values():
            free -= account.spend.charged + account.in_batches
            if account.requests:
                reserved += account.spend.reserved - account.in_batches
            if account.journalled:
                share = 0.5
        return reserved, free * share

    def _has_room(self, usd: float) -> bool:
        reserved, most = self._in_flight()
        return reserved + usd <= most if reserved else usd <= self.remaining - self.reserved

    def _try_reserve(self, account: "BudgetAccount", usd: float) -> bool:
        if granted := not self._waiters and self._has_room(usd):
            account._take(usd)
        return granted

    async def _reserve(self, account: "BudgetAccount", usd: float) -> None:
        answer = asyncio.get_running_loop().create_future()
        self._waiters.append((account, usd, answer))
        self._grant()
        try:
            await answer
        except asyncio.CancelledError:
            if not answer.cancelled() and answer.exception() is None:
                account.settle(usd, 0.0)
            self._grant()
            raise

    def _grant(self) -> None:
        """Answer the waiting reservations, in the order asked, as far as there is an answer yet."""
        while self._waiters:
            account, usd, answer = self._waiters[0]
            if answer.done():
                pass
            elif self._has_room(usd):
                account._take(usd)
                answer.set_result(None)
            elif usd > self.remaining:
                answer.set_exception(self._used_up(usd))
            else:
                return
            self._waiters.popleft()

    def _used_up(self, usd: float) -> BudgetError:
        held = sum(account.spend.held for account in self._accounts.values())
        lost = f", {money(held)} held for requests that were lost" if held else ""
        return BudgetError(
            f"the budget of ${self.usd:g} is used up ({money(self.spent - held)} billed{lost}, and the next request "
            f"may cost {money(usd)}); raise --budget to go on"
        )


class BudgetAccount:
    """An `Account` that adds up usage in `spend`, and keeps it within `budget` if there is one."""

    journalled = False

    def __init__(
        self,
        budget: Budget | float | None,
        spend: Spend,
        *,
        stall_timeout: float,
        draining: CancelToken,
        concurrency: int | None,
        journal: Path | None = None,
    ) -> None:
        """An account takes the place of an earlier one with the same `journal`, which is the same job opened before."""
        self.stall_timeout, self.draining, self.concurrency, self.spend = stall_timeout, draining, concurrency, spend
        self.capped = budget is not None
        self.requests = 0  # in flight
        self.waiting = 0  # requests that the budget holds back
        self.in_batches = 0.0  # the part of what is reserved that is for batches
        self._budget = budget if isinstance(budget, Budget) else Budget(budget or math.inf)
        self._budget._join(journal, self)

    @property
    def remaining(self) -> float | None:
        return self._budget.remaining if self.capped else None

    @property
    def unreserved(self) -> float:
        """USD that are neither spent nor set aside, which is infinite with no cap."""
        return self._budget.remaining - self._budget.reserved

    def has_requests_out(self) -> bool:
        """Whether any job on the same budget is waiting for a reply."""
        return self._budget.reserved > 0

    async def reserve(self, usd: float) -> None:
        """Reservations are granted in the order asked."""
        if not self._budget._try_reserve(self, usd):
            self.waiting += 1
            try:
                await self._budget._reserve(self, usd)
            finally:
                self.waiting -= 1

    def settle(self, reserved: float, spent: float) -> None:
        self.requests -= 1
        # With none in flight, rounding leaves no residue.
        self.spend.reserved = self.spend.reserved - reserved if self.requests else self.in_batches
        self.spend.charged += spent
        self._budget._grant()

    def record(self, usage: Usage) -> None:
        self.spend.usage += usage
        if not self.capped and usage.cost_usd:
            self.spend.charged += usage.cost_usd

    def _take(self, usd: float) -> None:
        self.requests += 1
        self.spend.reserved += usd


class JobBudget(BudgetAccount):
    """A job's account, which holds across kills: the journal covers each request's worst cost before it is sent.

    So that a request need not wait for a commit, the journal's `ceiling` is raised a little ahead of the spending.
    """

    journalled = True

    def __init__(
        self,
        options: JobOptions,
        spend: Spend,
        draining: CancelToken,
        save: Callable[[], Awaitable[None]],
        *,
        shared: Budget | None = None,
        journal: Path | None = None,
    ) -> None:
        """`save` returns once `spend`, as it then stands, is on disk."""
        spend.charged, spend.reserved, spend.ceiling = spend.at_worst, 0.0, 0.0
        fixed = None if options.concurrency == "auto" else options.concurrency
        super().__init__(
            shared or options.budget,
            spend,
            stall_timeout=options.stall_timeout,
            draining=draining,
            concurrency=fixed,
            journal=journal,
        )
        self._save = save
        self._batches = 0
        self._on_disk = self._ahead = 0.0
        self._resets = 0
        self._raised = (monotonic(), spend.charged)

    def opened_before(self) -> Iterator[Path]:
        """The journals of the jobs that were opened on the same budget before this one, the latest first."""
        accounts = self._budget._accounts
        earlier = takewhile(lambda journal: accounts[journal] is not self, accounts)
        return filter(None, reversed([*earlier]))

    def counts(self, journal: Path) -> bool:
        """Whether the spend in that journal counts against the same budget."""
        return self._budget._counts(journal)

    def count_unopened(self, journal: Path, spend: Spend) -> None:
        """Count the spend of another job against the same budget, until that job is opened itself."""
        self._budget._count_unopened(journal, spend.at_worst)

    async def reserve(self, usd: float) -> None:
        await super().reserve(usd)
        spend = self.spend
        needed = spend.charged + spend.reserved
        raised = needed + self._ahead / 2 > spend.ceiling and self._raise_ceiling(needed)
        if not raised and needed <= self._on_disk:
            return
        ceiling, resets = spend.ceiling, self._resets
        try:
            await self._save()
        except BaseException:
            self.settle(usd, 0.0)
            raise
        if resets == self._resets:
            self._on_disk = max(self._on_disk, ceiling)

    def hold_batch(self, usd: float) -> None:
        """Reserve a batch's worst cost at once, whatever room there is. It is for the caller to journal it."""
        self._batches += 1
        self.in_batches += usd
        self.spend.reserved += usd

    def reclaim_batch(self, usd: float) -> None:
        """Hold again a batch that an earlier run left out, and which was charged as lost when the job opened."""
        self.spend.charged -= usd
        self.hold_batch(usd)

    def settle_batch(self, reserved: float, spent: float) -> None:
        """Release what a batch held. With a cap, it is charged `spent`; its usage is for `record`."""
        self._batches -= 1
        self.in_batches = self.in_batches - reserved if self._batches else 0.0
        self.spend.reserved = self.spend.reserved - reserved if self.requests else self.in_batches
        self.spend.charged += spent if self.capped else 0.0
        self.drop_ceiling()
        self._budget._grant()

    def drop_ceiling(self) -> None:
        """Give back what was journalled ahead, so that the next run is not charged for it."""
        self.spend.ceiling = self._on_disk = 0.0
        self._resets += 1

    def _raise_ceiling(self, needed: float) -> bool:
        spend, now, (then, charged) = self.spend, monotonic(), self._raised
        ahead = max(0.0, spend.charged - charged) * min(_MOST_GROWTH, _AHEAD_SECONDS / max(now - then, 1e-6))
        others = self._budget.reserved - spend.reserved
        most = spend.charged + self.in_batches + self._budget._in_flight()[1] - others
        self._ahead = max(0.0, min(max(ahead, self._ahead / 2), most - needed, _AHEAD_SHARE * self._budget.remaining))
        if needed + self._ahead <= spend.ceiling:
            return False
        spend.ceiling, self._raised = needed + self._ahead, (now, spend.charged)
        return True


class BudgetState(Protocol):
    """What `OldestFirst` needs to know of a budget."""

    @property
    def remaining(self) -> float | None: ...

    @property
    def draining(self) -> CancelToken: ...

    def has_requests_out(self) -> bool: ...


class OldestFirst:
    """Spends a budget on finishing rows: a row may buy a reply only while the money left would finish older ones too.

    While the budget is ample no row waits. When it is not, younger rows wait before their next request, holding no
    connection, until older ones end. The oldest never waits for its own job, so the budget is spent to the end.
    """

    def __init__(self, funds: BudgetState) -> None:
        self._funds = funds
        self._rows: dict[Meter, asyncio.Future[None] | None] = {}  # with what wakes the row, if it is waiting
        self._ended = 0
        self._spent_on_ended = self._dearest = 0.0
        self._owed_elsewhere: Callable[[int], float] = lambda held_back: 0.0
        self._waiting = 0
        self._review: asyncio.Handle | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._last_turn = monotonic()

    @property
    def waiting(self) -> int:
        return self._waiting

    @property
    def row_cost(self) -> float:
        """What a whole row is expected to cost, with its judges."""
        return self._spent_on_ended / self._ended if self._ended else _CAUTION * self._dearest

    def defer_to(self, owed: Callable[[int], float]) -> None:
        """Leave `owed(n)` USD to later stages on the same budget, if `n` of the running rows are held back."""
        self._owed_elsewhere = owed

    def start(self, meter: Meter) -> None:
        self._rows[meter] = None

    def end(self, meter: Meter, *, whole: bool) -> None:
        """Forget a row. Only one that ran to its end, and cost something, tells what rows cost."""
        del self._rows[meter]
        if whole and (cost := _cost(meter)):
            self._ended += 1
            self._spent_on_ended += cost
        if self._waiting:
            self._review_soon()

    def count_judging(self, meter: Meter) -> None:
        self._spent_on_ended += _cost(meter)

    async def wait_for_turn(self, meter: Meter) -> None:
        """Return when this row may send a request. A drain ends the wait, which loses nothing: its calls are saved."""
        if not self._ended:
            self._dearest = max(self._dearest, _cost(meter))
        if meter in self._rows and len(self._rows) * self.row_cost + self._owed_elsewhere(0) > self._remaining():
            turn = self._rows[meter] = self._rows[meter] or asyncio.get_running_loop().create_future()
            self._waiting += 1
            self._review_soon()
            try:
                with self._funds.draining.scope():
                    await asyncio.shield(turn)  # which the row's other requests may share
            finally:
                self._waiting -= 1
        self._last_turn = monotonic()

    def _remaining(self) -> float:
        return self._funds.remaining or 0.0

    def _review_soon(self) -> None:
        if self._review is None:
            self._review = asyncio.get_running_loop().call_soon(self._wake_affordable)

    def _wake_affordable(self) -> None:
        self._review = None
        owed, row_cost = self._owed_elsewhere(len(self._rows)), self.row_cost
        onward = self._owed_elsewhere(len(self._rows) - 1) - owed  # what one row's output will cost them
        left = self._remaining() - owed
        for place, meter in enumerate(self._rows):
            left -= max(0.0, row_cost - _cost(meter)) + onward
            if left < 0 and (place or owed):
                break
            self._wake(meter)
        if self._waiting and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_REVIEW_SECONDS, self._end_idleness)

    def _end_idleness(self) -> None:
        """An older row may be waiting for a younger one, as at a lock in the user's code. Then the younger goes on."""
        self._timer = None
        if monotonic() - self._last_turn > _IDLE_SECONDS and not self._funds.has_requests_out():
            self._wake(next((meter for meter, turn in self._rows.items() if turn is not None), None))
        self._wake_affordable()

    def _wake(self, meter: Meter | None) -> None:
        if meter is not None and (turn := self._rows[meter]) is not None:
            self._rows[meter] = None
            turn.set_result(None)


def _cost(meter: Meter) -> float:
    return (meter.usage and meter.usage.cost_usd) or 0.0
