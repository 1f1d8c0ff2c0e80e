"""Writes the reference pages from the code. Run it with `make docs`."""

import inspect
import re
from io import StringIO
from pathlib import Path

from rich.console import Console

import streamflow
import streamflow.testing
from streamflow.cli.app import COMMANDS, make_app
from streamflow.cli.flags import flags_of
from streamflow.cli.help import HELP_ALL
from streamflow.datasets.options import ExportOptions
from streamflow.jobs.environments.options import EnvironmentOptions
from streamflow.jobs.inputs.options import InputOptions
from streamflow.jobs.options import JobOptions
from streamflow.llm.options import LoopOptions
from streamflow.providers.options import ModelOptions

DOCS = Path(__file__).parents[2] / "docs"
OPTIONS = {
    ModelOptions: "`get_model`",
    LoopOptions: "`ChatPipeline` and `as_pipeline`, and with other defaults of `ChatSession`",
    InputOptions: "`run_job` and `preview_job`",
    JobOptions: "`run_job`, `preview_job` and `open_job`",
    EnvironmentOptions: "those three and `Pipeline.run`",
    ExportOptions: "`export_dataset`",
}


def cli():
    parts = ["# Command reference\n\nThis is each command's `--help-all`. Every switch has a `--no-` form.\n"]
    for name in COMMANDS:
        console = Console(file=StringIO(), width=110, color_system=None)
        make_app([name, HELP_ALL]).help_print([name], console=console)
        text = "\n".join(line.rstrip() for line in console.file.getvalue().strip().splitlines())
        parts.append(f"## streamflow {name}\n\n```text\n{text}\n```\n")
    return "\n".join(parts)


def api():
    parts = [
        "# API reference\n",
        "These names import from `streamflow`. The topic pages show them in use.",
        "[Options](#options) lists the keywords behind `**options`.\n",
    ]
    for module, prefix in (streamflow, ""), (streamflow.testing, "testing."):
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            parts.append(f"## {prefix}{name}\n\n{_described(name, value)}")
            if inspect.isclass(value):
                methods = {key: each for key, each in vars(value).items() if inspect.isfunction(each) and key[0] != "_"}
                parts += [_described(f"{name}.{key}", each) for key, each in methods.items() if each.__doc__]
    return "\n".join([*parts, "## Options\n", *map(_table, OPTIONS)])


def _table(options):
    rows = [f"| `{flag.name}` | {_cell(flag.help())} |\n" for flag in flags_of(options)]
    head = f"### {options.__name__}\n\nKeywords of {OPTIONS[options]}.\n\n| keyword | meaning |\n|---|---|\n"
    return head + "".join(rows)


def _cell(text):
    return text.replace("|", r"\|")


def _described(name, value):
    """Names and simple defaults only, which read the same on every Python."""
    try:
        given = [each for each in inspect.signature(value).parameters.values() if each.name not in ("self", "cls")]
    except ValueError:
        given = []
    plain = [each.replace(annotation=each.empty, default=_simple(each.default)) for each in given]
    signature = re.sub(r"\bEllipsis\b", "...", str(inspect.Signature(plain, __validate_parameters__=False)))
    prefix = "await " if inspect.iscoroutinefunction(value) else ""
    return f"`{prefix}{name}{signature}`\n\n{inspect.cleandoc(value.__doc__ or '')}".rstrip() + "\n"


def _simple(default):
    return default if default is inspect.Parameter.empty or isinstance(default, str | int | float | None) else ...


PAGES = {"cli.md": cli, "api.md": api}

if __name__ == "__main__":
    for file, write in PAGES.items():
        (DOCS / file).write_text(write())
