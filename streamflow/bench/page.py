"""The report as one page: findings, latency against throughput, distributions and a timeline."""

from collections.abc import Callable, Sequence
from itertools import starmap

from streamflow.bench import tables
from streamflow.bench.findings import findings
from streamflow.bench.report import Report, Run
from streamflow.bench.tally import Tally
from streamflow.reporting.charts import Point, lines, scatter, spread
from streamflow.reporting.page import Html, grid, number, page, section, table, tag, tiles

_SPREADS = ("ttft_ms", "tpot_ms", "latency_ms", "gap_ms")


def render(report: Report, tallies: Sequence[Tally]) -> str:
    """`tallies` are in the order of the report's runs."""
    featured = _featured(report)
    spreads = [
        _distributions(tables.label(report, run), tally, unfolded=run is featured)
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
        section("Findings", table(["Finding", "Detail"], list(findings(report)))),
        section("Runs", table(*tables.throughput(report)), table(*tables.usual_times(report))),
        section("Latency against throughput", _curves(report)),
        section("Confidence", table(*tables.intervals(report))),
        section("Distributions", *spreads),
        section("Timeline", _timeline(tallies)),
        section("Percentiles", *starmap(table, tables.times(report))),
        section("Errors", table(*tables.errors(report))),
        section("The client's check on itself", table(*tables.client(report))),
        section("Endpoints", table(["Name", "Model", "URL", "Parameters"], endpoints)),
        section("Formulas", table(["Figure", "Formula"], list(report.formulas.items()))),
    )


def _featured(report: Report) -> Run:
    """The run with the most throughput, among those that met the SLO and measured the server if any did."""
    return max(report.runs, key=lambda run: (bool(run.slo_met), not run.client.limited, run.output_tokens_per_s or 0))


def _headline(report: Report, run: Run) -> Html:
    limited = sum(each.client.limited for each in report.runs)
    best = f"Best: {run.name}" if len(report.endpoints) > 1 else "Best load"
    figures = {
        best if len(report.runs) > 1 else "Load": run.load,
        "Output tokens/s": number(run.output_tokens_per_s),
        "TTFT p50": _ms(run.ttft_ms.p50),
        "TTFT p99": _ms(run.ttft_ms.p99),
        "TPOT p50": _ms(run.tpot_ms.p50),
        "Client-limited runs": f"{limited} of {len(report.runs)}" if limited else "none",
    }
    return tiles(figures)


def _ms(value: float | None) -> str:
    return number(value) + ("" if value is None else " ms")


def _work(report: Report) -> str:
    work = report.settings["work"]
    asked = f"{work['prompts']:,} prompts from {work['source']}" if "source" in work else "Synthetic prompts"
    details = {
        "{:,} tokens in": work.get("input_tokens"),
        "{:,} of them shared": work.get("prefix_tokens"),
        "up to {:,} out": work["max_tokens"],
        "through the pipeline {}": work["pipeline"],
    }
    return ", ".join([asked, *(text.format(value) for text, value in details.items() if value)])


def _curves(report: Report) -> Html | None:
    def curve(name: str, percentile: str) -> Html | None:
        series: dict[str, list[Point]] = {}
        for run in report.runs:
            if (value := getattr(getattr(run, name), percentile)) is not None:
                series.setdefault(run.name, []).append((run.output_tokens_per_s or 0, value))
        return lines(f"{tables.TIMES[name]} {percentile}", series, "output tokens a second", "ms")

    waited = "scheduled_" if report.runs[0].rate else ""
    first, whole = f"{waited}ttft_ms", f"{waited}latency_ms"
    return grid(curve(first, "p50"), curve(first, "p99"), curve("tpot_ms", "p50"), curve(whole, "p99"))


def _distributions(title: str, tally: Tally, unfolded: bool) -> Html | None:
    charts = grid(
        *(spread(tables.TIMES[n], tally.values[n], "ms", "chunks" if n == "gap_ms" else "requests") for n in _SPREADS)
    )
    return charts and tag("details", tag("summary", title), charts, **({"open": ""} if unfolded else {}))


def _timeline(tallies: Sequence[Tally]) -> Html | None:
    def chart(title: str, unit: str, points: Callable[[Tally], list[Point]]) -> Html | None:
        series: dict[str, list[Point]] = {}
        for tally in tallies:
            series.setdefault(tally.name, []).extend(points(tally))
        return scatter(title, series, "seconds since the start", unit)

    return grid(
        chart("TTFT", "ms", lambda t: [(s.sent_s, s.ttft_ms) for s in t.points.items if s.ttft_ms is not None]),
        chart("Latency", "ms", lambda t: [(s.sent_s, s.latency_ms) for s in t.points.items]),
        chart("In flight", "requests", lambda t: [(at, flying) for at, flying, _ in t.monitor.timeline.items]),
        chart("The client's loop lag", "ms", lambda t: [(at, lag) for at, _, lag in t.monitor.timeline.items]),
    )
