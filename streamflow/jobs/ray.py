"""The generate stage, with its rows run on Ray."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import aclosing
from importlib import import_module
from importlib.util import find_spec

from streamflow.errors import ConfigError, MissingExtraError
from streamflow.jobs.executors.ray.cluster import import_ray
from streamflow.jobs.job import Job
from streamflow.jobs.pipelines.base import Pipeline
from streamflow.jobs.rows import Outcome, Row
from streamflow.jobs.stages.generate import Stage, check_pipeline, keeping_batch_replies


def generate_on_ray(pipeline: Pipeline, job: Job) -> Stage:
    """Like `generate`, on the cluster and workers of the job's options. Each worker opens its own copy of the pipeline.

    A lost worker's rows run again on another. However the stage ends, its workers are closed and their last answers
    journalled first.
    """
    check_pipeline(pipeline, job)
    if job.options.batch_api:
        raise ConfigError("batch_api cannot be combined with Ray: use generate")
    if find_spec("ray") is None:
        raise MissingExtraError("--ray", "ray")

    async def stage(rows: AsyncIterable[Row]) -> AsyncIterator[Outcome]:
        await asyncio.to_thread(import_ray)
        await asyncio.to_thread(import_module, "streamflow.jobs.executors.ray.driver")
        from streamflow.jobs.executors.ray.driver import Driver
        from streamflow.jobs.executors.ray.parcel import pack

        parcel, models = await asyncio.to_thread(pack, pipeline, job.environment)
        async with aclosing(Driver(job, parcel, models).outcomes(rows)) as outcomes:
            async for outcome in outcomes:
                yield outcome

    return keeping_batch_replies(job, stage)
