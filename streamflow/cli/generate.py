"""`streamflow generate`."""

from typing import Annotated

from msgspec.structs import asdict

from streamflow.cli.command import command
from streamflow.cli.config import read_schema
from streamflow.cli.models import ModelChoice, chosen_model
from streamflow.cli.runner import OutputOptions, run_command
from streamflow.cli.tools import ToolOptions, open_tools
from streamflow.jobs.environments.options import EnvironmentOptions
from streamflow.jobs.inputs.options import InputOptions
from streamflow.jobs.options import JobOptions
from streamflow.jobs.pipeline import ChatPipeline
from streamflow.llm.options import LoopOptions
from streamflow.options import about


class ConversationOptions(LoopOptions, frozen=True, kw_only=True):
    schema: Annotated[str | None, about("What answers must meet: a JSON Schema file, or FILE.py:TYPE.", path=True)] = (
        None
    )


@command
async def generate(
    prompts: str,
    /,
    *,
    output: OutputOptions,
    model: ModelChoice,
    conversation: ConversationOptions,
    tools: ToolOptions,
    input_: InputOptions,
    job: JobOptions,
    workspace: EnvironmentOptions,
) -> int:
    """Turn prompts into a dataset of conversations. The same command again continues a job that was stopped.

    Example: streamflow generate prompts.jsonl -o dataset.jsonl --model openai:gpt-4o-mini

    Parameters
    ----------
    prompts
        A file of prompts, or - for stdin.
    """
    loop = asdict(conversation)
    schema = loop.pop("schema")
    output_schema = read_schema(schema) if schema else None
    async with open_tools(tools) as offered:
        pipeline = ChatPipeline(chosen_model(model), tools=offered, output_schema=output_schema, **loop)
        return await run_command(prompts, pipeline, output, input_, job, workspace)
