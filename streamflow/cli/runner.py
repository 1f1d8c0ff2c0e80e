"""What `generate`, `run` and `trace` share once they have built a pipeline."""

import os
import shlex
import sys
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import asdict

from streamflow.cli import exits
from streamflow.cli.display import Display, money, summary
from streamflow.cli.process import on_interrupt, prepare_for_load
from streamflow.cli.terminal import printable, say
from streamflow.errors import MASK, AbortedError, ConfigError, StreamflowError, hide_credentials, mask
from streamflow.flow import CancelToken
from streamflow.jobs.environments.options import EnvironmentOptions
from streamflow.jobs.errors import IncompleteError
from streamflow.jobs.inputs.options import InputOptions
from streamflow.jobs.inputs.rows import UNUSABLE
from streamflow.jobs.options import JobOptions
from streamflow.jobs.pipeline import Pipeline
from streamflow.jobs.preview import preview_job
from streamflow.jobs.progress import JobResult
from streamflow.jobs.prompt import InputError
from streamflow.jobs.rows import Reason
from streamflow.jobs.run import run_job
from streamflow.jobs.usercode import load_validators
from streamflow.options import Options, about


class OutputOptions(Options, frozen=True, kw_only=True):
    output: Annotated[str, about("The dataset to write, or - for stdout.", flag="--output -o", path=True)]
    validators: Annotated[str | None, about("A Python file whose functions judge each record.", path=True)] = None
    dry_run: Annotated[bool, about("Check everything and estimate the cost, but send nothing.")] = False
    progress: Annotated[bool, about("Show progress on stderr.")] = True


async def run_command(
    prompts: str,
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
        return await _dry_run(prompts, output.output, pipeline, options)
    rows_on_screen = output.output == "-" and sys.stdout.isatty()
    drain, token, display = CancelToken(), CancelToken(), Display(output.progress and not rows_on_screen)

    def finish_up() -> None:
        doing = (
            "Stopping, and leaving the batches running" if job.batch_api else "Letting the requests in flight finish"
        )
        say(f"{doing}. Interrupt again to stop at once.")
        drain.cancel("interrupted")

    prepare_for_load()
    options |= {"validators": validators, "token": token, "drain": drain, "on_progress": display}
    try:
        async with AsyncExitStack() as stack:
            stack.enter_context(on_interrupt(finish_up, lambda: token.cancel("interrupted")))
            stack.enter_context(display)
            for judge in judges:
                await stack.enter_async_context(judge)
            result = await run_job(prompts, output.output, pipeline, **options)
    except IncompleteError as error:
        _report_done(error.result, display, output.output, job)
        if error.code == IncompleteError.code:
            say(f"streamflow: {error}")
        return exits.INCOMPLETE
    except Exception as error:
        code = _report_stop(error, display, job, resumable=output.output != "-" or job.journal is not None)
        if token.cancelled or getattr(error, "code", None) == "stdout":
            os._exit(code)  # everything is saved, and a normal exit would wait for tools' threads and for stdout
        return code
    _report_done(result, display, output.output, job)
    return exits.DONE


def _report_done(result: JobResult, display: Display, output: str, job: JobOptions) -> None:
    lines = summary(display.last) if display.last else []
    if result.output_path is not None:
        lines.append(f"Wrote {output}. Keep its journal to rerun for free, or delete it.")
    if result.errors_path is not None and result.errors_path.exists():
        lines.append(f"The reasons for the other rows are in {_short(result.errors_path)}.")
    if result.failed and _only_bad_lines(result.errors_path):
        lines.append(f"Next: mend those lines of the input, then {_this_command(job)}")
    elif result.failed and result.errors_path is not None:
        lines.append(f"Next: {_this_command(job, adding='--retry-failed')}")
    elif result.output_path is not None:
        journal = ["--journal", job.journal] if job.journal else []
        lines.append(f"Next: {shlex.join(['streamflow', 'inspect', output, *journal])}")
    say("\n".join(lines))


def _short(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _only_bad_lines(errors: Path | None) -> bool:
    """Whether every failure lies in the input, where trying again cannot mend it."""
    if errors is None or not errors.exists():
        return False
    with errors.open("rb") as file:
        entries = map(msgspec.json.decode, file)
        return all(entry["code"] in (InputError.code, UNUSABLE) for entry in entries if entry["status"] == "failed")


def _report_stop(error: Exception, display: Display, job: JobOptions, resumable: bool) -> int:
    started = display.last is not None and display.last.read > 0
    if isinstance(error, ConfigError | InputError) and not (display.last and display.last.scheduled):
        say(f"streamflow: {error}")
        return exits.USAGE
    if display.last and started:
        say("\n".join(summary(display.last)))
    places = [note for note in getattr(error, "__notes__", ()) if note.startswith("in the row")]
    if not (places or isinstance(error, StreamflowError)):
        raise error
    interrupted = isinstance(error, AbortedError)
    say("streamflow: " + ("interrupted" if interrupted else ", ".join([Reason.of(error).message, *places])))
    if resumable and not isinstance(error, ConfigError):
        saved = "Finished rows are saved. " if display.last and display.last.finished else ""
        say(f"{saved}To go on: {_this_command(job)}")
    return exits.INTERRUPTED if interrupted else exits.USAGE if isinstance(error, ConfigError) else exits.STOPPED


def _this_command(job: JobOptions, adding: str | None = None) -> str:
    """The command line again, without secrets and without what would throw its work away."""
    words = [word for word in sys.argv[1:] if word.partition("=")[0] not in ("--overwrite", adding)]
    if job.overwrite and any(word.partition("=")[0] == "--config" for word in words):
        words.append("--no-overwrite")
    for place, word in enumerate(words):
        name, equals, value = word.rpartition("=")
        if equals:
            words[place] = f"{name}={hide_credentials(value, name)}"
    line = mask(shlex.join(["streamflow", *words, *([adding] if adding else [])]))
    return f"{line}  # with your secrets in place of {MASK}" if MASK in line else line


async def _dry_run(prompts: str, output: str, pipeline: Pipeline, options: dict[str, Any]) -> int:
    preview = await preview_job(prompts, output, pipeline, **options)
    capped = preview.completion_tokens is not None
    tokens = f"up to {preview.completion_tokens:,} completion tokens" if capped else "no cap on completion tokens"
    cost = "unknown; give --price IN,OUT"
    if preview.cost_usd is not None:
        cost = (
            f"up to about {money(preview.cost_usd)}" if capped else f"about {money(preview.cost_usd)} for the prompts"
        )
    lines = [
        "First request:",
        msgspec.json.format(msgspec.json.encode(preview.first_request)).decode(),
        *preview.problems,
        f"Rows: {preview.rows:,}" + (f", of which {preview.bad_rows:,} would fail" if preview.bad_rows else ""),
        f"Tokens: about {preview.prompt_tokens:,} prompt tokens, and {tokens}",
        f"Cost: {cost}",
        "Tool rounds, repairs and judges are not counted. Nothing was sent.",
    ]
    print(printable("\n".join(lines)))
    return exits.INCOMPLETE if preview.bad_rows else exits.DONE
