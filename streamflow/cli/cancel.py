"""`streamflow cancel`."""

from typing import Annotated

from msgspec.structs import asdict

from streamflow.cli.command import command
from streamflow.jobs.options import JournalPath
from streamflow.options import Options, about
from streamflow.providers.options import ModelOptions
from streamflow.terminal import say


class CancelOptions(Options, frozen=True, kw_only=True):
    journal: JournalPath = None
    forget: Annotated[
        tuple[str, ...], about("Only give up this batch, which cannot be found. Its rows will be bought again.")
    ] = ()


@command
async def cancel(output: str, /, *, batches: CancelOptions, model: ModelOptions) -> None:
    """Cancel the batches that a stopped --batch-api job left running, and keep the answers that they had finished.

    The model is the job's own. Give the --base-url, --api-key-env and --header that the job had, if any.

    Example: streamflow cancel dataset.jsonl

    Parameters
    ----------
    output
        The job's output file.
    """
    from streamflow.jobs.batches import cancel_batches

    if not batches.forget:
        say("Cancelling can take ten minutes.")
    cancelled = await cancel_batches(output, **asdict(batches), **asdict(model))
    for batch in cancelled:
        say(f"{batch.name}: {batch.answered:,} of {batch.requests:,} requests were answered")
    say("Run the job again, with or without --batch-api, to finish it." if cancelled else "No batch is out.")
