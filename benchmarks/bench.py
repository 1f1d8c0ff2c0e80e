"""How truly `streamflow bench` measures a mock whose timing is known, beside aiperf.

Run as `python -m benchmarks.bench [CASE ...]`. Each client has one core, and the mock another.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from benchmarks.harness import (
    CLIENT_CORE,
    ROOT,
    STREAMFLOW,
    Run,
    Server,
    Table,
    isolate,
    mock_server,
    parse_with_cases,
    peer_python,
    run_client,
)
from benchmarks.shapes import behind_tls

TTFT_MS, TPOT_MS, INPUT_TOKENS, OUTPUT_TOKENS = 100, 10, 128, 128
PACED = {"latency": TTFT_MS / 1000, "token_rate": 1000 / TPOT_MS, "answer_tokens": OUTPUT_TOKENS}
LENGTHS = ("--input-tokens", INPUT_TOKENS, "--max-tokens", OUTPUT_TOKENS)
SHORT = ("--input-tokens", INPUT_TOKENS, "--max-tokens", 2)
AIPERF = "aiperf==0.13.0"
TOKENIZER_MODEL, TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct", ROOT / ".tools" / "tokenizer"
OUR_STEPS = (256, 384, 512, 576, 640, 768, 1024, 1536, 2048)
PEER_STEPS = (32, 64, 96, 128, 192, 256)


class Reading(NamedTuple):
    """By how much the median TTFT was off, in ms, and the median time per token, as a share."""

    ttft: float
    tpot: float

    @classmethod
    def of(cls, ttft_ms: float, tpot_ms: float) -> "Reading":
        return cls(ttft_ms - TTFT_MS, tpot_ms / TPOT_MS - 1)

    def __str__(self) -> str:
        return f"TTFT {self.ttft:+.1f} ms, time per token {self.tpot:+.1%}"


def bench(server: Server, *flags: object, env: dict[str, str] | None = None) -> tuple[dict[str, Any], Run]:
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [STREAMFLOW, "bench", "--model", "mock", "--base-url", server.url, "--json", report]
        process = run_client([*command, *flags], server, env)
        return json.loads(report.read_text())["runs"][0], process


def ours(server: Server, streams: int) -> Reading:
    run, _ = bench(server, "--concurrency", streams, "--requests", 3 * streams, *LENGTHS)
    return Reading.of(run["ttft_ms"]["p50"], run["tpot_ms"]["p50"])


def aiperf(server: Server, streams: int) -> Reading:
    """It is given what we take for ourselves: a ramp, a warm-up and the server's token counts."""
    with tempfile.TemporaryDirectory() as folder:
        flags = {
            "--model": "mock",
            "--url": server.url.removesuffix("/v1"),
            "--endpoint-type": "chat",
            "--tokenizer": TOKENIZER,
            "--isl": INPUT_TOKENS,
            "--osl": OUTPUT_TOKENS,
            "--concurrency": streams,
            "--concurrency-ramp-duration": (TTFT_MS + TPOT_MS * OUTPUT_TOKENS) / 1000,
            "--warmup-request-count": streams,
            "--request-count": 3 * streams,
            "--workers-max": 1,
            "--record-processors": 1,
            "--ui": "none",
            "--artifact-dir": folder,
        }
        switches = ["--streaming", "--use-server-token-count", "--no-gpu-telemetry", "--no-server-metrics"]
        program = Path(peer_python("aiperf", AIPERF)).with_name("aiperf")
        command = [program, "profile", *(word for pair in flags.items() for word in pair), *switches]
        run_client(command, server, {"HF_HUB_OFFLINE": ""})  # in offline mode, it takes no folder as its tokenizer
        found = json.loads(Path(folder, "profile_export_aiperf.json").read_text())
    return Reading.of(found["time_to_first_token"]["p50"], found["inter_token_latency"]["p50"])


def accuracy(table: Table, options: argparse.Namespace) -> None:
    with mock_server(**PACED) as server:
        off = ours(server, 256)
        table.row("256 streams", str(off), "within 8 ms and 2%", abs(off.ttft) <= 8 and abs(off.tpot) <= 0.02)
        if options.peer:
            table.row("256 streams, aiperf", str(aiperf(server, 256)))


def most_held(table: Table, name: str, client: Callable[[Server, int], Reading], steps: list[int]) -> int:
    held = 0
    with mock_server(**PACED) as server:
        for streams in steps:
            table.row(f"{streams} streams, {name}", str(off := client(server, streams)))
            if abs(off.ttft) > 10:
                break
            held = streams
    return held


def streams(table: Table, options: argparse.Namespace) -> None:
    held = most_held(table, "streamflow", ours, options.steps)
    table.row("streams held within 10 ms", str(held), "256 or more", held >= 256)
    if options.peer:
        theirs = most_held(table, "aiperf", aiperf, options.peer_steps)
        table.row("streams held, to aiperf's", f"{held} to {theirs}", "4x or more", held >= 4 * theirs)


def overload(table: Table, options: argparse.Namespace) -> None:
    """More streams alone would not do: the mock gives out at about the same number as the client."""
    with mock_server(**PACED) as server:
        for case, flags, rivals, limited in (
            ("400 streams on a quarter of a core", ("--concurrency", 400, "--requests", 800, *LENGTHS), 3, True),
            ("20,000 requests a second", ("--rate", 20_000, "--duration", 2, *SHORT), 0, True),
            ("64 streams", ("--concurrency", 64, "--requests", 128, *LENGTHS), 0, False),
        ):
            with ExitStack() as running:
                for _ in range(rivals):
                    spin = ["taskset", "-c", str(CLIENT_CORE), sys.executable, "-c", "while True: pass"]
                    running.callback(running.enter_context(subprocess.Popen(spin)).kill)
                run, process = bench(server, *flags)
            said = "The client was the limit" in process.stdout and run["client"]["limited"]
            blamed, wanted = ("the client" if each else "the server" for each in (said, limited))
            table.row(case, f"TTFT {run['ttft_ms']['p50']:.0f} ms, set by {blamed}", wanted, said == limited)


def witnessed(server: Server, streams: int) -> tuple[dict[str, Any], Run, float]:
    """A run, and the median TTFT that one more stream saw meanwhile from an idle process: what the mock really gave."""
    with ThreadPoolExecutor() as pool, closing(HTTPConnection(urlsplit(server.url).netloc)) as connection:
        before = server.stats()["requests"]
        loading = pool.submit(bench, server, "--concurrency", streams, "--requests", 3 * streams, *LENGTHS)
        seen, own = [], 0
        while not loading.done():
            ttft_ms, own = time_first_token(connection), own + 1
            if streams < server.stats()["requests"] - before - own <= 4 * streams:  # measured requests are starting
                seen.append(ttft_ms)
        return *loading.result(), median(seen)


def witness(table: Table, options: argparse.Namespace) -> None:
    """With both sides busy, the client must blame itself or be right."""
    with mock_server(**PACED) as server:
        run, process, real = witnessed(server, 3000)
    ours, blamed = run["ttft_ms"]["p50"], run["client"]["limited"]
    figure = f"TTFT {ours:.0f} ms, set by the {'client' if blamed else 'server'}; the witness saw {real:.0f} ms"
    busy = f"CPU: client {run['client']['cpu']:.0%}, mock {process.server_share:.0%}"
    table.row("3,000 streams", f"{figure}; {busy}", "the client, or within 25%", blamed or abs(ours / real - 1) < 0.25)


def crowd(table: Table, options: argparse.Namespace) -> None:
    """The error is taken from the witness, since the mock too runs late with this many streams."""
    for streams in options.crowds:
        with mock_server(**PACED | {"token_rate": 40}) as server:
            run, process, real = witnessed(server, streams)
        ours, cpu = run["ttft_ms"]["p50"], process.cpu * 1e6 / (4 * streams * OUTPUT_TOKENS)
        figure = (
            f"{ours - real:+.1f} ms: {ours:.1f} against the witness's {real:.1f}; TPOT {run['tpot_ms']['p50']:.1f} ms"
        )
        busy = f"CPU: client {run['client']['cpu']:.0%} ({cpu:.1f} µs a token), mock {process.server_share:.0%}"
        # A mock that fell behind would have sent fewer tokens a second than the case names.
        met = abs(ours - real) <= 10 and run["tpot_ms"]["p50"] <= 25 * 1.05 and not run["failed"]
        target = ("within 10 ms", met) if streams <= 2000 else ()
        table.row(f"{streams:,} streams, 25 ms between tokens: error in the median TTFT", f"{figure}; {busy}", *target)


def trace(table: Table, options: argparse.Namespace) -> None:
    """The long trace is read and checked whole, and then replayed for as long as the short one."""
    sizes, peaks = (200 * options.seconds, 200_000), []
    with mock_server(latency=0.1, token_rate=40, answer_tokens=16) as server, tempfile.TemporaryDirectory() as folder:
        for lines in sizes:
            write_trace(path := Path(folder, "trace.jsonl"), lines)
            run, process = bench(server, "--trace", path, "--duration", options.seconds)
            delay = run["client"]["send_delay_ms"]["p99"]
            figure = f"{delay:.1f} ms; {run['client']['cpu']:.0%} of a core, {run['failed']} failed"
            case = f"{lines:,} trace lines at 200 a second, of up to 100,000 tokens: p99 send delay"
            table.row(case, figure, "under 10 ms", delay < 10 and not run["failed"])
            peaks.append(process.rss)
    case = "memory for {:,} and {:,} lines".format(*sizes)
    table.row(case, "{:.0f} and {:.0f} MB".format(*peaks), "within 10%", peaks[1] <= 1.1 * peaks[0])


def write_trace(path: Path, lines: int) -> None:
    """Ten lines share each timestamp. Lengths are log-normal like Mooncake's, and half of each is a shared prefix."""
    chance = random.Random(0)
    with path.open("w") as file:
        for line in range(lines):
            tokens = min(int(chance.lognormvariate(8.9, 1.1)) + 1, 100_000)
            blocks, family = -(-tokens // 512), chance.randrange(50)
            ids = [(family if block < blocks // 2 else 50 + line) * 200 + block for block in range(blocks)]
            entry = {"timestamp": line // 10 * 50, "input_length": tokens, "output_length": 16, "hash_ids": ids}
            print(json.dumps(entry), file=file)


def gate(table: Table, options: argparse.Namespace) -> None:
    """Each pair of runs has a baseline of its own. The mock's latency is random, as a real server's is."""
    timing = {"latency": 0.05, "latency_sigma": 0.3, "token_rate": 500, "answer_tokens": 16}
    with mock_server(**timing) as server, tempfile.TemporaryDirectory() as folder:
        old, new = Path(folder, "old.json"), Path(folder, "new.json")
        command = [STREAMFLOW, "bench", "--model", "mock", "--base-url", server.url, "--concurrency", 32]

        def passes() -> bool:
            run_client([*command, "--json", new, "--baseline", old], server, ok=(0, 3))
            return json.loads(new.read_text())["passed"]

        passed = 0
        for _ in range(options.pairs):
            run_client([*command, "--json", old], server)
            passed += passes()
        met = passed >= 0.95 * options.pairs
        table.row("an unchanged mock passes its baseline", f"{passed} times in {options.pairs}", "19 in 20", met)
        server.configure(latency=0.0625, token_rate=400)
        caught = not passes()
        table.row("a mock that is 25% slower", "regressed" if caught else "passed", "regressed", caught)


def time_first_token(connection: HTTPConnection) -> float:
    body = {"model": "mock", "messages": [{"role": "user", "content": "Hi"}], "stream": True, "max_tokens": 2}
    sent = perf_counter()
    connection.request("POST", "/v1/chat/completions", json.dumps(body).encode())
    arrivals = [perf_counter() for line in connection.getresponse() if b"You" in line]
    return (arrivals[0] - sent) * 1000


def shapes(table: Table, options: argparse.Namespace) -> None:
    """Work that costs the client more must not show in the server's figures."""
    with mock_server(**PACED) as server, tempfile.TemporaryDirectory() as folder:
        japanese, certificate = Path(folder, "japanese.txt"), Path(folder, "certificate.pem")
        japanese.write_text("吾輩は猫である。名前はまだ無い。" * 2000)

        def measure(case: str, server: Server, *flags: object) -> None:
            env = {"SSL_CERT_FILE": str(certificate)}
            run, process = bench(server, "--concurrency", 32, "--requests", 64, *flags, env=env)
            off = Reading.of(run["ttft_ms"]["p50"], run["tpot_ms"]["p50"])
            figure = f"{off}; {run['client']['cpu']:.0%} of a core, {process.rss:.0f} MB"
            table.row(case, figure, "within 8 ms and 2%", abs(off.ttft) <= 8 and abs(off.tpot) <= 0.02)

        measure("100 KB prompts", server, "--input-tokens", 20_000)
        measure("100 KB prompts in Japanese", server, "--prompts", japanese)
        with behind_tls(server, certificate) as url:
            measure("100 KB prompts over TLS", server._replace(url=url), "--input-tokens", 20_000)
        for tokens in (4_000, 16_000, 64_000):
            server.configure(answer_tokens=tokens, token_rate=tokens)
            run, _ = bench(server, "--requests", 2, "--max-tokens", tokens)
            late = run["latency_ms"]["p50"] - TTFT_MS - 1000
            figure = f"latency {late:+.1f} ms; {run['client']['cpu'] * 1.1e6 / tokens:.1f} µs of CPU a token"
            table.row(f"answers of {tokens:,} tokens in a second", figure, "within 2%", abs(late) <= 22)


def memory(table: Table, options: argparse.Namespace) -> None:
    with mock_server(answer_tokens=4) as server, tempfile.TemporaryDirectory() as folder:
        files = ("--jsonl", Path(folder, "requests.jsonl"), "--html", Path(folder, "report.html"))
        run, process = bench(server, "--concurrency", 64, "--requests", options.requests, *LENGTHS, *files)
    figure = f"{process.rss:.0f} MB, {process.cpu / run['requests'] * 1e6:.0f} µs of CPU each"
    table.row(f"{run['latency_ms']['count']:,} requests", figure, "under 200 MB", process.rss < 200)


def prepare_aiperf() -> None:
    """Install it and save its tokenizer, while there is still a network."""
    python = peer_python("aiperf", AIPERF)
    if not (TOKENIZER / "tokenizer.json").exists():
        fetch = "from transformers import AutoTokenizer as T; T.from_pretrained({!r}).save_pretrained({!r})"
        run_client([python, "-c", fetch.format(TOKENIZER_MODEL, str(TOKENIZER))])


CASES = {case.__name__: case for case in (accuracy, streams, overload, witness, crowd, trace, gate, shapes, memory)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-peer", dest="peer", action="store_false", help="leave aiperf out")
    parser.add_argument("--steps", type=int, nargs="+", default=OUR_STEPS, help="the numbers of streams to try")
    parser.add_argument("--peer-steps", type=int, nargs="+", default=PEER_STEPS, help="the same, for aiperf")
    parser.add_argument("--requests", type=int, default=1_000_000, help="how many the memory case sends")
    parser.add_argument("--crowds", type=int, nargs="+", default=(2000, 3000, 4000), help="the crowd case's streams")
    parser.add_argument("--seconds", type=int, default=15, help="for how long the trace case replays")
    parser.add_argument("--pairs", type=int, default=20, help="how many pairs of runs the gate case compares")
    options = parse_with_cases(parser, CASES)
    if options.peer and {"accuracy", "streams"} & set(options.cases):
        prepare_aiperf()
    isolate()
    table = Table()
    for name in options.cases:
        CASES[name](table, options)
    return 1 if table.missed else 0


if __name__ == "__main__":
    raise SystemExit(main())
