"""Makes a command of a function: each parameter that is an `Options` struct becomes a group of flags."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from cyclopts import Group, Parameter
from msgspec import inspect as types

from streamflow.errors import ConfigError
from streamflow.options import Options

_NUMBERS = (types.IntType, types.FloatType)
_KEYWORD = inspect.Parameter.KEYWORD_ONLY


class Flag:
    """One field of an options struct, as it is typed on a command line."""

    def __init__(self, field: types.Field) -> None:
        assert isinstance(field.type, types.Metadata), f"{field.name} lacks about(...)"
        extra = field.type.extra or {}
        self.name = field.name
        self.required = field.required
        self.default = None if field.default is msgspec.NODEFAULT else field.default
        self.help: str = (field.type.extra_json_schema or {})["description"]
        self.spellings: list[str] = (extra["flag"] or "--" + field.name.replace("_", "-")).split()
        self.is_path: bool = extra["path"]
        self.is_secret: bool = extra["secret"]
        self._kinds = _alternatives(field.type)
        self._mapping = next((kind for kind in self._kinds if isinstance(kind, types.DictType)), None)
        self._sequence = next((kind for kind in self._kinds if isinstance(kind, types.VarTupleType)), None)
        self.repeats = bool(self._mapping or self._sequence)
        self.is_switch = isinstance(self._kinds[0], types.BoolType)

    def parameter(self, group: Group) -> inspect.Parameter:
        """What cyclopts needs to know. It hands over plain text, which `value` reads."""
        kinds = [kind for kind in self._kinds if not isinstance(kind, types.NoneType)]
        hint: Any = list[str] if self.repeats else str
        if self.is_switch:
            hint = bool
        elif len(kinds) == 1 and isinstance(kinds[0], types.LiteralType):
            hint = Literal[kinds[0].values]
        defaults = self.default if isinstance(self.default, tuple) else [self.default]
        shown = ",".join(f"{each:g}" if isinstance(each, float) else str(each) for each in defaults)
        details = Parameter(
            name=self.spellings,
            help=self.help + (" Required." if self.required else ""),
            group=group,
            metavar=self._metavar() if hint is not bool else None,
            negative=None if self.is_switch else (),  # a config file may have turned it on
            negative_none=(),
            show_default=(lambda _: shown) if self.default and hint is not bool else False,
            allow_leading_hyphen=hint is str,
            json_list=False,
        )
        # Only the flags that are typed are handed over, so this default is never used.
        return inspect.Parameter(self.name, _KEYWORD, default=None, annotation=Annotated[hint | None, details])

    def value(self, typed: Any) -> Any:
        if self._mapping:
            return dict(self._pair(text, self._mapping) for text in typed)
        if self._sequence:
            items = _alternatives(self._sequence.item_type)
            if any(isinstance(kind, (*_NUMBERS, types.LiteralType)) for kind in items):
                typed = [part for text in typed for part in text.split(",")]
            return [_number_if_wanted(text, items) for text in typed]
        return _number_if_wanted(typed, self._kinds)

    def _pair(self, text: str, kind: types.DictType) -> tuple[str, Any]:
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise ConfigError(f"{self.spellings[0]} takes KEY=VALUE")
        if isinstance(kind.value_type, types.StrType):
            return key, value
        try:
            return key, msgspec.json.decode(value)
        except msgspec.DecodeError as error:
            if value.lstrip().startswith(("{", "[", '"')) or value in ("True", "False", "None"):
                raise ConfigError(f"{self.spellings[0]} {key}: the value is not JSON ({error})") from None
            return key, _number_if_wanted(value, [types.FloatType()])

    def _metavar(self) -> str:
        if self._mapping:
            return "KEY=VALUE"
        kinds = _alternatives(self._sequence.item_type) if self._sequence else self._kinds
        return "PATH" if self.is_path else "N" if any(isinstance(kind, _NUMBERS) for kind in kinds) else "TEXT"


def flags_of(options: type[Options]) -> list[Flag]:
    info = types.type_info(options)
    assert isinstance(info, types.StructType)
    return sorted((Flag(field) for field in info.fields), key=lambda flag: not flag.required)


def command(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turn each `Options` parameter of `function` into flags, in a help group named after it, and add `--config`.

    Other parameters are left to cyclopts. The function may be async, and may return an exit code.
    """
    declared = inspect.signature(function, eval_str=True).parameters.values()
    structs = {p.name: p.annotation for p in declared if _is_options(p.annotation)}
    groups = {name: flags_of(struct) for name, struct in structs.items()}
    flags = {flag.name: flag for group in groups.values() for flag in group}

    @wraps(function)
    def run(*args: Any, config: Path | None = None, **given: Any) -> Any:
        values: dict[str, Any] = {}
        if config is not None:
            from streamflow.cli.config import read_config

            values = read_config(config, flags.values())
        places = {name: f"{config}: {flags[name].spellings[0].lstrip('-')}" for name in values}
        for name in flags.keys() & given.keys():
            places[name] = flags[name].spellings[0]
            value = flags[name].value(given.pop(name))
            both_mappings = isinstance(value, dict) and isinstance(values.get(name), dict)
            values[name] = values[name] | value if both_mappings else value
        for flag in flags.values():
            if flag.required and flag.name not in values:
                raise ConfigError(f"{flag.spellings[0]} is required")
        return function(*args, **given, **{name: _take(struct, values, places) for name, struct in structs.items()})

    parameters = [p for p in declared if p.name not in structs] + list(_parameters(groups))
    del run.__wrapped__  # or cyclopts would read the original signature
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    return run


def _parameters(groups: dict[str, list[Flag]]) -> Iterator[inspect.Parameter]:
    made = [Group(name.replace("_", " ").strip().capitalize(), sort_key=i) for i, name in enumerate(groups)]
    for group, flags in zip(made, groups.values(), strict=True):
        yield from (flag.parameter(group) for flag in flags if not flag.is_secret)
    details = Parameter(help="A TOML, YAML or JSON file that holds any of these flags.", group=made[:1], metavar="PATH")
    yield inspect.Parameter("config", _KEYWORD, default=None, annotation=Annotated[Path | None, details])


def _take(struct: type[Options], values: dict[str, Any], places: dict[str, str]) -> Options:
    try:
        return struct.take(values)
    except ConfigError as error:
        name, _, problem = str(error).partition(": ")
        raise ConfigError(f"{places[name]}: {problem}") if name in places else error from None


def _is_options(annotation: object) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Options)


def _alternatives(kind: types.Type) -> list[types.Type]:
    if isinstance(kind, types.Metadata):
        return _alternatives(kind.type)
    if isinstance(kind, types.UnionType):
        return [each for member in kind.types for each in _alternatives(member)]
    return [kind]


def _number_if_wanted(text: Any, kinds: list[types.Type]) -> Any:
    if any(isinstance(kind, _NUMBERS) for kind in kinds):
        for number in (int, float):
            with suppress(ValueError):
                return number(text)
    return text
