"""Opens a job: its locks, its journal, and the checks that come before any request."""

import logging
import tempfile
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing
from pathlib import Path
from typing import Any

import msgspec

from streamflow.atomic import StrPath, beside, check_replaceable, create
from streamflow.errors import AbortedError, ConfigError
from streamflow.flow import CancelToken
from streamflow.jobs.budget import Spend
from streamflow.jobs.environments.factory import take_environment
from streamflow.jobs.files import JobFiles, folder_for, locked
from streamflow.jobs.job import Job
from streamflow.jobs.journal.output import claim
from streamflow.jobs.journal.resume import plan
from streamflow.jobs.journal.schema import connect
from streamflow.jobs.journal.store import Store
from streamflow.jobs.journal.writer import Journal, Worker
from streamflow.jobs.options import JobOptions
from streamflow.jobs.pipelines.base import Pipeline
from streamflow.jobs.usercode import fingerprint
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
        files = _files(output, chosen, held)
        files.check_apart_from([*inputs, *([Path(chosen.events)] if chosen.events else [])])
        environment.leave_out(files.paths)
        for lock in files.locks:
            held.enter_context(locked(lock))
        store = _open_store(files, held)
        old = store.job
        code = fingerprint([*pipeline.user_code, *validators])
        start = plan(old, settings, code, chosen, answered_with=store.last_settings(), failures=store.has_failures())
        start.note.outputs = claim(files, old, chosen.overwrite)
        start.note.errors = str(files.errors)
        spend = store.spend if old and old.job_id == start.note.job_id else Spend()
        journal = Journal(store, work, start.note, spend, store.last_answer())
        tokens = (token or CancelToken(), drain or CancelToken())
        job = Job(files, chosen, journal, start, pipeline, environment, logger or default_logger, *tokens)
        if chosen.batch_api or store.note("batches", msgspec.Raw) is not None:
            from streamflow.jobs.executors.batch_api.checks import check_resume

            job.has_batch_rows = check_resume(store, start, chosen, pipeline, environment)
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


def _files(output: StrPath, options: JobOptions, held: ExitStack) -> JobFiles:
    if output != "-":
        files = JobFiles.of(output, options.journal)
    else:
        path = Path(options.journal or Path(held.enter_context(tempfile.TemporaryDirectory()), "journal")).absolute()
        files = JobFiles(None, path, beside(path, ".errors"))
    for path in filter(None, (files.output, files.journal)):
        held.enter_context(folder_for(path))
    return files


def _open_store(files: JobFiles, held: ExitStack) -> Store:
    check_replaceable(files.journal)
    if not files.journal.exists():
        create(files.journal.resolve(), like=files.output).close()
        files.journal.chmod(files.journal.stat().st_mode | 0o600)  # the output may be read-only
    store = Store(connect(files.journal, writable=True))

    @held.callback
    def close() -> None:
        with closing(store.db):
            unused = store.job is None
        if unused:
            files.journal.resolve().unlink()

    return store
