"""The public API as its source declares it: each name, and every type that their signatures lead to."""

import ast
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

# These packages' `__all__` are public, and these names of single modules.
PACKAGES = ("streamflow", *(f"streamflow.{name}" for name in ("chat", "datasets", "flow", "testing", "bench")))
OTHERS = {
    "streamflow.jobs.validators": ("answer_length", "unique_answers"),
    "streamflow.llm.repairs": ("without_repairs",),
    "streamflow.providers.http.session": ("SessionTransport",),
    "streamflow.server.app": ("create_app", "serving"),
}
# Types that the manual shows and no signature names.
EXTRA_TYPES = {"streamflow.llm.config": ("Hooks",)}
# Of these classes, only these members are for users. The rest serve the package.
ONLY = {
    "Agent": ("__init__",),
    "Job": ("result",),
    "LoopConfig": ("__init__",),
    "LoopOptions": (),
    "LoopState": ("to_json", "from_json"),
    "Memory": (),
    "Meter": ("__init__",),
    "MockBatch": ("id", "path", "size", "ending", "succeeded", "failed"),
    "MockOptions": (),
    "OutputSchema": (),
    "Pipeline": ("run",),
    "PromptReader": ("path", "total"),
    "Row": ("index", "prompt", "sample"),
    "RunContext": (
        *("job_id", "run_id", "prompt", "metadata", "messages", "model", "token", "logger", "environment", "state"),
        *("turns", "config", "sample", "random", "once"),
    ),
    "RunningFlow": ("report",),
    "Tool": ("__init__", "__call__"),
}
# Base classes that users never name. A class shows their own bases in their place.
INTERNAL = {"Endpoint", "MockModel", "Options", "Resource"}
_FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef


class Definition(NamedTuple):
    """A name at the top of a module. `nodes` is its class or assignment, or its function with any overloads."""

    module: str
    name: str
    nodes: tuple[ast.stmt, ...]
    doc: str

    @property
    def is_function(self):
        return isinstance(self.nodes[0], _FUNCTIONS)

    @property
    def is_class(self):
        return isinstance(self.nodes[0], ast.ClassDef)


def _definitions(module, body):
    """The definitions among `body`, by name. A string after an assignment is its docstring."""
    found = {}
    for node, after in zip(body, [*body[1:], None], strict=True):
        match node:
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name):
                doc = ast.get_docstring(node) or ""
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                doc = after.value.value if isinstance(after, ast.Expr) and isinstance(after.value, ast.Constant) else ""
            case _:
                continue
        earlier = found.get(name, Definition(module, name, (), ""))
        found[name] = Definition(module, name, (*earlier.nodes, node), earlier.doc or doc)
    return found


@cache
def _module(module):
    """A module's definitions, and where each name that it imports from the package comes from."""
    file = Path(find_spec(module).origin)
    stub = file.with_suffix(".pyi")
    tree = ast.parse((stub if stub.exists() else file).read_text())
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom))
    ours = (node for node in imports if node.module.partition(".")[0] == "streamflow")
    sources = {each.asname or each.name: (node.module, each.name) for node in ours for each in node.names}
    return _definitions(module, tree.body), sources


def resolve(module, name):
    """What `name` means in `module`, if the package defines it."""
    definitions, sources = _module(module)
    prefix, dot, inner = name.partition(".")
    if dot:
        return resolve(".".join(sources[prefix]), inner) if prefix in sources else None
    return definitions.get(name) or (resolve(*sources[name]) if name in sources else None)


def bases(definition):
    names = (base.value if isinstance(base, ast.Subscript) else base for base in definition.nodes[0].bases)
    ours = filter(None, (resolve(definition.module, ast.unparse(name)) for name in names))
    return [shown for base in ours for shown in (bases(base) if base.name in INTERNAL else [base])]


def members(definition):
    """A class's constructor and its public fields, properties and documented methods, with those of private bases."""
    found = {}
    for base in bases(definition):
        if base.name.startswith("_"):
            found |= {member.name: member for member in members(base)}
    for name, member in _definitions(definition.module, definition.nodes[0].body).items():
        if definition.name in ONLY:
            wanted = name in ONLY[definition.name]
        elif member.is_function:
            is_public = not name.startswith("_") and (member.doc or is_property(member.nodes[0]))
            wanted = is_public or name in ("__init__", "__call__")
        else:
            wanted = not name.startswith("_") and isinstance(member.nodes[0], ast.AnnAssign)
        if wanted:
            found[name] = member
    return list(found.values())


def decorators(node):
    return [ast.unparse(each) for each in node.decorator_list]


def is_property(node):
    return bool({"property", "cached_property"} & {*decorators(node)})


def signatures(function):
    """A function's overloads if it has any, or else the function."""
    return [node for node in function.nodes if "overload" in decorators(node)] or function.nodes[:1]


def _annotations(definition):
    node = definition.nodes[0]
    if definition.is_function:
        for each in signatures(definition):
            yield from (part.annotation for part in ast.walk(each.args) if isinstance(part, ast.arg))
            yield each.returns
    elif isinstance(node, ast.AnnAssign) and ast.unparse(node.annotation) != "TypeAlias":
        yield node.annotation
    elif not definition.is_class:
        yield node.value


def _names(annotation):
    """The names in an annotation, with those in quotes, but not in the values of a `Literal` or `Annotated`."""
    match annotation:
        case ast.Name() | ast.Attribute(value=ast.Name()):
            yield ast.unparse(annotation)
        case ast.Constant(value=str(text)):
            yield from _names(ast.parse(text, mode="eval").body)
        case ast.Subscript(value=ast.Name(id="Literal")) | ast.Call() | None:
            pass
        case _:
            for child in ast.iter_child_nodes(annotation):
                yield from _names(child)


def _mentioned(definition):
    if definition.is_class:
        yield from bases(definition)
    for part in members(definition) if definition.is_class else [definition]:
        for annotation in _annotations(part):
            yield from filter(None, (resolve(part.module, name) for name in _names(annotation)))


def _is_type(definition):
    """Whether it is a class or an alias, and no function, constant or type variable."""
    node = definition.nodes[0]
    return definition.is_class or not (definition.is_function or isinstance(node.value, ast.Call | ast.Constant))


@cache
def exported():
    """The public names, by the first place that they can be imported from."""
    places = {package: import_module(package).__all__ for package in PACKAGES} | OTHERS
    found, seen = {}, set()
    for place, names in places.items():
        definitions = [resolve(place, name) for name in sorted(names, key=str.lower)]
        found[place] = [each for each in definitions if each not in seen]
        seen.update(definitions)
    return found


@cache
def types():
    """Every public type, and every type that a public signature leads to, sorted by name."""
    waiting = [each for definitions in exported().values() for each in definitions]
    waiting += [resolve(module, name) for module, names in EXTRA_TYPES.items() for name in names]
    seen = set()
    while waiting:
        if (definition := waiting.pop()) not in seen:
            seen.add(definition)
            waiting += _mentioned(definition)
    found = [each for each in seen if _is_type(each) and not each.name.startswith("_")]
    return sorted(found, key=lambda each: (each.name.lower(), each.module))
