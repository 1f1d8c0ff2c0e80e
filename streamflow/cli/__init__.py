"""The command line: parsing and display only."""

from streamflow.cli.app import main

__all__ = ["main"]
