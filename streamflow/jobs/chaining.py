"""`as_stage`: a whole job as one stage of a Flow, so that jobs can be chained.

Stages start from the last. Each opens its job and only then reads its input, which starts the stage before it, so all
are checked before any request. A stage finds the next one in a context variable, which that one sets as it reads.
"""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from pathlib import Path
from time import monotonic
from typing import Any, Self, Unpack

import msgspec
from msgspec.structs import replace

from streamflow.atomic import StrPath
from streamflow.errors import AbortedError, ConflictError, JobStoppedError
from streamflow.flow import CancelToken, Flow
from streamflow.flow.contexts import add_note
from streamflow.flow.stage_output import Abortable
from streamflow.flow.tasks import finish, start_task
from streamflow.jobs.budget import Budget
from streamflow.jobs.display import StageDisplay, also
from streamflow.jobs.files import JobFiles
from streamflow.jobs.job import Job
from streamflow.jobs.pipelines.pipeline import Pipeline
from streamflow.jobs.progress import IncompleteError, Progress
from streamflow.jobs.run import JobCall
from streamflow.jobs.validators import Validator
from streamflow.keywords import RunJobKeywords

_AHEAD_ROWS = 256  # the least that a stage may run ahead of the next
_AHEAD_ROUNDS, _AHEAD_SECONDS = 4, 1.0  # or this many times the next one's rows in flight, or so long of its work
_MOST_BARREN = 1000
_TRANSIT_SECONDS = 0.04  # for a row to pass the operators between two stages, where no count shows it
_STALE_SECONDS = 5.0
_IN_STAGE = "in the stage that writes"

_decode = msgspec.json.Decoder(dict[str, Any]).decode


def as_stage(
    pipeline: Pipeline,
    output: StrPath,
    *,
    validators: Iterable[Validator] = (),
    token: CancelToken | None = None,
    drain: CancelToken | None = None,
    progress: bool = False,
    on_progress: Callable[[Progress], Any] | None = None,
    logger: logging.Logger | None = None,
    **options: Unpack[RunJobKeywords],
) -> Callable[[AsyncIterable[Any]], AsyncIterator[dict[str, Any]]]:
    """A job as a stage for `Flow.pipe`. It takes what `run_job` does, and reads its prompts from the Flow.

    It yields each accepted record as a dict, in order, as it becomes final; those of earlier runs too. When its reader
    has enough, it finishes the rows under way and writes `output`. Failed rows are raised after the last stage has
    ended. `progress` on any stage shows a line for each.
    """
    call = JobCall.checked(output, pipeline, validators, options, token, drain, logger)

    def job(prompts: AsyncIterable[Any]) -> AsyncIterator[dict[str, Any]]:
        return _JobStage(call, progress, on_progress, prompts)

    return job


class _Chain:
    """What the stages of one Flow share."""

    def __init__(self, last: "_JobStage") -> None:
        self.last, self.display = last, StageDisplay()
        self._claimed: set[Path] = set()

    def claim(self, call: JobCall) -> None:
        """Refuse a stage that would write another's output, or any of the files beside it."""
        paths = [path.resolve() for path in JobFiles.of(call.output, call.options.get("journal")).paths]
        if shared := [path for path in paths if path in self._claimed]:
            raise ConflictError(f"two stages write {shared[0]}; give each an output of its own")
        self._claimed.update(paths)


class _JobStage(Abortable):
    """One run of a stage. Its job runs in a task of its own, from the first read until it ends or is closed."""

    def __init__(
        self, call: JobCall, shown: bool, on_progress: Callable[[Progress], Any] | None, source: AsyncIterable[Any]
    ) -> None:
        self._call, self._shown, self._on_progress, self._source = call, shown, on_progress, source
        self._task: asyncio.Task[None] | None = None
        self._job: Job | None = None
        self._next: _JobStage | None = None
        self._ready: deque[bytes] = deque()
        self._earlier: list[_JobStage] = []
        self._arrived, self._room = asyncio.Event(), asyncio.Event()
        self._changed = asyncio.Event()  # here or in a later stage
        self._pulled = self._taken = 0  # prompts from the source, and records by the reader
        self._is_read = self._left_source = self._closed = self._has_bought = False
        self._aborted_by: BaseException | None = None
        self._incomplete: list[IncompleteError] = []  # of the earlier stages, and then its own
        self._fruitful = (0, 0)  # the chain's output when it last grew, and this job's completed rows then
        self._pace = (monotonic(), 0, 0)  # a moment, the rows read by then, and those of the period before it

    # What the Flow calls

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> dict[str, Any]:
        while not self._ready:
            task = self._task = self._task or self._start()
            if task.done():
                if not self._closed:
                    self._closed = True
                    task.result()
                raise StopAsyncIteration
            self._arrived.clear()
            self._is_read = True
            self._note_change()
            try:
                await self._arrived.wait()
            finally:
                self._is_read = False
        if len(self._ready) == _AHEAD_ROWS:
            self._room.set()
        self._taken += 1
        self._note_change()
        return _decode(self._ready.popleft())

    def abort(self, cause: BaseException) -> None:
        self._aborted_by = self._aborted_by or cause

    async def aclose(self) -> None:
        """Commit if the reader has had enough. Drain if anything later has failed, and stop at a cancellation."""
        if self._task is None or self._closed:
            return
        self._closed, job, later = True, self._job, self._next
        self._ready.clear()
        self._room.set()
        cause = self._aborted_by
        has_failed = isinstance(cause, Exception) and not isinstance(cause, AbortedError)
        cut_off = cause is not None or (later is not None and later._left_source)
        ended_well = not cut_off or (
            later is not None and (later._has_enough or later._pulled == later._call.reading.limit)
        )
        if job is None or not job.journal.begun or (cut_off and later is None and not has_failed):
            self._token.cancel()
        elif ended_well:
            job.finish_early()
        else:
            self._drain.cancel()
        try:
            await asyncio.wait([self._task])
        except asyncio.CancelledError:
            self._token.cancel()
            raise
        finally:
            with suppress(AbortedError, IncompleteError):
                await finish(self._task)

    # What its job calls

    async def take(self, lines: bytes) -> None:
        if self._closed:
            return
        self._ready.extend(lines.splitlines())
        self._arrived.set()
        self._note_change()
        if len(self._ready) >= _AHEAD_ROWS:
            self._room.clear()
            await self._room.wait()

    async def wait_for_room(self, job: Job) -> None:
        counts = job.counts
        if not self._has_bought and counts.read:
            # The saved rows may be all that the reader wants, and then a run that changes nothing buys nothing.
            await self._until_digested(job, self._is_needed)
        self._has_bought = True
        if self._fruitful[0] != self._chain.last._taken:
            self._fruitful = (self._chain.last._taken, counts.completed)
        elif counts.completed - self._fruitful[1] >= _MOST_BARREN:
            await self._check_fruitful(job)
        while not job.ending.cancelled and (self._is_held_up() or self._covers_a_target(job)):
            await self._wait_for_change(job)

    def owed(self, held_back: int) -> float:
        """What the later stages on this one's budget need, for the rows that are on their way to them."""
        budget, own = self._call.options.get("budget"), self._job
        if own is None or not isinstance(budget, Budget):
            return 0.0
        return sum(
            rows * (job.row_cost or own.row_cost)  # until it has a cost of its own
            for later, job, rows in self._on_their_way(own, held_back)
            if later._call.options.get("budget") is budget
        )

    # Running the job

    def _start(self) -> asyncio.Task[None]:
        later = self._next = _next_stage.get()
        self._chain: _Chain = _Chain(self) if later is None else later._chain
        self._chain.claim(self._call)
        if later is not None:
            later._earlier.append(self)
        self._has_later_target: bool = later is not None and (
            later._has_later_target or later._call.options.get("target") is not None
        )
        self._token: CancelToken = CancelToken.any(*filter(None, (self._call.token, later._token if later else None)))
        self._drain = CancelToken.any(*filter(None, (self._call.drain,)))
        task = start_task(self._run(), f"streamflow stage {self._call.pipeline.name}")
        task.add_done_callback(lambda _: self._arrived.set())
        return task

    async def _run(self) -> None:
        _next_stage.set(None)  # a Flow inside one of its rows is no part of this chain
        display = self._chain.display
        show = display.add(Path(self._call.output).name, shown=self._shown)

        call = replace(self._call, token=self._token, drain=self._drain)
        with ExitStack() as stack:
            if self._next is None:
                stack.enter_context(display)
            try:
                await call.run(self._prompts(), also(show, self._on_progress), self._attach)
            except IncompleteError as error:
                add_note(error, f"{_IN_STAGE} {self._call.output}")
                self._incomplete.append(error)
            except Exception as error:
                if self._incomplete and not self._pulled:  # it got no rows because they all failed
                    raise self._incomplete[0] from None
                if not any(note.startswith(_IN_STAGE) for note in getattr(error, "__notes__", ())):
                    add_note(error, f"{_IN_STAGE} {self._call.output}")
                raise
        if self._has_enough:  # other rows have stood in for any that failed
            return
        if self._next is not None:
            self._next._add_incomplete(self._incomplete)
        elif self._incomplete:
            first, *others = self._incomplete
            for other in others:
                add_note(first, f"and in a later stage: {other}")
            raise first

    def _attach(self, job: Job) -> None:
        self._job = job
        job.feed(self)
        job.counts.follow(self._note_change)

    def _add_incomplete(self, errors: list[IncompleteError]) -> None:
        self._incomplete += errors

    async def _prompts(self) -> AsyncIterator[Any]:
        _next_stage.set(self)  # in the task that reads the input, which does nothing else
        async with Flow(self._source).open() as items:
            try:
                async for item in items:
                    self._pulled += 1
                    for stage in self._earlier:
                        stage._note_change()
                    yield item
            finally:
                self._left_source = True

    # How the chain stands

    @property
    def _has_enough(self) -> bool:
        return self._job is not None and self._job.has_enough

    @property
    def _backlog(self) -> int:
        """Rows that it has read from its source, and has not yet started or passed over."""
        if self._job is None:
            return 0
        first, step = self._job.options.stride
        return len(range(first, self._pulled * self._job.options.samples, step)) - self._job.counts.read

    def _is_full(self) -> bool:
        """Whether it has rows enough to keep busy. If it is idle with a backlog, it may be waiting for more."""
        job, (since, read, recent) = self._job, self._pace
        if job is None or self._backlog < _AHEAD_ROWS:
            return False
        if (now := monotonic()) - since >= _AHEAD_SECONDS:
            recent = int((job.counts.scheduled - read) * _AHEAD_SECONDS / (now - since))
            self._pace = (now, job.counts.scheduled, recent)
        wanted = max(_AHEAD_ROUNDS * job.journal.pending, recent, job.counts.scheduled - self._pace[1])
        return self._is_held_up() or (job.journal.pending > 0 and self._backlog >= wanted)

    def _is_held_up(self) -> bool:
        return len(self._ready) >= _AHEAD_ROWS or (self._next is not None and self._next._is_full())

    def _on_their_way(self, job: Job, held_back: int = 0) -> Iterator[tuple["_JobStage", Job, float]]:
        """Each later stage and its job, with the rows that it can expect to run if this one starts no more."""
        stage, rows = self, float(job.journal.pending - held_back)
        while (later := stage._next) and later._job:
            coming = _records_expected(job, rows) - stage._taken
            stage, job = later, later._job
            rows = coming * job.options.samples + later._backlog + job.journal.pending
            yield stage, job, rows

    def _covers_a_target(self, job: Job) -> bool:
        """Whether the rows that are on their way should be enough for a later stage's target."""
        return self._has_later_target and any(
            rows > 0 and later.options.target and _records_expected(later, rows) >= later.options.target
            for _, later, rows in self._on_their_way(job)
        )

    def _is_delivered(self) -> bool:
        """Whether its reader has taken all that it has made, and is asking for more."""
        job = self._job
        return job is not None and self._is_read and not job.journal.pending and self._taken >= job.counts.written

    def _is_needed(self) -> bool:
        later = self._next
        if later is not None and later._job is not None and later._job.counts.scheduled:
            return True
        return self._is_delivered() and (later is None or (not later._backlog and later._is_needed()))

    def _is_empty(self) -> bool:
        """Whether no row is on its way from here to the end of the chain."""
        later = self._next
        return self._is_delivered() and (later is None or (not later._backlog and later._is_empty()))

    def _is_at_rest(self) -> bool:
        """Whether no row is being worked on, from here to the end of the chain."""
        job, later = self._job, self._next
        return job is not None and self._is_read and not job.journal.pending and (later is None or later._is_at_rest())

    def _note_change(self) -> None:
        self._changed.set()
        for stage in self._earlier:
            stage._note_change()

    async def _wait_for_change(self, job: Job) -> None:
        """Return when a row has moved, here or in a later stage, or when `job` begins to end."""
        self._changed.clear()
        with suppress(AbortedError), job.ending.scope():
            await self._changed.wait()

    async def _until_digested(self, job: Job, done: Callable[[], bool]) -> None:
        """Wait until `done()` stays true, or until nothing moves, as when a stage holds rows back for company."""
        with suppress(TimeoutError):
            while not job.ending.cancelled:
                if done():
                    await asyncio.sleep(_TRANSIT_SECONDS)
                    if done():
                        return
                else:
                    async with asyncio.timeout(_STALE_SECONDS if self._is_at_rest() else None):
                        await self._wait_for_change(job)

    async def _check_fruitful(self, job: Job) -> None:
        last, (taken, _) = self._chain.last, self._fruitful
        await self._until_digested(job, lambda: last._taken != taken or self._is_empty())
        if last._taken == taken and not job.ending.cancelled:
            job.scope.stop(
                JobStoppedError(
                    f"{_MOST_BARREN:,} rows in a row were bought for {self._call.output}, and none gave a row of "
                    f"{last._call.output}. See what rejects or drops them; running again goes on from here",
                    code="barren",
                )
            )


def _records_expected(job: Job, rows: float) -> float:
    """The records that `job` will have written after this many more rows, if they give as many as the earlier ones."""
    counts = job.counts
    finished = counts.read - job.journal.pending
    return counts.written + rows * (counts.written / finished if finished else 1)


_next_stage: ContextVar[_JobStage | None] = ContextVar("next_stage", default=None)
