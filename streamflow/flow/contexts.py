"""`contextlib`'s two decorators and `add_note`, for code that a user's exception passes through.

The standard ones assign to the exception. One that is a frozen dataclass refuses that, and is replaced by the refusal.
"""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from functools import wraps
from typing import Any, Generic, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


def add_note(error: BaseException, note: str) -> None:
    """Add `note` to `error`, unless it has it."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)


def contextmanager(function: Callable[P, Iterator[T]]) -> Callable[P, AbstractContextManager[T]]:
    make = contextlib.contextmanager(function)
    return wraps(function)(lambda *args, **kwargs: _Block(make(*args, **kwargs)))


def asynccontextmanager(function: Callable[P, AsyncIterator[T]]) -> Callable[P, AbstractAsyncContextManager[T]]:
    make = contextlib.asynccontextmanager(function)
    return wraps(function)(lambda *args, **kwargs: _AsyncBlock(make(*args, **kwargs)))


class _Block(Generic[T]):
    def __init__(self, inner: AbstractContextManager[T]) -> None:
        self._inner = inner

    def __enter__(self) -> T:
        return self._inner.__enter__()

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool | None:
        try:
            return self._inner.__exit__(kind, error, traceback)
        except AttributeError as refusal:
            _raise_unless_refused_by(error, refusal)
            return None


class _AsyncBlock(Generic[T]):
    def __init__(self, inner: AbstractAsyncContextManager[T]) -> None:
        self._inner = inner

    async def __aenter__(self) -> T:
        return await self._inner.__aenter__()

    async def __aexit__(self, kind: Any, error: BaseException | None, traceback: Any) -> bool | None:
        try:
            return await self._inner.__aexit__(kind, error, traceback)
        except AttributeError as refusal:
            _raise_unless_refused_by(error, refusal)
            return None


def _raise_unless_refused_by(error: BaseException | None, refusal: AttributeError) -> None:
    # contextlib assigns last, once the generator has ended by raising `error` again, so nothing is left undone.
    if error is None or refusal.__context__ is not error or "__traceback__" not in str(refusal):
        raise refusal
