"""A web handler feeds a running Flow, and its clients slow down when the Flow falls behind.

The script starts a server on loopback, posts 200 events to it and stops.
"""

import asyncio

from aiohttp import ClientSession, web

from streamflow.flow import Channel, Flow


async def store(events: list[str]) -> None:
    await asyncio.sleep(0.05)  # a bulk insert
    print(f"stored {len(events)} events")


async def post_events(url: str) -> None:
    async with ClientSession(raise_for_status=True) as session:

        async def post(number: int) -> None:
            async with session.post(url, data=f"event {number}") as response:
                await response.read()

        await Flow(range(200)).map(post, concurrency=32, ordered=False).drain()


async def main() -> None:
    events = Channel[str](capacity=20)

    async def receive(request: web.Request) -> web.Response:
        await events.send(await request.text())  # waits while the channel is full
        return web.Response(status=202)

    app = web.Application()
    app.router.add_post("/events", receive)
    runner = web.AppRunner(app)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(Flow(events).batch(50, timeout=0.2).tap(store).drain())
            await post_events(f"http://127.0.0.1:{runner.addresses[0][1]}/events")
            events.close()  # the Flow stores what is left, then ends
    finally:
        await runner.cleanup()


if __name__ == "__main__":
    asyncio.run(main())
