"""Keeps a job's workers: starts them, replaces those that are lost, and holds them all to one pace."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from time import monotonic

from ray.exceptions import RayError

from streamflow.flow import Flow
from streamflow.jobs.errors import JobStoppedError
from streamflow.jobs.executors.base import ExecutorSetup, ExecutorStatus
from streamflow.jobs.executors.ray.cluster import cluster_at
from streamflow.jobs.executors.ray.link import Link
from streamflow.jobs.executors.ray.pace import part
from streamflow.jobs.executors.ray.parcel import Parcel
from streamflow.jobs.executors.ray.protocol import Advice, Division, Report, Terms
from streamflow.jobs.executors.ray.sharing import Shared, lend
from streamflow.jobs.scope import RowScope
from streamflow.llm.model import Load
from streamflow.masking import MASK, mask, mask_secrets
from streamflow.providers.retrying_model import RetryingModel

_MOST_LOSSES = 3
_PATIENCE_SECONDS = 30.0
_NO_WORKER = "a Ray worker"


class Staff:
    """`links` lead to the workers. Each report goes to `hear`, and the rows of a worker that is gone to `take_back`."""

    def __init__(
        self,
        setup: ExecutorSetup,
        scope: RowScope,
        parcel: Parcel,
        models: Sequence[RetryingModel],
        hear: Callable[[Link, Report], Awaitable[None]],
        take_back: Callable[[Link, list[int]], None],
    ) -> None:
        self.links: list[Link] = []
        self._setup, self._scope, self._parcel, self._models = setup, scope, parcel, models
        self._waiting_for: str | None = None
        self._pass_on, self._take_back = hear, take_back
        self._shared = Shared()
        self._advised: tuple[list[Advice], list[Link]] = ([], [])
        self._losses: dict[int, list[float]] = {}  # when each row has gone down with a worker
        self._past = Load()  # the totals of workers that are gone

    @property
    def reports(self) -> list[Report]:
        """The latest from each worker that has started."""
        return [link.latest for link in self.links if link.latest is not None]

    def status(self) -> ExecutorStatus:
        load = _sum([self._past, *(report.load for report in self.reports)])
        return ExecutorStatus(load, self._waiting_for, sum(report.in_tools for report in self.reports))

    async def employ(self) -> None:
        """Keep the workers until cancelled, and then hear their last reports."""
        setup, scope, events = self._setup, self._scope, self._scope.events is not None
        self._waiting_for = _NO_WORKER
        async with AsyncExitStack() as stack:
            self._shared = await lend(self._models, setup.pipeline.model, setup.budget, stack)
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
                terms = Terms(
                    scope.job_id or "", count, concurrency, budget.stall_timeout, remaining, events, level, secret
                )
                duties.append(partial(self._keep_worker, terms, cpus))
            await Flow(duties).map(lambda duty: duty(), concurrency=len(duties), ordered=False).drain()

    async def _pass_on_drain(self) -> None:
        await self._scope.draining.wait()
        for link in self.links:
            link.drain()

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

    async def _keep_worker(self, terms: Terms, cpus: int) -> None:
        setup, scope, false_starts = self._setup, self._scope, 0
        while not scope.draining.cancelled:
            link = Link(setup.budget, self._shared.limiters, self._hear)
            self.links.append(link)
            try:
                await link.serve(self._parcel, terms, self._shared.keys, cpus)
            except RayError as error:
                why = mask(str(error).strip().splitlines()[-1].partition(". ")[0])
                false_starts = 0 if link.latest else false_starts + 1
                if false_starts == _MOST_LOSSES:
                    raise JobStoppedError(f"Ray's workers cannot start: {why}", code="ray") from None
                scope.logger.warning("a worker was lost, and its %d rows will run again: %s", len(link.rows), why)
                self._count_losses(link, why)
            finally:
                self._take_back(link, list(link.rows))
                self.links.remove(link)
                self._waiting_for = _NO_WORKER  # until another reports
                if link.latest is not None:
                    gone = link.latest.load
                    self._past = _sum([self._past, Load(retries=gone.retries, throttled=gone.throttled)])

    def _count_losses(self, link: Link, why: str) -> None:
        """Stop the job at a row that seems to kill its workers, which would otherwise be bought without end."""
        for row in link.rows.values():
            losses = self._losses.setdefault(row.index, [])
            # When a node goes, its rows may be dealt to its other workers before they too are known to be lost.
            if not losses or link.heard_at > losses[-1]:
                losses.append(monotonic())
            if len(losses) == _MOST_LOSSES:
                problem = f"{_MOST_LOSSES} workers have died with {row.prompt.place} among their rows: {why}"
                self._scope.stop(JobStoppedError(problem, code="ray"))

    async def _hear(self, link: Link, report: Report) -> None:
        self._waiting_for = None
        self._keep_pace(report)
        await self._pass_on(link, report)

    def _keep_pace(self, report: Report) -> None:
        """Learn from a report, and tell the running workers if the pace or their number has changed."""
        for pace, traffic in zip(self._shared.paces, report.traffic, strict=False):  # one that failed to start has none
            pace.hear(traffic)
        advice = [pace.advice() for pace in self._shared.paces]
        running = [link for link in self.links if link.latest and link.latest.traffic]
        if (advice, running) != self._advised:
            self._advised = advice, running
            for place, link in enumerate(running):
                link.advise(Division(advice, place, len(running)))


def _sum(loads: list[Load]) -> Load:
    names = ("in_flight", "waiting", "backing_off", "retries", "throttled")
    counts = {name: sum(getattr(load, name) for load in loads) for name in names}
    return Load(waiting_for=max(loads, key=lambda load: load.waiting).waiting_for, **counts)
