"""The CPU time of one model call on each transport, with no job around it.

Run it as `python -m benchmarks.transport`. The calls have one core, and the mock the other.
"""

import argparse
import asyncio
import gc
import os
import sys
import time
from typing import Any, NamedTuple

from benchmarks.harness import CLIENT_CORE, Table, isolate, mock_server
from streamflow import DirectTransport, Request, Transport, get_model
from streamflow.llm.messages import UserMessage
from streamflow.providers.http.session import SessionTransport


class Case(NamedTuple):
    calls: int
    concurrency: int
    mock: dict[str, Any]
    prompt_bytes: int = 50
    stream: bool = False


CASES = {
    "1 KB answers": Case(20_000, 256, {"answer_tokens": 200}),
    "200 chunks, sent together": Case(4_000, 64, {"answer_tokens": 200}, stream=True),
    "100 KB prompts": Case(3_000, 32, {"answer_tokens": 200}, prompt_bytes=100_000),
    "1 MB answers": Case(320, 32, {"answer_tokens": 200_000}),
    "2,000 streams at once, 50 chunks each": Case(4_000, 2_000, {"answer_tokens": 50, "token_rate": 10}, stream=True),
}


async def cpu_per_call(url: str, transport: Transport, case: Case, scale: float) -> float:
    request = Request([UserMessage("word " * (case.prompt_bytes // 5))], stream=case.stream)
    calls = max(int(case.calls * scale), case.concurrency)
    remaining = iter(range(calls))

    async def work() -> None:
        for _ in remaining:
            if (await model.complete(request)).usage.completion_tokens != case.mock["answer_tokens"]:
                raise SystemExit("an answer was not whole")

    async with get_model("m", base_url=url, transport=transport, max_retries=0, price=(0, 0)) as model:
        began = time.process_time()
        await asyncio.gather(*(work() for _ in range(case.concurrency)))
        return (time.process_time() - began) / calls


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="the part of the calls to make")
    scale = parser.parse_args().scale
    isolate()
    gc.freeze()
    table = Table()
    with mock_server() as mock:
        os.sched_setaffinity(0, {CLIENT_CORE})
        for name, case in CASES.items():
            mock.configure(**{"token_rate": None, **case.mock})
            asyncio.run(cpu_per_call(mock.url, DirectTransport(), case, scale / 10))  # to warm the heap
            direct, session = (
                asyncio.run(cpu_per_call(mock.url, kind(), case, scale)) for kind in (DirectTransport, SessionTransport)
            )
            figure = f"{direct * 1e6:,.0f} µs direct, {session * 1e6:,.0f} µs on a session"
            table.row(name, figure, "direct is cheaper", direct < session)
    return table.missed


if __name__ == "__main__":
    sys.exit(main())
