"""What a job's command says at its end: what was done, what went wrong, and the command to run next."""

import shlex
import sys
from pathlib import Path
from textwrap import shorten

import msgspec

from streamflow.cli.display import INTERRUPTED, STOPPED, USAGE
from streamflow.errors import AbortedError, ConfigError, StreamflowError
from streamflow.jobs.display import summary
from streamflow.jobs.inputs.opening import UNUSABLE
from streamflow.jobs.options import JobOptions
from streamflow.jobs.progress import JobResult, Progress
from streamflow.jobs.rows import InputError, Reason
from streamflow.masking import MASK, hide_credentials, mask
from streamflow.terminal import say

_REASONS_SHOWN = 3
_BAD_LINES = (InputError.code, UNUSABLE)

_ROW_REMEDIES = {
    "truncated": "raise --max-tokens, or keep such answers with --allow-truncated",
    "step_limit": "raise --max-steps",
    "tool_call_limit": "raise --max-tool-calls",
    "tool_timeout": "raise --tool-timeout",
    "invalid_answer": "raise --max-repairs",
    "invalid_tool_call": "raise --max-repairs",
    "context_overflow": "shorten the prompt, or add --compact",
    "timeout": "raise --timeout",
    "deadline": "raise --deadline",
    "server_error": "raise --max-retries",
    "connection_lost": "raise --max-retries",
    "bad_conversation": "if the prompts are in a column with another name, give --prompt-field",
}
"""By a failed row's code: the flag that may mend it."""

_JOB_REMEDIES = {
    "unreachable": "start the server or correct --base-url",
    "redirect": "correct --base-url",
    "model_not_found": "correct --model or --base-url",
    "auth": "correct the key",
    "budget": "raise --budget",
    "max_price": "raise --price",
    "unsupported_parameter": "remove that parameter",
}
"""By the code that stopped a job: what has to change, since the same command would stop in the same way."""


def report_done(result: JobResult, last: Progress | None, output: str, job: JobOptions) -> None:
    """For a job that committed, even with failed rows."""
    lines = summary(last) if last else []
    errors = result.errors_path
    if result.output_path is not None:
        use = "to rerun for free, or delete it" if result.table_report is None else "to rerun, inspect or export it"
        lines.append(f"Wrote {output}. Keep its journal {use}.")
    if result.table_report is not None:
        lines += result.table_report.notes
    if errors is not None:
        shown = errors.relative_to(Path.cwd()) if errors.is_relative_to(Path.cwd()) else errors
        if result.table_report is None:
            lines.append(f"The other rows are in {shown}, each with its reason.")
        else:
            lines.append(f"Rows with no answer have a reason in the last column, and more in {shown}.")
    if result.failed and errors is not None:
        failures = _failures(errors)
        lines += _commonest(failures)
        if all(code in _BAD_LINES for code in failures):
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
        return USAGE
    if last and last.read:
        say("\n".join(summary(last)))
    rows = [note for note in getattr(error, "__notes__", ()) if note.startswith("in the row")]
    if not (rows or isinstance(error, StreamflowError)):
        raise error
    interrupted = isinstance(error, AbortedError)
    say("streamflow: " + ("interrupted" if interrupted else ", ".join([Reason.of(error).message, *rows])))
    if isinstance(error, ConfigError):
        return USAGE
    if output != "-" or job.journal is not None:
        saved = "Finished rows are saved. " if last and last.finished else ""
        say(saved + _to_go_on(Reason.of(error).code, job))
    return INTERRUPTED if interrupted else STOPPED


def _to_go_on(code: str, job: JobOptions) -> str:
    if code in _JOB_REMEDIES:
        return f"To go on, {_JOB_REMEDIES[code]}, and run the command again{' without --overwrite' * job.overwrite}."
    return f"To go on: {_this_command(job, *['--retry-failed'] * (code == 'too_many_failures'))}"


class _ErrorLine(msgspec.Struct):
    status: str
    code: str
    message: str


def _failures(errors: Path) -> dict[str, tuple[int, str]]:
    """For each code among the failed rows, how many have it, and the message of the first."""
    found: dict[str, tuple[int, str]] = {}
    with errors.open("rb") as file:
        for entry in map(msgspec.json.Decoder(_ErrorLine).decode, file):
            if entry.status == "failed":
                count, first = found.get(entry.code, (0, entry.message))
                found[entry.code] = count + 1, first
    return found


def _commonest(failures: dict[str, tuple[int, str]]) -> list[str]:
    lines = []
    for code in sorted(failures, key=lambda code: -failures[code][0])[:_REASONS_SHOWN]:
        count, first = failures[code]
        remedy = f" ({_ROW_REMEDIES[code]})" if code in _ROW_REMEDIES and "--" not in first else ""
        lines.append(f"  {count:,} failed{' like' * (count > 1)}: {shorten(first, 200, placeholder=' ...')}{remedy}")
    return lines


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
