"""The actor: one event loop that runs the rows it is sent, and reports each as it ends."""

import asyncio
import gc
import logging
import os
import pickle
import tempfile
from collections import deque
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from pathlib import Path
from time import monotonic, process_time
from typing import Any

from streamflow.flow import CancelToken, Flow
from streamflow.jobs.executors.local import row_limiter
from streamflow.jobs.executors.ray.account import Branch
from streamflow.jobs.executors.ray.pace import FarPace
from streamflow.jobs.executors.ray.parcel import Parcel
from streamflow.jobs.executors.ray.protocol import (
    Failure,
    Report,
    Task,
    Terms,
    Thrown,
    decode_orders,
    decode_transcript,
    encode,
    encode_report,
)
from streamflow.jobs.executors.ray.sharing import Keys, borrow
from streamflow.jobs.journal.schema import UNENCODABLE, encode_answer
from streamflow.jobs.journal.writer import unwritable
from streamflow.jobs.pipelines.runner import Runner
from streamflow.jobs.rows import Outcome, Row
from streamflow.jobs.scope import RowScope
from streamflow.llm.messages import well_formed
from streamflow.llm.resource import logger
from streamflow.masking import mask, register_secret
from streamflow.providers.pacing.load_balancer import MOST_IN_FLIGHT
from streamflow.providers.retrying_model import RetryingModel

_HEARTBEAT_SECONDS = 0.25
_SPARE_SECONDS = 0.15  # more than it takes from a report to the rows that it asks for
_STALE_SECONDS = 0.5
_MEMORY_SECONDS = 0.5
_BUSY_CPU, _BUSY_MARGIN = 0.7, 8
_MOST_EVENTS = 20_000


class Worker:
    """Has in hand the rows that it can run, and as many more as it would finish while others are fetched.

    Spare rows that have waited behind slow ones go back, for another worker to take.
    """

    def __init__(self) -> None:
        """It takes nothing, since Ray stores a constructor's arguments."""
        self._pieces: list[bytes] = []

    async def take(self, piece: bytes) -> None:
        self._pieces.append(piece)

    async def start(self, terms: Terms, keys: Keys) -> bytes:
        """Open the pipeline in the parcel whose pieces it has taken, and return the first report."""
        parcel = pickle.loads(b"".join(self._pieces))
        self._pieces.clear()
        for name in terms.secret_variables:
            register_secret(os.environ.get(name, "").strip())
        self._terms, self._branch, self._token = terms, Branch(terms), CancelToken()
        self._queue: deque[Task] = deque()
        self._arrived, self._reported, self._settled = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._started_at = self._reported_at = monotonic()
        self._rate = self._cpu_share = 0.0
        self._cpu = process_time()
        self._runner: Runner | None = None
        self._paces: list[FarPace] = []
        logger.addHandler(_Forward(self._branch))
        logger.setLevel(terms.log_level)
        logger.propagate = False
        self._life = asyncio.create_task(self._live(parcel, keys))
        await self._settled.wait()
        return self._take_report()

    async def obey(self, message: bytes) -> None:
        orders = decode_orders(message)
        if not self._queue:
            self._started_at = monotonic()
        self._queue.extend(orders.tasks)
        self._branch.hear(orders.grants)
        if (division := orders.division) is not None:
            for pace, advice in zip(self._paces, division.advice, strict=True):
                pace.follow(advice, division.place, division.workers)
        if orders.draining:
            self._branch.draining.cancel()
            self._branch.news.set()
        self._arrived.set()

    async def report(self) -> bytes:
        """Return soon after there is news, but no oftener than the terms allow."""
        await asyncio.sleep(self._next_report_at - monotonic())
        with suppress(TimeoutError):
            async with asyncio.timeout(_HEARTBEAT_SECONDS):
                await self._branch.news.wait()
        return self._take_report()

    async def stop(self) -> bytes:
        """Cancel the rows under way, close the pipeline, and return the last report."""
        self._token.cancel()
        self._life.cancel()
        await asyncio.wait([self._life])
        return self._take_report()

    async def on_event(self, context: Any, event: Any) -> None:
        """The hook of `--events`. Runs wait if the driver falls behind."""
        self._branch.report.events.append(encode(event))
        self._branch.news.set()
        while len(self._branch.report.events) > _MOST_EVENTS and not self._token.cancelled:
            self._reported.clear()
            await self._reported.wait()

    async def _live(self, parcel: Parcel, keys: Keys) -> None:
        terms, branch = self._terms, self._branch
        try:
            async with AsyncExitStack() as stack:
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="streamflow-")))
                pipeline, environment, models = parcel.unpack(scratch)
                self._paces = await borrow(models, keys, branch, stack)
                await stack.enter_async_context(environment)
                await stack.enter_async_context(pipeline)
                events = self if terms.events else None
                scope = RowScope(
                    job_id=terms.job_id, account=branch, token=self._token, draining=branch.draining, events=events
                )
                runner = Runner(pipeline, scope, environment)
                endpoints = len(pipeline.model.endpoints) if isinstance(pipeline.model, RetryingModel) else 1
                most = max(1, MOST_IN_FLIGHT * endpoints // terms.workers)
                self._limiter = stack.enter_context(row_limiter(pipeline, runner, terms.concurrency or "auto", most))
                self._runner, self._model = runner, pipeline.model
                gc.freeze()  # the process is this job's alone
                gc.set_threshold(50_000, 2, 2)
                self._settled.set()
                await Flow(self._rows()).map(self._run, concurrency=self._limiter, ordered=False).drain()
        except (Exception, SystemExit) as error:
            branch.report.crash = Thrown.of(error)
        finally:
            branch.news.set()
            self._settled.set()

    async def _rows(self) -> AsyncIterator[Row]:
        while True:
            while self._queue and not self._branch.draining.cancelled:
                self._started_at = monotonic()
                yield self._queue.popleft().row()
            self._arrived.clear()
            await self._arrived.wait()

    async def _run(self, row: Row) -> None:
        assert self._runner is not None
        outcome = await self._runner.run(row)
        if (record := outcome.record) is None:
            self._fail(outcome)
        else:
            try:
                body, served = encode_answer(record), str(record.metadata.get("served_model"))
                self._branch.report.answers.append((row.index, body, served, encode(outcome.usage)))
            except UNENCODABLE as error:
                self._fail(unwritable(outcome, error))
        self._branch.news.set()

    def _fail(self, outcome: Outcome) -> None:
        assert outcome.error is not None
        try:
            transcript = encode(outcome.transcript)
            decode_transcript(transcript)  # a hook may have put anything into it
        except UNENCODABLE:
            transcript = b"[]"
        failure = Failure(outcome.row.index, Thrown.of(outcome.error), outcome.usage, transcript)
        self._branch.report.failures.append(failure)

    def _take_report(self) -> bytes:
        branch, now = self._branch, monotonic()
        report, branch.report = branch.report, Report()
        elapsed, self._reported_at = now - self._reported_at, now
        self._next_report_at = now + self._terms.pause(urgent=bool(report.asks or report.settled))
        ended = len(report.answers) + len(report.failures)
        used, self._cpu = process_time() - self._cpu, process_time()
        self._rate, self._cpu_share = _smoothed(self._rate, ended, elapsed), _smoothed(self._cpu_share, used, elapsed)
        if branch.draining.cancelled or now - self._started_at > _STALE_SECONDS:
            report.returned = [task.index for task in self._queue]
            self._queue.clear()
            self._rate = 0.0
        if self._runner is not None:
            report.in_tools, places = self._runner.in_tools, self._limiter.limit
            if self._cpu_share > _BUSY_CPU:  # rows in tools are then queuing for the core, while another may be idle
                places = min(places, max(0, self._limiter.active - report.in_tools) + _BUSY_MARGIN)
            report.wanted = places + int(self._rate * _SPARE_SECONDS)
            report.load = self._model.load() if self._model else report.load
        report.traffic = [pace.take_traffic() for pace in self._paces]
        branch.news.clear()
        self._reported.set()
        return encode_report(report)


def _smoothed(rate: float, amount: float, elapsed: float) -> float:
    """A rate per second, brought up to date with the `amount` of the last `elapsed` seconds."""
    return rate + (amount - rate * elapsed) / max(elapsed, _MEMORY_SECONDS)


class _Forward(logging.Handler):
    def __init__(self, branch: Branch) -> None:
        super().__init__()
        self._branch = branch

    def emit(self, record: logging.LogRecord) -> None:
        self._branch.report.logs.append((record.levelno, mask(well_formed(self.format(record)))))
