"""Reads a `--config` file, in TOML, YAML or JSON: the same options as the flags, under the same names."""

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml  # type: ignore[import-untyped]

from streamflow.cli.flags import Flag
from streamflow.errors import ConfigError
from streamflow.masking import hide_credentials
from streamflow.options import refuse_unknown

# YAML is read as it looks, and any other plain scalar is text. To PyYAML `no` is false, `010` is 8 and `1e-3` is text.
_SCALARS = {
    "null": r"null|Null|NULL|~|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?",
    "merge": r"<<",
}


class YAMLError(ValueError):
    def __init__(self, problem: str, line: int) -> None:
        super().__init__(problem)
        self.line = line


class _Loader(yaml.SafeLoader):  # type: ignore[misc]
    yaml_implicit_resolvers = {  # noqa: RUF012
        None: [(f"tag:yaml.org,2002:{tag}", re.compile(f"({pattern})$")) for tag, pattern in _SCALARS.items()]
    }

    def compose_mapping_node(self, anchor: str | None) -> Any:
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise YAMLError(f"{key.value!r} is given twice", key.start_mark.line + 1)
                seen.add(key.value)
        return node


def _decode_yaml(text: str) -> Any:
    """The document. No error quotes a line, which might hold a secret."""
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        raise YAMLError(error.problem, error.problem_mark.line + 1) from None
    except yaml.reader.ReaderError as error:
        raise YAMLError(error.reason, text.count("\n", 0, error.position) + 1) from None


_DECODERS: dict[str, Callable[[str], Any]] = {
    ".toml": tomllib.loads,
    ".yaml": _decode_yaml,
    ".yml": _decode_yaml,
    ".json": lambda text: json.loads(text, object_pairs_hook=_unique, parse_constant=_refuse_constant),
}
_MOST_VALUES = 1_000_000
_DEEPEST = 100
_SWITCH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def read_document(path: Path) -> dict[str, Any]:
    """The mapping in a TOML, YAML or JSON file. A key that is given twice is refused."""
    if path.suffix.lower() not in _DECODERS:
        raise ConfigError(f"{path}: the name must end in .toml, .yaml or .json")
    try:
        document = _DECODERS[path.suffix.lower()](path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8; save it as UTF-8") from None
    except YAMLError as error:
        raise ConfigError(f"{path}:{error.line}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{path}: {error}") from None
    if not isinstance(document, dict):
        raise ConfigError(f"{path} must hold keys with their values")
    _refuse_huge(document, path)
    return document


def read_config(path: Path, flags: Iterable[Flag]) -> dict[str, Any]:
    """The file's values by field name, with paths made relative to the file."""
    known = {_plain(key): flag for flag in flags for key in (flag.name, flag.spellings[0])}
    values = {}
    for key, written in read_document(path).items():
        try:
            refuse_unknown([_plain(key)], known)
            flag = known[_plain(key)]
            if flag.name in values:
                raise ConfigError(f"{key!r} is given twice")
            value = _as_typed(flag, written)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None
        if flag.is_secret or hide_credentials(value) != value:
            raise ConfigError(f"{path}: {key} holds a secret; name its variable with api_key_env, or pass it as a flag")
        values[flag.name] = _beside(path, value) if flag.is_path else value
    return values


def _as_typed(flag: Flag, value: Any) -> Any:
    """Text means what it would after the flag."""
    if flag.is_switch:
        return _SWITCH.get(str(value).lower(), value)
    if isinstance(value, str):
        return flag.value([value] if flag.repeats else value)
    texts = isinstance(value, list) and all(isinstance(each, str) for each in value)
    return flag.value(value) if flag.repeats and texts else value


def _refuse_huge(document: dict[str, Any], path: Path) -> None:
    """With aliases, a few lines of YAML can stand for billions of values, or for a value inside itself."""
    waiting: list[tuple[Any, int]] = [(document, 0)]
    count = 0
    while waiting:
        value, depth = waiting.pop()
        if isinstance(value, dict | list):
            count += len(value)
            if count > _MOST_VALUES or depth > _DEEPEST:
                raise ConfigError(f"{path} may hold at most {_MOST_VALUES:,} values, nested {_DEEPEST} deep")
            waiting += ((item, depth + 1) for item in (value.values() if isinstance(value, dict) else value))


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{key!r} is given twice")
        mapping[key] = value
    return mapping


def _refuse_constant(constant: str) -> None:
    raise ValueError(f"{constant} is no JSON number")


def _plain(key: object) -> str:
    return str(key).lstrip("-").replace("-", "_")


def _beside(config: Path, value: Any) -> Any:
    if isinstance(value, list):
        return [_beside(config, item) for item in value]
    if not isinstance(value, str) or value == "-":
        return value
    return str(config.parent / os.path.expanduser(value))  # noqa: PTH111 (pathlib's raises for an unknown user)
