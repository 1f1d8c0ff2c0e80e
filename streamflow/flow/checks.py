"""Argument checks, so that a mistake fails where a chain or limiter is built."""

import math
from collections.abc import AsyncIterable, Iterable

from streamflow.errors import ConfigError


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
