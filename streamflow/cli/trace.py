"""`streamflow trace`."""

from msgspec.structs import asdict

from streamflow.cli.command import command
from streamflow.cli.jobs import OutputOptions, run_command
from streamflow.cli.models import ModelChoice, ToolOptions, chosen_model, open_tools
from streamflow.jobs.environments.base import EnvironmentOptions
from streamflow.jobs.inputs import InputFiles, InputOptions
from streamflow.jobs.options import JobOptions
from streamflow.jobs.pipelines.pi.install import TraceOptions, find_installation
from streamflow.jobs.pipelines.pi.pipeline import PiTracePipeline


@command
async def trace(
    prompts: list[str],
    /,
    *,
    output: OutputOptions,
    model: ModelChoice,
    agent: TraceOptions,
    workspace: EnvironmentOptions,
    tools: ToolOptions,
    input_: InputOptions,
    job: JobOptions,
) -> int:
    """Record the Pi coding agent at work, with one process and one sandboxed workspace for each row.

    Example: streamflow trace tasks.jsonl -o traces.jsonl --model openai:gpt-4o-mini --workspace-from project

    Parameters
    ----------
    prompts
        Files of prompts, globs, folders or URLs, or - for stdin.
    """
    if output.dry_run:
        await find_installation(agent.pi)
    async with open_tools(tools) as offered:
        pipeline = PiTracePipeline(chosen_model(model), tools=offered, **asdict(agent))
        return await run_command(InputFiles(*prompts), pipeline, output, input_, job, workspace)
