"""A pipeline, packed for a worker: its objects, pickled without their keys, and the user's Python files with the files
beside them that they import. Everything here blocks.
"""


# mypy: allow-untyped-calls

import ast
import io
import os
import pickle
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

from msgspec import Struct
from ray import cloudpickle

from streamflow.errors import ConfigError
from streamflow.jobs.environments import Environment
from streamflow.jobs.pipelines.pipeline import FunctionPipeline, Pipeline
from streamflow.jobs.usercode import load_module
from streamflow.llm.tools import Tool
from streamflow.llm.user_source import is_installed
from streamflow.providers.credentials import Credentials
from streamflow.providers.options import ModelOptions
from streamflow.providers.retry import RetryingModel

_PIECE_BYTES = 2**16


class Folder(Struct):
    """The files that are imported from one folder. `aliases` are those that were loaded under another name."""

    files: dict[str, bytes] = {}
    aliases: dict[str, str] = {}


class PipelineBundle(Struct, frozen=True):
    pickles: bytes
    folders: dict[str, Folder]
    cwd: str

    def pieces(self) -> list[bytes]:
        """Its pickle, cut up to travel inside Ray's calls, since headers, parameters and files may hold credentials.

        Ray puts an argument of over 100 KB in its object store, which it may write to disk.
        """
        whole = pickle.dumps(self)
        return [whole[start : start + _PIECE_BYTES] for start in range(0, len(whole), _PIECE_BYTES)]

    def unpack(self, scratch: Path) -> tuple[Pipeline, Environment, list[RetryingModel]]:
        """On a worker. The models stand in the order that `pack` gave them."""
        with suppress(OSError):  # another machine may have no such folder
            os.chdir(self.cwd)
        try:
            _install(self.folders, scratch)
            unpickler = pickle.Unpickler(io.BytesIO(self.pickles))
            pipeline, environment = unpickler.load()
            return pipeline, environment, unpickler.load()
        except Exception as error:
            raise ConfigError(
                f"a Ray worker cannot load the pipeline ({type(error).__name__}: {error}). Each node needs the "
                "packages, data files and variables that your files use",
                code="not_portable",
            ) from None


def pack(pipeline: Pipeline, environment: Environment) -> tuple[PipelineBundle, list[RetryingModel]]:
    """The bundle, and every model that it holds or that its files define. What cannot travel is refused by name."""
    pickler = _Pickler()
    try:
        pickler.dump((pipeline, environment))
        folders = _gather(pickler.modules)
        files = {Path(root, name) for root, folder in folders.items() for name in folder.files}
        defined = [
            value
            for value, module, _ in pickler.homes.values()
            if isinstance(value, RetryingModel) and Path(str(module.__file__)).absolute() in files
        ]
        models = list(dict.fromkeys([*pickler.models, *defined]))
        pickler.dump(models)
    except Exception as error:
        raise ConfigError(
            f"{_culprit(pipeline, environment)} cannot be sent to Ray's workers ({error}). What is live, such as a "
            "connection to an MCP server, stays in its process: have your own file open it, or run without --ray",
            code="not_portable",
        ) from None
    return PipelineBundle(pickler.file.getvalue(), folders, str(Path.cwd())), models


class _Pickler(cloudpickle.CloudPickler):
    """Notes the `modules` and `models` that it meets. What has a home in one of the user's files goes by its name."""

    def __init__(self) -> None:
        self.file = io.BytesIO()
        super().__init__(self.file)
        self.modules: set[ModuleType] = set()
        self.models: list[RetryingModel] = []
        self.homes = _homes()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, RetryingModel):
            self.models.append(value)
        if id(value) in self.homes:
            _, module, path = self.homes[id(value)]
            self.modules.add(module)
            return _look_up, (module.__name__, path)
        if isinstance(value, ModuleType):
            self.modules.add(value)
        elif isinstance(value, FunctionType | type) and value.__module__ in sys.modules:
            self.modules.add(sys.modules[value.__module__])
        elif isinstance(value, Credentials | ModelOptions):
            return value.without_key().__reduce__()
        return super().reducer_override(value)


def _homes() -> dict[int, tuple[object, ModuleType, str]]:
    """The models and pipelines' functions that a worker will make for itself, by importing the file that names them."""
    homes: dict[int, tuple[object, ModuleType, str]] = {}
    for module in list(sys.modules.values()):  # a module is listed after those that it imports
        if _root_of(module) is None or module.__name__ == "__main__":
            continue
        for name, value in list(vars(module).items()):
            found: dict[str, object] = {name: value} if isinstance(value, RetryingModel) else {}
            if isinstance(value, Pipeline) and value.model is not None:
                found[f"{name}.model"] = value.model
            if isinstance(value, FunctionPipeline):
                found[f"{name}.function"] = value.function
            for path, each in found.items():
                homes.setdefault(id(each), (each, module, path))
    return homes


def _look_up(module: str, path: str) -> Any:
    return attrgetter(path)(import_module(module))


def _culprit(pipeline: Pipeline, environment: Environment) -> str:
    config = pipeline.config
    parts: dict[str, object] = {f"the tool {each.name!r}": each for each in config.tools if isinstance(each, Tool)}
    parts |= {f"the hook {type(each).__name__}": each for each in config.hook_objects}
    for name, part in (parts | {"the model": pipeline.model, "the environment": environment}).items():
        try:
            _Pickler().dump(part)
        except Exception:
            return name
    return "the pipeline"


def _root_of(module: ModuleType | None) -> Path | None:
    """The folder that a module of the user's is imported from, or None if it is installed or built in."""
    names = getattr(module, "__dict__", {})
    file, name = names.get("__file__"), str(names.get("__name__"))
    if not isinstance(file, str) or not file.endswith(".py") or name.partition(".")[0] == "streamflow":
        return None
    if is_installed(file):
        return None
    path = Path(file).absolute()
    depth = name.count(".") + (path.stem == "__init__")
    return path.parents[depth] if depth < len(path.parents) else None


def _gather(modules: Iterable[ModuleType]) -> dict[str, Folder]:
    """The source of `modules`, and of what they import from their folders, even inside functions.

    A package goes whole. The main script stays behind, since its functions are pickled by value.
    """
    folders: dict[str, Folder] = {}
    for module in modules:
        if (root := _root_of(module)) is None:
            continue
        folder, path = folders.setdefault(str(root), Folder()), Path(str(module.__file__)).absolute()
        if module.__name__ == "__main__":
            _add(folder, root, _imports(path.read_bytes()) if path.is_file() else ())
            continue
        if path.parent == root and path.stem != module.__name__:
            folder.aliases[module.__name__] = path.name
        _add(folder, root, [path.relative_to(root).parts[0].removesuffix(".py")])
    return folders


def _install(folders: dict[str, Folder], scratch: Path) -> None:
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
    return is_namespace or _root_of(module) == root or f"{name}.py" in folder.aliases.values()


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
