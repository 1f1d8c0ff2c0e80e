"""One pace for the whole job. Workers say what became of their requests, and the driver learns from all of them.

A worker that learnt alone would take the others' load for a slow server, and their share of a rate limit for noise.
"""

import asyncio
import math

from streamflow.jobs.executors.ray.account import Branch, FarLimiter
from streamflow.jobs.executors.ray.protocol import Advice, Traffic
from streamflow.providers.pacing.limiter import REFUSAL_SECONDS, EndpointLimiter
from streamflow.providers.pacing.rate_limit import AdaptiveRateLimit


class Pace:
    """On the driver: what is known of one endpoint. It is also the limiter for a rate that refusals have shown."""

    def __init__(self, gate: EndpointLimiter) -> None:
        self._window, self._throttle = gate.window, AdaptiveRateLimit()
        self._clock = asyncio.get_running_loop().time
        self._sent, self._held_until = 0, -math.inf
        self._widen_from = -math.inf

    def advice(self) -> Advice:
        limiter = self._throttle.limiter
        return Advice(self._window.size, None if limiter is None else limiter.rate)

    def hear(self, traffic: Traffic) -> None:
        now = self._clock()
        shift = now - traffic.clock
        if traffic.replies or traffic.timeouts or traffic.refusals:
            self._widen_from = math.inf
        if traffic.unanswered and now >= self._widen_from:  # once for all the workers that say so of the same window
            self._window.widen()
            self._widen_from = now + REFUSAL_SECONDS
        for sent_at, replied_at, level in traffic.replies:
            self._window.replied(sent_at + shift, replied_at + shift, level)
        for sent_at in traffic.timeouts:
            self._window.timed_out(sent_at + shift, now)
        if self._throttle.limiter is not None and not traffic.paced:
            return  # sent before the worker heard of the limit, so its refusals say nothing of the present pace
        if traffic.sent and now >= self._throttle.due:
            self._throttle.tick(now, self._sent)
        self._sent += traffic.sent
        for sent_since, retry_after in traffic.refusals:
            hold = self._throttle.refused(max(1, self._sent - sent_since), self._sent, now, retry_after)
            self._held_until = max(self._held_until, now + hold)

    async def acquire(self, cost: float) -> None:
        while (limiter := self._throttle.limiter) is not None:
            await limiter.acquire(cost)
            if (hold := self._held_until - self._clock()) <= 0:
                return
            await asyncio.sleep(hold)

    def refund(self, cost: float) -> None:
        if (limiter := self._throttle.limiter) is not None:
            limiter.refund(cost)


class FarPace:
    """On a worker: an endpoint's `RemotePace`, which follows the driver's `Pace`."""

    due = -math.inf  # so that the gate calls `tick` for every request

    def __init__(self, gate: EndpointLimiter, branch: Branch, limiter: FarLimiter) -> None:
        self.size = self._job_size = self._workers = 1
        self.limiter: FarLimiter | None = None
        self._gate, self._branch, self._far_limiter = gate, branch, limiter
        self._traffic = Traffic()

    def follow(self, advice: Advice, place: int, workers: int) -> None:
        self._job_size, self._workers = advice.window, workers
        self.size = max(1, part(advice.window, place, workers))
        self.limiter = None if advice.rate is None else self._far_limiter
        self._far_limiter.rate = (advice.rate or math.inf) / workers
        self._gate.set_share(1 / workers)

    def take_traffic(self) -> Traffic:
        traffic, self._traffic = self._traffic, Traffic()
        traffic.clock, traffic.paced = asyncio.get_running_loop().time(), self.limiter is not None
        return traffic

    def replied(self, sent_at: float, now: float, level: int) -> None:
        # The other workers' parts of the window are taken to be as full as this one's.
        self._traffic.replies.append((sent_at, now, level * self._job_size // self.size))

    def widen(self) -> None:
        self._traffic.unanswered = True
        self._branch.news.set()

    def timed_out(self, sent_at: float, now: float) -> None:
        self._traffic.timeouts.append(sent_at)
        self._branch.news.set()

    def tick(self, now: float, sent: int) -> None:
        self._traffic.sent += 1

    def refused(self, number: int, sent: int, now: float, retry_after: float | None) -> float:
        self._traffic.refusals.append(((sent - number) * self._workers, retry_after))
        self._branch.news.set()
        return 0.0  # any hold is the driver's


def part(total: int, place: int, workers: int) -> int:
    """One worker's part of `total`. The parts differ by one at most, and add up to it."""
    return len(range(place, total, workers))
