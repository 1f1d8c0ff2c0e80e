"""What `generate`, `run` and `trace` share once they have built a pipeline."""

import os
import sys
from contextlib import AsyncExitStack
from typing import Annotated

import msgspec
from msgspec.structs import asdict

from streamflow.cli import exits
from streamflow.cli.ending import report_done, report_stop
from streamflow.cli.process import on_interrupt, prepare_for_load
from streamflow.errors import JobStoppedError
from streamflow.flow import CancelToken
from streamflow.jobs.display import Display
from streamflow.jobs.environments.base import EnvironmentOptions
from streamflow.jobs.inputs import InputFiles
from streamflow.jobs.inputs.options import InputOptions
from streamflow.jobs.options import JobOptions
from streamflow.jobs.pipelines.pipeline import Pipeline
from streamflow.jobs.preview import Preview, preview_job
from streamflow.jobs.progress import IncompleteError, RowsFailedError
from streamflow.jobs.run import run_job
from streamflow.jobs.usercode import load_validators
from streamflow.llm.usage import money
from streamflow.options import Options, about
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
        return exits.INCOMPLETE if preview.bad_rows else exits.DONE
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
        return exits.INCOMPLETE
    except Exception as error:
        code = report_stop(error, display.last, output.output, job)
        if token.cancelled or (isinstance(error, JobStoppedError) and error.code == "stdout"):
            os._exit(code)  # everything is saved, and a normal exit would wait for tools' threads and for stdout
        return code
    report_done(result, display.last, output.output, job)
    return exits.DONE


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
