"""Journals each outcome as it arrives, and commits the output, in input order, after the last."""

import copy
from collections import Counter
from collections.abc import AsyncIterable, AsyncIterator, Callable

from streamflow.errors import StreamflowError
from streamflow.flow.contexts import add_note
from streamflow.jobs.errors import JobStoppedError
from streamflow.jobs.job import Job
from streamflow.jobs.prompt import InputError
from streamflow.jobs.rows import Outcome, Reason
from streamflow.llm.errors import ContextOverflowError

_LONGEST_STREAK = 50
_REMEMBERED = 20_000


def write_ordered(job: Job) -> Callable[[AsyncIterable[Outcome]], AsyncIterator[Outcome]]:
    """Save outcomes, which may come in any order, and pass them on. Every scheduled row must arrive.

    The output appears when they have run out, and `job.result` with it. A flow that is left early commits nothing.
    """

    async def write(outcomes: AsyncIterable[Outcome]) -> AsyncIterator[Outcome]:
        streaks = Streaks()
        async for outcome in outcomes:
            outcome = job.save_outcome(outcome)
            if outcome.status == "failed":
                if job.options.on_failure == "stop":
                    raise _located(outcome)
                if (error := streaks.add(outcome)) is not None:
                    job.scope.stop(error)
            yield outcome
        await job.commit()

    return write


class Streaks:
    """Finds runs of failed rows in input order. The order of finishing would mislead: failures come back first."""

    def __init__(self) -> None:
        # Each run stands under its first and its last serial, as (first, last, reasons).
        self._runs: dict[int, tuple[int, int, Counter[tuple[str, str]]]] = {}

    def add(self, outcome: Outcome) -> JobStoppedError | None:
        """Count a failed row, and return the error that stops the job if its run is too long."""
        first = last = outcome.row.serial
        if first is None or last is None:
            return None
        reasons: Counter[tuple[str, str]] = Counter()
        # One prompt counts once, however many samples it has.
        if not (outcome.row.sample or isinstance(outcome.error, InputError | ContextOverflowError)):
            reason = Reason.of(outcome.error)
            reasons[reason.code, reason.message] = 1
        for neighbour in (first - 1, last + 1):
            if (run := self._runs.pop(neighbour, None)) is not None:
                first, last = min(first, run[0]), max(last, run[1])
                reasons += run[2]
        self._runs[first] = self._runs[last] = (first, last, reasons)
        if len(self._runs) > _REMEMBERED:
            self._runs = dict(list(self._runs.items())[_REMEMBERED // 2 :])
        if reasons.total() < _LONGEST_STREAK:
            return None
        code = Counter(code for code, _ in reasons.elements()).most_common(1)[0][0]
        message = next(message for (each, message), _ in reasons.most_common() if each == code)
        return JobStoppedError(
            f"{_LONGEST_STREAK} rows in a row failed, most often with: {message}. Mend that, then run the same command "
            "with --retry-failed",
            code="too_many_failures",
        )


def _located(outcome: Outcome) -> BaseException:
    """The row's error, saying which row it is about."""
    error, place = outcome.error or StreamflowError("the row failed"), outcome.row.prompt.place
    if not isinstance(error, StreamflowError):
        add_note(error, f"in the row at {place}")
    elif not str(error).startswith(place):
        error = copy.copy(error).with_traceback(error.__traceback__)
        error.args = (f"{place}: {error}",)
    return error
