"""Memory and rate of a --batch-api job against the mock's services: python -m benchmarks.batches [--rows N]."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import STREAMFLOW, Table, isolate, mock_server, run_client
from benchmarks.scale import checked_records, write_prompts

MOST_MB = 200


def check_answers(output: Path, rows: int) -> None:
    for asked, answer in checked_records(output, rows):
        if answer["content"] != f"You said: {asked['content']}":
            raise SystemExit(f"{asked['content']!r} has another row's answer")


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
            write_prompts(prompts, rows)
            model = ["--model", "m", "--base-url", server.url, "--api", api, "--price", "1,1"]
            run = run_client([STREAMFLOW, "generate", prompts, "-o", output, *model, "--batch-api"], server)
            check_answers(output, rows)
            case, bought = f"{rows:,} rows in {'OpenAI' if api == 'chat' else 'Anthropic'} batches", server.stats()
            table.row(f"{case}: peak RSS", f"{run.rss:.0f} MB", f"under {MOST_MB} MB", run.rss < MOST_MB)
            table.row(f"{case}: requests", f"{bought['requests']:,}", "one a row", bought["requests"] == rows)
            table.row(f"{case}: rate", f"{rows / run.wall:,.0f} rows/s, {run.cpu / rows * 1e6:.0f} µs of CPU a row")
            table.row(f"{case}: journal", f"{Path(f'{output}.journal').stat().st_size / 1e6:,.0f} MB")
    return table.missed


if __name__ == "__main__":
    sys.exit(main())
