"""The report as one page: findings, latency against throughput, distributions and a timeline."""

from collections.abc import Callable, Sequence
from itertools import starmap

from streamflow.bench import tables
from streamflow.bench.report import Report, Run
from streamflow.bench.tally import Tally
from streamflow.bench.verdicts import parse_objectives
from streamflow.reporting.page import (
    Html,
    Point,
    grid,
    lines,
    number,
    page,
    scatter,
    section,
    spread,
    table,
    tag,
    tiles,
)

_SPREADS = ("ttft_ms", "tpot_ms", "latency_ms", "gap_ms")


def render(report: Report, tallies: Sequence[Tally]) -> str:
    """`tallies` are in the order of the report's runs."""
    featured = _featured(report)
    spreads = [
        _distributions(report.label(run), tally, unfolded=run is featured)
        for run, tally in zip(report.runs, tallies, strict=True)
    ]
    endpoints = [
        [name, each["model"], " ".join(each["urls"]), ", ".join(f"{k}={v}" for k, v in each["parameters"].items())]
        for name, each in report.endpoints.items()
    ]
    return page(
        " vs ".join(report.endpoints),
        f"{_work(report)} · {report.created_at.replace('T', ' ').removesuffix('+00:00')} UTC",
        _headline(report, featured),
        section("Findings", table(["Finding", "Detail"], list(tables.findings(report)))),
        section("Against the baseline", *starmap(table, tables.changes(report))),
        section("Runs", table(*tables.throughput(report)), table(*tables.usual_times(report))),
        section("Latency against throughput", _curves(report)),
        section("By turn", table(*tables.turns(report))),
        section("Confidence", table(*tables.intervals(report))),
        section("Distributions", *spreads),
        section("Timeline", _timeline(tallies), table(*tables.server(report))),
        section("Percentiles", *starmap(table, tables.times(report))),
        section("Errors", table(*tables.errors(report))),
        section("The client's check on itself", table(*tables.client(report))),
        section("Endpoints", table(["Name", "Model", "URL", "Parameters"], endpoints)),
        section("Formulas", table(["Figure", "Formula"], list(report.formulas.items()))),
    )


def _featured(report: Report) -> Run:
    """The run with the most throughput, of those that met the SLO, failed least and measured the server."""

    def merit(run: Run) -> tuple[float, ...]:
        answered = round(1 - (run.error_rate or 0), 2)
        return (
            bool(run.slo_met),
            run.slo_met is None,
            answered,
            not run.queue_growth,
            not run.client.limited,
            _throughput(run)[1],
        )

    return max(report.runs, key=merit)


def _throughput(run: Run) -> tuple[str, float]:
    if run.output_tokens.count and not run.output_tokens.max:  # embeddings
        return "Input tokens/s", run.total_tokens_per_s or 0
    return "Output tokens/s", run.output_tokens_per_s or 0


def _headline(report: Report, run: Run) -> Html:
    limited = sum(each.client.limited for each in report.runs)
    best = "None met the SLO; fastest" if run.slo and not run.slo_met else "Best"
    best += f": {run.name}" if len(report.endpoints) > 1 else " load"
    unit, throughput = _throughput(run)
    first = "ttft_ms" if run.ttft_ms.count else "latency_ms"
    times = {
        f"{tables.TIMES[first]} p50": getattr(run, first).p50,
        f"{tables.TIMES[first]} p99": getattr(run, first).p99,
        "TPOT p50": run.tpot_ms.p50,
    }
    figures = {
        best if len(report.runs) > 1 else "Load": run.load,
        unit: number(throughput),
        **{name: f"{number(value)} ms" for name, value in times.items() if value is not None},
        "Failed": f"{run.error_rate:.1%}" if run.failed else "none",
        "Client-limited runs": f"{limited} of {len(report.runs)}" if limited else "none",
    }
    return tiles(figures)


def _work(report: Report) -> str:
    work = report.settings["work"]
    asked = f"{work['prompts']:,} prompts from {work['source']}" if "source" in work else "Synthetic prompts"
    details = {
        "{} tokens in": work.get("input_tokens"),
        "{} of them shared": work.get("prefix_tokens"),
        "up to {} out": work["max_tokens"],
        "{} turns": work.get("turns") != 1 and work.get("turns"),
        "{} s of think time": work["think_time"],
        "embedded {} at a time": work["embed"],
        "through the pipeline {}": work["pipeline"],
    }
    return ", ".join([asked, *(text.format(value) for text, value in details.items() if value)])


def _curves(report: Report) -> Html | None:
    """The SLO's own figures come first, each with its limit."""

    def curve(title: str, values: Sequence[float | None], limit: float | None = None) -> Html | None:
        series: dict[str, list[Point]] = {}
        labels: dict[Point, str] = {}
        for run, value in zip(report.runs, values, strict=True):
            if value is not None:
                series.setdefault(run.name, []).append(point := (_throughput(run)[1], value))
                labels[point] = run.load + (f", {run.error_rate:.1%} failed" if run.failed else "")
        unit = _throughput(_featured(report))[0].lower()
        return lines(title, series, unit, "ms", labels=labels, limit=None if limit is None else ("SLO", limit))

    charts = {}
    for place, objective in enumerate(parse_objectives(report.settings["load"]["slo"])):
        if objective.metric in tables.TIMES:
            title = f"{tables.TIMES[objective.metric]} p{objective.percent:g}"
            charts[title] = curve(title, [run.slo[place].value for run in report.runs], objective.limit_ms)
    for name, percentile in (("ttft_ms", "p50"), ("ttft_ms", "p99"), ("tpot_ms", "p50"), ("latency_ms", "p99")):
        if (title := f"{tables.TIMES[name]} {percentile}") not in charts:
            shown = name if report.runs[0].concurrency or name == "tpot_ms" else f"scheduled_{name}"
            charts[title] = curve(title, [getattr(getattr(run, shown), percentile) for run in report.runs])
    return grid(*charts.values())


def _distributions(title: str, tally: Tally, unfolded: bool) -> Html | None:
    charts = grid(
        *(spread(tables.TIMES[n], tally.values[n], "ms", "chunks" if n == "gap_ms" else "requests") for n in _SPREADS)
    )
    return charts and tag("details", tag("summary", title), charts, **({"open": ""} if unfolded else {}))


def _timeline(tallies: Sequence[Tally]) -> Html | None:
    span = [0, *(at for tally in tallies for at, _, _ in tally.monitor.timeline.items[-1:])]

    def chart(title: str, unit: str, points: Callable[[Tally], list[Point]]) -> Html | None:
        series: dict[str, list[Point]] = {}
        for tally in tallies:
            series.setdefault(tally.name, []).extend(points(tally))
        return scatter(title, series, "seconds since the start", unit, span=span)

    def gauge(name: str) -> Callable[[Tally], list[Point]]:
        return lambda tally: [(at, read[name]) for at, read in tally.monitor.readings.items if name in read]

    return grid(
        chart("TTFT", "ms", lambda t: [(s.sent_s, s.ttft_ms) for s in t.points.items if s.ttft_ms is not None]),
        chart("Latency", "ms", lambda t: [(s.sent_s, s.latency_ms) for s in t.points.items]),
        chart("In flight", "requests", lambda t: [(at, flying) for at, flying, _ in t.monitor.timeline.items]),
        chart("Queued at the server", "requests", gauge("queued")),
        chart("Running at the server", "requests", gauge("running")),
        chart("The server's KV cache in use", "%", gauge("cache_percent")),
        chart("The client's loop lag", "ms", lambda t: [(at, lag) for at, _, lag in t.monitor.timeline.items]),
    )
