"""`streamflow merge`."""

from msgspec.structs import asdict

from streamflow.cli.command import command
from streamflow.cli.process import prepare_for_load
from streamflow.datasets.merge import merge_shards
from streamflow.datasets.options import MergeOptions
from streamflow.terminal import say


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
