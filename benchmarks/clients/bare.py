"""The floor for this stack: aiohttp and msgspec with no order, retries, checks or journal."""

import argparse
import asyncio
from pathlib import Path

import aiohttp
import msgspec
import yarl

parser = argparse.ArgumentParser(description=__doc__)
for name in ("url", "prompts", "out", "concurrency"):
    parser.add_argument(name)
parser.add_argument("--stream", action="store_true")
job = parser.parse_args()


async def read_stream(response: aiohttp.ClientResponse) -> str:
    text, unfinished = [], b""
    async for block in response.content.iter_any():
        lines = (unfinished + block).split(b"\n")
        unfinished = lines.pop()
        for line in lines:
            if line.startswith(b"data: {"):
                for choice in msgspec.json.decode(line[6:])["choices"]:
                    text.append(choice["delta"].get("content", ""))
    return "".join(text)


async def main() -> None:
    url = yarl.URL(job.url) / "chat/completions"

    async def worker() -> None:
        for line in prompts:
            question = {"role": "user", "content": msgspec.json.decode(line)["prompt"]}
            request = msgspec.json.encode({"model": "m", "messages": [question], "stream": job.stream})
            async with session.post(url, data=request) as response:
                if job.stream:
                    answer = {"role": "assistant", "content": await read_stream(response)}
                else:
                    answer = msgspec.json.decode(await response.read())["choices"][0]["message"]
            out.write(msgspec.json.encode({"messages": [question, answer]}) + b"\n")

    unlimited, no_cookies = aiohttp.TCPConnector(limit=0), aiohttp.DummyCookieJar()
    with Path(job.prompts).open("rb") as prompts, Path(job.out).open("wb") as out:
        async with aiohttp.ClientSession(connector=unlimited, cookie_jar=no_cookies) as session:
            await asyncio.gather(*[worker() for _ in range(int(job.concurrency))])


asyncio.run(main())
