"""The executor that runs rows on Ray. Importing it does not import Ray."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable
from contextlib import aclosing
from importlib import import_module
from importlib.util import find_spec

from streamflow.errors import MissingExtraError
from streamflow.jobs.executors.base import ExecutorSetup, ExecutorStatus
from streamflow.jobs.executors.ray.cluster import import_ray
from streamflow.jobs.rows import Outcome, Row
from streamflow.jobs.scope import RowScope


class RayExecutor:
    """Each worker opens its own copy of the pipeline, and a lost worker's rows go on at another.

    However a run ends, its workers are closed and their last answers journalled first.
    """

    def __init__(self, setup: ExecutorSetup) -> None:
        if find_spec("ray") is None:
            raise MissingExtraError("--ray", "ray")
        self._setup = setup
        self._status: Callable[[], ExecutorStatus] = ExecutorStatus

    async def run(self, rows: AsyncIterable[Row], scope: RowScope) -> AsyncIterator[Outcome]:
        await asyncio.to_thread(import_ray)
        await asyncio.to_thread(import_module, "streamflow.jobs.executors.ray.driver")
        from streamflow.jobs.executors.ray.bundle import pack
        from streamflow.jobs.executors.ray.driver import Driver

        bundle, models = await asyncio.to_thread(pack, self._setup.pipeline, self._setup.environment)
        driver = Driver(self._setup, scope, bundle, models)
        self._status = driver.status
        async with aclosing(driver.outcomes(rows)) as outcomes:
            async for outcome in outcomes:
                yield outcome

    def status(self) -> ExecutorStatus:
        return self._status()
