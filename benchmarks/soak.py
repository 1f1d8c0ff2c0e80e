"""A long job of short rows, with faults on and three kills: its order, memory, pace, resumes and disk.

`--resume` instead times only the resume of a long job, with its input unchanged and with a row put in at the top.
"""

import argparse
import asyncio
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.harness import CLIENT_CORE, STREAMFLOW, Server, Table, isolate, mock_server
from benchmarks.scale import checked_records, write_prompts
from streamflow import ChatPipeline, run_job
from streamflow.cli.process import prepare_for_load
from streamflow.providers.scripted import MockModel

KILLS = (0.1, 0.4, 0.7)
LOOK_SECONDS = 0.05
RESUME_SECONDS = 2.1  # at 1,000,000 rows


class Soak:
    """`moments` holds the time at which the mock gave its first answer, and then each tenth of them."""

    def __init__(self, folder: Path, server: Server, rows: int) -> None:
        self.server, self.rows = server, rows
        self.prompts, self.out, self.log = folder / "prompts.jsonl", folder / "out.jsonl", folder / "stderr"
        self.moments: list[float] = []
        self.rss = self.disk = 0.0
        write_prompts(self.prompts, rows)

    def run(self, kill_at: float | None) -> float:
        """Run the job until that share is answered, or to its end. Returns the seconds until its first request."""
        command = ["taskset", "-c", str(CLIENT_CORE), STREAMFLOW, "generate", self.prompts, "-o", self.out]
        command += ["--model", "m", "--base-url", self.server.url, "--concurrency", "256"]
        time.sleep(10 * LOOK_SECONDS)  # for the mock to get through what a killed job had sent
        before, began, first = self.server.stats()["requests"], time.perf_counter(), None
        with self.log.open("w") as log, subprocess.Popen(command, stderr=log) as job:
            try:
                while True:
                    time.sleep(LOOK_SECONDS)
                    ended, stats, now = job.poll() is not None, self.server.stats(), time.perf_counter()
                    if first is None and stats["requests"] > before:
                        first = now - began
                    while stats["answered"] >= max(1, self.rows * len(self.moments) // 10):
                        self.moments.append(now)
                    if ended:
                        break
                    self.measure(job.pid)
                    if kill_at is not None and stats["answered"] >= self.rows * kill_at:
                        return first
            finally:
                job.kill()
        if job.returncode or kill_at is not None:
            raise SystemExit(f"the job exited with {job.returncode}:\n{self.log.read_text()[-3000:]}")
        return first

    def measure(self, pid: int) -> None:
        if peak := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            self.rss = max(self.rss, int(peak[1]) * 1024 / 1e6)
        with suppress(FileNotFoundError):
            self.disk = max(self.disk, sum(path.stat().st_size for path in self.out.parent.glob("out.jsonl*")))


def soak(table: Table, folder: Path, rows: int) -> None:
    with mock_server(fault_rate=0.01) as server:
        job = Soak(folder, server, rows)
        _, *resumes = (job.run(kill_at) for kill_at in (*KILLS, None))
        stats = server.stats()
    for asked, answer in checked_records(job.out, rows):
        if answer["content"] != f"You said: {asked['content']}":
            raise SystemExit(f"{asked['content']!r} has the answer {answer['content']!r}")
    table.row(f"{rows:,} rows, {stats['failed']:,} faults, 3 kills", "every row once and in order", "the same", True)
    table.row("answers bought again after the kills", f"{stats['answered'] - rows:,}")
    table.row("peak RSS", f"{job.rss:.0f} MB", "under 150 MB", job.rss < 150)
    first, last = job.moments[1] - job.moments[0], job.moments[10] - job.moments[9]
    pace = f"{last / first:.2f}x the time ({rows / 10 / last:,.0f} rows/s against {rows / 10 / first:,.0f})"
    table.row("the last tenth against the first", pace, "at most 1.15x", last / first <= 1.15)
    for share, seconds in zip(KILLS, resumes, strict=True):
        target = ("within 10 s", seconds <= 10) if rows * share <= 1_000_000 else ()
        table.row(f"the first request of a resume at {rows * share:,.0f} rows", f"{seconds:.1f} s", *target)
    size, journal = job.out.stat().st_size, (folder / "out.jsonl.journal").stat().st_size
    parts = f"the dataset {size / rows:.0f} bytes a row, the journal {journal / rows:.0f}"
    table.row("peak disk", f"{job.disk / 1e9:.2f} GB, {job.disk / size:.2f}x the dataset ({parts})")


class Timed(MockModel):
    def __init__(self) -> None:
        super().__init__()
        self.calls, self.first = 0, 0.0

    async def complete(self, request, listen=None):
        self.calls, self.first = self.calls + 1, self.first or time.perf_counter()
        return await super().complete(request, listen)


async def resume(table: Table, folder: Path, rows: int) -> None:
    """Each resume has one row to buy. For an unchanged input it is the last."""
    prompts, out = folder / "prompts.jsonl", folder / "out.jsonl"
    write_prompts(prompts, rows)
    await run_job(prompts, out, ChatPipeline(Timed()))
    write_prompts(prompts, rows + 1)
    for case, top in {"unchanged": b"", "with a row put in at the top": b'{"prompt": "New"}\n'}.items():
        with prompts.open("rb") as old, (edited := folder / "edited").open("wb") as new:
            new.write(top)
            shutil.copyfileobj(old, new)
        edited.replace(prompts)
        out.unlink()  # as after a kill
        began = time.perf_counter()
        await run_job(prompts, out, ChatPipeline(model := Timed()))
        if model.calls != 1:
            raise SystemExit(f"the resume bought {model.calls:,} rows")
        first, whole = model.first - began, time.perf_counter() - began
        figure = f"first request after {first:.2f} s, dataset after {whole:.1f} s"
        most = RESUME_SECONDS * rows / 1_000_000
        table.row(f"a resume at {rows:,} rows, {case}", figure, *(() if top else (f"within {most:g} s", first <= most)))
    rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6
    table.row("peak RSS, of the job and both resumes", f"{rss:.0f} MB", "under 100 MB", rss < 100)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, help="by default 10,000,000, or with --resume 1,000,000")
    parser.add_argument("--resume", action="store_true")
    arguments = parser.parse_args()
    isolate()
    table = Table()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.resume:
            prepare_for_load()
            asyncio.run(resume(table, Path(folder), arguments.rows or 1_000_000))
        else:
            soak(table, Path(folder), arguments.rows or 10_000_000)
    return bool(table.missed)


if __name__ == "__main__":
    sys.exit(main())
