"""The options of a job."""

import re
from typing import Annotated, Literal

from streamflow.options import Count, Options, Positive, about

JournalPath = Annotated[str | None, about("Where the job's journal is kept, if not at OUT.journal.", path=True)]
ExactCells = Annotated[bool, about("In CSV and TSV, put no apostrophe before text that looks like a formula.")]


class JobOptions(Options, frozen=True, kw_only=True):
    concurrency: Annotated[
        Count | Literal["auto"], about("Rows in flight, or auto to follow what the provider can take.")
    ] = "auto"
    samples: Annotated[Count, about("Rows to make of each prompt.")] = 1
    target: Annotated[Count | None, about("Stop at this many accepted rows, the first in input order.")] = None
    budget: Annotated[Positive | None, about("A hard cap on the job's spend, in USD.")] = None
    shard: Annotated[str | None, about("I/N: take every Nth row, starting at row I (from 0).")] = None
    on_failure: Annotated[
        Literal["finish", "skip", "stop"],
        about("After a row fails: finish and exit 3, skip it and exit 0, or stop at once."),
    ] = "finish"
    stall_timeout: Annotated[Positive, about("Seconds of throttling or outage that stop the job.")] = 600.0
    retry_failed: Annotated[bool, about("Run the failed rows again, with new settings if given.")] = False
    rerun: Annotated[bool, about("Run the rows of older code or settings again, buying only changed requests.")] = False
    revalidate: Annotated[bool, about("Judge the saved answers anew.")] = False
    allow_changes: Annotated[bool, about("Keep finished rows despite changed code, settings or input.")] = False
    overwrite: Annotated[bool, about("Start afresh, unless the same job is unfinished.")] = False
    journal: JournalPath = None
    exact_cells: ExactCells = False
    events: Annotated[str | None, about("Append every run's events to this JSON Lines file.", path=True)] = None
    ray: Annotated[str | None, about("Run the rows on the Ray cluster at this address, or on a local one.")] = None
    workers: Annotated[Count | None, about("How many Ray workers run rows.")] = None
    batch_api: Annotated[bool, about("Send the rows through the provider's batch service, at half price.")] = False

    def __post_init__(self) -> None:
        if self.workers is not None and self.ray is None:
            raise ValueError("workers: they run on Ray, so give --ray ADDRESS or --ray local")
        if self.batch_api and self.ray is not None:
            raise ValueError("batch_api: it cannot be combined with Ray")
        if self.overwrite and (self.retry_failed or self.rerun or self.revalidate or self.allow_changes):
            raise ValueError(
                "overwrite: it discards the rows that --retry-failed, --rerun, --revalidate and --allow-changes keep; "
                "drop one"
            )
        if self.shard is not None:
            if not re.fullmatch(r"[0-9]+/[0-9]+", self.shard) or self.stride[0] >= self.stride[1]:
                raise ValueError(f"shard: {self.shard!r} is not I/N with I from 0 to N-1")
            if self.target is not None:
                raise ValueError("shard: a shard cannot have a target, which counts the rows of the whole input")

    @property
    def stride(self) -> tuple[int, int]:
        """The shard's first index, and the step to its next."""
        first, step = (self.shard or "0/1").split("/")
        return int(first), int(step)
