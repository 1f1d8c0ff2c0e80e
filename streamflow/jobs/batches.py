"""Cancels a stopped job's batches, and saves what they had finished."""

import asyncio
import time
from collections.abc import Collection
from functools import partial
from typing import Any

from msgspec import Struct

from streamflow.atomic import StrPath
from streamflow.errors import ConfigError
from streamflow.flow import CancelToken
from streamflow.jobs.budget import JobBudget
from streamflow.jobs.executors.batch_api.tracker import (
    UNCONFIRMED,
    Batch,
    BatchNote,
    BatchOutcome,
    BatchTracker,
    LostBatchError,
    read_note,
)
from streamflow.jobs.files import JobFiles
from streamflow.jobs.journal.opening import reopen_journal
from streamflow.jobs.journal.writer import Journal, JournalThread
from streamflow.jobs.options import JobOptions
from streamflow.llm.errors import ProviderError
from streamflow.llm.model import ManagedModel, Model
from streamflow.providers.batches import BatchService, service_for
from streamflow.providers.factory import VENDORS, get_model
from streamflow.providers.retry import RetryingModel

_SHORTEST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.02, 10.0


class Cancelled(Struct, frozen=True):
    """A batch that is no longer out. `answered` of its `requests` have replies, which the job's next run uses."""

    name: str
    requests: int
    answered: int


async def cancel_batches(
    output: StrPath,
    model: str | Model | None = None,
    *,
    journal: StrPath | None = None,
    forget: Collection[str] = (),
    **options: Any,
) -> list[Cancelled]:
    """Cancel the batches of the job that writes `output`, which must not be running, and wait for them to end.

    `model` is by default the job's, and `options` are the fields of `ModelOptions`. If `forget` names batches, those
    are given up without asking the provider, and the others are left running. This can be interrupted and repeated.
    """
    files = JobFiles.of(output, journal)
    async with JournalThread() as work:
        opened, note = await work(_open, files, work)
        names = [forget] if isinstance(forget, str) else list(forget)
        if unknown := set(names) - {batch.name for batch in note.sent}:
            raise ConfigError(f"this job has no batch named {min(unknown)}")
        if not note.sent:
            return []
        sender = get_model(model, **options) if model else _own_model(opened, note, options)
        assert isinstance(sender, RetryingModel)
        service = service_for(sender.endpoints, sender.options.timeout)
        if service.codec.path != note.path:
            raise ConfigError(f"the batches were sent to {note.path}: give the same --api as the job had")
        # With any cap, each batch's cost is settled against what was reserved for it.
        budget = JobBudget(JobOptions(budget=float("inf")), opened.spend, CancelToken(), opened.commit)
        tracker = BatchTracker(opened, budget, service)
        await tracker.attach()
        if names:
            return [await _forget(tracker, batch) for batch in tracker.note.sent if batch.name in names]
        async with service:
            return await _cancel_all(tracker, service)


def _open(files: JobFiles, work: JournalThread) -> tuple[Journal, BatchNote]:
    journal = reopen_journal(files, work)
    return journal, read_note(journal.store) or BatchNote(0, "", "")


def _own_model(journal: Journal, note: BatchNote, options: dict[str, Any]) -> ManagedModel:
    # The URL is not taken from the journal, which would let a file say where a key goes.
    if not options.get("base_url") and all(note.url != vendor.url for vendor in VENDORS.values()):
        raise ConfigError(f"the batches were sent to {note.url}: give the job's --base-url")
    api: Any = options.get("api") or note.path.removesuffix("/completions")
    return get_model(journal.note.settings[-1]["model"], **options | {"api": api})


async def _forget(tracker: BatchTracker, batch: Batch) -> Cancelled:
    await tracker.close(batch, BatchOutcome(unpriced=batch.rows), tidy=False)
    return Cancelled(batch.name, batch.rows, 0)


async def _cancel_all(tracker: BatchTracker, service: BatchService) -> list[Cancelled]:
    """A batch that cannot be found keeps no other running: its error is raised last."""
    cancelled: list[Cancelled] = []
    lost: dict[str, LostBatchError] = {}
    began = time.monotonic()

    async def stop(batch: Batch) -> None:
        if (status := await tracker.look(batch)) is None:
            if batch.state != UNCONFIRMED:
                raise LostBatchError(
                    f"the batch {batch.name} was never confirmed, and cannot be told from other jobs' batches until it "
                    "ends, so it was left running. Run the job again to collect it"
                )
        elif status.ended:
            ending = await tracker.collect(batch, status)
            await tracker.close(batch, ending)
            cancelled.append(Cancelled(batch.name, batch.rows, ending.answered))
        elif not status.cancelled:
            try:
                await service.cancel(status.id)
            except ProviderError as error:
                if error.status not in (400, 409):  # it is ending by itself
                    raise

    while remaining := [batch for batch in tracker.note.sent if batch.tag not in lost]:
        await asyncio.sleep(min(max((time.monotonic() - began) / 5, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS))
        for batch in remaining:
            try:
                await tracker.retrying(partial(stop, batch))
            except LostBatchError as error:
                lost[batch.tag] = error
    if lost:
        raise next(iter(lost.values()))
    return cancelled
