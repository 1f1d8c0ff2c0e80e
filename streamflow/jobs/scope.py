"""`RowScope`: all of a job that the code which runs its rows may touch. And the file to which their events go."""

import asyncio
import logging
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, Protocol, TypeVar

import aiofiles
import msgspec

from streamflow.errors import AbortedError, ConfigError, Disposition, StreamflowError
from streamflow.flow import CancelToken
from streamflow.flow.contexts import contextmanager
from streamflow.jobs.budget import OldestFirst
from streamflow.jobs.rows import Outcome, Row
from streamflow.llm.replay import CallCounts, CallsFactory, Role, SavedCalls, current_calls
from streamflow.llm.resource import logger as default_logger
from streamflow.llm.usage import Account, Meter, current_meter
from streamflow.masking import mask_json

T = TypeVar("T")

_FLUSH_SECONDS = 0.1
_MOST_BUFFERED = 2**22


class EventSink(Protocol):
    """A hook that takes every event of a job's rows."""

    async def on_event(self, context: Any, event: Any) -> None: ...


class RowScope:
    """The budget, the tokens and the count of rows in flight. A job has one, and so has each of its Ray workers.

    `token` stops rows at once. After `draining` no row starts, and those in flight finish. `save_answer` journals a new
    answer before a later stage sees it; it is None where no stage could delay or change one.
    `save_call(row, key, value)` journals one of a row's calls, and `calls` counts them all. Under a budget,
    `oldest_first` says which rows may spend. `outer` is the meter of a row that these rows run inside.
    """

    def __init__(
        self,
        *,
        job_id: str | None = None,
        account: Account | None = None,
        token: CancelToken | None = None,
        draining: CancelToken | None = None,
        logger: logging.Logger = default_logger,
        events: EventSink | None = None,
        save_answer: Callable[[Outcome], Outcome] | None = None,
        save_call: Callable[[Row, bytes, bytes | None], None] | None = None,
        oldest_first: OldestFirst | None = None,
        outer: Meter | None = None,
    ) -> None:
        self.job_id, self.account, self.logger, self.events = job_id, account, logger, events
        self.token, self.draining = token or CancelToken(), draining or CancelToken()
        self.calls, self.outer = CallCounts(), outer
        self._save_answer, self._save_call = save_answer, save_call
        self._oldest_first = oldest_first
        self._in_flight = 0
        self._idle = asyncio.Event()

    @classmethod
    def within_current_job(cls, token: CancelToken | None = None) -> "RowScope":
        """A scope for rows that are no job's own. If the calling code runs inside a job, that job pays for them."""
        meter = current_meter.get()
        return cls(account=meter.account if meter else None, token=token, outer=meter)

    @property
    def in_flight(self) -> int:
        """How many rows are inside a pipeline or a validator."""
        return self._in_flight

    @property
    def saves_answers(self) -> bool:
        """Whether later stages read each record, so that it is saved before they do."""
        return self._save_answer is not None

    def saved_calls(self, row: Row, role: Role, kind: CallsFactory = SavedCalls) -> SavedCalls | None:
        """The row's saved calls, or None with no job. Then any row that this one runs inside saves them as its own."""
        if self._save_call is None:
            return None
        return kind(row.identity, {} if row.calls is None else row.calls, partial(self._save_call, row), role)

    def save_call(self, row: Row, key: bytes, value: bytes | None) -> None:
        """Journal a call that the row made in another process."""
        if self._save_call is not None:
            self._save_call(row, key, value)

    def row(self, calls: SavedCalls | None, *, judging: bool = False) -> "RowInFlight":
        """`with scope.row(calls) as meter:` counts a row in flight, and has `calls` and `meter` see its calls."""
        return RowInFlight(self, calls, self._oldest_first, judging)

    def hold(self, count: int = 1) -> None:
        """Count work that a drain must wait for, such as rows in another process, until it is released."""
        self._in_flight += count

    def release(self, count: int = 1) -> None:
        self._in_flight -= count
        if not self._in_flight:
            self._idle.set()

    def finish(self, outcome: Outcome) -> Outcome | None:
        """Hand in a row that has run. Returns the outcome to pass on, or None if the row stays pending."""
        if outcome.error is not None and self.leaves_pending(outcome.error):
            return None
        return self.save_answer(outcome)

    def save_answer(self, outcome: Outcome) -> Outcome:
        """Journal a new answer if later stages will read it. Returns the outcome, failed if it cannot be saved."""
        return outcome if self._save_answer is None else self._save_answer(outcome)

    def leaves_pending(self, error: BaseException) -> bool:
        """Whether a row's `error` is about the job and not about the row. If it is, the job drains."""
        # A token or deadline of the row's own fails only that row, unless the job is stopping anyway. And a terminal's
        # Ctrl-C also reaches the processes that user code has started, which then raises anything.
        if isinstance(error, StreamflowError) and not isinstance(error, AbortedError):
            about_job = error.disposition is Disposition.STOP_JOB
        else:
            about_job = self.draining.cancelled or self.token.cancelled
        if about_job:
            self.stop(error)
        return about_job

    def stop(self, error: BaseException) -> None:
        """Start no more rows, and end with `error` when those in flight have finished. The first error stands."""
        self.draining.cancel(error)

    @property
    def stop_error(self) -> BaseException:
        """What to raise at the end of a drain."""
        reason = self.draining.reason
        return reason if isinstance(reason, BaseException) else AbortedError(reason)

    async def raise_when_drained(self) -> NoReturn:
        """Wait for a drain, then for zero rows in flight, and raise `stop_error`."""
        await self.draining.wait()
        while self._in_flight:
            self._idle.clear()
            await self._idle.wait()
        raise self.stop_error

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """A block that a drain interrupts, with `stop_error`."""
        try:
            with self.draining.scope():
                yield
        except AbortedError:
            if not self.draining.cancelled:
                raise
            raise self.stop_error from self.stop_error.__cause__

    async def until_draining(self, source: AsyncIterable[T]) -> AsyncIterator[T]:
        """The items of `source`. A drain interrupts the wait for the next one, with `stop_error`."""
        items = aiter(source)
        while True:
            with self.interruptible():
                try:
                    item = await anext(items)
                except StopAsyncIteration:
                    return
            yield item


class RowInFlight:
    """One pass of a row through its pipeline, or through its validators.

    Under a budget it takes its turn in the `queue`. Its judges do not wait, since they finish what has been paid for.
    """

    __slots__ = ("_calls", "_calls_binding", "_judging", "_meter", "_meter_binding", "_queue", "_scope")

    def __init__(self, scope: RowScope, calls: SavedCalls | None, queue: OldestFirst | None, judging: bool) -> None:
        self._scope, self._calls, self._queue, self._judging = scope, calls, queue, judging

    def __enter__(self) -> Meter:
        if self._queue is None or self._judging:
            meter = self._meter = Meter(self._scope.account)
        else:
            meter = self._meter = Meter(self._scope.account, self._queue.wait_for_turn)
            self._queue.start(meter)
        self._scope.hold()
        self._meter_binding = current_meter.set(meter)
        if self._calls is not None:
            self._calls_binding = current_calls.set(self._calls)
        return meter

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        scope, meter = self._scope, self._meter
        scope.release()
        current_meter.reset(self._meter_binding)
        if scope.outer is not None:
            scope.outer.include(meter)
        if self._calls is not None:
            current_calls.reset(self._calls_binding)
            scope.calls.add(self._calls.counts)
        if self._queue is not None:
            if self._judging:
                self._queue.count_judging(meter)
            else:
                self._queue.end(meter, whole=error is None)


class EventLog:
    """A hook that appends every event to a JSON Lines file, a block at a time. Runs wait if the file falls behind."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._buffer = bytearray()
        self._encoder = msgspec.json.Encoder()
        self._turn = asyncio.Lock()

    async def __aenter__(self) -> "EventLog":
        try:
            self._file = await aiofiles.open(self._path, "ab")
        except OSError as error:
            raise ConfigError(f"{self._path} cannot be written: {error.strerror}") from None
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        try:
            await self._flush()
        finally:
            await self._file.close()

    async def on_event(self, context: Any, event: Any) -> None:
        if (calls := current_calls.get()) is not None and calls.muted:
            return
        self._buffer += mask_json(self._encoder.encode(event)) + b"\n"
        if len(self._buffer) > _MOST_BUFFERED:
            await self._flush()

    async def keep_flushing(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            await asyncio.shield(self._flush())

    async def _flush(self) -> None:
        async with self._turn:
            block, self._buffer = self._buffer, bytearray()
            if block:
                await self._file.write(block)
                await self._file.flush()
