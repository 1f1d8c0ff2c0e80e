"""A report in tables and sentences, for the terminal and the page alike. A column with nothing in it is left out."""

from collections.abc import Callable, Iterator
from itertools import groupby

from streamflow.bench.report import Figures, Interval, Report, Run
from streamflow.bench.verdicts import unjudged
from streamflow.reporting.page import Cell, Table, number

TIMES = {
    "ttft_ms": "TTFT",
    "first_answer_ms": "First answer",
    "tpot_ms": "TPOT",
    "gap_ms": "Chunk gap",
    "latency_ms": "Latency",
    "scheduled_ttft_ms": "TTFT from schedule",
    "scheduled_latency_ms": "Latency from schedule",
    "conversation_ms": "Conversation",
}
GAUGES = {"queued": "Queued", "running": "Running", "cache_percent": "KV cache %"}
_MEASURE_MORE = "; allow more with --requests, --duration or a longer trace, or name a lower percentile"
_VERDICTS = {True: "met", False: "MISSED", None: "NO VERDICT"}
_PERCENTILES = {"p50": "p50", "p90": "p90", "p95": "p95", "p99": "p99", "p99.9": "p999", "max": "max"}


def throughput(report: Report) -> Table:
    return _by_run(
        report,
        {
            "Requests": lambda run: run.requests,
            "Failed": lambda run: run.failed,
            "Req/s": lambda run: run.requests_per_s,
            "Good/s": lambda run: run.goodput_per_s,
            "Out tok/s": lambda run: run.output_tokens_per_s or None,
            "All tok/s": lambda run: None if run.output_tokens_per_s else run.total_tokens_per_s,
            "Mean in": lambda run: run.input_tokens.mean,
            "Mean out": lambda run: run.output_tokens.mean or None,
            "Cached %": _cached_percent,
            "USD": lambda run: run.cost_usd,
            "SLO": lambda run: _VERDICTS[run.slo_met] if run.slo else None,
            "Client": lambda run: "THE LIMIT" if run.client.limited else "ok",
        },
    )


def usual_times(report: Report) -> Table:
    return _by_run(
        report,
        {
            "TTFT p50": lambda run: run.ttft_ms.p50,
            "TTFT p99": lambda run: run.ttft_ms.p99,
            "TPOT p50": lambda run: run.tpot_ms.p50,
            "TPOT p99": lambda run: run.tpot_ms.p99,
            "Latency p50": lambda run: run.latency_ms.p50,
            "Latency p99": lambda run: run.latency_ms.p99,
            "p99 from schedule": lambda run: run.scheduled_latency_ms.p99,
        },
        heading="Milliseconds",
    )


def times(report: Report) -> Iterator[Table]:
    """A table for each figure, so that runs can be compared down a column. One run needs only one table."""
    columns, names = [*_PERCENTILES, "Samples"], list(TIMES)
    if all(run.first_answer_ms == run.ttft_ms for run in report.runs):
        names.remove("first_answer_ms")
    if len(report.runs) == 1:
        yield ["Milliseconds", *columns], _percentiles({TIMES[name]: getattr(report.runs[0], name) for name in names})
        return
    for name in names:
        by_run = {report.label(run): getattr(run, name) for run in report.runs}
        yield [f"{TIMES[name]}, ms", *columns], _percentiles(by_run)


def intervals(report: Report) -> Table:
    """Where two endpoints' intervals overlap, the benchmark has not told them apart."""
    return _by_run(
        report,
        {
            "TTFT p50, ms": lambda run: _between(run.ttft_ms.ci95["p50"]),
            "TPOT p50, ms": lambda run: _between(run.tpot_ms.ci95["p50"]),
            "Latency p50, ms": lambda run: _between(run.latency_ms.ci95["p50"]),
            "Out tok/s": lambda run: _between(run.output_tokens_per_s_ci95) if run.output_tokens_per_s else None,
            "Req/s": lambda run: None if run.output_tokens_per_s else _between(run.requests_per_s_ci95),
        },
        heading="95% intervals",
    )


def client(report: Report) -> Table:
    return _by_run(
        report,
        {
            "CPU %": lambda run: round(run.client.cpu * 100),
            "Mean loop lag, ms": lambda run: run.client.loop_lag_ms.mean,
            "p99 loop lag, ms": lambda run: run.client.loop_lag_ms.p99,
            "p99 send delay, ms": lambda run: run.client.send_delay_ms.p99,
            "Most in flight": lambda run: run.client.peak_in_flight,
        },
    )


def turns(report: Report) -> Table:
    rows: list[list[Cell]] = [
        [
            *(report.label(run), each.turn, each.latency_ms.count, each.input_tokens.mean, each.cached_tokens.mean),
            *(each.ttft_ms.p50, each.ttft_ms.p99, each.latency_ms.p50),
        ]
        for run in report.runs
        for each in run.turns
    ]
    return ["Run", "Turn", "Requests", "Mean in", "Cached", "TTFT p50", "TTFT p99", "Latency p50"], rows


def server(report: Report) -> Table:
    rows: list[list[Cell]] = [
        [report.label(run), GAUGES[name], figures.mean, figures.max, figures.count]
        for run in report.runs
        for name, figures in run.server.items()
    ]
    return ["Run", "At the server", "Mean", "Most", "Readings"], rows


def changes(report: Report) -> Iterator[Table]:
    """A table for each run."""
    for run, of_run in groupby(report.changes, lambda each: each.run):
        rows: list[list[Cell]] = [
            [
                *(each.figure, each.old, each.new, f"{each.new / each.old - 1:+.1%}" if each.old else "-"),
                "{:+.1%} to {:+.1%}".format(*each.ci95) if each.ci95 else "too few samples" if each.old else "-",
                "REGRESSED" if each.regressed else "",
            ]
            for each in of_run
        ]
        yield [run, "Before", "Now", "Change", "95% interval", ""], rows


def errors(report: Report) -> Table:
    rows: list[list[Cell]] = [
        [report.label(run), kind, failure.count, failure.example[:160]]
        for run in report.runs
        for kind, failure in run.errors.items()
    ]
    return ["Run", "Error", "Count", "Example"], rows


def _by_run(report: Report, columns: dict[str, Callable[[Run], Cell]], heading: str = "Run") -> Table:
    filled = {title: read for title, read in columns.items() if any(read(run) is not None for run in report.runs)}
    rows = [[report.label(run), *(read(run) for read in filled.values())] for run in report.runs]
    return [heading, *filled], rows if filled else []


def _percentiles(by_label: dict[str, Figures]) -> list[list[Cell]]:
    return [
        [name, *(getattr(figures, field) for field in _PERCENTILES.values()), figures.count]
        for name, figures in by_label.items()
        if figures.count
    ]


def _cached_percent(run: Run) -> float | None:
    if run.cached_tokens is None or not run.input_tokens.mean:
        return None
    return round(100 * run.cached_tokens / (run.input_tokens.mean * run.input_tokens.count), 1)


def _between(interval: Interval | None) -> str | None:
    return interval and f"{number(interval[0])} to {number(interval[1])}"


def findings(report: Report) -> Iterator[tuple[str, str]]:
    """Each as its kind and a sentence, the gravest first. What several runs share is said once."""
    if report.stopped:
        yield "Stopped early", report.stopped
    for run in report.runs:
        yield from (("The client was the limit", f"{report.label(run)}: {why}") for why in run.client.reasons)
    for change in report.changes:
        if change.regressed:
            yield "Regression", f"{change.run}: {change.figure} went from {number(change.old)} to {number(change.new)}"
    for label in unjudged(report):
        yield "No verdict", f"{label}: too few samples to compare with the baseline; measure both for longer"
    for name, level in report.highest_load.items():
        own = [run for run in report.runs if run.name == name]
        if best := next((run for run in own if run.level == level), None):
            more = "; no higher one was tried" if best is own[-1] else ""
            yield "Highest load within the SLO", f"{name}: {best.load}, at {number(best.requests_per_s)} req/s{more}"
        for kind, verdict, advice in (("SLO missed", False, ""), ("No verdict", None, _MEASURE_MORE)):
            runs = [run for run in own if run.slo_met is verdict]
            # Of those above the highest that met it, the lowest tells most.
            if told := next((run for run in runs if run.level > (level or 0)), runs[-1] if runs else None):
                reasons = (f"{each.objective}, {each.reason}" for each in told.slo if each.met is verdict)
                yield kind, f"{report.label(told)}: {'; '.join(reasons)}{advice}"
    warned: dict[str, list[Run]] = {}
    for run in report.runs:
        for warning in run.warnings:
            warned.setdefault(warning, []).append(run)
    for warning, runs in warned.items():
        yield "Note", _where(report, runs) + warning


def _where(report: Report, runs: list[Run]) -> str:
    """The start of a sentence about `runs`. An endpoint's name stands for all of its own."""
    if len(runs) == len(report.runs):
        return ""
    partly = {run.name for run in report.runs if run not in runs}
    return "; ".join(dict.fromkeys(report.label(run) if run.name in partly else run.name for run in runs)) + ": "
