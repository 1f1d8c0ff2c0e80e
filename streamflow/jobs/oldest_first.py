"""Spends a budget on finishing rows: a row may buy a reply only while the money left would finish older ones too."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from streamflow.flow import CancelToken
from streamflow.llm.usage import Meter

# Until a row has ended nothing says how long rows are, so each is taken to cost this many times the dearest so far.
_CAUTION = 16
_IDLE_SECONDS = 1.0
_REVIEW_SECONDS = 0.05  # what other jobs on the budget need can change with no row of this one ending


class Funds(Protocol):
    """What `OldestFirst` needs to know of a budget."""

    @property
    def remaining(self) -> float | None: ...

    @property
    def draining(self) -> CancelToken: ...

    def has_requests_out(self) -> bool: ...


class OldestFirst:
    """Knows the rows that are running, in the order that they started, and what a whole row costs on average.

    While the budget is ample no row waits. When it is not, younger rows wait before their next request, holding no
    connection, until older ones end. The oldest never waits for its own job, so the budget is spent to the end.
    """

    def __init__(self, funds: Funds) -> None:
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
