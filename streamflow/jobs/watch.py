"""Watches a running job: its progress, and what sets its pace."""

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


class Watch:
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
        tally, pace, reported = self._job.tally, None, (0, 0)
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            if time.monotonic() - self._stamp >= _PACE_SECONDS:
                pace = self._pace()
                self._paces[pace] += 1
            elif reported == (tally.read, tally.completed):
                continue
            reported = (tally.read, tally.completed)
            await self._report(pace)

    async def report_end(self) -> None:
        """The last call, whose `pace` is what the job waited for most."""
        await self._report(max(self._paces, key=self._paces.__getitem__, default=None))

    async def _report(self, pace: str | None) -> None:
        job, tally, load = self._job, self._job.tally, self._job.load()
        running = min(job.busy, job.journal.pending)  # the commit keeps a job busy too
        counts = (tally.read, tally.scheduled, tally.completed, tally.written, tally.rejected, tally.failed, running)
        seconds = time.monotonic() - self._started
        progress = Progress(
            *counts, self._total(), job.journal.spend.usage, seconds, pace, load.retries, load.throttled, tally.batches
        )
        await resolved(self._callback(progress))

    def _total(self) -> int | None:
        options, tally = self._job.options, self._job.tally
        if self._reader.total is None:
            return None
        first, step = options.stride
        rows = len(range(first, self._reader.total * options.samples, step))
        return max(tally.read, min(rows, options.target + tally.rejected + tally.failed) if options.target else rows)

    def _pace(self) -> str:
        """What has held the job back since the last call."""
        job, load, report = self._job, self._job.load(), self._flow.report()
        now, cpu = time.monotonic(), time.process_time()
        waits = {"the input": report["read"].starved}
        if job.keeps_answers:
            waits["the validators"] = report["generate"].blocked
        shares = {cause: (total - self._waits.get(cause, 0)) / (now - self._stamp) for cause, total in waits.items()}
        cpu_share = (cpu - self._cpu) / (now - self._stamp)
        self._waits, self._stamp, self._cpu = waits, now, cpu
        if job.waiting_for is not None:
            return job.waiting_for
        if job.ledger.waiting:
            return "the budget"
        if load.waiting_for and load.waiting >= load.in_flight:
            return load.waiting_for
        if job.config.tools_running > job.busy / 2:
            return "a tool"
        if cpu_share > _BUSY_CPU:
            return "the local model" if self._model and self._model.name.startswith("local:") else "our own CPU"
        if job.journal.lagging:
            return "the disk"
        return next((cause for cause, share in shares.items() if share > 0.5), load.waiting_for or "the provider")
