"""The journal as the event loop sees it: outcomes gather in memory and are committed in groups, from one thread."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable
from concurrent.futures import Executor
from time import monotonic
from typing import Any, TypeVar

import msgspec
from msgspec import Raw, Struct

from streamflow.errors import ConflictError
from streamflow.jobs.budget import Spend
from streamflow.jobs.errors import JobStoppedError, RecordError
from streamflow.jobs.journal.matching import Matcher
from streamflow.jobs.journal.resume import Plan
from streamflow.jobs.journal.schema import LINE_END, Problem, Shard, Status, encode_answer
from streamflow.jobs.journal.store import Group, Store
from streamflow.jobs.rows import Outcome, Reason, Row

T = TypeVar("T")

_GATHER_SECONDS = 0.04
_LAG_SECONDS = 0.06  # with the gathering, the 100 ms within which an outcome is promised to be safe
UNENCODABLE = (TypeError, ValueError, RecursionError, msgspec.EncodeError)

_encode = msgspec.json.Encoder().encode

Answer = tuple[int, bytes]
"""An answer's id in the journal, and its body."""


class Worker(Struct, frozen=True):
    """The one thread that does a job's file work, in the order asked."""

    executor: Executor

    async def __call__(self, function: Callable[..., T], *args: Any) -> T:
        """A call that has been asked for is made, even if its caller is cancelled."""
        work = asyncio.wrap_future(self.executor.submit(function, *args))
        try:
            return await asyncio.shield(work)
        except (OSError, sqlite3.Error) as error:
            if type(error) is sqlite3.DatabaseError:
                raise ConflictError(f"the journal is damaged ({error}); restore a copy, or move it away") from error
            raise JobStoppedError(f"the job's files cannot be written: {error}", code="storage") from error
        finally:
            work.add_done_callback(lambda done: done.cancelled() or done.exception())


class Journal:
    """Tracks the rows that are under way, and commits what becomes of them.

    Every row with an index below `committed_upto` has ended and is committed, so the output may grow up to there.
    """

    def __init__(self, store: Store, work: Worker, plan: Plan, spend: Spend, *, by_metadata: bool = False) -> None:
        """It blocks. `by_metadata` says that a row with other columns is another row."""
        self.store, self.work, self.plan, self.note, self.spend = store, work, plan, plan.note, spend
        self.matcher = Matcher(store.db, by_metadata)
        self.begun = False
        self.committed_upto = 0
        self.line_end = LINE_END
        self.advanced = asyncio.Event()
        self._pending: dict[int, Answer | None] = {}  # in input order, each with the answer that awaits a verdict
        self._offered: dict[int, Answer] = {}  # the saved answers of rows that are about to be pending
        self._scheduled_upto = 0  # the index after the last row that was scheduled or found finished
        self._holds_output = self.note.settings[-1].get("shard") is not None  # each line will name the whole input
        self._last_answer = store.last_answer()
        self._group = Group()
        self._dirty = asyncio.Event()
        self._turn = asyncio.Lock()
        self._commits = 0
        self._busy_since: float | None = None

    @property
    def job_id(self) -> str:
        return self.note.job_id

    @property
    def pending(self) -> int:
        """How many rows were scheduled and have no outcome yet."""
        return len(self._pending)

    async def begin(self, source: str, logger: logging.Logger) -> None:
        """Make the journal's first change, once the input named `source` has yielded a row."""
        self.note.source, plan = source, self.plan
        notes = self.notes()
        await self.work(lambda: self.store.begin(notes, afresh=plan.afresh, revalidate=plan.revalidate))
        self.begun = True
        if plan.code_changed:
            logger.warning("the tools, hooks, pipeline or validators have changed; finished rows stay as they are")

    def rejudge_edited_rows(self) -> None:
        """Say that validators will see the rows, so a saved answer whose columns were edited goes to them again."""
        self.matcher.rejudge_edited_rows()

    def offer(self, index: int, answer: Answer) -> None:
        """Tell of the saved answer of a row that is about to be scheduled."""
        self._offered[index] = answer

    def mark_pending(self, row: Row) -> None:
        """Make a row pending. Rows that were found finished join the output at the commit that this brings on."""
        self._pending[row.index] = self._offered.pop(row.index, None)
        self._scheduled_upto = row.index + 1
        self._dirty.set()

    def mark_finished(self, upto: int) -> None:
        """Pass over rows that earlier runs finished, up to this index."""
        self._scheduled_upto = upto

    def mark_input_ended(self, rows: int, shard: Shard | None) -> None:
        self.note.rows = self._scheduled_upto = rows
        if shard is not None:
            self.line_end, self._holds_output = shard.ending, False

    def mark_unfinished(self) -> None:
        """Say that the job has work out, though no row has changed yet."""
        self.note.finished = False

    def note_served_model(self, model: str) -> str | None:
        """Remember which model the provider serves. Returns the one that earlier rows came from, if it is another."""
        earlier, self.note.served_model = self.note.served_model, model
        return None if earlier == model else earlier

    async def shelve_unscheduled(self) -> None:
        """Set aside the saved rows after the last scheduled one, which are no part of this dataset."""
        await self.work(self.matcher.shelve, self._scheduled_upto)

    async def expect_output(self, digest: str) -> None:
        """Commit the digest of an output that is about to replace the old one, so that a kill leaves either known."""
        self.note.outputs.append(digest)
        await self.commit()

    async def finish(self) -> None:
        """Commit that the output is in place."""
        self.note.outputs = self.note.outputs[-1:]
        self.note.finished, self.note.revalidating = True, False
        await self.commit()

    def save_answer(self, outcome: Outcome) -> Outcome:
        """Save a new answer that still awaits its verdict. Returns the outcome, failed if it cannot be saved."""
        if outcome.row.saved_record is not None:
            return outcome
        try:
            body = outcome.encoded if outcome.record is None else encode_answer(outcome.record)
        except UNENCODABLE as error:
            return unwritable(outcome, error)
        if body is None:
            return outcome
        answer = self._append(body)
        self._pending[outcome.row.index] = (answer, body)
        self._place(outcome, Status.ANSWERED, answer, None, None)
        return outcome

    def save_outcome(self, outcome: Outcome) -> Outcome:
        """Save how a row ended. Returns the outcome, failed if its record cannot be saved."""
        try:
            answer, body = self._pending[outcome.row.index] or (None, None)
        except KeyError:
            raise JobStoppedError(f"row {outcome.row.index} reached the output twice, or was never scheduled") from None
        try:
            final = outcome.encoded if outcome.record is None else encode_answer(outcome.record)
        except UNENCODABLE as error:
            outcome, final = unwritable(outcome, error), None
        if outcome.status != "accepted":
            if answer is None and final is not None:
                answer = self._append(final)
            status = Status.FAILED if outcome.status == "failed" else Status.REJECTED
            self._place(outcome, status, answer, None, self._problem(outcome))
        elif final is None:
            return self.save_outcome(outcome.failed(RecordError("a stage accepted the row without a record")))
        else:
            result = answer if final == body else self._append(final)
            self._place(outcome, Status.ACCEPTED, answer or result, result, None)
        del self._pending[outcome.row.index]
        return outcome

    def write_note(self, name: str, value: Any) -> None:
        """Store `value` as JSON in the next commit."""
        self._group.notes[name] = _encode(value)
        self._dirty.set()

    def notes(self) -> dict[str, bytes]:
        self.note.rows = max(self.note.rows, self._scheduled_upto)
        return {"job": _encode(self.note), "spend": _encode(self.spend)}

    @property
    def lagging(self) -> bool:
        return self._busy_since is not None and monotonic() - self._busy_since > _LAG_SECONDS

    async def commit(self) -> None:
        """Return once all that was saved before this call is on disk. Calls that wait together share one commit."""
        begun = self._commits
        async with self._turn:
            if self._commits > begun:
                return
            self._commits += 1
            self._dirty.clear()
            group, self._group = self._group, Group()
            group.notes |= self.notes()
            committed_upto = (
                self.committed_upto if self._holds_output else next(iter(self._pending), self._scheduled_upto)
            )
            self._busy_since = monotonic()
            try:
                await self.work(self.store.commit, group)
            except BaseException:
                # Writing a group again does no harm, so it stays for the next try.
                self._group = group.followed_by(self._group)
                self._commits -= 1
                raise
            finally:
                self._busy_since = None
            self.committed_upto = committed_upto
            self.advanced.set()

    async def keep_committing(self) -> None:
        while True:
            await self._dirty.wait()
            due = monotonic() + _GATHER_SECONDS
            await self.commit()
            await asyncio.sleep(due - monotonic())

    async def keep_up(self) -> None:
        """Wait for the commit that is under way."""
        async with self._turn:
            pass

    def _append(self, body: bytes) -> int:
        self._last_answer += 1
        self._group.answers.append((self._last_answer, len(self.note.settings) - 1, body))
        return self._last_answer

    def _place(
        self, outcome: Outcome, status: Status, answer: int | None, result: int | None, problem: bytes | None
    ) -> None:
        row = outcome.row
        place = (
            row.index,
            row.prompt.line,
            row.sample,
            row.key,
            row.metadata_json,
            int(status),
            answer,
            result,
            problem,
        )
        self._group.places[row.index] = place
        self.note.finished = False
        self._dirty.set()

    def _problem(self, outcome: Outcome) -> bytes:
        prompt, record, reason = outcome.row.prompt, outcome.record, Reason.of(outcome.error)
        # The line is added when the error is shown, since an edit of the input can move the row.
        reason = msgspec.structs.replace(reason, message=reason.message.removeprefix(f"{prompt.place}: "))
        asked = prompt.turns[0] if len(prompt.turns) == 1 else prompt.turns or None
        metadata = record.metadata if record else {"usage": outcome.usage} if outcome.usage else {}
        metadata = {name: value for name, value in metadata.items() if name not in ("index", "input")}
        try:
            details = Raw(_encode(record.messages if record else outcome.transcript)), Raw(_encode(metadata))
        except UNENCODABLE:
            details = Raw(b"[]"), Raw(b"{}")
        return _encode(Problem(reason, asked, *details, None if prompt.source == self.note.source else prompt.source))


def unwritable(outcome: Outcome, error: Exception) -> Outcome:
    problem = RecordError(f"the record cannot be written as JSON: {error}")
    transcript = outcome.record.messages if outcome.record else ()
    return Outcome(outcome.row, "failed", None, problem, outcome.usage, transcript)
