"""The table of commands, and the one place where an error becomes a sentence and an exit code."""

import gc
import inspect
import os
import sys
import traceback
from io import TextIOWrapper
from typing import NoReturn

from cyclopts import App, CycloptsError, UnusedCliTokensError

from streamflow.cli.display import DONE, HELP_ALL, INTERRUPTED, STOPPED, USAGE, USUAL, HelpFormatter, log_to_stderr
from streamflow.errors import DISTRIBUTION, ConfigError, StreamflowError
from streamflow.masking import mask
from streamflow.terminal import say

# A command's module is imported only when it runs.
COMMANDS = {
    "generate": "Turn prompts into a dataset of conversations.",
    "run": "Run your own pipeline over prompts.",
    "trace": "Record the Pi coding agent at work.",
    "cancel": "Cancel the batches that a job left running.",
    "inspect": "Show the counts, failures and cost of a job.",
    "export": "Write a dataset in a format that trainers load.",
    "merge": "Join the outputs of shards into input order.",
    "bench": "Measure a provider's latency and throughput.",
    "chat": "Talk to a model in the terminal.",
    "serve": "Serve a model and its tools as an OpenAI-style API.",
    "mock": "Serve a mock provider on loopback.",
}
_MODULES = {"generate": "jobs", "run": "jobs", "inspect": "datasets", "export": "datasets", "merge": "datasets"}
"""Where a command is, if it has no module of its own name."""


def make_app(arguments: list[str]) -> App:
    """The chosen command's help is its docstring. The others are listed by their summaries."""
    chosen = arguments[0] if arguments else ""
    usual = [] if HELP_ALL in arguments else USUAL.get(chosen, "").split()
    app = App(
        name="streamflow",
        help="Turn prompts into an ordered, validated dataset of model conversations.",
        help_format="plaintext",
        help_flags=["--help", "-h", HELP_ALL],
        help_formatter=HelpFormatter(only=usual),
        help_epilogue=f"These are the usual flags. For the rest: streamflow {chosen} {HELP_ALL}" if usual else None,
        version=_version,
    )
    for place, (name, summary) in enumerate(COMMANDS.items()):
        path = f"streamflow.cli.{_MODULES.get(name, name)}:{name}"
        app.command(path, name, help=None if name == chosen else summary, sort_key=place)
    return app


def main() -> NoReturn:
    gc.set_threshold(50_000, 2, 2)  # young collections are then so rare that old ones need not wait for many
    if sys.stderr is None:  # it was closed; this also keeps a job's own files from taking its descriptor
        sys.stderr = open(os.devnull, "w", encoding="utf-8", errors="replace")  # noqa: PTH123, SIM115
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(run(sys.argv[1:]))
    except Exception:
        say(mask(traceback.format_exc().rstrip()))  # Python's own traceback would show any secret
        sys.exit(STOPPED)


def run(arguments: list[str]) -> int:
    """Run one command line and return its exit code."""
    log_to_stderr()
    try:
        function, bound, _ = make_app(arguments).parse_args(arguments, print_error=False, exit_on_error=False)
        code = function(*bound.args, **bound.kwargs)
        if inspect.iscoroutine(code):
            import asyncio

            code = asyncio.run(code)
    except UnusedCliTokensError:  # they are not shown, since they may be the rest of a header with a key
        say("streamflow: too many arguments; put quotes around a value that has spaces")
        return USAGE
    except (CycloptsError, StreamflowError, OSError) as error:
        say(mask(f"streamflow: {error}"))
        return USAGE if isinstance(error, CycloptsError | ConfigError | FileNotFoundError) else STOPPED
    except KeyboardInterrupt:
        return INTERRUPTED
    return code or DONE


def _version() -> str:
    from importlib.metadata import version

    return version(DISTRIBUTION)
