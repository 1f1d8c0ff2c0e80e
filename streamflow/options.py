"""The base of the option structs. Each option is one field; keywords, flags, config keys and help come from it."""

import os
import re
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta, Struct

from streamflow.errors import ConfigError

Count = Annotated[int, Meta(ge=1)]
Natural = Annotated[int, Meta(ge=0)]
Positive = Annotated[float, Meta(gt=0)]


def about(text: str, *, flag: str | None = None, path: bool = False, secret: bool = False) -> Meta:
    """Describe an option.

    `flag` replaces the flag made from the field's name. A `path` in a config file is relative to that file.
    A `secret` is a keyword only: it is no flag and may not stand in a config file.
    """
    return Meta(description=text, extra={"flag": flag, "path": path, "secret": secret})


def refuse_unknown(names: Iterable[str], known: Iterable[str]) -> None:
    """Raise for the first of `names` that is not `known`, suggesting the nearest that is, or else all of them."""
    known = known if isinstance(known, Collection) else list(known)
    for name in names:
        if name not in known:
            near = get_close_matches(name, known, n=1)
            hint = f"did you mean {near[0]!r}?" if near else f"the options here are {', '.join(known)}"
            raise ConfigError(f"unknown option {name!r}; {hint}")


class Options(Struct, frozen=True, kw_only=True):
    """Plain data only. Objects such as tools, hooks and tokens are arguments of their own."""

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Check `values` against the fields, raising a `ConfigError` that names the wrong one."""
        refuse_unknown(values, cls.__struct_fields__)
        plain = {name: _without_paths(value) for name, value in values.items()}
        try:
            return msgspec.convert(plain, cls)
        except msgspec.ValidationError as error:
            raise ConfigError(re.sub(r"(.*) - at `\$\.(\w+).*`", r"\2: \1", str(error))) from None

    @classmethod
    def take(cls, values: dict[str, Any]) -> Self:
        """Remove this struct's fields from `values` and parse them."""
        return cls.parse({name: values.pop(name) for name in cls.__struct_fields__ if name in values})


def _without_paths(value: object) -> object:
    """`value` with text in place of a path, or of each path in a list."""
    if isinstance(value, list | tuple):
        return [_without_paths(each) for each in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
