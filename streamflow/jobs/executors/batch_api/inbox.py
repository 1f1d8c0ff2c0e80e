"""Holds a batch's results in a file while they arrive, to give them back in the order of their rows.

Saving them as they come, shuffled, would rewrite a page of the journal for each.
"""

from collections.abc import Iterable, Iterator
from typing import IO

import msgspec

from streamflow.jobs.executors.batch_api.saved import CHUNK, CHUNK_BYTES
from streamflow.wire.batches import Result

_LENGTH_BYTES = 4


class Inbox:
    """Every method blocks. Only each result's place in `file` is kept in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._offsets: dict[int, int] = {}
        self._size = 0

    def add(self, results: Iterable[tuple[int, Result]]) -> None:
        block = bytearray()
        for row, result in results:
            self._offsets[row] = self._size + len(block)
            data = _encode(result)
            block += len(data).to_bytes(_LENGTH_BYTES) + data
        self._size += self._file.write(block)

    def in_order(self) -> Iterator[list[tuple[int, Result]]]:
        """The results by their rows' ids, a chunk at a time."""
        chunk, size = [], 0
        for row in sorted(self._offsets):
            chunk.append((row, result := self._read(row)))
            if (size := size + len(result.body)) >= CHUNK_BYTES or len(chunk) == CHUNK:
                yield chunk
                chunk, size = [], 0
        yield chunk

    def _read(self, row: int) -> Result:
        self._file.seek(self._offsets[row])
        return _decode(self._file.read(int.from_bytes(self._file.read(_LENGTH_BYTES))))


_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Result).decode
