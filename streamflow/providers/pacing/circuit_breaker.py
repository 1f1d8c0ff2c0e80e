"""Tells a bad endpoint from a bad row. An endpoint is judged by all rows, and by a tiny test request.

    UP        ->  SUSPECT    several requests in a row fail, or one times out while nothing is being answered
    SUSPECT   ->  UP         a request that was sent since is answered
    SUSPECT   ->  DOWN       three tests fail, or one is overdue. This also leads straight from UP, see `verdict`
    DOWN      ->  UP         the same. If it only refused requests, it may have been full, and then any answer will do
    SUSPECT   ->  HOPELESS   the test is answered, as one was before, and yet a long streak of rows has all failed
    HOPELESS  ->  UP         a row's request that was still in flight is answered, or five minutes have passed

Only an endpoint that is UP is sent rows, so an outage is probed with tests, and never with a prompt. No state cancels a
request. Tests are sent by `poll`, and so only while some call has a use for the endpoint.
"""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable
from enum import Enum

from streamflow.errors import Disposition
from streamflow.flow import Backoff
from streamflow.flow.tasks import TaskSet, cancel_all, loop_clock
from streamflow.llm.errors import ProviderError
from streamflow.llm.usage import Account
from streamflow.wire.errors import is_refusal, may_be_blocked, timed_out

_SUSPECT_RUN = 3
_TEST_TRIES = 3
_BETWEEN_TESTS = Backoff(0.25, 4.0)
# A test is overdue after this, or twice the time of the latest answer. While tests hang, the wait for the next doubles.
_PATIENCE, _LONGEST_PATIENCE = 15.0, 120.0
# Rows in a streak. A timeout is billed in full, and so counts as several; a refusal is free, and counts as none.
_HOPELESS_STREAK, _TIMEOUT_WEIGHT = 48, 3
_HOPELESS_SECONDS = 300.0
_CROWD = 8  # so many rows that are all refused are not at fault


class State(Enum):
    UP = "up"
    SUSPECT = "suspect"
    DOWN = "down"
    HOPELESS = "hopeless"


class CircuitBreaker:
    """One endpoint's `state`. Rows' requests are known by their `number`, counted from 1 in the order of sending.

    An answer is a reply, or an error that only a working API gives, such as a 400. `served_at` is when a row last got
    one, and `answered_at` when a row or a test did. `reached` says that an API has ever replied, if only with an error.
    While it is not up, `failing_since` is when the request that showed it was sent. The latest round of tests ended at
    `examined_at`, and `blocks_tests` says whether a firewall or a wrong key was what failed it.
    """

    def __init__(self, send_test: Callable[[Account | None], Awaitable[object]], on_change: Callable[[], None]) -> None:
        self.state, self.is_up, self.reached = State.UP, True, False
        self.served_at = self.answered_at = self.failing_since = self.examined_at = self.timed_out_at = -math.inf
        self.blocks_tests = False
        self.last_error: ProviderError | None = None
        self._send_test, self._on_change, self._clock = send_test, on_change, loop_clock()
        self._run = self._last_served = self._failed_rounds = 0
        self._latency, self._patience = 0.0, _PATIENCE
        self._streak: deque[tuple[int, int]] = deque(maxlen=_HOPELESS_STREAK)  # each row's first request, and weight
        # Times of sending: of the latest request that was answered, and that failed.
        self._proven_at = self._disproven_at = -math.inf
        self._doubted_at = self._bad_until = self._first_pass_at = self._due = -math.inf
        self._tests = TaskSet("streamflow test request")
        self._accounts: list[Account | None] = []  # the jobs that have polled since it was last up
        self._is_testing = False
        self._fault: Exception | None = None

    @property
    def streak(self) -> int:
        """How many rows have failed or been refused that started after every row that was answered."""
        return sum(number > self._last_served for number, _ in self._streak)

    @property
    def streak_weight(self) -> int:
        return sum(weight for number, weight in self._streak if number > self._last_served)

    @property
    def refuses_all(self) -> bool:
        """Whether it turns a crowd of rows away. A test that passes then says nothing for it, nor against a row."""
        return self.last_error is not None and is_refusal(self.last_error) and self.streak >= _CROWD

    @property
    def is_undecided(self) -> bool:
        """Whether a test is under way that may yet show that it never was down."""
        return self._is_testing and self.state is not State.DOWN

    def served(self, number: int, sent_at: float, now: float) -> None:
        """A row's request was answered."""
        self.served_at = self.answered_at = now
        self.reached, self._run, self._latency = True, 0, now - sent_at
        if number > self._last_served:
            self._last_served = number
        if sent_at > self._proven_at:
            self._proven_at = sent_at
        if not self.is_up:
            was_full = self.last_error is not None and is_refusal(self.last_error)
            if was_full or sent_at >= self._doubted_at or self.state is State.HOPELESS:
                self._enter(State.UP, now)

    def failed(self, error: ProviderError, number: int, sent_at: float, *, is_retry: bool, in_flight: int) -> None:
        """A row's request raised `error`, while `in_flight` others are out."""
        now = self._clock()
        if _is_answer(error):
            self.served(number, sent_at, now)
            return
        self._note(error)
        if not is_retry:
            self._streak.append((number, 0 if is_refusal(error) else _TIMEOUT_WEIGHT if timed_out(error) else 1))
        elif timed_out(error) and self._streak and not in_flight:  # or one row at a time would time out for days
            first, weight = self._streak.pop()
            self._streak.append((first, weight + _TIMEOUT_WEIGHT))
        if error.disposition is Disposition.THROTTLE or error.code == "stale_connection":
            return
        self._run += 1
        if timed_out(error):
            self.timed_out_at = now
        self._disproven_at = max(self._disproven_at, sent_at)
        is_silent = timed_out(error) and self.answered_at < (sent_at + now) / 2
        # Failures come back sooner than answers, so a run of them means little while more requests are still out.
        if self.is_up and (is_silent or self._run >= max(_SUSPECT_RUN if self.reached else 2, in_flight)):
            self.failing_since = sent_at
            self._enter(State.SUSPECT, now)

    def verdict(self, sent_at: float, failed_at: float) -> bool | None:
        """Whether the endpoint worked when a request failed, which is then the row's own fault.

        It is None until a request that was sent after the failure has shown it. Call `poll` meanwhile.
        """
        if self._bad_until > sent_at:
            return False
        return True if self.is_up and self._proven_at >= failed_at else None

    def poll(self, account: Account | None) -> None:
        """Start a round of tests, at the cost of `account`, unless one is under way. Raises what broke off the last."""
        if (fault := self._fault) is not None:
            self._fault = None
            raise fault
        now = self._clock()
        if not self.is_up and not any(account is each for each in self._accounts):
            if self._accounts:  # another job, which may follow a repair, gets a fresh look
                self._streak.clear()
                self.failing_since = now
                self._enter(State.SUSPECT, now)
            self._accounts.append(account)
        if not self._is_testing and now >= self._due:
            if self.state is State.HOPELESS:
                self._enter(State.UP, now)
            else:
                self._is_testing = True
                self._tests.start(self._examine(account))

    async def close(self) -> None:
        await cancel_all(*self._tests.tasks)

    async def _examine(self, account: Account | None) -> None:
        """Test until the endpoint passes or is down. A test that is throttled shows nothing either way."""
        began, error = self._clock(), None
        patience = self._patience if account is None else min(self._patience, account.stall_timeout)
        for _ in range(1 if self.state is State.DOWN else _TEST_TRIES):
            await asyncio.sleep((error and error.retry_after) or 0.0)
            test = self._tests.start(self._test(account))
            await asyncio.wait([test], timeout=max(patience, 2 * self._latency))
            if not test.done():  # it is left to run, and may yet pass
                self._patience = min(2 * self._patience, _LONGEST_PATIENCE)
                break
            if (error := test.result()) is None or error.disposition is Disposition.THROTTLE:
                break
        now, wait = self._clock(), (error and error.retry_after) or 0.0
        if error is not None and error.disposition is Disposition.THROTTLE:
            self._due = now + (wait or _BETWEEN_TESTS.maximum)
        elif self._proven_at < began and (test.done() or self.served_at < began) and self._fault is None:
            self._failed_rounds += 1
            self._enter(State.DOWN, now)
            self._due = now + max(wait, _BETWEEN_TESTS.delay(self._failed_rounds))
        self._is_testing, self.examined_at = False, now
        self.blocks_tests = error is not None and may_be_blocked(error)
        self._on_change()

    async def _test(self, account: Account | None) -> ProviderError | None:
        sent_at = self._clock()
        try:
            await self._send_test(account)
        except ProviderError as error:
            if not _is_answer(error):
                self._note(error)
                return error
        except Exception as error:  # such as a budget that is used up
            self._fault = error
            return None
        now = self._clock()
        self.reached, self._run, self._proven_at = True, 0, max(self._proven_at, sent_at)
        if not self.refuses_all:
            self.answered_at = now
        if self._first_pass_at <= self.served_at:
            self._first_pass_at = now
        if self.state in (State.SUSPECT, State.DOWN) and sent_at >= self._doubted_at:
            is_hopeless = self.streak_weight >= _HOPELESS_STREAK and self._disproven_at >= self._first_pass_at
            self._enter(State.HOPELESS if is_hopeless and self.state is State.SUSPECT else State.UP, now)
        return None

    def _note(self, error: ProviderError) -> None:
        self.last_error = error
        self.reached |= error.status is not None and error.code != "bad_reply"

    def _enter(self, state: State, now: float) -> None:
        if self.state is State.DOWN:
            self._streak.clear()  # those rows met an outage
        if state is State.SUSPECT:
            self._doubted_at = self._due = now
        elif state is State.UP:
            self._bad_until, self._due = min(self._bad_until, now), now
            self._failed_rounds, self._patience = 0, _PATIENCE
            self._accounts.clear()
        else:
            self._bad_until = math.inf
            if self.is_up:
                self._doubted_at = self.failing_since = now
            if state is State.HOPELESS:
                self._due = now + _HOPELESS_SECONDS
        self.state, self.is_up = state, state is State.UP
        self._on_change()


def _is_answer(error: ProviderError) -> bool:
    return error.disposition in (Disposition.FAIL_ROW, Disposition.STOP_JOB) and not may_be_blocked(error)
