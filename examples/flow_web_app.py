"""An aiohttp application with a Flow for each request, and one that lives as long as it does."""

import asyncio

from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from streamflow import AbortedError, CancelToken, Flow
from streamflow.flow import Channel

events, stopping = Channel[str](capacity=100), CancelToken()
stored: list[str] = []


async def fetch(page: int) -> bytes:
    await asyncio.sleep(0.01)
    return b"page %d\n" % page


async def stream_pages(request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse()
    await response.prepare(request)
    try:
        async with Flow(range(10_000)).map(fetch, concurrency=8).open(token=stopping) as pages:
            async for page in pages:
                await response.write(page)  # a slow client slows the Flow
    except (ConnectionError, AbortedError):
        if request.transport:
            request.transport.abort()  # so that the client cannot take a part for the whole
    return response


async def receive(request: web.Request) -> web.Response:
    await events.send(await request.text())  # waits while the channel is full
    return web.Response(status=202)


async def store_events(app: web.Application):
    flow = Flow(events).batch(50, timeout=1).tap(stored.extend).retry().catch(lambda error, batch: print(error, batch))
    storing = asyncio.create_task(flow.drain())
    yield
    events.close()  # the Flow stores what it has accepted, then ends
    await storing


async def stop_streams(app: web.Application) -> None:
    stopping.cancel("shutting down")


app = web.Application()
app.add_routes([web.get("/pages", stream_pages), web.post("/events", receive)])
app.cleanup_ctx.append(store_events)
app.on_shutdown.append(stop_streams)


async def main() -> None:
    async with TestClient(TestServer(app)) as client:
        async with client.get("/pages") as reply:
            assert await reply.content.readline() == b"page 0\n"
        await client.post("/events", data="signed up")
    assert stored == ["signed up"]
    print("stored", stored)


if __name__ == "__main__":
    asyncio.run(main())  # to serve it: web.run_app(app, host="127.0.0.1", handler_cancellation=True)
