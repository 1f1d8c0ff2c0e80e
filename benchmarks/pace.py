"""Pace and money through `streamflow generate`, against the mock. Run it as `python -m benchmarks.pace [CASE...]`."""

import argparse
import json
import math
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path

from benchmarks.harness import (
    STREAMFLOW,
    Run,
    Server,
    Table,
    interleave,
    isolate,
    mock_server,
    parse_with_cases,
    run_client,
)

SLOTS = 200
NOBODY = "http://127.0.0.1:1/v1"  # in the benchmark's own network, where nothing else listens


def generate(servers: list[Server], rows: int, *flags: object, samples: int = 1) -> Run:
    """Run a job, and end the benchmark unless it wrote every row in order."""
    with tempfile.TemporaryDirectory() as folder:
        prompts, out = Path(folder, "prompts.jsonl"), Path(folder, "out.jsonl")
        prompts.write_text("".join(json.dumps({"prompt": f"Question {n}"}) + "\n" for n in range(rows)))
        urls = [word for server in servers for word in ("--base-url", server.url)]
        flags += ("--samples", samples) if samples > 1 else ()
        run = run_client([STREAMFLOW, "generate", prompts, "-o", out, "--model", "m", *urls, *flags], servers[0])
        with out.open() as lines:
            if [json.loads(line)["metadata"]["index"] for line in lines] != list(range(rows * samples)):
                raise SystemExit("rows are missing or out of order")
    return run


@contextmanager
def mock_servers(*each: dict[str, object]) -> Iterator[list[Server]]:
    with ExitStack() as running:
        yield [running.enter_context(mock_server(**options)) for options in each]


class Progress:
    """A job's answers over time, as `servers` count them, from its first request."""

    def __init__(self, servers: list[Server], rows: int, *flags: object) -> None:
        self.counts = [(0.0, 0)]
        with ThreadPoolExecutor() as threads:
            job = threads.submit(generate, servers, rows, *flags)
            while not (job.done() or any(server.stats()["requests"] for server in servers)):
                time.sleep(0.01)
            began = time.perf_counter()
            while self.counts[-1][1] < rows and not (job.done() and job.exception()):
                time.sleep(0.05)
                answered = sum(server.stats()["answered"] for server in servers)
                self.counts.append((time.perf_counter() - began, answered))
            job.result()
        self.seconds = self.counts[-1][0]

    def rate(self, start: float, end: float) -> float:
        """Answers a second between two times."""
        before, after = (max(count for at, count in self.counts if at <= limit) for limit in (start, end))
        return (after - before) / (end - start)


def places(log: Path) -> dict[str, list[str]]:
    """The URL of each request in a request log, by its conversation's first message."""
    found = defaultdict(list)
    for line in log.read_text().splitlines():
        request = json.loads(line)["request"]
        found[request["body"]["messages"][0]["content"]].append(request["url"])
    return found


def follow_ups(table: Table, rows: int = 300) -> None:
    def run(routing: str) -> tuple[float, float, float]:
        replica = {"latency": 0.05, "slots": 8, "prefill_rate": 5000, "prefix_cache": 10**7, "answer_tokens": 20}
        with mock_servers(*[replica] * 4) as servers, tempfile.TemporaryDirectory() as folder:
            log, urls = Path(folder, "log"), [server.url for server in servers]
            client = [sys.executable, "benchmarks/clients/conversations.py", rows, log, routing, *urls]
            seconds = float(run_client(client).stdout)
            stayed = sum(first == then for each in places(log).values() for first, then in pairwise(each))
            tokens = sum((Counter(server.stats()) for server in servers), Counter())
        return rows / seconds, stayed / (7 * rows), tokens["cached_tokens"] / tokens["prompt_tokens"]

    (rate, stayed, cached), (load_rate, load_stayed, load_cached) = run("sticky"), run("load")
    table.row(
        "four replicas with prefix caches, rows of 8 turns with pauses",
        f"{stayed:.0%} of follow-ups stay and {cached:.0%} of prompt tokens are cached, at {rate / load_rate:.1f}x the "
        f"rate of routing by load alone ({load_stayed:.0%} and {load_cached:.0%})",
        "95% stay, 2x",
        stayed >= 0.95 and rate >= 2 * load_rate,
    )


def samples(table: Table, prompts: int = 150, each: int = 8) -> None:
    replica = {"latency": 0.5, "latency_sigma": 0.3, "slots": 16}
    with mock_servers(*[replica] * 4) as servers, tempfile.TemporaryDirectory() as folder:
        generate(servers, prompts, "--log-requests", log := Path(folder, "log"), samples=each)
        share = sum(max(Counter(urls).values()) for urls in places(log).values()) / (prompts * each)
    table.row(f"four replicas, {each} samples a prompt", f"{share:.0%} at their prompt's replica", "95%", share >= 0.95)


def stray_refusal(table: Table, rows: int = 1000) -> None:
    seconds = []
    for outage in (0, 1e-6):
        with mock_server(latency=0.5, slots=50, outage=outage, outage_after=20, outage_fault="429") as server:
            seconds.append(Progress([server], rows).seconds)
            refused = server.stats()["failed"]
    ratio = seconds[1] / seconds[0]
    table.row(f"{refused} stray 429 early in a job", f"{ratio:.2f}x as long", "1.1x", refused == 1 and ratio <= 1.1)


def ramp(table: Table, case: str, latencies: Sequence[float], slots: int, dead: bool = False) -> None:
    """The rate is that of the seventh to tenth round trips of the slowest endpoint, which takes a second."""
    capacity = sum(slots / latency for latency in latencies)
    with mock_servers(*({"latency": latency, "slots": slots} for latency in latencies)) as servers:
        progress = Progress(servers, int(20 * capacity), *(("--base-url", NOBODY) if dead else ()))
    reached, overall = progress.rate(6.5, 10.5) / capacity, progress.rate(0, 15.5) / capacity
    figure = f"{reached:.0%} of capacity by the tenth round trip, and {overall:.0%} over the first 15 s"
    table.row(case, figure, "85% within ten round trips", reached >= 0.85)


def batching(table: Table, rows: int = 10_000, latency: float = 0.25, slowdown: int = 6, sigma: float = 0.3) -> None:
    with mock_server(latency=latency, latency_sigma=sigma, saturation=512, slowdown=slowdown) as server:
        progress = Progress([server], rows)
    peak = 512 / (latency * slowdown * math.exp(sigma**2 / 2))
    settled, overall = progress.rate(progress.seconds / 3, progress.seconds * 0.9), rows / progress.seconds
    figure = f"{settled / peak:.0%} of its peak once settled, and {overall / peak:.0%} over {progress.seconds:.0f} s"
    table.row("a server whose throughput rises to 512 in flight", figure, "90%", settled >= 0.9 * peak)


def unannounced_limit(table: Table, rate: int, rows: int, burst: int | None = None) -> None:
    with mock_server(latency=0.05, rate_limit=rate, burst=burst) as server:
        share = rows / generate([server], rows).wall / rate
        stats = server.stats()
    refused = stats["throttled"] / stats["requests"]
    table.row(
        f"unannounced limit of {rate} requests/s{' with no burst' if burst == 1 else ''}, {rows:,} rows",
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
        least = {"priced": 0.95, "budgeted": 0.85}.get(name)
        table.row(case, figure, *((f"{least}x plain", ratio >= least) if least else ()))


CASES = {
    "limit": partial(unannounced_limit, rate=300, rows=5000),
    "low-limit": partial(unannounced_limit, rate=5, rows=300),
    "no-burst": partial(unannounced_limit, rate=20, rows=1000, burst=1),
    "follow-ups": follow_ups,
    "samples": samples,
    "stray": stray_refusal,
    "slow-and-fast": partial(ramp, case="endpoints of 0.25 s and 1 s", latencies=(0.25, 1), slots=32),
    "dead-and-live": partial(ramp, case="a dead endpoint and one of 1 s", latencies=(1,), slots=200, dead=True),
    "far": partial(ramp, case="1 s latency, 500 slots", latencies=(1,), slots=500),
    "batching": batching,
    "queue": queue,
    "unequal": partial(queue, sigma=0.7),
    "one-slot": one_slot,
    "endpoints": three_endpoints,
    "faults": faults,
    "money": money,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = parse_with_cases(parser, CASES).cases
    isolate()
    table = Table()
    for name in names:
        CASES[name](table)
    return bool(table.missed)


if __name__ == "__main__":
    sys.exit(main())
