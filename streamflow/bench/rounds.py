"""A round is an unbroken stretch of load. Its length, without filling and draining, gives the throughput."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from streamflow.bench.report import Interval

_STUDENT_95 = (12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26)  # by degrees of freedom


class Round:
    """`peak` is the most prompts in flight, and `ends` how many have ended. Only these two include the warm-up.

    `busy` is the sum of the seconds that its `prompts` took.
    """

    def __init__(self) -> None:
        self.peak = self.ends = self.prompts = self.output_tokens = 0
        self.busy = 0.0
        self._first_end, self._last_end = math.inf, -math.inf
        self._first_start: tuple[float, int] | None = None
        self._sending, self._ends_while_sending = 0.0, 0

    def start(self, at: float) -> None:
        """Note that a measured prompt has started."""
        began, ends = self._first_start = self._first_start or (at, self.ends)
        self._sending, self._ends_while_sending = at - began, self.ends - ends

    def add(self, began: float, ended: float) -> None:
        self.prompts += 1
        self.busy += ended - began
        self._first_end, self._last_end = min(self._first_end, ended), max(self._last_end, ended)

    @property
    def seconds(self) -> float:
        """Its prompts, times the usual time from one prompt's end to the next."""
        if self.prompts < 2:
            return self.busy
        # Over all the ends, the pace includes the wait for the last slow replies.
        pace = (self._last_end - self._first_end) / (self.prompts - 1)
        if self._ends_while_sending >= self.prompts / 2:
            # While prompts were still being sent it has no such wait, but may include the load filling up.
            pace = min(pace, self._sending / min(self._ends_while_sending, self.prompts - 1))
        # If prompts end in bursts, both are too quick. No round is shorter than its work shared among its streams.
        return max(pace * self.prompts, self.busy / min(self.peak, self.prompts))


def throughput_interval(rounds: Sequence[Round]) -> Interval | None:
    """The 95% interval of their output tokens a second."""
    rates = [each.output_tokens / each.seconds for each in rounds]
    if len(rates) < 2:
        return None
    margin = _STUDENT_95[min(len(rates) - 2, len(_STUDENT_95) - 1)] * stdev(rates) / math.sqrt(len(rates))
    return round(max(fmean(rates) - margin, 0.0), 3), round(fmean(rates) + margin, 3)
