"""The executor that has a pipeline's model calls answered by a batch service.

A row runs until it needs replies. It is then *parked*: cancelled, and run again from the top on its saved calls once
they have come. A row that cannot be run again without harm waits in memory instead.
"""

import asyncio
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from functools import partial

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from streamflow.errors import ConfigError, ConflictError, StreamflowError
from streamflow.flow import Channel, ConcurrencyLimiter, Flow
from streamflow.flow.tasks import TaskSet, background, cancel_all
from streamflow.jobs.environments import CurrentDirectory
from streamflow.jobs.executors.base import ExecutorSetup, ExecutorStatus
from streamflow.jobs.executors.batch_api.backlog import Backlog, BatchedModel, PendingRequest, Round, WaitingRow
from streamflow.jobs.executors.batch_api.format1 import paid_rows, with_paused_rows
from streamflow.jobs.executors.batch_api.submitter import BatchSubmitter
from streamflow.jobs.executors.batch_api.tracker import DOWNLOADING, BatchTracker, read_note
from streamflow.jobs.pipelines.pipeline import USUAL_CONCURRENCY, Pipeline
from streamflow.jobs.pipelines.runner import PAUSED, Runner, RunStart
from streamflow.jobs.progress import BatchProgress
from streamflow.jobs.rows import Outcome, Row
from streamflow.jobs.scope import RowScope
from streamflow.providers.batches import BatchService, service_for
from streamflow.providers.retry import RetryingModel

MOST_ROWS, MOST_IN_MEMORY = 200_000, 20_000
"""The rows that are under way at once, and those among them that wait in memory."""
_MOST_FINISHED = 16
_LINGER_SECONDS = 2.0  # for which requests wait for more to join them, if more may
_CALM_SECONDS = 0.06  # the same, when the rows under way could meet the target
_STUCK_SECONDS = 10.0  # the same, when running rows may be waiting for a lock that a row in memory holds


def _service_of(pipeline: Pipeline) -> BatchService:
    if not isinstance(model := pipeline.model, RetryingModel):
        raise ConfigError("a pipeline with no model has no batch service: give it one, or drop --batch-api")
    return service_for(model.endpoints, model.options.timeout, pipeline.config.request((), False, None))


def check_resume(setup: ExecutorSetup) -> bool:
    """Refuse a run that would leave batches running unawares, and say whether 0.1.0 left rows to go on. It blocks."""
    store, start, options = setup.journal.store, setup.journal.plan, setup.options
    note, old = read_note(store), store.job
    if note is None or old is None or len(old.settings) != note.settings:  # the last: a change was accepted since
        return False
    same = not start.afresh and len(start.note.settings) == note.settings
    paid = paid_rows(store.db) if note.has_format1_rows else 0
    if same and (paid or note.sent):
        try:
            same = _service_of(setup.pipeline).codec.path == note.path
        except ConfigError:
            same = False
    if note.sent and not (same and options.batch_api):
        how = "with --batch-api" if same else "with the settings that sent them"
        raise ConflictError(
            f"this job has {note} at the provider. Run it {how} to collect the answers, or stop the work with "
            "`streamflow cancel`"
        )
    if paid and not (same or old.finished or options.allow_changes or options.overwrite):
        raise ConflictError(
            f"the settings have changed, and {paid:,} unfinished rows hold replies from batches. Run the job with its "
            "old settings to use them, or pass --allow-changes to buy those rows again"
        )
    return same and not old.finished and note.has_format1_rows and bool(paid or note.sent)


class BatchExecutor:
    """However a run ends, its batches go on running, and the job's next run collects them."""

    def __init__(self, setup: ExecutorSetup, *, has_format1_rows: bool) -> None:
        if setup.files.output is None and setup.options.journal is None:
            raise ConfigError(
                "batches outlive this process, and only a journal can find them again: give an output file, or "
                "--journal"
            )
        if type(setup.environment) is not CurrentDirectory or not setup.pipeline.rows_are_light:
            raise ConfigError("a workspace cannot be kept between batches: drop either the environment or --batch-api")
        self._setup, self._service = setup, _service_of(setup.pipeline)
        self._has_format1_rows = has_format1_rows
        self._rows: _BatchRun | None = None

    async def run(self, rows: AsyncIterable[Row], scope: RowScope) -> AsyncIterator[Outcome]:
        setup, service, model = self._setup, self._service, self._setup.pipeline.model
        assert isinstance(model, RetryingModel)
        price = await asyncio.to_thread(lambda: model.price)
        if price is None and setup.budget.capped:
            raise ConfigError(
                f"a budget needs the price of {service.codec.model}, which is not known: give its usual price as "
                "--price IN,OUT in USD a million tokens"
            )
        async with setup.environment, setup.pipeline, service, Flow(rows).open() as source:
            first = [] if (row := await anext(source, None)) is None else [row]  # by which time the job has begun
            tracker = BatchTracker(setup.journal, setup.budget, service)
            await tracker.attach(keeps_format1_rows=self._has_format1_rows)
            batched = BatchedModel(model, service, price, is_budgeted=setup.budget.capped)
            work = self._rows = _BatchRun(setup, scope, batched, tracker)
            try:
                async with background(work.run(Flow(first).concat(source)), "streamflow batches"):
                    async for outcome in work.outcomes:
                        yield outcome
            finally:
                self._rows = None
                if tracker.note.sent:
                    scope.logger.warning(
                        "left %s at the provider. Running the job again collects the answers that it needs, and "
                        "`streamflow cancel` stops the work",
                        tracker.note,
                    )

    def status(self) -> ExecutorStatus:
        return ExecutorStatus() if self._rows is None else self._rows.status()


class _Parked(Struct, frozen=True, array_like=True):
    """What a row takes from round to round, besides its saved calls."""

    row: Row
    start: RunStart
    failures: dict[bytes, int]


class _BatchRun:
    """The rows of one run. Each has a task, and one of the `concurrency` slots, only while it runs."""

    def __init__(self, setup: ExecutorSetup, scope: RowScope, batched: BatchedModel, tracker: BatchTracker) -> None:
        self._setup, self._scope, self._batched, self._tracker = setup, scope, batched, tracker
        self._runner = Runner(setup.pipeline, scope, setup.environment)
        self._backlog = backlog = Backlog(setup.files.journal.parent, setup.journal.work, self._wake)
        self._submitter = BatchSubmitter(setup, scope, batched, tracker, backlog, self._is_still)
        self.outcomes: Channel[Outcome] = Channel(_MOST_FINISHED)
        self._slots = ConcurrencyLimiter(setup.budget.concurrency or USUAL_CONCURRENCY)
        self._is_plain = setup.pipeline.plain_settings is not None
        self._tasks = TaskSet("streamflow row")
        self._running: set[Round] = set()
        self._in_memory: dict[int, asyncio.Event] = {}  # by log number
        self._has_room, self._has_warned = asyncio.Event(), False
        # Rows could end the job on the saved results of a batch that was never closed, and leave its cost uncounted.
        note = tracker.note
        self._to_close_first = [
            each.tag for each in note.sent if each.state == DOWNLOADING or (note.has_format1_rows and each.format == 1)
        ]
        self._costs, self._more, self._started_at = self._submitter.rows, True, time.monotonic()

    def status(self) -> ExecutorStatus:
        batches = tuple(BatchProgress(each.name, each.state, each.rows, each.done) for each in self._tracker.note.open)
        return ExecutorStatus(self._batched.model.load(), self._submitter.waiting_for, self._runner.in_tools, batches)

    async def run(self, rows: Flow[Row]) -> None:
        """The first error that is not about the job ends everything, and goes to whoever reads `outcomes`."""
        loops = (partial(self._admit, rows), self._resume, self._submitter.keep_sending, self._submitter.keep_following)
        parts: list[Callable[[], Awaitable[None]]] = [partial(self._stopping_gently, loop) for loop in loops]
        parts.append(self._scope.raise_when_drained)
        try:
            await Flow(parts).map(lambda part: part(), concurrency=len(parts), ordered=False).drain()
        except Exception as error:
            self.outcomes.close(error)
        finally:
            await cancel_all(*self._tasks.tasks)
            await self._backlog.aclose()

    async def _stopping_gently(self, loop: Callable[[], Awaitable[None]]) -> None:
        """Run `loop`. Its error stops the job only after a submission that is under way has been confirmed."""
        try:
            await loop()
        except StreamflowError as error:
            self._scope.stop(error)

    def _is_still(self) -> bool:
        """Whether no row is about to add to the requests that wait."""
        is_resuming, quiet = self._backlog.has_ready.is_set(), time.monotonic() - self._started_at
        if self._slots.active:
            return bool(self._in_memory) and quiet >= _STUCK_SECONDS
        if not (self._more or is_resuming):
            return True
        linger = _CALM_SECONDS if self._setup.target_covered() and not is_resuming else _LINGER_SECONDS
        return quiet >= linger and not self._scope.in_flight

    async def _admit(self, rows: Flow[Row]) -> None:
        for tag in self._to_close_first:
            await self._wait_in_memory(0, (), tag, begun=True)  # no row has this log
        if self._tracker.note.has_format1_rows:
            rows = with_paused_rows(self._setup, rows)
        async with rows.open() as admitted:
            async for row in admitted:
                await self._until(lambda: self._costs.under_way < MOST_ROWS)
                self._costs.start()
                await self._start(_Parked(row, self._runner.start(), {}), closed=0, is_first=True)
        self._more = False
        self._note_change()

    async def _resume(self) -> None:
        while True:
            waiters, closed = await self._backlog.take_ready(), len(self._tracker.closed)
            saved = await self._setup.journal.read_calls([waiter.log for waiter in waiters])
            for waiter, calls in zip(waiters, saved, strict=True):
                parked = _decode(waiter.parked)
                row = replace(parked.row, calls=calls | (parked.row.calls or {}))
                await self._start(replace(parked, row=row), closed=closed, is_first=False)

    async def _start(self, parked: _Parked, *, closed: int, is_first: bool) -> None:
        await self._until(lambda: len(self._in_memory) < MOST_IN_MEMORY and not self._scope.draining.cancelled)
        this_round = Round(self._batched, parked.failures, is_first=is_first)
        await self._take_slot(this_round)
        self._tasks.start(self._run_row(parked, this_round, closed))

    async def _run_row(self, parked: _Parked, this_round: Round, closed: int) -> None:
        try:
            if (outcome := await self._run_round(parked, this_round, closed)) and (
                outcome := self._scope.finish(outcome)
            ):
                await self.outcomes.send(outcome)
                self._costs.end(outcome.usage)
        except Exception as error:
            self.outcomes.close(error)
        finally:
            self._give_up_slot(this_round)

    async def _run_round(self, parked: _Parked, this_round: Round, closed: int) -> Outcome | None:
        """Run a row to its end, or else park it. Its saved calls were read when `closed` batches had been closed."""
        row, journal, begun = parked.row, self._setup.journal, bool(parked.row.calls)

        async def run() -> Outcome:
            return await self._runner.run(row, parked.start, this_round.saved_calls)

        async with background(run(), "streamflow row") as running:
            running.add_done_callback(this_round.notify)
            while needs := await this_round.needs(running):
                if not begun:
                    turns = max(1, len(row.prompt.turns)) if self._is_plain else None
                    self._costs.guess(sum(wanted.worst for wanted, _ in needs), turns)
                if this_round.can_park:
                    break
                if not self._has_warned and this_round.has_strayed:
                    self._has_warned = True
                    self._scope.logger.warning(
                        "a row's request differs from the one that it put in a batch, so both are paid for; "
                        "draw random or changing values with context.once"
                    )
                log = journal.call_log(row)
                self._give_up_slot(this_round)
                self._scope.release()  # the row's own count, so that no drain waits for it
                try:
                    await self._wait_in_memory(log, *self._sorted(needs, closed), begun=begun)
                    await self._take_slot(this_round)
                except asyncio.CancelledError:
                    this_round.park()  # the job is ending, and its next run takes the row up
                    raise
                finally:
                    self._scope.hold()
                begun, closed = True, len(self._tracker.closed)
                this_round.answer((await journal.read_calls([log]))[0])
            if not needs:
                return running.result()
            this_round.park()
        paused = {PAUSED: row.calls[PAUSED]} if row.calls and PAUSED in row.calls else None
        kept = _encode(replace(parked, row=replace(row, calls=paused, earlier=None)))
        wanted, batch = self._sorted(needs, closed)
        await self._enqueue(WaitingRow(journal.call_log(row), kept, wanted), batch, begun)
        return None

    def _sorted(
        self, needs: list[tuple[PendingRequest, str | None]], closed: int
    ) -> tuple[tuple[PendingRequest, ...], str | None]:
        """The requests that are to be sent, or if there are none, a batch whose results the row has not seen."""
        tracker = self._tracker

        def is_unseen(tag: str) -> bool:
            return tracker.closed.get(tag, -1) >= closed or any(batch.tag == tag for batch in tracker.note.open)

        unsent = tuple(wanted for wanted, tag in needs if tag is None or not is_unseen(tag))
        return unsent, None if unsent else needs[0][1]

    async def _enqueue(self, waiter: WaitingRow, batch: str | None, begun: bool) -> None:
        if batch is None:
            await self._backlog.queue(waiter, begun=begun)
            return
        await self._backlog.assign(waiter, batch)
        if batch in self._tracker.closed:
            self._backlog.release(batch)

    async def _wait_in_memory(
        self, log: int, wanted: tuple[PendingRequest, ...], batch: str | None, *, begun: bool
    ) -> None:
        woken = self._in_memory[log] = asyncio.Event()
        try:
            await self._enqueue(WaitingRow(log, b"", wanted), batch, begun)
            self._note_change()
            await woken.wait()
        finally:
            del self._in_memory[log]

    def _wake(self, log: int) -> None:
        self._in_memory[log].set()

    async def _take_slot(self, this_round: Round) -> None:
        await self._slots.acquire()
        self._scope.hold()
        self._running.add(this_round)
        self._started_at = time.monotonic()

    def _give_up_slot(self, this_round: Round) -> None:
        if this_round in self._running:
            self._running.remove(this_round)
            self._scope.release()
            self._slots.release()
            self._note_change()

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._has_room.clear()
            await self._has_room.wait()

    def _note_change(self) -> None:
        self._has_room.set()
        self._backlog.changed.set()
        if not (self._more or self._costs.under_way):
            self.outcomes.close()


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(_Parked).decode
