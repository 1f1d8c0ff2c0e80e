"""`open_job`, which locks and checks a job's files, and `run_job`, which composes the five stages on it."""

import logging
from collections.abc import AsyncIterator, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any, Unpack

import msgspec
from msgspec import Struct

from streamflow.atomic import StrPath
from streamflow.errors import ConfigError
from streamflow.flow import CancelToken, Flow
from streamflow.flow.contexts import asynccontextmanager
from streamflow.jobs.budget import Budget
from streamflow.jobs.display import Display, also
from streamflow.jobs.environments import CurrentDirectory, take_environment
from streamflow.jobs.environments.base import EnvironmentOptions
from streamflow.jobs.errors import IncompleteError, RowsFailedError
from streamflow.jobs.files import job_files
from streamflow.jobs.inputs import PromptReader, PromptSource, read_prompts
from streamflow.jobs.inputs.options import InputOptions
from streamflow.jobs.job import Job
from streamflow.jobs.journal.opening import open_journal
from streamflow.jobs.journal.resume import Recipe
from streamflow.jobs.journal.writer import Worker
from streamflow.jobs.options import JobOptions
from streamflow.jobs.pipelines.base import Pipeline
from streamflow.jobs.progress import JobResult, Progress
from streamflow.jobs.prompt import InputError
from streamflow.jobs.reporter import ProgressReporter
from streamflow.jobs.stages.generate import generate
from streamflow.jobs.stages.schedule import schedule
from streamflow.jobs.stages.validate import validate
from streamflow.jobs.stages.write import write_ordered
from streamflow.jobs.tables.formats import check_writable, table_format
from streamflow.jobs.validators import Validator
from streamflow.keywords import JobKeywords, RunJobKeywords
from streamflow.llm.fingerprint import fingerprint
from streamflow.llm.resource import logger as default_logger
from streamflow.llm.saved_tools import unsaved_tools
from streamflow.options import refuse_unknown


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
    held, thread = ExitStack(), ThreadPoolExecutor(1, "streamflow-journal")
    work = Worker(thread)

    def acquire() -> Job:
        files = job_files(output, chosen.journal, held)
        files.check_apart_from([*inputs, *([Path(chosen.events)] if chosen.events else [])])
        environment.leave_out(files.paths)
        recipe = Recipe(
            settings,
            fingerprint(pipeline.user_code),
            fingerprint(validators),
            pipeline.plain_settings,
            pipeline.reads_metadata,
            unsaved_tools(pipeline.config, in_batches=chosen.batch_api, has_workspace=has_workspace),
        )
        journal = open_journal(files, held, work, recipe, chosen, dry_run=dry_run)
        return Job(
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

    try:
        job = await work(acquire)
        async with nullcontext() if dry_run else job.running():
            yield job
    finally:
        try:
            await work(held.close)
        finally:
            thread.shutdown(wait=False)


def _judged(result: JobResult, options: JobOptions, rows: int) -> JobResult:
    if options.target is not None:
        # Other rows stood in for those that failed, so only the count matters.
        if result.records < options.target:
            raise IncompleteError(f"the input gave {result.records:,} of the {options.target:,} rows wanted", result)
    elif result.failed and options.on_failure == "finish":
        reasons = f"; see {result.errors_path}" if result.errors_path else ""
        raise RowsFailedError(f"{result.failed:,} of {rows:,} rows failed{reasons}", result)
    return result
