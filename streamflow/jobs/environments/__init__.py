"""Where a row's commands run: the current directory, a private one, or a sandbox around that."""

from typing import Any

from streamflow.errors import ConfigError
from streamflow.jobs.environments.base import (
    CommandError,
    CommandResult,
    CurrentDirectory,
    Ending,
    Environment,
    EnvironmentOptions,
    Lease,
)

__all__ = [
    "CommandError",
    "CommandResult",
    "CurrentDirectory",
    "Ending",
    "Environment",
    "EnvironmentOptions",
    "Lease",
    "get_environment",
    "take_environment",
]


def get_environment(environment: str | Environment, **options: Any) -> Environment:
    """The environment of that name. `options` are the other fields of `EnvironmentOptions`."""
    given = {name: value for name, value in options.items() if value}
    if isinstance(environment, Environment):
        if given:
            raise ConfigError(f"{next(iter(given))} is for an environment given by name; this one has its own settings")
        return environment
    for name in ("retain", "sandbox_read"):
        if not isinstance(values := given.get(name, ()), list | tuple):
            values = [values]
        given[name] = [str(value) for value in values]
    chosen = EnvironmentOptions.parse({"environment": environment, **given})
    if environment != "sandbox" and (chosen.sandbox_network or chosen.sandbox_read):
        raise ConfigError("--sandbox-network and --sandbox-read need --environment sandbox")
    if environment == "current-directory":
        if chosen.workspace_from or chosen.retain:
            raise ConfigError("--workspace-from and --retain need --environment filesystem or sandbox")
        return CurrentDirectory()
    from streamflow.jobs.environments.filesystem import Filesystem, Sandbox

    return Sandbox(chosen) if environment == "sandbox" else Filesystem(chosen)


def take_environment(options: dict[str, Any], default: str | Environment) -> Environment:
    """Remove the fields of `EnvironmentOptions` from `options`, and make the environment that they describe."""
    taken = {name: options.pop(name, None) for name in EnvironmentOptions.__struct_fields__}
    return get_environment(taken.pop("environment") or default, **taken)
