"""Loading a user's Python file, and finding its pipeline, tools or validators."""

import importlib.util
import inspect
import sys
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from streamflow.atomic import StrPath, same_file
from streamflow.errors import ConfigError
from streamflow.jobs.pipelines.pipeline import Pipeline
from streamflow.jobs.validators import Distinct
from streamflow.llm.model import ProviderTool
from streamflow.llm.resource import Resource
from streamflow.llm.tools import Tool


class ModuleError(ConfigError):
    """A user's Python file cannot be loaded, or lacks what it should define."""

    code = "invalid_module"


def load_module(file: StrPath) -> ModuleType:
    """Run a Python file once, as a module that can import its siblings and be imported by them."""
    path = Path(file).resolve()
    if not path.is_file():
        raise ModuleError(f"{file}: no such file")
    name = path.stem.replace(".", "_")
    # The file may share its name with a library, which has to stay what that name imports.
    while (taken := _origin(name)) is not None and not same_file(taken, path):
        name += "_"
    if name in sys.modules:
        return sys.modules[name]
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(name, path, loader=(loader := SourceFileLoader(name, str(path))))
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        raise ModuleError(f"{file}:{_place(error, path)}: {type(error).__name__}: {error}") from error
    return module


def load_pipeline(reference: str) -> Pipeline:
    """The pipeline in "FILE.py:NAME", or the one called `pipeline` in "FILE.py"."""
    file, colon, name = reference.rpartition(":")
    if not (colon and name.isidentifier()):
        file, name = reference, "pipeline"
    names = vars(load_module(file))
    if isinstance(found := names.get(name), Pipeline):
        return found
    if name in names:
        raise ModuleError(f"{file}: {name} is a {type(found).__name__}; make it with @as_pipeline or ChatPipeline")
    others = [f"{file}:{other}" for other, value in names.items() if isinstance(value, Pipeline)]
    raise ModuleError(f"{file} defines no {name!r}" + (f"; did you mean {' or '.join(others)}?" if others else ""))


def load_tools(file: StrPath) -> list[Any]:
    """A file's `tools` list if it has one, or else every tool that it defines or imports."""
    names = vars(load_module(file))
    listed = names.get("tools")
    found = {id(value): value for value in names.values() if isinstance(value, Tool | ProviderTool)}
    if not (tools := list(listed if isinstance(listed, list | tuple) else found.values())):
        raise ModuleError(f"{file} defines no tools; mark its functions with @streamflow.tool")
    return tools


def load_validators(file: StrPath) -> tuple[list[Any], list[Resource]]:
    """A file's `validators` list, or else its own public functions; and its models, which judges want kept open."""
    module = load_module(file)
    names = vars(module)
    own = [
        value
        for name, value in names.items()
        if not name.startswith("_")
        and (isinstance(value, Distinct) or (inspect.isfunction(value) and value.__module__ == module.__name__))
    ]
    listed = names.get("validators")
    if not (validators := list(listed if isinstance(listed, list | tuple) else own)):
        raise ModuleError(f"{file} defines no validators: no public functions, and no `validators` list")
    return validators, [value for value in names.values() if isinstance(value, Resource)]


def _place(error: BaseException, path: Path) -> str:
    """The line of `path` that raised, and that of the sibling in which it did."""
    frames = [(Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
    if not (lines := [line for file, line in frames if file == path]):
        return str(getattr(error, "lineno", 1))
    last, line = [(file, line) for file, line in frames if file.parent == path.parent][-1]
    return str(line) if last == path else f"{lines[-1]}: in {last.name}:{line}"


def _origin(name: str) -> Path | None:
    if name in sys.modules:
        return Path(getattr(sys.modules[name], "__file__", None) or "built-in")
    spec = importlib.util.find_spec(name)
    return None if spec is None else Path(spec.origin or "namespace")
