"""The CPU time of a `model.generate` call and of a `ChatSession` call, beside that of a plain row's call.

Answers are 1 KB. Inside a job, a side call costs what the job does with it, less what the same job does without it.
"""

import argparse
import asyncio
import os
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from itertools import count
from pathlib import Path
from statistics import median

from benchmarks.harness import CLIENT_CORE, Table, isolate, mock_server
from streamflow import (
    ChatPipeline,
    ChatSession,
    Pipeline,
    Record,
    RunContext,
    as_pipeline,
    get_model,
    run_job,
    run_loop,
)
from streamflow.types import ManagedModel, Validator

CONCURRENCY = 64
TARGET = 0.85
SYSTEM = "You are a customer."


class Cases:
    """Each public method makes `calls` rows or calls."""

    def __init__(self, model: ManagedModel, folder: Path, calls: int) -> None:
        self._model, self._calls = model, calls
        self._outputs = (folder / f"{number}.jsonl" for number in count())

    async def plain_job(self) -> None:
        await self._job(ChatPipeline(self._model))

    async def validated_job(self) -> None:
        async def passes(record: Record) -> bool:
            return bool(record.answer)

        await self._job(ChatPipeline(self._model), passes)

    async def judged_job(self) -> None:
        async def judge(record: Record) -> bool:
            return bool((await self._model.generate(record.answer, temperature=0)).text)

        await self._job(ChatPipeline(self._model), judge)

    async def custom_job(self) -> None:
        async def answer(context: RunContext) -> None:
            await run_loop(context)

        await self._job(as_pipeline("custom", self._model)(answer))

    async def job_with_a_chat(self) -> None:
        async def dialogue(context: RunContext) -> None:
            await ChatSession(context.model, SYSTEM).send((await run_loop(context)).answer)

        await self._job(as_pipeline("dialogue", self._model)(dialogue))

    async def generate(self) -> None:
        await self._each(lambda prompt: self._model.generate(prompt, temperature=0))

    async def chat(self) -> None:
        await self._each(lambda prompt: ChatSession(self._model, SYSTEM).send(prompt))

    async def _job(self, pipeline: Pipeline, *validators: Validator) -> None:
        prompts = [f"Question {number}" for number in range(self._calls)]
        result = await run_job(prompts, next(self._outputs), pipeline, validators=validators, concurrency=CONCURRENCY)
        if result.records != self._calls:
            raise SystemExit(f"{pipeline.name} wrote {result.records} of {self._calls} rows")

    async def _each(self, call: Callable[[str], Awaitable[object]]) -> None:
        numbers = iter(range(self._calls))

        async def worker() -> None:
            for number in numbers:
                await call(f"Question {number}")

        await asyncio.gather(*(worker() for _ in range(CONCURRENCY)))


async def measure(url: str, calls: int, rounds: int) -> dict[str, float]:
    """The median microseconds of CPU for each row or call, by case. The cases take turns, so drift hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in vars(Cases) if not name.startswith("_")}
    with tempfile.TemporaryDirectory() as folder:
        async with get_model("m", base_url=url) as model:
            cases = Cases(model, Path(folder), calls)
            await cases.plain_job()  # opens the connections, and imports what jobs need
            for _ in range(rounds):
                for name, taken in times.items():
                    start = time.process_time()
                    await getattr(cases, name)()
                    taken.append((time.process_time() - start) / calls * 1e6)
    return {name: median(taken) for name, taken in times.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    isolate()
    with mock_server(answer_tokens=200) as server:
        os.sched_setaffinity(0, {CLIENT_CORE})
        cpu = asyncio.run(measure(server.url, arguments.calls, arguments.rounds))
    plain, table = cpu["plain_job"], Table()
    table.row("a plain row's call", f"{plain:.0f} µs of CPU")
    for case, cost in {
        "`model.generate`": cpu["generate"],
        "`model.generate` in a validator, saved": cpu["judged_job"] - cpu["validated_job"],
        "a new `ChatSession` and one send": cpu["chat"],
        "the same inside a row, saved": cpu["job_with_a_chat"] - cpu["custom_job"],
    }.items():
        figure = f"{cost:.0f} µs, {plain / cost:.2f}x a plain call's rate"
        table.row(case, figure, f"at least {TARGET}x", plain / cost >= TARGET)
    return table.missed


if __name__ == "__main__":
    sys.exit(main())
