"""Learns an unannounced rate limit from the provider's refusals.

A provider refuses when its allowance is empty, so what it accepted between two episodes of refusals, over the time
between them, is its rate. Requests are paced just under that, and then ever faster until the next episode; the more
often the estimate is confirmed, the slower the climb.
"""

import math

from streamflow.flow import Backoff, RateLimiter

_MARGIN = 0.97
_LOWEST_RATE = 0.2
_BLIND_RATE = 8.0
_FEWEST_ACCEPTED = 10
_AGREEMENT = 1.4
_STILL_RISING = 1.08
# The seconds in which the pace about doubles.
_QUICKEST_CLIMB = 2.0
_SLOWEST_CLIMB = 64.0
_FREE_AT = 16  # times the estimate
_BURST_SECONDS = 0.05
_TICK = 0.05
_SOLID = 3  # refusals in one episode
# Refusals that go on however slowly we send are about something else, such as a gateway's busy upstream.
_FUTILE_EPISODES = 5
_BRIEF_EPISODE = 20  # requests
_MOST_TOLERATED = 0.5
_TOLERATED_RUN = 12
_HOLD = Backoff(0.25, 4.0)


class Throttle:
    """Requests are known by their `number`, counted from 1. Call `tick` before sending one, when it is `due`.

    `limiter` is None until there is a reason to pace.
    """

    def __init__(self) -> None:
        self.limiter: RateLimiter | None = None
        self.due = -math.inf
        self._recent = self._earlier = (-math.inf, 0)
        self._estimate = self._former_estimate = _BLIND_RATE
        self._climb = self._former_climb = _QUICKEST_CLIMB
        self._measured_from = self._episode_at = self._resumed_at = 0.0
        self._shortest_span = 0.0
        self._last_sent = self._accepted = self._newly_accepted = self._refusals = self._blind_episodes = 0
        self._total = self._futile = 0
        self._futile_from = (0, 0, 0.0)
        self._tolerated = self._excess = 0.0
        self._last_refused = 0

    def tick(self, now: float, sent: int) -> None:
        if self.limiter is None:
            self._earlier = self._recent if now - self._recent[0] < 2 else (now, sent)
            self._recent, self.due = (now, sent), now + 1
            return
        self.due = now + _TICK
        growth = self._growth(now)
        if growth > _FREE_AT and not self.limiter.waiting:
            self.limiter = None
            self._recent = self._earlier = (now, sent)
        else:
            self._pace(self.limiter, self._estimate * growth)

    def refused(self, number: int, sent: int, now: float, retry_after: float | None) -> float:
        """Note that request `number` of `sent` was refused. Returns the seconds for which nothing should be sent."""
        self._total += 1
        if number > self._last_sent and (self._is_tolerated(number) or not self._begin_episode(sent, now)):
            return 0.0
        # The refusals of one burst come in one by one, and each revises what is concluded from it.
        self._refusals += 1
        self._accepted -= 1
        self._newly_accepted -= 1
        hold = (retry_after or 0.0) if self._refusals >= _SOLID else 0.0
        if self._newly_accepted <= 0:
            self._estimate, self._climb = self._former_estimate, self._former_climb
            hold = retry_after or _HOLD.delay(self._blind_episodes + 1)
        else:
            span = max(self._episode_at - self._measured_from, self._shortest_span)
            self._estimate = max(self._accepted / span, _LOWEST_RATE)
            self._climb = self._next_climb(self._estimate / self._former_estimate)
        self._resumed_at = max(self._resumed_at, now + hold)
        self.limiter = self.limiter or RateLimiter(self._estimate)
        self._pace(self.limiter, self._estimate * _MARGIN)
        self.due = now
        return hold

    def _begin_episode(self, sent: int, now: float) -> bool:
        if self.limiter is None:
            self._measured_from, self._last_sent = self._earlier
            self._accepted = self._futile = self._blind_episodes = 0
            self._shortest_span = 1.0  # the allowance was full, and most hold a second's worth at least
        else:
            if self._is_futile(sent, now):
                return False
            self._blind_episodes = self._blind_episodes + 1 if self._newly_accepted <= 0 else 0
            if self._accepted >= _FEWEST_ACCEPTED or self._shortest_span == 1.0:
                self._measured_from, self._accepted = self._episode_at, 0
            self._shortest_span = _TICK
        self._newly_accepted = sent - self._last_sent
        self._accepted += self._newly_accepted
        self._last_sent, self._refusals, self._episode_at = sent, 0, now
        self._former_estimate, self._former_climb = self._estimate, self._climb
        return True

    def _is_futile(self, sent: int, now: float) -> bool:
        """Whether episodes keep coming while the pace is below the estimate. If so, tolerate that share of refusals."""
        if self._growth(now) > _STILL_RISING and sent - self._last_sent > _BRIEF_EPISODE:
            self._futile = max(0, self._futile - 2)
            self._tolerated /= 2
        elif self._newly_accepted > 0:
            if not self._futile:
                self._futile_from = (self._total, sent, self._estimate)
            self._futile += 1
        if self._futile <= _FUTILE_EPISODES:
            return False
        refused, since, estimate = self._futile_from
        self._estimate = max(self._estimate, estimate)
        self._tolerated = min(2 * (self._total - refused) / (sent - since), _MOST_TOLERATED)
        self._futile, self._excess = 0, 0.0
        self._climb, self._resumed_at = _QUICKEST_CLIMB, now - _QUICKEST_CLIMB
        return True

    def _is_tolerated(self, number: int) -> bool:
        if self._tolerated * _SLOWEST_CLIMB * self._estimate < 1:
            return False
        self._excess = max(0.0, self._excess - self._tolerated * max(0, number - self._last_refused)) + 1
        self._last_refused = max(number, self._last_refused)
        return self._excess <= _TOLERATED_RUN

    def _next_climb(self, change: float) -> float:
        if not 1 / _AGREEMENT < change < _AGREEMENT:
            return _QUICKEST_CLIMB
        return self._former_climb if change > _STILL_RISING else min(self._former_climb * 2, _SLOWEST_CLIMB)

    def _growth(self, now: float) -> float:
        progress = max(0.0, now - self._resumed_at) / self._climb
        return _MARGIN + progress / 2 + progress**3

    @staticmethod
    def _pace(limiter: RateLimiter, rate: float) -> None:
        limiter.burst = max(1.0, rate * _BURST_SECONDS)
        limiter.rate = rate
