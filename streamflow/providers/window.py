"""How many requests an endpoint should have in flight, judged by how long they queue there.

Each round times the first few replies to requests that were sent with the window nearly full. These are the shortest
answers, so their time hardly depends on how long the others are, and its rise above the lowest seen is time spent in a
queue. That gives the number of requests being served, and the next window is a fixed multiple of it. With no queue the
window so multiplies each round; with one it settles at that multiple of the server's slots.
"""

import math

_START = 16
_GAIN = 3.0
_QUEUED_GAIN = 2.25
_LEAST_GAIN = 1.25
_NEARLY_FULL = 0.75
_FEWEST_SAMPLES = 4
# Anything quicker is timed as this, since below it our own event loop is the queue, and a longer one does no harm.
_SHORTEST = 0.02
# The first burst must fit in the timeout even on a server that takes requests one by one, at this many seconds each.
_SLOW_REQUEST = 5.0
# A queue cannot be told from a model that has become slower, except by emptying it now and then.
_DRAIN_LEVEL = 0.9
_DRAIN_ROUNDS = 30
_DRAIN_SECONDS = 10.0


class Window:
    """`size` is advice, which never exceeds `ceiling`. A request's `level` is the number in flight once it was sent."""

    def __init__(self, ceiling: int, timeout: float) -> None:
        self._ceiling = ceiling
        self._timeout = timeout
        self._base = math.inf
        self._service = 0.0
        self._draining = False
        self._rounds = 0
        self._drained_at = -math.inf
        self._begin(min(_START, timeout / _SLOW_REQUEST), -math.inf)

    def replied(self, sent_at: float, now: float, level: int) -> None:
        latency = now - sent_at
        self._replies += 1
        self._seconds += latency
        if level >= self._full and sent_at >= self._began:
            self._samples += 1
            self._sample_seconds += latency
            self._sample_levels += level
            if self._samples >= self._wanted:
                self._judge(now)

    def timed_out(self, sent_at: float, now: float) -> None:
        if sent_at >= self._began:
            self._begin(self.size / 2, now)

    def _judge(self, now: float) -> None:
        quick = max(self._sample_seconds / self._samples, _SHORTEST)
        level = self._sample_levels / self._samples
        if self._began == -math.inf:
            # The first burst may have queued behind its own first reply, so it shows only what to compare with.
            self._base, self._drained_at = quick, now
            self._begin(self.size * (_GAIN if quick * self.size * _GAIN < self._timeout / 2 else 1), now)
            return
        if quick < self._base or (self._draining and level <= self.size):
            self._base = quick
        wait = quick - self._base
        latency = max(self._seconds / self._replies, quick, self._service + wait)
        self._service = latency - wait
        served = level * self._service / latency
        self._rounds += 1
        due = self._rounds >= _DRAIN_ROUNDS and now - self._drained_at >= _DRAIN_SECONDS
        sudden = served * _QUEUED_GAIN < level * 0.5
        self._draining = not self._draining and served < level * 0.75 and (due or sudden)
        if self._draining:
            self._rounds, self._drained_at = 0, now
        # A full window makes a request take `gain` times as long, which must stay well inside the timeout.
        gain = _GAIN if served > level * 0.9 else _QUEUED_GAIN
        gain = max(_LEAST_GAIN, min(gain, self._timeout / 2 / self._service))
        self._begin(served * (_DRAIN_LEVEL if self._draining else gain), now)

    def _begin(self, size: float, now: float) -> None:
        self.size = max(1, min(int(size), self._ceiling))
        self._full = self.size * _NEARLY_FULL
        self._wanted = min(self.size, max(_FEWEST_SAMPLES, self.size // 16))
        self._began = now
        self._replies = self._samples = self._sample_levels = 0
        self._seconds = self._sample_seconds = 0.0
