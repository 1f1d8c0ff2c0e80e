"""The journal as the event loop sees it: calls and outcomes gather in memory, and one thread commits them in groups."""

import asyncio
import logging
import sqlite3
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from time import monotonic
from typing import Any, Self, TypeVar

import msgspec
from msgspec.structs import replace

from streamflow.errors import ConflictError, JobStoppedError
from streamflow.jobs.budget import Spend
from streamflow.jobs.inputs.opening import Columns
from streamflow.jobs.journal.database import is_damage
from streamflow.jobs.journal.matching import Matcher, placed
from streamflow.jobs.journal.resume import Plan
from streamflow.jobs.journal.schema import (
    NEWLINE,
    UNENCODABLE,
    DamageError,
    Place,
    Shard,
    Status,
    encode_answer,
    encode_problem,
)
from streamflow.jobs.journal.store import Group, Store
from streamflow.jobs.options import JobOptions
from streamflow.jobs.rows import Outcome, Reason, RecordError, Row
from streamflow.llm.messages import Record
from streamflow.masking import mask_json

T = TypeVar("T")

_GATHER_SECONDS = 0.04
_MOST_GATHERED = 3 * 2**20  # bytes of accepted records, past which no row starts until they are committed
_LAG_SECONDS = 0.06  # with the gathering, the 100 ms within which a reply is promised to be safe
_ANSWERED, _ACCEPTED, _REJECTED, _FAILED, _UNJUDGED, _STARTED = map(int, Status)  # sqlite3 binds plain ints fastest

_encode = msgspec.json.Encoder().encode

Saved = tuple[Place, bytes | None]
"""A pending row's place, and its answer if that is the one that awaits a verdict."""


class JournalThread:
    """The one thread that does a job's file work, in the order asked. `damage` is the first that it has met.

    The end of its block closes what is `held`, in that thread.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "streamflow-journal")
        self.held = ExitStack()
        self.damage: BaseException | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        try:
            await self(self.held.close)
        finally:
            self._executor.shutdown(wait=False)

    async def __call__(self, function: Callable[..., T], *args: Any) -> T:
        """A call that has been asked for is made, even if its caller is cancelled."""
        # Not `shield(wrap_future(...))`, which takes one more turn of a busy loop, and so delays each commit.
        work, done = self._executor.submit(function, *args), asyncio.Event()
        work.add_done_callback(partial(_announce, asyncio.get_running_loop(), done))
        await done.wait()
        try:
            return work.result()
        except (OSError, sqlite3.Error, DamageError) as error:
            if is_damage(error):
                self.damage = self.damage or error
                raise ConflictError(f"the journal is damaged ({error})") from error
            raise JobStoppedError(f"the job's files cannot be written: {error}", code="storage") from error


def _announce(loop: asyncio.AbstractEventLoop, done: asyncio.Event, _: object) -> None:
    with suppress(RuntimeError):  # the caller was cancelled, and its loop has closed
        loop.call_soon_threadsafe(done.set)


class Journal:
    """Tracks the rows that are under way, and commits what becomes of them.

    Every row with an index below `committed_upto` has ended and is committed, so the output may grow up to there.
    `masked` counts the rows of this run in whose answers a secret was masked.
    """

    def __init__(
        self,
        store: Store,
        work: JournalThread,
        plan: Plan,
        spend: Spend,
        options: JobOptions,
        *,
        by_metadata: bool = False,
    ) -> None:
        """It blocks. `by_metadata` says that a row with other columns is another row."""
        self.store, self.work, self.plan, self.note, self.spend = store, work, plan, plan.note, spend
        self.options = options
        self.matcher = Matcher(store.db, by_metadata)
        self.begun = False
        self.committed_upto = self.masked = 0
        self.advanced = asyncio.Event()
        self._version = len(self.note.versions) - 1
        self._pending: dict[int, Saved | None] = {}  # in input order
        self._new_logs: dict[int, int] = {}  # of pending rows with nothing else saved, as so many are in a batch job
        self._offered: dict[int, Saved] = {}  # for rows that are about to be pending
        self._scheduled_upto = 0  # the index after the last row that was scheduled or found finished
        self._holds_output = options.shard is not None  # each line will name the whole input
        self._filters = False
        self._last_answer = store.last_answer()
        self._group = Group()
        self._dirty = asyncio.Event()
        self._idle = asyncio.Event()
        self._commits = self._gathered = 0
        self._busy_since: float | None = None

    @property
    def pending(self) -> int:
        """How many rows were scheduled and have no outcome yet."""
        return len(self._pending)

    @property
    def lagging(self) -> bool:
        is_slow = self._busy_since is not None and monotonic() - self._busy_since > _LAG_SECONDS
        return is_slow or self._gathered > _MOST_GATHERED

    async def begin(self, source: str, logger: logging.Logger) -> None:
        """Make the journal's first change, once the input named `source` has yielded a row."""
        note = self.note
        note.source, note.samples, note.filtered_upto = source, self.options.samples, 0 if self._filters else None
        note.shard = note.shard if self._holds_output else None
        notes = self._notes()
        await self.work(lambda: self.store.begin(notes, set_aside=self.plan.afresh))
        self.begun = True
        for notice in self.plan.notices:
            logger.warning("%s", notice)

    # Scheduling

    def offer(self, place: Place, answer: bytes | None) -> None:
        """Tell what is saved of a row that is about to be scheduled."""
        self._offered[place.position] = place, answer

    def mark_pending(self, row: Row) -> None:
        """Make a row pending."""
        self._pending[row.index] = self._offered.pop(row.index, None)
        self._scheduled_upto = row.index + 1

    def mark_finished(self, upto: int, *, commit: bool) -> None:
        """Pass over rows that earlier runs finished, up to this index. They join the output at the next commit."""
        self._scheduled_upto = upto
        if commit:
            self._dirty.set()

    def mark_input_ended(self, rows: int, shard: Shard | None) -> None:
        self.note.rows = self._scheduled_upto = rows
        self.note.shard, self._holds_output = shard, False

    def save_span(self, start: int, stop: int, digest: bytes) -> None:
        """Remember the digest of the prompts that these rows are made of."""
        self._group.spans.append((start, stop, digest))

    # Saving

    def call_log(self, row: Row) -> int:
        """The number under which a pending row's calls are saved. It stays the row's wherever an edit moves it."""
        saved = self._pending[row.index]
        if log := self._new_logs.get(row.index) or (saved and saved[0].calls):
            return log
        log = self.note.call_logs = self.note.call_logs + 1
        if saved is None:
            self._new_logs[row.index] = log
            self._put(self._new_place(row, _STARTED))
        else:
            self._pending[row.index] = (place := replace(saved[0], calls=log)), saved[1]
            self._put(place)
        return log

    def save_call(self, row: Row | int, key: bytes, value: bytes | None) -> None:
        """Save a call of a pending row, or in the log with this number. It replaces any with its key; None deletes."""
        if not isinstance(row, int):
            if row.index not in self._pending:  # a task that has outlived its row
                return
            row = self.call_log(row)
        self._group.calls.append((row, key, value))
        self._dirty.set()

    async def read_calls(self, rows: Sequence[Row | int]) -> list[dict[bytes, bytes]]:
        """All that is saved so far for each of these pending rows or logs."""
        logs = [row if isinstance(row, int) else self.call_log(row) for row in rows]
        if self._group.calls or self._busy_since is not None:
            await self.commit()
        calls = await self.work(self.store.calls, logs)
        return [calls[log] for log in logs]

    def save_answer(self, outcome: Outcome) -> Outcome:
        """Save a new answer that still awaits its verdict. Returns the outcome, failed if it cannot be saved."""
        row = outcome.row
        saved = self._pending[row.index]
        if saved is not None and saved[1] is not None:
            return outcome
        try:
            body = _body(outcome)
        except UNENCODABLE as error:
            return unwritable(outcome, error)
        if body is not None:
            body, parts = _masked(body), None if outcome.parts is None else 0
            place = self._new_place(row, _ANSWERED, self._append(body), None, parts)
            if saved is not None and saved[0].calls:
                place = replace(place, calls=saved[0].calls)
            self._pending[row.index] = place, body
            self._put(place)
        return outcome

    def save_outcome(self, outcome: Outcome) -> Outcome:
        """Save how a row ended. Returns the outcome as it was saved: failed if its records cannot be."""
        row = outcome.row
        try:
            saved = self._pending[row.index]
        except KeyError:
            raise JobStoppedError(f"row {row.index} reached the output twice, or was never scheduled") from None
        if outcome.parts is not None:
            outcome = _reconciled(outcome)
        try:
            plain = _body(outcome)
        except UNENCODABLE as error:
            outcome, plain = unwritable(outcome, error), None
        if plain is None and outcome.status == "accepted":
            outcome = outcome.failed(RecordError("a stage accepted the row without a record"))
        body = plain and _masked(plain)
        if body is not plain or (outcome.record is not None and "masked" in outcome.record.metadata):
            self.masked += 1
        if saved is None and body and outcome.status == "accepted" and outcome.parts is None:  # as most rows end
            answer = self._append(body)
            self._put(self._new_place(row, _ACCEPTED, answer, answer), body)
        else:
            self._put(*self._ending(outcome, saved, body))
        del self._pending[row.index]
        self._new_logs.pop(row.index, None)
        return outcome

    def write_note(self, name: str, value: Any) -> None:
        """Store `value` as JSON in the next commit."""
        self._group.notes[name] = _encode(value)
        self._dirty.set()

    def mark_unfinished(self) -> None:
        """Say that the job has work out, though no row has changed yet."""
        self.note.finished = False

    def note_served_model(self, model: str) -> str | None:
        """Remember which model the provider serves. Returns the one that earlier rows came from, if it is another."""
        earlier, self.note.served_model = self.note.served_model, model
        return None if earlier == model else earlier

    # Committing

    async def commit(self) -> None:
        """Return once all that was saved before this call is on disk. Calls that wait together share one commit."""
        # Not a lock, which would let only one of them go on in each turn of the loop.
        wanted = self._commits + (1 if self._busy_since is None else 2)
        while self._commits < wanted:
            await (self._commit_group() if self._busy_since is None else self._idle.wait())

    async def keep_committing(self) -> None:
        while True:
            await self._dirty.wait()
            due = monotonic() + _GATHER_SECONDS
            await self.commit()
            if (left := due - monotonic()) > 0:
                await asyncio.sleep(left)

    async def keep_up(self) -> None:
        """Wait for the commit that is under way, and make another if much has gathered."""
        if self._busy_since is not None:
            await self._idle.wait()
        if self._gathered > _MOST_GATHERED:
            await self.commit()

    # For the output

    def save_columns(self, columns: Columns) -> None:
        """Keep what is known of the input's columns, for a table of the results. The next commit takes it."""
        self._group.notes["columns"] = _encode(columns)

    def mark_filtered(self, upto: int) -> None:
        """Say that the output also judges rows in input order, and has come to this index."""
        self._filters, self.note.filtered_upto = True, upto
        if upto:
            self._dirty.set()

    async def commit_last_rows(self) -> None:
        """Commit, and set aside the saved rows after the last scheduled one, which are no part of this dataset."""
        await self.commit()
        await self.work(self.matcher.shelve, self._scheduled_upto)

    async def expect_output(self, digest: str) -> None:
        """Commit the digest of an output that is about to replace the old one, so that a kill leaves either known."""
        self.note.outputs.append(digest)
        await self.commit()

    async def finish(self) -> None:
        """Commit that the output is in place."""
        note = self.note
        note.outputs = note.outputs[-1:]
        note.finished, note.finished_with, note.revalidating = True, self._version, False
        await self.commit()

    async def _commit_group(self) -> None:
        note, group, self._group = self.note, self._group, Group()
        upto = self.committed_upto if self._holds_output else next(iter(self._pending), self._scheduled_upto)
        note.committed_upto = max(note.committed_upto, upto)
        if note.replaces is not None and group.answers:
            group.erases, note.replaces = note.replaces, None
        group.notes |= self._notes()
        self._gathered, self._busy_since = 0, monotonic()
        self._dirty.clear()
        self._idle.clear()
        try:
            await self.work(self.store.commit, group)
        except BaseException:
            # Writing a group again does no harm, so it stays for the next try.
            self._group = group.followed_by(self._group)
            raise
        finally:
            self._busy_since = None
            self._idle.set()
        self._commits += 1
        self.committed_upto = upto
        self.advanced.set()

    def _notes(self) -> dict[str, bytes]:
        self.note.rows = max(self.note.rows, self._scheduled_upto)
        return {"job": _encode(self.note), "spend": _encode(self.spend)}

    def _append(self, body: bytes) -> int:
        self._last_answer += 1
        self._group.answers.append((self._last_answer, body))
        return self._last_answer

    def _new_place(
        self, row: Row, status: int, answer: int | None = None, result: int | None = None, parts: int | None = None
    ) -> Place:
        version, log = self._version, self._new_logs.get(row.index)
        return Place(*placed(row, self.note.source), status, version, version, answer, result, parts, None, log)

    def _put(self, place: Place, result: bytes = b"") -> None:
        self._group.places[place.position] = place, result
        self._gathered += len(result)
        self.note.finished = False
        self._dirty.set()

    def _ending(self, outcome: Outcome, saved: Saved | None, body: bytes | None) -> tuple[Place, bytes]:
        """The place of a row that ends with the records in `body`, and the accepted ones among them."""
        place, answer = saved or (self._new_place(outcome.row, _STARTED), None)
        if answer is None and body is not None:
            parts = None if outcome.parts is None else 0
            place, answer = replace(place, made=self._version, answer=self._append(body), parts=parts), body
        place = replace(place, judged=self._version, result=None, parts=place.parts and 0)
        if outcome.status == "failed":
            # The answer that a rerun was to replace stays, with the version that made it.
            return replace(place, status=_FAILED if answer is None else _UNJUDGED, problem=_problem(outcome)), b""
        each = outcome.parts or (outcome,)
        problems = b"\n".join(_problem(part) for part in each if part.status != "accepted") or None
        if body is None or outcome.status == "rejected":
            return replace(place, status=_REJECTED, problem=problems), b""
        accepted = [line for line, part in zip(body.split(b"\n"), each, strict=True) if part.status == "accepted"]
        result = b"\n".join(accepted)
        stored = place.answer if result == answer else self._append(result)
        parts = None if outcome.parts is None else len(accepted)
        return replace(place, status=_ACCEPTED, result=stored, parts=parts, problem=problems), result


def _body(outcome: Outcome) -> bytes | None:
    """The outcome's records, each on a line, or None if the pipeline made none."""
    if outcome.record is not None:
        return encode_answer(outcome.record)
    if outcome.parts is None:
        return outcome.encoded
    return b"\n".join(encode_answer(part.record) for part in outcome.parts if part.record is not None)


def _masked(body: bytes) -> bytes:
    """`body` without secrets. It is the same object if it had none."""
    if NEWLINE not in body:
        return mask_json(body)
    masked = b"\n".join(map(mask_json, body.split(b"\n")))
    return body if masked == body else masked


def _reconciled(outcome: Outcome) -> Outcome:
    """The outcome of a row that yields, agreeing with its parts: a failure fails it, and its rejection is theirs."""
    parts = outcome.parts or ()
    if outcome.status == "rejected":
        rejected = (replace(each, status="rejected", error=each.error or outcome.error) for each in parts)
        return replace(outcome, parts=tuple(rejected))
    if outcome.status == "failed":
        return outcome
    for part in parts:
        if part.status == "failed" or part.record is None:
            return outcome.failed(part.error or RecordError("a stage left a part of the row without a record"))
    if any(part.status == "accepted" for part in parts):
        return outcome
    return outcome.rejected("all of its rows were rejected" if parts else "the pipeline yielded no rows")


def _problem(outcome: Outcome) -> bytes:
    prompt, reason = outcome.row.prompt, Reason.of(outcome.error)
    # The line is added when the error is shown, since an edit of the input can move the row.
    reason = replace(reason, message=reason.message.removeprefix(f"{prompt.place}: "))
    asked = prompt.turns[0] if len(prompt.turns) == 1 else prompt.turns or None
    record = outcome.record or Record(outcome.transcript, {"usage": outcome.usage} if outcome.usage else {})
    return mask_json(encode_problem(reason, asked, record))


def unwritable(outcome: Outcome, error: Exception) -> Outcome:
    problem = RecordError(f"the record cannot be written as JSON: {error}")
    transcript = outcome.record.messages if outcome.record else ()
    return Outcome(outcome.row, "failed", None, problem, outcome.usage, transcript)
