"""Every type that a public signature takes or returns, for annotations. Each is imported when it is first used."""

from streamflow import _lazy_exports

__all__, __getattr__, __dir__ = _lazy_exports(__spec__)
