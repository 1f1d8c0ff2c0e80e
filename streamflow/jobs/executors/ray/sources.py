"""Takes the user's Python files to a worker, with the files beside them that they import. Everything here blocks."""

import ast
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from types import ModuleType

from msgspec import Struct

from streamflow.jobs.usercode import load_module


class Folder(Struct):
    """The files that are imported from one folder. `aliases` are those that were loaded under another name."""

    files: dict[str, bytes] = {}
    aliases: dict[str, str] = {}


def root_of(module: ModuleType | None) -> Path | None:
    """The folder that a module of the user's is imported from, or None if it is installed or built in."""
    names = getattr(module, "__dict__", {})
    file, name = names.get("__file__"), str(names.get("__name__"))
    if not isinstance(file, str) or not file.endswith(".py") or name.partition(".")[0] == "streamflow":
        return None
    if file.startswith(_installed()):
        return None
    path = Path(file).absolute()
    depth = name.count(".") + (path.stem == "__init__")
    return path.parents[depth] if depth < len(path.parents) else None


def gather(modules: Iterable[ModuleType]) -> dict[str, Folder]:
    """The source of `modules`, and of what they import from their folders, even inside functions.

    A package goes whole. The main script stays behind, since its functions are pickled by value.
    """
    folders: dict[str, Folder] = {}
    for module in modules:
        if (root := root_of(module)) is None:
            continue
        folder, path = folders.setdefault(str(root), Folder()), Path(str(module.__file__)).absolute()
        if module.__name__ == "__main__":
            _add(folder, root, _imports(path.read_bytes()) if path.is_file() else ())
            continue
        if path.parent == root and path.stem != module.__name__:
            folder.aliases[module.__name__] = path.name
        _add(folder, root, [path.relative_to(root).parts[0].removesuffix(".py")])
    return folders


def install(folders: dict[str, Folder], scratch: Path) -> None:
    """Make the files importable: where they are if this machine has them too, so that data beside them is found."""
    aliases: dict[str, Path] = {}
    for number, (origin, folder) in enumerate(folders.items()):
        root = Path(origin)
        if not all(_holds(root / name, source) for name, source in folder.files.items()):
            sys.path[:] = [entry for entry in sys.path if Path(entry).absolute() != root]
            root = scratch / str(number)
            for name, source in folder.files.items():
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_bytes(source)
        sys.path.append(str(root))
        aliases |= {alias: root / name for alias, name in folder.aliases.items()}
    for alias, path in aliases.items():
        sys.modules[alias] = load_module(path)


def _add(folder: Folder, root: Path, names: Iterable[str]) -> None:
    for name in names:
        if name == "streamflow" or (name in sys.modules and not _may_be_users(name, root, folder)):
            continue
        for path in (root / f"{name}.py", *(root / name).rglob("*.py")):
            if path.is_file() and (relative := path.relative_to(root).as_posix()) not in folder.files:
                source = folder.files[relative] = path.read_bytes()
                _add(folder, root, _imports(source))


def _may_be_users(name: str, root: Path, folder: Folder) -> bool:
    """False for a library that merely shares its name with something in the folder."""
    module = sys.modules[name]
    is_namespace = str(root / name) in getattr(module, "__path__", ())
    return is_namespace or root_of(module) == root or f"{name}.py" in folder.aliases.values()


def _imports(source: bytes) -> Iterator[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # a package may hold files that are never imported
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def _holds(path: Path, source: bytes) -> bool:
    try:
        return path.read_bytes() == source
    except OSError:
        return False


@cache
def _installed() -> tuple[str, ...]:
    return (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
