"""A dataset's summary as people read it: the figures and tables that the terminal and the page share, and the page."""

from itertools import islice
from pathlib import Path

from streamflow.datasets.summary import MEASURES, Sample, Summary, Survey
from streamflow.llm.usage import money
from streamflow.reporting.charts import bars, scatter, spread
from streamflow.reporting.page import Html, Table, grid, number, page, searchable, section, table, tag, tiles

_MOST_BARS = 10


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


def distributions(summary: Summary) -> Table:
    return ["Per accepted row", "Mean", "Min", "p50", "p90", "p99", "p99.9", "Max"], [
        ["{}, {}".format(*MEASURES[name]), d.mean, d.min, d.p50, d.p90, d.p99, d.p999, d.max]
        for name, d in summary.distributions.items()
    ]


def failures(summary: Summary) -> Table:
    """The reason goes last, where its length upsets no other column."""
    return ["Rows", "Status", "Code", "First rows", "Reason"], [
        [f.count, f.status, f.code, ", ".join(map(str, f.rows)), f.message] for f in summary.failures
    ]


def tallies(summary: Summary) -> dict[str, dict[str, int]]:
    """The commonest of each kind of name, by label."""
    every = {"Models": summary.models, "Stop reasons": summary.stop_reasons, "Tool calls": summary.tool_calls}
    return {label: dict(islice(counts.items(), _MOST_BARS)) for label, counts in every.items() if counts}


def to_html(survey: Survey) -> str:
    """The page of `inspect --html`."""
    summary, samples = survey.summary, survey.samples.items
    spreads = [spread(title, survey.histograms[name], unit) for name, (title, unit) in MEASURES.items()]
    timed = [(s.completion_tokens, s.duration_ms) for s in samples if s.completion_tokens and s.duration_ms is not None]
    pace = scatter("Latency by completion length, in the sample", {"rows": timed}, "tokens", "ms")
    sampled = f"{len(samples)} conversations, spread evenly" if len(samples) < summary.accepted else "Conversations"
    return page(
        Path(summary.path).name,
        " · ".join(filter(None, [summary.state.capitalize(), summary.job_id and f"job {summary.job_id}"])),
        tiles(headline(summary)),
        section("Failed and rejected rows", table(*failures(summary))),
        section("Latency and length", table(*distributions(summary)), grid(*spreads, pace)),
        section("Models and tools", grid(*(bars(label, counts) for label, counts in tallies(summary).items()))),
        section(sampled, searchable(map(_conversation, samples), "Search these conversations") if samples else None),
    )


def _conversation(sample: Sample) -> Html:
    asked = next((text for label, text in sample.passages if label == "user"), "")
    shown = (
        tag("div", tag("b", label), " ", tag("div", text), " ", class_=f"message {label}")
        for label, text in sample.passages
    )
    return tag("details", tag("summary", tag("b", f"#{sample.number}"), " ", asked[:200]), " ", *shown)
