"""Model runs as an async iterator, with no output file. Leaving the block cancels the runs that are still under way."""

import asyncio
from itertools import count

from streamflow import ChatPipeline, Flow, generate, read_prompts, schedule


async def main() -> None:
    prompts = read_prompts(f"Tell me a fact about the number {n}." for n in count())
    runs = Flow(prompts).pipe(schedule()).pipe(generate(ChatPipeline("mock:demo"), concurrency=8))
    async with runs.open() as outcomes:
        async for outcome in outcomes:
            if outcome.record and "42" in outcome.record.answer:
                print(outcome.record.answer)
                break


if __name__ == "__main__":
    asyncio.run(main())
