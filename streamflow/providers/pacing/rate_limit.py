"""A provider's rate limit, as its headers announce it or else as its refusals show it.

A provider refuses when its allowance is empty, so what it accepted between two episodes of refusals, over the time
between them, is its rate. Requests are paced just under that, and then ever faster until the next episode; the more
often the estimate is confirmed, the slower the climb.

A limit that allows next to no burst saves up nothing, so what it accepted says little. It refuses as soon as the pace
passes its rate, and so the estimate is the pace that met the refusal. The refused request was only a little early,
so the next goes without waiting a whole turn. The climb slows until about one request in thirty is refused.
"""

import math
import time
from collections.abc import Mapping
from datetime import datetime

from msgspec import Struct

from streamflow.flow import Backoff, RateLimiter
from streamflow.wire.errors import duration

_MARGIN = 0.97
_LOWEST_RATE = 0.05
_FIRST_GUESS = 8.0
# A measurement that has seen less confirms nothing, and goes on through the next episode.
_FEWEST_ACCEPTED, _SHORTEST_SPAN = 10, 0.3
_PRIOR = 3  # the former estimate weighs as much as this many accepted requests
_AGREEMENT = 1.4
_CLEARLY_MORE = 1.08
_QUICKEST_CLIMB, _SLOWEST_CLIMB = 1.5, 64.0  # seconds in which the pace rises to 2.5 times the estimate
_FEWEST_IN_CLIMB = 12  # requests; at a low rate a climb takes longer, or the very next would overshoot
_FREE_AT = 16  # times the estimate
_TICK = 0.05
_SOLID = 3  # refusals in one episode, from which Retry-After holds back every request and not just the refused one
_HOLD = Backoff(0.25, 4.0)

# An unpaced endpoint may refuse this share of requests, and this many at once, before that is taken for a limit.
_STRAY_SHARE, _STRAY_RUN = 0.02, 2

_SMALL_BURST = 4  # requests
_SEARCH_DOUBLING = 0.25  # seconds, while the rate of a limit with no burst is first sought
_STEP_BACK, _SOON_AGAIN = 0.9, 3  # the step follows two refusals, each after so few requests
_TURN_REGAINED = 0.85  # of the wait that would follow a near miss
_MOST_HALVINGS = 3
_FEWEST_IN_EVEN_CLIMB, _MOST_IN_EVEN_CLIMB = 150, 450  # requests

_FUTILE_EPISODES = 4
_BRIEF_EPISODE = 20  # requests
_MOST_TOLERATED = 0.5
_TOLERATED_RUN = 12
_SPELLINGS = ("x-ratelimit-{part}-{unit}", "anthropic-ratelimit-{unit}-{part}")
# Kept in hand, since requests do not reach the provider in just the order and at just the times that they left.
_SPARE_SECONDS = 0.02


class _Episode(Struct):
    """The refusals of requests `first` to `last`. They come in one by one, and each revises the counts.

    `accepted` counts from the time `since`, and `newly_accepted` from `first`. `blind` episodes in a row before this
    one accepted nothing, and the last had `formerly_accepted`. `rate` is the pace that met the refusal, if any.
    `is_even` says that the limit was found to allow no burst.
    """

    at: float
    first: int
    last: int
    since: float
    accepted: int
    newly_accepted: int
    former_estimate: float
    former_climb: float
    rate: float | None = None
    blind: int = 0
    formerly_accepted: int = 0
    refusals: int = 0
    is_even: bool = False

    @property
    def shows_no_burst(self) -> bool:
        return self.rate is None and 0 < self.accepted <= min(_SMALL_BURST, self.refusals / 2)

    @property
    def is_scant(self) -> bool:
        return self.accepted < _FEWEST_ACCEPTED or self.at - self.since < _SHORTEST_SPAN

    @property
    def is_near_miss(self) -> bool:
        """Whether one request came a little early for a limit with no burst, which will therefore soon take another."""
        return self.is_even and self.refusals == 1 and self.newly_accepted > _SOON_AGAIN

    @property
    def is_too_fast(self) -> bool:
        """Whether refusals keep coming soon. Once may be chance, as when the network holds a request up."""
        return max(self.newly_accepted, self.formerly_accepted) <= _SOON_AGAIN

    def estimate(self) -> float:
        if self.newly_accepted <= 0:
            # With no burst, refusals in a row keep coming only at over twice the rate. More than a few are an outage.
            is_halved = self.is_even and self.is_too_fast and self.blind <= _MOST_HALVINGS
            return self.former_estimate / (2 if is_halved else 1)
        if self.shows_no_burst:
            return _FIRST_GUESS
        if self.is_even and self.rate is not None:
            return max(_LOWEST_RATE, self.rate * (_STEP_BACK if self.is_too_fast else 1))
        span = self.at - self.since
        if self.rate is None:  # the allowance was full, and most hold a second's worth at least
            return self.accepted / max(span, 1.0)
        return max(_LOWEST_RATE, min((self.accepted + _PRIOR) / (span + _PRIOR / self.former_estimate), self.rate))

    def climb(self) -> float:
        if self.is_even:
            requests = self.former_climb * self.former_estimate * (2 if self.newly_accepted > _SOON_AGAIN else 0)
            return min(max(requests, _FEWEST_IN_EVEN_CLIMB), _MOST_IN_EVEN_CLIMB) / self.estimate()
        change = self.estimate() / self.former_estimate
        if not 1 / _AGREEMENT < change < _AGREEMENT:
            return _QUICKEST_CLIMB
        if change > _CLEARLY_MORE or self.newly_accepted <= 0 or self.is_scant:
            return self.former_climb
        return min(self.former_climb * 2, _SLOWEST_CLIMB)

    def hold(self, retry_after: float | None) -> float:
        if self.newly_accepted <= 0 and (self.is_too_fast or not self.is_even):
            return retry_after or _HOLD.delay(self.blind + 1)
        return (retry_after or 0.0) if self.refusals >= _SOLID else 0.0


class _Noise:
    """Refusals that go on however slowly we send, such as a gateway's for a busy upstream. Slowing down is no cure.

    Once found out, a `share` of requests may be refused without starting an episode.
    """

    def __init__(self) -> None:
        self.share = self.estimate_before = self._excess = 0.0
        self._refusals = self._last_refused = self._futile = self._refusals_before = self._sent_before = 0

    def explains(self, number: int) -> bool:
        self._refusals += 1
        self._excess = max(0.0, self._excess - self.share * max(0, number - self._last_refused)) + 1
        self._last_refused = max(number, self._last_refused)
        return self.share > 0 and self._excess <= _TOLERATED_RUN

    def doubt(self) -> None:
        """An episode came where a real limit would cause one."""
        self._futile = max(0, self._futile - 2)
        self.share = self.share / 2 if self.share > _MOST_TOLERATED / 256 else 0.0

    def suspect(self, sent: int, estimate: float) -> bool:
        """An episode came although we had slowed down. Returns whether that has happened often enough to be sure."""
        if not self._futile:
            self._refusals_before, self._sent_before, self.estimate_before = self._refusals, sent, estimate
        self._futile += 1
        if self._futile <= _FUTILE_EPISODES:
            return False
        seen = (self._refusals - self._refusals_before) / max(1, sent - self._sent_before)
        self.share, self._futile, self._excess = min(2 * seen, _MOST_TOLERATED), 0, 0.0
        return True


class AdaptiveRateLimit:
    """Requests are known by their `number`, counted from 1. Call `tick` before sending one, when it is `due`.

    `limiter` is None while there is no reason to pace.
    """

    def __init__(self) -> None:
        self.limiter: RateLimiter | None = None
        self.due = -math.inf
        self._estimate, self._climb, self._climbing_since = _FIRST_GUESS, _QUICKEST_CLIMB, 0.0
        self._episode = _Episode(0.0, 0, 0, 0.0, 0, 0, self._estimate, self._climb)
        self._noise = _Noise()
        self._strays, self._last_stray = 0.0, 0
        # Times, a second or so apart, each with the number sent by then.
        self._recent = self._earlier = (-math.inf, 0)

    def tick(self, now: float, sent: int) -> None:
        if self.limiter is not None and (self.limiter.waiting or self._growth(now) < _FREE_AT):
            self._pace(now)
            return
        self.limiter = None
        self._earlier = self._recent if now - self._recent[0] < 2 else (now, sent)
        self._recent, self.due = (now, sent), now + 1

    def refused(self, number: int, sent: int, now: float, retry_after: float | None) -> float:
        """Note that request `number` of `sent` was refused. Returns the seconds for which nothing should be sent."""
        is_noise = self._noise.explains(number)
        if number == self._episode.last + 1 and self._episode.is_near_miss:
            self._episode.last = number  # it was sent early on purpose, so its refusal is nothing new
        if number > self._episode.last:
            if is_noise or self._is_futile(sent, now):
                return 0.0
            if self.limiter is None and self._is_stray(number):
                return (retry_after or 0.0) if sent - self._earlier[1] == 1 else 0.0  # unless nothing else was sent
            self._episode = self._next_episode(sent, now)
        episode = self._episode
        if number < episode.first:  # it has been overtaken, and says nothing of the present pace
            return 0.0
        episode.refusals += 1
        episode.accepted -= 1
        episode.newly_accepted -= 1
        hold = episode.hold(retry_after)
        self._estimate, self._climb = episode.estimate(), episode.climb()
        self._climbing_since = max(self._climbing_since, now + hold)
        self._pace(now)
        if self.limiter is not None and number == sent and episode.is_near_miss:
            self.limiter.refund(_TURN_REGAINED)
        return hold

    def _is_stray(self, number: int) -> bool:
        self._strays = max(0.0, self._strays - _STRAY_SHARE * max(0, number - self._last_stray)) + 1
        self._last_stray = max(number, self._last_stray)
        return self._strays <= _STRAY_RUN

    def _next_episode(self, sent: int, now: float) -> _Episode:
        if self.limiter is None:
            since, before = self._earlier
            accepted = max(1, sent - before - _STRAY_RUN)
            return _Episode(
                now, before + 1, sent, since, accepted, accepted, self._estimate, self._climb, refusals=_STRAY_RUN
            )
        former = self._episode
        new = sent - former.last
        blind = former.blind + 1 if former.newly_accepted <= 0 else 0
        episode = _Episode(now, former.last + 1, sent, former.at, new, new, self._estimate, self._climb)
        episode.rate, episode.blind, episode.formerly_accepted = self.limiter.rate, blind, former.newly_accepted
        episode.is_even = former.is_even or former.shows_no_burst
        if former.is_scant and former.rate is not None:
            episode.since, episode.accepted = former.since, former.accepted + new
        return episode

    def _is_futile(self, sent: int, now: float) -> bool:
        former = self._episode
        if self.limiter is None:
            return False
        has_climbed = former.is_even or self._growth(now) > _CLEARLY_MORE
        if has_climbed and sent - former.last > (_BRIEF_EPISODE / 2 if former.is_even else _BRIEF_EPISODE):
            self._noise.doubt()
            return False
        slowed = former.newly_accepted > 0 and self._estimate < former.former_estimate * _MARGIN
        if not slowed or not self._noise.suspect(sent, self._estimate):
            return False
        former.is_even = False
        self._estimate = max(self._estimate, self._noise.estimate_before)
        self._climb, self._climbing_since = _QUICKEST_CLIMB, now - _QUICKEST_CLIMB
        return True

    def _growth(self, now: float) -> float:
        elapsed = max(0.0, now - self._climbing_since)
        if self._episode.shows_no_burst:
            return 2 ** min(elapsed / _SEARCH_DOUBLING, 20.0)
        seconds = self._climb
        if self._episode.rate is not None or self._episode.accepted > 1:  # or else the estimate is a mere guess
            seconds = max(seconds, _FEWEST_IN_CLIMB / self._estimate)
        progress = elapsed / seconds
        return _MARGIN + progress / 2 + progress**3

    def _pace(self, now: float) -> None:
        rate = self._estimate * self._growth(now)
        if self.limiter is None:
            self.limiter = RateLimiter(rate)
            self.limiter.try_acquire()  # the provider's allowance is empty, and so ours starts empty
        is_even = self._episode.is_even or self._episode.shows_no_burst
        self.limiter.adjust(rate, burst=1.0 if is_even else max(1.0, rate * _TICK))
        self.due = now + _TICK


class RateLimitHeaders:
    """The provider's bucket of "requests" or "tokens", as of the latest request whose reply described it.

    The bucket refills evenly, and is full at the time of the reset. `spent` counts all that was ever sent, in `unit`.
    """

    def __init__(self, unit: str) -> None:
        self.spent = 0.0
        self.known = False
        self._share = 1.0
        self._names = [
            [spelling.format(part=part, unit=unit) for part in ("remaining", "limit", "reset")]
            for spelling in _SPELLINGS
        ]
        self._as_of = -math.inf
        self._allowed = 0.0
        self._rate = math.inf

    def set_share(self, share: float) -> None:
        """Count on only this part of the bucket, since other processes draw on it too."""
        self._share = share

    def spend(self, cost: float) -> None:
        self.spent += cost

    def read(self, headers: Mapping[str, str], sent_at: float, spent_then: float) -> None:
        """Take in the reply to a request that was sent at `sent_at`, and brought `spent` to `spent_then`."""
        for remaining_name, limit_name, reset_name in self._names:
            if sent_at >= self._as_of and remaining_name in headers:
                try:
                    remaining, limit = float(headers[remaining_name]), float(headers[limit_name])
                    reset = _seconds(headers[reset_name])
                except (KeyError, ValueError):
                    return
                if 0 <= remaining < limit < math.inf and 0 < reset < math.inf:
                    self.known, self._as_of = True, sent_at
                    # Some providers state a limit for a minute, and keep a bucket that holds a few seconds of it.
                    self._rate = min((limit - remaining) / reset, limit / 60) * self._share
                    self._allowed = spent_then + remaining * self._share - self._rate * _SPARE_SECONDS

    def ready_at(self, cost: float) -> float:
        """When `cost` more can be sent."""
        return self._as_of + (self.spent + cost - self._allowed) / self._rate


def _seconds(reset: str) -> float:
    """Reads a duration such as "6m0s", a bare number of seconds, or an RFC 3339 time."""
    if "T" in reset:
        return datetime.fromisoformat(reset).timestamp() - time.time()
    return float(reset) if (seconds := duration(reset)) is None else seconds
