"""The options that choose an environment."""

from typing import Annotated, Literal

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
