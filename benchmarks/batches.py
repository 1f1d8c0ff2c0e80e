"""Memory and rate of a --batch-api job against the mock's services: python -m benchmarks.batches [--rows N]."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import STREAMFLOW, Table, isolate, mock_server, run_client

MOST_MB = 150


def check_order(output: Path, rows: int) -> None:
    count = 0
    with output.open("rb") as lines:
        for count, line in enumerate(lines, 1):
            if json.loads(line)["messages"][-1]["content"] != f"You said: Question {count - 1}":
                raise SystemExit(f"line {count} is not the answer to its prompt")
    if count != rows:
        raise SystemExit(f"{count:,} of {rows:,} rows were written")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--api", choices=["chat", "messages"], action="append", help="by default, both")
    arguments = parser.parse_args()
    isolate()
    rows, table = arguments.rows, Table()
    for api in arguments.api or ["chat", "messages"]:
        with tempfile.TemporaryDirectory() as folder, mock_server() as server:
            prompts, output = Path(folder, "prompts.jsonl"), Path(folder, "out.jsonl")
            with prompts.open("w") as file:
                file.writelines(f'{{"prompt": "Question {number}"}}\n' for number in range(rows))
            model = ["--model", "m", "--base-url", server.url, "--api", api, "--price", "1,1"]
            run = run_client([STREAMFLOW, "generate", prompts, "-o", output, *model, "--batch-api"], server)
            check_order(output, rows)
            case, bought = f"{rows:,} rows in {'OpenAI' if api == 'chat' else 'Anthropic'} batches", server.stats()
            table.row(f"{case}: peak RSS", f"{run.rss:.0f} MB", f"under {MOST_MB} MB", run.rss < MOST_MB)
            table.row(f"{case}: requests", f"{bought['requests']:,}", "one a row", bought["requests"] == rows)
            table.row(f"{case}: rate", f"{rows / run.wall:,.0f} rows/s, {run.cpu / rows * 1e6:.0f} µs of CPU a row")
            table.row(f"{case}: journal", f"{Path(f'{output}.journal').stat().st_size / 1e6:,.0f} MB")
    return table.missed


if __name__ == "__main__":
    sys.exit(main())
