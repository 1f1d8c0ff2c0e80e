"""Puts one load on one endpoint, a round at a time."""

import asyncio
import errno
import math
import os
import random
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack
from itertools import count
from time import perf_counter

from msgspec import Struct

from streamflow.bench.monitor import Monitor
from streamflow.bench.options import LoadOptions
from streamflow.bench.prompts import Prompts
from streamflow.bench.report import Run
from streamflow.bench.rounds import Round
from streamflow.bench.slo import parse_objectives
from streamflow.bench.tally import Tally
from streamflow.bench.targets import Target, Visit
from streamflow.bench.timing import Sample
from streamflow.bench.work import Work
from streamflow.errors import Disposition, StreamflowError
from streamflow.flow import CancelToken, Flow
from streamflow.jobs.budget import BudgetAccount
from streamflow.jobs.pipelines.runner import is_cancellation
from streamflow.jobs.prompt import Prompt
from streamflow.llm.errors import BudgetError, ProviderError
from streamflow.llm.usage import Meter

_LONGEST_RAMP = 10.0
_BACKLOG = 4096  # finished prompts that may wait to be counted, so that a slow disk holds back no request


class Rig(Struct):
    """What all the loads of a benchmark share. Times count from `origin`.

    Once there is a `stop`, nothing more is sent, and what is in flight finishes. `token` stops that too.
    """

    options: LoadOptions
    prompts: Prompts
    work: Work
    budget: BudgetAccount
    token: CancelToken
    log: Callable[[Sample], Awaitable[None]] | None
    origin: float
    stop: BaseException | None = None


class _Ticket(Struct):
    """A prompt to send. A warm-up has no `index`, and only a rate sets a time at which it is `due`."""

    prompt: Prompt
    index: int | None
    due: float | None = None


class Load:
    """Each round warms up and goes on into its measured part without a pause, so that it starts at full load."""

    def __init__(self, rig: Rig, target: Target, level: float, compared: bool) -> None:
        options = rig.options
        self._rig, self._target, self._compared = rig, target, compared
        self._rate = level if options.rate else None
        self._cap = options.max_concurrency if options.rate else int(level)
        self._requests = options.requests_at(level)
        # A round too short to fill every stream would not be this load.
        most_rounds = options.rounds if options.duration else max(self._requests // (1 if self._rate else self._cap), 1)
        self.rounds = min(options.rounds, most_rounds) if compared else 1
        self._monitor = Monitor(rig.origin, rig.budget)
        concurrency = None if self._rate else self._cap
        self.tally = Tally(target.name, concurrency, self._rate, parse_objectives(options.slo), self._monitor)
        self._warming, self._measured = rig.prompts.stream(warming=True), rig.prompts.stream(warming=False)
        self._random = random.Random(options.seed)
        self._indexes = count()
        self._round = Round()

    def run(self, tokens_asked: int | None) -> Run:
        """The figures so far. An endpoint's own cap on replies replaces `tokens_asked`."""
        own = self._target.parameters.get("max_tokens")
        asked = own if tokens_asked and isinstance(own, int) else tokens_asked
        return self.tally.run(self._cap, asked, complete=self._rig.stop is None)

    async def send_round(self) -> None:
        rig, target, tally = self._rig, self._target, self.tally
        if target.prompt_seconds is None and rig.options.warmup is None:
            # One goes alone, to check the endpoint and to learn how long the ramp should be.
            ((_, trial),) = await Flow([_Ticket(next(self._warming), None)]).map(self._send).collect(token=rig.token)
            target.prompt_seconds = trial.ended - trial.began
        this = self._round = Round()
        share = (self._requests + len(tally.rounds)) // self.rounds  # the later rounds take the remainder
        tally.rounds.append(this)
        with ExitStack() as watch:
            flow = Flow(self._tickets(share, watch))
            sent = flow.map(self._send, concurrency=self._cap, ordered=False, window=self._cap + _BACKLOG)
            async with sent.open(token=rig.token) as finished:
                async for ticket, visit in finished:
                    if ticket.index is not None:
                        await self._count(ticket.index, ticket.due, visit)
        if this.prompts:
            target.prompt_seconds = this.busy / this.prompts

    async def _tickets(self, share: int, watch: ExitStack) -> AsyncIterator[_Ticket]:
        """The warm-up, at places below 0, and then the measured prompts, for which the monitor is put on `watch`.

        Each is made when a stream is free for it, and not before it is due. A ramp ends when the first reply does.
        """
        rig, rate, options = self._rig, self._rate, self._rig.options
        ramp, warmup = 0.0, options.warmup
        if warmup is None:
            ramp = min(self._target.prompt_seconds or 0.0, _LONGEST_RAMP)
            warmup = min(int(rate * ramp), self._cap) if rate else self._cap
        due, deadline = perf_counter(), math.inf
        for place in count(-warmup):
            if place == 0:
                watch.enter_context(self._monitor.watching())
                if options.duration:
                    deadline = max(due, perf_counter()) + options.duration / self.rounds
            if place >= share and not options.duration:
                return
            if place > 0 and max(due, perf_counter()) >= deadline:
                return
            if (rate or not self._round.ends) and (early := due - perf_counter()) > 0:
                await asyncio.sleep(early)
            if rig.stop is not None:
                return
            if place < 0:
                yield _Ticket(next(self._warming), None)
            else:
                yield _Ticket(next(self._measured), next(self._indexes), due if rate else None)
            if rate:
                due += self._random.expovariate(rate) if options.arrivals == "poisson" else 1 / rate
            elif place < -1:
                # Streams that start together stay together, and would hit the server and the client in waves.
                due += ramp / warmup

    async def _send(self, ticket: _Ticket) -> tuple[_Ticket, Visit]:
        rig, monitor = self._rig, self._monitor
        visit = Visit(self._target, Meter(rig.budget), rig.origin)
        if ticket.index is not None:
            self._round.start(visit.began)
        monitor.in_flight += 1
        self._round.peak = max(self._round.peak, monitor.in_flight)
        try:
            await rig.work.do(ticket.prompt, visit)
        except (Exception, asyncio.CancelledError) as error:
            if is_cancellation(error):
                raise
            visit.error = error
            rig.stop = rig.stop or self._reason_to_stop(error)
        finally:
            monitor.in_flight -= 1
        visit.ended = perf_counter()
        self._round.ends += 1
        return ticket, visit

    def _reason_to_stop(self, error: BaseException) -> StreamflowError | None:
        """What would stop a job stops a benchmark. So does a lack of sockets here, which is no fault of the server."""
        if not isinstance(error, StreamflowError):
            return None
        if _is_out_of_files(error):
            advice = "lower the load, or raise the limit with ulimit -n"
            return StreamflowError(f"the client ran out of open files at {self._round.peak:,} requests; {advice}")
        if error.disposition is not Disposition.STOP_JOB and (error.code != "connect" or self._target.answered):
            return None
        if self._compared and isinstance(error, ProviderError):
            error.args = (f"the endpoint {self._target.name!r}: {error}",)
        return error

    async def _count(self, index: int, due: float | None, visit: Visit) -> None:
        rig, tally = self._rig, self.tally
        if _is_out_of_files(visit.error):
            return
        if not visit.calls:
            if visit.error is None or rig.stop is not None:
                return
            visit.calls.append((Sample(sent_s=visit.began - rig.origin), []))  # user code failed before it asked
        first, last = visit.calls[0][0], visit.calls[-1][0]
        self._round.add(visit.began, visit.ended)
        if visit.error is None:
            if rig.work.converses or last is not first:
                tally.values["conversation_ms"].add((visit.ended - visit.began) * 1000)
        elif last.error is None and not isinstance(visit.error, BudgetError):
            last.fail(visit.error)  # a tool or a check failed on this reply
        for call, (sample, chunks) in enumerate(visit.calls):
            sample.name, sample.concurrency, sample.rate = tally.name, tally.concurrency, tally.rate
            sample.index, sample.call = index, call
            if due is not None and sample is first:
                sample.send_delay_ms = max(rig.origin + sample.sent_s - due, 0.0) * 1000
            tally.add(sample, chunks)
            if rig.log is not None:
                await rig.log(sample)


def _is_out_of_files(error: BaseException | None) -> bool:
    return isinstance(error, ProviderError) and error.code == "connect" and os.strerror(errno.EMFILE) in str(error)
