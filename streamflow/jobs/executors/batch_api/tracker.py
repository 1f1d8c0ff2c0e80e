"""The batches that are out: their submission, their results and their cost, kept in step with the journal.

The note that lists them is committed together with the job's spend, so a batch is counted exactly once. A request's id
in a batch names the saved call that its result becomes, so results can be collected while no row is running.
"""

import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from math import inf
from typing import IO, TypeVar

from msgspec import Struct

from streamflow.errors import Disposition, JobStoppedError, StreamflowError
from streamflow.flow.limiters import Backoff, with_retries
from streamflow.jobs.budget import JobBudget
from streamflow.jobs.executors.batch_api.format1 import store_results
from streamflow.jobs.journal.store import JournalReader
from streamflow.jobs.journal.writer import Journal
from streamflow.llm.errors import ProviderError, StalledError
from streamflow.llm.replay import TRANSIENT
from streamflow.llm.saved_calls import KEY_BYTES, Awaited, BatchResult, stored
from streamflow.llm.usage import Usage
from streamflow.providers.batches import BatchService, Upload, saved_result
from streamflow.providers.prices import Price
from streamflow.wire.batches import Result, Status
from streamflow.wire.errors import incomplete

T = TypeVar("T")

UNCONFIRMED, DOWNLOADING = "unconfirmed", "downloading"
_UNVERIFIED = "unconfirmed until it ends"
_NOTE = "batches"
_LOG_BYTES = 7  # with a tag and a key, in hex, that fills the 64 characters that an id may have
_ADDRESS_BYTES = _LOG_BYTES + KEY_BYTES
_APPEAR_SECONDS = 60.0  # a submission that was cut off may still be on its way into the service's list
_POLL_SECONDS = (0.02, 60.0)
_BACKOFF = Backoff(0.1, 60.0)
_FIRST_CONNECTS = 3
_QUEUE_FULL = "token_limit_exceeded"


class LostBatchError(JobStoppedError):
    """A batch may have been bought, and cannot be found. Its rows are not submitted again until it is forgotten."""

    code = "lost_batch"


class Batch(Struct):
    """`sent_at` is None while nothing can have been bought, and `id` is None until the service has confirmed it.

    `rows` counts its requests. `format` is that of the journal that it was sent from.
    """

    tag: str
    rows: int
    reserved: float
    price: Price | None
    sent_at: float | None = None
    file: str | None = None
    id: str | None = None
    state: str = "uploading"
    done: int = 0
    format: int = 1

    @property
    def name(self) -> str:
        return self.id or self.tag

    @property
    def poll_seconds(self) -> float:
        """The wait before the next look, which grows with its age."""
        return min(max((time.time() - (self.sent_at or 0.0)) / 5, _POLL_SECONDS[0]), _POLL_SECONDS[1])

    def custom_id(self, log: int, key: bytes) -> str:
        return f"{self.tag}-{_address(log, key).hex()}"

    def add(self, cost: float) -> None:
        self.rows += 1
        self.reserved += cost


class BatchNote(Struct):
    """The batches were sent to `url`, with the job's settings number `settings`, in the format of the API `path`.

    `has_format1_rows` says that the table which 0.1.0 kept its unfinished rows in still counts.
    """

    settings: int
    path: str
    url: str
    open: list[Batch] = []
    has_format1_rows: bool = True

    @property
    def sent(self) -> list[Batch]:
        return [batch for batch in self.open if batch.sent_at is not None]

    def __str__(self) -> str:
        count, rows = len(self.sent), sum(batch.rows for batch in self.sent)
        return f"{count} batch{'es' * (count > 1)} of {rows:,} request{'s' * (rows > 1)}"


class BatchOutcome(Struct):
    """What a batch came to. `problem` is a reason to stop the job, and `unpriced` replies reported no cost."""

    answered: int = 0
    unpriced: int = 0
    usage: Usage = Usage()
    problem: StreamflowError | None = None
    queue_was_full: bool = False


def read_note(journal: JournalReader) -> BatchNote | None:
    return journal.note(_NOTE, BatchNote)


class BatchTracker:
    """A kill or a cancellation in any of its methods loses nothing. `closed` numbers the tags that it has closed."""

    def __init__(self, journal: Journal, budget: JobBudget, service: BatchService) -> None:
        self._journal, self._budget, self._service = journal, budget, service
        self.note = BatchNote(len(journal.note.settings), service.codec.path, service.label)
        self.closed: dict[str, int] = {}
        self._lines: dict[str, bytearray] = {}  # the calls in each batch that this run has made

    async def attach(self, *, keeps_format1_rows: bool = True) -> None:
        """Take over the batches that earlier runs left. The job must have begun."""
        old = await self._journal.work(read_note, self._journal.store)
        self.note.has_format1_rows = keeps_format1_rows and old is not None and old.has_format1_rows
        for batch in old.open if old else ():
            self._budget.reclaim_batch(batch.reserved)
            if batch.sent_at is None:
                self._budget.settle_batch(batch.reserved, 0.0)
            else:
                batch.state = batch.state if batch.id else UNCONFIRMED
                self.note.open.append(batch)
        await self._save()

    def put(self, batch: Batch, log: int, key: bytes, cost: float) -> None:
        """Add a request to a batch that is being filled. Until the batch is sent, the saved call means nothing."""
        batch.add(cost)
        self._lines.setdefault(batch.tag, bytearray()).extend(_address(log, key))
        self._journal.save_call(log, key, stored(Awaited(batch.tag)))

    async def submit(self, batch: Batch, file: IO[bytes], size: int) -> None:
        """After a `ProviderError` nothing was bought. If it is not known whether the service took it, it has no id."""

        async def committing(uploaded: str | None) -> None:
            batch.sent_at, batch.file = time.time(), uploaded
            self._journal.mark_unfinished()
            await self._save()

        self._budget.hold_batch(batch.reserved)
        self.note.open.append(batch)
        self._journal.write_note(_NOTE, self.note)
        try:
            status = await self._service.submit(Upload(batch.tag, file, size, committing))
        except ProviderError as error:
            # After any other server error, or with no reply, the batch may exist all the same.
            turned_away = error.code == "connect" or error.status == 529 or 300 <= (error.status or 0) < 500
            if batch.sent_at is None or turned_away:
                await self.close(batch, BatchOutcome())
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
            what = f"the provider does not know the batch {batch.id}"
            raise _lost(batch, what, "check the key and the URL") from None
        batch.state, batch.done = status.state, status.done
        return status

    async def collect(self, batch: Batch, status: Status) -> BatchOutcome:
        """Save the results of a batch that has ended. Until it is closed, this can be done again."""
        ending, batch.state = BatchOutcome(), DOWNLOADING
        self._journal.write_note(_NOTE, self.note)  # committed no later than its first result
        try:
            await self._download(batch, status, ending)
        except ProviderError as error:
            if error.status != 404:
                raise
            raise _lost(batch, f"the results of {batch.id} are gone", "look for them at the provider") from None
        if any(fault.code == _QUEUE_FULL for fault in status.faults):
            ending.queue_was_full = True
        elif status.faults:
            await self._assign_faults(batch, status, ending)
        return ending

    async def close(self, batch: Batch, ending: BatchOutcome, *, tidy: bool = True) -> None:
        """Count what a batch cost. A reply of unknown cost is charged its share of the worst."""
        spent = (ending.usage.cost_usd or 0.0) + batch.reserved * ending.unpriced / batch.rows
        self._budget.settle_batch(batch.reserved, spent)
        self._budget.record(ending.usage)
        self.note.open.remove(batch)
        self.closed[batch.tag] = len(self.closed)
        self._lines.pop(batch.tag, None)
        await self._save()
        if tidy and batch.file is not None:
            with suppress(ProviderError):  # it expires by itself
                await self._service.discard(batch.file)

    async def retrying(self, attempt: Callable[[], Awaitable[T]]) -> T:
        """Repeat `attempt` through throttling and outages, until the stall timeout after its first failure."""
        deadline, patience = inf, self._budget.stall_timeout

        def delay(error: Exception, failures: int) -> float | None:
            nonlocal deadline
            if not (isinstance(error, ProviderError) and error.disposition in TRANSIENT):
                return None
            deadline = min(deadline, time.monotonic() + patience)
            if failures >= _FIRST_CONNECTS and not self._service.answered:
                why = f"{error}. It has never answered: check the URL, and that the server is running"
                raise JobStoppedError(why, code="unreachable") from None
            if (left := deadline - time.monotonic()) <= 0:
                why = f"the batch service has failed for {patience:g} s (--stall-timeout allows more): {error}"
                raise StalledError(why) from None
            return min(max(_BACKOFF.delay(failures), error.retry_after or 0.0), left)

        return await with_retries(attempt, delay)

    async def _download(self, batch: Batch, status: Status, ending: BatchOutcome) -> None:
        seen: set[str] = set()
        never_ran = 0
        async with aclosing(self._service.results(status)) as blocks:
            async for lines in blocks:
                results = []
                for custom_id, result in lines:
                    tag, _, address = custom_id.partition("-")
                    if tag == batch.tag and address not in seen:
                        seen.add(address)
                        never_ran += result is None
                        results += [] if result is None else [(address, result)]
                await self._keep(batch, results, ending)
        # Where only the requests that ran are promised, the lines of the others must not stand in for them.
        if (found := len(seen) - (never_ran if status.promised < status.total else 0)) < status.promised:
            raise incomplete(f"the results of {batch.id} hold {found:,} of {status.promised:,} lines", None)

    async def _keep(self, batch: Batch, results: list[tuple[str, Result]], ending: BatchOutcome) -> None:
        """Count results, and save those that are about their rows. One that is about the job is not kept."""
        kept: list[tuple[str, BatchResult]] = []
        for address, result in results:
            saved, error = saved_result(result, self._service.codec, batch.price)
            if error is not None and error.disposition is Disposition.STOP_JOB:
                ending.problem = error
                continue
            kept.append((address, saved))
            ending.usage += saved.usage
            if result.status == 200:
                ending.answered += 1
                ending.unpriced += saved.usage is None or saved.usage.cost_usd is None
        if batch.format == 1:
            await self._journal.work(store_results, self._journal.store.db, [(int(row), each) for row, each in kept])
            return
        for address, saved in kept:
            call = bytes.fromhex(address)
            self._journal.save_call(int.from_bytes(call[:_LOG_BYTES]), call[_LOG_BYTES:], stored(saved))
        await self._journal.keep_up()

    async def _assign_faults(self, batch: Batch, status: Status, ending: BatchOutcome) -> None:
        """The whole file was refused. Requests that are named for it fail, and the others will be sent again.

        If an earlier run sent it, all are sent again, and this run then learns which request is on which line.
        """
        lines = self._lines.get(batch.tag, b"")
        named = {fault.line: fault.result for fault in status.faults if fault.line and fault.line <= batch.rows}
        at = {line: lines[(line - 1) * _ADDRESS_BYTES : line * _ADDRESS_BYTES].hex() for line in named}
        await self._keep(batch, [(at[line], result) for line, result in named.items() if at[line]], ending)
        if not named:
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
        self._journal.write_note(_NOTE, self.note)
        await self._journal.commit()


def _address(log: int, key: bytes) -> bytes:
    return log.to_bytes(_LOG_BYTES) + key


def _lost(batch: Batch, what: str, advice: str) -> LostBatchError:
    return LostBatchError(
        f"{what}. Its rows were not sent again, since they may be paid for: {advice}, and to give it up, run "
        f"`streamflow cancel OUT --forget {batch.name}`"
    )
