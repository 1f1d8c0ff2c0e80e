"""Questions about the source of users' modules: where a name is bound, what changes it, and what a call is given."""

import ast
import linecache
import re
import sys
import sysconfig
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache, cached_property, lru_cache
from pathlib import Path
from types import CodeType
from typing import Any

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

ANSWER_SHAPING_OPTIONS = frozenset(
    {"model", "api", "replay_reasoning", "provider_order", "provider_only", "provider_sort", "pin_provider"}
)
"""The keywords of `get_model` that count. The others say where the model is and how fast to call it."""

_MUTATORS = frozenset(
    "add append appendleft clear discard extend insert pop popitem popleft remove setdefault sort update".split()  # noqa: SIM905
)
_CONTAINERS = frozenset({"list", "dict", "defaultdict", "OrderedDict", "Counter"})
_DRAWS = ("choice", "choices", "sample")
_OUR_DECORATORS = ("as_pipeline", "tool")  # what they are given is among a job's settings
_UNCOUNTED_FIELDS = ("ctx", "kind", "type_comment")
_PACKAGE = Path(__file__).parents[1]


class Source:
    """One parsed file or notebook cell."""

    def __init__(self, text: str) -> None:
        try:
            self.tree = ast.parse(text)
        except (SyntaxError, ValueError):
            self.tree = ast.Module([], [])
        self._nodes = list(ast.walk(self.tree))
        self._bindings: dict[ast.AST, dict[str, list[ast.stmt]]] = {}

    def functions(self, code: CodeType) -> list[Function]:
        """The definition that `code` was compiled from. Lambdas that share a line cannot be told apart."""
        return [
            node
            for node in self._nodes
            if isinstance(node, Function) and (_name(node), _first_line(node)) == (code.co_name, code.co_firstlineno)
        ]

    def classes(self, name: str) -> list[ast.ClassDef]:
        return [node for node in self._nodes if isinstance(node, ast.ClassDef) and node.name == name]

    def enclosing(self, node: ast.AST) -> Iterator[Function]:
        """The functions around `node`, from the inside out."""
        while node in self._parents:
            if isinstance(node := self._parents[node], Function):
                yield node

    def bindings(self, name: str, scope: ast.AST | None = None) -> list[ast.stmt]:
        """The statements of `scope`, by default the module, that give `name` its value or add to it."""
        scope = scope or self.tree
        if scope not in self._bindings:
            found = self._bindings[scope] = defaultdict(list)
            for statement in _statements(scope):
                for bound in _bound(statement) | _changed(statement):
                    found[bound].append(statement)
        return self._bindings[scope].get(name, [])

    @cached_property
    def state(self) -> set[str]:
        """The variables and attributes that functions change as they run, such as counters and caches."""
        names: set[str] = set()
        for node in self._nodes:
            if isinstance(node, ast.Global | ast.Nonlocal):
                names.update(node.names)
            elif isinstance(node, Function) and _name(node) not in ("__init__", "__post_init__"):
                names.update(*map(_changed, _statements(node)))
        return names

    def literals_given_to(self, callee: str) -> list[object]:
        """The literals that reach calls of `callee`, directly or through variables, loops, defaults and other calls."""
        literals: list[object] = []
        callees, names = {callee}, set()
        pending: list[ast.AST] = self._arguments(callee)
        while pending:
            if isinstance(node := pending.pop(), ast.Constant):
                literals.append(node.value)
            elif isinstance(node, ast.UnaryOp) and isinstance(node.operand, ast.Constant):
                literals.append(ast.literal_eval(node) if isinstance(node.op, ast.USub) else None)
            elif isinstance(node, ast.Name) and node.id not in self.state and node not in names:
                names.add(node)
                for scope in (*self.enclosing(node), None):
                    statements = self.bindings(node.id, scope)
                    if not any(isinstance(each, ast.AugAssign) for each in statements):
                        pending += [each.value for each in statements if isinstance(each, ast.Assign | ast.AnnAssign)]  # type: ignore[misc]
                        pending += [each.iter for each in statements if isinstance(each, ast.For)]
                    if scope and node.id in parameters(scope) and _name(scope) not in callees:
                        callees.add(_name(scope))
                        pending += self._arguments(_name(scope))
            elif isinstance(node, ast.List | ast.Tuple | ast.Set | ast.Dict | ast.Starred | ast.keyword):
                pending += ast.iter_child_nodes(node)
        return literals

    def _arguments(self, callee: str) -> list[ast.AST]:
        found: list[ast.AST] = []
        for node in self._nodes:
            if isinstance(node, ast.Call) and callee in map(last_name, (node.func, *node.args[:1])):  # or a partial
                found += [*node.args, *node.keywords]
            elif isinstance(node, Function) and _name(node) == callee:
                found += [*node.args.defaults, *filter(None, node.args.kw_defaults)]
        return found

    @cached_property
    def _parents(self) -> dict[ast.AST, ast.AST]:
        return {child: node for node in self._nodes for child in ast.iter_child_nodes(node)}


parsed = lru_cache(64)(Source)


def text_of(file: str, names: Mapping[str, Any]) -> str:
    """The source in `file`, which may be a notebook's cell or lie in a zip. It is empty if none is kept."""
    linecache.checkcache(file)
    return "".join(linecache.getlines(file, dict(names)))


def texts_of_module(names: Mapping[str, Any]) -> list[str]:
    """The source of the module with these globals. A notebook's is its cells, the latest first."""
    if isinstance(file := names.get("__file__"), str):
        return [text_of(file, names)]
    return [*reversed(names.get("In", ()))]


@cache
def is_installed(file: str) -> bool:
    """Whether `file` belongs to Python, to streamflow or to an installed package."""
    path = Path(file)
    is_package = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_package or path.is_relative_to(sysconfig.get_path("stdlib")) or path.is_relative_to(_PACKAGE)


def is_users(names: Mapping[str, Any]) -> bool:
    """Whether the module with these globals is the user's own."""
    if isinstance(file := names.get("__file__"), str):
        return not is_installed(file)
    return names.get("__spec__") is None and names.get("__name__") not in sys.stdlib_module_names


def canonical(node: object) -> object:
    """A syntax tree as plain data, which layout, comments, functions' docstrings and Python's version do not alter."""
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, list):
        return [*map(canonical, node)]
    if not isinstance(node, ast.AST):
        return node
    return [type(node).__name__, {name: canonical(value) for name, value in _fields(node).items() if value}]


def counted_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Every node that `canonical` keeps, parents first."""
    yield node
    for value in _fields(node).values():
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                yield from counted_nodes(child)


def access_path(node: ast.AST) -> tuple[Any, ...]:
    """`("config", "prompts", "judge")` for `config.prompts["judge"]`. It is empty if no variable is at the root."""
    if isinstance(node, ast.Name):
        return (node.id,)
    if isinstance(node, ast.Attribute) and (root := access_path(node.value)):
        return (*root, node.attr)
    if isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant) and (root := access_path(node.value)):
        return (*root, node.slice.value)
    return ()


def last_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Call):
        return last_name(node.func)
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else None


def is_loaded(statements: list[ast.stmt]) -> bool:
    """Whether these statements compute what a variable holds, other than by chance or as an empty container."""
    nodes = [node for statement in statements for each in own_expressions(statement) for node in ast.walk(each)]
    made = {last_name(node) for node in nodes if isinstance(node, ast.Call | ast.ListComp | ast.DictComp)}
    return bool(made - _CONTAINERS) and made.isdisjoint(_DRAWS)


def parameters(function: Function) -> set[str]:
    return {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}


def _fields(node: ast.AST) -> dict[str, Any]:
    fields = {name: value for name, value in ast.iter_fields(node) if name not in _UNCOUNTED_FIELDS}
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        fields["body"] = node.body[ast.get_docstring(node) is not None :]
        fields["decorator_list"] = [each for each in node.decorator_list if last_name(each) not in _OUR_DECORATORS]
    elif isinstance(node, ast.Call) and last_name(node) == "get_model":
        fields["keywords"] = [each for each in node.keywords if each.arg in ANSWER_SHAPING_OPTIONS]
    elif isinstance(node, ast.JoinedStr):  # some versions put in empty strings
        fields["values"] = [each for each in node.values if not isinstance(each, ast.Constant) or each.value]
    return fields


def _name(function: Function) -> str:
    return "<lambda>" if isinstance(function, ast.Lambda) else function.name


def _first_line(function: Function) -> int:
    return min(
        node.lineno for node in (function, *(() if isinstance(function, ast.Lambda) else function.decorator_list))
    )


def _statements(scope: ast.AST) -> Iterator[ast.stmt]:
    """The statements that run in `scope` itself, at any depth of its blocks."""
    if isinstance(scope, ast.Lambda):
        yield ast.Expr(scope.body)
    for child in ast.iter_child_nodes(scope):
        if isinstance(child, ast.stmt):
            yield child
        if not isinstance(child, ast.expr | Function | ast.ClassDef):
            yield from _statements(child)


def own_expressions(statement: ast.stmt) -> list[ast.AST]:
    """The parts of a statement, less the blocks that it opens."""
    return [each for each in ast.iter_child_nodes(statement) if isinstance(each, ast.expr | ast.withitem)]


def _bound(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {alias.asname or re.sub(r"\..*", "", alias.name) for alias in statement.names}
    targets = own_expressions(statement)
    names = [node for each in targets for node in _outside_comprehensions(each) if isinstance(node, ast.Name)]
    return {name.id for name in names if isinstance(name.ctx, ast.Store)}


def _changed(statement: ast.stmt) -> set[str]:
    """The variable at the root, and the attributes on the way, of all that `statement` changes in place."""
    names: set[str] = set()
    for node in (node for each in own_expressions(statement) for node in ast.walk(each)):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in _MUTATORS:
            node = node.func.value
        elif not isinstance(node, ast.Attribute | ast.Subscript) or isinstance(node.ctx, ast.Load):
            continue
        while isinstance(node, ast.Attribute | ast.Subscript | ast.Name):
            names.add(last_name(node) or "")
            node = statement if isinstance(node, ast.Name) else node.value
    return names


def _outside_comprehensions(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.comprehension):
            yield from _outside_comprehensions(child)
