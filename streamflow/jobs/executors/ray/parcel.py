"""A pipeline, packed for a worker: its objects pickled without their keys, and the user's files. It all blocks."""

# mypy: allow-untyped-calls

import io
import os
import pickle
import sys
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
from streamflow.jobs.executors.ray import sources
from streamflow.jobs.pipelines.base import Pipeline
from streamflow.jobs.pipelines.function import FunctionPipeline
from streamflow.llm.tools import Tool
from streamflow.providers.credentials import Credentials
from streamflow.providers.options import ModelOptions
from streamflow.providers.retrying_model import RetryingModel

_PIECE_BYTES = 2**16


class Parcel(Struct, frozen=True):
    pickles: bytes
    folders: dict[str, sources.Folder]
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
            sources.install(self.folders, scratch)
            unpickler = pickle.Unpickler(io.BytesIO(self.pickles))
            pipeline, environment = unpickler.load()
            return pipeline, environment, unpickler.load()
        except Exception as error:
            raise ConfigError(
                f"a Ray worker cannot load the pipeline ({type(error).__name__}: {error}). Each node needs the "
                "packages, data files and variables that your files use",
                code="not_portable",
            ) from None


def pack(pipeline: Pipeline, environment: Environment) -> tuple[Parcel, list[RetryingModel]]:
    """The parcel, and every model that it holds or that its files define. What cannot travel is refused by name."""
    pickler = _Pickler()
    try:
        pickler.dump((pipeline, environment))
        folders = sources.gather(pickler.modules)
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
    return Parcel(pickler.file.getvalue(), folders, str(Path.cwd())), models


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
        if sources.root_of(module) is None or module.__name__ == "__main__":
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
