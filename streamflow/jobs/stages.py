"""The stages that follow `read_prompts`, in order. Each public function here makes a stage for `Flow.pipe`."""

import copy
import re
from collections import Counter
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from inspect import isawaitable, iscoroutine, isroutine
from typing import Literal

import msgspec
from msgspec.structs import replace

from streamflow.errors import ConfigError, JobStoppedError, StreamflowError
from streamflow.flow import Flow
from streamflow.flow.contexts import add_note
from streamflow.jobs.environments import get_environment
from streamflow.jobs.executors.base import LocalExecutor
from streamflow.jobs.job import Job
from streamflow.jobs.journal.matching import Numbering, PromptBatch, in_batches
from streamflow.jobs.options import JobOptions
from streamflow.jobs.pipelines.pipeline import Pipeline, takes_one_argument
from streamflow.jobs.pipelines.records import usage_metadata
from streamflow.jobs.pipelines.runner import ROW_ERRORS, is_cancellation
from streamflow.jobs.rows import InputError, Outcome, Prompt, Reason, Row
from streamflow.jobs.scope import RowScope
from streamflow.jobs.validators import Distinct, Judgement, Validator, Verdict
from streamflow.llm.errors import ContextOverflowError
from streamflow.llm.messages import Record
from streamflow.llm.replay import Role
from streamflow.llm.usage import Meter, Usage

Stage = Callable[[AsyncIterable[Row]], AsyncIterator[Outcome]]

_JUDGED_AT_ONCE = 256
_IF_A_HELPER = "If it is a helper, start its name with _, or list the real ones in `validators = [...]`"
_JUDGE = Role(b"judge")

_LONGEST_STREAK = 50
_REMEMBERED = 20_000


def schedule(job: Job | None = None) -> Callable[[AsyncIterable[Prompt]], Flow[Row]]:
    """Make rows of prompts, in order. It reads ahead a thousand prompts or two, or a few MB of long ones.

    With a job it applies `samples`, `shard` and `target`, skips finished rows, and pauses while the journal lags.
    """

    def stage(prompts: AsyncIterable[Prompt]) -> Flow[Row]:
        batches = in_batches(prompts)
        if job is None:
            return batches.pipe(_every_row)
        job.expect_rows()
        return batches.pipe(job.read, name="read").pipe(job.admit)

    return stage


async def _every_row(batches: AsyncIterable[PromptBatch]) -> AsyncIterator[Row]:
    numbering = Numbering(JobOptions())
    async for prompts in batches:
        for row in numbering.rows(prompts):
            yield row


def generate(pipeline: Pipeline, job: Job | None = None, *, concurrency: int | Literal["auto"] | None = None) -> Stage:
    """Yield each row's outcome as it finishes, in any order. The pipeline and environment are open meanwhile.

    A row's failure is an outcome; an error that is about no one row is raised, after the rows in flight have finished.
    With a job, its concurrency and budget apply, each answer is journalled before any later stage sees it, and the rows
    run where its options say: here, on Ray or in batches.
    """
    chosen = JobOptions.parse({"concurrency": concurrency or "auto"}).concurrency
    if job is not None:
        return job.stage_for(pipeline) if concurrency is None else job.stage_for(pipeline, concurrency=chosen)

    async def stage(rows: AsyncIterable[Row]) -> AsyncIterator[Outcome]:
        scope = RowScope.within_current_job()
        executor = LocalExecutor(pipeline, get_environment(pipeline.environment), chosen)
        answered = Flow(rows).pipe(scope.until_draining).pipe(lambda admitted: executor.run(admitted, scope))
        async with answered.open() as outcomes:
            async for outcome in outcomes:
                yield outcome

    return stage


def validate(
    validators: Iterable[Validator] = (), job: Job | None = None, *, concurrency: int | None = None
) -> Callable[[AsyncIterable[Outcome]], AsyncIterable[Outcome]]:
    """Apply the validators, in order, to each accepted record; the first rejection stands, and an error fails the row.

    Rows leave in any order. `concurrency` of them are judged at once: by default the job's number, or 256 if that is
    auto. A validator that is an async context manager is open while the stage runs. With a job, an answer is on disk
    before an async one starts.
    """
    given = list(validators)
    in_order = [check for check in given if isinstance(check, Distinct)]
    checks: list[Validator] = [check for check in given if not isinstance(check, Distinct)]
    for check in checks:
        if not callable(check):
            raise ConfigError(f"a validator is a function of a record, not {check!r}")
        if not takes_one_argument(check):
            raise ConfigError(f"{_name(check)} cannot be a validator, which takes one record. {_IF_A_HELPER}")
    if job is not None:
        job.expect_verdicts(validators=bool(checks), in_order=in_order)
    elif in_order:
        raise ConfigError("distinct and unique_answers are validators only in a job; elsewhere, give them to Flow.pipe")
    if not checks:
        return lambda outcomes: outcomes
    width = concurrency or (job and job.budget.concurrency) or _JUDGED_AT_ONCE

    async def stage(outcomes: AsyncIterable[Outcome]) -> AsyncIterator[Outcome]:
        scope = job.scope if job else RowScope.within_current_job()
        async with AsyncExitStack() as stack:
            for check in checks:
                if isinstance(check, AbstractAsyncContextManager):
                    await stack.enter_async_context(check)
            judged = Flow(outcomes).map(partial(_judge, checks, job, scope), concurrency=width, ordered=False)
            async for outcome in await stack.enter_async_context(judged.open()):
                if outcome is not None:
                    yield outcome
                elif job is None:  # a job's drain ends the stream by itself
                    raise scope.stop_error

    return stage


async def _judge(checks: list[Validator], job: Job | None, scope: RowScope, outcome: Outcome) -> Outcome | None:
    """The outcome with its verdict, or None if a validator met an error that stops the job."""
    answer, calls = outcome, scope.saved_calls(outcome.row, _JUDGE)
    with scope.row(calls, judging=True) as meter:
        try:
            if outcome.parts is None or outcome.status != "accepted":
                outcome = await _verdict(checks, job, outcome)
            else:
                outcome = replace(outcome, parts=tuple([await _verdict(checks, job, part) for part in outcome.parts]))
        except ROW_ERRORS as error:
            if is_cancellation(error):
                raise
            if scope.leaves_pending(error):
                return None
            if calls is not None and answer.row.retry and calls.forget_fault(error):
                return await _judge(checks, job, scope, answer)
            outcome = outcome.failed(error)
    if meter.usage is None:
        return outcome
    if outcome.parts:  # the first carries the usage
        first, *others = outcome.parts
        first = _with_usage(first, meter)
        return replace(outcome, usage=first.usage, parts=(first, *others))
    return _with_usage(outcome, meter)


async def _verdict(checks: list[Validator], job: Job | None, outcome: Outcome) -> Outcome:
    for check in checks:
        record = outcome.record
        if record is None or outcome.status != "accepted":
            break
        try:
            judgement = check(record)
            if isawaitable(judgement):
                judgement = await (judgement if job is None else _after_commit(job, judgement))
        except (AttributeError, TypeError) as error:
            if _takes_no_record(error, record):
                raise ConfigError(
                    f"{_name(check)} was run as a validator, but cannot take a record ({error}). {_IF_A_HELPER}"
                ) from error
            raise
        outcome = _apply(outcome, judgement, check)
    return outcome


def _takes_no_record(error: Exception, record: Record) -> bool:
    """Whether a validator took the record for something else, such as text. It would then fail every row."""
    if isinstance(error, AttributeError):
        return error.obj is record and error.name != "fields"
    return re.search(rf"\b{type(record).__name__}\b", str(error)) is not None


def _with_usage(outcome: Outcome, meter: Meter) -> Outcome:
    """`outcome` with what its validators used added to its usage, and also given apart."""
    if outcome.record is None or meter.usage is None:
        return outcome
    model, earlier = outcome.record.metadata.get("model"), outcome.record.metadata.get("usage") or {}
    whole = Meter()
    for name, used in (earlier.get("by_model") or ({model or "": earlier} if earlier else {})).items():
        whole.record_replayed(msgspec.convert(used, Usage), name)
    whole.include(meter)
    usage = msgspec.to_builtins(usage_metadata(whole, model)) | {"validators": msgspec.to_builtins(meter.usage)}
    return replace(outcome.with_metadata(usage=usage), usage=whole.usage)


def _name(check: Validator) -> str:
    return check.__name__ if isroutine(check) else type(check).__name__


async def _after_commit(job: Job, judgement: Awaitable[Judgement]) -> Judgement:
    """A judge may take long, or kill the process, so the answer is on disk before it starts."""
    try:
        await job.journal.commit()
    except BaseException:
        if iscoroutine(judgement):
            judgement.close()
        raise
    return await judgement


def _apply(outcome: Outcome, judgement: Judgement, check: Validator) -> Outcome:
    if judgement is None or judgement is True:
        return outcome
    name = _name(check)
    if isinstance(judgement, Verdict):
        outcome = outcome.with_metadata(**judgement.metadata)
        return outcome if judgement.reason is None else outcome.rejected(judgement.reason)
    if judgement is False or isinstance(judgement, str):
        return outcome.rejected(judgement or f"rejected by {name}")
    raise ConfigError(
        f"the validator {name} returned {type(judgement).__name__}; return None, a bool, a reason, accept() or reject()"
    )


def write_ordered(job: Job) -> Callable[[AsyncIterable[Outcome]], AsyncIterator[Outcome]]:
    """Save outcomes, which may come in any order, and pass them on. Every scheduled row must arrive.

    The output appears when they have run out, and `job.result` with it. A flow that is left early commits nothing.
    """

    async def write(outcomes: AsyncIterable[Outcome]) -> AsyncIterator[Outcome]:
        streaks = _FailureStreaks()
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


class _FailureStreaks:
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
