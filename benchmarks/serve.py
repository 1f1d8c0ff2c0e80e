"""The endpoint on one core in front of the mock: its rate, also on uvicorn, large requests, and slow readers.

Run it as `python -m benchmarks.serve`. The mock and the load share the other core.
"""

import argparse
import asyncio
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from benchmarks.harness import CLIENT_CORE, SERVER_CORE, Server, Table, isolate, mock_server

TARGET = 2500
CONNECTIONS = 128
READERS = 100
TOKENS = 2000
FLAT = 1.1
# The command itself, which also counts its live objects when it is sent a signal.
COUNTING = """
import gc, signal, sys
from streamflow.cli import main
signal.signal(signal.SIGUSR1, lambda *_: (gc.collect(), print(sys.getallocatedblocks(), flush=True)))
main()
"""
ON_UVICORN = """
import socket, sys, uvicorn
from streamflow import get_model
from streamflow.server.asgi import create_asgi_app
app = create_asgi_app(get_model("m", base_url=sys.argv[1]))
listening = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listening.getsockname()[1]}/v1", flush=True)
uvicorn.Server(uvicorn.Config(app, loop="asyncio", log_level="warning")).run([listening])
"""


@contextmanager
def endpoint(mock: Server, asgi: bool = False) -> Iterator[Server]:
    serve = [COUNTING, "serve", "--model", "m", "--base-url", mock.url, "--port", "0"]
    command = ["taskset", "-c", str(CLIENT_CORE), sys.executable, "-c", *([ON_UVICORN, mock.url] if asgi else serve)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Server(process.stdout.readline().strip(), process)
        finally:
            process.kill()


def said(text: str, role: str = "user") -> dict[str, str]:
    return {"role": role, "content": text}


def request(stream: bool, **fields: Any) -> bytes:
    given = {"model": "m", "messages": [said("Hello")], "stream": stream, **fields}
    body = json.dumps(given, ensure_ascii=False).encode()
    return b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


def shapes() -> dict[str, tuple[dict[str, Any], dict[str, Any]]]:
    """For each case, the request's fields and the mock's options."""
    schema = {"type": "object", "properties": {f"field_{n}": {"type": "string"} for n in range(10)}}
    tools = [{"type": "function", "function": {"name": f"tool_{n}", "parameters": schema}} for n in range(50)]
    turn = [said("question " * 50), said("answer " * 150, "assistant")]
    return {
        "a 100 KB prompt": ({"messages": [said("word " * 20_000)]}, {}),
        "the same in Japanese": ({"messages": [said("日本語の文章。" * 4762)]}, {}),
        "60 turns": ({"messages": [*turn * 60, said("And then?")]}, {}),
        "50 tools": ({"tools": tools, "tool_choice": "none"}, {}),
        "a schema": ({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}, {}),
        "20 tokens, 10 ms apart": ({}, {"token_rate": 100}),
        "a 1 MB answer": ({}, {"answer_tokens": 200_000}),
    }


async def read_reply(reader: asyncio.StreamReader) -> bytes:
    head = await reader.readuntil(b"\r\n\r\n")
    length = re.search(rb"(?i)Content-Length: (\d+)", head)
    body = await (reader.readexactly(int(length[1])) if length else reader.readuntil(b"\r\n0\r\n\r\n"))
    if b'"finish_reason":"stop"' not in body:
        raise SystemExit(f"a request failed: {head + body[-300:]!r}")
    return body


async def load(server: Server, message: bytes, seconds: float, connections: int = CONNECTIONS) -> int:
    """How many answers come in `seconds`, with one request in flight on each connection."""
    end = time.perf_counter() + seconds

    async def ask() -> int:
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(server.url).port, limit=2**26)
        answered = 0
        while time.perf_counter() < end:
            writer.write(message)
            await read_reply(reader)
            answered += 1
        writer.close()
        return answered

    return sum(await asyncio.gather(*(ask() for _ in range(connections))))


def measure_rate(table: Table, mock: Server, stream: bool, asgi: bool, seconds: float) -> None:
    mock.configure(answer_tokens=20)
    with endpoint(mock, asgi) as server:
        asyncio.run(load(server, request(stream), 0.5))
        start, cpu = time.perf_counter(), server.cpu()
        answered = asyncio.run(load(server, request(stream), seconds))
        rate, cost = answered / (time.perf_counter() - start), (server.cpu() - cpu) / answered
    figure = f"{rate:,.0f} requests/s, {cost * 1e6:.0f} µs of CPU each"
    case = f"{'streamed' if stream else 'plain'}, 20 tokens"
    if asgi:
        table.row(f"{case}, on uvicorn", figure)
    else:
        table.row(case, figure, f"{TARGET:,}/s", rate >= TARGET)


def measure_shapes(table: Table, mock: Server) -> None:
    with endpoint(mock) as server:
        for case, (fields, options) in shapes().items():
            mock.configure(**{"answer_tokens": 20, "token_rate": None, **options})
            costs = []
            for stream in (False, True):
                message = request(stream, **fields)
                connections = 32 if "token_rate" in options else 2
                asyncio.run(load(server, message, 0.05, connections))
                cpu = server.cpu()
                answered = asyncio.run(load(server, message, 0.7, connections))
                costs.append((server.cpu() - cpu) / answered * 1e3)
            table.row(case, f"{costs[0]:.2f} ms of CPU plain, {costs[1]:.2f} ms streamed")


def rss(server: Server) -> float:
    return int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1]) / 1000


async def read_slowly(server: Server, mock: Server) -> float:
    """The server's memory once the model has finished answers that nobody has read.

    Then every other reader hangs up, and the rest must get their answers whole.
    """
    before, sockets = mock.stats()["answered"], []
    for _ in range(READERS):
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        # Small segments keep the kernel from growing a send buffer that would hold the whole answer, out of sight.
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
        client.connect(("127.0.0.1", urlsplit(server.url).port))
        client.sendall(request(True))
        sockets.append(client)
    cpu = None
    while mock.stats()["answered"] < before + READERS or cpu != server.cpu():
        cpu = server.cpu()
        await asyncio.sleep(0.2)
    stalled = rss(server)
    for client in sockets[::2]:
        client.close()
    for client in sockets[1::2]:
        reader, writer = await asyncio.open_connection(sock=client, limit=2**26)
        if (await read_reply(reader)).count(b" mock") < TOKENS - 3:
            raise SystemExit("a slow reader lost text")
        writer.close()
    return stalled


def live_objects(server: Server) -> int:
    time.sleep(1)  # for the last connections to close
    server.process.send_signal(signal.SIGUSR1)
    return int(server.process.stdout.readline())


def measure_memory(table: Table, mock: Server, waves: int) -> None:
    """RSS swings with the allocator. So the second half of the waves is also judged by objects, which is exact."""
    mock.configure(answer_tokens=TOKENS, token_rate=TOKENS)
    peaks, objects = [], []
    with endpoint(mock) as server:
        idle = rss(server)
        for _ in range(2):
            peaks.append(max(asyncio.run(read_slowly(server, mock)) for _ in range(waves // 2)))
            objects.append(live_objects(server))
    case = f"{waves} waves of {READERS} stalled readers, {TOKENS:,} tokens each"
    figure = f"{idle:.0f} MB idle; at most {peaks[0]:.0f} MB in the first half, {peaks[1]:.0f} MB in the second"
    table.row(case, figure, "flat", peaks[1] <= FLAT * peaks[0])
    readers, kept = waves // 2 * READERS, objects[1] - objects[0]
    table.row(f"the last {readers:,} of those readers", f"{kept:+,} live objects", "under 1 each", kept < readers)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5.0)
    parser.add_argument("--waves", type=int, default=30, help="an even number; 0 leaves memory out")
    parser.add_argument("--shapes", action=argparse.BooleanOptionalAction, default=True)
    arguments = parser.parse_args()
    isolate()
    os.sched_setaffinity(0, {SERVER_CORE})
    table = Table()
    with mock_server() as mock:
        for asgi, stream in product((False, True), repeat=2) if arguments.seconds else ():
            measure_rate(table, mock, stream, asgi, arguments.seconds)
        if arguments.shapes:
            measure_shapes(table, mock)
        if arguments.waves:
            measure_memory(table, mock, arguments.waves)
    return table.missed


if __name__ == "__main__":
    sys.exit(main())
