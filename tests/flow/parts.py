"""Sources and functions that the Flow tests share."""

import asyncio
import itertools


class Source:
    """An async source that counts its reads and closes. Closing takes time, as it does for a connection."""

    def __init__(self, items=None, delay=0, error=None):
        self.items = itertools.count() if items is None else iter(items)
        self.delay = delay
        self.error = error
        self.reads = 0
        self.closes = 0

    def __aiter__(self):
        return self

    async def __anext__(self):
        assert not self.closes, "read after close"
        if self.delay:
            await asyncio.sleep(self.delay)
        for item in self.items:
            self.reads += 1
            return item
        raise self.error or StopAsyncIteration

    async def aclose(self):
        self.closes += 1
        await asyncio.sleep(0.01)


async def nap(seconds):
    await asyncio.sleep(seconds)
    return seconds


def taking(seconds):
    async def work(item):
        await asyncio.sleep(seconds)
        return item

    return work


async def forever(*_):
    await asyncio.Event().wait()


async def through(items):
    async for item in items:
        yield item


async def stalling(items):
    for item in items:
        yield item
    await forever()


async def listed(items):
    return [item async for item in items]


def notes(error):
    return "\n".join(getattr(error, "__notes__", ()))
