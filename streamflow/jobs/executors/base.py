"""The interface between a job and whatever runs its rows."""

from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import Protocol

from msgspec import Struct

from streamflow.jobs.budget import JobBudget
from streamflow.jobs.environments import Environment
from streamflow.jobs.files import JobFiles
from streamflow.jobs.journal.writer import Journal
from streamflow.jobs.options import JobOptions
from streamflow.jobs.pipelines.base import Pipeline
from streamflow.jobs.progress import BatchProgress, SlowTool
from streamflow.jobs.rows import Outcome, Row
from streamflow.jobs.scope import RowScope
from streamflow.llm.model import Load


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

        The pipeline and its environment are open meanwhile. Once `scope.draining` is cancelled it starts no row. It
        yields the outcomes of those in flight and then, if any row was left pending, raises `scope.stop_error`.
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
