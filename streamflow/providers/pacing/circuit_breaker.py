"""Tells a bad endpoint from a bad row. An endpoint is judged by all rows, and by a tiny test request.

    UP        ->  SUSPECT    several requests in a row fail, or one times out while nothing is being answered
    SUSPECT   ->  UP         a request that was sent since is answered
    SUSPECT   ->  DOWN       three tests fail, or one is overdue. This also leads straight from UP, see `verdict`
    DOWN      ->  UP         a request that was sent since is answered
    SUSPECT   ->  HOPELESS   the test is answered, as one was before, and yet a long streak of rows has all failed
    HOPELESS  ->  UP         a row's request that was still in flight is answered, or five minutes have passed

Only an endpoint that is UP is sent rows, so an outage is probed with tests, and never with a prompt. No state cancels a
request. Tests are sent by `poll`, and so only while some call has a use for the endpoint.
"""

import math
from collections import deque
from collections.abc import Awaitable, Callable
from enum import Enum

from streamflow.errors import Disposition
from streamflow.flow import Backoff
from streamflow.flow.tasks import TaskSet, cancel_all, loop_clock
from streamflow.llm.errors import ProviderError
from streamflow.llm.usage import Account
from streamflow.wire.errors import may_be_blocked, timed_out

_SUSPECT_RUN = 3
_TEST_TRIES = 3
_BETWEEN_TESTS = Backoff(0.25, 4.0)
# A test is overdue after this, or twice the time of the latest answer. While tests hang, the wait for the next doubles.
_PATIENCE, _LONGEST_PATIENCE = 15.0, 120.0
# Rows in a streak. A timeout is billed in full, and so counts as several; a refusal is free, and counts as none.
_HOPELESS_STREAK, _TIMEOUT_WEIGHT = 48, 3
_HOPELESS_SECONDS = 300.0


class State(Enum):
    UP = "up"
    SUSPECT = "suspect"
    DOWN = "down"
    HOPELESS = "hopeless"


class CircuitBreaker:
    """One endpoint's `state`. Rows' requests are known by their `number`, counted from 1 in the order of sending.

    An answer is a reply, or an error that only a working API gives, such as a 400. `served_at` is when a row last got
    one, and `answered_at` when a row or a test did. `reached` says that an API has ever replied, if only with an error.
    While it is not up, `failing_since` is when the request that showed it was sent.
    """

    def __init__(self, send_test: Callable[[Account | None], Awaitable[object]], on_change: Callable[[], None]) -> None:
        self.state, self.is_up, self.reached = State.UP, True, False
        self.served_at = self.answered_at = self.failing_since = -math.inf
        self.last_error: ProviderError | None = None
        self._send_test, self._on_change, self._clock = send_test, on_change, loop_clock()
        self._run = self._last_served = self._failed_tests = 0
        self._latency = 0.0
        self._streak: deque[tuple[int, int]] = deque(maxlen=_HOPELESS_STREAK)  # each row's first request, and weight
        # Times of sending: of the latest request that was answered, that failed, and of the latest test.
        self._proven_at = self._disproven_at = self._tested_at = -math.inf
        self._doubted_at = self._bad_until = self._first_pass_at = self._due = -math.inf
        self._tests = TaskSet("streamflow test request")
        self._accounts: list[Account | None] = []  # the jobs that have polled since it was last up
        self._awaits_test = False
        self._test_error: Exception | None = None

    @property
    def streak(self) -> int:
        """How many rows have failed or been refused that started after every row that was answered."""
        return sum(number > self._last_served for number, _ in self._streak)

    @property
    def streak_weight(self) -> int:
        return sum(weight for number, weight in self._streak if number > self._last_served)

    @property
    def is_undecided(self) -> bool:
        """Whether a test is under way that may yet show that it never was down."""
        return self._awaits_test and self.state is not State.DOWN

    def served(self, number: int, sent_at: float, now: float) -> None:
        """A row's request was answered."""
        self.served_at = self.answered_at = now
        self.reached, self._run, self._latency = True, 0, now - sent_at
        if number > self._last_served:
            self._last_served = number
        if sent_at > self._proven_at:
            self._proven_at = sent_at
        if not self.is_up and (sent_at >= self._doubted_at or self.state is State.HOPELESS):
            self._enter(State.UP, now)

    def failed(self, error: ProviderError, number: int, sent_at: float, *, is_retry: bool, in_flight: int) -> None:
        """A row's request raised `error`, while `in_flight` others are out."""
        now = self._clock()
        if _is_answer(error):
            self.served(number, sent_at, now)
            return
        self._note(error)
        throttled = error.disposition is Disposition.THROTTLE
        if not is_retry:
            self._streak.append((number, 0 if throttled else _TIMEOUT_WEIGHT if timed_out(error) else 1))
        if throttled or error.code == "stale_connection":
            return
        self._run += 1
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
        """Send a test, at the cost of `account`, if one is due. Raises what kept the last from being sent."""
        if self._test_error is not None:
            error, self._test_error = self._test_error, None
            raise error
        now = self._clock()
        if not self.is_up and not any(account is each for each in self._accounts):
            if self._accounts:  # another job, which may follow a repair, gets a fresh look
                self._streak.clear()
                self.failing_since, self._failed_tests = now, 0
                self._enter(State.SUSPECT, now)
            self._accounts.append(account)
        if now < self._due:
            return
        if self.state is State.HOPELESS:
            self._enter(State.UP, now)
            return
        patience = max(2 * self._latency, _PATIENCE if account is None else min(_PATIENCE, account.stall_timeout))
        if self._proven_at >= self._tested_at:
            self._failed_tests = 0
        elif self._awaits_test and self.answered_at < self._tested_at:
            patience = max(patience, min(2 * (now - self._tested_at), _LONGEST_PATIENCE))
            self._enter(State.DOWN, now)
        self._tested_at, self._due, self._awaits_test = now, now + patience, True
        self._tests.start(self._test(account, now))

    async def close(self) -> None:
        await cancel_all(*self._tests.tasks)

    async def _test(self, account: Account | None, sent_at: float) -> None:
        failure, delay = None, 0.0
        try:
            await self._send_test(account)
        except ProviderError as error:
            failure = None if _is_answer(error) else error
        except Exception as error:  # such as a budget that is used up
            self._test_error, self._awaits_test = error, False
            self._on_change()
            return
        now = self._clock()
        if failure is None:
            self._passed(sent_at, now)
        elif self._proven_at < sent_at:
            delay = self._not_passed(failure, now)
        if sent_at == self._tested_at and self.state is not State.HOPELESS:
            self._awaits_test, self._due = False, now + delay
        self._on_change()

    def _passed(self, sent_at: float, now: float) -> None:
        self.reached, self.answered_at, self._run = True, now, 0
        self._proven_at = max(self._proven_at, sent_at)
        if self._first_pass_at <= self.served_at:
            self._first_pass_at = now
        if self.state in (State.SUSPECT, State.DOWN) and sent_at >= self._doubted_at:
            is_hopeless = self.streak_weight >= _HOPELESS_STREAK and self._disproven_at >= self._first_pass_at
            self._enter(State.HOPELESS if is_hopeless and self.state is State.SUSPECT else State.UP, now)

    def _not_passed(self, error: ProviderError, now: float) -> float:
        """Returns the seconds until the next test. One that was throttled shows nothing either way."""
        self._note(error)
        if error.disposition is Disposition.THROTTLE:
            return error.retry_after or _BETWEEN_TESTS.maximum
        self._failed_tests += 1
        if self._failed_tests < _TEST_TRIES:
            return error.retry_after or 0.0
        self._enter(State.DOWN, now)
        return max(_BETWEEN_TESTS.delay(self._failed_tests - _TEST_TRIES + 1), error.retry_after or 0.0)

    def _note(self, error: ProviderError) -> None:
        self.last_error = error
        self.reached |= error.status is not None and error.code != "bad_reply"

    def _enter(self, state: State, now: float) -> None:
        if self.state is State.DOWN:
            self._streak.clear()  # those rows met an outage
        if state is State.SUSPECT:
            self._doubted_at, self._due, self._awaits_test = now, now, False
        elif state is State.UP:
            self._bad_until = min(self._bad_until, now)
            self._accounts.clear()
        else:
            self._bad_until = math.inf
            if self.is_up:
                self._doubted_at = self.failing_since = self._tested_at
            if state is State.HOPELESS:
                self._due, self._awaits_test = now + _HOPELESS_SECONDS, False
        self.state, self.is_up = state, state is State.UP
        self._on_change()


def _is_answer(error: ProviderError) -> bool:
    return error.disposition in (Disposition.FAIL_ROW, Disposition.STOP_JOB) and not may_be_blocked(error)
