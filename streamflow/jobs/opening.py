"""Opens a job: its locks, its journal, and the checks that come before any request."""

import logging
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import msgspec

from streamflow.atomic import StrPath
from streamflow.errors import AbortedError, ConfigError
from streamflow.flow import CancelToken
from streamflow.jobs.environments.factory import take_environment
from streamflow.jobs.files import job_files
from streamflow.jobs.job import Job
from streamflow.jobs.journal.opening import open_journal
from streamflow.jobs.journal.writer import Worker
from streamflow.jobs.options import JobOptions
from streamflow.jobs.pipelines.base import Pipeline
from streamflow.llm.resource import logger as default_logger


@asynccontextmanager
async def open_job(
    output: StrPath,
    pipeline: Pipeline,
    *,
    validators: Iterable[object] = (),
    inputs: Iterable[Path] = (),
    token: CancelToken | None = None,
    drain: CancelToken | None = None,
    logger: logging.Logger | None = None,
    **options: Any,
) -> AsyncIterator[Job]:
    """Lock and check a job's files and journal, for stages that are composed by hand.

    `options` are the fields of `JobOptions` and `EnvironmentOptions`; `environment` may also be an `Environment`.
    `token` stops the block at once; `drain` stops it when the rows under way have finished. Both raise `AbortedError`.
    However the block is left, every finished row is saved. `inputs` are files that the job must not overwrite.
    """
    environment = take_environment(options, pipeline.environment)
    chosen = JobOptions.parse(options)
    try:
        settings = msgspec.json.decode(msgspec.json.encode({**pipeline.settings, "shard": chosen.shard}))
    except UnicodeEncodeError:
        raise ConfigError("the system prompt, the model's name or a parameter is not valid UTF-8") from None
    settings |= environment.settings
    held, executor = ExitStack(), ThreadPoolExecutor(1, "streamflow-journal")
    work = Worker(executor)

    def acquire() -> Job:
        files = job_files(output, chosen.journal, held)
        files.check_apart_from([*inputs, *([Path(chosen.events)] if chosen.events else [])])
        environment.leave_out(files.paths)
        journal = open_journal(
            files, held, work, pipeline=pipeline, validators=validators, settings=settings, options=chosen
        )
        tokens = (token or CancelToken(), drain or CancelToken())
        job = Job(files, chosen, journal, pipeline, environment, logger or default_logger, *tokens)
        if chosen.batch_api or journal.store.note("batches", msgspec.Raw) is not None:
            from streamflow.jobs.executors.batch_api.checks import check_resume

            job.has_batch_rows = check_resume(journal.store, journal.plan, chosen, pipeline, environment)
        return job

    try:
        job = await work(acquire)
        try:
            job.spawn(job.wind_down)
            with job.token.scope():
                yield job
        except AbortedError as error:
            raise (job.failure or error) from None
        finally:
            await job.close()
    finally:
        try:
            await work(held.close)
        finally:
            executor.shutdown(wait=False)
