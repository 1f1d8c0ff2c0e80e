"""Whole jobs, with default settings and the journal on, beside Baseten's client, other peers and bare loops.

Every figure is of a whole process on one core, and every run's output is checked row by row.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import msgspec

from benchmarks.harness import (
    STREAMFLOW,
    Run,
    Server,
    Table,
    interleave,
    isolate,
    mock_server,
    parse_with_cases,
    peer_python,
    run_client,
)

CLI, LIBRARY, BARE, DELUGE, SDK = "CLI", "run_job", "bare loop", "lm-deluge", "openai SDK"
BASETEN, MINIMAL = "baseten-performance-client", "minimal loop"
OURS = (CLI, LIBRARY)
PEERS = {
    BASETEN: ("baseten", "baseten-performance-client==0.1.16", "msgspec"),
    DELUGE: ("lm-deluge", "lm-deluge==0.0.168"),
    SDK: ("openai", "openai[aiohttp]==3.77.0"),
}
DRIVERS = {LIBRARY: "library", BARE: "bare", DELUGE: "deluge", SDK: "sdk", BASETEN: "baseten", MINIMAL: "minimal"}
ANSWER_TOKENS = 200
PROMPT = "Row {}: where is my order, and when will it arrive?"
TOOL_RESULT = ' | lookup said: {"order_id":"mock","status":"shipped"}'
BUSY_SERVER = 0.8


class Said(msgspec.Struct):
    content: str | None = None


class Line(msgspec.Struct):
    messages: list[Said]


class Bench:
    def __init__(self, folder: Path, pythons: dict[str, str], scale: float, repeats: int) -> None:
        self.folder, self.pythons, self.scale, self.repeats = folder, pythons, scale, repeats
        self.table = Table()

    def rows(self, count: int) -> int:
        return max(10, round(count * self.scale))

    def job(self, client: str, server: Server, rows: int, *flags: str, concurrency: int = 256) -> Run:
        prompts = self.folder / f"{rows}.jsonl"
        if not prompts.exists():
            with prompts.open("wb") as file:
                file.writelines(msgspec.json.encode({"prompt": PROMPT.format(i)}) + b"\n" for i in range(rows))
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            out = Path(scratch, "out.jsonl")
            if client == CLI:
                command = [STREAMFLOW, "generate", prompts, "-o", out, "--model", "m", "--base-url", server.url]
                command += ["--concurrency", concurrency]
            else:
                driver = f"benchmarks/clients/{DRIVERS[client]}.py"
                command = [self.pythons.get(client, sys.executable), driver, server.url, prompts, out, concurrency]
            run = run_client([*command, *flags], server)
            check(client, out, rows, TOOL_RESULT if "--tools" in flags else "")
        return run

    def race(self, clients: tuple[str, ...], server: Server, rows: int, *flags: str, **job: int) -> dict[str, Run]:
        jobs = {client: partial(self.job, client, server, rows, *flags, **job) for client in clients}
        return interleave(jobs, self.repeats)

    def show(self, case: str, rows: int, runs: dict[str, Run]) -> None:
        for client, run in runs.items():
            figure = f"{rows / run.wall:,.0f} rows/s, {run.cpu / rows * 1e6:,.0f} µs of CPU a row, {run.rss:.0f} MB"
            warning = " (**server-bound**)" if run.server_share > BUSY_SERVER else ""
            self.table.row(f"{case}: {client}", f"{figure}; server {run.server_share:.0%} busy{warning}")

    def at_least(self, case: str, ratio: float, target: float) -> None:
        self.table.row(case, f"{ratio:.2f}x", f"at least {target}x", ratio >= target)

    def under(self, case: str, value: float, target: float, unit: str = "x") -> None:
        figure = f"{value:.2f}x" if unit == "x" else f"{value:.0f}{unit}"
        self.table.row(case, figure, f"under {target}{unit}", value < target)


def check(client: str, out: Path, rows: int, tool_result: str) -> None:
    """Exit unless each prompt has its own whole answer once; from streamflow, also in order."""
    decode, numbers = msgspec.json.Decoder(Line).decode, []
    with out.open("rb") as lines:
        for line in lines:
            prompt, *_, answer = (message.content for message in decode(line).messages)
            echo = f"You said: {prompt}{tool_result}"
            if answer != echo + " mock" * (ANSWER_TOKENS - 1 - echo.count(" ")):
                raise SystemExit(f"{client} wrote a wrong answer to {prompt!r}: {answer!r}")
            numbers.append(int(prompt[len("Row ") : prompt.index(":")]))
    if (numbers if client in OURS else sorted(numbers)) != list(range(rows)):
        raise SystemExit(f"{client} lost, repeated or misplaced rows: it wrote {len(numbers)} of {rows}")


def plain(bench: Bench, server: Server) -> None:
    rows = bench.rows(50_000)
    jobs = {client: partial(bench.job, client, server, rows) for client in (*OURS, BASETEN, MINIMAL)}
    runs = interleave(jobs, max(bench.repeats, 5))
    bench.show(f"{rows:,} rows", rows, runs)
    for ours in OURS:
        bench.at_least(f"{ours} against {BASETEN}", runs[BASETEN].wall / runs[ours].wall, 1.25)


def slower_peers(bench: Bench, server: Server) -> None:
    rows = bench.rows(50_000)
    runs = bench.race((*OURS, BARE, DELUGE), server, rows)
    bench.show(f"{rows:,} rows", rows, runs)
    for ours in OURS:
        bench.at_least(f"{ours} against lm-deluge", runs[DELUGE].wall / runs[ours].wall, 3)
        bench.at_least(f"{ours} against the bare loop", runs[BARE].wall / runs[ours].wall, 0.8)


def traced(bench: Bench, server: Server) -> None:
    job = partial(bench.job, LIBRARY, server, rows := bench.rows(50_000))
    runs = interleave({"plain": job, "with spans": partial(job, "--spans")}, bench.repeats)
    bench.show(f"{rows:,} rows", rows, runs)
    bench.at_least("with OpenTelemetry's spans, against plain", runs["plain"].wall / runs["with spans"].wall, 0.6)


def streamed(bench: Bench, server: Server) -> None:
    rows = bench.rows(5_000)
    runs = bench.race((*OURS, BARE, SDK), server, rows, "--stream")
    bench.show(f"{rows:,} streams of {ANSWER_TOKENS} chunks", rows, runs)
    for ours in OURS:
        bench.at_least(f"streamed, {ours} against the openai SDK", runs[SDK].wall / runs[ours].wall, 16)


def tools(bench: Bench, server: Server) -> None:
    rows = bench.rows(50_000)
    for ours in OURS:
        job = partial(bench.job, ours, server, rows)
        runs = interleave({"plain": job, ours: partial(job, "--tools", "benchmarks/clients/tools.py")}, bench.repeats)
        without = runs.pop("plain")
        bench.show(f"{rows:,} rows with a tool round", rows, runs)
        bench.at_least(f"a tool round, {ours} against its plain rate", without.wall / runs[ours].wall, 0.4)


def wide(bench: Bench, server: Server) -> None:
    rows = max(4_000, bench.rows(40_000))
    server.configure(latency=1)
    runs = bench.race((*OURS, BARE), server, rows, concurrency=4_000)
    bench.show(f"{rows:,} rows, 4,000 in flight, 1 s latency", rows, runs)
    for ours in OURS:
        bench.under(f"4,000 in flight, {ours}'s time against the bare loop's", runs[ours].wall / runs[BARE].wall, 1.1)


def memory(bench: Bench, server: Server) -> None:
    few, many = bench.rows(100_000), bench.rows(1_000_000)
    for ours in OURS:
        small, large = bench.job(ours, server, few), bench.job(ours, server, many)
        bench.show(f"{many:,} rows", many, {ours: large})
        bench.under(f"{many:,} rows, {ours}'s peak RSS", large.rss, 100, " MB")
        bench.under(f"that against its peak RSS at {few:,} rows", large.rss / small.rss, 1.15)


def straggler(bench: Bench, server: Server) -> None:
    rows = bench.rows(100_000)
    for ours in OURS:
        job = partial(bench.job, ours, server, rows)
        server.configure(slow_prompt=None)
        usual, _ = time_all_but_one(job, server, rows)
        server.configure(slow_prompt=PROMPT.format(0), slow_latency=(delay := 1.5 * usual + 1))
        behind, run = time_all_but_one(job, server, rows)
        case = f"the first of {rows:,} rows takes {delay:.0f} s, {ours}"
        bench.under(f"{case}: the others' time against their usual", behind / usual, 1.1)
        bench.under(f"{case}: peak RSS", run.rss, 100, " MB")


def time_all_but_one(job: Callable[[], Run], server: Server, rows: int) -> tuple[float, Run]:
    """Run `job`, timing from the server's first answer until only one is left."""

    def when_answered(count: int) -> float:
        while server.stats()["answered"] < before + count and not running.done():
            time.sleep(0.05)
        return time.perf_counter()

    before = server.stats()["answered"]
    with ThreadPoolExecutor() as thread:
        running = thread.submit(job)
        start = when_answered(1)
        return when_answered(rows - 1) - start, running.result()


def startup(bench: Bench, server: Server) -> None:
    contenders = {client: partial(bench.job, client, server, 10) for client in (*OURS, SDK)}
    runs = interleave({"--help": partial(run_client, [STREAMFLOW, "--help"]), **contenders}, 2 * bench.repeats + 1)
    bench.table.row("start-up", ", ".join(f"{name} {run.wall * 1000:,.0f} ms" for name, run in runs.items()))
    bench.under("`streamflow --help` against 10 rows on the openai SDK", runs["--help"].wall / runs[SDK].wall, 0.5)
    for ours in OURS:
        bench.under(f"10 rows, {ours} against the openai SDK", runs[ours].wall / runs[SDK].wall, 0.7)


CASES = {
    case.__name__: case for case in (plain, slower_peers, streamed, traced, tools, wide, memory, straggler, startup)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the row counts; the targets assume 1")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each client, of which the median counts")
    arguments = parse_with_cases(parser, CASES)
    pythons = {peer: peer_python(*needs) for peer, needs in PEERS.items()}
    isolate()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), pythons, arguments.scale, arguments.repeats)
        for name in arguments.cases:
            with mock_server(answer_tokens=ANSWER_TOKENS) as server:
                CASES[name](bench, server)
    return bool(bench.table.missed)


if __name__ == "__main__":
    sys.exit(main())
