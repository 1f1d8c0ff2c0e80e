"""`run_job`: the five stages, composed."""

import logging
from collections.abc import AsyncIterable, Callable, Iterable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from streamflow.atomic import StrPath
from streamflow.errors import ConfigError
from streamflow.flow import CancelToken, Flow
from streamflow.jobs.environments.options import EnvironmentOptions
from streamflow.jobs.errors import IncompleteError, RowsFailedError
from streamflow.jobs.inputs import read_prompts
from streamflow.jobs.inputs.options import InputOptions
from streamflow.jobs.job import Job
from streamflow.jobs.opening import open_job
from streamflow.jobs.options import JobOptions
from streamflow.jobs.pipelines.base import Pipeline
from streamflow.jobs.progress import JobResult, Progress
from streamflow.jobs.prompt import InputError
from streamflow.jobs.rows import Outcome, Row
from streamflow.jobs.stages.generate import generate
from streamflow.jobs.stages.schedule import schedule
from streamflow.jobs.stages.validate import validate
from streamflow.jobs.stages.write import write_ordered
from streamflow.jobs.validators import Validator
from streamflow.jobs.watch import Watch
from streamflow.options import refuse_unknown


async def run_job(
    prompts: Any,
    output: StrPath,
    pipeline: Pipeline,
    *,
    validators: Iterable[Validator] = (),
    token: CancelToken | None = None,
    drain: CancelToken | None = None,
    on_progress: Callable[[Progress], Any] | None = None,
    logger: logging.Logger | None = None,
    **options: Any,
) -> JobResult:
    """Run each prompt through `pipeline`, and write the records to `output` in input order.

    `prompts` is a path, or any iterable or async iterable of strings, dicts or `Prompt`s. `options` are the fields of
    `JobOptions`, `InputOptions` and `EnvironmentOptions`; `environment` may also be an `Environment`. `token` stops the
    job at once, and `drain` when the rows under way have finished. However it stops, the same call continues it and
    buys no finished row again.
    """
    if not isinstance(pipeline, Pipeline):
        raise ConfigError(f"run_job takes a pipeline, such as ChatPipeline(model), not {type(pipeline).__name__}")
    if not isinstance(validators, Iterable):
        raise ConfigError("validators takes a list: write validators=[...]")
    structs = (JobOptions, InputOptions, EnvironmentOptions)
    refuse_unknown(options, [name for struct in structs for name in struct.__struct_fields__])
    reader, checks = read_prompts(prompts, InputOptions.take(options)), list(validators)
    inputs = [reader.path] if reader.path else []
    opened = open_job(
        output, pipeline, validators=checks, inputs=inputs, token=token, drain=drain, logger=logger, **options
    )
    watch = None
    try:
        async with opened as job, AsyncExitStack() as stack:
            job.keeps_answers = bool(checks)
            if job.options.events:
                await _log_events(job, Path(job.options.events), stack)
            flow = (
                Flow(reader)
                .pipe(schedule(job))
                .pipe(_generate_stage(job), name="generate" if on_progress and checks else None)
                .pipe(validate(checks, job))
                .pipe(write_ordered(job))
            )
            async with flow.open() as outcomes:
                if on_progress is not None:
                    watch = Watch(job, reader, outcomes, on_progress)
                    job.spawn(watch.keep_reporting)
                async for _ in outcomes:
                    pass
    except InputError as error:
        raise error.with_traceback(None) from error.__cause__  # its way through the stages is no help to anyone
    finally:
        if watch is not None:
            await watch.report_end()
    return _judged(job.result, job.options)


def _generate_stage(job: Job) -> Callable[[AsyncIterable[Row]], AsyncIterable[Outcome]]:
    if job.options.ray is not None:
        from streamflow.jobs.ray import generate_on_ray

        return generate_on_ray(job.pipeline, job)
    return generate(job.pipeline, job)


async def _log_events(job: Job, path: Path, stack: AsyncExitStack) -> None:
    from streamflow.jobs.events import EventLog

    log = await stack.enter_async_context(EventLog(path))
    job.config = job.config.with_hooks(log)
    job.spawn(log.keep_flushing)


def _judged(result: JobResult, options: JobOptions) -> JobResult:
    if options.target is not None:
        # Other rows stood in for those that failed, so only the count matters.
        if result.records < options.target:
            raise IncompleteError(f"the input gave {result.records:,} of the {options.target:,} rows wanted", result)
    elif result.failed and options.on_failure == "finish":
        rows = result.records + result.rejected + result.failed
        reasons = f"; see {result.errors_path}" if result.errors_path else ""
        raise RowsFailedError(f"{result.failed:,} of {rows:,} rows failed{reasons}", result)
    return result
