"""How many requests an endpoint should have in flight, judged by how long they queue there.

Each round times the first few replies to requests that were sent with the window nearly full. These are the shortest
answers, so their time hardly depends on how long the others are, and its rise above the lowest seen is time spent in a
queue. That gives the number of requests being served, and the next window is a fixed multiple of it. With no queue the
window so multiplies each round; with one it settles at that multiple of the server's slots.

A server that batches slows every request as its batch grows, which looks like a queue, and yet it gets more done. So a
window that has settled is tried wider, and is widened for as long as the throughput clearly rises.
"""

import math
from collections.abc import Sequence

_START = 16
_WIDEST_UNANSWERED = 256
_GAIN = 3.75
_FIRST_GAIN, _LESSER_GAIN = 8.0, 3.0
_QUEUED_GAIN = 2.25
_LEAST_GAIN = 1.25
# A job ends when its slowest endpoint has emptied its queue, so one that is much slower than another gets a short one.
_MUCH_SLOWER, _SLOW_GAIN = 4.0, 2.0
_NEARLY_FULL = 0.75
_CLEARLY_QUEUED = 1.8  # times the latency of the first replies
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
_FIRST_TRIAL, _NEXT_TRIAL = 1.45, 1.8  # times the window before
_WORTH_WIDENING = 1.05  # times the throughput before
_TRIAL_ROUNDS = 2  # the first one's replies were sent under the window before
_MOST_NOISE = 0.05  # the relative standard error of a throughput from which a trial can start


class _Trials:
    """Looks for the window up to which a queued server's throughput rises. `floor` is the widest that has paid."""

    def __init__(self, floor: float = 0.0) -> None:
        self.floor = floor
        self._size = self._to_beat = self._served = 0.0
        self._rounds = 0
        self._is_over = False

    def next_size(self, usual: float, throughput: float, served: float, noise: float) -> float:
        """The window after a queued round. The first size on trial is the `usual` one, to have something to beat."""
        usual = max(usual, self.floor)
        if self._is_over or not (self._size or noise <= _MOST_NOISE):
            return usual
        if not self._size:
            self._size = usual
        elif (rounds := self._rounds + 1) < _TRIAL_ROUNDS:
            self._rounds = rounds
        elif throughput * (1 - noise) < self._to_beat or served < self._served:
            self._is_over = True
            return usual
        else:
            if self._to_beat:
                self.floor = self._size
            self._size *= _NEXT_TRIAL if self._to_beat else _FIRST_TRIAL
            self._to_beat, self._served, self._rounds = throughput * (_WORTH_WIDENING + noise), served, 0
        return self._size


class AdaptiveConcurrency:
    """`size` is the window, at most `ceiling`. A request's `level` is the number in flight once it was sent.

    `base` is the latency with no queue. `peers` are the windows of all the model's endpoints.
    """

    def __init__(self, ceiling: int, timeout: float, peers: "Sequence[AdaptiveConcurrency]" = ()) -> None:
        self._peers = peers
        self._ceiling = ceiling
        self._timeout = timeout
        self.base = math.inf
        self._wait = self._served = self._most_served = 0.0
        self._rounds = self._left_to_drain = 0
        self._draining = self._was_queued = False
        self._drained_at = -math.inf
        self._trials = _Trials()
        self._begin(min(_START, timeout / _SLOW_REQUEST), -math.inf)

    def replied(self, sent_at: float, now: float, level: int) -> None:
        latency = now - sent_at
        self._replies += 1
        self._seconds += latency
        self._squares += latency * latency
        if self.base == math.inf:
            self._first_seconds += latency if self._replies <= _FEWEST_SAMPLES else 0.0
            self._replies_before_samples += level < self._full and not self._samples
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
            judge = self._after_first_round if self.base == math.inf else self._after_round
            self._begin(judge(quick, self._sample_levels / self._samples, now), now)

    def widen(self) -> None:
        """Grow as after a round with no queue, although no reply has come yet."""
        self._begin(min(self.size * _LESSER_GAIN, _WIDEST_UNANSWERED), self._began)

    def timed_out(self, sent_at: float, now: float) -> None:
        if sent_at >= self._began:
            self._trials = _Trials()
            self._begin(self.size / 2, now)

    def _after_first_round(self, quick: float, level: float, now: float) -> float:
        """There is nothing to compare with yet, but in a queue the last to be sent come back last, and much later."""
        self.base, self._most_served, self._drained_at = quick, level, now
        first = max(self._first_seconds / min(self._replies, _FEWEST_SAMPLES), _SHORTEST)
        if self._replies_before_samples >= self.size / 2 and quick > first * _CLEARLY_QUEUED:
            self.base, self._wait, self._was_queued = first, quick - first, True
            self._served = self._most_served = level * first / quick
            return self._served * (_LEAST_GAIN if self._is_slow() else _QUEUED_GAIN)
        gains = (_LESSER_GAIN if self._is_slow() else _FIRST_GAIN if self.size <= _START else _GAIN, _LESSER_GAIN)
        return self.size * next((gain for gain in gains if quick * self.size * gain < self._timeout / 2), 1)

    def _after_round(self, quick: float, level: float, now: float) -> float:
        if quick < self.base or (self._draining and level <= self.size):
            self.base = quick
        wait = quick - self.base
        usual_wait, self._wait = (self._wait + wait) / 2, wait  # the round's replies met one, the other or a mix
        service = max(self.base, self._seconds / self._replies - usual_wait)
        served = level * min(service / (service + wait), _MOST_SLOWDOWN * self.base / quick)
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
            self._trials = _Trials(self._trials.floor if is_due else 0.0)
            self._rounds, self._drained_at, self._most_served, self._left_to_drain = 0, now, 0.0, int(3 * level)
            return served * _UNQUEUED
        if self._is_slow():
            return served * (_LEAST_GAIN if is_queued else _SLOW_GAIN)
        # A full window makes a request take `gain` times as long, which must stay well inside the timeout.
        gain = min(_QUEUED_GAIN if is_queued else _GAIN, self._timeout / 2 / service)
        usual = served * max(gain, _LEAST_GAIN)
        if gain < _QUEUED_GAIN or self._seconds / self._replies > self._timeout / 4:
            return usual
        if not is_queued or now <= self._began:
            return max(usual, self._trials.floor)
        return self._trials.next_size(usual, self._replies / (now - self._began), served, self._noise())

    def _noise(self) -> float:
        """The relative standard error of the round's mean latency, and so of its throughput."""
        return math.sqrt(max(0.0, self._squares * self._replies / self._seconds**2 - 1) / self._replies)

    def _is_slow(self) -> bool:
        return any(self.base > _MUCH_SLOWER * peer.base for peer in self._peers)

    def _begin(self, size: float, now: float) -> None:
        self.size = max(1, min(int(size), self._ceiling))
        self._full = self.size * _NEARLY_FULL
        self._wanted = min(self.size, max(_FEWEST_SAMPLES, self.size // 8))
        self._began = now
        self._replies = self._samples = self._sample_levels = self._replies_before_samples = 0
        self._seconds = self._squares = self._first_seconds = self._sample_seconds = 0.0
