"""The actor: one event loop that runs the rows it is sent, and reports each as it ends."""

import asyncio
import gc
import logging
import os
import pickle
import sys
import tempfile
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from time import monotonic, process_time
from typing import Any

from streamflow.flow import CancelToken, Flow
from streamflow.flow.tasks import start_task
from streamflow.jobs.budget import OldestFirst
from streamflow.jobs.executors.base import row_limiter
from streamflow.jobs.executors.ray.bundle import PipelineBundle
from streamflow.jobs.executors.ray.limits import BudgetClient, Keys, RemoteLimits, open_shared_models
from streamflow.jobs.executors.ray.protocol import (
    Answer,
    Failure,
    RemoteError,
    WorkerConfig,
    decode_orders,
    decode_row,
    decode_transcript,
    encode,
    encode_report,
)
from streamflow.jobs.journal.schema import UNENCODABLE, encode_answer
from streamflow.jobs.journal.writer import unwritable
from streamflow.jobs.pipelines.runner import Runner
from streamflow.jobs.rows import Outcome, Row
from streamflow.jobs.scope import RowScope
from streamflow.llm.messages import well_formed
from streamflow.llm.model import Listener, Reply, Request
from streamflow.llm.replay import PaidModel, SavedCalls
from streamflow.llm.resource import logger
from streamflow.masking import mask, register_secret
from streamflow.providers.pacing.load_balancer import MOST_IN_FLIGHT
from streamflow.providers.retry import RetryingModel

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

    async def start(self, config: WorkerConfig, keys: Keys) -> bytes:
        """Open the pipeline in the bundle whose pieces it has taken, and return the first report."""
        bundle = pickle.loads(b"".join(self._pieces))
        self._pieces.clear()
        for name in config.secret_variables:
            register_secret(os.environ.get(name, "").strip())
        self._config, self._client, self._token = config, BudgetClient(config), CancelToken()
        self._queue: deque[Row] = deque()
        self._answers: deque[Answer] = deque()
        self._scope = self._new_scope()
        self._arrived, self._reported, self._settled = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._started_at = self._reported_at = monotonic()
        self._rate = self._cpu_share = 0.0
        self._cpu = process_time()
        self._runner: Runner | None = None
        self._paces: list[RemoteLimits] = []
        logger.addHandler(_Forward(self._client))
        logger.setLevel(config.log_level)
        logger.propagate = False
        self._life = start_task(self._live(bundle, keys), "streamflow worker")
        await self._settled.wait()
        return self._take_report()

    async def receive(self, message: bytes) -> None:
        orders = decode_orders(message)
        if not self._queue:
            self._started_at = monotonic()
        self._queue.extend(map(decode_row, orders.rows))
        self._client.receive(orders)
        if (division := orders.division) is not None:
            for pace, advice in zip(self._paces, division.advice, strict=True):
                pace.follow(advice, division.place, division.workers)
        self._arrived.set()

    async def report(self, answer_bytes: int) -> bytes:
        """Return soon after there is news, but no oftener than is allowed. Answers past `answer_bytes` stay here."""
        await asyncio.sleep(self._next_report_at - monotonic())
        with suppress(TimeoutError):
            async with asyncio.timeout(_HEARTBEAT_SECONDS):
                await self._client.news.wait()
        return self._take_report(answer_bytes)

    async def stop(self) -> bytes:
        """Cancel the rows under way, close the pipeline, and return the last report."""
        self._token.cancel()
        self._life.cancel()
        await asyncio.wait([self._life])
        return self._take_report()

    async def on_event(self, context: Any, event: Any) -> None:
        """The hook of `--events`. Runs wait if the driver falls behind."""
        self._client.report.events.append(encode(event))
        self._client.news.set()
        while len(self._client.report.events) > _MOST_EVENTS and not self._token.cancelled:
            self._reported.clear()
            await self._reported.wait()

    def _new_scope(self) -> RowScope:
        config, client = self._config, self._client
        return RowScope(
            job_id=config.job_id,
            account=client,
            token=self._token,
            draining=client.draining,
            events=self if config.events else None,
            save_call=self._save_call,
            oldest_first=None if config.remaining is None else OldestFirst(client),
        )

    def _save_call(self, row: Row, key: bytes, value: bytes | None) -> None:
        self._client.report.calls.append((row.index, key, value))
        self._client.news.set()

    async def _live(self, bundle: PipelineBundle, keys: Keys) -> None:
        config, client = self._config, self._client
        try:
            async with AsyncExitStack() as stack:
                if config.traced is not None:
                    stack.enter_context(config.traced())
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="streamflow-")))
                pipeline, environment, models = bundle.unpack(scratch)
                self._paces = await open_shared_models(models, keys, client, stack)
                await stack.enter_async_context(environment)
                await stack.enter_async_context(pipeline)
                runner = Runner(pipeline, self._scope, environment)
                endpoints = len(pipeline.model.endpoints) if isinstance(pipeline.model, RetryingModel) else 1
                most = max(1, MOST_IN_FLIGHT * endpoints // config.workers)
                self._limiter = stack.enter_context(row_limiter(pipeline, runner, config.concurrency or "auto", most))
                self._runner, self._model = runner, pipeline.model
                gc.freeze()  # the process is this job's alone
                gc.set_threshold(50_000, 2, 2)
                self._settled.set()
                await Flow(self._rows()).map(self._run, concurrency=self._limiter, ordered=False).drain()
        except (Exception, SystemExit) as error:
            client.report.crash = RemoteError.of(error)
        finally:
            client.news.set()
            self._settled.set()

    async def _rows(self) -> AsyncIterator[Row]:
        while True:
            while self._queue and not self._client.draining.cancelled:
                self._started_at = monotonic()
                yield self._queue.popleft()
            self._arrived.clear()
            await self._arrived.wait()

    async def _wait_for_driver(self) -> None:
        while monotonic() - self._reported_at > _STALE_SECONDS:
            self._reported.clear()
            await self._reported.wait()

    async def _run(self, row: Row) -> None:
        assert self._runner is not None
        outcome = await self._runner.run(row, kind=partial(_ReportedCalls, self._wait_for_driver))
        if outcome.status == "failed":
            self._fail(outcome)
        else:
            try:
                self._answers.append(_answer(outcome))
            except UNENCODABLE as error:
                self._fail(unwritable(outcome, error))
        self._client.news.set()

    def _fail(self, outcome: Outcome) -> None:
        assert outcome.error is not None
        try:
            transcript = encode(outcome.transcript)
            decode_transcript(transcript)  # a hook may have put anything into it
        except UNENCODABLE:
            transcript = b"[]"
        failure = Failure(outcome.row.index, RemoteError.of(outcome.error), outcome.usage, transcript)
        self._client.report.failures.append(failure)

    def _take_report(self, answer_bytes: int = sys.maxsize) -> bytes:
        client, now = self._client, monotonic()
        report = client.take_report()
        report.counts = self._scope.calls.take()
        while self._answers and answer_bytes > 0:
            report.answers.append(self._answers.popleft())
            answer_bytes -= len(report.answers[-1].body)
        if self._answers:
            client.news.set()
        elapsed, self._reported_at = now - self._reported_at, now
        is_urgent = bool(report.asks or report.settled or (report.answers and self._answers))
        self._next_report_at = now + self._config.pause(urgent=is_urgent)
        ended = len(report.answers) + len(report.failures)
        used, self._cpu = process_time() - self._cpu, process_time()
        self._rate, self._cpu_share = _smoothed(self._rate, ended, elapsed), _smoothed(self._cpu_share, used, elapsed)
        if client.draining.cancelled or now - self._started_at > _STALE_SECONDS:
            report.returned = [row.index for row in self._queue]
            self._queue.clear()
            self._rate = 0.0
        if self._runner is not None:
            report.in_tools, places = self._runner.in_tools, self._limiter.limit
            if self._cpu_share > _BUSY_CPU:  # rows in tools are then queuing for the core, while another may be idle
                places = min(places, max(0, self._limiter.active - report.in_tools) + _BUSY_MARGIN)
            report.wanted = places + int(self._rate * _SPARE_SECONDS)
            report.load = self._model.load() if self._model else report.load
        report.traffic = [pace.take_traffic() for pace in self._paces]
        self._reported.set()
        return encode_report(report)


class _ReportedCalls(SavedCalls):
    """Buys nothing while the driver takes no reports: it may be dead, which Ray takes many seconds to notice."""

    def __init__(self, wait_for_driver: Callable[[], Awaitable[None]], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._wait_for_driver = wait_for_driver

    async def complete(self, model: PaidModel, request: Request, listen: Listener | None) -> Reply:
        await self._wait_for_driver()
        return await super().complete(model, request, listen)


def _answer(outcome: Outcome) -> Answer:
    records = outcome.records
    served = str(records[0].metadata.get("served_model")) if records else ""
    body = b"\n".join(map(encode_answer, records))
    return Answer(outcome.row.index, body, served, encode(outcome.usage), outcome.parts is not None)


def _smoothed(rate: float, amount: float, elapsed: float) -> float:
    """A rate per second, brought up to date with the `amount` of the last `elapsed` seconds."""
    return rate + (amount - rate * elapsed) / max(elapsed, _MEMORY_SECONDS)


class _Forward(logging.Handler):
    def __init__(self, client: BudgetClient) -> None:
        super().__init__()
        self._client = client

    def emit(self, record: logging.LogRecord) -> None:
        self._client.report.logs.append((record.levelno, mask(well_formed(self.format(record)))))
