"""The generate stage: hands rows to the job's executor."""

from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import Literal

from streamflow.flow import Flow
from streamflow.jobs.environments import get_environment
from streamflow.jobs.executors.local import LocalExecutor
from streamflow.jobs.job import Job
from streamflow.jobs.options import JobOptions
from streamflow.jobs.pipelines.base import Pipeline
from streamflow.jobs.rows import Outcome, Row
from streamflow.jobs.scope import RowScope

Stage = Callable[[AsyncIterable[Row]], AsyncIterator[Outcome]]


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
