"""Tools: what a model is told about them, and how their arguments reach a function."""

import inspect
import re
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial, reduce
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    ParamSpec,
    TypedDict,
    TypeVar,
    Unpack,
    get_args,
    get_origin,
    get_type_hints,
    overload,
)

import msgspec
from msgspec import Struct

from streamflow.errors import ConfigError, StreamflowError
from streamflow.flow.contexts import contextmanager
from streamflow.flow.threads import in_thread, is_async
from streamflow.llm.context import RunContext
from streamflow.llm.messages import Message
from streamflow.llm.model import ProviderTool, ToolSpec
from streamflow.llm.schema import MismatchError, PythonType, Schema
from streamflow.options import refuse_unknown

Approval = Literal["never", "once", "always"] | Callable[[dict[str, Any]], bool | Awaitable[bool]]

P = ParamSpec("P")
R = TypeVar("R")

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")
_SAME_IN_JSON = (str, bool, Any)


class ToolError(StreamflowError):
    """Raise it in a tool to tell the model what went wrong. The run goes on."""

    code = "tool_error"


class ToolResult(Struct, frozen=True):
    """The result of a call. `content` reaches the model as it is if it is a string, and otherwise as JSON."""

    content: Any
    is_error: bool = False


class Call(Struct, frozen=True):
    """A tool call with its arguments parsed."""

    id: str
    name: str
    arguments: dict[str, Any]


class ToolContext(Struct, frozen=True):
    """Given to a tool that has a parameter of this type. `messages` is the transcript when the call began."""

    run: RunContext
    call_id: str
    tool_name: str
    messages: tuple[Message, ...]


class RunningTool(Struct, frozen=True):
    """A tool call in progress. `run_id` is that of its run's context."""

    name: str
    run_id: str
    seconds: float


class RunningTools:
    """The tool calls in progress under one config, for a job to size its pool by and to show."""

    def __init__(self) -> None:
        self._calls: dict[object, tuple[RunContext, str, float]] = {}

    @property
    def runs(self) -> int:
        """How many runs are waiting for a tool or an approver."""
        return len({id(context) for context, _, _ in self._calls.values()})

    def oldest(self) -> RunningTool | None:
        """The call that has been running for longest."""
        for context, name, started in self._calls.values():
            return RunningTool(name, context.run_id, time.monotonic() - started)
        return None

    @contextmanager
    def track(self, context: RunContext, name: str) -> Iterator[None]:
        """List a call for the length of a block, and count its time toward its run."""
        key, before = object(), context.tool_seconds
        self._calls[key] = context, name, time.monotonic()
        try:
            yield
        finally:
            context.count_tool_time(time.monotonic() - self._calls.pop(key)[2], before)


class Tool:
    """A tool made from a JSON Schema. `execute(arguments)` is sync or async, and may take a `ToolContext` second.

    With no `execute`, an `on_tool_call` hook must answer its calls. `approval` says when a call needs a yes first.
    The calls of a `hidden` tool stay out of the action events. A schema with a keyword that cannot be enforced here is
    refused, unless the tool `checks_itself`, as an MCP server does.

    When a job runs a row again, a tool with `replay` gives its saved result, and one without runs again. By default a
    tool is replayed if it needs approval, or is one of the pipeline's own in a batch job.
    """

    replay: bool | None = None

    def __init__(
        self,
        name: str,
        description: str,
        input_schema: Mapping[str, Any],
        execute: Callable[..., Any] | None = None,
        *,
        approval: Approval = "never",
        hidden: bool = False,
        replay: bool | None = None,
        checks_itself: bool = False,
    ) -> None:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise ConfigError(f"a tool's name must be 1 to 64 letters, digits, '_' or '-', not {name!r}")
        if not isinstance(description, str):
            raise ConfigError(f"the description of tool {name!r} must be a string")
        if not isinstance(input_schema, Mapping) or input_schema.get("type", "object") != "object":
            raise ConfigError(f'the schema of tool {name!r} must be a JSON Schema with "type": "object"')
        if not (callable(approval) or approval in ("never", "once", "always")):
            raise ConfigError(f"approval of tool {name!r} must be 'never', 'once', 'always' or a function")
        if not isinstance(replay, bool | None):
            raise ConfigError(f"replay of tool {name!r} must be True or False")
        if not (execute is None or callable(execute)):
            raise ConfigError(f"execute of tool {name!r} must be a function")
        if inspect.isgeneratorfunction(execute) or inspect.isasyncgenfunction(execute):
            raise ConfigError(f"tool {name!r} must return its result, not yield it")
        owner = f"the schema of tool {name!r}"
        self.schema = Schema({"type": "object", **input_schema}, owner, "arguments", partly=checks_itself)
        self.spec = ToolSpec(name, description, self.schema.json)
        self.name, self.execute, self.approval, self.hidden = name, execute, approval, hidden
        self.replay = replay
        self._is_async = is_async(execute)
        self.context_parameter = None if execute is None else self._find_context(execute)

    def __repr__(self) -> str:
        return f"<tool {self.name}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Call the function itself, with no checks."""
        if self.execute is None:
            raise StreamflowError(f"tool {self.name!r} has no function, and no on_tool_call hook answered its call")
        return self.execute(*args, **kwargs)

    def bind(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Check `arguments`, and give them in the form that `start` takes. Raises `MismatchError`."""
        self.schema.check(arguments)
        return arguments

    def start(self, bound: dict[str, Any], context: RunContext, call_id: str) -> Awaitable[Any]:
        """Call the function with what `bind` gave. A sync one runs in a thread."""
        function = self._apply(bound)
        if self.context_parameter:
            function.keywords[self.context_parameter] = ToolContext(
                context, call_id, self.name, tuple(context.messages)
            )
        return function() if self._is_async else in_thread(function)

    def _apply(self, bound: dict[str, Any]) -> partial[Awaitable[Any]]:
        return partial(self.execute or self, bound)

    def _find_context(self, execute: Callable[..., Any]) -> str | None:
        try:
            signature = inspect.signature(execute)
        except ValueError:  # some built-ins have none
            return None
        others = list(signature.parameters.values())[1:]
        name = next((p.name for p in others if "ToolContext" in str(p.annotation) or _is_required(p)), None)
        try:
            signature.bind(None, **({name: None} if name else {}))
        except TypeError:
            raise ConfigError(f"execute of tool {self.name!r} must take (arguments) or (arguments, context)") from None
        return name


ToolLike = Tool | ProviderTool | Callable[..., Any]
"""What `tools=` takes. A plain function is made a tool as by `@tool`."""


class ToolKeywords(TypedDict, total=False):
    """What `@tool` takes."""

    name: str
    description: str
    approval: Approval
    hidden: bool
    replay: bool


class FunctionTool(Tool, Generic[P, R]):
    """What `@tool` makes. Called directly, it is the function, with the function's signature."""

    def __init__(self, function: Callable[P, R], settings: ToolKeywords) -> None:
        if not callable(function):
            raise ConfigError("@tool takes a function; give a name as @tool(name=...)")
        inner = function.func if isinstance(function, partial) else function
        self.__doc__, self.__wrapped__ = inner.__doc__, function  # `inspect.signature` follows the second
        name = settings.get("name", getattr(inner, "__name__", ""))
        self._types: dict[str, PythonType] = {}
        self.context_parameter = None
        super().__init__(
            name,
            settings.get("description", inspect.getdoc(inner) or ""),
            self._read_signature(function, inner, name),
            function,
            approval=settings.get("approval", "never"),
            hidden=settings.get("hidden", False),
            replay=settings.get("replay"),
        )

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.__wrapped__(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        # Pickle finds a function by its name, which the decorator has given to the tool.
        function: Any = self.execute
        with suppress(AttributeError, KeyError):
            module: object = sys.modules[function.__module__]
            if reduce(getattr, function.__qualname__.split("."), module) is self:
                function.__qualname__ += ".execute"
        return self.__dict__

    def bind(self, arguments: dict[str, Any]) -> dict[str, Any]:
        self.schema.check(arguments)
        if not self._types:
            return arguments
        bound, problems = dict(arguments), []
        for name, kind in self._types.items():
            if name in bound:
                try:
                    bound[name] = kind.convert(bound[name])
                except MismatchError as mismatch:
                    problems += mismatch.problems
        if problems:
            raise MismatchError(*problems)
        return bound

    def _apply(self, bound: dict[str, Any]) -> partial[Awaitable[Any]]:
        function: Callable[..., Any] = self.__wrapped__
        return partial(function, **bound)

    def _find_context(self, execute: Callable[..., Any]) -> str | None:
        return self.context_parameter

    def _read_signature(self, function: Callable[..., Any], inner: Any, tool_name: str) -> dict[str, Any]:
        try:
            hints = get_type_hints(inner if inspect.isroutine(inner) else inner.__call__, include_extras=True)
        except NameError as error:
            raise ConfigError(f"the annotations of tool {tool_name!r} cannot be read: {error}") from None
        properties, required = {}, []
        definitions: dict[str, Any] = {}
        for name, parameter in inspect.signature(function).parameters.items():
            owner, hint = f"parameter {name!r} of tool {tool_name!r}", hints.get(name, Any)
            if name == "self":
                raise ConfigError(f"tool {tool_name!r} is a method: use tool(instance.{tool_name})")
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise ConfigError(f"{owner} must be one that can be passed by name")
            if type(parameter.default).__module__.startswith("pydantic.fields"):
                raise ConfigError(f"{owner} must have its Field in the annotation, as Annotated[type, Field(...)]")
            if name in getattr(function, "keywords", ()):
                continue  # what a partial has fixed is not the model's to see or choose
            if hint in (ToolContext, ToolContext | None):
                self.context_parameter = name
                continue
            kind = PythonType(hint, f"arguments.{name}")
            schema = properties[name] = kind.json_schema(owner)
            for title, definition in schema.pop("$defs", {}).items():
                if definitions.setdefault(title, definition) != definition:
                    raise ConfigError(f"tool {tool_name!r} uses two types named {title}; rename one")
            if get_origin(hint) is Annotated:
                schema.update(("description", note) for note in get_args(hint)[1:] if isinstance(note, str))
            if hint not in _SAME_IN_JSON:
                self._types[name] = kind
            if _is_required(parameter):
                required.append(name)
            else:
                with suppress(TypeError):  # a default that JSON cannot hold goes unmentioned
                    schema["default"] = msgspec.to_builtins(parameter.default)
        whole = {"type": "object", "properties": properties, "required": required, "additionalProperties": False}
        return whole | {"$defs": definitions} if definitions else whole


@overload
def tool(function: Callable[P, R], /, **settings: Unpack[ToolKeywords]) -> FunctionTool[P, R]: ...
@overload
def tool(**settings: Unpack[ToolKeywords]) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **settings: Unpack[ToolKeywords]) -> Any:
    """Make a tool from a function's name, docstring and annotations. It can still be called as the function.

    The settings are `name`, `description`, `approval`, `hidden` and `replay`. A sync function runs in a thread.
    """
    refuse_unknown(settings, ToolKeywords.__annotations__)
    return partial(FunctionTool, settings=settings) if function is None else FunctionTool(function, settings)


def _is_required(parameter: inspect.Parameter) -> bool:
    variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not variadic
