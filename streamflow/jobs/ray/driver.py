"""Deals a job's rows to the workers that have room for them, and takes in what they report."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterable, Coroutine, Sequence
from contextlib import AsyncExitStack
from time import monotonic
from typing import Any

from ray.exceptions import RayError

from streamflow.errors import mask
from streamflow.flow import Flow, RateLimiter
from streamflow.jobs.environments.process import finish
from streamflow.jobs.errors import JobStoppedError
from streamflow.jobs.events import EventLog
from streamflow.jobs.job import Job
from streamflow.jobs.journal.format import decode_record
from streamflow.jobs.ray.cluster import cluster_at
from streamflow.jobs.ray.link import Link
from streamflow.jobs.ray.parcel import Parcel
from streamflow.jobs.ray.protocol import Report, Terms, decode_transcript
from streamflow.jobs.ray.sharing import Keys, lend, limiters
from streamflow.jobs.rows import Outcome, Row
from streamflow.llm.model import Load
from streamflow.providers.stack import Stack

_READ_AHEAD = 512
_MOST_LOSSES = 3
# A call through Ray costs the driver as much as a few dozen rows, so the more workers, the less often each is heard.
_GATHER_SECONDS_EACH, _LONGEST_GATHER = 0.004, 0.04
_PATIENCE_SECONDS = 30.0
_NO_WORKER = "a Ray worker"


class Driver:
    """Holds the rows that the workers want, as many finished ones, and a few hundred that wait for a worker."""

    def __init__(self, job: Job, parcel: Parcel, models: Sequence[Stack]) -> None:
        self._job, self._parcel, self._models = job, parcel, models
        self._log = next((hook for hook in job.config.hook_objects if isinstance(hook, EventLog)), None)
        self._waiting: deque[Row] = deque()
        self._finished: deque[Outcome] = deque()
        self._unfinished = 0
        self._served: str | None = None
        self._links: list[Link] = []
        self._losses: dict[int, list[float]] = {}  # when each row has gone down with a worker
        self._past = Load()  # the totals of workers that are gone
        self._needed, self._room, self._changed, self._dealable = (asyncio.Event() for _ in range(4))
        self._tasks: list[asyncio.Task[None]] = []
        self._failure: BaseException | None = None

    async def outcomes(self, rows: AsyncIterable[Row]) -> AsyncGenerator[Outcome, None]:
        """Each outcome as it finishes. After a failure upstream, the rows under way finish first."""
        async with AsyncExitStack() as stack:
            stack.callback(self._keep_the_rest)
            stack.push_async_callback(lambda: finish(_cancel(self._tasks)))
            self._job.load = self._load
            self._start(self._employ(), self._tasks)
            reading = asyncio.create_task(self._read(rows), name="streamflow ray read")
            reading.add_done_callback(lambda _: self._changed.set())
            self._tasks.append(reading)
            while self._unfinished or not reading.done():
                await self._changed.wait()
                self._changed.clear()
                if self._failure is not None:
                    raise self._failure
                while self._finished:
                    self._unfinished -= 1
                    yield self._finished.popleft()
                    self._dealable.set()
        reading.result()

    def _keep_the_rest(self) -> None:
        """Answers that no later stage will see in this run are not bought again in the next."""
        if not self._job.keeps_answers:
            for outcome in self._finished:
                self._job.journal.keep(outcome)

    def _start(self, work: Coroutine[Any, Any, None], tasks: list[asyncio.Task[None]]) -> None:
        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled():
                self._failure = self._failure or task.exception()
                self._changed.set()

        tasks.append(asyncio.create_task(work, name="streamflow ray"))
        tasks[-1].add_done_callback(ended)

    async def _read(self, rows: AsyncIterable[Row]) -> None:
        runner, waiting = self._job.runner(), self._waiting
        async with Flow(rows).open() as opened:
            async for row in opened:
                self._unfinished += 1
                if row.state is not None or row.prompt.error is not None:  # no model is needed
                    self._finished.append(await runner.run(row))
                    self._changed.set()
                else:
                    if not waiting:
                        self._needed.set()
                        self._dealable.set()
                    waiting.append(row)
                while len(waiting) >= _READ_AHEAD or (not waiting and self._backed_up()):
                    self._room.clear()
                    await self._room.wait()

    def _backed_up(self) -> bool:
        """Whether the later stages are the slower ones."""
        done = len(self._finished)
        return done > _READ_AHEAD and done > sum(link.latest.wanted for link in self._links if link.latest)

    async def _keep_dealing(self) -> None:
        waiting = self._waiting
        while True:
            await self._dealable.wait()
            self._dealable.clear()
            if waiting and not self._job.draining.cancelled and not self._backed_up():
                links = sorted(self._links, key=lambda link: link.room)
                for place, link in enumerate(links):
                    if count := min(link.room, len(waiting) // (len(links) - place)):
                        link.send([waiting.popleft() for _ in range(count)])
                        self._job.busy += count
            self._room.set()

    async def _employ(self) -> None:
        """Keep the workers until cancelled. A job with nothing to buy never needs Ray."""
        job, tasks = self._job, list[asyncio.Task[None]]()
        async with AsyncExitStack() as stack:
            stack.push_async_callback(_cancel, dealing := list[asyncio.Task[None]]())
            self._start(self._keep_dealing(), dealing)
            await self._needed.wait()
            job.waiting_for = _NO_WORKER
            keys = await lend(self._models, job.pipeline.model, job.ledger, stack)
            cluster = await stack.enter_async_context(cluster_at(job.options.ray or "local"))
            stack.push_async_callback(_cancel, tasks)
            shared, fixed = limiters(self._models, keys), job.ledger.concurrency
            count = job.options.workers or max(1, cluster.cpus)
            count = min(count, fixed or count)
            # More workers than cores may wait for a cluster to grow, but on one machine they share what there is.
            cpus = 0 if job.options.ray == "local" and count > cluster.cpus else 1
            for place in range(count):
                terms = self._terms(count, fixed and len(range(place, fixed, count)))
                self._start(self._keep_worker(terms, keys, shared, cpus), tasks)
            self._start(self._warn_of_absence(count), tasks)
            await job.draining.wait()
            for link in self._links:
                link.drain()
            await asyncio.Future()

    def _terms(self, workers: int, concurrency: int | None) -> Terms:
        job, gather = self._job, min(_GATHER_SECONDS_EACH * workers, _LONGEST_GATHER)
        told = (self._log is not None, job.logger.getEffectiveLevel(), gather)
        return Terms(job.id, workers, concurrency, job.ledger.stall_timeout, job.ledger.remaining, *told)

    async def _warn_of_absence(self, count: int) -> None:
        """Ray waits without end for room for an actor."""
        job, absent, seen = self._job, 0.0, count
        while True:
            await asyncio.sleep(pause := min(_PATIENCE_SECONDS, job.options.stall_timeout))
            working = sum(link.latest is not None for link in self._links)
            absent = 0.0 if working else absent + pause
            if absent >= job.options.stall_timeout:
                raise JobStoppedError(
                    f"Ray has had no free CPU for a worker for {absent:.0f} s (--stall-timeout allows more)", code="ray"
                )
            if working < seen:
                job.logger.warning("%d of %d workers are waiting for a free CPU in Ray", count - working, count)
            seen = working

    async def _keep_worker(self, terms: Terms, keys: Keys, shared: Sequence[RateLimiter], cpus: int) -> None:
        job, false_starts = self._job, 0
        while not job.draining.cancelled:
            link = Link(job.ledger, shared, self._hear)
            self._links.append(link)
            try:
                await link.serve(self._parcel, terms, keys, cpus)
            except RayError as error:
                why = mask(str(error).strip().splitlines()[-1].partition(". ")[0])
                false_starts = 0 if link.latest else false_starts + 1
                if false_starts == _MOST_LOSSES:
                    raise JobStoppedError(f"Ray's workers cannot start: {why}", code="ray") from None
                job.logger.warning("a worker was lost, and its %d rows will run again: %s", len(link.rows), why)
                self._count_losses(link, why)
            finally:
                self._take_back(link, list(link.rows))
                self._links.remove(link)
                job.waiting_for = _NO_WORKER  # until another reports
                if link.latest is not None:
                    gone = link.latest.load
                    self._past = _sum([self._past, Load(None, 0, 0, None, 0, gone.retries, gone.throttled)])

    def _count_losses(self, link: Link, why: str) -> None:
        """Stop the job at a row that seems to kill its workers, which would otherwise be bought without end."""
        for row in link.rows.values():
            losses = self._losses.setdefault(row.index, [])
            # When a node goes, its rows may be dealt to its other workers before they too are known to be lost.
            if not losses or link.heard_at > losses[-1]:
                losses.append(monotonic())
            if len(losses) == _MOST_LOSSES:
                problem = f"{_MOST_LOSSES} workers have died with {row.prompt.place} among their rows: {why}"
                self._job.draining.cancel(JobStoppedError(problem, code="ray"))

    async def _hear(self, link: Link, report: Report) -> None:
        job, finished, rows = self._job, self._finished, link.rows
        for index, body, served, usage in report.answers:
            row = rows.pop(index)
            # Decoding and encoding again would be much of the driver's work. The last stage reads only the model.
            if served == self._served and not job.keeps_answers:
                finished.append(Outcome(row, "accepted", encoded=bytes(body)))
                continue
            self._served, record = served, decode_record(body)
            record.metadata.update(row.place)
            outcome = Outcome(row, "accepted", record, None, usage)
            finished.append(job.journal.keep(outcome) if job.keeps_answers else outcome)
        for failure in report.failures:
            row, error = rows.pop(failure.index), failure.thrown.error()
            if job.leaves_pending(error):
                job.draining.cancel(error)
            else:
                transcript = decode_transcript(failure.transcript)
                finished.append(Outcome(row, "failed", None, error, failure.usage, transcript))
        job.waiting_for = None
        job.busy -= len(report.answers) + len(report.failures)
        job.config.tools_running = sum(each.latest.in_tools for each in self._links if each.latest)
        self._take_back(link, report.returned)
        self._changed.set()
        for level, message in report.logs:
            job.logger.log(level, "%s", message)
        if self._log is not None:
            for event in report.events:
                await self._log.on_event(None, event)
        if report.crash is not None:
            raise report.crash.error()

    def _take_back(self, link: Link, indexes: list[int]) -> None:
        self._waiting.extendleft(map(link.rows.pop, reversed(indexes)))
        self._job.busy -= len(indexes)
        self._dealable.set()

    def _load(self) -> Load:
        return _sum([self._past, *(link.latest.load for link in self._links if link.latest)])


def _sum(loads: list[Load]) -> Load:
    def total(name: str) -> int:
        return sum(getattr(load, name) for load in loads)

    counts = {name: total(name) for name in ("in_flight", "waiting", "backing_off", "retries", "throttled")}
    return Load(waiting_for=max(loads, key=lambda load: load.waiting).waiting_for, **counts)


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
