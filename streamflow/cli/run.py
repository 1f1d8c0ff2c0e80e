"""`streamflow run`."""

from streamflow.cli.command import command
from streamflow.cli.runner import OutputOptions, run_command
from streamflow.jobs.environments.options import EnvironmentOptions
from streamflow.jobs.inputs import InputFiles, InputOptions
from streamflow.jobs.options import JobOptions
from streamflow.jobs.usercode import load_pipeline


@command
async def run(
    pipeline: str,
    prompts: list[str],
    /,
    *,
    output: OutputOptions,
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
    return await run_command(InputFiles(*prompts), load_pipeline(pipeline), output, input_, job, workspace)
