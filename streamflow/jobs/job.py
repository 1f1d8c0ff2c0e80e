"""An open job: the owner of its journal, output, budget and counts, which its stages reach through its methods."""

import asyncio
import logging
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, aclosing
from pathlib import Path
from typing import Any, Protocol

from msgspec.structs import replace

from streamflow.errors import AbortedError, ConfigError, JobStoppedError, StreamflowError
from streamflow.flow import CancelToken, Flow
from streamflow.flow.contexts import asynccontextmanager
from streamflow.flow.tasks import cancel_all, start_task
from streamflow.jobs.budget import Budget, JobBudget, OldestFirst
from streamflow.jobs.environments import Environment
from streamflow.jobs.executors.base import ExecutorSetup, ExecutorStatus
from streamflow.jobs.executors.choice import check_earlier_batches, choose_executor
from streamflow.jobs.files import JobFiles
from streamflow.jobs.inputs import PromptReader
from streamflow.jobs.journal.matching import PromptBatch, source_of
from streamflow.jobs.journal.output import Output
from streamflow.jobs.journal.scheduling import Scheduler
from streamflow.jobs.journal.writer import Journal
from streamflow.jobs.options import JobOptions
from streamflow.jobs.pipelines.pipeline import Pipeline
from streamflow.jobs.progress import JobResult, Progress, Tally
from streamflow.jobs.rows import Outcome, Row
from streamflow.jobs.scope import EventLog, RowScope
from streamflow.jobs.tables.formats import SHEET_COLUMNS, SHEET_ROWS, table_format, too_large
from streamflow.jobs.validators import Distinct, DuplicateFilter
from streamflow.llm.saved_calls import forget_versions
from streamflow.llm.usage import Meter, current_meter

_SLOW_STOP_SECONDS = 2.0  # after which a job that is stopping for an error says what it is waiting for


class Consumer(Protocol):
    """What reads a job's records as they become final, and so sets its pace."""

    async def take(self, lines: bytes) -> None:
        """Take the next lines of the dataset. The job's commits do not wait for this, but its output does."""

    async def wait_for_room(self, job: "Job") -> None:
        """Return when the job may start another row, or is ending."""

    def owed(self, held_back: int) -> float:
        """The USD of a shared budget to leave to others, if all the job's pending rows but `held_back` finish."""


class Job:
    """Made by `open_job`. Hand it to each stage.

    A row is admitted, run by the executor and judged, and then its outcome is saved. After the last, the job commits.
    A drain travels down the stages as an error: `schedule` raises it in place of the next row, and each later stage
    finishes the rows that it holds before passing it on.
    """

    def __init__(
        self,
        files: JobFiles,
        options: JobOptions,
        journal: Journal,
        pipeline: Pipeline,
        environment: Environment,
        *,
        logger: logging.Logger,
        token: CancelToken,
        drain: CancelToken,
        saves_answers: bool,
        shared_budget: Budget | None = None,
    ) -> None:
        """It blocks. `saves_answers` is needless if no stage can delay or change an answer before it is written."""
        self.id, self.options, self.journal = journal.note.job_id, options, journal
        self.pipeline, self.environment = pipeline, environment
        self._files, self._tally = files, Tally()
        self._output = Output(files, journal, self._tally.count_left_out)
        self._events = EventLog(Path(options.events)) if options.events else None
        draining = drain.child()
        self.budget = JobBudget(
            options, journal.spend, draining, self._save_spend, shared=shared_budget, journal=files.journal.resolve()
        )
        self._oldest_first = OldestFirst(self.budget) if self.budget.capped else None
        self.scope = RowScope(
            job_id=self.id,
            account=self.budget,
            token=token.child(),
            draining=draining,
            logger=logger,
            events=self._events,
            oldest_first=self._oldest_first,
            save_answer=journal.save_answer if saves_answers else None,
            save_call=journal.save_call,
        )
        self._setup = ExecutorSetup(
            pipeline=pipeline,
            environment=environment,
            options=options,
            files=files,
            journal=journal,
            budget=self.budget,
            target_covered=self._target_covered,
        )
        self._has_batch_rows = check_earlier_batches(self._setup)
        self._executor = choose_executor(self._setup, has_batch_rows=self._has_batch_rows)
        self._served_models: set[str] = set()
        self._enough = CancelToken()
        self.ending = CancelToken.any(self._enough, self.scope.draining)
        """Cancelled once it will start no more rows."""
        self._consumer: Consumer | None = None
        self._reading = self._committing = False
        self._reader: PromptReader | None = None
        self._columns_used: str | None = None
        self._unprepared: list[DuplicateFilter] = []
        self._beginning = asyncio.Lock()
        self._tasks: list[asyncio.Task[None]] = []
        self._failure: Exception | None = None
        self._result: JobResult | None = None

    @property
    def result(self) -> JobResult:
        if self._result is None:
            raise JobStoppedError("the job has no result until `write_ordered` has reached the end of its rows")
        return self._result

    @property
    def counts(self) -> Tally:
        return self._tally

    @property
    def has_enough(self) -> bool:
        """Whether it reads no more rows because it has met its target, or its consumer wants no more."""
        return self._enough.cancelled

    @property
    def row_cost(self) -> float:
        """Under a budget, the USD that a row is expected to cost."""
        return 0.0 if self._oldest_first is None else self._oldest_first.row_cost

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The block in which the stages run. Its model calls are the job's, and its end saves every finished row."""
        scope = self.scope
        forget_versions()
        async with AsyncExitStack() as stack:
            if self._events is not None:
                await stack.enter_async_context(self._events)
                self.spawn(self._events.keep_flushing)
            stack.push_async_callback(self._close)
            stack.callback(current_meter.reset, current_meter.set(Meter(self.budget)))
            self.spawn(self._watch_drain)
            try:
                with scope.token.scope():
                    try:
                        yield
                    except Exception:
                        # Rows that are not printed now may have no journal to wait in, and those that `distinct`
                        # has not judged cannot be exported.
                        urgent = self._files.output is None or self.journal.note.filtered_upto is not None
                        if urgent and scope.draining.cancelled and self.journal.begun:
                            await self._catch_up()
                        raise
            except AbortedError as error:
                raise (self._failure or error) from None

    def spawn(self, work: Callable[[], Awaitable[None]]) -> None:
        """Run `work` until the job closes. If it raises, the job stops at once with that error."""

        async def watched() -> None:
            try:
                await work()
            except Exception as error:
                self._failure = self._failure or error
                self.scope.token.cancel(error)

        self._tasks.append(start_task(watched(), f"streamflow {work.__name__}"))

    def read_from(self, reader: PromptReader) -> None:
        """Hear where the prompts come from, so that a table of the results has the input's headings and types."""
        self._reader = reader

    def feed(self, consumer: Consumer) -> None:
        """Hand the records to `consumer`. The job is then a stage, whose input may have fewer rows than before."""
        self._consumer = consumer
        self._output.follow(consumer.take)
        if self._oldest_first is not None:
            self._oldest_first.defer_to(consumer.owed)

    def finish_early(self) -> None:
        """Read no more rows, and commit when those under way have finished."""
        self._enough.cancel()

    def expect_rows(self) -> None:
        """Hear that `schedule` has started, and will carry any drain down the stages."""
        self._reading = True

    def expect_verdicts(self, *, validators: bool, in_order: list[Distinct]) -> None:
        """Hear what will judge the rows, before any is admitted."""
        if validators:
            self.journal.matcher.rejudge_edited_rows()
        if in_order:
            self._unprepared.append(duplicates := DuplicateFilter(in_order))
            self._output.filter(duplicates)

    async def begin(self, source: str) -> None:
        """Make the journal's first change. Until an input has yielded a row, not even `overwrite` removes anything."""
        async with self._beginning:
            await self._prepare_filters()
            if not self.journal.begun:
                if self._reader is not None:
                    await self._check_input(self._reader)
                await self.journal.begin(source, self.scope.logger)
                self.spawn(self.journal.keep_committing)
                self.spawn(self._output.keep_copying)

    async def read(self, batches: AsyncIterable[PromptBatch]) -> AsyncIterator[PromptBatch]:
        """The input, once the job has begun. The wait for more ends if it has enough, and raises if it drains."""
        async with self._beginning:
            await self._prepare_filters()  # before an earlier stage buys anything
        async with Flow(self.scope.until_draining(batches)).open(drain=self._enough) as opened:
            async for batch in opened:
                await self.begin(source_of(batch))
                yield batch

    async def admit(self, batches: AsyncIterable[PromptBatch]) -> AsyncIterator[Row]:
        """The rows that earlier runs have not finished. Each is pending until its outcome is saved."""
        journal, tally, consumer = self.journal, self._tally, self._consumer
        scheduler, has_target = Scheduler(journal, self.options), self.options.target is not None
        async with aclosing(scheduler.plan(batches)) as plan:
            async for steps in plan:
                for step in steps:
                    if isinstance(step, Row):
                        if consumer is not None:
                            await consumer.wait_for_room(self)
                        if journal.lagging:
                            await journal.keep_up()
                    if self._enough.cancelled:
                        return
                    if self.scope.draining.cancelled:
                        raise self.scope.stop_error
                    if isinstance(step, Row):
                        journal.mark_pending(step)
                        tally.count_admitted()
                        yield step
                    else:
                        # Copying whole spans to the output would slow the search for the first unfinished row.
                        journal.mark_finished(step.upto, commit=step.rows == 1 or consumer is not None)
                        tally.count_saved(step.rows, step.written, step.rejected, step.failed)
                    if has_target and await self._target_reached():
                        self._enough.cancel()
                        return
        if not self._enough.cancelled:
            may_be_shorter = consumer is not None or self.options.allow_changes or self.options.overwrite
            if (gone := scheduler.end(may_be_shorter=may_be_shorter)) and consumer is not None:
                self.scope.logger.warning("the input of %s has %d fewer rows than before", self._files.output, gone)

    def stage_for(self, pipeline: Pipeline, **changes: Any) -> Callable[[AsyncIterable[Row]], AsyncIterator[Outcome]]:
        """The stage that runs rows on the job's executor, or on the one that these `changes` to its options choose."""
        if pipeline is not self.pipeline:
            raise ConfigError("generate needs the pipeline that the job was opened with, whose settings it has checked")
        if changes:
            setup = replace(self._setup, options=replace(self.options, **changes))
            self._executor = choose_executor(setup, has_batch_rows=self._has_batch_rows)

        def generate(rows: AsyncIterable[Row]) -> AsyncIterator[Outcome]:
            return self._executor.run(rows, self.scope)

        return generate

    def save_outcome(self, outcome: Outcome) -> Outcome:
        """Journal how a row ended, and count it. Returns the outcome, failed if its record cannot be saved."""
        outcome = self.journal.save_outcome(outcome)
        self._tally.count_outcome(outcome)
        model = outcome.record and outcome.record.metadata.get("served_model")
        if model and model not in self._served_models:
            self._served_models.add(model)
            if (earlier := self.journal.note_served_model(model)) is not None:
                self.scope.logger.warning("the provider now serves %s, where earlier rows came from %s", model, earlier)
        return outcome

    async def commit(self) -> None:
        """End the job with the rows that were admitted. A drain that found them all finished lets this happen."""
        journal, tally, files, draining = self.journal, self._tally, self._files, self.scope.draining
        if draining.cancelled and (journal.pending or isinstance(draining.reason, BaseException)):
            raise self.scope.stop_error
        if journal.pending:
            raise JobStoppedError(
                f"{journal.pending} rows never reached write_ordered; a stage must pass on every outcome, and can "
                "keep one out of the dataset with outcome.rejected(reason)"
            )
        if tally.failed and not (tally.written or tally.rejected) and self._output.replaces_rows:
            raise JobStoppedError(f"every row failed, so {files.output} was left as it is; see {files.errors}")
        self.budget.drop_ceiling()
        if self._reader is not None:
            journal.save_columns(self._reader.columns)
        self._committing = True
        report = await self._output.commit()
        errors = files.errors if tally.rejected or tally.failed else None
        if errors is not None and files.output is None and self.options.journal is None:
            for message in await journal.work(self._output.error_messages):
                self.scope.logger.warning("%s", message)
            errors = None  # it is about to go, with the temporary journal
        counts = (tally.written, tally.rejected, tally.failed)
        kept = files.journal if files.output or self.options.journal else None
        usage, calls = journal.spend.usage, self.scope.calls
        self._result = JobResult(self.id, files.output, errors, *counts, usage, calls, kept, report)

    def status(self) -> ExecutorStatus:
        status = self._executor.status()
        if self._committing:
            return replace(status, waiting_for="the output's writer")
        held_back = self.budget.waiting or (self._oldest_first and self._oldest_first.waiting)
        return replace(status, waiting_for="the budget") if held_back and status.waiting_for is None else status

    def progress(self, prompts: int | None, seconds: float, pace: str | None) -> Progress:
        """How the job stands after `seconds`, if its input holds this many `prompts`."""
        tally, status = self._tally, self.status()
        return Progress(
            read=tally.read,
            scheduled=tally.scheduled,
            completed=tally.completed,
            written=tally.written,
            rejected=tally.rejected,
            failed=tally.failed,
            running=min(self.scope.in_flight, self.journal.pending),  # a batch on its way up is in flight too
            total=None if prompts is None else self._rows_expected(prompts),
            usage=self.journal.spend.usage,
            seconds=seconds,
            pace=pace,
            retries=status.load.retries,
            throttled=status.load.throttled,
            batches=status.batches,
            reading=self._columns_used,
            slow_tool=status.slow_tool,
            masked=self.journal.masked,
            held_usd=self.journal.spend.held,
            calls=replace(self.scope.calls),
        )

    async def _prepare_filters(self) -> None:
        while self._unprepared:
            await self._unprepared.pop().prepare()

    async def _check_input(self, reader: PromptReader) -> None:
        """Note the input's columns, and refuse more than a sheet can hold before any row is bought."""
        self._columns_used = reader.describe()
        self.journal.save_columns(reader.columns)
        if table_format(self._files.output) != ".xlsx":
            return
        columns = 2 + sum(map(bool, list(reader.columns.headings.values())))  # with an answer and an error
        if columns > SHEET_COLUMNS:
            raise too_large(columns, SHEET_COLUMNS, "columns")
        if self._rows_expected(reader.total or 0) > SHEET_ROWS // 2:  # the total may be an estimate
            rows = self._rows_expected(await reader.count() or 0)
            if rows > SHEET_ROWS:
                raise too_large(rows, SHEET_ROWS, "rows")

    def _rows_expected(self, prompts: int) -> int:
        options, tally = self.options, self._tally
        first, step = options.stride
        rows = len(range(first, prompts * options.samples, step))
        return max(tally.read, min(rows, options.target + tally.rejected + tally.failed) if options.target else rows)

    async def _target_reached(self) -> bool:
        """Wait until another row is needed, or cannot be. No row is bought while those under way might suffice."""
        while self._target_covered():
            if not self.journal.pending:
                await self._catch_up()  # which may find duplicates
                return self._target_covered()
            with self.scope.interruptible():
                await self._tally.wait_for_change()
        return False

    def _target_covered(self) -> bool:
        target = self.options.target
        return target is not None and self._tally.written + self.journal.pending >= target

    async def _catch_up(self) -> None:
        await self.journal.commit()
        await self._output.catch_up()

    async def _save_spend(self) -> None:
        await self.begin("")  # a stage ahead of `schedule` may call a model
        await self.journal.commit()

    async def _watch_drain(self) -> None:
        await self.scope.draining.wait()
        if not self._reading:
            raise self.scope.stop_error
        if isinstance(reason := self.scope.draining.reason, BaseException):
            await asyncio.sleep(_SLOW_STOP_SECONDS)
            self.scope.logger.warning("stopping when the rows under way have finished: %s", reason)

    async def _close(self) -> None:
        """Save what has finished. A failure here is logged, so that it hides no earlier error."""
        await cancel_all(*self._tasks)
        if self._result is not None or not self.journal.begun:
            return
        self.budget.drop_ceiling()
        try:
            out_of_room = isinstance(self._failure, JobStoppedError) and self._failure.code == "storage"
            try:
                await self.journal.commit()
            except JobStoppedError:
                out_of_room = True
            finally:
                # On a full disk the partial file, which is only a copy, makes room for the last answers.
                await self.journal.work(lambda: self._output.close(discard=out_of_room))
            if out_of_room:
                await self.journal.commit()
            if self._tally.completed:
                await self.journal.work(self._output.write_errors)
        except StreamflowError as error:
            self.scope.logger.error("could not save the last rows: %s", error)
