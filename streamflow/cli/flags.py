"""The fields of an `Options` struct as flags: how each is spelt, described and read."""

import inspect
import re
from contextlib import suppress
from typing import Annotated, Any

import msgspec
from cyclopts import Group, Parameter
from msgspec import inspect as types

from streamflow.errors import ConfigError
from streamflow.options import Options


class Flag:
    """One field, as it is typed on a command line. A dict or tuple field is a flag that may be repeated."""

    def __init__(self, field: types.Field) -> None:
        assert isinstance(field.type, types.Metadata), f"{field.name} lacks about(...)"
        extra = field.type.extra or {}
        self.name = field.name
        self.required = field.required
        self.spellings: list[str] = (extra["flag"] or "--" + field.name.replace("_", "-")).split()
        self.is_path: bool = extra["path"]
        self.is_secret: bool = extra["secret"]
        self._default = None if field.default is msgspec.NODEFAULT else field.default
        self._description: str = (field.type.extra_json_schema or {})["description"]

        kinds = _alternatives(field.type)
        self._mapping = next((kind for kind in kinds if isinstance(kind, types.DictType)), None)
        self._sequence = next((kind for kind in kinds if isinstance(kind, types.VarTupleType)), None)
        self.repeats = bool(self._mapping or self._sequence)
        self.is_switch = isinstance(kinds[0], types.BoolType)

        kinds = _alternatives(self._sequence.item_type) if self._sequence else kinds
        self._takes_number = any(isinstance(kind, types.IntType | types.FloatType) for kind in kinds)
        self._takes_text = any(isinstance(kind, types.StrType) for kind in kinds)
        self._choices = [str(value) for kind in kinds if isinstance(kind, types.LiteralType) for value in kind.values]

    def parameter(self, group: Group) -> inspect.Parameter:
        """The flag as cyclopts wants it. It hands over plain text, which `value` reads."""
        hint: Any = bool if self.is_switch else list[str] if self.repeats else str
        details = Parameter(
            name=self.spellings,
            help=self.help(),
            group=group,
            metavar=self._metavar(),
            negative=None if self.is_switch else (),  # a config file may have turned it on
            negative_none=(),
            show_default=self.is_switch and bool(self._default),
            allow_leading_hyphen=hint is str,
            json_list=False,
        )
        # Only the flags that are typed are handed over, so this default is only for a switch's help.
        default = self._default if self.is_switch else None
        annotation = Annotated[hint | None, details]
        return inspect.Parameter(self.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)

    def value(self, typed: Any) -> Any:
        """What the field is to hold."""
        if self._mapping:
            return dict(self._pair(text, self._mapping) for text in typed)
        if not self._sequence:
            return self._scalar(typed)
        if self._takes_number or self._choices:  # other text may hold commas of its own
            typed = [part for text in typed for part in text.split(",")]
        return [self._scalar(text) for text in typed]

    def _scalar(self, text: Any) -> Any:
        if isinstance(text, str) and re.fullmatch(r"--[a-z][a-z-]*", text):  # as in `--system $UNSET --dry-run`
            raise ConfigError(f"{self.spellings[0]} needs a value before {text}")
        value = _number_or_text(text) if self._takes_number else text
        is_limited = self._choices or (self._takes_number and not self._takes_text)
        if isinstance(value, str) and is_limited and value not in self._choices:
            wanted = ["a number"] * self._takes_number + self._choices
            raise ConfigError(f"{self.spellings[0]} takes {_either(wanted)}, not {value!r}")
        return value

    def _pair(self, text: str, kind: types.DictType) -> tuple[str, Any]:
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise ConfigError(f"{self.spellings[0]} takes KEY=VALUE")
        if isinstance(kind.value_type, types.StrType):
            return key, value
        try:
            return key, msgspec.json.decode(value)
        except (msgspec.DecodeError, RecursionError) as error:
            if value.lstrip().startswith(("{", "[", '"')) or value in ("True", "False", "None"):
                raise ConfigError(f"{self.spellings[0]} {key}: the value is not JSON ({error})") from None
            return key, float(value) if re.fullmatch(r"-?\.[0-9]+", value) else value  # JSON wants 0.5 for .5

    def help(self) -> str:
        """The field's description, with its choices and default."""
        notes = ["required"] if self.required else []
        if self._choices and not self._takes_number:
            notes.append(_either(self._choices))
        if self._default and self.is_switch:
            notes.append("default: on")
        elif self._default:
            defaults = self._default if isinstance(self._default, tuple) else [self._default]
            notes.append("default: " + ",".join(str(each).removesuffix(".0") for each in defaults))
        return f"{self._description} [{'; '.join(notes)}]" if notes else self._description

    def _metavar(self) -> str:
        if self._mapping:
            return "KEY=VALUE"
        return "PATH" if self.is_path else "N" if self._takes_number else "TEXT"


def flags_of(options: type[Options]) -> list[Flag]:
    """In the order of the fields, but with the required ones first."""
    info = types.type_info(options)
    assert isinstance(info, types.StructType)
    return sorted((Flag(field) for field in info.fields), key=lambda flag: not flag.required)


def _alternatives(kind: types.Type) -> list[types.Type]:
    if isinstance(kind, types.Metadata):
        return _alternatives(kind.type)
    if isinstance(kind, types.UnionType):
        return [each for member in kind.types for each in _alternatives(member)]
    return [kind]


def _number_or_text(text: str) -> int | float | str:
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return text


def _either(words: list[str]) -> str:
    *others, last = words
    return f"{', '.join(others)} or {last}" if others else last
