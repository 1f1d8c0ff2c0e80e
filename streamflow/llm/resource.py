"""Shared ownership: a resource is opened by its first entry and closed by its last exit."""

import asyncio
import logging
from contextlib import AsyncExitStack
from typing import Any, Self

logger = logging.getLogger("streamflow")
logger.addHandler(logging.NullHandler())


class Resource:
    """An async context manager that counts its entries. A pickled or copied one is closed.

    A failure to close is logged, so that it hides no earlier error.
    """

    _entries = 0
    _turn: asyncio.Lock | None = None
    _opened: AsyncExitStack

    async def open(self, stack: AsyncExitStack) -> None:
        """Acquire what is needed, leaving its release on `stack`."""

    @property
    def is_open(self) -> bool:
        return "_opened" in self.__dict__

    def __getstate__(self) -> dict[str, Any]:
        """Its attributes, without what it holds while it is open. A subclass that holds more leaves that out too."""
        return {name: value for name, value in vars(self).items() if name not in ("_entries", "_turn", "_opened")}

    async def __aenter__(self) -> Self:
        self._entries += 1
        if self.is_open:  # whoever closes it gives it up first, and only while it has no entries
            return self
        turn = self._turn = self._turn or asyncio.Lock()
        try:
            async with turn:
                if not self.is_open:
                    async with AsyncExitStack() as stack:
                        await self.open(stack)
                        self._opened = stack.pop_all()
        except BaseException:
            await self.__aexit__()
            raise
        return self

    async def __aexit__(self, *exc_info: Any) -> None:
        self._entries -= 1
        if self._entries or self._turn is None:
            return
        try:
            # Held while closing, so that a new entry opens only after the old resources are gone.
            async with self._turn:
                if self.is_open and not self._entries:
                    await self.__dict__.pop("_opened").aclose()
        except Exception:
            logger.exception("could not close %s", type(self).__name__)
        finally:
            if not self._entries:
                self._turn = None  # a lock belongs to one event loop
