"""Three chained stages, against a plain job and against curator.

python -m benchmarks.recipes [--rows 100000] [--curator-rows 10000]. Rates are for each second of the client's CPU,
less its start-up, which is the time that it takes for the smallest job. `--curator-rows 0` leaves curator out.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.harness import Run, Server, Table, isolate, mock_server, peer_python, run_client
from benchmarks.scale import write_prompts

CLIENTS = Path(__file__).with_name("clients")
CONCURRENCY = 128
FAN_OUT = 100  # rows out for each topic
FEWEST = FAN_OUT


def calls_for(rows: int) -> int:
    return rows + rows // 10 + rows // FAN_OUT


class Bench:
    def __init__(self, folder: Path, server: Server) -> None:
        self.inputs, self.folder, self.server = folder, folder / "job", server

    def chain(self, rows: int, *, afresh: bool = True) -> Run:
        command = [sys.executable, CLIENTS / "recipe.py", self.server.url, rows // FAN_OUT, self.folder, CONCURRENCY]
        return self._run(command, rows, calls_for(rows) if afresh else 0, afresh=afresh)

    def curator(self, python: str, rows: int) -> Run:
        script = CLIENTS / "recipe_in_curator.py"
        return self._run([python, script, self.server.url, rows // FAN_OUT, self.folder, CONCURRENCY], rows, None)

    def plain(self, rows: int) -> Run:
        """A library job, like the chain, with nothing in its process tuned."""
        arguments = [self.server.url, self._prompts(rows), self.folder / "out.jsonl", CONCURRENCY]
        return self._run([sys.executable, CLIENTS / "library.py", *arguments], rows, rows)

    def _prompts(self, rows: int) -> Path:
        if not (path := self.inputs / f"{rows}.jsonl").exists():
            write_prompts(path, rows)
        return path

    def _run(self, command: list[object], rows: int, requests: int | None, *, afresh: bool = True) -> Run:
        if afresh:
            shutil.rmtree(self.folder, ignore_errors=True)
            self.folder.mkdir()
        before = self.server.stats()["requests"]
        run = run_client(command, self.server)
        if requests not in (None, bought := self.server.stats()["requests"] - before):
            raise SystemExit(f"{bought:,} requests were bought, not {requests:,}")
        with (self.folder / "out.jsonl").open("rb") as out:
            if (written := sum(1 for _ in out)) != rows:
                raise SystemExit(f"{written:,} rows were written, not {rows:,}")
        return run


def chains(bench: Bench, table: Table, rows: int) -> float:
    """Returns the chain's calls a second."""
    chain_start, plain_start = bench.chain(FEWEST), bench.plain(FEWEST)
    half = bench.chain(rows // 2)
    plain = bench.plain(rows)
    chain = bench.chain(rows)
    again = bench.chain(rows, afresh=False)
    rate = (calls_for(rows) - calls_for(FEWEST)) / (chain.cpu - chain_start.cpu)
    plain_rate = (rows - FEWEST) / (plain.cpu - plain_start.cpu)
    figure = f"{rate:,.0f} calls/s ({calls_for(rows) / chain.wall:,.0f} by the clock), {rate / plain_rate:.2f}x"
    table.row(f"three stages, {rows:,} rows out, against a plain job", figure, "0.7x", rate >= 0.7 * plain_rate)
    memory = f"{half.rss:.0f} MB at {rows // 2:,} rows, {chain.rss:.0f} MB at {rows:,}"
    table.row("their peak memory", memory, "flat: within 10%", chain.rss <= 1.1 * half.rss)
    rerun = rows / again.wall
    figure = f"no request; {rerun:,.0f} rows/s by the clock, start-up included; {rows / again.cpu:,.0f} by CPU"
    table.row("the same run again", figure, "20,000 rows/s", rerun >= 20_000)
    return rate


def against_curator(bench: Bench, table: Table, python: str, rows: int, ours: float) -> None:
    start, whole = bench.curator(python, FEWEST), bench.curator(python, rows)
    rate = (calls_for(rows) - calls_for(FEWEST)) / (whole.cpu - start.cpu)
    figure = f"curator {rate:,.0f} calls/s and {whole.rss:.0f} MB at {rows:,} rows out; we are {ours / rate:.1f}x"
    table.row("the same recipe in curator", figure, "5x", ours >= 5 * rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="a multiple of 200")
    parser.add_argument("--curator-rows", type=int, default=10_000, help="a multiple of 100")
    arguments = parser.parse_args()
    curator = peer_python("curator", "bespokelabs-curator==0.1.31") if arguments.curator_rows else None
    isolate()
    with tempfile.TemporaryDirectory() as folder, mock_server(answer_tokens=100) as server:
        bench, table = Bench(Path(folder), server), Table()
        rate = chains(bench, table, arguments.rows)
        if curator is not None:
            against_curator(bench, table, curator, arguments.curator_rows, rate)
    sys.exit(bool(table.missed))


if __name__ == "__main__":
    main()
