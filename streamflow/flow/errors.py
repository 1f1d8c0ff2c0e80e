"""What a Flow raises: a bad argument as the chain is built, and later the first failure, noted with its stage."""

import asyncio
import math
from collections.abc import AsyncIterable, Callable, Iterable

from streamflow.errors import ConfigError, StreamflowError
from streamflow.flow.contexts import add_note

_NOTE = "in Flow stage "
_ALSO = "the Flow also failed with "
_SUPPRESSED = "_flow_failures"
_STRAY = "stray_cancellation"
_MOST_NOTED = 10


def check_count(name: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < least:
        raise ConfigError(f"{name} must be a whole number of at least {least}, not {value!r}")


def check_number(name: str, value: object, *, zero: bool = False) -> None:
    if not isinstance(value, int | float) or not 0 <= value < math.inf or not (value or zero):
        raise ConfigError(f"{name} must be a finite number {'of at least' if zero else 'above'} 0, not {value!r}")


def check_function(operator: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{operator} takes a function, not {type(value).__name__}")


def check_iterable(what: str, value: object) -> None:
    if not isinstance(value, Iterable | AsyncIterable):
        raise TypeError(f"{what} must be an iterable, an async iterable or a Flow, not {type(value).__name__}")


def check_error_types(value: object) -> None:
    kinds = value if isinstance(value, tuple) else (value,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise TypeError(f"on must be a subclass of Exception or a tuple of them, not {value!r}")


def add_stage_note(error: BaseException, stage: str) -> BaseException:
    """Return `error` with a note naming `stage`, unless an earlier stage has claimed it.

    A cancellation that nobody asked of this task, such as that of a future which it awaited, becomes a failure.
    """
    if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and not task.cancelling():
        error = stray(error)
    if isinstance(error, Exception) and not any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ())):
        add_note(error, f"{_NOTE}{stage!r}")
    return error


class StageGuard:
    """A context manager that notes its stage on any error raised inside it, and reports a cancellation."""

    __slots__ = ("_callbacks", "_stage")

    def __init__(self, stage: str) -> None:
        self._stage = stage
        self._callbacks: list[Callable[[], None]] = []

    def on_cancel(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)

    def forget(self, callback: Callable[[], None]) -> None:
        self._callbacks.remove(callback)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, asyncio.CancelledError):
            for callback in self._callbacks:
                callback()
        if error is not None and (noted := add_stage_note(error, self._stage)) is not error:
            raise noted


def stray(cancellation: asyncio.CancelledError) -> StreamflowError:
    error = StreamflowError("a stage was cancelled, but its Flow was not", code=_STRAY)
    error.__cause__ = cancellation
    return error


def is_stray(error: Exception) -> bool:
    return isinstance(error, StreamflowError) and error.code == _STRAY


def raise_first(errors: Iterable[BaseException]) -> None:
    """Raise the first of `errors`, if any, with notes on the others. A cancellation or an exit goes first."""
    distinct = {id(each): each for error in errors for each in (error, *suppressed_errors(error))}.values()
    if not distinct:
        return
    first, *rest = sorted(distinct, key=lambda error: isinstance(error, Exception))
    others = [error for error in rest if isinstance(error, Exception)]
    for other in others[:_MOST_NOTED]:
        add_note(first, f"{_ALSO}{other!r}")
        for note in getattr(other, "__notes__", ()):
            if note.startswith(_ALSO):
                add_note(first, note)
    if len(others) > _MOST_NOTED:
        add_note(first, f"{_ALSO}{len(others) - _MOST_NOTED} more errors")
    if isinstance(first, asyncio.CancelledError):
        vars(first)[_SUPPRESSED] = others
    context = first.__context__
    try:
        raise first
    finally:
        first.__context__ = context  # `raise` replaces it with whatever is being handled now


def suppressed_errors(error: BaseException) -> list[Exception]:
    """Remove and return the failures that a cancellation went ahead of. Whoever stops it must deal with them."""
    failures: list[Exception] = vars(error).pop(_SUPPRESSED, [])
    return failures
