"""Each wire format's rate through `run_job`, beside OpenAI chat's. Run it as `python -m benchmarks.formats`."""

import argparse
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.harness import Run, Server, Table, interleave, isolate, mock_server, run_client

FORMATS = {"chat": "OpenAI chat", "messages": "Anthropic Messages", "responses": "OpenAI Responses"}
TARGET = 0.8
STREAMED_SHARE = 5
CLIENT = """
import asyncio, sys
from streamflow import ChatPipeline, get_model, run_job
url, api, mode, prompts, out = sys.argv[1:]
pipeline = ChatPipeline(get_model("m", base_url=url, api=api), stream=mode == "streamed")
asyncio.run(run_job(prompts, out, pipeline, concurrency=256))
"""


def run_format(server: Server, api: str, mode: str, rows: int) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        prompts, out = Path(folder, "prompts.jsonl"), Path(folder, "out.jsonl")
        prompts.write_text("".join(json.dumps({"prompt": f"Question {n}"}) + "\n" for n in range(rows)))
        run = run_client([sys.executable, "-c", CLIENT, server.url, api, mode, prompts, out], server)
        if (written := out.read_bytes().count(b"\n")) != rows:
            raise SystemExit(f"{api} wrote {written} of {rows} rows")
    return run


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000, help=f"plain rows; 1 in {STREAMED_SHARE} as many stream")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    isolate()
    table = Table()
    with mock_server(answer_tokens=200) as server:
        for mode, rows in (("plain", options.rows), ("streamed", options.rows // STREAMED_SHARE)):
            runs = interleave({api: partial(run_format, server, api, mode, rows) for api in FORMATS}, options.repeats)
            for api, run in runs.items():
                case, ratio = f"{FORMATS[api]}, {rows:,} rows, {mode}", runs["chat"].wall / run.wall
                rate, load = f"{rows / run.wall:,.0f} rows/s", f"(server at {run.server_share:.0%} of a core)"
                if api == "chat":
                    table.row(case, f"{rate} {load}")
                else:
                    table.row(case, f"{rate}, {ratio:.2f}x chat {load}", f"{TARGET}x chat", ratio >= TARGET)
    return bool(table.missed)


if __name__ == "__main__":
    sys.exit(main())
