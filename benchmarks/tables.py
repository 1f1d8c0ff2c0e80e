"""What each input and each table output costs a whole job, beside a job from JSON Lines to JSON Lines.

    python -m benchmarks.tables [CASE ...] [--rows 1000000] [--repeats 3]

Every job asks the mock over HTTP. A rate is by the CPU time of the whole process, start-up included. Memory is flat if
it grows by no more than a quarter from a tenth of the rows, or by no more than the plain job's does. A frame is the
caller's, so the time and memory of making it are left out.
"""

import argparse
import shutil
import sys
from collections.abc import Callable, Iterable
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread

from benchmarks.datasets import encode, prompts, write_prompts
from benchmarks.harness import STREAMFLOW, Run, Table, interleave, isolate, mock_server, run_client

TARGET = 0.8
CONCURRENCY = 256
SMALL_FILES = 10_000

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


def lines(rows: Iterable[object]) -> bytes:
    return b"".join(encode(row) + b"\n" for row in rows)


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


def measure(table: Table, folder: Path, names: list[str], rows: int, repeats: int) -> None:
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

        cases = {"plain": ("jsonl", "jsonl")} | {name: CASES[name] for name in names}
        for case in cases.values():
            job(10, *case)
        few = {name: job(rows // 10, *case) for name, case in cases.items()}
        runs = interleave({name: partial(job, rows, *case) for name, case in cases.items()}, repeats)
        web.shutdown()
    plain = runs.pop("plain")
    table.row(f"plain, {rows:,} rows", f"{rows / plain.cpu:,.0f} rows/s, {few['plain'].rss:.0f} and {plain.rss:.0f} MB")
    for name, run in runs.items():
        share, before = plain.cpu / run.cpu, few[name].rss
        is_flat = run.rss - before <= max(before / 4, plain.rss - few["plain"].rss)
        figure = f"{share:.2f}x, {before:.0f} and {run.rss:.0f} MB"
        table.row(name, figure, f"{TARGET}x, flat memory", share >= TARGET and is_flat)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--rows", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=1)
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    isolate()
    table = Table()
    with TemporaryDirectory() as folder:
        measure(table, Path(folder), arguments.cases or list(CASES), arguments.rows, arguments.repeats)
    return int(table.missed > 0)


if __name__ == "__main__":
    sys.exit(main())
