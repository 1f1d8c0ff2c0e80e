"""An open job: the state that its stages share, and how it winds down."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import NoReturn

from streamflow.errors import AbortedError, Disposition, StreamflowError
from streamflow.flow import CancelToken
from streamflow.flow.tasks import cancel_all
from streamflow.jobs.environments import Environment
from streamflow.jobs.errors import JobStoppedError
from streamflow.jobs.files import JobFiles
from streamflow.jobs.journal.output import Output
from streamflow.jobs.journal.writer import Journal
from streamflow.jobs.ledger import Ledger
from streamflow.jobs.options import JobOptions
from streamflow.jobs.pipelines.base import Pipeline
from streamflow.jobs.pipelines.runner import Runner
from streamflow.jobs.progress import JobResult, Tally
from streamflow.jobs.rows import Outcome
from streamflow.llm.model import Load

_GRACE_SECONDS = 2.0
_HOPELESS = ("stalled", "unreachable")  # after these errors, no answer is expected to the requests in flight
_QUIET_SECONDS = 0.02  # long enough for finished rows to pass the remaining stages


class Job:
    """Made by `open_job`. Hand it to each stage."""

    def __init__(
        self,
        files: JobFiles,
        options: JobOptions,
        journal: Journal,
        pipeline: Pipeline,
        environment: Environment,
        logger: logging.Logger,
        token: CancelToken,
        drain: CancelToken,
    ) -> None:
        self.files, self.options, self.journal, self.logger = files, options, journal, logger
        self.id = journal.job_id
        self.token, self.draining = token.child(), drain.child()
        self.tally = Tally()
        self.ledger = Ledger(journal, options, self.draining)
        self.output = Output(files, journal, self.tally.count_left_out)
        self.pipeline, self.config = pipeline, pipeline.config  # the job may add hooks of its own
        self.environment = environment  # whoever runs the rows enters it
        self.keeps_answers = True  # before their verdicts; needless if no stage can delay or change them
        self.busy = 0  # rows inside a pipeline or a validator
        # A stage that stands in for `generate` sets these, since the pipeline's own model then knows nothing.
        self.load: Callable[[], Load] = pipeline.model.load if pipeline.model else Load
        self.waiting_for: str | None = None
        self.has_batch_rows = False  # whether the journal holds unfinished rows that batches have worked on
        self._result: JobResult | None = None
        self._tasks: list[asyncio.Task[None]] = []
        self.failure: BaseException | None = None

    @property
    def result(self) -> JobResult:
        if self._result is None:
            raise JobStoppedError("the job has no result until `write_ordered` has reached the end of its rows")
        return self._result

    async def begin(self, source: str) -> None:
        """Make the journal's first change. Until an input has yielded a row, not even `overwrite` removes anything."""
        if not self.journal.begun:
            await self.journal.begin(source, self.logger)
            self.spawn(self.journal.keep_committing)
            self.spawn(self.output.keep_copying)

    def spawn(self, work: Callable[[], Awaitable[None]]) -> None:
        """Run `work` until the job closes. If it raises, the job stops at once with that error."""

        async def watched() -> None:
            try:
                await work()
            except Exception as error:
                self.failure = self.failure or error
                self.token.cancel(error)

        self._tasks.append(asyncio.create_task(watched(), name=f"streamflow {work.__name__}"))

    def runner(self) -> Runner:
        return Runner(self.pipeline, self.config, self.token, self.id, self.ledger, self.logger, self.environment)

    def leaves_pending(self, error: BaseException) -> bool:
        """Whether a row's `error` is about the job, which then has to stop, and not about the row."""
        # A terminal's Ctrl-C also reaches the processes that user code has started, which then raises anything.
        interrupted = isinstance(error, AbortedError) or not isinstance(error, StreamflowError)
        return _stops(error) or (interrupted and (self.draining.cancelled or self.token.cancelled))

    async def hold(self, error: BaseException | None = None) -> NoReturn:
        """Leave the calling row pending while the job winds down, for `error` if it is not doing so already."""
        self.draining.cancel(error)
        await asyncio.Future()
        raise AssertionError("unreachable")

    async def commit(self) -> None:
        """End the job with the rows that have been scheduled."""
        journal, tally = self.journal, self.tally
        if isinstance(self.draining.reason, BaseException):
            raise self.draining.reason
        self.busy += 1  # a drain that finds every row finished lets the commit happen
        if journal.pending:
            raise JobStoppedError(
                f"{journal.pending} rows never reached write_ordered; a stage must pass on every outcome, and can "
                "keep one out of the dataset with outcome.rejected(reason)"
            )
        if tally.failed and not (tally.written or tally.rejected) and self.output.replaces_rows:
            raise JobStoppedError(
                f"every row failed, so {self.files.output} was left as it is; see {self.files.errors}"
            )
        await self.output.commit()
        errors = self.files.errors if tally.rejected or tally.failed else None
        if errors is not None and self.files.output is None and self.options.journal is None:
            for message in await journal.work(self.output.error_messages):
                self.logger.warning("%s", message)
            errors = None  # it is about to go, with the temporary journal
        counts = (tally.written, tally.rejected, tally.failed)
        self._result = JobResult(self.id, self.files.output, errors, *counts, journal.spend.usage)

    async def wind_down(self) -> None:
        """Once the job is draining, wait for the rows that are being paid for, then stop it."""
        await self.draining.wait()
        reason = self.draining.reason
        try:
            async with asyncio.timeout(_GRACE_SECONDS if isinstance(reason, BaseException) else None):
                await self._until_idle()
        except TimeoutError:
            if getattr(reason, "code", None) not in _HOPELESS:
                self.logger.warning("stopping when the rows under way have finished: %s", reason)
                await self._until_idle()
        if self.journal.begun:  # on stdout, rows that are not printed now may have no journal to wait in
            await self.journal.commit()
            await self.output.catch_up()
        raise reason if isinstance(reason, BaseException) else AbortedError(reason)

    async def _until_idle(self) -> None:
        quiet = 0
        while quiet < 2:
            await asyncio.sleep(_QUIET_SECONDS)
            quiet = 0 if self.busy else quiet + 1

    async def close(self) -> None:
        """Save what has finished. A failure here is logged, so that it hides no earlier error."""
        await cancel_all(*self._tasks)
        if self._result is not None or not self.journal.begun:
            return
        try:
            out_of_room = getattr(self.failure, "code", None) == "storage"
            try:
                await self.journal.commit()
            except JobStoppedError:
                out_of_room = True
            finally:
                # On a full disk the partial file, which is only a copy, makes room for the last answers.
                await self.journal.work(lambda: self.output.close(discard=out_of_room))
            if out_of_room:
                await self.journal.commit()
            if self.tally.completed:
                await self.journal.work(self.output.write_errors)
        except StreamflowError as error:
            self.logger.error("could not save the last rows: %s", error)


async def guarded(job: Job | None, work: Awaitable[Outcome]) -> Outcome:
    """Await work on a row. If its error is about no one row, the row stays pending and the job stops."""
    if job is None:
        outcome = await work
        if outcome.error is not None and _stops(outcome.error):
            raise outcome.error
        return outcome
    job.busy += 1
    try:
        outcome = await work
    finally:
        job.busy -= 1
    if outcome.error is not None and job.leaves_pending(outcome.error):
        await job.hold(outcome.error)
    return outcome


def _stops(error: BaseException) -> bool:
    # A token or deadline of the row's own fails only that row.
    about_job = isinstance(error, StreamflowError) and error.disposition is Disposition.STOP_JOB
    return about_job and not isinstance(error, AbortedError)
