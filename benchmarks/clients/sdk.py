"""A pool of workers on the openai SDK, with its faster aiohttp transport."""

import asyncio
import json
import sys
from pathlib import Path

from openai import AsyncOpenAI, DefaultAioHttpClient

url, prompts_path, out_path, concurrency, *flags = sys.argv[1:]


async def ask(client: AsyncOpenAI, question: dict[str, str]) -> str:
    if "--stream" not in flags:
        completion = await client.chat.completions.create(model="m", messages=[question])
        return completion.choices[0].message.content
    chunks = await client.chat.completions.create(model="m", messages=[question], stream=True)
    return "".join([choice.delta.content or "" async for chunk in chunks for choice in chunk.choices])


async def main() -> None:
    async def worker() -> None:
        for line in prompts:
            question = {"role": "user", "content": json.loads(line)["prompt"]}
            answer = {"role": "assistant", "content": await ask(client, question)}
            print(json.dumps({"messages": [question, answer]}), file=out)

    with Path(prompts_path).open() as prompts, Path(out_path).open("w") as out:
        async with AsyncOpenAI(base_url=url, api_key="none", http_client=DefaultAioHttpClient()) as client:
            await asyncio.gather(*[worker() for _ in range(int(concurrency))])


asyncio.run(main())
