"""All that a run needs besides its context and its turns: its `LoopConfig`, and the hooks that this holds."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from difflib import get_close_matches
from functools import lru_cache, partial
from inspect import isawaitable, isfunction
from typing import Any, Generic, Literal, Protocol

from msgspec import json

from streamflow.errors import ConfigError
from streamflow.llm.answers import OutputSchema
from streamflow.llm.context import RunContext
from streamflow.llm.errors import StepLimitError
from streamflow.llm.events import Event
from streamflow.llm.messages import Content, Message, Record, SystemMessage, ToolMessage, UserMessage
from streamflow.llm.model import Output, OutputShape, ProviderTool, Request, ToolSpec
from streamflow.llm.options import ChatOptions, LoopOptions
from streamflow.llm.redaction import Redact, Redactor
from streamflow.llm.replay import current_calls
from streamflow.llm.tools import Call, RunningTools, Tool, ToolLike, ToolResult, tool
from streamflow.masking import hide_credentials

Decision = bool | ToolResult
"""True runs the call, and False denies it. A `ToolResult` is given to the model in place of running it."""

Approver = Callable[[RunContext, Call], Decision | Awaitable[Decision]]
Problems = str | Sequence[str] | None
Check = Callable[[RunContext, Any], Problems | Awaitable[Problems]]

_CAPS = frozenset(("max_tokens", "max_completion_tokens"))
_PRESETS = {"job": LoopOptions(), "chat": ChatOptions()}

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


HookObjects = HookObject | Sequence[HookObject] | None
"""One hook object, or several to be called in order."""

_NO_HOOKS = HookChain(())


class LoopConfig(Generic[Output]):
    """Shared by any number of runs at once. A bad setting fails here. It can be pickled if its functions can.

    `preset` says what a tool's exception, a limit or a cut-off reply does: "job" fails the run, and "chat" carries on
    or returns what it has. `client_tools` are offered to the model, and their calls handed back unrun.
    `check(context, answer)` gets the last turn's answer, parsed if there is a schema, and returns what is wrong.
    """

    def __init__(
        self,
        options: LoopOptions | None = None,
        *,
        tools: Iterable[ToolLike] = (),
        hooks: HookObjects = (),
        output_schema: OutputShape[Output] | OutputSchema | None = None,
        approver: Approver | None = None,
        redact: Redact | None = None,
        check: Check | None = None,
        client_tools: Iterable[ToolSpec] = (),
        preset: Literal["job", "chat"] = "job",
    ) -> None:
        if preset not in _PRESETS:
            raise ConfigError(f"preset must be 'job' or 'chat', not {preset!r}")
        for name, function in (("approver", approver), ("redact", redact), ("check", check)):
            if not (function is None or callable(function)):
                raise ConfigError(f"{name} must be a function")
        if not isinstance(tools, Iterable):
            raise ConfigError("tools takes a list: write tools=[...]")
        self.options = options = options or _PRESETS[preset]
        self.preset, self.lenient = preset, preset == "chat"
        self.approver, self.redact, self.check = approver, redact, check
        self.hook_objects: tuple[HookObject, ...] = (
            () if hooks is None else tuple(hooks) if isinstance(hooks, Sequence) else (hooks,)
        )
        self.hooks = HookChain(self.hook_objects) if self.hook_objects else _NO_HOOKS
        self.tools = tuple(map(_as_tool, tools))
        self.client_tools = tuple(client_tools)
        self.specs = (*(t.spec if isinstance(t, Tool) else t for t in self.tools), *self.client_tools)
        names = [spec.name for spec in self.specs if isinstance(spec, ToolSpec)]
        self.tool_names = frozenset(names)
        if len(self.tool_names) < len(names):
            raise ConfigError(f"two tools are named {Counter(names).most_common(1)[0][0]!r}; rename one")
        self.tools_by_name = {t.name: t for t in self.tools if isinstance(t, Tool)}
        self._has_approvals = any(t.approval != "never" for t in self.tools_by_name.values())
        self.output = None if output_schema is None else _as_output_schema(output_schema)
        self.output_schema = self.output.json if self.output else None
        self.parameters = options.request_parameters()
        hide_credentials(self.parameters)  # for its effect: a key among them is masked wherever it is echoed
        if self.parameters.get("n") not in (None, 1):
            raise ConfigError("the parameter n would pay for answers that are never read; use --samples for several")
        self.system = SystemMessage(options.system) if options.system else None
        self.may_pause = bool(self.client_tools) or self._has_approvals
        self.call_repairs = 0 if options.on_invalid_call == "raise" else options.max_repairs
        self.running_tools = RunningTools()

    @property
    def needs_approver(self) -> bool:
        """Whether a run could pause for an approval, having no approver to ask."""
        return self.approver is None and self._has_approvals

    @property
    def reads_context(self) -> bool:
        """Whether any user code is shown the run's context."""
        tools = self.tools_by_name.values()
        return bool(self.hook_objects or self.approver or self.check) or any(t.context_parameter for t in tools)

    def compile(self) -> None:
        """Compile now the schemas that pickling left uncompiled, so that no run has to."""
        for owner in filter(None, (*self.tools_by_name.values(), self.output)):
            owner.schema.compile()

    def replace(self, **changes: Any) -> "LoopConfig[Output]":
        """A copy with some of the constructor's arguments changed. Nothing is compiled again."""
        kept = ("options", "tools", "approver", "redact", "check", "client_tools", "preset")
        arguments = {name: getattr(self, name) for name in kept}
        arguments.update(hooks=self.hook_objects, output_schema=self.output)
        return LoopConfig(**arguments | changes)

    def with_hooks(self, *hooks: HookObject) -> "LoopConfig[Output]":
        return self.replace(hooks=(*self.hook_objects, *hooks))

    def for_row(self, tools: Sequence[ToolSpec], parameters: Mapping[str, Any] | None) -> "LoopConfig[Output]":
        """This config with one row's own `tools` as client tools, and its `parameters` over the config's.

        A tool that the config already has stays as it is.
        """
        if not (tools or parameters):
            return self
        config = copy(self)  # which shares `running_tools`
        config._add([spec for spec in tools if spec.name not in self.tool_names], parameters or {})
        return config

    def _add(self, tools: Sequence[ToolSpec], parameters: Mapping[str, Any]) -> None:
        self.client_tools += tuple(tools)
        self.specs += tuple(tools)
        self.tool_names |= {spec.name for spec in tools}
        self.may_pause |= bool(tools)
        replaced = () if _CAPS.isdisjoint(parameters) else _CAPS
        self.parameters = {**{k: v for k, v in self.parameters.items() if k not in replaced}, **parameters}

    def check_turns(self, turns: int) -> None:
        """Raise if a run of that many turns is bound to fail at its step limit, before any of them is paid for."""
        if (limit := self.options.max_steps) and turns > limit and not self.lenient:
            why = f"its {turns} turns need more than {limit} steps; raise max_steps, or leave it unset"
            raise StepLimitError(why, details={"limit": limit})

    def request(self, messages: Sequence[Message], more_turns: bool, overrides: Mapping[str, Any] | None) -> Request:
        """A step's request, before hooks and redaction. The schema binds only the last turn."""
        return Request(
            tuple(messages),
            self.specs,
            None if more_turns else self.output_schema,
            {**self.parameters, **overrides} if overrides else self.parameters,
            self.options.stream,
            more_turns or self.lenient or bool(self.specs),
        )

    def first_request(self, messages: Sequence[Message], turns: Sequence[Content]) -> Request:
        """What a run would send first, if no hook changed it."""
        system = [self.system] if self.system and not has_system(messages) else []
        request = self.request([*system, *messages, *map(UserMessage, turns[:1])], len(turns) > 1, None)
        return Redactor(self.redact).request(request) if self.redact else request


def has_system(messages: Sequence[Message]) -> bool:
    return SystemMessage in map(type, messages)


def _as_output_schema(shape: Any) -> OutputSchema:
    if isinstance(shape, OutputSchema):
        return shape
    with suppress(TypeError, ValueError, RecursionError):  # what has no key is read, or refused, each time
        return _schema_of_json(json.encode(shape)) if type(shape) is dict else _schema_of_type(shape, repr(shape))
    return OutputSchema(shape)


@lru_cache(maxsize=128)  # a side call or a chat in each row names the same one
def _schema_of_json(text: bytes) -> OutputSchema:
    return OutputSchema(json.decode(text))


@lru_cache(maxsize=128)
def _schema_of_type(shape: Any, spelling: str) -> OutputSchema:
    """`spelling` tells `A | B` from `B | A`, which are equal, but make other requests."""
    return OutputSchema(shape)


@lru_cache(maxsize=128)
def _tool_of_function(function: Callable[..., Any], name: str, description: str | None) -> Tool:
    """The `name` and `description` only make it another tool if they have been assigned since."""
    return tool(function)


def _as_tool(given: Any) -> Tool | ProviderTool:
    if isinstance(given, Tool | ProviderTool):
        return given
    if isfunction(given) and "<" not in given.__code__.co_qualname:  # a local one may hold its row's data
        return _tool_of_function(given, given.__name__, given.__doc__)
    if callable(given):
        return tool(given)
    raise ConfigError(f"a {type(given).__name__} is no tool: use @tool, Tool(...) or ProviderTool(...)")
