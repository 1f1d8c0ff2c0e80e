"""`open_job`, which locks and checks a job's files, and `run_job`, which composes the five stages on it."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import Any, Unpack

import msgspec
from msgspec import Struct

from streamflow.atomic import StrPath
from streamflow.errors import ConfigError
from streamflow.flow import CancelToken, Flow
from streamflow.flow.contexts import asynccontextmanager
from streamflow.flow.running import RunningFlow
from streamflow.jobs.budget import Budget
from streamflow.jobs.display import Display, also
from streamflow.jobs.environments import CurrentDirectory, take_environment
from streamflow.jobs.environments.base import EnvironmentOptions
from streamflow.jobs.files import job_files
from streamflow.jobs.inputs import PromptReader, PromptSource, read_prompts
from streamflow.jobs.inputs.options import InputOptions
from streamflow.jobs.job import Job
from streamflow.jobs.journal.followers import count_followers, note_follower
from streamflow.jobs.journal.opening import open_journal
from streamflow.jobs.journal.resume import JobDefinition
from streamflow.jobs.journal.writer import JournalThread
from streamflow.jobs.options import JobOptions
from streamflow.jobs.pipelines.pipeline import Pipeline
from streamflow.jobs.progress import IncompleteError, JobResult, Progress, RowsFailedError
from streamflow.jobs.rows import InputError
from streamflow.jobs.stages import generate, schedule, validate, write_ordered
from streamflow.jobs.tables.formats import check_writable, table_format
from streamflow.jobs.validators import Validator
from streamflow.keywords import JobKeywords, RunJobKeywords
from streamflow.llm.config import resolved
from streamflow.llm.fingerprint import fingerprint
from streamflow.llm.resource import logger as default_logger
from streamflow.llm.saved_tools import unsaved_tools
from streamflow.options import refuse_unknown

_LOOK_SECONDS = 0.02
_PACE_SECONDS = 0.5
_BUSY_CPU = 0.85


async def run_job(
    prompts: PromptSource,
    output: StrPath,
    pipeline: Pipeline,
    *,
    validators: Iterable[Validator] = (),
    token: CancelToken | None = None,
    drain: CancelToken | None = None,
    progress: bool = False,
    on_progress: Callable[[Progress], Any] | None = None,
    logger: logging.Logger | None = None,
    **options: Unpack[RunJobKeywords],
) -> JobResult:
    """Run each prompt through `pipeline`, and write the records to `output` in input order.

    `prompts` is whatever `read_prompts` takes: files, a data frame, or an iterable of strings, dicts or `Prompt`s. An
    `output` that ends in .parquet, .csv, .tsv or .xlsx is a table, and any other is JSON Lines. `options` are the
    fields of `JobOptions`, `InputOptions` and `EnvironmentOptions`; `environment` may also be an `Environment`. `token`
    stops the job at once, and `drain` when the rows under way have finished. However it stops, the same call continues
    it and buys no finished row again. `progress` shows the command line's display.
    """
    call = JobCall.checked(output, pipeline, validators, options, token, drain, logger)
    if not progress:
        return await call.run(prompts, on_progress)
    with Display(shown=True, sums_up=True) as display:
        return await call.run(prompts, also(display, on_progress))


class JobCall(Struct, frozen=True):
    """What `run_job` or `as_stage` was given, apart from its prompts."""

    output: StrPath
    pipeline: Pipeline
    validators: list[Validator]
    reading: InputOptions
    options: dict[str, Any]
    token: CancelToken | None
    drain: CancelToken | None
    logger: logging.Logger | None

    @classmethod
    def checked(
        cls,
        output: StrPath,
        pipeline: Pipeline,
        validators: Iterable[Validator],
        options: Mapping[str, Any],
        token: CancelToken | None,
        drain: CancelToken | None,
        logger: logging.Logger | None,
    ) -> "JobCall":
        if not isinstance(pipeline, Pipeline):
            raise ConfigError(f"a job takes a pipeline, such as ChatPipeline(model), not {type(pipeline).__name__}")
        if not isinstance(validators, Iterable):
            raise ConfigError("validators takes a list: write validators=[...]")
        structs = (JobOptions, InputOptions, EnvironmentOptions)
        refuse_unknown(options, [name for struct in structs for name in struct.__struct_fields__])
        given = dict(options)
        return cls(output, pipeline, list(validators), InputOptions.take(given), given, token, drain, logger)

    async def run(
        self,
        prompts: PromptSource,
        on_progress: Callable[[Progress], Any] | None,
        on_open: Callable[[Job], object] = lambda job: None,
    ) -> JobResult:
        """Open the job, and run the five stages to their end."""
        output, pipeline, checks, reporter = self.output, self.pipeline, self.validators, None
        reader = job_reader(prompts, output, pipeline, self.reading)
        stops = self.token, self.drain, self.logger
        opened = opened_job(
            output, pipeline, {**self.options}, checks, reader.paths, *stops, saves_answers=bool(checks)
        )
        try:
            async with opened as job:
                job.read_from(reader)
                on_open(job)
                flow = (
                    Flow(reader)
                    .pipe(schedule(job))
                    .pipe(generate(pipeline, job), name="generate" if on_progress and checks else None)
                    .pipe(validate(checks, job))
                    .pipe(write_ordered(job))
                )
                async with flow.open() as outcomes:
                    if on_progress is not None:
                        reporter = ProgressReporter(job, reader, outcomes, on_progress)
                        job.spawn(reporter.keep_reporting)
                    async for _ in outcomes:
                        pass
        except InputError as error:
            raise error.with_traceback(None) from error.__cause__  # its way through the stages is no help to anyone
        finally:
            if reporter is not None:
                await reporter.report_end()
        return _judged(job.result, job.options, job.counts.read)


def job_reader(prompts: PromptSource, output: StrPath, pipeline: Pipeline, options: InputOptions) -> PromptReader:
    """A reader of what this pipeline and this output need of each row."""
    is_table = table_format(output) is not None
    return read_prompts(prompts, options, needs_prompt=pipeline.needs_prompt, keep_cells=is_table, output=output)


def open_job(
    output: StrPath,
    pipeline: Pipeline,
    *,
    validators: Iterable[object] = (),
    inputs: Iterable[Path] = (),
    token: CancelToken | None = None,
    drain: CancelToken | None = None,
    logger: logging.Logger | None = None,
    **options: Unpack[JobKeywords],
) -> AbstractAsyncContextManager[Job]:
    """Lock and check a job's files and journal, for stages that are composed by hand.

    `options` are the fields of `JobOptions` and `EnvironmentOptions`; `environment` may also be an `Environment`.
    `token` stops the block at once; `drain` stops it when the rows under way have finished. Both raise `AbortedError`.
    However the block is left, every finished row is saved. `inputs` are files that the job must not overwrite.
    Every model call inside the block, in a stage of your own too, counts toward the job's usage and budget.
    """
    return opened_job(output, pipeline, {**options}, validators, inputs, token, drain, logger, saves_answers=True)


@asynccontextmanager
async def opened_job(
    output: StrPath,
    pipeline: Pipeline,
    options: dict[str, Any],
    validators: Iterable[object],
    inputs: Iterable[Path],
    token: CancelToken | None = None,
    drain: CancelToken | None = None,
    logger: logging.Logger | None = None,
    *,
    saves_answers: bool = True,
    dry_run: bool = False,
) -> AsyncIterator[Job]:
    """`open_job`, with the choices that only this package makes. A `dry_run` job is checked, and cannot run rows."""
    check_writable(output)
    environment = take_environment(options, pipeline.environment)
    shared = options["budget"] if isinstance(options.get("budget"), Budget) else None
    chosen = JobOptions.parse(options if shared is None else options | {"budget": shared.usd})
    try:
        settings = msgspec.json.decode(msgspec.json.encode({**pipeline.settings, "shard": chosen.shard}))
    except UnicodeEncodeError:
        raise ConfigError("the system prompt, the model's name or a parameter is not valid UTF-8") from None
    settings |= environment.settings
    has_workspace = type(environment) is not CurrentDirectory

    def acquire(work: JournalThread) -> Job:
        files = job_files(output, chosen.journal, work.held)
        files.check_apart_from([*inputs, *([Path(chosen.events)] if chosen.events else [])])
        environment.leave_out(files.paths)
        definition = JobDefinition(
            settings,
            fingerprint(pipeline.user_code),
            fingerprint(validators),
            pipeline.plain_settings,
            pipeline.reads_metadata,
            unsaved_tools(pipeline.config, in_batches=chosen.batch_api, has_workspace=has_workspace),
        )
        journal = open_journal(files, work, definition, chosen, dry_run=dry_run)
        job = Job(
            files,
            chosen,
            journal,
            pipeline,
            environment,
            logger=logger or default_logger,
            token=token or CancelToken(),
            drain=drain or CancelToken(),
            saves_answers=saves_answers,
            shared_budget=shared,
        )
        if shared is not None:
            path, is_new = files.journal.resolve(), journal.plan.afresh or journal.store.job is None
            if not dry_run:
                note_follower(path, job.budget, is_new=is_new)
            if not is_new:
                count_followers(path, job.budget)
        return job

    async with JournalThread() as work:
        job = await work(acquire, work)
        async with nullcontext() if dry_run else job.running():
            yield job


def _judged(result: JobResult, options: JobOptions, rows: int) -> JobResult:
    if options.target is not None:
        # Other rows stood in for those that failed, so only the count matters.
        if result.records < options.target:
            raise IncompleteError(f"the input gave {result.records:,} of the {options.target:,} rows wanted", result)
    elif result.failed and options.on_failure == "finish":
        reasons = f"; see {result.errors_path}" if result.errors_path else ""
        raise RowsFailedError(f"{result.failed:,} of {rows:,} rows failed{reasons}", result)
    return result


class ProgressReporter:
    """Calls back soon after the counts change, and twice a second while they do not. No row waits for the callback."""

    def __init__(
        self,
        job: Job,
        reader: PromptReader,
        flow: RunningFlow[Any],
        callback: Callable[[Progress], Any],
    ) -> None:
        self._job, self._reader, self._flow, self._callback = job, reader, flow, callback
        self._model = job.pipeline.model
        self._started = self._stamp = time.monotonic()
        self._cpu = time.process_time()
        self._waits: dict[str, float] = {}
        self._paces: Counter[str] = Counter()

    async def keep_reporting(self) -> None:
        pace, reported = None, (0, 0)
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            if due := time.monotonic() - self._stamp >= _PACE_SECONDS:
                pace = self._pace()
                self._paces[pace] += 1
            progress = self._progress(pace)
            if due or reported != (progress.read, progress.completed):
                reported = (progress.read, progress.completed)
                await resolved(self._callback(progress))

    async def report_end(self) -> None:
        """The last call, whose `pace` is what the job waited for most."""
        await resolved(self._callback(self._progress(max(self._paces, key=self._paces.__getitem__, default=None))))

    def _progress(self, pace: str | None) -> Progress:
        return self._job.progress(self._reader.total, time.monotonic() - self._started, pace)

    def _pace(self) -> str:
        """What has held the job back since the last call."""
        job, status, report = self._job, self._job.status(), self._flow.report()
        load = status.load
        now, cpu = time.monotonic(), time.process_time()
        waits = {"the input": report["read"].starved}
        if job.scope.saves_answers:
            waits["the validators"] = report["generate"].blocked
        shares = {cause: (total - self._waits.get(cause, 0)) / (now - self._stamp) for cause, total in waits.items()}
        cpu_share = (cpu - self._cpu) / (now - self._stamp)
        self._waits, self._stamp, self._cpu = waits, now, cpu
        if status.waiting_for is not None:
            return status.waiting_for
        if load.waiting_for and load.waiting >= load.in_flight:
            return load.waiting_for
        if status.in_tools > job.scope.in_flight / 2:
            return "a tool"
        if cpu_share > _BUSY_CPU:
            return "the local model" if self._model and self._model.name.startswith("local:") else "our own CPU"
        if job.journal.lagging:
            return "the disk"
        return next((cause for cause, share in shares.items() if share > 0.5), load.waiting_for or "the provider")
