"""The generate stage, with its rows run on Ray."""

from streamflow.errors import ConfigError
from streamflow.jobs.job import Job
from streamflow.jobs.pipelines.pipeline import Pipeline
from streamflow.jobs.stages import Stage


def generate_on_ray(pipeline: Pipeline, job: Job) -> Stage:
    """Like `generate`, but on a local Ray if the job's options name no cluster."""
    if job.options.batch_api:
        raise ConfigError("batch_api cannot be combined with Ray: use generate")
    return job.stage_for(pipeline, ray=job.options.ray or "local")
