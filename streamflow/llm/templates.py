"""Jinja2 templates: sandboxed, strict about missing values, and never reading a value as template code."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import msgspec

from streamflow.errors import ConfigError, StreamflowError

if TYPE_CHECKING:
    from jinja2 import Environment
    from jinja2.nodes import Template


class TemplateError(StreamflowError):
    """A template could not be filled in with the values given."""

    code = "template"


_SPACED_NAME = re.compile(r"\{\{ *(\w+(?: \w+)+) *\}\}")

# These filters call `str` on what they are given, which would write a null as "None" and a list as Python does.
_TEXT_FILTERS = frozenset(
    (
        *("capitalize", "center", "e", "escape", "forceescape", "lower", "replace", "safe", "string", "striptags"),
        *("title", "trim", "upper", "urlize"),
    )
)


def compile_template(text: str) -> Callable[[Mapping[str, Any]], str]:
    """Return a function that fills in `text`, or raise `ConfigError` if that is no valid template.

    Lists and objects are written as JSON. The function raises `TemplateError` for a value that is missing or null.
    """
    from jinja2 import TemplateSyntaxError

    try:
        tree = _environment().parse(text)
        _guard(tree)
        functions = _rename_functions(tree)
        template = _environment().from_string(tree)
    except TemplateSyntaxError as error:
        problem = f"line {error.lineno} of the template is not valid Jinja2: {error.message}"
        if "end of print statement" in problem and (spaced := _SPACED_NAME.search(text)):
            problem += f'; write a name with spaces as {{{{ row["{spaced[1]}"] }}}}'
        raise ConfigError(problem) from None
    except (RecursionError, SyntaxError):  # the second is Python's, for the code that Jinja2 made
        raise ConfigError("the template is nested too deeply; simplify it") from None

    def render(values: Mapping[str, Any]) -> str:
        # Template.render merges its globals through a ChainMap, which costs more than most templates do.
        context = template.new_context({**values, **functions}, shared=True)
        try:
            return "".join(template.root_render_func(context))
        except Exception as error:
            raise TemplateError(f"the template cannot be filled in: {error}") from None

    return render


def template_fields(text: str) -> set[str]:
    """The names that a valid template reads: its variables, and keys such as that of `row["first name"]`."""
    from jinja2 import meta, nodes

    tree = _environment().parse(text)
    functions = _rename_functions(tree)
    variables = meta.find_undeclared_variables(tree).difference(functions)
    keys = (item.arg.value for item in tree.find_all(nodes.Getitem) if isinstance(item.arg, nodes.Const))
    dotted = {item.attr for item in tree.find_all(nodes.Getattr) if item.node == nodes.Name("row", "load")}
    return variables | dotted | {key for key in keys if isinstance(key, str)}


def _rename_functions(tree: "Template") -> dict[str, Any]:
    """Give the calls of Jinja2's own functions, such as `range`, new names, so that a field may have the old one.

    Returns those functions by their new names.
    """
    from jinja2 import defaults, nodes, sandbox

    known = {**defaults.DEFAULT_NAMESPACE, "range": sandbox.safe_range}
    macros = {macro.name for macro in tree.find_all(nodes.Macro)}
    functions = {}
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Name) and (name := call.node.name) in known.keys() - macros:
            call.node = nodes.Name(f"jinja2_{name}", "load", lineno=call.lineno)
            functions[call.node.name] = known[name]
    return functions


def _guard(tree: "Template") -> None:
    """Send each value that an expression turns into text through `_as_text`, as `{{ value }}` is."""
    from jinja2 import nodes

    def as_text(value: nodes.Expr) -> nodes.Filter:
        return nodes.Filter(value, "text", [], [], None, None, lineno=value.lineno)

    for node in list(tree.find_all(nodes.Expr)):
        match node:
            case nodes.Name(name="self"):
                raise ConfigError("Jinja2 keeps the name self for itself; write a column of that name as row['self']")
            case nodes.Concat():
                node.nodes = list(map(as_text, node.nodes))
            case nodes.Filter(node=nodes.Expr() as value) if node.name in _TEXT_FILTERS:
                node.node = as_text(value)
                if node.name == "replace":
                    node.args[:2] = map(as_text, node.args[:2])


def _as_text(value: Any) -> Any:
    if type(value) is str:
        return value
    if value is None:
        raise ValueError("a value is null; give it a default, as in {{ name or '' }}")
    if isinstance(value, dict | list | tuple):
        return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
    if hasattr(value, "__name__"):
        raise ValueError(f"{value.__name__!r} is undefined")  # a missing field, named like a method
    return value


class _Fields(dict[str, Any]):
    """An object after `%`, which takes it whole or field by field."""

    def __getitem__(self, name: str) -> Any:
        return _as_text(super().__getitem__(name))

    def __str__(self) -> str:
        return str(_as_text(self))


def _percent(left: Any, right: Any) -> Any:
    if isinstance(right, tuple):
        return _as_text(left) % tuple(map(_as_text, right))
    return _as_text(left) % (_Fields(right) if isinstance(right, dict) else _as_text(right))


@cache
def _environment() -> "Environment":
    from jinja2 import StrictUndefined
    from jinja2.filters import make_attrgetter
    from jinja2.sandbox import ImmutableSandboxedEnvironment, SandboxedFormatter

    class Formatter(SandboxedFormatter):
        def convert_field(self, value: Any, conversion: str | None) -> Any:
            return super().convert_field(_as_text(value), conversion)

    class Sandbox(ImmutableSandboxedEnvironment):
        intercepted_binops = frozenset("%")

        def getattr(self, obj: Any, attribute: str) -> Any:
            # So that `order.items` is the field, not the method of dicts.
            if type(obj) is dict and attribute in obj:
                return obj[attribute]
            if type(obj) is str and attribute == "format":
                return lambda *values, **fields: Formatter(self).vformat(obj, values, fields)
            if type(obj) is str and attribute == "format_map":
                return lambda fields: Formatter(self).vformat(obj, (), fields)
            return super().getattr(obj, attribute)

    def join(values: Iterable[Any], d: Any = "", attribute: str | int | None = None) -> str:
        pick = make_attrgetter(environment, attribute)
        return str(_as_text(d)).join(str(_as_text(pick(value))) for value in values)

    environment = Sandbox(undefined=StrictUndefined, finalize=_as_text)
    environment.binop_table["%"] = _percent
    environment.globals.clear()
    environment.filters.update(text=_as_text, join=join)
    environment.filters["format"] = lambda text, /, *values, **fields: _percent(str(_as_text(text)), fields or values)
    return environment
