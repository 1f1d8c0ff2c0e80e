"""Picks a job's executor. This is the only module of the core that knows of Ray and of batches, and it loads neither
until a job needs it.
"""

from msgspec import Raw

from streamflow.jobs.executors.base import Executor, ExecutorSetup
from streamflow.jobs.executors.local import LocalExecutor


def choose_executor(setup: ExecutorSetup, *, has_batch_rows: bool) -> Executor:
    """The executor that the options ask for. With `has_batch_rows`, it goes on from the replies of earlier batches."""
    options = setup.options
    if options.batch_api:
        from streamflow.jobs.executors.batch_api.stage import BatchExecutor

        return BatchExecutor(setup)
    executor: Executor
    if options.ray is not None:
        from streamflow.jobs.executors.ray.executor import RayExecutor

        executor = RayExecutor(setup)
    else:
        executor = LocalExecutor(setup.pipeline, setup.environment, options.concurrency)
    if not has_batch_rows:
        return executor
    from streamflow.jobs.executors.batch_api.direct import AfterBatches

    return AfterBatches(setup, executor)


def check_earlier_batches(setup: ExecutorSetup) -> bool:
    """Refuse a run that would waste the job's batches, and say whether they left work to take up. It blocks."""
    journal = setup.journal
    if not (setup.options.batch_api or journal.store.note("batches", Raw) is not None):
        return False
    from streamflow.jobs.executors.batch_api.checks import check_resume

    return check_resume(journal.store, journal.plan, setup.options, setup.pipeline, setup.environment)
