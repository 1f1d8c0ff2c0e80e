"""Whole jobs of unusual shapes: long prompts, answers and conversations, many tools, other scripts, hooks and TLS.

Each shape runs at a quarter of its size and at its full size. Its CPU time a row, less the process's start-up, should
grow no faster than the work, which is the bytes that cross the loopback device. Every run's output is checked.
"""

import argparse
import asyncio
import json
import ssl
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from benchmarks.harness import STREAMFLOW, Server, Table, isolate, mock_server, parse_with_cases, run_client

CLI, LIBRARY, CHAT, BARE = "CLI", "run_job", "ChatSession", "bare loop"
DRIVER = "benchmarks/clients/shaped.py"
CONCURRENCY = 32
ENGLISH = "Where is my order, and when will it arrive?\n"
OTHER_SCRIPTS = "我的订单在哪里 Где мой заказ 🚚 أين طلبي\n"
# Single runs are good to about 15%, and a cost that is quadratic in the work gives 4.
MOST_GROWTH = 1.5


class Job(NamedTuple):
    """The size of a row, and the keywords of `settings` in the driver. The mock's words are five bytes each."""

    prompt_bytes: int = 50
    answer_words: int = 200
    turns: int = 1
    text: str = ENGLISH
    pipeline: Mapping[str, Any] = {}
    events: bool = False
    tls: bool = False


class Shape(NamedTuple):
    """`job(size)` is run with `rows` rows, and `job(size // 4)` with four times as many."""

    title: str
    size: int
    rows: int
    job: Callable[[int], Job]
    also: tuple[str, ...] = ()


def long_talk(turns: int, **pipeline: Any) -> Job:
    return Job(turns=turns, pipeline=pipeline)


SHAPES = {
    "prompts": Shape("100 KB prompts", 100_000, 600, lambda n: Job(n), (BARE,)),
    "scripts": Shape("100 KB prompts, not in Latin", 100_000, 600, lambda n: Job(n, text=OTHER_SCRIPTS), (BARE,)),
    "answers": Shape("1 MB answers", 200_000, 100, lambda n: Job(answer_words=n), (BARE,)),
    "streams": Shape(
        "1 MB answers in 200,000 chunks", 200_000, 2, lambda n: Job(answer_words=n, pipeline={"stream": True}), (BARE,)
    ),
    "tls": Shape("100 KB answers over TLS", 20_000, 500, lambda n: Job(answer_words=n, tls=True), (BARE,)),
    "tools": Shape("50 tools", 50, 600, lambda n: Job(pipeline={"tools": n})),
    "results": Shape("1 MB tool results", 13_000, 60, lambda n: Job(pipeline={"tools": 1, "found": n})),
    "schema": Shape("a schema of 200 fields", 200, 800, lambda n: Job(pipeline={"schema": n})),
    "turns": Shape("60 turns", 60, 64, long_talk, (CHAT,)),
    "hooks": Shape(
        "60 tool rounds, with hooks and events",
        60,
        24,
        lambda n: long_talk(n, tools=1, hooks=True)._replace(events=True),
    ),
    "deltas": Shape(
        "4,000 chunks, with hooks, events and redaction",
        4_000,
        40,
        lambda n: Job(answer_words=n, pipeline={"stream": True, "hooks": True, "redact": True}, events=True),
    ),
    "redaction": Shape("60 tool rounds, redacted", 60, 16, lambda n: long_talk(n, tools=1, found=10, redact=True)),
    "compaction": Shape(
        "1,000 turns, compacted", 1_000, 2, lambda n: long_talk(n, compact=True, context_window=32_000), (CHAT,)
    ),
}


class Cost(NamedTuple):
    """Seconds of CPU and bytes on the wire, both for one row, and the process's peak RSS in MB."""

    cpu: float
    work: float
    rss: float


class Sweep:
    def __init__(self, folder: Path, server: Server) -> None:
        self.folder, self.server = folder, server
        self.start_up = dict.fromkeys((CLI, LIBRARY, CHAT, BARE), 0.0)
        self.start_up = {client: min(self.cost(client, Job(), 1).cpu for _ in range(3)) for client in self.start_up}

    def cost(self, client: str, job: Job, rows: int) -> Cost:
        self.server.configure(answer_tokens=job.answer_words)
        with tempfile.TemporaryDirectory(dir=self.folder) as scratch:
            prompts, out, events, certificate = (Path(scratch, name) for name in ("in.jsonl", "out", "events", "pem"))
            write_prompts(prompts, job, rows, as_lists=client != BARE)
            with behind_tls(self.server, certificate) if job.tls else nullcontext(self.server.url) as url:
                command = {
                    CLI: [STREAMFLOW, "run", DRIVER, prompts, "-o", out, "--concurrency"],
                    LIBRARY: [sys.executable, DRIVER, "job", prompts, out],
                    CHAT: [sys.executable, DRIVER, "chat", prompts, out],
                    BARE: [sys.executable, "benchmarks/clients/bare.py", url, prompts, out],
                }[client]
                flags = ["--events", events] if job.events else []
                flags += ["--stream"] if client == BARE and job.pipeline.get("stream") else []
                env = {"SHAPE": json.dumps({"url": url, **job.pipeline}), "SSL_CERT_FILE": str(certificate)}
                before = loopback_bytes()
                run = run_client([*command, CONCURRENCY, *flags], env=env)
                work = (loopback_bytes() - before) / (2 if job.tls else 1)  # the relay sends each byte again
            check(client, out, job, rows)
        return Cost((run.cpu - self.start_up[client]) / rows, work / rows, run.rss)

    def report(self, shape: Shape, table: Table) -> None:
        bare = self.cost(BARE, shape.job(shape.size), shape.rows) if BARE in shape.also else None
        for client in (CLI, LIBRARY, *(client for client in shape.also if client != BARE)):
            small = self.cost(client, shape.job(shape.size // 4), 4 * shape.rows)
            full = self.cost(client, shape.job(shape.size), shape.rows)
            cpu, work = full.cpu / small.cpu, full.work / small.work
            figure = f"{full.cpu * 1e3:,.2f} ms of CPU and {full.work / 1e3:,.0f} KB a row, {full.rss:.0f} MB"
            figure += f", {full.cpu / bare.cpu:.2f}x the bare loop's CPU" if bare else ""
            figure += f"; from a quarter of the size, {cpu:.1f}x the CPU for {work:.1f}x the work"
            target = f"CPU grows under {MOST_GROWTH}x as much"
            table.row(f"{shape.title}: {client}", figure, target, cpu < MOST_GROWTH * work)
            if bare and shape in (SHAPES["prompts"], SHAPES["answers"]):
                ratio = full.cpu / bare.cpu
                table.row("that against the bare loop's CPU", f"{ratio:.2f}x", "at most 1.5x", ratio <= 1.5)


def write_prompts(path: Path, job: Job, rows: int, as_lists: bool) -> None:
    text = job.text * max(1, job.prompt_bytes // len(job.text.encode()))
    with path.open("w", encoding="utf-8") as file:
        for row in range(rows):
            turns = [f"Row {row}, turn {turn}: {text}" for turn in range(job.turns)]
            print(json.dumps({"prompt": turns if as_lists else turns[0]}, ensure_ascii=False), file=file)


def check(client: str, out: Path, job: Job, rows: int) -> None:
    """Exit unless every row is there once, with all its messages and a whole answer to its last turn."""
    numbers = []
    with out.open("rb") as lines:
        for line in lines:
            messages = json.loads(line)["messages"]
            number, answer = int(messages[0]["content"].partition(",")[0].split()[1]), messages[-1]["content"]
            if fields := job.pipeline.get("schema"):
                whole = len(json.loads(answer)) == fields
            else:
                echo = f"You said: Row {number}, turn {job.turns - 1}:"
                whole = answer.startswith(echo) and answer.count(" ") + 1 == job.answer_words
            if not whole or len(messages) != job.turns * (4 if "tools" in job.pipeline else 2):
                raise SystemExit(f"{client} wrote a wrong row: {line[:500]!r}")
            numbers.append(number)
    if sorted(numbers) != list(range(rows)):
        raise SystemExit(f"{client} lost or repeated rows: it wrote {len(numbers)} of {rows}")


def loopback_bytes() -> int:
    return int(Path("/proc/self/net/dev").read_text().partition("lo:")[2].split()[0])


@contextmanager
def behind_tls(server: Server, certificate: Path) -> Iterator[str]:
    """The https URL of a relay to `server`, which speaks only http. Clients must trust the new `certificate`."""
    make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=mock -keyout - -addext"
    made = subprocess.run([*make.split(), "subjectAltName=IP:127.0.0.1"], capture_output=True, check=True)
    certificate.write_bytes(made.stdout)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)

    async def pipe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while block := await reader.read(2**18):
                writer.write(block)
        writer.close()

    async def relay(from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        from_mock, to_mock = await asyncio.open_connection("127.0.0.1", urlsplit(server.url).port)
        await asyncio.gather(pipe(from_client, to_mock), pipe(from_mock, to_client))

    with asyncio.Runner() as runner:
        listener, over = runner.run(asyncio.start_server(relay, "127.0.0.1", 0, ssl=context)), asyncio.Event()
        thread = threading.Thread(target=runner.run, args=(over.wait(),))
        thread.start()
        try:
            yield f"https://127.0.0.1:{listener.sockets[0].getsockname()[1]}/v1"
        finally:
            runner.get_loop().call_soon_threadsafe(over.set)
            thread.join()
            listener.close()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    names = parse_with_cases(parser, SHAPES).cases
    isolate()
    with tempfile.TemporaryDirectory() as folder, mock_server() as server:
        sweep, table = Sweep(Path(folder), server), Table()
        for name in names:
            sweep.report(SHAPES[name], table)
    return bool(table.missed)


if __name__ == "__main__":
    sys.exit(main())
