"""Decodes a provider's JSON so that no odd value in a field that the answer does not need can lose the answer."""

import json
from functools import cache
from types import UnionType
from typing import Any, Generic, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec import Struct
from msgspec.structs import fields

from streamflow.wire.errors import UNREADABLE

T = TypeVar("T")

# The fields that an answer is made of. An odd value in one of these makes a reply unreadable.
_NEEDED = frozenset(
    (
        *("choices", "message", "delta", "content", "text", "refusal", "type", "error", "data", "embedding"),
        *("tool_calls", "function", "function_call", "name", "arguments", "input", "partial_json", "content_block"),
        *("finish_reason", "stop_reason", "status", "incomplete_details", "reason", "response", "item", "output"),
    )
)
_CONSTANTS = {"-Infinity": -9999.0}  # as OpenAI writes the log of zero; NaN and Infinity become null


class Decoder(Generic[T]):
    """Decodes JSON as `kind`, without the odd values. `exact` is the quick decoder that refuses them."""

    def __init__(self, kind: type[T]) -> None:
        self._kind = kind
        self.exact = msgspec.json.Decoder(kind, strict=False)

    def decode(self, data: bytes) -> T:
        try:
            return self.exact.decode(data)
        except UNREADABLE as error:
            try:  # the standard decoder also takes NaN, and strings that are not Unicode
                value = json.loads(data.decode(errors="surrogateescape"), parse_constant=_CONSTANTS.get)
                return self.exact.decode(msgspec.json.encode(_sound_parts(value, self._kind)))
            except (ValueError, RecursionError):
                raise error from None


def convert(value: dict[str, Any], kind: type[T]) -> T:
    """As `Decoder`, for a part of a reply that is also kept as it came."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        return msgspec.convert(_sound_parts(value, kind), kind, strict=False)


def _sound_parts(value: Any, kind: Any) -> Any:
    for option in get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,):
        if isinstance(value, list) and get_origin(option) in (list, tuple):
            return [_sound_parts(item, get_args(option)[0]) for item in value]
        if isinstance(value, dict) and isinstance(option, type) and issubclass(option, Struct):
            types = _field_types(option)
            parts = {name: _sound_parts(part, types[name]) for name, part in value.items() if name in types}
            return {
                name: part for name, part in parts.items() if (part and name in _NEEDED) or _fits(part, types[name])
            }
    return value


@cache
def _field_types(kind: type[Struct]) -> dict[str, Any]:
    return {field.name: field.type for field in fields(kind)}


def _fits(value: Any, kind: Any) -> bool:
    try:
        msgspec.json.decode(msgspec.json.encode(value), type=kind, strict=False)
    except ValueError:
        return False
    return True
