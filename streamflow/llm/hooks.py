"""Hooks: the methods that a user's object may have, and the chain that calls those of several objects."""

from collections.abc import Awaitable, Callable, Sequence
from difflib import get_close_matches
from functools import partial
from inspect import isawaitable
from typing import Any, Protocol

from streamflow.errors import ConfigError
from streamflow.llm.context import RunContext
from streamflow.llm.events import Event
from streamflow.llm.messages import Message, Record, ToolMessage
from streamflow.llm.model import Request
from streamflow.llm.replay import current_calls
from streamflow.llm.tools import Call, ToolResult

# A protocol cannot have optional methods, so each hook has its own, and a hook object is one that meets any of them.


class _BeforeRun(Protocol):
    def before_run(self, context: RunContext, /) -> object:
        """Called first. It may change `context.messages`, as no other hook should."""
        return None


class _OnMessage(Protocol):
    def on_message(self, context: RunContext, message: Message, /) -> object:
        """Called as each message is appended."""
        return None


class _PrepareStep(Protocol):
    def prepare_step(self, context: RunContext, request: Request, /) -> Request | Awaitable[Request | None] | None:
        """Called before each model call. It may return another request to send."""
        return None


class _OnToolCall(Protocol):
    def on_tool_call(self, context: RunContext, call: Call, /) -> ToolResult | Awaitable[ToolResult | None] | None:
        """Called before a tool runs. It may return a result, or raise `ToolError`, in the tool's place."""
        return None


class _OnToolResult(Protocol):
    def on_tool_result(self, context: RunContext, message: ToolMessage, /) -> object:
        """Called before a tool message is appended."""
        return None


class _AfterRun(Protocol):
    def after_run(self, context: RunContext, record: Record, /) -> object:
        """Called when a pipeline has its record."""
        return None


class _OnError(Protocol):
    def on_error(self, context: RunContext, error: Exception, /) -> object:
        """Called on an exception, which is then raised as usual."""
        return None


class _OnEvent(Protocol):
    def on_event(self, context: RunContext, event: Event, /) -> object:
        """Called on each event."""
        return None


class Hooks(_BeforeRun, _OnMessage, _PrepareStep, _OnToolCall, _OnToolResult, _AfterRun, _OnError, _OnEvent, Protocol):
    """All the hooks, each sync or async. An object needs only some of them, and need not inherit from this.

    If it does, editors complete its methods and type checkers check each one. What it does not override is not called.
    """


HookObject = _BeforeRun | _OnMessage | _PrepareStep | _OnToolCall | _OnToolResult | _AfterRun | _OnError | _OnEvent
"""An object with one or more of the methods of `Hooks`."""

_Hook = Callable[..., Awaitable[Any]]
_Methods = Sequence[Callable[..., Any]]
_DEFAULTS = {name: getattr(Hooks, name) for name in dir(Hooks) if not name.startswith("_")}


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


async def as_hook(hook: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's `hook` so that the row's saved calls know that it ran, and which model calls are its own."""
    if (calls := current_calls.get()) is None:
        return await resolved(hook(*arguments))
    calls.note_side_effect()
    with calls.in_hook():
        return await resolved(hook(*arguments))


class HookChain:
    """Each attribute is None if no object has that hook, and otherwise calls those of all the objects, in order."""

    def __init__(self, objects: Sequence[object]) -> None:
        found = [_hooks_of(each) for each in objects]

        def chain(name: str, join: _Hook = _tell_all) -> _Hook | None:
            methods = [hooks[name] for hooks in found if name in hooks]
            return partial(join, methods) if methods else None

        self.before_run = chain("before_run")
        self.on_message = chain("on_message")
        self.prepare_step = chain("prepare_step", _pass_along)
        self.on_tool_call = chain("on_tool_call", _first_result)
        self.on_tool_result = chain("on_tool_result")
        self.after_run = chain("after_run")
        self.on_error = chain("on_error")
        self.on_event = chain("on_event")


def _hooks_of(given: object) -> dict[str, Callable[..., Any]]:
    """The hook methods of a user's object, by name, but for those that it inherits from `Hooks`."""
    if isinstance(given, type):
        raise ConfigError(f"hooks takes an instance: write {given.__name__}()")
    kind = type(given)
    own = [name for name, default in _DEFAULTS.items() if getattr(kind, name, None) is not default]
    found = {name: method for name in own if (method := getattr(given, name, None))}
    missing = _DEFAULTS.keys() - found.keys()
    for name in dir(given):
        if name.startswith("_") or name in _DEFAULTS:
            continue
        if (near := get_close_matches(name, missing, n=1, cutoff=0.9)) and callable(getattr(given, name)):
            raise ConfigError(f"{kind.__name__}.{name} is no hook; did you mean {near[0]!r}?")
    if not found and not any(hasattr(given, name) for name in _DEFAULTS):
        raise ConfigError(f"a {kind.__name__} is no hook object: it needs a method among {', '.join(_DEFAULTS)}")
    is_ours = kind.__module__.startswith("streamflow.")
    return found if is_ours else {name: partial(as_hook, method) for name, method in found.items()}
