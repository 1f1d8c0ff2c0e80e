"""A report in sentences, for the terminal and the page alike."""

from collections.abc import Iterator

from streamflow.bench.report import Report, Run
from streamflow.bench.tables import label
from streamflow.reporting.page import number


def findings(report: Report) -> Iterator[tuple[str, str]]:
    """Each as its kind and a sentence, the gravest first. What several runs share is said once."""
    if report.stopped:
        yield "Stopped early", report.stopped
    for run in report.runs:
        yield from (("The client was the limit", f"{label(report, run)}: {why}") for why in run.client.reasons)
    for name, level in report.highest_load.items():
        own = [run for run in report.runs if run.name == name]
        if best := next((run for run in own if run.level == level), None):
            more = "; no higher one was tried" if best is own[-1] else ""
            yield "Highest load within the SLO", f"{name}: {best.load}, at {number(best.requests_per_s)} req/s{more}"
        if missed := next((run for run in own if not run.slo_met), None):
            yield "SLO missed", f"{label(report, missed)}: {'; '.join(_misses(missed))}"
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
    return "; ".join(dict.fromkeys(label(report, run) if run.name in partly else run.name for run in runs)) + ": "


def _misses(run: Run) -> Iterator[str]:
    for verdict in run.slo:
        if verdict.met:
            continue
        if verdict.value is None:
            yield f"{verdict.objective}, as too many requests failed or had no such figure"
        elif verdict.objective.startswith("error_rate"):
            yield f"{verdict.objective}, at {verdict.value:.1%}"
        else:
            yield f"{verdict.objective}, at {number(verdict.value)} ms"
