"""Picks a job's executor. This is the only module of the core that knows of Ray and of batches, and it loads neither
until a job needs it.
"""

from msgspec import Raw

from streamflow.jobs.executors.base import Executor, ExecutorSetup, LocalExecutor


def choose_executor(setup: ExecutorSetup, *, has_batch_rows: bool) -> Executor:
    """The executor that the options ask for. With `has_batch_rows`, it takes up what 0.1.0 left between batches."""
    options = setup.options
    if options.batch_api:
        from streamflow.jobs.executors.batch_api.executor import BatchExecutor

        return BatchExecutor(setup, has_format1_rows=has_batch_rows)
    executor: Executor
    if options.ray is not None:
        from streamflow.jobs.executors.ray.executor import RayExecutor

        executor = RayExecutor(setup)
    else:
        executor = LocalExecutor(setup.pipeline, setup.environment, options.concurrency)
    if not has_batch_rows:
        return executor
    from streamflow.jobs.executors.batch_api.format1 import AfterFormat1

    return AfterFormat1(setup, executor)


def check_earlier_batches(setup: ExecutorSetup) -> bool:
    """Refuse a run that would waste the job's batches, and say whether 0.1.0 left rows between two. It blocks."""
    if setup.journal.store.note("batches", Raw) is None:
        return False
    from streamflow.jobs.executors.batch_api.executor import check_resume

    return check_resume(setup)
