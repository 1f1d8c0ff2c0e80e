"""Pace and money through `streamflow generate`, against the mock. Run it as `python -m benchmarks.pace [CASE...]`."""

import argparse
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.harness import STREAMFLOW, Run, Server, Table, interleave, isolate, mock_server, run_client

SLOTS = 200


def generate(servers: list[Server], rows: int, *flags: object) -> Run:
    """Run a job, and end the benchmark unless it wrote every row in order."""
    with tempfile.TemporaryDirectory() as folder:
        prompts, out = Path(folder, "prompts.jsonl"), Path(folder, "out.jsonl")
        prompts.write_text("".join(json.dumps({"prompt": f"Question {n}"}) + "\n" for n in range(rows)))
        urls = [word for server in servers for word in ("--base-url", server.url)]
        run = run_client([STREAMFLOW, "generate", prompts, "-o", out, "--model", "m", *urls, *flags], servers[0])
        with out.open() as lines:
            if [json.loads(line)["metadata"]["index"] for line in lines] != list(range(rows)):
                raise SystemExit("rows are missing or out of order")
    return run


def unannounced_limit(table: Table, rate: int, rows: int) -> None:
    with mock_server(latency=0.05, rate_limit=rate) as server:
        share = rows / generate([server], rows).wall / rate
        stats = server.stats()
    refused = stats["throttled"] / stats["requests"]
    table.row(
        f"unannounced limit of {rate} requests/s, {rows:,} rows",
        f"{share:.0%} of the limit, {refused:.1%} refused",
        "90% of the limit, under 10% refused",
        share >= 0.9 and refused < 0.1,
    )


def queue(table: Table, sigma: float = 0.0, rows: int = 10_000) -> None:
    def run(*flags: object) -> tuple[float, int]:
        with mock_server(latency=0.2, latency_sigma=sigma, slots=SLOTS) as server:
            return generate([server], rows, *flags).wall, server.stats()["peak_in_flight"]

    best = min(run("--concurrency", fixed)[0] for fixed in (SLOTS, 2 * SLOTS))
    wall, peak = run()
    table.row(
        f"a server that queues past {SLOTS} slots{', answers of unequal length' if sigma else ''}",
        f"{best / wall:.0%} of the best fixed setting, {peak / SLOTS:.1f}x its slots in flight",
        "85%, at most 4x",
        best / wall >= 0.85 and peak <= 4 * SLOTS,
    )


def one_slot(table: Table, rows: int = 24) -> None:
    with mock_server(latency=2, slots=1) as server:
        generate([server], rows)
        stats = server.stats()
    again = stats["requests"] - rows
    figure = f"{again} timeouts, at most {stats['peak_in_flight']} in flight"
    table.row(f"one slot and 2 s a request, {rows} rows", figure, "no timeouts", again == 0)


def three_endpoints(table: Table, rows: int = 16_000, slots: int = 50, killed_at: float = 10.0) -> None:
    latencies = (0.1, 0.2, 0.4)
    with ExitStack() as running:
        servers = [running.enter_context(mock_server(latency=latency, slots=slots)) for latency in latencies]
        job = running.enter_context(ThreadPoolExecutor()).submit(lambda: generate(servers, rows))
        started = time.perf_counter()
        while not (job.done() or servers[0].stats()["requests"]):
            time.sleep(0.02)
        start_up = time.perf_counter() - started
        time.sleep(killed_at)
        servers[1].process.kill()
        wall = job.result().wall - start_up
        lifetimes = (wall, min(killed_at, wall), wall)
    share = rows / sum(slots / latency * seconds for latency, seconds in zip(latencies, lifetimes, strict=True))
    figure = f"{share:.0%} of their summed capacity after {start_up:.1f} s of start-up, every row"
    table.row("three endpoints of unequal speed, one killed midway", figure, "90%", share >= 0.9)


def faults(table: Table, rows: int = 10_000) -> None:
    walls = []
    for share in (0.0, 0.2):
        with mock_server(latency=0.2, fault_rate=share) as server:
            walls.append(generate([server], rows, "--concurrency", 128, "--max-retries", 10).wall)
    table.row("a fifth of attempts failing, 128 in flight", f"{walls[0] / walls[1]:.2f}x the rate with none, every row")


def money(table: Table, rows: int = 25_000) -> None:
    plain = ("--concurrency", 256, "--max-tokens", 256)
    priced = (*plain, "--price", "0.15,0.6")
    jobs = {"plain": plain, "auto": plain[2:], "priced": priced, "budgeted": (*priced, "--budget", 100)}
    with mock_server(answer_tokens=200) as server:
        runs = interleave({name: partial(generate, [server], rows, *flags) for name, flags in jobs.items()})
    for name, run in runs.items():
        ratio = runs["plain"].wall / run.wall
        case, figure = f"{rows:,} instant rows, {name}", f"{rows / run.wall:,.0f} rows/s, {ratio:.2f}x plain"
        table.row(case, figure, *(("0.95x plain", ratio >= 0.95) if name == "priced" else ()))


CASES = {
    "limit": partial(unannounced_limit, rate=300, rows=5000),
    "low-limit": partial(unannounced_limit, rate=5, rows=300),
    "queue": queue,
    "unequal": partial(queue, sigma=0.7),
    "one-slot": one_slot,
    "endpoints": three_endpoints,
    "faults": faults,
    "money": money,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}; by default all")
    names = parser.parse_args().cases or list(CASES)
    if unknown := set(names) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    isolate()
    table = Table()
    for name in names:
        CASES[name](table)
    return bool(table.missed)


if __name__ == "__main__":
    sys.exit(main())
