"""`streamflow generate`."""

from pathlib import Path
from typing import Annotated, Any

from msgspec.structs import asdict

from streamflow.cli.command import command
from streamflow.cli.models import ModelChoice, ToolOptions, chosen_model, open_tools
from streamflow.cli.runner import OutputOptions, run_command
from streamflow.errors import ConfigError
from streamflow.jobs.environments.base import EnvironmentOptions
from streamflow.jobs.inputs import InputFiles, InputOptions
from streamflow.jobs.options import JobOptions
from streamflow.jobs.pipelines.pipeline import ChatPipeline
from streamflow.jobs.usercode import load_module
from streamflow.llm.options import LoopOptions
from streamflow.options import about


class ConversationOptions(LoopOptions, frozen=True, kw_only=True):
    output_schema: Annotated[
        str | None, about("The answers' shape: a JSON Schema file, or FILE.py:NAME.", flag="--schema", path=True)
    ] = None


@command
async def generate(
    prompts: list[str],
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
        Files of prompts, globs, folders or URLs, or - for stdin.
    """
    loop = asdict(conversation)
    if conversation.output_schema is not None:
        loop["output_schema"] = _read_schema(conversation.output_schema)
    async with open_tools(tools) as offered:
        pipeline = ChatPipeline(chosen_model(model), tools=offered, **loop)
        return await run_command(InputFiles(*prompts), pipeline, output, input_, job, workspace)


def _read_schema(reference: str) -> Any:
    """The JSON Schema in a file, or the type that "FILE.py:NAME" names."""
    file, _, name = (reference, "", "") if reference.endswith(".py") else reference.rpartition(":")
    if not file.endswith(".py"):
        from streamflow.cli.config import read_document

        return read_document(Path(reference))
    if (found := vars(load_module(file)).get(name)) is None:
        raise ConfigError(f"{reference} names no type; write {file}:NAME, with the name of a class in that file")
    return found
