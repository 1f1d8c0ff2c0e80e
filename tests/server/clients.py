"""What the endpoint's tests share."""

from contextlib import asynccontextmanager

import openai
import pytest

from streamflow import tool
from streamflow.server.app import create_app, serving

HELLO = [{"role": "user", "content": "hello there"}]
WEATHER = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


@tool
async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@asynccontextmanager
async def client_of(model=None, key="none", **settings):
    async with (
        serving(create_app(model, **settings)) as url,
        openai.AsyncOpenAI(base_url=url, api_key=key, max_retries=0) as client,
    ):
        yield client


async def ask(client, stream=False, messages=HELLO, **body):
    if not stream:
        return await client.chat.completions.create(model="any", messages=messages, **body)
    usage = {"include_usage": True}
    async with client.chat.completions.stream(model="any", messages=messages, stream_options=usage, **body) as events:
        async for _ in events:
            pass
        return events.current_completion_snapshot


def as_sent_back(message, *results):
    calls = [
        {"id": c.id, "type": "function", "function": {"name": c.function.name, "arguments": c.function.arguments}}
        for c in message.tool_calls
    ]
    answers = [{"role": "tool", "tool_call_id": c["id"], "content": r} for c, r in zip(calls, results, strict=True)]
    return [{"role": "assistant", "content": message.content, "tool_calls": calls}, *answers]
