"""Readers, export, inspect and merge: rate, linear time and flat memory; and what inputs and checks cost a whole job.

    python -m benchmarks.datasets [CASE ...] [--scale 0.1]

Each figure is of one process on one core. Rates are in CPU seconds, less those of the same process on ten rows.
"""

import argparse
import csv
import gzip
import shutil
import sys
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import msgspec

from benchmarks.harness import STREAMFLOW, Run, Table, interleave, isolate, mock_server, parse_with_cases, run_client
from streamflow.jobs.journal.schema import LINE_END, Shard

FEW = 10
SHARDS = 4
TEMPLATE = "On {{ topic }}: {{ prompt }}"
SCHEMA = {"type": "object", "properties": {"answer": {"type": "string"}}, "required": ["answer"]}
SUFFIXES = ("jsonl", "jsonl.gz", "json", "csv", "tsv", "txt", "parquet")

READ = """
import asyncio, sys
from streamflow.jobs.inputs import InputOptions, read_prompts
async def main(rows, path, template=None):
    async for prompt in read_prompts(path, InputOptions(template=template)):
        rows -= prompt.error is None
    assert rows == 0
asyncio.run(main(int(sys.argv[1]), *sys.argv[2:]))
"""
BARE = """
import sys, msgspec
decode = msgspec.json.Decoder().decode
for line in open(sys.argv[1], "rb"):
    decode(line)
"""

encode = msgspec.json.Encoder().encode

SHAPED_ROWS = 50
WORDS = "Объясни, 为什么\n"
TURN = [{"role": "user", "content": WORDS * 10}, {"role": "assistant", "content": WORDS * 10}]
SHAPES: dict[str, Callable[[int], bytes]] = {
    "long.jsonl": lambda n: (encode({"prompt": WORDS * n}) + b"\n") * SHAPED_ROWS,
    "long.json": lambda n: encode([{"prompt": WORDS * n}] * SHAPED_ROWS),
    "long.csv": lambda n: b"id,prompt\n" + f'1,"{WORDS * n}"\n'.encode() * SHAPED_ROWS,
    "wide.csv": lambda n: (
        b"Prompt%b\n" % b"".join(b",c%d" % i for i in range(n)) + b"a%b\n" % (b",x" * n) * SHAPED_ROWS
    ),
    "turns.jsonl": lambda n: (encode({"messages": TURN * (n // 20), "prompt": "And?"}) + b"\n") * SHAPED_ROWS,
}


def prompts(rows: int) -> Iterator[dict[str, str]]:
    for n in range(rows):
        yield {"prompt": f"Explain, in plain words and with an example, why item {n} matters.", "topic": f"t{n % 97}"}


def write_prompts(folder: Path, suffix: str, rows: int) -> Path:
    path = folder / f"prompts-{rows}.{suffix}"
    if path.exists():
        return path
    if suffix == "parquet":
        import pyarrow.json
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.json.read_json(write_prompts(folder, "jsonl", rows)), path)
    elif suffix == "jsonl.gz":
        path.write_bytes(gzip.compress(write_prompts(folder, "jsonl", rows).read_bytes(), 1))
    elif suffix in ("csv", "tsv"):
        with path.open("w", newline="") as file:
            writer = csv.writer(file, delimiter="," if suffix == "csv" else "\t")
            writer.writerow(["prompt", "topic"])
            writer.writerows(row.values() for row in prompts(rows))
    elif suffix == "json":
        path.write_bytes(encode(list(prompts(rows))))
    else:
        line = encode if suffix == "jsonl" else lambda row: row["prompt"].encode()
        path.write_bytes(b"".join(line(row) + b"\n" for row in prompts(rows)))
    return path


def write_dataset(folder: Path, rows: int) -> Path:
    """Rows of about 1 KB, one in ten with a tool call."""
    path = folder / f"dataset-{rows}.jsonl"
    if path.exists():
        return path
    call = {"id": "c", "type": "function", "function": {"name": "look_up", "arguments": '{"item": 7}'}}
    step = [
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "name": "look_up", "content": "found"},
    ]
    with path.open("wb") as file:
        for n, row in enumerate(prompts(rows)):
            words = 40 + n * 7919 % 160
            answer = {"role": "assistant", "content": "word " * words}
            messages = [{"role": "user", "content": row["prompt"]}, *step * (n % 10 == 0), answer]
            usage = {"prompt_tokens": 20, "completion_tokens": words, "total_tokens": 20 + words, "cost_usd": 1e-4}
            metadata = {"job_id": "j", "model": "m", "duration_ms": n * 31 % 9000, "usage": usage, "index": n}
            file.write(encode({"messages": messages, "metadata": metadata | {"input": row}}) + b"\n")
    return path


def write_shards(folder: Path, rows: int) -> list[Path]:
    paths = [folder / f"shard-{index}.jsonl" for index in range(SHARDS)]
    for index, path in enumerate(paths):
        ending = Shard(index, SHARDS, rows, "input", "settings").ending
        with write_dataset(folder, rows).open("rb") as lines, path.open("wb") as file:
            file.writelines(line.removesuffix(LINE_END) + ending for line in islice(lines, index, None, SHARDS))
    return paths


def scaling(table: Table, name: str, command: Callable[[int], list[object]], rows: int) -> float:
    """Report the rate at a tenth of `rows` and at all of them, and return the latter."""
    idle, small, large = (run_client(command(n)) for n in (FEW, rows // 10, rows))
    before, rate = rows / 10 / max(small.cpu - idle.cpu, 1e-3), rows / max(large.cpu - idle.cpu, 1e-3)
    figure = f"{before:,.0f} and {rate:,.0f} rows/s, {small.rss:.0f} and {large.rss:.0f} MB"
    # Start-up is left in here, since its jitter would swamp the short run.
    met = large.cpu <= 12.5 * small.cpu and large.rss <= 1.25 * small.rss
    table.row(f"{name}, {rows // 10:,} and {rows:,} rows", figure, "linear time, flat memory", met)
    return rate


def read(table: Table, folder: Path, rows: int) -> None:
    def command(suffix: str, *template: str) -> Callable[[int], list[object]]:
        return lambda n: [sys.executable, "-c", READ, n, write_prompts(folder, suffix, n), *template]

    rates = {suffix: scaling(table, f"read {suffix}", command(suffix), rows) for suffix in SUFFIXES}
    scaling(table, "read jsonl with a template", command("jsonl", TEMPLATE), rows)
    idle, bare = (run_client([sys.executable, "-c", BARE, write_prompts(folder, "jsonl", n)]) for n in (FEW, rows))
    share = rates["jsonl"] * (bare.cpu - idle.cpu) / rows
    figure = f"{rates['jsonl']:,.0f} rows/s, {share:.2f}x a bare msgspec loop"
    table.row("read JSON Lines", figure, "300,000 rows/s or 0.4x", rates["jsonl"] >= 300_000 or share >= 0.4)


def shapes(table: Table, folder: Path, rows: int) -> None:
    """Rows that are long, wide or of many turns, at one size and at four times it."""
    for name, content in SHAPES.items():
        runs = []
        for size in (1, rows // 100, rows // 25):
            (path := folder / f"shape-{name}").write_bytes(content(size))
            runs.append(run_client([sys.executable, "-c", READ, SHAPED_ROWS, path]))
        idle, small, large = (run.cpu for run in runs)
        figure = f"{path.stat().st_size / 1e6 / max(large - idle, 1e-3):,.0f} MB/s"
        table.row(f"read {name}", figure, "linear time", large <= 5 * small)


def merge(table: Table, folder: Path, rows: int) -> None:
    def command(rows: int) -> list[object]:
        return [STREAMFLOW, "merge", *write_shards(folder, rows), "-o", folder / "merged"]

    scaling(table, f"merge {SHARDS} shards", command, rows)


def _on_dataset(folder: Path, verb: str, flags: list[object], rows: int) -> list[object]:
    return [STREAMFLOW, verb, write_dataset(folder, rows), *flags]


def export(table: Table, folder: Path, rows: int) -> None:
    for kind in ("trl", "kto", "openai", "sharegpt", "parquet"):
        flags = ["--format", kind, "-o", folder / "exported"]
        scaling(table, f"export {kind}", partial(_on_dataset, folder, "export", flags), rows)


def inspect(table: Table, folder: Path, rows: int) -> None:
    scaling(table, "inspect --html", partial(_on_dataset, folder, "inspect", ["--html", folder / "page.html"]), rows)


def job(table: Table, folder: Path, rows: int) -> None:
    """A whole job against the mock over HTTP, by its CPU time."""
    rows //= 50
    (schema := folder / "schema.json").write_bytes(encode(SCHEMA))
    variants = {suffix: (suffix, []) for suffix in SUFFIXES}
    variants |= {"template": ("jsonl", ["--template", TEMPLATE]), "schema": ("jsonl", ["--schema", schema])}
    numbers = count()
    with mock_server() as server:

        def generate(suffix: str, flags: list[object]) -> Run:
            (out := folder / f"job-{next(numbers)}").mkdir()
            common = ["-o", out / "d.jsonl", "--model", "m", "--base-url", server.url, "--concurrency", 256]
            run = run_client([STREAMFLOW, "generate", write_prompts(folder, suffix, rows), *common, *flags])
            shutil.rmtree(out)
            return run

        runs = interleave({name: partial(generate, *variant) for name, variant in variants.items()})
    plain = runs.pop("jsonl").cpu
    table.row(f"whole job from jsonl, {rows:,} rows", f"{rows / plain:,.0f} rows/s, with start-up")
    for name, run in runs.items():
        table.row(f"whole job with {name}", f"{plain / run.cpu:.2f}x", "0.7x", plain / run.cpu >= 0.7)


CASES = {case.__name__: case for case in (read, shapes, export, inspect, merge, job)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--scale", type=float, default=1.0, help="the share of a million rows to use")
    arguments = parse_with_cases(parser, CASES)
    isolate()
    table = Table()
    with TemporaryDirectory() as folder:
        for name in arguments.cases:
            CASES[name](table, Path(folder), int(1_000_000 * arguments.scale))
    return int(table.missed > 0)


if __name__ == "__main__":
    sys.exit(main())
