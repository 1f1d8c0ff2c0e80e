"""What each input and each table output costs a whole job, beside a job from JSON Lines to JSON Lines.

    python -m benchmarks.tables [CASE ...] [--rows 1000000] [--repeats 3]

Every job asks the mock over HTTP. A rate is by the CPU time of the whole process, start-up included. Each case runs on
a tenth of the rows and on all of them, and is printed as it ends; the target is for all of them. Memory is flat if it
grows by no more than a quarter between the two, or by no more than the plain job's does. A frame is the caller's, so
the time and memory of making it are left out.
"""

import argparse
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from threading import Thread
from typing import NamedTuple

import msgspec

from benchmarks.datasets import encode, prompts, write_prompts
from benchmarks.harness import STREAMFLOW, Run, Table, isolate, mock_server, parse_with_cases, run_client

TARGET = 0.8
CONCURRENCY = 256
SMALL_FILES = 10_000
CASES_PER_PLAIN = 6  # then the plain job runs again, in case the machine has drifted

FROM_FRAME = f"""
import asyncio, resource, sys, time, pandas
from streamflow import ChatPipeline, get_model, run_job
frame = pandas.read_parquet(sys.argv[1]).assign(score=0.5, day=pandas.Timestamp("2024-01-02"))
print(time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)
pipeline = ChatPipeline(get_model("m", base_url=sys.argv[3]))
asyncio.run(run_job(frame, sys.argv[2], pipeline, concurrency={CONCURRENCY}))
"""
LAYOUTS: dict[str, Callable[[str], dict[str, object]]] = {
    "sharegpt": lambda text: {"conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "Old."}]},
    "alpaca": lambda text: {"instruction": text, "input": "", "output": "Old."},
    "batch": lambda text: {"custom_id": "a", "body": {"messages": [{"role": "user", "content": text}]}},
}
# Each case's input, the suffix of its output, and its flags.
PLAIN = ("jsonl", "jsonl")
CASES: dict[str, tuple[str, ...]] = {
    "files": ("files", "jsonl"),
    "remote": ("remote", "jsonl"),
    "frame": ("frame", "jsonl"),
    "wrapped": ("wrapped", "jsonl"),
    "headless": ("headless", "jsonl", "--header-line", "0", "--prompt-field", "column_1"),
    "sharegpt": ("sharegpt", "jsonl", "--regenerate", "last"),
    "alpaca": ("alpaca", "jsonl"),
    "batch": ("batch", "jsonl"),
    "csv": ("csv", "csv"),
    "tsv": ("tsv", "tsv"),
    "parquet": ("parquet", "parquet"),
    "xlsx": ("csv", "xlsx"),
}

lines = msgspec.json.Encoder().encode_lines


def write_input(folder: Path, kind: str, rows: int) -> Path:
    path = folder / f"{kind}-{rows}"
    if path.exists():
        return path
    if kind == "files":
        path.mkdir()
        left, each = prompts(rows), -(-rows // SMALL_FILES)
        for number in range(-(-rows // each)):
            (path / f"{number:05}.jsonl").write_bytes(lines(islice(left, each)))
    elif kind == "wrapped":
        path.write_bytes(encode({"version": 1, "data": list(prompts(rows))}))
    elif kind == "headless":
        path.write_bytes(write_prompts(folder, "csv", rows).read_bytes().partition(b"\n")[2])
    elif kind in LAYOUTS:
        path.write_bytes(lines(LAYOUTS[kind](row["prompt"]) for row in prompts(rows)))
    else:
        return write_prompts(folder, {"remote": "jsonl", "frame": "parquet"}.get(kind, kind), rows)
    return path


class QuietFiles(SimpleHTTPRequestHandler):
    def log_message(self, *args: object) -> None:
        pass


@contextmanager
def jobs(folder: Path) -> Iterator[Callable[..., Run]]:
    """A function that runs one job, given its number of rows and its case."""
    with mock_server() as mock, ThreadingHTTPServer(("127.0.0.1", 0), partial(QuietFiles, directory=folder)) as web:
        # Libraries are compiled once, as pip leaves them, and not in every timed run.
        env = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
        Thread(target=web.serve_forever, daemon=True).start()

        def job(rows: int, kind: str, suffix: str, *flags: str) -> Run:
            path, output = write_input(folder, kind, rows), folder / "job" / f"out.{suffix}"
            shutil.rmtree(output.parent, ignore_errors=True)
            output.parent.mkdir()
            if kind == "frame":
                run = run_client([sys.executable, "-c", FROM_FRAME, path, output, mock.url], env=env)
                cpu, rss = map(float, run.stdout.split())
                return run._replace(cpu=run.cpu - cpu, rss=run.rss - rss)
            source = f"http://127.0.0.1:{web.server_port}/{path.name}" if kind == "remote" else path
            model = ["--model", "m", "--base-url", mock.url, "--concurrency", CONCURRENCY]
            return run_client([STREAMFLOW, "generate", source, "-o", output, *model, *flags], env=env)

        yield job
        web.shutdown()


class Cost(NamedTuple):
    """A case's CPU seconds and peak MB, on a tenth of the rows and on all of them."""

    few_cpu: float
    few_rss: float
    cpu: float
    rss: float


def costs(job: Callable[..., Run], names: list[str], rows: int, repeats: int) -> Iterator[tuple[str, Cost]]:
    """Run the plain job and the cases in turn, `repeats` times over, and give each one's medians once it is done."""
    found: defaultdict[str, list[Cost]] = defaultdict(list)
    for _ in range(repeats):
        for name, case in ({"plain": PLAIN} | {name: CASES[name] for name in names}).items():
            if name not in found:
                job(10, *case)  # to compile what it imports
            few, full = job(rows // 10, *case), job(rows, *case)
            found[name].append(Cost(few.cpu, few.rss, full.cpu, full.rss))
            if len(found[name]) == repeats:
                yield name, Cost(*map(median, zip(*found[name], strict=True)))


def report(table: Table, results: Iterator[tuple[str, Cost]], rows: int) -> None:
    _, plain = next(results)
    rates = f"{rows // 10 / plain.few_cpu:,.0f} and {rows / plain.cpu:,.0f} rows/s"
    table.row(f"plain, {rows // 10:,} and {rows:,} rows", f"{rates}, {plain.few_rss:.0f} and {plain.rss:.0f} MB")
    for name, cost in results:
        share, added = plain.cpu / cost.cpu, (cost.cpu - plain.cpu) / rows * 1e6
        is_flat = cost.rss - cost.few_rss <= max(cost.few_rss / 4, plain.rss - plain.few_rss)
        shares = f"{plain.few_cpu / cost.few_cpu:.2f}x and {share:.2f}x ({added:+.0f} µs a row)"
        figure = f"{shares}, {cost.few_rss:.0f} and {cost.rss:.0f} MB"
        table.row(name, figure, f"{TARGET}x, flat memory", share >= TARGET and is_flat)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parse_with_cases(parser, CASES)
    isolate()
    table, names, rows = Table(), list(arguments.cases), arguments.rows
    with TemporaryDirectory() as folder, jobs(Path(folder)) as job:
        for start in range(0, len(names), CASES_PER_PLAIN):
            report(table, costs(job, names[start : start + CASES_PER_PLAIN], rows, arguments.repeats), rows)
    return int(table.missed > 0)


if __name__ == "__main__":
    sys.exit(main())
