"""Opens a job's journal under its locks, with the checks that come before any request. Everything here blocks."""

import sqlite3
import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from streamflow.atomic import beside, check_replaceable, create
from streamflow.errors import ConfigError, ConflictError
from streamflow.jobs.budget import Spend
from streamflow.jobs.files import JobFiles, locked
from streamflow.jobs.journal.database import DryRunConnection, connect, create_tables, format_of
from streamflow.jobs.journal.output import claim
from streamflow.jobs.journal.rebuild import rebuild, rebuild_in_place
from streamflow.jobs.journal.resume import JobDefinition, Plan, plan
from streamflow.jobs.journal.schema import TABLES, DamageError, JobNote
from streamflow.jobs.journal.store import Store
from streamflow.jobs.journal.writer import Journal, JournalThread
from streamflow.jobs.options import JobOptions


def open_journal(
    files: JobFiles, work: JournalThread, definition: JobDefinition, options: JobOptions, *, dry_run: bool = False
) -> Journal:
    """The journal for a run with this code and these settings. It is closed when `work` ends.

    Whatever a `dry_run` does with it, the file stays as it was.
    """
    for lock in files.locks:
        work.held.enter_context(locked(lock))
    check_replaceable(files.journal)
    store = _dry_run_store(files.journal, work.held) if dry_run else _open_store(files, work)
    old = store.job
    if old and old.replaces and not _has_paid_work(store, old, definition.made(old)):
        store.restore_replaced(old)
        old = store.job
    start = plan(old, definition, options, store.row_counts)
    outputs = claim(files, old, overwrite=options.overwrite, afresh=start.afresh)
    logs = max(store.last_log(), old.call_logs if old else 0)
    note = replace(start.note, outputs=outputs, errors=str(files.errors), call_logs=logs)
    if start.afresh:
        note = replace(note, replaces=(store.last_answer(), logs))
    notices = start.notices + (_rerun_notices(store, start, definition) if options.rerun else [])
    spend = Spend() if start.afresh else store.spend
    start = replace(start, note=note, notices=notices)
    return Journal(store, work, start, spend, options, by_metadata=definition.reads_metadata)


def reopen_journal(files: JobFiles, work: JournalThread) -> Journal:
    """The journal of an existing job as it was left, for work that runs no rows."""
    if not files.journal.is_file():
        raise ConfigError(f"there is no journal at {files.journal}; name the job's output, or give its --journal")
    for lock in files.locks:
        work.held.enter_context(locked(lock))
    store = _open_store(files, work)
    if (job := store.job) is None:
        raise ConfigError(f"{files.journal} holds no job")
    return Journal(store, work, Plan(job), store.spend, JobOptions())


def _open_store(files: JobFiles, work: JournalThread) -> Store:
    path, held = files.journal, work.held
    if not path.exists():
        create(path.resolve(), like=files.output).close()
        path.chmod(path.stat().st_mode | 0o600)  # the output may be read-only
    held.callback(_repair, path, work)
    with closing(connect(path)) as db:
        if (version := format_of(db, path)) == 0:
            create_tables(db)
    if version == 1:
        rebuild_in_place(path)
    db = held.enter_context(closing(connect(path)))
    db.executescript("""PRAGMA journal_mode = PERSIST; PRAGMA journal_size_limit = 1048576; PRAGMA synchronous = FULL;
                        PRAGMA secure_delete = OFF; PRAGMA temp.journal_mode = OFF""")
    store = Store(db)
    _check_tables(db)

    @held.callback
    def tidy() -> None:
        db.rollback()
        if work.damage:
            return
        with suppress(sqlite3.OperationalError):  # on a full disk, the next run does this
            job = store.job
            if job and job.replaces and not (job.finished or _has_paid_work(store, job, True)):
                store.restore_replaced(job)
            db.execute("PRAGMA journal_mode = DELETE")  # which removes the rollback file
            if job is None:
                db.close()
                path.resolve().unlink()

    return store


def _dry_run_store(path: Path, held: ExitStack) -> Store:
    """A store that commits nothing."""
    db = held.enter_context(closing(connect(path if path.exists() else None, DryRunConnection)))
    if (version := format_of(db, path)) == 0:
        db = held.enter_context(closing(connect(None, DryRunConnection)))
        create_tables(db)
    elif version == 1:
        copy = Path(held.enter_context(tempfile.TemporaryDirectory()), "journal")
        rebuild(path, copy)
        db = held.enter_context(closing(connect(copy, DryRunConnection)))
    return Store(db)


def _check_tables(db: sqlite3.Connection) -> None:
    """The definitions of the tables are text in the file too."""
    for table, columns in TABLES.items():
        found = db.execute("SELECT sql FROM sqlite_master WHERE name = ?", (table,)).fetchall()
        if not (found and str(found[0][0]).endswith(f"({columns})")):
            raise DamageError(f"the table `{table}` is not as it was made")


def _has_paid_work(store: Store, job: JobNote, can_use_calls: bool) -> bool:
    """Whether a job that --overwrite began, and that has no answer yet, has batches out or calls to go on from."""
    batches = store.note("batches", dict[str, Any]) or {}
    has_calls = store.db.execute(
        "SELECT 1 FROM places WHERE calls UNION ALL SELECT 1 FROM shelf WHERE calls"
    ).fetchone()
    return bool(batches.get("open") or (can_use_calls and has_calls))


def _repair(path: Path, work: JournalThread) -> None:
    """If the journal was found damaged, rebuild it and raise, so that the user chooses between it and a backup."""
    if (damage := work.damage) is None:
        return
    kept = beside(path.resolve(), ".damaged")
    try:
        rows = rebuild_in_place(path, keep_damaged_as=kept)
    except (DamageError, sqlite3.Error, OSError) as error:
        raise ConflictError(
            f"{path} is damaged ({damage}), and cannot be repaired ({error}); restore a copy, or move it away"
        ) from None
    raise ConflictError(
        f"{path} was damaged ({damage}), so the output was left as it is. It has been repaired, with {rows:,} sound "
        f"answers, and the damaged file is kept as {kept.name}. Run the same command again to buy only what was lost, "
        "or restore a copy"
    )


def _rerun_notices(store: Store, start: Plan, definition: JobDefinition) -> list[str]:
    """What --rerun is about to do that costs money or has side effects."""
    versions = start.note.versions
    if len(start.made) == len(versions):
        return []
    stale = [each for each in store.row_counts() if each.made not in start.made and not each.shelved]
    if not stale:
        return []
    notices = [f"rerunning {sum(each.rows for each in stale):,} rows of earlier code or settings"]
    if definition.unsaved_tools:
        notices.append(f"these tools will run again: {', '.join(definition.unsaved_tools)}")
    old = {each.made for each in stale if not versions[each.made].saves_calls}
    if bare := sum(store.rows_without_calls(each, any_length=versions[each].plain is None) for each in old):
        notices.append(f"{bare:,} of the rows are from a release that saved no calls, so they are bought again")
    return notices
