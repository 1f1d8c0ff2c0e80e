"""`streamflow bench`."""

from collections.abc import Iterator
from typing import Annotated

from msgspec.structs import asdict

from streamflow.bench import tables
from streamflow.bench.options import FileOptions, LoadOptions, TargetOptions, WorkOptions
from streamflow.bench.report import Report, Run
from streamflow.bench.run import run_bench
from streamflow.cli import exits
from streamflow.cli.command import command
from streamflow.cli.display import money
from streamflow.cli.process import on_interrupt, prepare_for_load
from streamflow.cli.terminal import say, show, table
from streamflow.datasets.page import number
from streamflow.errors import AbortedError
from streamflow.flow import CancelToken
from streamflow.jobs.inputs.options import InputOptions
from streamflow.jobs.usercode import load_pipeline
from streamflow.options import about


class WorkChoice(WorkOptions, frozen=True, kw_only=True):
    prompts: Annotated[str | None, about("A file of prompts to send in place of synthetic ones.", path=True)] = None
    pipeline: Annotated[str | None, about("A pipeline to run each prompt through, as FILE.py[:NAME].", path=True)] = (
        None
    )


@command
async def bench(
    *, load: LoadOptions, work: WorkChoice, output: FileOptions, model: TargetOptions, input_: InputOptions
) -> int:
    """Measure a provider's latency and throughput. It exits with 3 if an SLO is missed or a run has no success.

    Example: streamflow bench --model my-model --base-url http://localhost:8000/v1 --concurrency 1,8,64 --html out.html
    """
    options = asdict(load) | asdict(work) | asdict(output) | asdict(model) | asdict(input_)
    options["pipeline"] = load_pipeline(work.pipeline) if work.pipeline else None
    token = CancelToken()
    prepare_for_load()
    try:
        with on_interrupt(lambda: token.cancel("interrupted")):
            report = await run_bench(token=token, on_run=_announce, **options)
    except AbortedError:
        say("streamflow: interrupted")
        return exits.INTERRUPTED
    show("\n".join(_lines(report)))
    if written := [path for path in asdict(output).values() if path]:
        say(f"Wrote {', '.join(written)}.")
    if report.stopped:
        return exits.INTERRUPTED if token.cancelled else exits.STOPPED
    return exits.DONE if report.passed else exits.INCOMPLETE


def _announce(run: Run) -> None:
    say(f"{run.name}, {run.load}: {run.requests:,} requests in {number(run.seconds)} s")


def _lines(report: Report) -> Iterator[str]:
    yield from table(*tables.times(report))
    yield from table(*tables.throughput(report))
    if len(report.endpoints) > 1:
        yield from table(*tables.intervals(report))
    yield from table(*tables.errors(report))
    closing = [f"{kind}: {' '.join(text.split())}." for kind, text in tables.findings(report)]
    if report.cost_usd is not None:
        closing.append(f"Spent {money(report.cost_usd)}, warm-up included.")
    yield from ["", *closing] if closing else ()
