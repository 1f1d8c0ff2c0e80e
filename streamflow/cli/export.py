"""`streamflow export`."""

from msgspec.structs import asdict

from streamflow.cli.command import command
from streamflow.datasets.export import export_dataset
from streamflow.datasets.options import ExportOptions
from streamflow.terminal import say

_FEWEST_FOR_OPENAI = 10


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
