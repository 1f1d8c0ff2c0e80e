"""What the CLI shows: its help, tables, warnings and exit codes."""

import logging
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from streamflow.masking import mask
from streamflow.terminal import say

if TYPE_CHECKING:
    from cyclopts.help import HelpEntry, HelpPanel
    from rich.console import Console, ConsoleOptions, RenderableType

# Exit codes.
DONE = 0
STOPPED = 1
USAGE = 2  # or a bad setting, or a conflict
INCOMPLETE = 3  # done, with failed rows or short of a target
INTERRUPTED = 130

HELP_ALL = "--help-all"

_SERVER = "--base-url --api-key-env"
_MODEL = f"--model {_SERVER}"
_CONVERSATION = "--system --param --max-tokens --tools --mcp"
_JOB = "--output --validators --dry-run --config --prompt-field --template --limit --concurrency --budget --overwrite"
_AGAIN = "--retry-failed --allow-changes"
# A command that is not here has few flags, and always shows them all.
USUAL = {
    "generate": f"{_JOB} {_AGAIN} {_MODEL} {_CONVERSATION} --schema --samples",
    "run": f"{_JOB} {_AGAIN} --samples --environment --workspace-from",
    "trace": f"{_JOB} {_AGAIN} {_MODEL} --pi-tools --deadline --environment --workspace-from",
    "cancel": f"--journal --forget {_SERVER}",
    "bench": f"{_MODEL} --endpoint --concurrency --rate --requests --duration --slo --sweep --prompts --json --html",
    "chat": f"{_MODEL} {_CONVERSATION} --save --config",
    "serve": f"{_MODEL} {_CONVERSATION} --host --port --require-key-env --grace --access-log --config",
    "mock": "--port --answer-tokens --latency --token-rate --slots --rate-limit --fault-rate --fail-prompt",
}
_NAME_WIDTH = 25
_EXAMPLE_WIDTH = 76


class HelpFormatter:
    """Prints one group of flags or commands, as cyclopts asks. With `only`, it leaves out all other flags."""

    def __init__(self, only: list[str]) -> None:
        self._only = set(only)

    def __call__(self, console: "Console", options: "ConsoleOptions", panel: "HelpPanel") -> None:
        from rich.table import Table

        table = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
        table.add_column(style="cyan", width=_NAME_WIDTH, overflow="fold")
        table.add_column(overflow="fold")
        for entry in panel.entries:
            if not (self._only and entry.names) or self._only & set(entry.names):
                table.add_row(_name(entry), entry.description)
        if table.rows:
            console.print(f"{panel.title}:", style="bold")
            console.print(table, markup=False)
            console.print()

    def render_usage(self, console: "Console", options: "ConsoleOptions", usage: "RenderableType") -> None:
        console.print("Usage:", usage, sep=" ")

    def render_epilogue(self, console: "Console", options: "ConsoleOptions", epilogue: "RenderableType") -> None:
        console.print(epilogue)


def _name(entry: "HelpEntry") -> str:
    if entry.positional_label:
        return entry.positional_label
    # Every switch has a --no- form, to undo a config file, but only one that is on by default needs it shown.
    names = [f"--[no-]{name[2:]}" if entry.default else name for name in entry.positive_names]
    return " ".join(filter(None, [", ".join([*entry.positive_shorts, *names]), entry.metavar]))


def wrap_example(docstring: str) -> str:
    """Break the line that starts with "Example:" between flags, so that it can be pasted into a shell."""

    def wrapped(found: re.Match[str]) -> str:
        first, *flags = re.split(r" (?=-)", found[1])
        lines = [f"  {first}"]
        for flag in flags:
            if len(f"{lines[-1]} {flag}") <= _EXAMPLE_WIDTH:
                lines[-1] += f" {flag}"
            else:
                lines.append(f"    {flag}")
        return "For example:\n" + " \\\n".join(lines)

    return re.sub(r"Example: (.*)", wrapped, docstring)


def one_line(text: str) -> str:
    return " ".join(text.split())


def table(columns: Sequence[str | float], rows: Sequence[Sequence[str | float | None]]) -> Iterator[str]:
    """A blank line and then aligned lines, with numbers to the right; nothing if there are no rows."""
    from rich.cells import cell_len

    from streamflow.reporting.page import number

    if not rows:
        return
    texts = [[one_line(cell) if isinstance(cell, str) else number(cell) for cell in row] for row in (columns, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*texts, strict=True)]

    def aligned(text: str, place: int) -> str:
        padding = " " * (widths[place] - cell_len(text))
        return text + padding if isinstance(rows[0][place], str) else padding + text

    yield ""
    for row in texts:
        yield "  ".join(aligned(text, place) for place, text in enumerate(row)).rstrip()


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        cause = f": {record.exc_info[1]}" if record.exc_info else ""
        say(mask(f"{record.levelname.lower()}: {record.getMessage()}{cause}"))


def log_to_stderr() -> None:
    """Show streamflow's warnings, a line each."""
    logging.getLogger("streamflow").handlers = [_Stderr(logging.WARNING)]
