"""The batches that are out: their submission, their results and their cost."""

import tempfile
import time
from collections import deque
from collections.abc import Callable
from contextlib import aclosing, suppress
from pathlib import Path
from typing import IO

from msgspec import Struct
from msgspec.structs import replace

from streamflow.errors import Disposition, StreamflowError
from streamflow.jobs.budget import JobBudget
from streamflow.jobs.errors import JobStoppedError
from streamflow.jobs.executors.batch_api.inbox import Inbox
from streamflow.jobs.executors.batch_api.saved import CHUNK, NOTE, Batch, BatchNote, Entry, Table, read_note
from streamflow.jobs.journal.writer import Journal
from streamflow.llm.errors import ProviderError
from streamflow.llm.model import Request
from streamflow.llm.usage import Usage
from streamflow.providers.batches import BatchService, Upload
from streamflow.providers.prices import BATCH_SHARE, Price
from streamflow.wire.batches import Result, Status
from streamflow.wire.errors import incomplete

UNCONFIRMED = "unconfirmed"
_UNVERIFIED = "unconfirmed until it ends"
_APPEAR_SECONDS = 60.0  # a submission that was cut off may still be on its way into the service's list
_QUEUE_FULL = "token_limit_exceeded"
_ANY_REQUEST = Request(())


class LostBatchError(JobStoppedError):
    """A batch may have been bought, and cannot be found. Its rows are not submitted again until it is forgotten."""

    code = "lost_batch"


class Ending(Struct):
    """What a batch came to. `problem` is a reason to stop the job, and `unpriced` replies reported no cost."""

    answered: int = 0
    unpriced: int = 0
    usage: Usage = Usage()
    problem: StreamflowError | None = None
    queue_was_full: bool = False


def at_batch_price(usage: Usage | None, price: Price | None) -> Usage | None:
    if usage is None or usage.cost_usd is not None or price is None or (cost := price.cost(usage)) is None:
        return usage
    return replace(usage, cost_usd=cost * BATCH_SHARE)


class Outstanding:
    """Keeps the note, the table and the budget in step, so that a kill or a cancellation anywhere loses nothing.

    When a batch closes, `released` gets the ids of the rows that are ready, and of those that must be sent again.
    """

    def __init__(
        self,
        journal: Journal,
        budget: JobBudget,
        service: BatchService,
        folder: Path,
        released: Callable[[list[int], list[int]], None] = lambda ready, waiting: None,
    ) -> None:
        self._journal, self._budget, self._service, self._released = journal, budget, service, released
        self._folder = folder
        self.table = Table(journal.store.db)
        self.note = BatchNote(len(journal.note.settings), service.codec.path, service.label)

    async def attach(self) -> None:
        """Take over what earlier runs left. The job must have begun."""
        journal, budget = self._journal, self._budget
        old = await journal.work(read_note, journal.store)
        if old is not None:
            for batch in old.open:
                budget.reclaim_batch(batch.reserved)
                if batch not in old.sent:
                    budget.settle_batch(batch.reserved, 0.0)
            self.note.open = old.sent
            for batch in old.sent:
                batch.state = batch.state if batch.id else UNCONFIRMED
            # Until the table has been emptied, the note must go on saying whose rows are in it.
            journal.write_note(NOTE, replace(old, open=old.sent))
        afresh = old is None or (old.settings, old.path) != (self.note.settings, self.note.path)
        await journal.work(lambda: self.table.prepare([batch.tag for batch in self.note.open], afresh=afresh))
        await self._save()

    async def submit(self, batch: Batch, file: IO[bytes], size: int) -> None:
        """Send a batch whose rows are in the table. After a `ProviderError` nothing was bought, and they wait again.

        If it is not known whether the service took the batch, it stays open with no id.
        """

        async def committing(uploaded: str | None) -> None:
            batch.sent_at, batch.file = time.time(), uploaded
            self._journal.mark_unfinished()
            await self._save()

        self._budget.hold_batch(batch.reserved)
        self.note.open.append(batch)
        self._journal.write_note(NOTE, self.note)
        try:
            status = await self._service.submit(Upload(batch.tag, file, size, committing))
        except ProviderError as error:
            if batch.sent_at is None or _was_turned_away(error):
                await self.close(batch, Ending())
                raise
            batch.state = UNCONFIRMED
        else:
            batch.id, batch.state = status.id, status.state
            await self._save()

    async def look(self, batch: Batch) -> Status | None:
        """Ask how a batch stands. Returns None while it has not been identified."""
        if batch.id is None and not await self._identify(batch):
            return None
        try:
            status = await self._service.status(batch.name)
        except ProviderError as error:
            if error.status != 404:
                raise
            raise _lost(
                batch, f"the provider does not know the batch {batch.id}", "check the key and the URL"
            ) from None
        batch.state, batch.done = status.state, status.done
        return status

    async def collect(self, batch: Batch, status: Status) -> Ending:
        """Save the results of a batch that has ended. Until it is closed, this can be done again."""
        ending, work = Ending(), self._journal.work
        batch.state = "downloading"
        with await self.scratch_file() as file:
            inbox = Inbox(file)
            try:
                await self._download(batch, status, inbox, ending)
            except ProviderError as error:
                if error.status != 404:
                    raise
                raise _lost(batch, f"the results of {batch.id} are gone", "look for them at the provider") from None
            chunks = inbox.in_order()
            while chunk := await work(next, chunks, None):
                await work(self.table.store, batch.tag, chunk)
        if status.faults:
            await self._assign_faults(batch, status, ending)
        return ending

    async def load(self, ids: deque[int], most: int = CHUNK) -> list[Entry]:
        """Take up to `most` of `ids` from the front, or fewer if their rows are large, and give their entries."""
        taken = [ids.popleft() for _ in range(min(most, len(ids)))]
        entries = await self._journal.work(self.table.load, taken)
        ids.extendleft(reversed(sorted(taken)[len(entries) :]))
        return entries

    async def scratch_file(self) -> IO[bytes]:
        """A file with no name, beside the journal, since the system's own folder may be in memory."""
        return await self._journal.work(lambda: tempfile.TemporaryFile(dir=self._folder))

    async def close(self, batch: Batch, ending: Ending) -> None:
        """Count what a batch cost and let go of its rows. A reply of unknown cost is charged its share of the worst."""
        spent = (ending.usage.cost_usd or 0.0) + batch.reserved * ending.unpriced / batch.rows
        self._budget.settle_batch(batch.reserved, spent)
        self._budget.record(ending.usage)
        self.note.open.remove(batch)
        await self._save()
        self._released(*await self._journal.work(self.table.release, batch.tag))
        if batch.file is not None:
            with suppress(ProviderError):  # it expires by itself
                await self._service.discard(batch.file)

    async def _download(self, batch: Batch, status: Status, inbox: Inbox, ending: Ending) -> None:
        seen: set[int] = set()
        never_ran = 0
        async with aclosing(self._service.results(status)) as blocks:
            async for lines in blocks:
                kept = []
                for custom_id, result in lines:
                    tag, _, number = custom_id.partition("-")
                    if tag == batch.tag and number.isdecimal() and (row := int(number)) not in seen:
                        seen.add(row)
                        never_ran += result is None
                        if result is not None and self._count(result, batch.price, ending):
                            kept.append((row, result))
                await self._journal.work(inbox.add, kept)
        # Where only the requests that ran are promised, the lines of the others must not stand in for them.
        if (found := len(seen) - (never_ran if status.promised < status.total else 0)) < status.promised:
            raise incomplete(f"the results of {batch.id} hold {found:,} of {status.promised:,} lines", None)

    def _count(self, result: Result, price: Price | None, ending: Ending) -> bool:
        """Add a result to `ending`, and say whether it is about its row. One that is about the job is not kept."""
        try:
            usage = result.read(self._service.codec, _ANY_REQUEST).usage
        except ProviderError as error:
            if error.disposition is Disposition.STOP_JOB:
                ending.problem = error
                return False
            usage = error.usage
        ending.usage += (usage := at_batch_price(usage, price))
        if result.status == 200:
            ending.answered += 1
            ending.unpriced += usage is None or usage.cost_usd is None
        return True

    async def _assign_faults(self, batch: Batch, status: Status, ending: Ending) -> None:
        """The whole file was refused. Rows that are named for it fail, and the others will be sent again."""
        if any(fault.code == _QUEUE_FULL for fault in status.faults):
            ending.queue_was_full = True
            return
        faults = {fault.line: fault.result for fault in status.faults if fault.line is not None}
        ids = await self._journal.work(self.table.at_lines, batch.tag, list(faults))
        kept = [(row, faults[line]) for line, row in ids.items() if self._count(faults[line], None, ending)]
        await self._journal.work(self.table.store, batch.tag, kept)
        if not ids:
            why = status.faults[0].message or status.faults[0].code or "no reason given"
            ending.problem = JobStoppedError(f"the provider refused the batch {batch.id}: {why}", code="batch_failed")

    async def _identify(self, batch: Batch) -> bool:
        assert batch.sent_at is not None
        batch.id, alike = await self._service.find(batch.tag, batch.rows, batch.sent_at, batch.file)
        if batch.id is not None:
            await self._save()
            return True
        known = {other.id for other in self.note.open}
        batch.state = UNCONFIRMED if known.issuperset(alike) else _UNVERIFIED
        if batch.state == UNCONFIRMED and time.time() - batch.sent_at >= _APPEAR_SECONDS:
            when = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(batch.sent_at))
            what = f"a batch of {batch.rows:,} sent at {when} was never confirmed, and is not in the provider's list"
            raise _lost(batch, what, "check that the provider's console does not show it")
        return False

    async def _save(self) -> None:
        self._journal.write_note(NOTE, self.note)
        await self._journal.commit()


def _was_turned_away(error: ProviderError) -> bool:
    # After any other server error, or with no reply, the batch may exist all the same.
    return error.code == "connect" or error.status == 529 or 300 <= (error.status or 0) < 500


def _lost(batch: Batch, what: str, advice: str) -> LostBatchError:
    return LostBatchError(
        f"{what}. Its rows were not sent again, since they may be paid for: {advice}, and to give it up, run "
        f"`streamflow cancel OUT --forget {batch.name}`"
    )
