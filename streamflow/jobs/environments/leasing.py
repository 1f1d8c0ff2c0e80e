"""Holds a lease for the length of a run, and says where a kept workspace is."""

import copy
from collections.abc import Awaitable, Callable
from pathlib import Path

from streamflow.errors import Disposition, StreamflowError
from streamflow.flow.contexts import add_note
from streamflow.flow.tasks import finish
from streamflow.jobs.environments.base import Ending, Environment, Lease
from streamflow.jobs.rows import Outcome
from streamflow.llm.context import RunContext


async def leased(environment: Environment, context: RunContext, answer: Callable[[], Awaitable[Outcome]]) -> Outcome:
    """Await `answer` with a lease in the context. The lease is released before this ends, even if it is cancelled."""
    lease = context.environment = await environment.lease(context)
    try:
        outcome = await answer()
    except BaseException as error:
        stopped = isinstance(error, StreamflowError) and error.disposition is Disposition.STOP_JOB
        aborted = stopped or not isinstance(error, Exception)
        kept = await _release(lease, "aborted" if aborted else "failure", context)
        if kept is None:
            raise
        if aborted:
            context.logger.warning("the workspace of an aborted run is kept in %s", kept)
            raise
        remark = f"the workspace is kept in {kept}"
        if not isinstance(error, StreamflowError):
            add_note(error, remark)
            raise
        own = copy.copy(error)  # one error may fail several rows
        own.args = (f"{error} ({remark})",)
        raise own.with_traceback(error.__traceback__) from error.__cause__
    kept = await _release(lease, "success", context)
    metadata = lease.metadata if kept is None else lease.metadata | {"path": str(kept)}
    return outcome.with_metadata(environment=metadata) if metadata else outcome


async def _release(lease: Lease, ending: Ending, context: RunContext) -> Path | None:
    try:
        return await finish(lease.release(ending))
    except Exception as error:
        context.logger.error("could not clean up %s: %s", lease.cwd, error)
        return None
