"""How help looks: plain columns, with the usual flags under `--help` and all of them under `--help-all`."""

import re
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cyclopts.help import HelpEntry, HelpPanel
    from rich.console import Console, ConsoleOptions, RenderableType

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
