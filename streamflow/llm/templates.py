"""Jinja2 templates: sandboxed, strict about missing values, and never reading a value as template code."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import msgspec

from streamflow.errors import ConfigError, StreamflowError

if TYPE_CHECKING:
    from jinja2 import Environment


class TemplateError(StreamflowError):
    """A template could not be filled in with the values given."""

    code = "template"


def compile_template(text: str) -> Callable[[Mapping[str, Any]], str]:
    """Return a function that fills in `text`, or raise `ConfigError` if that is no valid template.

    Lists and objects are written as JSON. The function raises `TemplateError` for a value that is missing or null.
    """
    from jinja2 import TemplateSyntaxError

    try:
        template = _environment().from_string(text)
    except TemplateSyntaxError as error:
        raise ConfigError(f"line {error.lineno} of the template is not valid Jinja2: {error.message}") from None
    builtins = dict(template.globals)

    def render(values: Mapping[str, Any]) -> str:
        # Template.render merges its globals through a ChainMap, which costs more than most templates do.
        context = template.new_context({**builtins, **values}, shared=True)
        try:
            return "".join(template.root_render_func(context))
        except Exception as error:
            raise TemplateError(f"the template cannot be filled in: {error}") from None

    return render


def template_fields(text: str) -> set[str]:
    """The names that a valid template reads: its variables, and keys such as that of `row["first name"]`."""
    from jinja2 import meta, nodes

    tree = _environment().parse(text)
    keys = (item.arg.value for item in tree.find_all(nodes.Getitem) if isinstance(item.arg, nodes.Const))
    dotted = {item.attr for item in tree.find_all(nodes.Getattr) if item.node == nodes.Name("row", "load")}
    return meta.find_undeclared_variables(tree) | dotted | {key for key in keys if isinstance(key, str)}


def _as_text(value: Any) -> Any:
    if type(value) is str:
        return value
    if value is None:
        raise ValueError("a value is null; give it a default, as in {{ name or '' }}")
    if isinstance(value, dict | list | tuple):
        return msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
    if isinstance(value, type) or hasattr(value, "__name__"):
        raise ValueError(f"{value.__name__!r} is undefined")  # a missing field, named like a built-in or a method
    return value


@cache
def _environment() -> "Environment":
    from jinja2 import StrictUndefined
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Sandbox(ImmutableSandboxedEnvironment):
        def getattr(self, obj: Any, attribute: str) -> Any:
            # So that `order.items` is the field, not the method of dicts.
            if type(obj) is dict and attribute in obj:
                return obj[attribute]
            return super().getattr(obj, attribute)

    return Sandbox(undefined=StrictUndefined, finalize=_as_text)
