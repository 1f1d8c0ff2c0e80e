"""`Channel`, a source that is pushed to, and the broadcast that is built on it."""

import asyncio
import sys
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Generic, Self, TypeVar

from streamflow.errors import StreamflowError
from streamflow.flow.errors import check_count
from streamflow.flow.limiters import ConcurrencyLimiter

T = TypeVar("T")
Consumer = Callable[[AsyncIterable[Any]], Awaitable[Any]]
Watcher = Callable[[], AbstractContextManager[None] | None]


class ChannelClosedError(StreamflowError):
    """An item was sent to a channel that takes no more."""

    code = "channel_closed"


class Channel(Generic[T]):
    """A queue of at most `capacity` items, to be read by a Flow. A Flow that stops closes it.

    Senders are served in order. A cancelled send has sent nothing, and a cancelled read has taken nothing.
    """

    def __init__(self, capacity: int = 64) -> None:
        check_count("capacity", capacity)
        self._slots = ConcurrencyLimiter(capacity)
        self._items: deque[T] = deque()
        self._arrived = asyncio.Event()
        self._error: Exception | None = None
        self._refusal = "the channel is closed, so the item was not sent"
        self._watchers: list[Watcher] = []
        self.closed = False

    def __len__(self) -> int:
        return len(self._items)

    def __bool__(self) -> bool:
        return True

    async def send(self, item: T) -> None:
        """Queue `item`, waiting while the channel is full. Raises `ChannelClosedError` if it closes first."""
        if not self._slots.try_acquire():
            # Of several Flows that read it, none can tell that no room will come.
            if len(self._watchers) == 1 and (waiting := self._watchers[0]()):
                with waiting:
                    await self._slots.acquire()
            else:
                await self._slots.acquire()
        self._put(item)

    def try_send(self, item: T) -> bool:
        """Queue `item` if there is room now. Raises `ChannelClosedError` if the channel is closed."""
        if room := self._slots.try_acquire():
            self._put(item)
        return room

    def close(self, error: Exception | None = None) -> None:
        """Refuse further items. The reader gets those that are queued, then the end or `error`."""
        if not self.closed:
            self.closed = True
            self._error = error
            self._watchers.clear()
            self._slots.resize(sys.maxsize)  # wakes every sender
            self._arrived.set()

    async def aclose(self) -> None:
        """Close from the reader's side, raising the sender's error if it has not been read."""
        self.close()
        self._raise_error()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        while not self._items:
            if self.closed:
                self._raise_error()
                raise StopAsyncIteration
            self._arrived.clear()
            await self._arrived.wait()
        self._slots.release()
        return self._items.popleft()

    def _put(self, item: T) -> None:
        if self.closed:
            raise ChannelClosedError(self._refusal)
        self._items.append(item)
        self._arrived.set()

    def _raise_error(self) -> None:
        error, self._error = self._error, None
        if error is not None:
            raise error


def watch_senders(channel: Channel[Any], watcher: Watcher) -> None:
    """Have each sender that finds `channel` full wait inside what `watcher` gives, if anything."""
    if not channel.closed:
        channel._watchers.append(watcher)


def refuse_senders(channel: Channel[Any], why: str) -> None:
    """Close `channel`, and say `why` to its senders, and to its reader in case a stage handles their errors."""
    channel._refusal = why
    channel.close(ChannelClosedError(why))


class Broadcast:
    """Gives every item to several consumers, through a channel for each."""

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
