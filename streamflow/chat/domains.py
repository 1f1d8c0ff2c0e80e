"""The Explainer's domains: one line each, saying what to look for."""

import tomllib
from collections.abc import Mapping
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from streamflow.atomic import StrPath
from streamflow.errors import ConfigError
from streamflow.llm.templates import compile_template

Domains = Mapping[str, str] | StrPath | None
"""More templates by name, or a TOML file of them."""

_compiled = lru_cache(maxsize=256)(compile_template)


def render_template(domain: str, variables: Mapping[str, Any] | None = None, domains: Domains = None) -> str:
    """The line for `domain`, filled in with `variables`. `domains` add to the built-in ones, or replace them."""
    known = all_domains(domains)
    if domain not in known:
        raise ConfigError(f"there is no domain {domain!r}; add it to domains, or use one of {', '.join(known)}")
    return _compiled(known[domain])(variables or {})


def all_domains(own: Domains) -> dict[str, str]:
    given = {} if own is None else own if isinstance(own, Mapping) else _read(Path(own))
    for name, template in given.items():
        if not isinstance(template, str):
            raise ConfigError(f"the template of domain {name!r} must be a string")
        try:
            _compiled(template)
        except ConfigError as error:
            raise ConfigError(f"domain {name!r}: {error}") from None
    return {**_built_in(), **given}


@cache
def _built_in() -> dict[str, Any]:
    return _read(Path(__file__).with_suffix(".toml"))


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConfigError(f'{path} must be a TOML file of lines like name = "template": {error}') from None
