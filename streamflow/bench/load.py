"""Puts one load on one endpoint, a round at a time, as plain requests or through the user's pipeline."""

import asyncio
import errno
import math
import os
import random
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack
from contextvars import ContextVar
from copy import copy
from itertools import chain, count, islice
from time import perf_counter

from msgspec import Struct
from msgspec.structs import replace

from streamflow.bench.monitor import Monitor
from streamflow.bench.options import LoadOptions
from streamflow.bench.prompts import Session, Source, Step
from streamflow.bench.report import Run
from streamflow.bench.tally import Round, Tally
from streamflow.bench.targets import Sample, Target, TimedModel
from streamflow.bench.verdicts import parse_objectives
from streamflow.errors import Disposition, StreamflowError
from streamflow.flow import CancelToken, Flow
from streamflow.jobs.budget import BudgetAccount
from streamflow.jobs.pipelines.pipeline import Pipeline
from streamflow.jobs.pipelines.runner import Runner, is_cancellation
from streamflow.jobs.rows import Row
from streamflow.jobs.scope import RowScope
from streamflow.llm.errors import LoopError, ProviderError
from streamflow.llm.messages import Message
from streamflow.llm.model import Listener, ManagedModel, Reply, Request
from streamflow.llm.resource import Resource
from streamflow.llm.usage import Account, Meter

_LONGEST_RAMP = 10.0
_SETTLING_SECONDS = 0.1  # the transport holds a connection back after its first stream, which would delay a trace
_AHEAD, _SPARE_SECONDS = 32, 0.001  # how many of a trace's prompts are written before they are due, and how far apart
_BACKLOG = 4096  # finished prompts that may wait to be counted, so that a slow disk holds back no request


_current_model: ContextVar[TimedModel] = ContextVar("timed_model")


class Work(Resource):
    """Sends a session's steps. Any whole reply will do, even one that is cut off."""

    converses = False
    """Whether a prompt's time is worth reporting even when it makes one request."""

    def __init__(self, embed: bool = False) -> None:
        self._embed = embed

    async def do(self, session: Session, model: TimedModel) -> None:
        messages: tuple[Message, ...] = ()
        for step in session.steps:
            if step.pause:
                await asyncio.sleep(step.pause)
            messages += step.messages
            more = step is not session.steps[-1]
            request = Request(messages, session.prompt.tools, None, _parameters(session, step), True, more, self._embed)
            reply = await model.complete(request)
            messages += (step.recorded or reply.message,)


class PipelineWork(Work):
    """Runs a pipeline as a job would, with the endpoint under test in the place of its model."""

    converses = True

    def __init__(self, pipeline: Pipeline, account: Account, token: CancelToken) -> None:
        super().__init__()
        self._pipeline = copy(pipeline)
        self._pipeline.model = _Switch(pipeline.model)
        self._scope = RowScope(account=account, token=token)

    async def open(self, stack: AsyncExitStack) -> None:
        pipeline = await stack.enter_async_context(self._pipeline)
        config = pipeline.config.replace(options=replace(pipeline.config.options, allow_truncated=True))
        self._runner = Runner(pipeline, self._scope, config=config)

    async def do(self, session: Session, model: TimedModel) -> None:
        _current_model.set(model)
        prompt = replace(session.prompt, parameters=_parameters(session, session.steps[0]) or None)
        error = (await self._runner.run(Row(b"", 0, prompt))).error
        # A reply that reached its cap may be no answer for the pipeline, but the server did as it was asked.
        was_capped = isinstance(error, LoopError) and model.calls and model.calls[-1][0].stop_reason == "length"
        if error is not None and not was_capped:
            raise error


class _Switch(ManagedModel):
    """Passes each call to the prompt that it belongs to."""

    def __init__(self, original: ManagedModel | None) -> None:
        self.name = original.name if original else "bench"
        self.context_window = original.context_window if original else None

    async def complete(self, request: Request, listen: Listener | None = None) -> Reply:
        return await _current_model.get().complete(request, listen)


class Rig(Struct):
    """What all the loads of a benchmark share. Times count from `origin`.

    `batch` prompts make one request for embeddings.
    Once there is a `stop`, nothing more is sent, and what is in flight finishes. `token` stops that too.
    """

    options: LoadOptions
    source: Source
    batch: int | None
    work: Work
    budget: BudgetAccount
    token: CancelToken
    log: Callable[[Sample], Awaitable[None]] | None
    origin: float
    stop: BaseException | None = None


class _Ticket(Struct):
    """A prompt to send. A warm-up has no `index`, and only a rate or a trace sets a time at which it is `due`."""

    session: Session
    index: int | None
    due: float | None = None


class LoadGenerator:
    """Each round warms up and goes on into its measured part without a pause, so that it starts at full load."""

    def __init__(self, rig: Rig, target: Target, level: float, compared: bool) -> None:
        options = rig.options
        self._rig, self._target, self._compared = rig, target, compared
        self._level = level
        self._cap = int(level) if options.kind == "concurrency" else options.max_concurrency
        self._monitor = Monitor(rig.origin, rig.budget)
        objectives = parse_objectives(options.slo)
        self.tally = Tally(target.name, {options.kind: level}, objectives, self._monitor)
        self._requests, self.rounds = options.requests_at(level), 1
        self._fewest = max((each.fewest for each in objectives if options.may_prolong(target.is_priced)), default=1)
        if options.keeps_clock:
            length = rig.source.description["prompts"]
            self._requests, self._fewest = min(options.requests or length, length), min(self._fewest, length)
        elif compared:
            # A round too short to fill every stream would not be this load.
            most = (
                self._requests if options.rate else options.rounds if options.duration else self._requests // self._cap
            )
            self.rounds = min(options.rounds, max(most, 1))
        self._warming = _batched(rig.source.stream(warming=True, compared=compared), rig.batch)
        self._measured = _batched(rig.source.stream(warming=False, compared=compared), rig.batch)
        self._written: deque[Session] = deque()
        self._random = random.Random(options.seed)
        self._indexes = count()
        self._round, self._prolonged = Round(), False

    def run(self) -> Run:
        """The figures so far."""
        run = self.tally.run(self._cap, self._rig.source.sets_lengths, complete=self._rig.stop is None)
        if self._prolonged:
            run.warnings.append(f"measuring went on for longer, as the SLO takes {self._fewest:,} requests to judge")
        return run

    async def send_round(self) -> None:
        rig, target = self._rig, self._target
        if target.prompt_seconds is None and rig.options.warmup is None:
            # One goes alone, to check the endpoint and to learn how long the ramp should be.
            ((_, trial),) = await Flow([_Ticket(next(self._warming), None)]).map(self._send).collect(token=rig.token)
            target.prompt_seconds = trial.ended - trial.began
        this = self._round = self.tally.start_round()
        async with AsyncExitStack() as watch:
            flow = Flow(self._tickets(watch))
            sent = flow.map(self._send, concurrency=self._cap, ordered=False, window=self._cap + _BACKLOG)
            async with sent.open(token=rig.token) as finished:
                async for ticket, model in finished:
                    if ticket.index is not None:
                        await self._count(ticket.index, ticket.due, model)
        if this.prompts:
            target.prompt_seconds = this.busy / this.prompts

    async def _tickets(self, watch: AsyncExitStack) -> AsyncIterator[_Ticket]:
        """The warm-up, and then the measured prompts, for which the monitor is put on `watch`.

        Each is sent when a stream is free for it, and not before it is due.
        """
        rig, this, options = self._rig, self._round, self._rig.options
        began = perf_counter()
        warmup, gap = self._ramp()
        for place in range(warmup):
            # Streams that start together stay together, and would hit the server and the client in waves.
            if options.rate or not this.ends:
                await self._wait_until(began + place * gap)
            if rig.stop is not None:
                return
            yield _Ticket(next(self._warming), None)
        if options.keeps_clock:
            await self._wait_until(perf_counter() + _SETTLING_SECONDS)
        await watch.enter_async_context(self._monitor.watching(self._target.metrics))
        for ticket in self._schedule(max(began + warmup * gap, perf_counter()) if options.rate else perf_counter()):
            if ticket.due is not None:
                await self._wait_until(ticket.due)
            if rig.stop is not None:
                break
            this.mark(perf_counter())
            yield ticket
        this.close(perf_counter())

    def _schedule(self, began: float) -> Iterator[_Ticket]:
        """A round's share of the prompts or of the duration, and then as many more as the SLO needs and may have."""
        options, level = self._rig.options, self._level
        # The later rounds take the remainder.
        share, fewest = ((n + len(self.tally.rounds) - 1) // self.rounds for n in (self._requests, self._fewest))
        deadline = began + options.duration / self.rounds if options.duration else math.inf
        most = math.inf if options.duration and options.kind == "concurrency" else share
        arrivals = chain(self._arrivals(0, share), self._arrivals(share, fewest))
        for place in count():
            is_enough = place >= most or (place > 0 and perf_counter() >= deadline)
            if is_enough and (place >= fewest or self.tally.can_be_judged):
                return
            session = self._written.popleft() if self._written else next(self._measured)
            due = began + next(arrivals) if options.rate else None
            if options.keeps_clock:
                if (due := began + session.at / level) >= deadline and place >= fewest:
                    return
                session = replace(session, steps=[replace(step, pause=step.pause / level) for step in session.steps])
            self._prolonged |= is_enough
            yield _Ticket(session, next(self._indexes), due)

    async def _wait_until(self, due: float) -> None:
        """A trace writes its next prompts meanwhile, so that long ones delay no burst."""
        while (
            self._rig.options.keeps_clock and len(self._written) < _AHEAD and due - perf_counter() > 3 * _SPARE_SECONDS
        ):
            await asyncio.sleep(_SPARE_SECONDS)
            self._written.append(next(self._measured))
        if (early := due - perf_counter()) > 0:
            await asyncio.sleep(early)

    def _ramp(self) -> tuple[int, float]:
        """How many prompts warm a round up, and the seconds between them. A ramp ends when the first reply does."""
        options, ramp = self._rig.options, min(self._target.prompt_seconds or 0.0, _LONGEST_RAMP)
        if options.rate:
            usual = min(int(self._level * ramp), self._cap)
            return usual if options.warmup is None else options.warmup, 1 / self._level
        if options.warmup is not None or options.keeps_clock:
            return options.warmup or 0, 0.0
        return self._cap, ramp / self._cap

    def _arrivals(self, first: int, end: int) -> Iterator[float]:
        """When those places are due. Poisson arrivals fill just their time, or chance would change the rate."""
        is_poisson, left = self._rig.options.arrivals == "poisson", 1.0
        for place in range(first, end):
            yield (end - (end - first) * left if is_poisson else place) / self._level
            left *= self._random.random() ** (1 / max(end - place - 1, 1))

    async def _send(self, ticket: _Ticket) -> tuple[_Ticket, TimedModel]:
        rig, monitor = self._rig, self._monitor
        model = TimedModel(self._target, Meter(rig.budget), rig.origin)
        monitor.in_flight += 1
        self._round.start(model.began, monitor.in_flight)
        try:
            await rig.work.do(ticket.session, model)
        except (Exception, asyncio.CancelledError) as error:
            if is_cancellation(error):
                raise
            model.fail(error)
            rig.stop = rig.stop or self._reason_to_stop(error)
        finally:
            monitor.in_flight -= 1
        model.end()
        self._round.end(model, measured=ticket.index is not None)
        return ticket, model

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

    async def _count(self, index: int, due: float | None, model: TimedModel) -> None:
        rig, tally = self._rig, self.tally
        if _is_out_of_files(model.error) or not model.calls:
            return
        if model.error is None and (rig.work.converses or len(model.calls) > 1):
            tally.values["conversation_ms"].add((model.ended - model.began) * 1000)
        for call, (sample, chunks) in enumerate(model.calls):
            delay = max(rig.origin + sample.sent_s - due, 0.0) * 1000 if due is not None and not call else None
            sample = replace(sample, name=tally.name, index=index, call=call, send_delay_ms=delay, **tally.load)
            tally.add(sample, chunks)
            if rig.log is not None:
                await rig.log(sample)


def _parameters(session: Session, step: Step) -> dict[str, object]:
    return (session.prompt.parameters or {}) | ({"max_tokens": step.max_tokens} if step.max_tokens else {})


def _batched(sessions: Iterator[Session], size: int | None) -> Iterator[Session]:
    """Each `size` sessions as one request, which holds the last message of each one's first."""
    if size is None:
        return sessions
    batches = ([*islice(sessions, size)] for _ in count())
    return (replace(batch[0], steps=[Step(tuple(s.steps[0].messages[-1] for s in batch), None)]) for batch in batches)


def _is_out_of_files(error: BaseException | None) -> bool:
    return isinstance(error, ProviderError) and error.code == "connect" and os.strerror(errno.EMFILE) in str(error)
