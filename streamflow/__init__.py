"""Turn prompts into an ordered, validated dataset of model conversations, with asyncio.

Each name is imported when it is first used, so that a program pays only for the parts that it needs.
"""

from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec


def _lazy_exports(spec: ModuleSpec) -> tuple[list[str], Callable[[str], object], Callable[[], list[str]]]:
    """`__all__`, `__getattr__` and `__dir__` for a module whose stub imports its names, one a line."""
    # The loader also reads from a zip, and importlib.resources is slow to import.
    stub = spec.loader.get_data(f"{spec.origin.rpartition('.')[0]}.pyi").decode()
    modules = {words[-1]: words[1] for words in map(str.split, stub.splitlines()) if words[:1] == ["from"]}
    names = sorted(modules)

    def find(name: str) -> object:
        if name not in modules:
            raise AttributeError(f"module {spec.name!r} has no attribute {name!r}")
        return getattr(import_module(modules[name]), name)

    return names, find, lambda: names


__all__, __getattr__, __dir__ = _lazy_exports(__spec__)
