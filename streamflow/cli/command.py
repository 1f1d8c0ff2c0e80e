"""Makes a command of a function: each parameter that is an `Options` struct becomes a group of flags."""

import inspect
from collections.abc import Callable, Coroutine, Iterator
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Group, Parameter

from streamflow.cli.display import wrap_example
from streamflow.cli.flags import Flag, flags_of
from streamflow.errors import ConfigError
from streamflow.options import Options


def command(function: Callable[..., Any]) -> Callable[..., Any]:
    """Turn each `Options` parameter of `function` into flags, in a help group named after it, and add `--config`.

    Other parameters are left to cyclopts. The function may be async, and may return an exit code.
    """
    declared = inspect.signature(function, eval_str=True).parameters.values()
    structs = {p.name: p.annotation for p in declared if _is_options(p.annotation)}
    groups = {name: flags_of(struct) for name, struct in structs.items()}
    flags = {flag.name: flag for group in groups.values() for flag in group}

    def run(*args: Any, config: Path | None = None, otel: bool = False, **given: Any) -> Any:
        typed = {name: flags[name].value(given.pop(name)) for name in flags if name in given}
        values = typed if config is None else _over_config(typed, config, flags)
        for flag in flags.values():
            if flag.required and flag.name not in values:
                raise ConfigError(f"{flag.spellings[0]} is required")
        try:
            options = {name: struct.take(values) for name, struct in structs.items()}
        except ConfigError as error:
            name, _, problem = str(error).partition(": ")
            if name not in flags:
                raise
            spelling = flags[name].spellings[0]
            place = spelling if name in typed or config is None else f"{config}: {spelling.lstrip('-')}"
            raise ConfigError(f"{place}: {problem}") from None
        work = function(*args, **given, **options)
        return _traced(work) if otel else work

    parameters = [p for p in declared if p.name not in structs] + list(_parameters(groups))
    run.__doc__ = wrap_example(inspect.getdoc(function) or "")
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {p.name: p.annotation for p in parameters}
    return run


async def _traced(work: Coroutine[Any, Any, int | None]) -> int | None:
    with closing(work):  # which is never started if the extra is missing
        from streamflow.otel import exporting

        with exporting():
            return await work


def _over_config(typed: dict[str, Any], config: Path, flags: dict[str, Flag]) -> dict[str, Any]:
    """Flags win over the file. Those like `--param` do so key by key."""
    from streamflow.cli.config import read_config  # PyYAML is slow to import

    values = read_config(config, flags.values())
    for name, value in typed.items():
        both_mappings = isinstance(value, dict) and isinstance(values.get(name), dict)
        values[name] = values[name] | value if both_mappings else value
    return values


def _parameters(groups: dict[str, list[Flag]]) -> Iterator[inspect.Parameter]:
    made = [Group(name.replace("_", " ").strip().capitalize(), sort_key=i) for i, name in enumerate(groups)]
    for group, flags in zip(made, groups.values(), strict=True):
        yield from (flag.parameter(group) for flag in flags if not flag.is_secret)
    details = Parameter(help="A TOML, YAML or JSON file of flags.", group=made[:1], metavar="PATH")
    annotation = Annotated[Path | None, details]
    yield inspect.Parameter("config", inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
    if any(flag.name == "base_url" for flags in groups.values() for flag in flags):  # it calls a model
        about = "Export OpenTelemetry spans and metrics, as the OTEL_* variables say."
        switch = Annotated[bool, Parameter(help=about, group=made[:1], negative=(), show_default=False)]
        yield inspect.Parameter("otel", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=switch)


def _is_options(annotation: object) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, Options)
