"""What the endpoint's tests share."""

import asyncio
import socket
from contextlib import asynccontextmanager

import pytest

from streamflow import tool
from streamflow.server.app import create_app, serving
from streamflow.server.asgi import create_asgi_app

HELLO = [{"role": "user", "content": "hello there"}]
WEATHER = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


@tool
async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@asynccontextmanager
async def under_uvicorn(app):
    """The server's origin."""
    import uvicorn

    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        running = asyncio.create_task(server.serve([listening]))
        try:
            yield f"http://127.0.0.1:{listening.getsockname()[1]}"
        finally:
            while not (server.started or running.done()):
                await asyncio.sleep(0.001)
            server.should_exit = True
            await running


def on_aiohttp(model=None, **settings):
    return serving(create_app(model, **settings))


@asynccontextmanager
async def on_uvicorn(model=None, **settings):
    async with under_uvicorn(create_asgi_app(model, **settings)) as origin:
        yield f"{origin}/v1"


@asynccontextmanager
async def in_fastapi(model=None, **settings):
    from fastapi import FastAPI

    endpoint = create_asgi_app(model, **settings)
    parent = FastAPI(lifespan=endpoint.lifespan)
    parent.mount("/llm", endpoint)
    parent.middleware("http")(lambda request, call_next: call_next(request))
    async with under_uvicorn(parent) as origin:
        yield f"{origin}/llm/v1"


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
