"""The moment at which a reply's bytes arrive, before any wait for the event loop."""

import asyncio
from collections.abc import Callable
from time import perf_counter


class Tap(asyncio.Protocol):
    """Stands between a socket and aiohttp's `protocol`. `at` is when the latest bytes came.

    `on_data` is called with that time once aiohttp has taken them, which saves a task switch for each token.
    """

    __slots__ = ("_protocol", "at", "on_data")

    def __init__(self, protocol: asyncio.Protocol) -> None:
        self._protocol = protocol
        self.at = 0.0
        self.on_data: Callable[[float], None] | None = None

    def data_received(self, data: bytes) -> None:
        at = self.at = perf_counter()
        self._protocol.data_received(data)
        if self.on_data is not None:
            self.on_data(at)

    def eof_received(self) -> bool | None:
        return self._protocol.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._protocol.connection_lost(exc)

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()
