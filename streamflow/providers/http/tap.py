"""A reply's bytes at the moment that they arrive, before any wait for the event loop."""

import asyncio
import re
import threading
from collections.abc import Callable
from time import perf_counter

from aiohttp import StreamReader
from aiohttp.client_proto import ResponseHandler

Take = Callable[[bytes, float], None]

_chunk_head = re.compile(rb"([1-9a-fA-F][0-9a-fA-F]{0,7})\r\n").match
_says_chunked = re.compile(rb"\ntransfer-encoding: chunked\r", re.IGNORECASE).search
_LAST_CHUNK = b"0\r\n\r\n"
_SEVERAL_CHUNKS = 600  # bytes


class _Inbox(threading.local):
    """What all of a thread's sockets read into.

    asyncio would allocate this much for every read, which glibc may map and unmap each time, at twice a token's cost.
    """

    def __init__(self) -> None:
        self.buffer = memoryview(bytearray(1 << 18))


_inbox = _Inbox()


class Tap(asyncio.BufferedProtocol):
    """Stands between a socket and aiohttp's `protocol`, and reads streams with no task switch for each token.

    Nearly every read of a stream is whole HTTP chunks, and passing them through aiohttp costs more than decoding them.
    Once aiohttp has made of such a read just what the chunks hold, it is known to be between chunks of a body that is
    not compressed. It is then left there, until a read of any other kind, such as the last.

    `awaited` is the latest body that anyone has waited for. Set `expects_head` on sending a request.
    """

    __slots__ = ("_at", "_between_chunks", "_protocol", "_reader", "awaited", "expects_head")

    def __init__(self, protocol: ResponseHandler) -> None:
        self._protocol = protocol
        self._at = 0.0
        self.expects_head = False
        self.awaited: StreamReader | None = None
        self._reader: tuple[StreamReader, Take] | None = None
        self._between_chunks = False

    async def stream(self, content: StreamReader, take: Take) -> None:
        """Give `take` each piece of a body, with the time at which it came. What `take` raises is raised here."""
        _hand_over(content, take, self._at)
        if not (content.is_eof() or content.exception()):
            self.awaited, self._reader, self._between_chunks = content, (content, take), False
            try:
                await content.wait_eof()
            finally:
                self._reader = None
            _hand_over(content, take, perf_counter())  # the end of a connection may release more of a compressed body
        if error := content.exception():
            raise error

    def get_buffer(self, sizehint: int) -> memoryview:
        return _inbox.buffer  # not kept, since a loop may move to another thread

    def buffer_updated(self, nbytes: int) -> None:
        at = self._at = perf_counter()
        data = _inbox.buffer[:nbytes].tobytes()
        if self._reader is None:
            if self.expects_head and data.endswith(b"\r\n"):
                data = _with_chunks_joined(data)
            self.expects_head = False
            self._protocol.data_received(data)
            return
        content, take = self._reader
        held = _whole_chunks(data)
        if held is None or not self._between_chunks:
            self._protocol.data_received(data)
            self._between_chunks = _hand_over(content, take, at) == [held]
            return
        try:
            take(held, at)
        except Exception as error:
            self._between_chunks = False
            content.set_exception(error)

    def eof_received(self) -> None:
        self._protocol.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        # aiohttp hangs up on a body whose framing is wrong, and does not tell its reader.
        if (error := self._protocol.exception()) and self.awaited is not None and not self.awaited.is_eof():
            self.awaited.set_exception(error)
        self._protocol.connection_lost(exc)

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()


def _hand_over(content: StreamReader, take: Take, at: float) -> list[bytes]:
    """Pass on what aiohttp holds, and return it. An exception is left on `content`, which wakes its reader."""
    pieces = []
    try:
        while piece := content.read_nowait():
            take(piece, at)
            pieces.append(piece)
    except Exception as error:
        content.set_exception(error)
    return pieces


def _with_chunks_joined(data: bytes) -> bytes:
    """A reply's first read, with the chunks that follow its head made into one. On a busy loop they are many."""
    head, _, body = data.partition(b"\r\n\r\n")
    end = _LAST_CHUNK if body.endswith(b"\r\n" + _LAST_CHUNK) else b""
    if _says_chunked(data, 0, len(head) + 1) and (held := _whole_chunks(body.removesuffix(end))):
        return b"%b\r\n\r\n%x\r\n%b\r\n%b" % (head, len(held), held, end)
    return data


def _whole_chunks(data: bytes) -> bytes | None:
    """What the chunks hold, if `data` is whole chunks and nothing else."""
    if len(data) > _SEVERAL_CHUNKS:
        # Sizes and contents alternate, unless a chunk holds a line ending of its own. This checks them all in C.
        lines = data.split(b"\r\n")
        pieces = lines[1::2]
        if all(pieces) and b"%x\r\n" * len(pieces) % tuple(map(len, pieces)) == b"\r\n".join(lines[::2]):
            return b"".join(pieces)
    pieces, start = [], 0
    while head := _chunk_head(data, start):
        first = head.end()
        last = first + int(head[1], 16)
        if not data.startswith(b"\r\n", last):
            break
        pieces.append(data[first:last])
        if (start := last + 2) == len(data):
            return b"".join(pieces)
    return None
