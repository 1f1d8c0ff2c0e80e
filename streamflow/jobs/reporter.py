"""Reports a running job's progress, and works out what sets its pace."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from streamflow.flow.running import RunningFlow
from streamflow.jobs.inputs import PromptReader
from streamflow.jobs.job import Job
from streamflow.jobs.progress import Progress
from streamflow.llm.hooks import resolved

_LOOK_SECONDS = 0.02
_PACE_SECONDS = 0.5
_BUSY_CPU = 0.85


class ProgressReporter:
    """Calls back soon after the counts change, and twice a second while they do not. No row waits for the callback."""

    def __init__(
        self,
        job: Job,
        reader: PromptReader,
        flow: RunningFlow[Any],
        callback: Callable[[Progress], Any],
    ) -> None:
        self._job, self._reader, self._flow, self._callback = job, reader, flow, callback
        self._model = job.pipeline.model
        self._started = self._stamp = time.monotonic()
        self._cpu = time.process_time()
        self._waits: dict[str, float] = {}
        self._paces: Counter[str] = Counter()

    async def keep_reporting(self) -> None:
        pace, reported = None, (0, 0)
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            if due := time.monotonic() - self._stamp >= _PACE_SECONDS:
                pace = self._pace()
                self._paces[pace] += 1
            progress = self._progress(pace)
            if due or reported != (progress.read, progress.completed):
                reported = (progress.read, progress.completed)
                await resolved(self._callback(progress))

    async def report_end(self) -> None:
        """The last call, whose `pace` is what the job waited for most."""
        await resolved(self._callback(self._progress(max(self._paces, key=self._paces.__getitem__, default=None))))

    def _progress(self, pace: str | None) -> Progress:
        return self._job.progress(self._reader.total, time.monotonic() - self._started, pace)

    def _pace(self) -> str:
        """What has held the job back since the last call."""
        job, status, report = self._job, self._job.status(), self._flow.report()
        load = status.load
        now, cpu = time.monotonic(), time.process_time()
        waits = {"the input": report["read"].starved}
        if job.scope.saves_answers:
            waits["the validators"] = report["generate"].blocked
        shares = {cause: (total - self._waits.get(cause, 0)) / (now - self._stamp) for cause, total in waits.items()}
        cpu_share = (cpu - self._cpu) / (now - self._stamp)
        self._waits, self._stamp, self._cpu = waits, now, cpu
        if status.waiting_for is not None:
            return status.waiting_for
        if load.waiting_for and load.waiting >= load.in_flight:
            return load.waiting_for
        if status.in_tools > job.scope.in_flight / 2:
            return "a tool"
        if cpu_share > _BUSY_CPU:
            return "the local model" if self._model and self._model.name.startswith("local:") else "our own CPU"
        if job.journal.lagging:
            return "the disk"
        return next((cause for cause, share in shares.items() if share > 0.5), load.waiting_for or "the provider")
