"""What saved calls cost and gain, in speed, disk and memory: python -m benchmarks.calls --before PATH [--scale 0.1].

PATH is the `streamflow` command of a release that saves no calls, such as 0.1.0. Rates are rows for each second of the
client's CPU, less its start-up. One-call rows are also set against this code with saving switched off, since the
releases differ in much else.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.harness import STREAMFLOW, Run, Server, Table, interleave, isolate, mock_server, run_client
from benchmarks.scale import write_prompts

ANSWER_TOKENS = 100
TEN_CALLS = """
from streamflow import as_pipeline, get_model, run_loop

@as_pipeline("ten", get_model("m", base_url="{url}", price="1,1"))
async def pipeline(context):
    assert {edit} >= 0
    return await run_loop(context, turns=[context.prompt, *(f"And point {{n}}?" for n in range(9))])
"""
WITHOUT_SAVING = """
from streamflow.cli import main
from streamflow.jobs.scope import RowScope
RowScope.saved_calls = lambda *arguments: None
main()
"""
UNSAVED = [sys.executable, "-c", WITHOUT_SAVING]


class Bench:
    def __init__(self, folder: Path, server: Server) -> None:
        self.folder, self.server, self.table = folder, server, Table()
        self.out, self.journal = folder / "out.jsonl", folder / "out.jsonl.journal"

    def prompts(self, rows: int) -> Path:
        if not (path := self.folder / f"{rows}.jsonl").exists():
            write_prompts(path, rows)
        return path

    def job(self, command: list[object], requests: int, *, afresh: bool = True) -> Run:
        for old in self.folder.glob("out.jsonl*") if afresh else ():
            old.unlink()
        before = self.server.stats()["requests"]
        run = run_client([*command, "-o", self.out, "--concurrency", "128"], self.server)
        if (bought := self.server.stats()["requests"] - before) != requests:
            raise SystemExit(f"{bought:,} requests were bought, not {requests:,}")
        return run

    def one_call(self, program: list[object], rows: int, *flags: str) -> Run:
        model = ["--model", "m", "--base-url", self.server.url, "--price", "1,1"]
        return self.job([*program, "generate", self.prompts(rows), *model, *flags], rows)

    def ten_calls(self, program: list[object], rows: int, *, replay: bool = False) -> Run:
        """A `replay` is of the job that ran last, after an edit of its code that changes no request."""
        (code := self.folder / "ten.py").write_text(TEN_CALLS.format(url=self.server.url, edit=int(replay)))
        command = [*program, "run", code, self.prompts(rows), *["--rerun"] * replay]
        return self.job(command, 0 if replay else 10 * rows, afresh=not replay)

    def compare(self, case: str, rate: float, other: float, least: float) -> None:
        figure = f"{rate / other:.2f}x ({rate:,.0f} against {other:,.0f} rows/s)"
        self.table.row(case, figure, f"at least {least:g}x", rate / other >= least)


def rates(jobs: dict[str, Callable[[int], Run]], rows: int, repeats: int) -> dict[str, float]:
    idle = interleave({name: partial(job, 1) for name, job in jobs.items()}, repeats)
    full = interleave({name: partial(job, rows) for name, job in jobs.items()}, repeats)
    return {name: rows / (full[name].cpu - idle[name].cpu) for name in jobs}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--before", help="without it, only this code is measured, with and without saving")
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the full numbers of rows")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["one-call", "ten-calls", "disk", "memory", "batch-memory"])
    arguments = parser.parse_args()
    isolate()
    programs = {"with saving switched off": UNSAVED} | ({"before": [arguments.before]} if arguments.before else {})
    with tempfile.TemporaryDirectory() as folder, mock_server(answer_tokens=ANSWER_TOKENS) as server:
        bench, everyone = Bench(Path(folder), server), programs | {"now": [STREAMFLOW]}
        if arguments.only in (None, "one-call"):
            jobs = {name: partial(bench.one_call, program) for name, program in everyone.items()}
            rate = rates(jobs, int(30_000 * arguments.scale), arguments.repeats)
            for name in programs:
                bench.compare(f"one-call rows, against {name}", rate["now"], rate[name], 0.97)
        if arguments.only in (None, "ten-calls"):
            jobs = {name: partial(bench.ten_calls, program) for name, program in everyone.items()}
            jobs["replay"] = partial(bench.ten_calls, [STREAMFLOW], replay=True)
            rate = rates(jobs, int(3000 * arguments.scale), arguments.repeats)
            for name in programs:
                bench.compare(f"rows of 10 calls, against {name}", rate["now"], rate[name], 0.85)
            bench.compare("replay, against buying from an instant server", rate["replay"], rate["now"], 3)
        if arguments.only in (None, "disk"):
            for case, job in {"one-call rows": bench.one_call, "rows of 10 calls": bench.ten_calls}.items():
                job([STREAMFLOW], 1000)
                share = 1 + bench.journal.stat().st_size / bench.out.stat().st_size
                bench.table.row(f"{case}: dataset and journal", f"{share:.2f}x the dataset", "under 3x", share < 3)
        rows = int(1_000_000 * arguments.scale)
        for name, flags, most in (("memory", [], 100), ("batch-memory", ["--batch-api"], 200)):
            if arguments.only in (None, name):
                rss = bench.one_call([STREAMFLOW], rows, *flags).rss
                case = f"{rows:,} one-call rows{' in batches' * bool(flags)}: peak RSS"
                bench.table.row(case, f"{rss:.0f} MB", f"under {most} MB", rss < most)
        return bench.table.missed


if __name__ == "__main__":
    sys.exit(main())
