"""Which jobs followed which under one `Budget`, so that the first of them knows what the rest have spent.

A script that runs one job after another opens the later ones too late for that. So as each is opened, its journal is
listed in a file beside that of the job before it. Everything here blocks.
"""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from streamflow.atomic import atomic_write
from streamflow.errors import ConflictError
from streamflow.jobs.budget import JobBudget
from streamflow.jobs.files import followers_of
from streamflow.jobs.journal.store import read_journal


def count_followers(journal: Path, budget: JobBudget) -> None:
    """Count against `budget` the spend of the jobs that followed this one in earlier runs, and of theirs in turn."""
    found = _followers(journal)
    while found:
        if not budget.counts(later := found.pop()):
            # A journal that is gone has left the sum, and a damaged one is reported when its own job opens.
            with suppress(ConflictError), read_journal(later) as saved:
                budget.count_unopened(later, saved.spend)
                found += _followers(later)


def note_follower(journal: Path, budget: JobBudget, *, is_new: bool) -> None:
    """List this journal beside that of the job before it. One that `is_new` has no followers of its own."""
    if is_new:
        followers_of(journal).unlink(missing_ok=True)
    before = next((each for each in budget.opened_before() if each.is_file()), None)
    if before is not None and journal not in (listed := _followers(before)):
        with atomic_write(followers_of(before)) as file:
            file.write(msgspec.json.encode([os.path.relpath(each, before.parent) for each in (*listed, journal)]))


def _followers(journal: Path) -> list[Path]:
    path = followers_of(journal)
    try:
        names = msgspec.json.decode(path.read_bytes(), type=list[str])
    except FileNotFoundError:
        return []
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ConflictError(f"{path} is not a list of journals ({error}); restore it, or delete it") from None
    return [(journal.parent / name).resolve() for name in names]
