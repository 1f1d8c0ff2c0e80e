"""Running a blocking reader in a thread, and handing what it makes to the event loop in batches."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import Generic, TypeVar

T = TypeVar("T")

# Only a read from a pipe on Windows cannot be interrupted; its thread is left to end with the process.
_PATIENCE = 5.0


class _ClosedError(Exception):
    """The consumer has gone."""


class Handover(Generic[T]):
    """The thread appends to `items` and calls `flush`. It gets at most two batches ahead of the consumer."""

    def __init__(self) -> None:
        self.items: list[T] = []
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[list[T] | BaseException | None] = asyncio.Queue()
        self._room = threading.Semaphore(1)
        self._closed = False

    def flush(self) -> None:
        """Hand over `items`, waiting for room. Once the consumer has gone this raises, which ends the thread."""
        if self.items and not self._closed:
            self._room.acquire()
            self._loop.call_soon_threadsafe(self._queue.put_nowait, self.items.copy())
            self.items.clear()
        if self._closed:
            raise _ClosedError

    async def batches(self, produce: Callable[[], None]) -> AsyncGenerator[list[T], None]:
        """Run `produce` and yield its batches, then raise what it raised. Closing waits for the thread to end."""
        ended = self._loop.create_future()

        def run() -> None:
            outcome = None
            try:
                produce()
                self.flush()
            except BaseException as error:
                outcome = error
            with suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(self._queue.put_nowait, outcome)
                self._loop.call_soon_threadsafe(ended.set_result, None)

        threading.Thread(target=run, name="streamflow-input", daemon=True).start()
        try:
            while (batch := await self._queue.get()) is not None:
                if isinstance(batch, BaseException):
                    raise batch
                self._room.release()
                yield batch
        finally:
            self._closed = True
            self._room.release()
            await asyncio.wait([ended], timeout=_PATIENCE)
