"""`CancelToken`: one signal that stops work, from any thread."""

from __future__ import annotations

import asyncio
import logging
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

from streamflow.errors import AbortedError
from streamflow.flow.errors import check_function, check_number

Callback = Callable[[], object]


class CancelToken:
    """A flag that is set once, with a reason, and surfaces as `AbortedError`.

    It takes no lock, since a signal handler could interrupt the holder: every shared change is one atomic
    operation on a list, set or dict.
    """

    __slots__ = ("__weakref__", "_children", "_listeners", "_parents", "_reasons", "cancelled")

    def __init__(self) -> None:
        self.cancelled = False
        self._reasons: list[object] = []
        self._listeners: dict[object, tuple[Callback, Sequence[Callback]]] = {}
        self._children: set[weakref.ref[CancelToken]] = set()
        self._parents: tuple[CancelToken, ...] = ()

    def __repr__(self) -> str:
        return f"<CancelToken cancelled: {self.reason!r}>" if self.cancelled else "<CancelToken>"

    @classmethod
    def any(cls, *tokens: CancelToken) -> CancelToken:
        """Make a token that is cancelled with the first of `tokens`, which do not keep it alive."""
        child = cls()
        child._parents = tokens
        for parent in tokens:
            parent._children.add(weakref.ref(child, parent._children.discard))
            if parent.cancelled:
                child.cancel(parent.reason)
        return child

    @classmethod
    def after(cls, seconds: float) -> CancelToken:
        """Make a token that the running loop cancels in `seconds`."""
        check_number("seconds", seconds, zero=True)
        token = cls()
        asyncio.get_running_loop().call_later(seconds, token.cancel, f"timed out after {seconds:g} s")
        return token

    def child(self) -> CancelToken:
        """Make a token that is cancelled with this one, and can also be cancelled alone."""
        return self.any(self)

    @property
    def reason(self) -> object:
        """What the first `cancel` was given."""
        return self._reasons[0] if self._reasons else None

    def cancel(self, reason: object = None) -> None:
        """Cancel this token and its children. Safe from a thread or signal handler; later calls do nothing."""
        if self.cancelled:
            return
        self._reasons.append(reason)
        self.cancelled = True
        for reference in self._children.copy():
            if (child := reference()) is not None:
                child.cancel(self.reason)
        self._notify()

    def raise_if_cancelled(self) -> None:
        if self.cancelled:
            raise AbortedError(self.reason)

    def on_cancel(self, callback: Callback) -> Callback:
        """Call `callback()` once, in the thread that cancels, or now if that has happened.

        Returns a function that unregisters it. An exception in it is logged.
        """
        check_function("on_cancel", callback)
        return self._listen(callback)

    def _listen(self, callback: Callback) -> Callback:
        # Parents hold children weakly, so one with a listener has to be pinned to them.
        pins = [parent._listen(lambda: self) for parent in self._parents] if self._parents else ()
        key = object()
        self._listeners[key] = callback, pins
        if self.cancelled:
            self._notify()
        return partial(self._forget, key)

    def _forget(self, key: object) -> Callback | None:
        """Remove a listener and return it, to only one of any threads that race for it."""
        callback, pins = self._listeners.pop(key, (None, ()))
        for unpin in pins:
            unpin()
        return callback

    def _notify(self) -> None:
        for key in self._listeners.copy():
            if (callback := self._forget(key)) is not None:
                try:
                    callback()
                except Exception:
                    logging.getLogger("streamflow").exception("A CancelToken's callback failed")

    async def wait(self) -> None:
        """Return once the token is cancelled."""
        event = asyncio.Event()
        unregister = self._on_loop(event.set)
        try:
            await event.wait()
        finally:
            unregister()

    def scope(self) -> AbstractContextManager[None, None]:
        """Interrupt the current task's awaits inside a `with` block, which then raises `AbortedError`.

        A token that is already cancelled raises on entry. Cancellation by anyone else passes through, and wins
        if both arrive together. As with `asyncio.timeout`, a generator must not yield inside the block.
        """
        return _Scope(self)

    def _on_loop(self, callback: Callback) -> Callback:
        return self._listen(partial(_call_on, asyncio.get_running_loop(), callback))


def _call_on(loop: asyncio.AbstractEventLoop, callback: Callback) -> None:
    with suppress(RuntimeError):  # the loop has closed, so nobody is left to wake
        loop.call_soon_threadsafe(callback)


class _Scope:
    __slots__ = ("_inside", "_interrupted", "_others", "_task", "_token", "_unregister")

    def __init__(self, token: CancelToken) -> None:
        self._token = token

    def __enter__(self) -> None:
        self._token.raise_if_cancelled()
        task = asyncio.current_task()
        if task is None:
            raise RuntimeError("token.scope() must be used inside a task")
        self._task: asyncio.Task[Any] = task
        self._others = task.cancelling()
        self._inside = True
        self._interrupted = False
        self._unregister = self._token._on_loop(self._interrupt)

    def _interrupt(self) -> None:
        # This runs between the task's steps, so the cancellation can only land inside the block.
        if self._inside:
            self._interrupted = self._task.cancel()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._inside = False
        self._unregister()
        ours_alone = self._interrupted and self._task.uncancel() <= self._others
        if ours_alone and (error is None or isinstance(error, asyncio.CancelledError)):
            aborted = AbortedError(self._token.reason)
            for note in getattr(error, "__notes__", ()):
                aborted.add_note(note)
            raise aborted from None
