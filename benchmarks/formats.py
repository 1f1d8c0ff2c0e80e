"""Each wire format through `run_job`. Run it as `python -m benchmarks.formats [--large]`."""

import argparse
import json
import sys
import tempfile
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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000, help=f"plain rows; 1 in {STREAMED_SHARE} as many stream")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--large", action="store_true", help="time large prompts, answers and sets of tools instead")
    options = parser.parse_args()
    isolate()
    table = Table()
    with mock_server() as server:
        if options.large:
            large_rows(table, server)
        else:
            rates(table, server, Case(options.rows), options.repeats)
            rates(table, server, Case(options.rows // STREAMED_SHARE, stream=True), options.repeats)
    return bool(table.missed)


if __name__ == "__main__":
    sys.exit(main())
