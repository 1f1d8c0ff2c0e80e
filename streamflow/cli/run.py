"""`streamflow run`."""

from typing import Annotated

from msgspec.structs import asdict

from streamflow.cli.command import command
from streamflow.cli.runner import OutputOptions, run_command
from streamflow.errors import ConfigError
from streamflow.jobs.environments.base import EnvironmentOptions
from streamflow.jobs.inputs import InputFiles, InputOptions
from streamflow.jobs.options import JobOptions
from streamflow.jobs.pipelines.pipeline import Pipeline
from streamflow.jobs.usercode import load_pipeline
from streamflow.options import about
from streamflow.providers.factory import get_model
from streamflow.providers.options import ModelOptions


class PipelineModel(ModelOptions, frozen=True, kw_only=True):
    model: Annotated[str | None, about("The model, as PROVIDER:NAME, for a pipeline that names none.")] = None


@command
async def run(
    pipeline: str,
    prompts: list[str],
    /,
    *,
    output: OutputOptions,
    model: PipelineModel,
    input_: InputOptions,
    job: JobOptions,
    workspace: EnvironmentOptions,
) -> int:
    """Run your own pipeline over prompts. The same command again continues a job that was stopped.

    Example: streamflow run pipeline.py prompts.jsonl -o dataset.jsonl

    Parameters
    ----------
    pipeline
        FILE.py, which defines `pipeline`, or FILE.py:NAME.
    prompts
        Files of prompts, globs, folders or URLs, or - for stdin.
    """
    loaded = _with_model(load_pipeline(pipeline), model)
    return await run_command(InputFiles(*prompts), loaded, output, input_, job, workspace)


def _with_model(pipeline: Pipeline, choice: PipelineModel) -> Pipeline:
    if choice == PipelineModel():
        return pipeline
    if pipeline.model is not None:
        raise ConfigError(
            f"the pipeline {pipeline.name!r} has its own model, {pipeline.model.name}: give its options to get_model "
            "in the file, or leave the model out there to choose it with --model"
        )
    options = asdict(choice)
    if (name := options.pop("model")) is None:
        raise ConfigError("the model's flags need --model")
    return pipeline.with_model(get_model(name, **options))
