"""Decides whether a job continues from its journal, starts afresh or is refused. No I/O."""

from typing import Any
from uuid import uuid4

from msgspec import Struct
from msgspec.structs import replace

from streamflow.errors import ConflictError
from streamflow.jobs.journal.schema import JobNote
from streamflow.jobs.options import JobOptions

_LONGEST_SHOWN = 60


class Plan(Struct, frozen=True):
    note: JobNote
    afresh: bool = False
    revalidate: bool = False
    code_changed: bool = False


def plan(
    old: JobNote | None,
    settings: dict[str, Any],
    code: str,
    options: JobOptions,
    *,
    answered_with: int | None,
    failures: bool,
) -> Plan:
    """`answered_with` numbers the settings of the journal's last answer, and `failures` says whether it holds any."""
    answers = answered_with is not None
    changes = _changes(old.settings[-1], settings) if old else []
    if old is None or (options.overwrite and (old.finished or changes)):
        return Plan(JobNote(uuid4().hex, [settings], code=code), afresh=True)
    if options.overwrite and answers and old.code != code:
        raise ConflictError(
            "this job is unfinished, so --overwrite would continue it, but its code has changed. Drop --overwrite to "
            "keep the finished rows, or delete its journal to buy them all again"
        )
    mixes = changes and answered_with is not None and _changes(old.settings[answered_with], settings)
    if mixes and not (options.allow_changes or (options.retry_failed and failures)):
        raise ConflictError(
            f"the settings have changed since this job began ({'; '.join(changes)}). Pass --allow-changes to keep the "
            "finished rows, --overwrite to buy them all again, or choose another output"
        )
    # A revalidation that was cut short goes on, so that judges are not paid twice either.
    revalidate = options.revalidate and not (old.revalidating and old.code == code)
    note = replace(
        old,
        settings=[*old.settings, settings] if changes else old.settings,
        code=code,
        served_model=None if changes else old.served_model,
        rows=old.rows if answers else 0,
        revalidating=old.revalidating or revalidate,
        finished=old.finished and not revalidate,
    )
    # With nothing bought there is nothing to protect, and the old failures belong to the old settings.
    afresh = bool(changes) and not answers
    return Plan(note, afresh, revalidate, code_changed=answers and old.code != code and not revalidate)


def _changes(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    changes = []
    for name in old | new:
        before, now = old.get(name), new.get(name)
        if isinstance(before, dict) and isinstance(now, dict):
            changes += [f"{name}.{change}" for change in _changes(before, now)]
        elif before != now:
            short = len(f"{before!r}{now!r}") <= _LONGEST_SHOWN
            changes.append(f"{name}: {_shown(before)}, now {_shown(now)}" if short else name)
    return changes


def _shown(value: Any) -> str:
    return "not set" if value is None else repr(value)
