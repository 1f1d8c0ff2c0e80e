"""A job's `--events` file."""

import asyncio
from pathlib import Path
from typing import Any

import aiofiles
import msgspec

from streamflow.errors import ConfigError
from streamflow.llm.replay import current_calls
from streamflow.masking import mask_json

_FLUSH_SECONDS = 0.1
_MOST_BUFFERED = 2**22


class EventLog:
    """A hook that appends every event to a JSON Lines file, a block at a time. Runs wait if the file falls behind."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._buffer = bytearray()
        self._encoder = msgspec.json.Encoder()
        self._turn = asyncio.Lock()

    async def __aenter__(self) -> "EventLog":
        try:
            self._file = await aiofiles.open(self._path, "ab")
        except OSError as error:
            raise ConfigError(f"{self._path} cannot be written: {error.strerror}") from None
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        try:
            await self._flush()
        finally:
            await self._file.close()

    async def on_event(self, context: Any, event: Any) -> None:
        if (calls := current_calls.get()) is not None and calls.muted:
            return
        self._buffer += mask_json(self._encoder.encode(event)) + b"\n"
        if len(self._buffer) > _MOST_BUFFERED:
            await self._flush()

    async def keep_flushing(self) -> None:
        while True:
            await asyncio.sleep(_FLUSH_SECONDS)
            await asyncio.shield(self._flush())

    async def _flush(self) -> None:
        async with self._turn:
            block, self._buffer = self._buffer, bytearray()
            if block:
                await self._file.write(block)
                await self._file.flush()
