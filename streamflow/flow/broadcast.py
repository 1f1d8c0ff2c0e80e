"""The two ends of a broadcast: one dealer, and a channel for each consumer."""

from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from streamflow.flow.channel import Channel, ChannelClosedError

Consumer = Callable[[AsyncIterable[Any]], Awaitable[Any]]


class Broadcast:
    def __init__(self, consumers: Sequence[Consumer], capacity: int) -> None:
        self._consumers = consumers
        self._channels = [Channel[Any](capacity) for _ in consumers]
        self.results: list[Any] = [None] * len(consumers)

    async def deal(self, items: AsyncIterable[Any]) -> AsyncIterator[bool]:
        """Send every item to each consumer that is still reading. Yields False, once, at the end."""
        listening = self._channels
        async for item in items:
            for channel in listening:
                try:
                    if not channel.try_send(item):
                        await channel.send(item)
                except ChannelClosedError:
                    listening = [other for other in listening if other is not channel]
            if not listening:
                break
        for channel in listening:
            channel.close()
        yield False

    async def consume(self, index: int) -> bool:
        """Run one consumer to its end, and return True."""
        self.results[index] = await self._consumers[index](self._channels[index])
        self._channels[index].close()
        return True
