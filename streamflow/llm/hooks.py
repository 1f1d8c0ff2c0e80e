"""Users' hook objects, joined into one callable for each hook."""

from collections.abc import Awaitable, Callable, Sequence
from difflib import get_close_matches
from functools import partial
from inspect import isawaitable
from typing import Any

from streamflow.errors import ConfigError
from streamflow.llm.context import RunContext
from streamflow.llm.model import Request
from streamflow.llm.tools import Call, ToolResult

Hook = Callable[..., Awaitable[Any]]
_Methods = Sequence[Callable[..., Any]]


async def resolved(value: Any) -> Any:
    """The result of a function that may be sync or async."""
    return await value if isawaitable(value) else value


async def _tell_all(methods: _Methods, *subject: Any) -> None:
    for method in methods:
        if (pending := method(*subject)) is not None and isawaitable(pending):
            await pending


async def _pass_along(methods: _Methods, context: RunContext, request: Request) -> Request:
    for method in methods:
        request = await resolved(method(context, request)) or request
        if not isinstance(request, Request):
            raise ConfigError(f"prepare_step must return a Request or None, not {type(request).__name__}")
    return request


async def _first_result(methods: _Methods, context: RunContext, call: Call) -> ToolResult | None:
    for method in methods:
        result = await resolved(method(context, call))
        if isinstance(result, ToolResult):
            return result
        if result is not None:
            raise ConfigError(f"on_tool_call must return a ToolResult or None, not {type(result).__name__}")
    return None


class Hooks:
    """Each attribute is None if no object has that method, and otherwise calls them all, in order.

    Each takes the context and its subject, but for `before_run`, whose subject is the context.
    """

    before_run: Hook | None
    on_message: Hook | None
    prepare_step: Hook | None
    on_tool_call: Hook | None
    on_tool_result: Hook | None
    after_run: Hook | None
    on_error: Hook | None
    on_event: Hook | None

    def __init__(self, objects: Sequence[object]) -> None:
        for hooks in objects:
            _check(hooks)
        joins: dict[str, Hook] = {"prepare_step": _pass_along, "on_tool_call": _first_result}
        for name in _NAMES:
            methods = [method for hooks in objects if (method := getattr(hooks, name, None))]
            setattr(self, name, partial(joins.get(name, _tell_all), methods) if methods else None)


_NAMES = tuple(Hooks.__annotations__)


def _check(hooks: object) -> None:
    found = [name for name in _NAMES if hasattr(hooks, name)]
    if not found:
        raise ConfigError(f"a {type(hooks).__name__} is no hook object: it needs a method among {', '.join(_NAMES)}")
    if isinstance(hooks, type):
        raise ConfigError(f"hooks takes an instance: write {hooks.__name__}()")
    missing = set(_NAMES).difference(found)
    for name in dir(hooks):
        if name.startswith("_") or name in _NAMES:
            continue
        if (near := get_close_matches(name, missing, n=1, cutoff=0.9)) and callable(getattr(hooks, name)):
            raise ConfigError(f"{type(hooks).__name__}.{name} is no hook; did you mean {near[0]!r}?")
