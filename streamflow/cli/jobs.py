"""`streamflow generate` and `run`, and what they share with `trace` once they have built a pipeline."""

import os
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import asdict

from streamflow.cli.command import command
from streamflow.cli.display import DONE, INCOMPLETE
from streamflow.cli.ending import report_done, report_stop
from streamflow.cli.models import ModelChoice, ToolOptions, chosen_model, open_tools
from streamflow.cli.process import on_interrupt, prepare_for_load
from streamflow.errors import ConfigError, JobStoppedError
from streamflow.flow import CancelToken
from streamflow.jobs.display import Display
from streamflow.jobs.environments.base import EnvironmentOptions
from streamflow.jobs.inputs import InputFiles, InputOptions
from streamflow.jobs.options import JobOptions
from streamflow.jobs.pipelines.pipeline import ChatPipeline, Pipeline
from streamflow.jobs.preview import Preview, preview_job
from streamflow.jobs.progress import IncompleteError, RowsFailedError
from streamflow.jobs.run import run_job
from streamflow.jobs.usercode import load_module, load_pipeline, load_validators
from streamflow.llm.options import LoopOptions
from streamflow.llm.usage import money
from streamflow.options import Options, about
from streamflow.providers.factory import get_model
from streamflow.providers.options import ModelOptions
from streamflow.terminal import say, show


class OutputOptions(Options, frozen=True, kw_only=True):
    output: Annotated[str, about("The dataset to write, or - for stdout.", flag="--output -o", path=True)]
    validators: Annotated[str | None, about("A Python file whose functions judge each record.", path=True)] = None
    dry_run: Annotated[bool, about("Check everything and estimate the cost, but send nothing.")] = False
    progress: Annotated[bool, about("Show progress on stderr.")] = True


async def run_command(
    prompts: InputFiles,
    pipeline: Pipeline,
    output: OutputOptions,
    reading: InputOptions,
    job: JobOptions,
    workspace: EnvironmentOptions,
) -> int:
    """Run a job with a display, signals and a closing summary, and return the exit code."""
    options = asdict(reading) | asdict(job) | asdict(workspace)
    validators, judges = load_validators(output.validators) if output.validators else ([], [])
    if output.dry_run:
        preview = await preview_job(prompts, output.output, pipeline, validators=validators, **options)
        show("\n".join(_estimate(preview)))
        return INCOMPLETE if preview.bad_rows else DONE
    rows_on_screen = output.output == "-" and sys.stdout.isatty()
    drain, token, display = CancelToken(), CancelToken(), Display(output.progress and not rows_on_screen)

    def finish_up() -> None:
        doing = "Leaving the batches running" if job.batch_api else "Letting the requests in flight finish"
        say(f"{doing}. Interrupt again to stop at once.")
        drain.cancel("interrupted")

    prepare_for_load()
    options |= {"validators": validators, "token": token, "drain": drain, "on_progress": display}
    try:
        async with AsyncExitStack() as stack:
            stack.enter_context(on_interrupt(finish_up, lambda: token.cancel("interrupted"), hangup=True))
            stack.enter_context(display)
            for judge in judges:
                await stack.enter_async_context(judge)
            result = await run_job(prompts, output.output, pipeline, **options)
    except IncompleteError as error:
        report_done(error.result, display.last, output.output, job)
        if not isinstance(error, RowsFailedError):  # the summary has counted those
            say(f"streamflow: {error}")
        return INCOMPLETE
    except Exception as error:
        code = report_stop(error, display.last, output.output, job)
        if token.cancelled or (isinstance(error, JobStoppedError) and error.code == "stdout"):
            os._exit(code)  # everything is saved, and a normal exit would wait for tools' threads and for stdout
        return code
    report_done(result, display.last, output.output, job)
    return DONE


def _estimate(preview: Preview) -> list[str]:
    capped = preview.completion_tokens is not None
    tokens = f"up to {preview.completion_tokens:,} completion tokens" if capped else "no cap on completion tokens"
    if preview.cost_usd is None:
        cost = "unknown; give --price IN,OUT"
    elif capped:
        cost = f"up to about {money(preview.cost_usd)}"
    else:
        cost = f"about {money(preview.cost_usd)} for the prompts"
    if preview.likely_cost_usd:
        cost += f"; about {money(preview.likely_cost_usd)} at this job's average so far"
    request = msgspec.json.format(msgspec.json.encode(preview.first_request)).decode()
    saved = (
        f"Saved: {preview.kept:,} rows are kept; the figures below are for the other {preview.rows - preview.kept:,}"
    )
    if preview.resumed:
        saved += f", of which {preview.resumed:,} have saved calls and cost less or nothing"
    return [
        *filter(None, [preview.reading]),
        *(("First request:", request) if preview.first_request else ()),
        *preview.problems,
        f"Rows: {preview.rows:,}" + (f", of which {preview.bad_rows:,} would fail" if preview.bad_rows else ""),
        *([saved] if preview.kept or preview.resumed else ()),
        f"Tokens: about {preview.prompt_tokens:,} prompt tokens, and {tokens}",
        f"Cost: {cost}",
        "Tool rounds, repairs and judges are not counted. Nothing was sent.",
    ]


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
