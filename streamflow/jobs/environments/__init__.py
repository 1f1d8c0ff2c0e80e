"""Where a row's commands run: the current directory, a private one, or a sandbox around that."""

from streamflow.jobs.environments.base import CurrentDirectory, Ending, Environment, Lease
from streamflow.jobs.environments.factory import get_environment
from streamflow.jobs.environments.process import CommandError, CommandResult

__all__ = ["CommandError", "CommandResult", "CurrentDirectory", "Ending", "Environment", "Lease", "get_environment"]
