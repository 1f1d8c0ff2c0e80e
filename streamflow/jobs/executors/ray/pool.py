"""A job's workers: starts them, replaces those that are lost, and holds them all to one pace."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any

import ray
from msgspec import Raw
from msgspec.structs import replace
from ray.exceptions import RayError

from streamflow.errors import JobStoppedError
from streamflow.flow import Flow
from streamflow.flow.tasks import cancel_all, finish, start_task
from streamflow.jobs.budget import JobBudget
from streamflow.jobs.executors.base import ExecutorSetup, ExecutorStatus
from streamflow.jobs.executors.ray.bundle import PipelineBundle
from streamflow.jobs.executors.ray.cluster import cluster_at
from streamflow.jobs.executors.ray.limits import BudgetServer, Keys, Limiter, SharedModels, part, share_models
from streamflow.jobs.executors.ray.protocol import (
    Division,
    EndpointLimits,
    Grant,
    Orders,
    Report,
    WorkerConfig,
    decode_report,
    encode,
)
from streamflow.jobs.executors.ray.worker import Worker
from streamflow.jobs.journal.writer import Journal
from streamflow.jobs.rows import Row
from streamflow.jobs.scope import RowScope
from streamflow.llm import tracing
from streamflow.llm.model import Load
from streamflow.masking import MASK, mask, mask_secrets
from streamflow.providers.retry import RetryingModel

if TYPE_CHECKING:
    from streamflow.jobs.executors.ray.driver import Driver

_CLOSE_SECONDS = 10.0
_MOST_LOSSES = 3
_PATIENCE_SECONDS = 30.0
_NO_WORKER = "a Ray worker"


class WorkerHandle:
    """`rows` are those in the worker's hands, by index, and `latest` is its last report once it has started."""

    def __init__(self, budget: JobBudget, limiters: Sequence[Limiter], pool: "WorkerPool") -> None:
        self.rows: dict[int, Row] = {}
        self.latest: Report | None = None
        self.heard_at = 0.0
        self._budget, self._pool = budget, pool
        self._server = BudgetServer(budget, limiters, self._grant)
        self._orders, self._due = Orders(), asyncio.Event()
        self._ending = False

    @property
    def room(self) -> int:
        return max(0, self.latest.wanted - len(self.rows)) if self.latest else 0

    def send(self, row: Row, encoded: Raw) -> None:
        self.rows[row.index] = row
        self._orders.rows.append(encoded)
        self._due.set()

    async def reload_calls(self, journal: Journal) -> None:
        """Give its rows all that they have saved, for another worker to go on from."""
        rows = list(self.rows.values())
        for row, calls in zip(rows, await journal.read_calls(rows), strict=True):
            self.rows[row.index] = replace(row, calls=calls)

    def advise(self, division: Division) -> None:
        self._orders.division = division
        self._due.set()

    def drain(self) -> None:
        self._orders.draining = True
        self._due.set()

    async def serve(self, bundle: PipelineBundle, config: WorkerConfig, keys: Keys, cpus: int) -> None:
        """Run an actor until it is lost, which raises a `RayError`. Cancelling closes it, and hears its last report."""
        actor: Any = ray.remote(Worker).options(num_cpus=cpus, scheduling_strategy="SPREAD").remote()
        calls: list[asyncio.Task[None]] = []
        lost = False
        try:
            for piece in bundle.pieces():
                await actor.take.remote(piece)
            await self._receive(await actor.start.remote(config, keys))
            loops = (self._keep_listening(actor), self._keep_ordering(actor, config))
            calls += (start_task(each, "streamflow worker") for each in loops)
            done, _ = await asyncio.wait(calls, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
        except RayError:
            lost = True
            raise
        finally:
            await finish(self._close(actor, calls, lost))

    async def _keep_ordering(self, actor: Any, config: WorkerConfig) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            orders, self._orders = self._orders, Orders()
            orders.remaining = (left := self._budget.remaining) and left / config.workers
            pause = config.pause(urgent=bool(orders.grants))
            await asyncio.gather(actor.receive.remote(encode(orders)), asyncio.sleep(pause))

    async def _keep_listening(self, actor: Any) -> None:
        while not self._ending:
            await self._receive(await actor.report.remote(self._pool.answer_bytes()))

    async def _receive(self, message: bytes) -> None:
        report = self.latest = decode_report(message)
        self.heard_at = monotonic()
        self._server.receive(report)
        await self._pool.receive(self, report)

    async def _close(self, actor: Any, calls: list[asyncio.Task[None]], lost: bool) -> None:
        self._ending, accounted = True, False
        try:
            if self.latest is not None and not lost:
                with suppress(RayError, TimeoutError):
                    async with asyncio.timeout(_CLOSE_SECONDS):
                        last = actor.stop.remote()
                        # The report that is on its way holds answers that were paid for.
                        await asyncio.gather(*calls[:1], return_exceptions=True)
                        await self._receive(await last)
                        accounted = True
        finally:
            ray.kill(actor)  # one that is merely out of reach must not go on spending either
            await cancel_all(*calls)
            await self._server.close(accounted=accounted)

    def _grant(self, number: int, grant: Grant) -> None:
        self._orders.grants[number] = grant
        self._due.set()


class WorkerPool:
    """Keeps `workers`. Their reports go to `driver`, and so do the rows of one that is gone."""

    def __init__(
        self,
        setup: ExecutorSetup,
        scope: RowScope,
        bundle: PipelineBundle,
        models: Sequence[RetryingModel],
        driver: "Driver",
    ) -> None:
        self.workers: list[WorkerHandle] = []
        self._setup, self._scope, self._bundle, self._models = setup, scope, bundle, models
        self._waiting_for: str | None = None
        self._driver = driver
        self._shared = SharedModels()
        self._advised: tuple[list[EndpointLimits], list[WorkerHandle]] = ([], [])
        self._losses: dict[int, list[float]] = {}  # when each row has gone down with a worker
        self._past = Load()  # the totals of workers that are gone

    @property
    def reports(self) -> list[Report]:
        """The latest from each worker that has started."""
        return [worker.latest for worker in self.workers if worker.latest is not None]

    def status(self) -> ExecutorStatus:
        load = _sum([self._past, *(report.load for report in self.reports)])
        return ExecutorStatus(load, self._waiting_for, sum(report.in_tools for report in self.reports))

    async def run(self) -> None:
        """Keep the workers until cancelled, and then hear their last reports."""
        setup, scope, events = self._setup, self._scope, self._scope.events is not None
        self._waiting_for = _NO_WORKER
        async with AsyncExitStack() as stack:
            self._shared = await share_models(self._models, setup.pipeline.model, setup.budget, stack)
            cluster = await stack.enter_async_context(cluster_at(setup.options.ray or "local"))
            budget, fixed = setup.budget, setup.budget.concurrency
            count = setup.options.workers or max(1, cluster.cpus)
            count = min(count, fixed or count)
            # More workers than cores may wait for a cluster to grow, but on one machine they share what there is.
            cpus = 0 if setup.options.ray == "local" and count > cluster.cpus else 1
            duties: list[Callable[[], Awaitable[None]]] = [partial(self._warn_of_absence, count), self._pass_on_drain]
            remaining = budget.remaining and budget.remaining / count
            secret = tuple(name for name, value in os.environ.items() if mask_secrets(value.strip()) == MASK)
            for place in range(count):
                concurrency, level = fixed and part(fixed, place, count), scope.logger.getEffectiveLevel()
                traced = None if tracing.tracer is None else tracing.tracer.elsewhere
                config = WorkerConfig(
                    scope.job_id or "",
                    count,
                    concurrency,
                    budget.stall_timeout,
                    remaining,
                    events,
                    level,
                    secret,
                    traced,
                )
                duties.append(partial(self._keep_worker, config, cpus))
            await Flow(duties).map(lambda duty: duty(), concurrency=len(duties), ordered=False).drain()

    async def _pass_on_drain(self) -> None:
        await self._scope.draining.wait()
        for worker in self.workers:
            worker.drain()

    async def _warn_of_absence(self, count: int) -> None:
        """Ray waits without end for room for an actor."""
        setup, scope, absent, seen = self._setup, self._scope, 0.0, count
        while True:
            await asyncio.sleep(pause := min(_PATIENCE_SECONDS, setup.options.stall_timeout))
            working = len(self.reports)
            absent = 0.0 if working else absent + pause
            if absent >= setup.options.stall_timeout:
                raise JobStoppedError(
                    f"Ray has had no free CPU for a worker for {absent:.0f} s (--stall-timeout allows more)", code="ray"
                )
            if working < seen:
                scope.logger.warning("%d of %d workers are waiting for a free CPU in Ray", count - working, count)
            seen = working

    async def _keep_worker(self, config: WorkerConfig, cpus: int) -> None:
        setup, scope, false_starts = self._setup, self._scope, 0
        while not scope.draining.cancelled:
            worker = WorkerHandle(setup.budget, self._shared.limiters, self)
            self.workers.append(worker)
            try:
                await worker.serve(self._bundle, config, self._shared.keys, cpus)
            except RayError as error:
                why = mask(str(error).strip().splitlines()[-1].partition(". ")[0])
                false_starts = 0 if worker.latest else false_starts + 1
                if false_starts == _MOST_LOSSES:
                    raise JobStoppedError(f"Ray's workers cannot start: {why}", code="ray") from None
                scope.logger.warning(
                    "a worker was lost, and its %d rows will go on elsewhere: %s", len(worker.rows), why
                )
                self._count_losses(worker, why)
                await worker.reload_calls(setup.journal)
            finally:
                self._driver.take_back(worker, list(worker.rows))
                self.workers.remove(worker)
                self._waiting_for = _NO_WORKER  # until another reports
                if worker.latest is not None:
                    gone = worker.latest.load
                    self._past = _sum([self._past, Load(retries=gone.retries, throttled=gone.throttled)])

    def _count_losses(self, worker: WorkerHandle, why: str) -> None:
        """Stop the job at a row that seems to kill its workers, which would otherwise be bought without end."""
        for row in worker.rows.values():
            losses = self._losses.setdefault(row.index, [])
            # When a node goes, its rows may be dealt to its other workers before they too are known to be lost.
            if not losses or worker.heard_at > losses[-1]:
                losses.append(monotonic())
            if len(losses) == _MOST_LOSSES:
                problem = f"{_MOST_LOSSES} workers have died with {row.prompt.place} among their rows: {why}"
                self._scope.stop(JobStoppedError(problem, code="ray"))

    def answer_bytes(self) -> int:
        """About how many bytes of answers a worker's next report may bring."""
        return self._driver.answer_bytes() // len(self.workers)

    async def receive(self, worker: WorkerHandle, report: Report) -> None:
        self._waiting_for = None
        self._keep_pace(report)
        await self._driver.receive(worker, report)

    def _keep_pace(self, report: Report) -> None:
        """Learn from a report, and tell the running workers if the pace or their number has changed."""
        for pace, traffic in zip(self._shared.paces, report.traffic, strict=False):  # one that failed to start has none
            pace.receive(traffic)
        advice = [pace.advice() for pace in self._shared.paces]
        running = [worker for worker in self.workers if worker.latest and worker.latest.traffic]
        if (advice, running) != self._advised:
            self._advised = advice, running
            for place, worker in enumerate(running):
                worker.advise(Division(advice, place, len(running)))


def _sum(loads: list[Load]) -> Load:
    names = ("in_flight", "waiting", "backing_off", "retries", "throttled")
    counts = {name: sum(getattr(load, name) for load in loads) for name in names}
    return Load(waiting_for=max(loads, key=lambda load: load.waiting).waiting_for, **counts)
