"""All that a run needs besides its context and its turns."""

from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from copy import copy
from functools import lru_cache
from typing import Any, Generic, Literal

from streamflow.errors import ConfigError
from streamflow.llm.answers import OutputSchema
from streamflow.llm.context import RunContext
from streamflow.llm.errors import StepLimitError
from streamflow.llm.hooks import HookChain, HookObject
from streamflow.llm.messages import Content, Message, SystemMessage, UserMessage
from streamflow.llm.model import Output, OutputShape, ProviderTool, Request, ToolSpec
from streamflow.llm.options import ChatOptions, LoopOptions
from streamflow.llm.redaction import Redact, Redactor
from streamflow.llm.tools import Call, RunningTools, Tool, ToolLike, ToolResult, tool
from streamflow.masking import hide_credentials

Decision = bool | ToolResult
"""True runs the call, and False denies it. A `ToolResult` is given to the model in place of running it."""

Approver = Callable[[RunContext, Call], Decision | Awaitable[Decision]]
Problems = str | Sequence[str] | None
Check = Callable[[RunContext, Any], Problems | Awaitable[Problems]]

HookObjects = HookObject | Sequence[HookObject] | None
"""One hook object, or several to be called in order."""

_CAPS = frozenset(("max_tokens", "max_completion_tokens"))
_NO_HOOKS = HookChain(())
_PRESETS = {"job": LoopOptions(), "chat": ChatOptions()}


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
    return _schema_of_type(shape) if isinstance(shape, type) else OutputSchema(shape)


_schema_of_type = lru_cache(maxsize=128)(OutputSchema)  # a side call or a chat in each row names the same one


def _as_tool(given: Any) -> Tool | ProviderTool:
    if isinstance(given, Tool | ProviderTool):
        return given
    if callable(given):
        return tool(given)
    raise ConfigError(f"a {type(given).__name__} is no tool: use @tool, Tool(...) or ProviderTool(...)")
