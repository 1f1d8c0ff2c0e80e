"""The options that choose an environment."""

from typing import Annotated, Any, Literal

from streamflow.errors import ConfigError
from streamflow.jobs.environments.base import CurrentDirectory, Environment
from streamflow.options import Options, about

Retain = Literal["success", "failure", "aborted", "always", "never"]


class EnvironmentOptions(Options, frozen=True, kw_only=True):
    environment: Annotated[
        Literal["current-directory", "filesystem", "sandbox"] | None,
        about("Where each row's commands run. By default here, and for trace in a sandbox."),
    ] = None
    workspace_from: Annotated[str | None, about("A folder that each workspace starts as a copy of.", path=True)] = None
    retain: Annotated[
        tuple[Retain, ...], about("Which runs' workspaces to keep. By default those of failure and aborted.")
    ] = ()
    sandbox_network: Annotated[
        Literal["none", "host"] | None,
        about("What the sandbox can connect to: nothing, which is the default, or all that this machine can."),
    ] = None
    sandbox_read: Annotated[tuple[str, ...], about("A further path that the sandbox may read.", path=True)] = ()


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
    from streamflow.jobs.environments.filesystem import Filesystem
    from streamflow.jobs.environments.sandbox import Sandbox

    return Sandbox(chosen) if environment == "sandbox" else Filesystem(chosen)


def take_environment(options: dict[str, Any], default: str | Environment) -> Environment:
    """Remove the fields of `EnvironmentOptions` from `options`, and make the environment that they describe."""
    taken = {name: options.pop(name, None) for name in EnvironmentOptions.__struct_fields__}
    return get_environment(taken.pop("environment") or default, **taken)
