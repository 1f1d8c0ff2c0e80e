"""`streamflow bench`."""

import asyncio
import shutil
from collections.abc import Iterator
from textwrap import wrap
from typing import Annotated

from msgspec.structs import asdict

from streamflow.bench import tables
from streamflow.bench.options import FileOptions, LoadOptions, TargetOptions, WorkOptions
from streamflow.bench.report import Report, Run
from streamflow.bench.run import run_bench
from streamflow.cli.command import command
from streamflow.cli.display import DONE, INCOMPLETE, INTERRUPTED, STOPPED, one_line, table
from streamflow.cli.process import on_interrupt, prepare_for_load
from streamflow.errors import AbortedError
from streamflow.flow import CancelToken
from streamflow.jobs.inputs.options import InputOptions
from streamflow.jobs.usercode import load_pipeline
from streamflow.llm.usage import money
from streamflow.options import about
from streamflow.reporting.page import Table, number
from streamflow.terminal import say, show

_SILENT_SECONDS = 2  # a run may take minutes, and prints nothing until it ends


class WorkChoice(WorkOptions, frozen=True, kw_only=True):
    prompts: Annotated[str | None, about("A file of prompts to send in place of synthetic ones.", path=True)] = None
    pipeline: Annotated[str | None, about("A pipeline to run each prompt through, as FILE.py[:NAME].", path=True)] = (
        None
    )


@command
async def bench(
    *, load: LoadOptions, work: WorkChoice, output: FileOptions, model: TargetOptions, input_: InputOptions
) -> int:
    """Measure a provider's latency and throughput. It exits with 3 on a missed SLO, a regression or no success.

    Example: streamflow bench --model my-model --base-url http://localhost:8000/v1 --concurrency 1,8,64 --html out.html
    """
    options = asdict(load) | asdict(work) | asdict(output) | asdict(model) | asdict(input_)
    options["pipeline"] = load_pipeline(work.pipeline) if work.pipeline else None
    token = CancelToken()
    prepare_for_load()
    waiting = asyncio.get_running_loop().call_later(_SILENT_SECONDS, say, "Measuring. Ctrl-C stops, and reports.")
    try:
        with on_interrupt(lambda: token.cancel("interrupted")):
            report = await run_bench(token=token, on_run=_announce, **options)
    except AbortedError:
        say("streamflow: interrupted")
        return INTERRUPTED
    finally:
        waiting.cancel()
    show("\n".join(_lines(report, shutil.get_terminal_size().columns)))
    if written := [path for path in asdict(output).values() if path]:
        say(f"Wrote {', '.join(written)}.")
    if report.stopped:
        return INTERRUPTED if token.cancelled else STOPPED
    return DONE if report.passed else INCOMPLETE


def _announce(run: Run) -> None:
    say(f"{run.name}, {run.load}: {run.requests:,} requests, {number(run.requests_per_s)} a second")


def _lines(report: Report, width: int) -> Iterator[str]:
    compared = [tables.intervals(report)] if len(report.endpoints) > 1 else []
    optional = [tables.turns(report), tables.server(report), *tables.changes(report)]
    for content in (*tables.times(report), tables.throughput(report), *compared, *optional):
        yield from _fitted(content, width)
    _, errors = tables.errors(report)
    closing = [f"Errors: {run}: {count:,} of {kind}, such as: {example}" for run, kind, count, example in errors]
    closing += [f"{kind}: {text}." for kind, text in tables.findings(report)]
    if report.cost_usd is not None:
        closing.append(f"Spent {money(report.cost_usd)}, warm-up included.")
    if closing:
        yield ""
    for sentence in closing:
        yield from wrap(one_line(sentence), width, subsequent_indent="  ", break_on_hyphens=False)


def _fitted(content: Table, width: int) -> list[str]:
    """A table's lines. One that is too wide is cut in two, and each half keeps the first column."""
    columns, rows = content
    lines = list(table(columns, rows))
    if len(columns) <= 2 or all(len(line) <= width for line in lines):
        return lines
    middle = (len(columns) + 1) // 2
    left = columns[:middle], [row[:middle] for row in rows]
    right = columns[:1] + columns[middle:], [row[:1] + row[middle:] for row in rows]
    return _fitted(left, width) + _fitted(right, width)
