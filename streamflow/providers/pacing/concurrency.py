"""How many requests an endpoint should have in flight, judged by how long they queue there.

Each round times the first few replies to requests that were sent with the window nearly full. These are the shortest
answers, so their time hardly depends on how long the others are, and its rise above the lowest seen is time spent in a
queue. That gives the number of requests being served, and the next window is a fixed multiple of it. With no queue the
window so multiplies each round; with one it settles at that multiple of the server's slots.
"""

import math

_START = 16
_WIDEST_UNANSWERED = 256
_GAIN = 3.0
_QUEUED_GAIN = 2.25
_LEAST_GAIN = 1.25
_NEARLY_FULL = 0.75
_UNQUEUED = 0.9  # the share of requests in flight that are being served
# A server that shares itself among all requests delays the short ones least, so their slowdown is bounded too.
_MOST_SLOWDOWN = 4.0
_FEWEST_SAMPLES = 4
# Anything quicker is timed as this, since below it our own event loop is the queue, and a longer one does no harm.
_SHORTEST = 0.03
# The first burst must fit in the timeout even on a server that takes requests one by one, at this many seconds each.
_SLOW_REQUEST = 5.0
# A queue cannot be told from a model that has become slower, except by emptying it now and then.
_DRAIN_ROUNDS = 30
_DRAIN_SECONDS = 10.0


class AdaptiveConcurrency:
    """`size` is advice, which never exceeds `ceiling`. A request's `level` is the number in flight once it was sent."""

    def __init__(self, ceiling: int, timeout: float) -> None:
        self._ceiling = ceiling
        self._timeout = timeout
        self._base = math.inf
        self._wait = self._served = self._most_served = 0.0
        self._rounds = self._left_to_drain = 0
        self._draining = self._was_queued = False
        self._drained_at = -math.inf
        self._begin(min(_START, timeout / _SLOW_REQUEST), -math.inf)

    def replied(self, sent_at: float, now: float, level: int) -> None:
        latency = now - sent_at
        self._replies += 1
        self._seconds += latency
        if level < self._full or sent_at < self._began:
            return
        # A job takes a moment to follow a smaller window, and one with a fixed concurrency never does.
        if self._draining and level > self.size and self._replies < self._left_to_drain:
            return
        self._samples += 1
        self._sample_seconds += latency
        self._sample_levels += level
        if self._samples >= self._wanted:
            quick = max(self._sample_seconds / self._samples, _SHORTEST)
            judge = self._after_first_round if self._base == math.inf else self._after_round
            self._begin(judge(quick, self._sample_levels / self._samples, now), now)

    def widen(self) -> None:
        """Grow as after a round with no queue, although no reply has come yet."""
        self._begin(min(self.size * _GAIN, _WIDEST_UNANSWERED), self._began)

    def timed_out(self, sent_at: float, now: float) -> None:
        if sent_at >= self._began:
            self._begin(self.size / 2, now)

    def _after_first_round(self, quick: float, level: float, now: float) -> float:
        """The first burst may be queuing behind its own first replies, so it shows only what to compare with."""
        self._base, self._most_served, self._drained_at = quick, level, now
        return self.size * (_GAIN if quick * self.size * _GAIN < self._timeout / 2 else 1)

    def _after_round(self, quick: float, level: float, now: float) -> float:
        if quick < self._base or (self._draining and level <= self.size):
            self._base = quick
        wait = quick - self._base
        usual_wait, self._wait = (self._wait + wait) / 2, wait  # the round's replies met one, the other or a mix
        service = max(self._base, self._seconds / self._replies - usual_wait)
        served = level * min(service / (service + wait), _MOST_SLOWDOWN * self._base / quick)
        # A server that works in waves lets a few lucky requests skip most of a queue, so one good round is not enough.
        if self._was_queued and not self._draining:
            served = min(served, self._served * _LEAST_GAIN)
        self._was_queued, self._served = service < (service + wait) * _UNQUEUED, served
        self._most_served = max(self._most_served, served)
        self._rounds += 1
        is_queued = served < level * _UNQUEUED
        is_due = self._rounds >= _DRAIN_ROUNDS and now - self._drained_at >= _DRAIN_SECONDS
        self._draining = is_queued and not self._draining and (is_due or served < self._most_served / 2)
        if self._draining:
            self._rounds, self._drained_at, self._most_served, self._left_to_drain = 0, now, 0.0, int(3 * level)
            return served * _UNQUEUED
        # A full window makes a request take `gain` times as long, which must stay well inside the timeout.
        gain = min(_QUEUED_GAIN if is_queued else _GAIN, self._timeout / 2 / service)
        return served * max(gain, _LEAST_GAIN)

    def _begin(self, size: float, now: float) -> None:
        self.size = max(1, min(int(size), self._ceiling))
        self._full = self.size * _NEARLY_FULL
        self._wanted = min(self.size, max(_FEWEST_SAMPLES, self.size // 8))
        self._began = now
        self._replies = self._samples = self._sample_levels = 0
        self._seconds = self._sample_seconds = 0.0
