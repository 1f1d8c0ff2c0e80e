"""The journal as the event loop sees it: outcomes gather in memory and are committed in groups, from one thread."""

import asyncio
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
from streamflow.jobs.journal.schema import JobNote, Problem, Status, encode_answer
from streamflow.jobs.journal.store import Group, Store
from streamflow.jobs.rows import Outcome, Reason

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

    Every row with an index below `frontier` has ended and is committed, so the output may grow up to there.
    """

    def __init__(self, store: Store, work: Worker, note: JobNote, spend: Spend, last_answer: int) -> None:
        self.store, self.work, self.note, self.spend = store, work, note, spend
        self.pending: dict[int, Answer | None] = {}  # in input order, each with the answer that awaits a verdict
        self.horizon = 0  # the index after the last row that was scheduled or found finished
        self.frontier = 0
        self.holds_output = False  # while set, the frontier stays where it is
        self.advanced = asyncio.Event()
        self._last_answer = last_answer
        self._group = Group()
        self._dirty = asyncio.Event()
        self._turn = asyncio.Lock()
        self._commits = 0
        self._busy_since: float | None = None

    def expect(self, index: int, answer: Answer | None) -> None:
        """Make a row pending. Rows that were found finished join the output at the commit that this brings on."""
        self.pending[index] = answer
        self.horizon = index + 1
        self._dirty.set()

    def keep(self, outcome: Outcome) -> Outcome:
        """Save a new answer that still awaits its verdict. Returns the outcome, failed if it cannot be saved."""
        if outcome.row.state is not None:
            return outcome
        try:
            body = outcome.encoded if outcome.record is None else encode_answer(outcome.record)
        except UNENCODABLE as error:
            return unwritable(outcome, error)
        if body is None:
            return outcome
        answer = self._append(body)
        self.pending[outcome.row.index] = (answer, body)
        self._place(outcome, Status.ANSWERED, answer, None, None)
        return outcome

    def settle(self, outcome: Outcome) -> Outcome:
        """Save how a row ended. Returns the outcome, failed if its record cannot be saved."""
        try:
            answer, body = self.pending[outcome.row.index] or (None, None)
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
            return self.settle(outcome.failed(RecordError("a stage accepted the row without a record")))
        else:
            result = answer if final == body else self._append(final)
            self._place(outcome, Status.ACCEPTED, answer or result, result, None)
        del self.pending[outcome.row.index]
        return outcome

    def write_note(self, name: str, value: Any) -> None:
        """Store `value` as JSON in the next commit."""
        self._group.notes[name] = _encode(value)
        self._dirty.set()

    def notes(self) -> dict[str, bytes]:
        self.note.rows = max(self.note.rows, self.horizon)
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
            frontier = self.frontier if self.holds_output else next(iter(self.pending), self.horizon)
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
            self.frontier = frontier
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
        place = (row.index, row.prompt.line, row.sample, row.key, row.given, int(status), answer, result, problem)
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
