"""The CPU time of embeddings of 1,024 dimensions, beside the openai SDK's, with each giving lists of floats.

Run it as `python -m benchmarks.embeddings`. The clients have one core, and the mock the other.
"""

import argparse
import asyncio
import gc
import os
import sys
import time
from collections.abc import Awaitable, Callable
from statistics import median

from openai import AsyncOpenAI

from benchmarks.harness import CLIENT_CORE, Table, isolate, mock_server
from streamflow import get_model

DIMENSIONS, CONCURRENCY, TARGET = 1024, 16, 3.0
TEXTS = {1: 3_000, 16: 16_000, 64: 32_000}  # by the size of a request

Embed = Callable[[list[str]], Awaitable[list[list[float]]]]


async def cpu_per_text(embed: Embed, size: int, texts: int) -> float:
    batch = [f"text number {n} " * 12 for n in range(size)]
    requests = max(texts // size, CONCURRENCY)
    remaining = iter(range(requests))

    async def work() -> None:
        for _ in remaining:
            if [len(vector) for vector in await embed(batch)] != [DIMENSIONS] * size:
                raise SystemExit("a reply was not whole")

    began = time.process_time()
    await asyncio.gather(*(work() for _ in range(CONCURRENCY)))
    return (time.process_time() - began) / (requests * size)


async def compare(url: str, scale: float, table: Table) -> None:
    async with get_model("m", base_url=url) as model, AsyncOpenAI(base_url=url, api_key="none") as client:

        async def ours(texts: list[str]) -> list[list[float]]:
            return await model.embed(texts, dimensions=DIMENSIONS)

        async def theirs(texts: list[str]) -> list[list[float]]:
            reply = await client.embeddings.create(model="m", input=texts, dimensions=DIMENSIONS)
            return [each.embedding for each in reply.data]

        if await ours(["a b"]) != await theirs(["a b"]):
            raise SystemExit("the clients disagree")
        gc.freeze()
        for size, texts in TEXTS.items():
            rounds = [[await cpu_per_text(each, size, int(texts * scale)) for each in (ours, theirs)] for _ in range(3)]
            our_cpu, their_cpu = map(median, zip(*rounds, strict=True))
            figure = f"{1 / our_cpu:,.0f} vectors a CPU second, {their_cpu / our_cpu:.1f}x the SDK"
            table.row(f"embeddings, {size} a request", figure, f"{TARGET:g}x", their_cpu / our_cpu >= TARGET)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0, help="the part of the texts to embed")
    scale = parser.parse_args().scale
    isolate()
    table = Table()
    with mock_server() as mock:
        os.sched_setaffinity(0, {CLIENT_CORE})
        asyncio.run(compare(mock.url, scale, table))
    return table.missed


if __name__ == "__main__":
    sys.exit(main())
