"""Reads a `--config` file: the same options as the flags, under the same names."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from streamflow.errors import MASK, ConfigError, hide_credentials
from streamflow.options import refuse_unknown

if TYPE_CHECKING:
    from streamflow.cli.command import Flag

_DECODERS: dict[str, Callable[..., Any]] = {
    ".toml": msgspec.toml.decode,
    ".yaml": msgspec.yaml.decode,
    ".yml": msgspec.yaml.decode,
    ".json": msgspec.json.decode,
}


def read_document(path: Path) -> dict[str, Any]:
    """The mapping in a TOML, YAML or JSON file."""
    if path.suffix.lower() not in _DECODERS:
        raise ConfigError(f"{path}: the name must end in .toml, .yaml or .json")
    try:
        document: dict[str, Any] = _DECODERS[path.suffix.lower()](path.read_text("utf-8-sig"), type=dict[str, Any])
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8; save it as UTF-8") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f"{path}: {error}") from None
    return document


def read_config(path: Path, flags: Iterable["Flag"]) -> dict[str, Any]:
    """The file's values by field name, with paths made relative to the file."""
    known = {_plain(key): flag for flag in flags for key in (flag.name, flag.spellings[0])}
    values = {}
    for key, value in read_document(path).items():
        try:
            refuse_unknown([_plain(key)], known)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None
        flag = known[_plain(key)]
        if flag.is_secret or repr(hide_credentials(value)).count(MASK) > repr(value).count(MASK):
            raise ConfigError(f"{path}: {key} holds a secret; name its variable with api_key_env, or pass it as a flag")
        values[flag.name] = _beside(path, value) if flag.is_path else value
    return values


def _plain(key: str) -> str:
    return key.lstrip("-").replace("-", "_")


def _beside(config: Path, value: Any) -> Any:
    if isinstance(value, list):
        return [_beside(config, item) for item in value]
    return str(config.parent / Path(value).expanduser()) if isinstance(value, str) and value != "-" else value
