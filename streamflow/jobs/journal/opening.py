"""Opens a job's journal under its locks, with the checks that come before any request. Everything here blocks."""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from typing import Any

from streamflow.atomic import check_replaceable, create
from streamflow.errors import ConfigError
from streamflow.jobs.budget import Spend
from streamflow.jobs.files import JobFiles, locked
from streamflow.jobs.journal.output import claim
from streamflow.jobs.journal.resume import Plan, plan
from streamflow.jobs.journal.schema import connect
from streamflow.jobs.journal.store import Store
from streamflow.jobs.journal.writer import Journal, Worker
from streamflow.jobs.options import JobOptions
from streamflow.jobs.pipelines.base import Pipeline
from streamflow.jobs.usercode import fingerprint


def open_journal(
    files: JobFiles,
    held: ExitStack,
    work: Worker,
    *,
    pipeline: Pipeline,
    validators: Iterable[object],
    settings: dict[str, Any],
    options: JobOptions,
    dry_run: bool = False,
) -> Journal:
    """The journal for a run with this code and these settings. `held` closes it, in the same thread.

    A `dry_run` must not begin, and leaves the journal as it was.
    """
    store = _open_store(files, held)
    old = store.job
    code = fingerprint([*pipeline.user_code, *validators])
    start = plan(old, settings, code, options, answered_with=store.last_settings(), failures=store.has_failures())
    start.note.outputs = claim(files, old, options.overwrite)
    start.note.errors = str(files.errors)
    spend = store.spend if old and old.job_id == start.note.job_id else Spend()
    return Journal(store, work, start, spend, by_metadata=pipeline.reads_metadata)


def reopen_journal(files: JobFiles, held: ExitStack, work: Worker) -> Journal:
    """The journal of an existing job as it was left, for work that runs no rows."""
    if not files.journal.is_file():
        raise ConfigError(f"there is no journal at {files.journal}; name the job's output, or give its --journal")
    for lock in files.locks:
        held.enter_context(locked(lock))
    store = Store(held.enter_context(closing(connect(files.journal, writable=True))))
    if (job := store.job) is None:
        raise ConfigError(f"{files.journal} holds no job")
    return Journal(store, work, Plan(job), store.spend)


def _open_store(files: JobFiles, held: ExitStack) -> Store:
    for lock in files.locks:
        held.enter_context(locked(lock))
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
