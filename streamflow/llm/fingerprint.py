"""The fingerprint of a user's code: a digest of each definition and assignment that it depends on.

- A function or class counts by its syntax tree, and so does all that it names in the user's own modules.
- A variable counts by the statements that assign it. So `STARTED = time.time()` is the same on every run.
- A value counts too if it is or holds text of several words, as prompts read from a file do, or if it is a literal that
  was handed to a factory, a partial or a constructor. A value that the code changes as it runs never does.
- A model counts by its name, routing and parameters, never by its URL, key or limits.
"""

import ast
import hashlib
import importlib.util
import inspect
import json
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path, PureWindowsPath
from string import Template
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, Protocol, runtime_checkable

import msgspec

from streamflow.llm.model import ManagedModel, ToolSpec
from streamflow.llm.user_source import (
    Function,
    Source,
    access_path,
    canonical,
    counted_nodes,
    is_installed,
    is_loaded,
    is_users,
    own_expressions,
    parameters,
    parsed,
    text_of,
    texts_of_module,
)

_MISSING: Any = object()
_SEVERAL_WORDS = 3
_LONGEST_SEARCHED = 1000  # items of a container that may hold functions or models
# In scripts that put no spaces between words, two characters count as one.
_WORD = re.compile(r"[\u0e00-\u0e7f\u3040-\u9fff]{2}|(?<!\S)[^\w\s]*([^\W\d_]+)[^\w\s]*(?!\S)")
_DATE_WORD = re.compile(
    r"(mon|tues?|wed(nes)?|thu(rs)?|fri|sat(ur)?|sun)(day)?|(jan|feb)(r?uary)?|mar(ch)?|apr(il)?|may|june?|july?"
    r"|aug(ust)?|(sept?|nov|dec)(ember)?|oct(ober)?|[ap]m|utc|gmt|[a-z]{1,2}[sd]t|at|of",
    re.IGNORECASE,
)


@runtime_checkable
class Configured(Protocol):
    """An object, such as a pipeline, that says for itself what shapes its results."""

    @property
    def settings(self) -> Mapping[str, Any]: ...

    @property
    def user_code(self) -> Iterable[object]: ...


def fingerprint(objects: Iterable[object]) -> dict[str, str]:
    """A digest for each thing that `objects` depend on, under a name such as "THRESHOLD in judge.py". It blocks."""
    walk = _Walk()
    for each in objects:
        walk.root(each)
    return {name: _digest(sorted(parts)) for name, parts in sorted(walk.parts.items())}


class _Scope(NamedTuple):
    """Where a piece of code looks its names up: in the variables that it closes over, and then in its module."""

    names: Mapping[str, Any]
    source: Source
    closure: Mapping[str, Any] = {}
    enclosing: tuple[Function, ...] = ()

    def label(self, name: str) -> str:
        file = self.names.get("__file__")
        return f"{name} in {Path(file).name}" if isinstance(file, str) else name


class _Walk:
    def __init__(self) -> None:
        self.parts: defaultdict[str, set[str]] = defaultdict(set)
        self._seen: dict[object, object] = {}  # the objects are kept, so that their ids stay theirs
        self._packages: set[str] = set()

    def root(self, value: Any) -> None:
        """Count what a job was given. Its package is the user's own, even if it has been installed."""
        package = str((value if inspect.isroutine(value) else type(value)).__module__).partition(".")[0]
        if package != "streamflow" and package not in sys.stdlib_module_names:
            self._packages.add(package)
        self._value(value)

    def _is_own(self, names: Mapping[str, Any]) -> bool:
        return is_users(names) or str(names.get("__name__")).partition(".")[0] in self._packages

    def _first_visit(self, thing: object, *more: object) -> bool:
        key = (id(thing), *more)
        is_new = key not in self._seen
        self._seen[key] = thing
        return is_new

    def _add(self, name: str, data: object) -> None:
        self.parts[name].add(_digest(data))

    def _value(self, value: Any, name: str | None = None) -> None:
        """Count the code and models that an object is, or holds."""
        if isinstance(value, ManagedModel):
            self._add(name or "the model", value.identity)
        elif isinstance(value, str | bytes | int | float | ModuleType | None) or not self._first_visit(value):
            return
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, MethodType):
            self._value(value.__func__)
            self._value(value.__self__)
        elif isinstance(value, partial):
            self._value(value.func)
            self._arguments(_name_of(value.func), dict(enumerate(value.args)) | value.keywords, set())
        elif (spec := _tool_spec(value)) is not None:
            self._add(f"the tool {spec.name}", spec)
            self._value(value.execute)
        elif isinstance(value, list | tuple | dict) and len(value) <= _LONGEST_SEARCHED:
            for item in list(value.values() if isinstance(value, dict) else value):
                if isinstance(item, ManagedModel) or callable(item):
                    self._value(item, name)
        elif _lookup(value, "user_code") is not _MISSING and isinstance(value, Configured):
            self._add(name or type(value).__name__, value.settings)
            self._instance(value)
            for each in value.user_code:
                self._value(each)
        else:
            self._instance(value)

    def _function(self, function: FunctionType) -> None:
        code, names, closure = function.__code__, function.__globals__, _closure(function)
        self._value(vars(function).get("__wrapped__"))
        if not self._is_own(names):
            if str(names.get("__name__")).startswith("streamflow."):  # as from answer_length(10)
                plain = {name: value for name, value in closure.items() if isinstance(value, str | int | float)}
                self._add(code.co_qualname.partition(".")[0], plain)
            for value in filter(callable, closure.values()):
                self._value(value)
            return
        source = parsed(text_of(code.co_filename, names))
        scope, used = _Scope(names, source, closure), _names_in(code)
        label = scope.label(code.co_qualname.replace(".<locals>", ""))
        if not (definitions := source.functions(code)):  # typed at a prompt, which keeps no source
            self._add(label, [sorted(used), *_constants_in(code)])
            for name in [*used, *closure]:
                self._path((name,), scope)
        for node in definitions:
            self._add(label, canonical(node))
            stored = {each.id for each in ast.walk(node) if isinstance(each, ast.Name) and type(each.ctx) is ast.Store}
            local = (stored | parameters(node)) - used - set(closure)
            self._follow(node, scope._replace(enclosing=tuple(source.enclosing(node))), local)
        for value in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._value(value)

    def _class(self, kind: type) -> None:
        if (module := sys.modules.get(kind.__module__)) is None or not self._is_own(vars(module)):
            return
        for source in map(parsed, texts_of_module(vars(module))):
            if definitions := source.classes(kind.__name__):
                scope = _Scope(vars(module), source)
                for node in definitions:
                    self._add(scope.label(kind.__name__), canonical(node))
                    stored = {each.arg for each in ast.walk(node) if isinstance(each, ast.arg)}
                    self._follow(
                        node, scope, stored - {name for each in _methods(kind) for name in _names_in(each.__code__)}
                    )
                break
        for name, value in vars(kind).items():
            if _is_prose(value) and not name.startswith("__"):
                self._add(f"{kind.__name__}.{name}", value)
        for each in (*kind.__bases__, *(method for method in _methods(kind) if method.__closure__)):
            self._value(each)

    def _instance(self, value: object) -> None:
        kind, attributes = type(value), _attributes(value)
        self._value(attributes.get("__wrapped__"))
        if (module := sys.modules.get(kind.__module__)) is not None and self._is_own(vars(module)):
            self._value(kind)
            state = set().union(*(parsed(text).state for text in texts_of_module(vars(module))))
            self._arguments(kind.__name__, attributes, state)

    def _arguments(self, callee: str, values: Mapping[Any, object], state: set[str]) -> None:
        """Count what a call of `callee` was given. Only its source can tell a setting from a computed value."""
        literals = None
        for name, value in values.items():
            if name in state:
                continue
            self._value(value, f"{name} of {callee}")
            if leaves := list(_leaves(value)):
                literals = _literals_given_to(callee) if literals is None else literals
                if _is_prose(value) or all((type(leaf), leaf) in literals for leaf in leaves):
                    self._add(f"{name} of {callee}", ascii(leaves))

    def _follow(self, node: ast.AST, scope: _Scope, local: set[str]) -> None:
        """Count all that `node` names, other than its `local` variables."""
        nodes = list(counted_nodes(node))
        called = {each.func for each in nodes if isinstance(each, ast.Call)}
        for each in nodes:
            if isinstance(each, ast.Import | ast.ImportFrom) and (imported := _imported(each, scope.names)):
                scope, local = scope._replace(names={**scope.names, **imported}), local - set(imported)
                for name, (module, original) in _origins(each, scope.names).items():
                    if name in imported and original:
                        self._path((original,), _module_scope(module))
        for each in nodes:
            if (path := access_path(each)) and path[0] not in local:
                value = self._path(path, scope)
                # A function that is handed on may be a tool, which its docstring describes.
                if each not in called and isinstance(value, FunctionType) and self._is_own(value.__globals__):
                    self._add(f"the docstring of {value.__name__}", inspect.getdoc(value))

    def _path(self, path: tuple[Any, ...], scope: _Scope) -> Any:
        """Count a variable, or a part of one such as `PROMPTS["judge"]`, and return its value."""
        name, *steps = path
        value = scope.closure.get(name, scope.names.get(name, _MISSING))
        if isinstance(value, ModuleType):
            if not steps or not self._is_own(vars(value)):
                return _MISSING
            return self._path(tuple(steps), _module_scope(value))
        if value is _MISSING:
            return value
        label = scope.label(name)
        describes_itself = isinstance(value, ManagedModel) or _tool_spec(value) is not None
        if not describes_itself and self._first_visit(scope.closure or scope.names, name):
            self._assignments(name, value, scope)
        self._value(value, label)
        for step in steps:
            value = _lookup(value, step)
        if _is_prose(value) and scope.source.state.isdisjoint(path):
            self._add(label, value)
        return value

    def _assignments(self, name: str, value: object, scope: _Scope) -> None:
        if name in scope.closure:
            for function in scope.enclosing:
                if name in parameters(function) and not isinstance(function, ast.Lambda):
                    self._arguments(function.name, {name: value}, scope.source.state)
                if (statements := scope.source.bindings(name, function)) or name in parameters(function):
                    return self._statements(name, value, statements, scope)
            return None
        for source in map(parsed, texts_of_module(scope.names)):
            if statements := source.bindings(name) or source.bindings("*"):
                return self._statements(name, value, statements, _Scope(scope.names, source))
        return None

    def _statements(self, name: str, value: object, statements: list[ast.stmt], scope: _Scope) -> None:
        if is_loaded(statements) and name not in scope.source.state and (texts := _prose_in(value)):
            self._add(scope.label(name), sorted(texts))
        for statement in statements:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                origins = _origins(statement, scope.names)
                module, original = origins.get(name) or origins.get("*") or (None, None)
                if module is not None and original and self._is_own(vars(module)):
                    self._path((name if original == "*" else original,), _module_scope(module))
                continue
            expressions = own_expressions(statement)
            self._add(scope.label(name), [type(statement).__name__, canonical(expressions)])
            for each in expressions:
                self._follow(each, scope, {name})


def _digest(data: object) -> str:
    text = json.dumps(msgspec.to_builtins(data, enc_hook=lambda value: type(value).__name__), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _is_prose(value: object) -> bool:
    """Whether `value` is text of several words, and no path or date."""
    if not isinstance(value, str) or ("\n" not in value and PureWindowsPath(value).anchor):
        return False
    words = (match for match in _WORD.finditer(value) if not _DATE_WORD.fullmatch(match[1] or ""))
    return len([*zip(range(_SEVERAL_WORDS), words, strict=False)]) == _SEVERAL_WORDS


def _prose_in(value: object, depth: int = 4) -> set[str]:
    """The texts of several words in a container or a template."""
    if isinstance(value, Template):
        value = [value.template]
    if not (depth and isinstance(value, list | tuple | dict) and len(value) <= _LONGEST_SEARCHED):
        return set()
    items = list(value.values() if isinstance(value, dict) else value)
    return set(filter(_is_prose, items)).union(*(_prose_in(item, depth - 1) for item in items))


def _tool_spec(value: object) -> ToolSpec | None:
    """What a model is told of `value`, if it is a `Tool`. That class is built on this module, so cannot be named."""
    spec = _lookup(value, "spec") if callable(value) else None
    return spec if isinstance(spec, ToolSpec) else None


def _module_scope(module: ModuleType) -> _Scope:
    return _Scope(vars(module), parsed(next(iter(texts_of_module(vars(module))), "")))


def _origins(statement: ast.Import | ast.ImportFrom, names: Mapping[str, Any]) -> dict[str, tuple[Any, str | None]]:
    """For each name that an import binds: the module, if it is the user's own, and the name there."""
    if isinstance(statement, ast.Import):
        modules = {each: _user_module(each.name, None) for each in statement.names}
        tops = {each: each.name if each.asname else each.name.partition(".")[0] for each in modules if modules[each]}
        return {each.asname or top: (sys.modules[top], None) for each, top in tops.items()}
    module = _user_module("." * statement.level + (statement.module or ""), names.get("__package__"))
    return {each.asname or each.name: (module, each.name) for each in statement.names if module}


def _imported(statement: ast.Import | ast.ImportFrom, names: Mapping[str, Any]) -> dict[str, Any]:
    """What an import inside a function will bind, from the user's own modules."""
    origins = _origins(statement, names).items()
    return {name: _lookup(module, original) if original else module for name, (module, original) in origins}


def _user_module(name: str, package: str | None) -> ModuleType | None:
    with suppress(Exception):  # if it cannot be imported, the code that imports it will say so
        name = importlib.util.resolve_name(name, package)
        if name in sys.modules:
            return sys.modules[name] if is_users(vars(sys.modules[name])) else None
        spec = importlib.util.find_spec(name.partition(".")[0])
        if spec is not None and spec.has_location and not is_installed(str(spec.origin)):
            return importlib.import_module(name)
    return None


def _literals_given_to(callee: str) -> list[tuple[type, object]]:
    modules = [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]
    texts = [text for names in modules if is_users(names) for text in texts_of_module(names) if callee in text]
    return [(type(value), value) for text in texts for value in parsed(text).literals_given_to(callee)]


def _lookup(owner: Any, step: Any) -> Any:
    """An item or attribute of `owner`, without running any property."""
    if isinstance(owner, dict):
        return owner.get(step, _MISSING)
    if isinstance(owner, list | tuple) and isinstance(step, int):
        return owner[step] if step < len(owner) else _MISSING
    if not isinstance(step, str):
        return _MISSING
    return _attributes(owner).get(step) or inspect.getattr_static(owner, step, _MISSING)


def _attributes(value: object) -> dict[str, Any]:
    stored = inspect.getattr_static(value, "__dict__", None) is not None and not isinstance(value, type)
    slots = [
        name for kind in type(value).__mro__ for name, each in vars(kind).items() if inspect.ismemberdescriptor(each)
    ]
    with suppress(AttributeError, TypeError):
        return {name: getattr(value, name) for name in slots if name[:2] != "__"} | (vars(value) if stored else {})
    return {}


def _leaves(value: object) -> Iterator[object]:
    """The plain values in `value`, in an order that is the same on every run."""
    if isinstance(value, str | int | float | None):
        yield value
    elif isinstance(value, list | tuple | set | frozenset | dict) and len(value) <= _LONGEST_SEARCHED:
        items = sorted(value, key=ascii) if isinstance(value, set | frozenset) else value
        for item in [part for pair in items.items() for part in pair] if isinstance(items, dict) else items:
            yield item if isinstance(item, str | int | float | None) else _MISSING


def _closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that is not assigned yet
            found[name] = cell.cell_contents
    return found


def _methods(kind: type) -> list[FunctionType]:
    """The methods that were written in the class, and not generated for it."""
    functions = [each for each in vars(kind).values() if isinstance(each, FunctionType)]
    return [each for each in functions if each.__code__.co_qualname.startswith(kind.__qualname__)]


def _name_of(function: Any) -> str:
    return str(
        function.__name__ if inspect.isroutine(function) or inspect.isclass(function) else type(function).__name__
    )


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def _constants_in(code: CodeType) -> Iterator[str]:
    for each in code.co_consts:
        yield from (
            _constants_in(each)
            if isinstance(each, CodeType)
            else [ascii(leaf) for leaf in _leaves(each) if leaf is not _MISSING]
        )
