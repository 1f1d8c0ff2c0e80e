"""The interface between a job and whatever runs its rows, and the executor that runs them in this process."""

import asyncio
import sys
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterator
from typing import Protocol

from msgspec import Struct

from streamflow.flow import ConcurrencyLimiter, Flow
from streamflow.flow.contexts import contextmanager
from streamflow.jobs.budget import JobBudget
from streamflow.jobs.environments import Environment
from streamflow.jobs.files import JobFiles
from streamflow.jobs.journal.writer import Journal
from streamflow.jobs.options import JobOptions
from streamflow.jobs.pipelines.pipeline import Pipeline
from streamflow.jobs.pipelines.runner import Runner
from streamflow.jobs.progress import BatchProgress, SlowTool
from streamflow.jobs.rows import Outcome, Row
from streamflow.jobs.scope import RowScope
from streamflow.llm.model import Load

_RESIZE_SECONDS = 0.02
_MOST_ASLEEP = 4  # rows in back-off that are made up for, per row of concurrency


class ExecutorStatus(Struct, frozen=True):
    """How an executor stands, for the progress display.

    `load` is that of the pipeline's model, wherever it is called. `waiting_for` names what holds the executor itself
    back, such as "a Ray worker". `in_tools` counts the rows that are running a tool.
    """

    load: Load = Load()
    waiting_for: str | None = None
    in_tools: int = 0
    batches: tuple[BatchProgress, ...] = ()
    slow_tool: SlowTool | None = None


class Executor(Protocol):
    """Runs rows through a pipeline: in this process, on Ray or through a batch service."""

    def run(self, rows: AsyncIterable[Row], scope: RowScope) -> AsyncIterator[Outcome]:
        """Hand each row's outcome to `scope.finish`, and yield what that returns, in any order.

        The executor opens the pipeline and its environment, and a `Runner` makes each outcome. If `scope.finish`
        returns None, the row is left pending and nothing is yielded for it.

        Once `scope.draining` is cancelled it starts no row. It yields the outcomes of those in flight and then, if any
        row was left pending, raises `scope.stop_error`.
        """

    def status(self) -> ExecutorStatus: ...


class ExecutorSetup(Struct, frozen=True, kw_only=True):
    """What a job's executor is made from. One that keeps rows across runs, as batches do, uses the `journal`.

    `target_covered()` says whether the rows under way could meet the job's target, so that no more are about to come.
    """

    pipeline: Pipeline
    environment: Environment
    options: JobOptions
    files: JobFiles
    journal: Journal
    budget: JobBudget
    target_covered: Callable[[], bool]


class LocalExecutor:
    """Runs rows in this process. `concurrency` is a number of rows, or "auto" to follow the model."""

    def __init__(self, pipeline: Pipeline, environment: Environment, concurrency: int | str) -> None:
        self._pipeline, self._environment, self._concurrency = pipeline, environment, concurrency
        self._runner: Runner | None = None

    async def run(self, rows: AsyncIterable[Row], scope: RowScope) -> AsyncIterator[Outcome]:
        runner = self._runner = Runner(self._pipeline, scope, self._environment)

        async def answer(row: Row) -> Outcome | None:
            return None if scope.draining.cancelled else scope.finish(await runner.run(row))

        left_pending = False
        async with self._environment, self._pipeline:
            with row_limiter(self._pipeline, runner, self._concurrency) as limiter:
                async with Flow(rows).map(answer, concurrency=limiter, ordered=False).open() as outcomes:
                    async for outcome in outcomes:
                        if outcome is None:
                            left_pending = True
                        else:
                            yield outcome
        if left_pending:
            raise scope.stop_error

    def status(self) -> ExecutorStatus:
        model, runner = self._pipeline.model, self._runner
        load = model.load() if model else Load()
        if runner is None:
            return ExecutorStatus(load)
        return ExecutorStatus(load, in_tools=runner.in_tools, slow_tool=runner.slow_tool)


@contextmanager
def row_limiter(
    pipeline: Pipeline, runner: Runner, concurrency: int | str, most: int = sys.maxsize
) -> Iterator[ConcurrencyLimiter]:
    """A limiter that follows the model up to `most`, with room besides for rows that are not using it just now."""
    limiter, model = ConcurrencyLimiter(1), pipeline.model
    timer: asyncio.TimerHandle

    def resize() -> None:
        nonlocal timer
        wanted = concurrency if isinstance(concurrency, int) else min(pipeline.capacity(), most)
        asleep = min(model.load().backing_off, wanted * _MOST_ASLEEP) if model and pipeline.rows_are_light else 0
        in_tools = 0 if isinstance(concurrency, int) else min(runner.in_tools, wanted)
        limiter.resize(wanted + asleep + in_tools)
        timer = asyncio.get_running_loop().call_later(_RESIZE_SECONDS, resize)

    resize()
    try:
        yield limiter
    finally:
        timer.cancel()
