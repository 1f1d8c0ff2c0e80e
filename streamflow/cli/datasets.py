"""`streamflow inspect`, `export` and `merge`."""

import json
from collections.abc import Iterator
from textwrap import indent
from typing import Any

import msgspec
from msgspec.structs import asdict

from streamflow.cli.command import command
from streamflow.cli.display import one_line, table
from streamflow.cli.process import prepare_for_load
from streamflow.datasets.dataset import DatasetError
from streamflow.datasets.export import export_dataset
from streamflow.datasets.inspect import (
    costs,
    distributions,
    failures,
    hardest,
    headline,
    inspect_dataset,
    labels,
    pass_rates,
    read_row,
    scores,
    tallies,
)
from streamflow.datasets.merge import merge_shards
from streamflow.datasets.options import ExportOptions, InspectOptions, MergeOptions
from streamflow.datasets.summary import Summary, field_passages, passages
from streamflow.llm.messages import Message
from streamflow.terminal import say, show

_MOST_REASONS = 15
_MOST_PROMPTS = 5

_FEWEST_FOR_OPENAI = 10


@command
async def inspect(dataset: str, /, *, options: InspectOptions) -> None:
    """Show the pass rates, labels, scores, rejections, cost and lengths of a running, stopped or finished job.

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
        found = await read_row(dataset, options.row, part=options.part, journal=options.journal)
        lines = _row(found, options.row)
    # The standard library writes JSON in ASCII, which is safe on any terminal.
    show(json.dumps(msgspec.to_builtins(found), indent=2) if options.json else "\n".join(lines))
    if options.html:
        say(f"Wrote {options.html}.")


def _summary(summary: Summary) -> Iterator[str]:
    yield f"{summary.path}: {summary.state}" + (f", job {summary.job_id}" if summary.job_id else "")
    yield ""
    figures = headline(summary)
    width = max(map(len, figures.values()))
    yield from (f"{label:20}{figure:>{width}}" for label, figure in figures.items())
    yield from _counts({"Prompts by pass rate": pass_rates(summary)} if summary.pass_rates else {})
    columns, prompts = hardest(summary)
    yield from table(columns, prompts[:_MOST_PROMPTS])
    yield from _counts(labels(summary))
    yield from table(*scores(summary))
    columns, reasons = failures(summary)
    yield from table(columns, reasons[:_MOST_REASONS])
    if len(reasons) > _MOST_REASONS:
        yield f"and {len(reasons) - _MOST_REASONS} rarer reasons, which --json lists"
    yield from table(*costs(summary))
    yield from _counts(tallies(summary))
    yield from table(*distributions(summary))


def _counts(tallies: dict[str, dict[str, int]]) -> Iterator[str]:
    if tallies:
        yield ""
    for label, counts in tallies.items():
        yield f"{one_line(label):20}  " + ", ".join(f"{one_line(name)} ({count:,})" for name, count in counts.items())


def _row(row: dict[str, Any], index: int) -> Iterator[str]:
    try:
        messages = msgspec.convert(row.get("messages") or [], list[Message])
    except msgspec.ValidationError as error:
        raise DatasetError(f"row {index} holds no conversation: {error}") from None
    # A plain row may have any keys, but an entry of the errors file has its index outside of its metadata.
    metadata = row.get("metadata")
    accepted = "status" not in row or (isinstance(metadata, dict) and "index" in metadata)
    status = "accepted" if accepted else row["status"]
    yield f"Row {index}: {status}" + ("" if accepted or row.get("code") == status else f" ({row.get('code')})")
    hidden = ["messages"]
    if not accepted:
        hidden += ["index", "line", "status", "code", *(["prompt"] if messages else [])]
    fields = {key: value for key, value in row.items() if key not in hidden and value not in (None, {})}
    reasons: dict[str, Any] = {key: fields.pop(key) for key in ("message", "traceback") if key in fields}
    for label, text in (*field_passages(reasons), *passages(messages), *field_passages(fields)):
        # Indented, so that no text can pass for a label.
        yield f"\n{one_line(label)}\n{indent(text, '    ')}"


@command
async def export(dataset: str, /, *, options: ExportOptions) -> None:
    """Write a dataset in a format that trainers load, or as a table. Of an unfinished job, write the rows so far.

    Example: streamflow export dataset.jsonl --format trl -o train.jsonl

    Parameters
    ----------
    dataset
        A job's output file, or its journal.
    """
    result = await export_dataset(dataset, **asdict(options))
    unfinished = "" if result.state == "finished" else f", all that the {result.state} job has accepted so far"
    say(f"Wrote {result.rows:,} row{'s' * (result.rows != 1)} to {options.output}{unfinished}.")
    for what, count in result.left_out.items():
        say(f"Left out: {what} ({count:,})")
    for note in result.table_report.notes if result.table_report else ():
        say(note)
    if result.moved:
        say(f"Moved to the top, so that loaders see their tools or images in time: {result.moved} of the rows")
    if options.format == "openai" and result.rows < _FEWEST_FOR_OPENAI:
        say(f"OpenAI's fine-tuning needs at least {_FEWEST_FOR_OPENAI} rows.")


@command
async def merge(shards: list[str], /, *, options: MergeOptions) -> None:
    """Join the outputs of shards into input order. A missing, doubled or mismatched shard is refused by name.

    Example: streamflow merge shard-*.jsonl -o dataset.jsonl

    Parameters
    ----------
    shards
        The output of each shard, in any order.
    """
    prepare_for_load()  # every shard's files are open at once
    result = await merge_shards(shards, **asdict(options))
    say(f"Wrote {result.records:,} of {result.records + result.absent:,} rows to {options.output}.")
    for note in result.table_report.notes if result.table_report else ():
        say(note)
    if result.errors_path is not None:
        say(f"The reasons for other rows are in {options.output}.errors.")
