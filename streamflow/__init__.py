"""Turn prompts into an ordered, validated dataset of model conversations, with asyncio.

Each name is imported when it is first used, so that a program pays only for the parts that it needs.
"""

from importlib import import_module

# The loader also reads from a zip, and importlib.resources is slow to import.
_STUB = __spec__.loader.get_data(f"{__file__.rpartition('.')[0]}.pyi").decode()
_MODULES = {words[-1]: words[1] for words in map(str.split, _STUB.splitlines()) if words[:1] == ["from"]}

__all__ = sorted(_MODULES)


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module 'streamflow' has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
