"""The validate stage: gives each answer to the validators."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from inspect import isawaitable, iscoroutine

import msgspec
from msgspec.structs import replace

from streamflow.errors import ConfigError
from streamflow.flow import Flow
from streamflow.jobs.job import Job
from streamflow.jobs.pipelines.runner import ROW_ERRORS, is_cancellation
from streamflow.jobs.rows import Outcome
from streamflow.jobs.scope import RowScope
from streamflow.jobs.validators import Judgement, Validator, Verdict, unique_answers
from streamflow.llm.replay import Role
from streamflow.llm.usage import Usage

_JUDGED_AT_ONCE = 256
_JUDGE = Role(b"judge")


def validate(
    validators: Iterable[Validator] = (), job: Job | None = None, *, concurrency: int | None = None
) -> Callable[[AsyncIterable[Outcome]], AsyncIterable[Outcome]]:
    """Apply the validators, in order, to each accepted outcome; the first rejection stands, and an error fails the row.

    Rows leave in any order. `concurrency` of them are judged at once: by default the job's number, or 256 if that is
    auto. A validator that is an async context manager is open while the stage runs. With a job, an answer is on disk
    before an async one starts.
    """
    checks = list(validators)
    for check in checks:
        if not callable(check):
            raise ConfigError(f"a validator is a function of a record, not {check!r}")
    if unique := unique_answers in checks:
        if job is None:
            raise ConfigError("unique_answers needs a job, which knows the order of the rows")
        checks.remove(unique_answers)
    if job is not None:
        job.expect_verdicts(validators=bool(checks), unique_answers=unique)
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
            for check in checks:
                if outcome.record is None or outcome.status != "accepted":
                    break
                judgement = check(outcome.record)
                if isawaitable(judgement):
                    judgement = await (judgement if job is None else _after_commit(job, judgement))
                outcome = _apply(outcome, judgement, check)
        except ROW_ERRORS as error:
            if is_cancellation(error):
                raise
            if scope.leaves_pending(error):
                return None
            if calls is not None and answer.row.retry and calls.forget_fault(error):
                return await _judge(checks, job, scope, answer)
            outcome = outcome.failed(error)
    if meter.usage is None or outcome.record is None:
        return outcome
    usage = meter.usage + msgspec.convert(outcome.record.metadata.get("usage"), Usage | None)
    return replace(outcome.with_metadata(usage=msgspec.to_builtins(usage)), usage=usage)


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
    name = getattr(check, "__name__", type(check).__name__)
    if isinstance(judgement, Verdict):
        outcome = outcome.with_metadata(**judgement.metadata)
        return outcome if judgement.reason is None else outcome.rejected(judgement.reason)
    if judgement is False or isinstance(judgement, str):
        return outcome.rejected(judgement or f"rejected by {name}")
    raise ConfigError(
        f"the validator {name} returned {type(judgement).__name__}; return None, a bool, a reason, accept() or reject()"
    )
