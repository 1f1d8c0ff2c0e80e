"""What a job's command says at its end: what was done, what went wrong, and the command to run next."""

import shlex
import sys
from pathlib import Path

import msgspec

from streamflow.cli import exits
from streamflow.cli.display import summary
from streamflow.cli.terminal import say
from streamflow.errors import AbortedError, ConfigError, StreamflowError
from streamflow.jobs.inputs.opening import UNUSABLE
from streamflow.jobs.options import JobOptions
from streamflow.jobs.progress import JobResult, Progress
from streamflow.jobs.prompt import InputError
from streamflow.jobs.rows import Reason
from streamflow.masking import MASK, hide_credentials, mask


def report_done(result: JobResult, last: Progress | None, output: str, job: JobOptions) -> None:
    """For a job that committed, even with failed rows."""
    lines = summary(last) if last else []
    errors = result.errors_path
    if result.output_path is not None:
        lines.append(f"Wrote {output}. Keep its journal to rerun for free, or delete it.")
    if result.table_report is not None:
        lines += result.table_report.notes
    if errors is not None:
        shown = errors.relative_to(Path.cwd()) if errors.is_relative_to(Path.cwd()) else errors
        if result.table_report is None:
            lines.append(f"The other rows are in {shown}, each with its reason.")
        else:
            lines.append(f"Rows with no answer have a reason in the last column, and more in {shown}.")
    if result.failed and errors is not None:
        if _only_bad_lines(errors):
            lines.append(f"Next: mend those lines of the input, then {_this_command(job)}")
        else:
            lines.append(f"Next: {_this_command(job, '--retry-failed')}")
    elif result.output_path is not None:
        journal = ["--journal", job.journal] if job.journal else []
        lines.append(f"Next: {shlex.join(['streamflow', 'inspect', output, *journal])}")
    say("\n".join(lines))


def report_stop(error: Exception, last: Progress | None, output: str, job: JobOptions) -> int:
    """For a job that did not commit. Returns the exit code, or raises an error that is a fault of streamflow's own."""
    if isinstance(error, ConfigError | InputError) and not (last and last.scheduled):
        say(f"streamflow: {error}")
        return exits.USAGE
    if last and last.read:
        say("\n".join(summary(last)))
    rows = [note for note in getattr(error, "__notes__", ()) if note.startswith("in the row")]
    if not (rows or isinstance(error, StreamflowError)):
        raise error
    interrupted = isinstance(error, AbortedError)
    say("streamflow: " + ("interrupted" if interrupted else ", ".join([Reason.of(error).message, *rows])))
    if isinstance(error, ConfigError):
        return exits.USAGE
    if output != "-" or job.journal is not None:
        saved = "Finished rows are saved. " if last and last.finished else ""
        say(f"{saved}To go on: {_this_command(job)}")
    return exits.INTERRUPTED if interrupted else exits.STOPPED


def _only_bad_lines(errors: Path) -> bool:
    """Whether every failure lies in the input, where trying again cannot mend it."""
    with errors.open("rb") as file:
        entries = map(msgspec.json.decode, file)
        return all(entry["code"] in (InputError.code, UNUSABLE) for entry in entries if entry["status"] == "failed")


def _this_command(job: JobOptions, *adding: str) -> str:
    """The command line again, without secrets and without what would throw its work away."""
    words = [word for word in sys.argv[1:] if word.partition("=")[0] not in ("--overwrite", *adding)]
    if job.overwrite and any(word.partition("=")[0] == "--config" for word in words):
        words.append("--no-overwrite")
    for place, word in enumerate(words):
        name, equals, value = word.rpartition("=")
        if equals:
            words[place] = f"{name}={hide_credentials(value, name)}"
    line = shlex.join(["streamflow", *map(mask, words), *adding])
    return f"{line}  # with your secrets in place of {MASK}" if MASK in line else line
