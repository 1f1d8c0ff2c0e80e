"""`streamflow inspect`."""

import json
from collections.abc import Iterator
from textwrap import indent
from typing import Any

import msgspec

from streamflow.cli.command import command
from streamflow.cli.terminal import one_line, table
from streamflow.datasets import report
from streamflow.datasets.dataset import DatasetError
from streamflow.datasets.inspect import inspect_dataset, read_row
from streamflow.datasets.options import InspectOptions
from streamflow.datasets.summary import Summary
from streamflow.datasets.transcript import passages
from streamflow.llm.messages import Message
from streamflow.terminal import say, show

_MOST_REASONS = 15


@command
async def inspect(dataset: str, /, *, options: InspectOptions) -> None:
    """Show the counts, failures, tokens, cost, latency and lengths of a running, stopped or finished job.

    Example: streamflow inspect dataset.jsonl --html report.html

    Parameters
    ----------
    dataset
        A job's output file, or its journal.
    """
    found: Summary | dict[str, Any]
    if options.row is None:
        found = await inspect_dataset(dataset, html=options.html, journal=options.journal)
        lines = _summary(found)
    else:
        found = await read_row(dataset, options.row, journal=options.journal)
        lines = _row(found, options.row)
    # The standard library writes JSON in ASCII, which is safe on any terminal.
    show(json.dumps(msgspec.to_builtins(found), indent=2) if options.json else "\n".join(lines))
    if options.html:
        say(f"Wrote {options.html}.")


def _summary(summary: Summary) -> Iterator[str]:
    yield f"{summary.path}: {summary.state}" + (f", job {summary.job_id}" if summary.job_id else "")
    yield ""
    figures = report.headline(summary)
    width = max(map(len, figures.values()))
    yield from (f"{label:20}{figure:>{width}}" for label, figure in figures.items())
    yield ""
    for label, counts in report.tallies(summary).items():
        yield f"{label:20}" + ", ".join(f"{one_line(name)} ({count:,})" for name, count in counts.items())
    yield from table(*report.distributions(summary))
    columns, reasons = report.failures(summary)
    yield from table(columns, reasons[:_MOST_REASONS])
    if len(reasons) > _MOST_REASONS:
        yield f"and {len(reasons) - _MOST_REASONS} rarer reasons, which --json lists"


def _row(row: dict[str, Any], index: int) -> Iterator[str]:
    try:
        messages = msgspec.convert(row.get("messages") or [], list[Message])
    except msgspec.ValidationError as error:
        raise DatasetError(f"row {index} holds no conversation: {error}") from None
    yield f"Row {index}: " + (f"{row['status']} ({row.get('code')})" if "status" in row else "accepted")
    shown = [(key, row[key]) for key in ("message", "traceback") if row.get(key)]
    shown += passages(messages) if messages else [("prompt", row.get("prompt"))]
    shown += [(key, row.get(key)) for key in ("input", "metadata")]
    for label, value in shown:
        if value or value == "":
            text = value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
            # Indented, so that no text can pass for a label.
            yield f"\n{label}\n{indent(text, '    ')}"
