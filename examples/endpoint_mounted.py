"""Mount the OpenAI-compatible endpoint in your own aiohttp application, and ask it one question."""

import asyncio
import re

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from streamflow.server.app import create_app


def hide_addresses(text: str) -> str:
    return re.sub(r"[\w.+-]{1,64}@[\w.-]+", "[email]", text)


async def health(request: web.Request) -> web.Response:
    return web.Response(text="ok")


def make_app() -> web.Application:
    """To serve it for good: web.run_app(make_app(), host="127.0.0.1")."""
    app = web.Application()
    app.router.add_get("/health", health)
    app.add_subapp("/llm", create_app("mock:echo", redact=hide_addresses))
    return app


async def main() -> None:
    async with TestClient(TestServer(make_app())) as client:
        question = {"messages": [{"role": "user", "content": "Write to sales@example.com"}]}
        async with client.post("/llm/v1/chat/completions", json=question) as reply:
            print((await reply.json())["choices"][0]["message"]["content"])


if __name__ == "__main__":
    asyncio.run(main())
