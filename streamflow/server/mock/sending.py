"""The mock's ways with a socket: whole replies, a stream's framing, a reset, and writes on a timetable."""

import asyncio
import math
import socket
import struct
from collections.abc import Iterator

from aiohttp import web

_TICKS_A_SECOND = 2000
END_OF_STREAM = b"0\r\n\r\n"


class _Written(web.StreamResponse):
    """Tells aiohttp that the reply has been written already."""

    def __init__(self, keep_alive: bool) -> None:
        super().__init__()
        self._reuse = keep_alive

    @property
    def keep_alive(self) -> bool:
        return self._reuse

    async def prepare(self, request: web.BaseRequest) -> None:
        pass

    async def write_eof(self, data: bytes = b"") -> None:
        pass


KEEP_OPEN, CLOSE = _Written(True), _Written(False)


def whole_reply(status: int, body: bytes, headers: bytes = b"") -> bytes:
    reply = b"HTTP/1.1 %d %b\r\nContent-Type: application/json\r\nContent-Length: %d\r\n%b\r\n%b"
    return reply % (status, b"OK" if status == 200 else b"Error", len(body), headers, body)


def stream_head(headers: bytes) -> bytes:
    return b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n%b\r\n" % headers


def reset(transport: asyncio.Transport) -> None:
    """End the connection with a TCP reset."""
    transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    transport.abort()


class Timetable:
    """Paces every stream from one timer a tick, where a timer and a task switch for each token would not keep up."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: dict[int, list[Iterator[int]]] = {}
        self._now = 0.0

    async def send(self, transport: asyncio.Transport, frames: list[bytes], start: float, gap: float) -> None:
        """Write frame `i` at the loop time `start + i * gap`. A late frame delays no later one."""
        done = self._loop.create_future()

        def writes() -> Iterator[int]:
            for index, frame in enumerate(frames):
                if (due := start + index * gap) > self._now:
                    yield math.ceil(due * _TICKS_A_SECOND)
                if transport.is_closing() or done.cancelled():
                    break
                transport.write(frame)
            if not done.cancelled():
                done.set_result(None)

        self._advance([writes()])
        await done

    def _tick(self, tick: int) -> None:
        self._advance(self._due.pop(tick))

    def _advance(self, streams: list[Iterator[int]]) -> None:
        self._now, due = self._loop.time(), self._due
        for stream in streams:
            if (tick := next(stream, None)) is None:
                continue
            if tick in due:
                due[tick].append(stream)
            else:
                due[tick] = [stream]
                self._loop.call_at(tick / _TICKS_A_SECOND, self._tick, tick)
