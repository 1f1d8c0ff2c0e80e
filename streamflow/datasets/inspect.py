"""Looking into a running, stopped or finished job: its summary, its single rows, and its page.

The figures and tables of a summary are shared by the page and the terminal.
"""

from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from streamflow.atomic import StrPath
from streamflow.datasets.dataset import Dataset, DatasetError, with_dataset
from streamflow.datasets.summary import MEASURES, Sample, Summary, Survey
from streamflow.llm.usage import money
from streamflow.reporting.histogram import Distribution
from streamflow.reporting.page import (
    Html,
    Table,
    bars,
    grid,
    number,
    page,
    scatter,
    searchable,
    section,
    spread,
    table,
    tag,
    tiles,
)

_MOST_BARS = 12
_STYLED = {"system", "user", "thinking", "call", "result", "error"}


async def inspect_dataset(dataset: StrPath, *, html: StrPath | None = None, journal: StrPath | None = None) -> Summary:
    """Summarise a dataset and, if `html` names a file, write its page there. A running job is not disturbed."""

    def work(opened: Dataset) -> Summary:
        if html is None:
            return Survey(opened).summary
        with opened.write_beside(Path(html)) as file:
            survey = Survey(opened)
            file.write(to_html(survey).encode(errors="replace"))
        return survey.summary

    return await with_dataset(dataset, journal, work)


async def read_row(
    dataset: StrPath, index: int, *, part: int | None = None, journal: StrPath | None = None
) -> dict[str, Any]:
    """The row with `index`, as the dataset holds it or, if it failed or was rejected, as the errors file does.

    Of a row with several parts, it is the first that was accepted, unless `part` names one.
    """
    return await with_dataset(dataset, journal, lambda opened: _find_row(opened, index, part))


class _Place(Struct, frozen=True, gc=False):
    index: int | None = None
    part: int = 0


class _Entry(Struct, gc=False):
    metadata: _Place | None = None


class _ErrorEntry(_Entry):
    index: int | None = None


def _find_row(dataset: Dataset, index: int, part: int | None) -> dict[str, Any]:
    """The accepted row, or the entry of the errors file, that has `index`. Rows with no index go by their number."""
    for count, (row, line) in enumerate(dataset.rows(_Entry, index, index + 1)):
        place = row.metadata or _Place()
        if index == (count if place.index is None else place.index) and part in (None, place.part):
            return _whole(line, dataset, index)
    for error, line in dataset.errors(_ErrorEntry, index, index + 1):
        if error.index == index and part in (None, (error.metadata or _Place()).part):
            return _whole(line, dataset, index)
    reason = "counting starts at 0" if dataset.state == "finished" else "the job may not have finished it yet"
    raise DatasetError(f"{dataset.path} has no row {index}{'' if part is None else f' with a part {part}'}; {reason}")


def _whole(line: bytes, dataset: Dataset, index: int) -> dict[str, Any]:
    try:
        return msgspec.json.decode(line, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:  # in a part that the search passed over
        raise DatasetError(f"row {index} of {dataset.path} cannot be read: {error}") from None


def headline(summary: Summary) -> dict[str, str]:
    """The counts and the spend, by label. What is unknown is absent."""
    spent = summary.spent
    counts = {
        "Accepted": summary.accepted,
        "Rejected": summary.rejected,
        "Failed": summary.failed,
        "Pending": summary.pending or None,
        "Prompt tokens": spent.prompt_tokens,
        "Cached tokens": spent.cached_tokens or None,
        "Completion tokens": spent.completion_tokens,
        "Reasoning tokens": spent.reasoning_tokens or None,
    }
    figures = {label: number(count) for label, count in counts.items() if count is not None}
    if spent.cost_usd is not None:
        figures["Cost"] = money(spent.cost_usd)
        if summary.accepted:
            figures["Per 1,000 accepted"] = money(1000 * spent.cost_usd / summary.accepted)
    return figures


def pass_rates(summary: Summary) -> dict[str, int]:
    """How many prompts have each pass rate. Too many rates for a chart are counted by tenths."""
    if len(summary.pass_rates) <= _MOST_BARS:
        return summary.pass_rates
    tenths = Counter[str]()
    for rate, prompts in summary.pass_rates.items():
        passed, judged = map(int, rate.split("/"))
        low = 10 * (10 * passed // judged)
        tenths["0%" if not passed else "100%" if passed == judged else f"{low or 1}-{low + 9}%"] += prompts
    return tenths


def hardest(summary: Summary) -> Table:
    return ["Row", "Passed", "Hardest prompts"], [
        [str(rate.index), f"{rate.passed}/{rate.judged}", rate.prompt] for rate in summary.hardest
    ]


def labels(summary: Summary) -> dict[str, dict[str, int]]:
    """The commonest values of each label."""
    return {key: _commonest(counts) for key, counts in summary.labels.items()}


def scores(summary: Summary) -> Table:
    return _figures("Score", summary.scores)


def distributions(summary: Summary) -> Table:
    return _figures("Per accepted row", {"{}, {}".format(*MEASURES[k]): d for k, d in summary.distributions.items()})


def _figures(title: str, distributions: dict[str, Distribution]) -> Table:
    return [title, "Mean", "Min", "p50", "p90", "p99", "p99.9", "Max"], [
        [name, d.mean, d.min, d.p50, d.p90, d.p99, d.p999, d.max] for name, d in distributions.items()
    ]


def costs(summary: Summary) -> Table:
    return ["Model", "Prompt tokens", "Completion tokens", "Cost"], [
        [model, used.prompt_tokens, used.completion_tokens, "-" if used.cost_usd is None else money(used.cost_usd)]
        for model, used in summary.by_model.items()
    ]


def failures(summary: Summary) -> Table:
    """The reason goes last, where its length upsets no other column."""
    return ["Rows", "Status", "Code", "First rows", "Reason"], [
        [f.count, f.status, f.code, ", ".join(map(str, f.rows)), f.message] for f in summary.failures
    ]


def tallies(summary: Summary) -> dict[str, dict[str, int]]:
    """The commonest of each kind of name, by label."""
    every = {"Models": summary.models, "Stop reasons": summary.stop_reasons, "Tool calls": summary.tool_calls}
    return {label: _commonest(counts) for label, counts in every.items() if counts}


def _commonest(counts: dict[str, int]) -> dict[str, int]:
    shown = dict(islice(counts.items(), _MOST_BARS))
    if len(counts) > _MOST_BARS:
        shown[f"({len(counts) - _MOST_BARS} more)"] = sum(counts.values()) - sum(shown.values())
    return shown


def to_html(survey: Survey) -> str:
    """The page of `inspect --html`."""
    summary, samples = survey.summary, survey.samples.items
    spreads = [spread(title, survey.histograms[name], unit) for name, (title, unit) in MEASURES.items()]
    timed = [(s.completion_tokens, s.duration_ms) for s in samples if s.completion_tokens and s.duration_ms is not None]
    pace = scatter("Latency by completion length, in the sample", {"rows": timed}, "tokens", "ms")
    annotated = [bars(key, counts) for key, counts in labels(summary).items()]
    annotated += [spread(key, values, key) for key, values in survey.annotations.scores.items()]
    rates = bars("Prompts, by how many of their rows passed", pass_rates(summary))
    return page(
        Path(summary.path).name,
        " · ".join(filter(None, [summary.state.capitalize(), summary.job_id and f"job {summary.job_id}"])),
        tiles(headline(summary)),
        section("Pass rate", grid(rates, table(*hardest(summary)))),
        section("Labels and scores", table(*scores(summary)), grid(*annotated)),
        section("Why rows were rejected or failed", table(*failures(summary))),
        _listed("rejected rows", survey.rejects.items, summary.rejected),
        section("Cost by model", table(*costs(summary))),
        section("Latency and length", table(*distributions(summary)), grid(*spreads, pace)),
        section("Models and tools", grid(*(bars(label, counts) for label, counts in tallies(summary).items()))),
        _listed("accepted rows", samples, summary.accepted),
    )


def _listed(kind: str, samples: list[Sample], total: int) -> Html | None:
    heading = f"{len(samples)} {kind}, spread evenly" if len(samples) < total else kind.capitalize()
    return section(heading, searchable(map(_row, samples), f"Search these {kind}") if samples else None)


def _row(sample: Sample) -> Html:
    texts = [text for label, text in sample.passages if label == "user"] or [text for _, text in sample.passages]
    reason = tag("em", sample.reason) if sample.reason else None
    title = tag("summary", tag("b", f"#{sample.number}"), " ", reason, " ", texts[0][:200] if texts else "")
    shown = (
        tag("div", tag("b", label), " ", tag("div", text), " ", class_=f"message {label * (label in _STYLED)}")
        for label, text in sample.passages
    )
    return tag("details", title, " ", *shown)
