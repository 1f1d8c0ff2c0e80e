"""Jobs on Ray: what a second worker gains with CPU-heavy tools, and the driver's rate and memory."""

import argparse
import asyncio
import json
import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from benchmarks.harness import CLIENT_CORE, SERVER_CORE, Table, isolate
from streamflow import ChatPipeline, as_pipeline, run_job, tool
from streamflow.cli.process import prepare_for_load
from streamflow.jobs.executors.ray.cluster import start_local
from streamflow.jobs.journal.schema import encode_answer
from streamflow.jobs.pipelines.pipeline import Pipeline
from streamflow.llm import usage
from streamflow.llm.config import LoopConfig
from streamflow.llm.messages import AssistantMessage, UserMessage

TOOL_SECONDS = 0.05
ANSWER = AssistantMessage("word " * 200)


def ray_variables(folder: Path) -> dict[str, str]:
    """What keeps a Ray's files in `folder`, whose path must be short, and has it look for nothing past loopback."""
    # Without this file Ray asks which cloud it is on, even with usage reporting off.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return {"HOME": str(folder), "RAY_TMPDIR": str(folder), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@tool
def crunch() -> list[float]:
    """Work for a while, and say from when until when."""
    began, until = time.time(), time.thread_time() + TOOL_SECONDS
    while time.thread_time() < until:
        sum(range(2000))
    return [began, time.time()]


class Instant(Pipeline):
    """A record with a 1 KB answer for next to nothing."""

    def __init__(self) -> None:
        super().__init__("instant", None, LoopConfig())

    async def respond(self, context):
        usage.current_meter.get().record(usage.Usage(20, 200, 220), "m")
        own = {"stop_reason": "stop", "served_model": "instant", "provider": "mock", "request_id": context.run_id}
        return (UserMessage(context.prompt), ANSWER), own


async def canned_worker() -> type:
    """An actor that answers each row with a copy of one record.

    Real workers take longer over a row than the driver does, so on one core they would set the pace.
    """
    from streamflow.jobs.executors.ray import protocol
    from streamflow.jobs.executors.ray.worker import Worker

    record = await Instant().run("PROMPT")
    before, _, after = encode_answer(record).partition(b'"PROMPT"')
    used = protocol.encode(record.metadata["usage"])

    class Canned(Worker):
        async def receive(self, message: bytes) -> None:
            self._started_at = time.monotonic()
            for row in map(protocol.decode_row, protocol.decode_orders(message).rows):
                body = before + protocol.encode(row.prompt.turns[0]) + after
                self._answers.append(protocol.Answer(row.index, body, "instant", used))
            self._client.news.set()

    return Canned


def write_prompts(path: Path, rows: int) -> None:
    with path.open("w") as file:
        file.writelines(f'{{"prompt": "Row {i}: where is my order?"}}\n' for i in range(rows))


def checked_records(out: Path, rows: int):
    """Each record's messages, exiting unless every prompt is there once and in order."""
    count = 0
    with out.open("rb") as lines:
        for count, line in enumerate(lines, 1):
            record = json.loads(line)
            asked, index = record["messages"][0]["content"], record["metadata"]["index"]
            if index != count - 1 or not asked.startswith(f"Row {index}:"):
                raise SystemExit(f"line {count} of the output holds row {index}, {asked!r}")
            yield record["messages"]
    if count != rows:
        raise SystemExit(f"the output has {count:,} of {rows:,} rows")


async def tools(table: Table, folder: Path, rows: int) -> None:
    """Timed from the first tool's start to the last one's end, which leaves start-up aside."""
    write_prompts(prompts := folder / "tools.jsonl", rows)
    rates = []
    for name, options in {"one process": {}, "two workers": {"ray": "local", "workers": 2}}.items():
        await run_job(prompts, out := folder / name, ChatPipeline("mock:echo", tools=[crunch]), **options)
        began, ended = zip(
            *(json.loads(messages[2]["content"]) for messages in checked_records(out, rows)), strict=True
        )
        rates.append(rows / (max(ended) - min(began)))
        table.row(f"tools of 50 ms of CPU: {name}", f"{rates[-1]:.1f} rows/s")
    gain = rates[1] / rates[0]
    table.row("two workers against one process", f"{gain:.2f}x", "at least 1.6x", gain >= 1.6)


async def driver(table: Table, folder: Path, rows: int, workers: int) -> None:
    """The driver has one core, and all the rest of Ray the other. Timed from the first row back to the commit."""
    import ray

    write_prompts(prompts := folder / "driver.jsonl", rows)
    marks = []

    def mark(progress) -> None:
        if progress.completed:
            marks.append((progress.completed, time.perf_counter(), time.process_time()))

    os.sched_setaffinity(0, {SERVER_CORE})
    start_local(ray, num_cpus=workers)
    try:
        for thread in Path("/proc/self/task").iterdir():
            os.sched_setaffinity(int(thread.name), {CLIENT_CORE})
        with patch("streamflow.jobs.executors.ray.pool.Worker", await canned_worker()):
            await run_job(prompts, out := folder / "driver", Instant(), ray="auto", workers=workers, on_progress=mark)
    finally:
        ray.shutdown()
    sum(1 for _ in checked_records(out, rows))
    done, wall, cpu = (last - first for first, last in zip(marks[0], marks[-1], strict=True))
    case = f"the driver, with {workers} workers"
    table.row(
        f"{case}: its CPU", f"{cpu / done * 1e6:.1f} µs a row, or {done / cpu:,.0f} rows/s; {cpu / wall:.0%} busy"
    )
    table.row(f"{case}: by the clock", f"{done / wall:,.0f} rows/s", "at least 30,000", done / wall >= 30_000)


async def memory(table: Table, folder: Path, rows: int) -> None:
    """It must come first, since a process's peak never falls."""

    @as_pipeline("large")
    async def large(context):
        return [{"role": "assistant", "content": "word " * 200_000}]

    await run_job(map(str, range(rows)), folder / "large", large, ray="local", workers=2)
    rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    table.row(f"the driver, with {rows:,} answers of 1 MB: peak RSS", f"{rss:.0f} MB")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", nargs="?", choices=("memory", "tools", "driver"), help="by default all")
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the number of rows")
    parser.add_argument("--workers", type=int, default=2, help="in the driver's case")
    arguments = parser.parse_args()
    isolate()
    prepare_for_load()
    table = Table()
    with tempfile.TemporaryDirectory() as name:
        os.environ |= ray_variables(folder := Path(name))
        if arguments.case in (None, "memory"):
            asyncio.run(memory(table, folder, round(1000 * arguments.scale)))
        if arguments.case in (None, "tools"):
            asyncio.run(tools(table, folder, round(400 * arguments.scale)))
        if arguments.case in (None, "driver"):
            asyncio.run(driver(table, folder, round(500_000 * arguments.scale), arguments.workers))
    return bool(table.missed)


if __name__ == "__main__":
    sys.exit(main())
