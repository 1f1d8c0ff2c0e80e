"""Writes the reference pages, and the stub of `streamflow.types`, from the code. Run it with `make docs`."""

import ast
import inspect
import re
from io import StringIO
from pathlib import Path

from rich.console import Console

from streamflow.cli.app import COMMANDS, make_app
from streamflow.cli.display import HELP_ALL
from streamflow.cli.flags import Flag
from tests.docs import keywords, surface

ROOT = Path(__file__).parents[2]
_WIDTH = 110
_TELLING_BASE = re.compile(r"Generic|Protocol|TypedDict|StrEnum|ValueError|Exception")


def cli():
    parts = ["# Command reference\n\nThis is each command's `--help-all`. Every switch has a `--no-` form.\n"]
    for name in COMMANDS:
        console = Console(file=StringIO(), width=110, color_system=None)
        make_app([name, HELP_ALL]).help_print([name], console=console)
        text = "\n".join(line.rstrip() for line in console.file.getvalue().strip().splitlines())
        parts.append(f"## streamflow {name}\n\n```text\n{text}\n```\n")
    return "\n".join(parts)


def api():
    parts = [
        "# API reference\n",
        "The topic pages show these names in use. The package is typed, so an editor completes what is here, and",
        "mypy and pyright check it. Every type here can be imported from [`streamflow.types`](#streamflowtypes).",
        "[Options](#options) lists the keywords behind each `**options`. A model's methods, such as",
        "`model.generate`, are under [ManagedModel](#managedmodel).\n",
    ]
    for place, definitions in surface.exported().items():
        parts += [f"## {place}\n", *map(_entry, definitions)] if definitions else []
    shown = {each for definitions in surface.exported().values() for each in definitions}
    others = [each for each in surface.types() if each not in shown and each.name not in keywords.KEYWORDS]
    parts += ["## streamflow.types\n", *map(_entry, others)]
    return "\n".join([*parts, "## Options\n", *map(_options, keywords.KEYWORDS)])


def types_stub():
    lines = [f"from {each.module} import {each.name} as {each.name}\n" for each in surface.types()]
    head = "# `make docs` writes this file from the public signatures. Do not edit it.\n# ruff: noqa: I001, RUF100\n\n"
    return head + "".join(lines)


def _entry(definition):
    if not definition.is_class:
        return f"### {definition.name}\n\n{_described(_declaration(definition), definition.doc)}"
    members = surface.members(definition)
    inside = [each for each in members if each.name == "__init__" or not each.is_function]
    ours = [base.name for base in surface.bases(definition) if not base.name.startswith("_")]
    others = [name for name in map(ast.unparse, definition.nodes[0].bases) if _TELLING_BASE.match(name)]
    bases = ", ".join([*ours, *others])
    body = "".join(f"\n    {line}" for each in inside for line in _declaration(each).splitlines())
    head = f"class {definition.name}{f'({bases})' * bool(bases)}:{body or ' ...'}"
    notes = "\n".join(f"- `{each.name}`: {' '.join(each.doc.split())}" for each in inside if each.doc)
    parts = [f"### {definition.name}\n", _described(head, f"{definition.doc}\n\n{notes}")]
    parts += [_described(_declaration(each, f"{definition.name}."), each.doc) for each in members if each not in inside]
    return "\n".join(parts)


def _described(declaration, doc):
    return f"```py\n{declaration}\n```\n\n{inspect.cleandoc(doc).strip()}".rstrip() + "\n"


def _declaration(definition, owner=""):
    node = definition.nodes[0]
    if not definition.is_function:
        return _source(node)
    if surface.is_property(node):
        return f"{owner}{definition.name}: {_annotation(node.returns)}"
    return "\n".join(_signature(each, owner) for each in surface.signatures(definition))


def _signature(node, owner):
    parameters = list(_parameters(node.args))
    returns = _annotation(node.returns)
    is_async = isinstance(node, ast.AsyncFunctionDef)
    if "asynccontextmanager" in surface.decorators(node):
        is_async, returns = False, returns.replace("AsyncIterator", "AbstractAsyncContextManager", 1)
    start, end = f"{'async ' * is_async}def {owner}{node.name}(", f") -> {returns}"
    if len(line := start + ", ".join(parameters) + end) <= _WIDTH:
        return line
    return "\n".join((start, *(f"    {each}," for each in parameters), end))


def _parameters(arguments):
    def one(parameter, default=None, stars=""):
        annotation = f": {_annotation(parameter.annotation)}" if parameter.annotation else ""
        return f"{stars}{parameter.arg}{annotation}" + (f" = {_source(default)}" if default else "")

    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    for number, (parameter, default) in enumerate(zip(positional, defaults, strict=True), 1):
        if parameter.arg not in ("self", "cls"):
            yield one(parameter, default)
            yield from "/" * (number == len(arguments.posonlyargs))
    if arguments.vararg or arguments.kwonlyargs:
        yield one(arguments.vararg, stars="*") if arguments.vararg else "*"
    yield from map(one, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        yield one(arguments.kwarg, stars="**")


def _annotation(node):
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else _source(node)


def _source(node):
    if isinstance(node, ast.AnnAssign):
        return f"{node.target.id}: {_annotation(node.annotation)}" + (f" = {_source(node.value)}" if node.value else "")
    return ast.unparse(node).replace("'", '"')


def _options(name):
    bases = " and ".join(f"[{base}](#{base.lower()})" for base in keywords.KEYWORDS[name].bases)
    rows = [
        f"| `{field.name}` | `{_cell(keywords.annotation_of(name, field))}` | {_cell(Flag(field).help())} |\n"
        for field in keywords.own_fields(name)
    ]
    inherited = f"All of {bases}{', and:' if rows else '.'}\n\n" if bases else ""
    table = "| keyword | type | meaning |\n|---|---|---|\n" + "".join(rows) if rows else ""
    return f"### {name}\n\n{inherited}{table}".rstrip() + "\n"


def _cell(text):
    return text.replace("|", r"\|")


EXACT = {"docs/api.md": api, "streamflow/types.pyi": types_stub, "streamflow/keywords.py": keywords.source}
"""The files that read the same whatever the libraries' versions."""

if __name__ == "__main__":
    for file, write in (EXACT | {"docs/cli.md": cli}).items():
        (ROOT / file).write_text(write())
