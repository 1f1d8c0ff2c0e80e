"""Decides whether a job continues from its journal, starts afresh or is refused, and which saved rows stand. No I/O.

Each row names the version of the job, its code and settings, that made it and the one that judged it. A row stands if
those equal the present version, or if the user has allowed the difference. Finished rows that do not stand stop the
job unless a flag says what to do. Any other row that does not stand runs again, on its saved calls.
"""

from collections.abc import Callable, Iterable
from typing import Any
from uuid import uuid4

from msgspec import Struct
from msgspec.structs import replace

from streamflow.errors import ConflictError
from streamflow.jobs.journal.schema import JobNote, Status, Version
from streamflow.jobs.journal.store import RowCount
from streamflow.jobs.options import JobOptions

_LONGEST_SHOWN = 60
_MOST_NAMED = 8
_FAILURES = (Status.FAILED, Status.UNJUDGED)
_VERDICTS = (Status.ACCEPTED, Status.REJECTED)


class JobDefinition(Struct, frozen=True):
    """What this run makes rows with. `code` and `validators` are fingerprints.

    `plain` and `reads_metadata` are the pipeline's. `unsaved_tools` are those of its tools that run when a row reruns.
    """

    settings: dict[str, Any]
    code: dict[str, str]
    validators: dict[str, str]
    plain: dict[str, Any] | None
    reads_metadata: bool
    unsaved_tools: list[str]

    def pipeline_changes(self, note: JobNote, version: Version) -> list[str]:
        return _changed_settings(note.settings[version.settings], self.settings) + _changed_code(
            version.code, self.code
        )

    def validator_changes(self, version: Version) -> list[str]:
        return _changed_code(version.validators, self.validators)

    def made(self, note: JobNote) -> bool:
        """Whether the job's last run had the same code and settings."""
        return not (self.pipeline_changes(note, note.versions[-1]) or self.validator_changes(note.versions[-1]))


class Plan(Struct, frozen=True):
    """`same` are the versions whose pipeline equals the present one. `made` and `judged` are those whose answers and
    verdicts stand. `notices` are for the user, before the first request."""

    note: JobNote
    afresh: bool = False
    same: set[int] = set()
    made: set[int] = set()
    judged: set[int] = set()
    notices: list[str] = []


def plan(
    old: JobNote | None, definition: JobDefinition, options: JobOptions, row_counts: Callable[[], list[RowCount]]
) -> Plan:
    """`row_counts` reads every row of the journal, so it is called only if something has changed."""
    present = Version(0, definition.code, definition.validators, definition.plain)
    if old is None or (options.overwrite and (old.finished or not definition.made(old))):
        return Plan(JobNote(uuid4().hex, [definition.settings], [present]), old is not None, {0}, {0}, {0})
    note = _with_version(old, definition, options)
    versions = note.versions
    same = {at for at, version in enumerate(versions) if not definition.pipeline_changes(note, version)}
    same_validators = {at for at, version in enumerate(versions) if not definition.validator_changes(version)}
    made, judged = _standing(versions, same), _standing(versions, same_validators)
    if options.rerun:
        made, judged = same, same_validators
    elif len(made & judged) < len(versions):
        held = [each for each in row_counts() if not each.shelved or each.judged >= note.finished_with]
        if options.allow_changes or (options.retry_failed and any(each.status in _FAILURES for each in held)):
            versions[-1] = replace(versions[-1], keeps_earlier=True)
            made = judged = set(range(len(versions)))
        elif not versions[-1].admitted:
            _refuse_other_code(note, definition, held, made, judged)
            versions[-1] = replace(versions[-1], admitted=True)
    judged = judged - set(range(note.judged_since))
    notices = [
        "continuing the unfinished job, since nothing has changed; --overwrite starts afresh once it has finished"
    ]
    return Plan(note, False, same, made, judged, notices if options.overwrite else [])


def _with_version(old: JobNote, definition: JobDefinition, options: JobOptions) -> JobNote:
    """The note with the present version last."""
    # Rows from format 1 are taken to be of the first code that opens them, since its fingerprint cannot be compared.
    versions = [
        replace(each, code=definition.code, validators=definition.validators) if each.code is None else each
        for each in old.versions
    ]
    note = replace(old, versions=versions)
    if _changed_settings(old.settings[-1], definition.settings):
        note = replace(note, settings=[*old.settings, definition.settings], served_model=None)
    # A revalidation that was cut short goes on, so that no judge is asked twice.
    revalidates = options.revalidate and not (old.revalidating and not definition.validator_changes(versions[-1]))
    if revalidates or not definition.made(note) or not versions[-1].saves_calls:
        versions.append(Version(len(note.settings) - 1, definition.code, definition.validators, definition.plain))
    return replace(note, judged_since=len(versions) - 1, revalidating=True) if revalidates else note


def _standing(versions: list[Version], same: set[int]) -> set[int]:
    """The versions that are the `same` as the present one, and those that were allowed to stand beside one of them."""
    return same | set(range(max((at for at in same if versions[at].keeps_earlier), default=0)))


def _refuse_other_code(
    note: JobNote, definition: JobDefinition, held: list[RowCount], made: set[int], judged: set[int]
) -> None:
    """Raise if finished rows were made or judged by other versions than these."""
    makers = {each.made for each in held if each.status in (*_VERDICTS, Status.ANSWERED, Status.UNJUDGED)}
    judges = {each.judged for each in held if each.status in _VERDICTS and each.judged >= note.judged_since}
    pipeline = [name for at in sorted(makers - made) for name in definition.pipeline_changes(note, note.versions[at])]
    checks = [name for at in sorted(judges - judged) for name in definition.validator_changes(note.versions[at])]
    others = "--allow-changes to keep them as they are, --overwrite to buy them all again, or choose another output"
    if pipeline:
        raise ConflictError(
            f"the code or settings have changed since this job's rows were made ({_listed(pipeline + checks)}). Pass "
            f"--rerun to run those rows again, buying only the requests that changed, {others}"
        )
    if checks:
        raise ConflictError(
            f"the validators have changed since this job's rows were judged ({_listed(checks)}). Pass --revalidate to "
            f"judge the saved answers again, {others}"
        )


def _changed_code(old: dict[str, str] | None, new: dict[str, str]) -> list[str]:
    """The names of what was edited, and then of what was added or removed."""
    if old is None:
        return []
    edited = [name for name in old if name in new and old[name] != new[name]]
    return edited + [f"{name}, {'added' if name in new else 'removed'}" for name in sorted(old.keys() ^ new.keys())]


def _changed_settings(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    changes = []
    for name in old | new:
        before, now = old.get(name), new.get(name)
        if isinstance(before, dict) and isinstance(now, dict):
            changes += [f"{name}.{change}" for change in _changed_settings(before, now)]
        elif before != now:
            short = len(f"{before!r}{now!r}") <= _LONGEST_SHOWN
            changes.append(f"{name}: {_shown(before)}, now {_shown(now)}" if short else name)
    return changes


def _shown(value: Any) -> str:
    return "not set" if value is None else repr(value)


def _listed(changes: Iterable[str]) -> str:
    names = list(dict.fromkeys(changes))
    more = f"; and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return "; ".join(names[:_MOST_NAMED]) + more
