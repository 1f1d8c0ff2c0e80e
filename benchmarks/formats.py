"""Each wire format through `run_job`, or with --files each input and output format.

Run it as `python -m benchmarks.formats [--large | --files] [--rows N]`.
"""

import argparse
import csv
import json
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Run, Server, Table, interleave, isolate, mock_server, run_client

FORMATS = {"chat": "OpenAI chat", "messages": "Anthropic Messages", "responses": "OpenAI Responses"}
TARGET = 0.8
STREAMED_SHARE = 5
CLIENT = """
import asyncio, sys, time
import aiohttp  # ahead of the timed part
from streamflow import ChatPipeline, Tool, get_model, run_job
url, api, stream, tools, prompts, out = sys.argv[1:]
schema = {"type": "object", "properties": {name: {"type": "string", "description": "x" * 50} for name in "abcdef"}}
offered = [Tool(f"tool_{n}", "x" * 200, schema, lambda *_: "done") for n in range(int(tools))]
model = get_model("m", base_url=url, api=api)
pipeline = ChatPipeline(model, stream=stream == "True", tools=offered, parameters={"max_tokens": 10**6})
started = time.process_time()
asyncio.run(run_job(prompts, out, pipeline, concurrency=256))
print(time.process_time() - started)
"""
FILES_CLIENT = """
import asyncio, sys, time
from streamflow import ChatPipeline, get_model, run_job
from streamflow.cli.process import prepare_for_load
url, source, out, options, setup = sys.argv[1:]
exec(setup)  # the libraries that a format needs, and a frame that its user would hold already
prepare_for_load()
started = time.perf_counter()
result = asyncio.run(run_job(source, out, ChatPipeline(get_model("m", base_url=url)), concurrency=256, **eval(options)))
print(result.records, time.perf_counter() - started)
"""
SMALL_FILES = 10_000
MEMORY_SHARE, MEMORY_GROWTH = 4, 1.25


class Files(NamedTuple):
    """A job's input and output. One that `holds` its input in memory is not held to flat memory."""

    source: str
    out: str = "out.jsonl"
    options: dict[str, object] = {}  # noqa: RUF012
    setup: str = ""
    holds: bool = False


ARROW = "import pyarrow.parquet as pq"
PLAIN = Files("plain.jsonl")
FILES = {
    "a folder of small files": Files("small"),
    "a CSV with no header": Files("bare.csv", options={"header_line": 0, "prompt_field": "column_2"}),
    "a JSON object with a list": Files("wrapped.json"),
    "ShareGPT, regenerated": Files("sharegpt.jsonl", options={"regenerate": "last"}),
    "Alpaca": Files("alpaca.jsonl"),
    "OpenAI batch lines": Files("batch.jsonl"),
    "rows with their own tools": Files("tools.jsonl", options={"parameters_field": "own"}),
    "a URL, through fsspec": Files("file://plain.jsonl", setup="import fsspec"),
    "an Arrow table": Files("in.parquet", setup=f"{ARROW}; source = pq.read_table(source)", holds=True),
    "a pandas frame": Files("in.parquet", setup="import pandas; source = pandas.read_parquet(source)", holds=True),
    "a polars frame": Files("in.parquet", setup=f"{ARROW}, polars; source = polars.read_parquet(source)", holds=True),
    "a Dataset": Files(
        "in.parquet", setup=f"{ARROW}, datasets as d; source = d.Dataset(pq.read_table(source))", holds=True
    ),
    "CSV to CSV": Files("in.csv", "out.csv"),
    "CSV to TSV": Files("in.csv", "out.tsv"),
    "Parquet to Parquet": Files("in.parquet", "out.parquet", setup=ARROW),
    "CSV to Excel": Files("in.csv", "out.xlsx", setup="import xlsxwriter"),
}


class Case(NamedTuple):
    rows: int
    stream: bool = False
    prompt: str = "Question"
    answer_tokens: int = 200
    tools: int = 0


LARGE = {
    "100 KB prompts": Case(500, prompt="word " * 20_000),
    "100 KB prompts in Chinese": Case(500, prompt="\u95ee\u9898" * 16_667),
    "1 MB answers": Case(50, answer_tokens=200_000),
    "1 MB answers, streamed a word at a time": Case(2, stream=True, answer_tokens=200_000),
    "50 tools, of which one is called": Case(500, tools=50),
}


def run_format(server: Server, api: str, case: Case) -> Run:
    server.configure(answer_tokens=case.answer_tokens)
    with tempfile.TemporaryDirectory() as folder:
        prompts, out = Path(folder, "prompts.jsonl"), Path(folder, "out.jsonl")
        lines = (json.dumps({"prompt": f"{case.prompt} {n}"}, ensure_ascii=False) for n in range(case.rows))
        prompts.write_text("\n".join(lines), encoding="utf-8")
        run = run_client([sys.executable, "-c", CLIENT, server.url, api, case.stream, case.tools, prompts, out], server)
        if (written := out.read_bytes().count(b"\n")) != case.rows:
            raise SystemExit(f"{api} wrote {written} of {case.rows} rows")
    return run


def rates(table: Table, server: Server, case: Case, repeats: int) -> None:
    runs = interleave({api: partial(run_format, server, api, case) for api in FORMATS}, repeats)
    for api, run in runs.items():
        name = f"{FORMATS[api]}, {case.rows:,} rows, {'streamed' if case.stream else 'plain'}"
        rate, load = f"{case.rows / run.wall:,.0f} rows/s", f"(server at {run.server_share:.0%} of a core)"
        if api == "chat":
            table.row(name, f"{rate} {load}")
        else:
            ratio = runs["chat"].wall / run.wall
            table.row(name, f"{rate}, {ratio:.2f}x chat {load}", f"{TARGET}x chat", ratio >= TARGET)


def large_rows(table: Table, server: Server) -> None:
    for name, case in LARGE.items():
        costs = {api: float(run_format(server, api, case).stdout) / case.rows for api in FORMATS}
        table.row(name, "ms of CPU a row: " + ", ".join(f"{api} {cost * 1000:.2f}" for api, cost in costs.items()))


def write_inputs(folder: Path, count: int) -> None:
    """The same questions in each format."""
    import pyarrow.csv
    import pyarrow.parquet

    def rows() -> Iterator[dict[str, object]]:
        return ({"id": n, "prompt": f"Question {n}", "topic": "physics"} for n in range(count))

    tools = [{"name": "look_up", "parameters": {"type": "object", "properties": {"term": {"type": "string"}}}}]
    layouts = {
        "plain": lambda row: row,
        "sharegpt": lambda row: {
            "conversations": [{"from": "human", "value": row["prompt"]}, {"from": "gpt", "value": "An old answer."}]
        },
        "alpaca": lambda row: {"instruction": row["prompt"], "input": "physics", "output": "An old answer."},
        "batch": lambda row: {
            "custom_id": str(row["id"]),
            "body": {"model": "m", "messages": [{"role": "user", "content": row["prompt"]}], "max_tokens": 1000},
        },
        "tools": lambda row: row | {"tools": tools, "own": {"seed": row["id"]}},
    }
    for name, layout in layouts.items():
        with (folder / f"{name}.jsonl").open("w") as file:
            file.writelines(json.dumps(layout(row)) + "\n" for row in rows())
    lines = (folder / "plain.jsonl").read_text().splitlines()
    (folder / "wrapped.json").write_text('{"version": 1, "data": [\n' + ",\n".join(lines) + "]}")
    (folder / "small").mkdir()
    files = min(SMALL_FILES, count // 10)
    for number in range(files):
        (folder / "small" / f"{number:05}.jsonl").write_text("\n".join(lines[number::files]))
    for name, header in (("in.csv", [["id", "prompt", "topic"]]), ("bare.csv", [])):
        with (folder / name).open("w", newline="") as file:
            csv.writer(file).writerows([*header, *(row.values() for row in rows())])
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(folder / "in.csv"), folder / "in.parquet")


def run_files(server: Server, folder: Path, files: Files, count: int) -> Run:
    """Its `wall` is that of the job alone."""
    scheme, _, name = files.source.rpartition("//")
    source = f"{scheme}//{folder / name}" if scheme else folder / name
    with tempfile.TemporaryDirectory(dir=folder.parent) as outputs:
        arguments = [server.url, source, Path(outputs, files.out), files.options, files.setup]
        run = run_client([sys.executable, "-c", FILES_CLIENT, *arguments], server)
    written, seconds = run.stdout.split()
    if int(written) != count:
        raise SystemExit(f"{files} wrote {written} of {count} rows")
    return run._replace(wall=float(seconds))


def file_rates(table: Table, server: Server, count: int, repeats: int, only: str) -> None:
    """Memory is flat if the peak is about that of a job of a quarter of the rows."""
    cases = {"JSON Lines": PLAIN} | {name: files for name, files in FILES.items() if only.lower() in name.lower()}
    fewer = count // MEMORY_SHARE
    with tempfile.TemporaryDirectory() as root:
        folders = {size: Path(root, str(size)) for size in (count, fewer)}
        for size, folder in folders.items():
            folder.mkdir()
            write_inputs(folder, size)
        jobs = {name: partial(run_files, server, folders[count], files, count) for name, files in cases.items()}
        runs = interleave(jobs, repeats)
        for name, run in runs.items():
            rate, ratio = f"{count / run.wall:,.0f} rows/s", runs["JSON Lines"].wall / run.wall
            if cases[name] is PLAIN:
                table.row(f"{name}, {count:,} rows", f"{rate}, {run.rss:.0f} MB")
                continue
            table.row(name, f"{rate}, {ratio:.2f}x plain", f"{TARGET}x plain", ratio >= TARGET)
            if not cases[name].holds:
                small = run_files(server, folders[fewer], cases[name], fewer).rss
                figure = f"{run.rss:.0f} MB, and {small:.0f} MB at {fewer:,} rows"
                table.row(f"{name}: memory", figure, f"at most {MEMORY_GROWTH}x", run.rss <= MEMORY_GROWTH * small)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000, help=f"plain rows; 1 in {STREAMED_SHARE} as many stream")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--large", action="store_true", help="time large prompts, answers and sets of tools instead")
    parser.add_argument("--files", action="store_true", help="time each input and output format instead")
    parser.add_argument("--only", default="", help="with --files, only the cases whose name holds this")
    options = parser.parse_args()
    isolate()
    table = Table()
    with mock_server() as server:
        if options.files:
            server.configure(answer_tokens=Case(0).answer_tokens)
            file_rates(table, server, options.rows, options.repeats, options.only)
        elif options.large:
            large_rows(table, server)
        else:
            rates(table, server, Case(options.rows), options.repeats)
            rates(table, server, Case(options.rows // STREAMED_SHARE, stream=True), options.repeats)
    return bool(table.missed)


if __name__ == "__main__":
    sys.exit(main())
