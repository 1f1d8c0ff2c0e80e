"""Pipelines: what is done with one prompt."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from inspect import getfullargspec, iscoroutinefunction, signature
from pathlib import Path
from typing import Any

import msgspec

from streamflow.errors import ConfigError
from streamflow.flow import CancelToken
from streamflow.jobs.environments import Environment
from streamflow.jobs.environments.options import EnvironmentOptions, take_environment
from streamflow.jobs.errors import RecordError
from streamflow.jobs.inputs import to_prompt
from streamflow.jobs.pipelines.records import Transcript, from_custom, from_loop
from streamflow.jobs.pipelines.runner import Runner
from streamflow.jobs.rows import Row
from streamflow.llm.config import LoopConfig
from streamflow.llm.context import RunContext
from streamflow.llm.hooks import resolved
from streamflow.llm.loop import run_loop
from streamflow.llm.messages import Record
from streamflow.llm.model import Listener, ManagedModel, Model, ProviderTool, Reply, Request
from streamflow.llm.options import LoopOptions
from streamflow.llm.resource import Resource
from streamflow.llm.usage import current_meter
from streamflow.masking import hide_credentials
from streamflow.options import refuse_unknown
from streamflow.providers.factory import get_model

USUAL_CONCURRENCY = 64
"""Rows at once, if neither the user nor a model says how many."""


def describe_tools(config: LoopConfig) -> list[dict[str, Any]]:
    """The tools as a record lists them."""
    return [
        spec.spec if isinstance(spec, ProviderTool) else {"type": "function", "function": msgspec.to_builtins(spec)}
        for spec in config.specs
    ]


class Pipeline(Resource, ABC):
    """Makes a record of a prompt. Entering it enters its model, and it can be pickled while it is not open."""

    environment: str | Environment = "current-directory"
    """Where its rows run, unless a job says otherwise."""

    rows_are_light = True
    """Whether a job may start further rows while others wait to retry."""

    def __init__(self, name: str, model: str | Model | None, config: LoopConfig) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigError(f"a pipeline's name must be text, not {name!r}")
        self.name = name
        self.model: ManagedModel | None = None if model is None else get_model(model)
        self.config = config

    @abstractmethod
    async def respond(self, context: RunContext) -> Transcript:
        """The row's messages, and the metadata that only the pipeline knows."""

    @property
    def description(self) -> dict[str, Any]:
        """The metadata that all of its records share."""
        known = {
            "pipeline": self.name,
            "model": self.model and self.model.name,
            "parameters": hide_credentials(dict(self.config.parameters)),
            "tools": describe_tools(self.config),
        }
        return {name: value for name, value in known.items() if value}

    @property
    def settings(self) -> dict[str, Any]:
        """What shapes its answers. A job is not continued with other settings unless it is told to."""
        return {
            **self.description,
            "system": self.config.options.system,
            "schema": self.config.output_schema,
            "routing": self.model and self.model.identity.get("routing"),
        }

    @property
    def reads_metadata(self) -> bool:
        """Whether user code can see a prompt's metadata, which then is part of what was asked."""
        return True

    @property
    def user_code(self) -> list[object]:
        tools = [each.execute for each in self.config.tools if not isinstance(each, ProviderTool)]
        return [*tools, *self.config.hook_objects, *filter(None, (self.config.approver, self.config.redact))]

    def capacity(self) -> int:
        """How many rows it would best have under way now."""
        return (self.model and self.model.load().capacity) or USUAL_CONCURRENCY

    async def open(self, stack: AsyncExitStack) -> None:
        self.config.compile()
        if self.config.needs_approver:
            raise ConfigError("a tool needs approval, and nobody can be asked in a job: give the pipeline an approver")
        if self.model is not None:
            await stack.enter_async_context(self.model)

    async def run(self, prompt: Any, *, token: CancelToken | None = None, **options: Any) -> Record:
        """Run one prompt, with no job and no files. It is a string, a dict like a prompt line, or a `Prompt`.

        `options` are the fields of `EnvironmentOptions`; `environment` may also be an `Environment`.
        """
        token, environment = token or CancelToken(), take_environment(options, self.environment)
        refuse_unknown(options, EnvironmentOptions.__struct_fields__)
        outer = current_meter.get()  # within a row of another pipeline, that row and its job pay for this
        async with environment, self:
            account = outer.account if outer else None
            runner = Runner(self, self.config, token, account=account, environment=environment)
            with token.scope():
                outcome = await runner.run(Row(b"", 0, to_prompt(prompt)))
        if outer is not None and outcome.usage is not None:
            outer.usage = outcome.usage + outer.usage
        if outcome.record is None:
            assert outcome.error is not None
            raise outcome.error
        return outcome.record


class ChatPipeline(Pipeline):
    """Sends each prompt and its follow-ups through the loop. `options` are the fields of `LoopOptions`."""

    def __init__(
        self,
        model: str | Model,
        name: str = "chat",
        *,
        tools: Iterable[Any] = (),
        hooks: Any = (),
        output_schema: Any = None,
        approver: Callable[..., Any] | None = None,
        redact: Callable[[str], str] | None = None,
        **options: Any,
    ) -> None:
        parts = {"hooks": hooks, "output_schema": output_schema, "approver": approver, "redact": redact}
        super().__init__(name, get_model(model), LoopConfig(LoopOptions.parse(options), tools=tools, **parts))

    @property
    def reads_metadata(self) -> bool:
        return self.config.reads_context

    async def respond(self, context: RunContext) -> Transcript:
        return from_loop(await run_loop(context))


class FunctionPipeline(Pipeline):
    """What `as_pipeline` makes."""

    def __init__(
        self,
        function: Callable[[RunContext], Awaitable[Any]],
        name: str,
        model: str | Model | None,
        config: LoopConfig,
        close: Callable[[], Any] | None,
    ) -> None:
        if not (iscoroutinefunction(function) and _takes_one(function)):
            raise ConfigError(f"the pipeline {name!r} must be an `async def` of one argument, the context")
        super().__init__(name, model, config)
        self.function, self._close = function, close

    def __getstate__(self) -> dict[str, Any]:
        # As a decorator, this has taken the name under which pickle would look for the function.
        if getattr(sys.modules.get(self.function.__module__), getattr(self.function, "__qualname__", ""), None) is self:
            self.function.__qualname__ += ".function"
        return self.__dict__

    @property
    def user_code(self) -> list[object]:
        return [self.function, *super().user_code]

    async def open(self, stack: AsyncExitStack) -> None:
        await super().open(stack)
        if (close := self._close) is not None:
            stack.push_async_callback(lambda: resolved(close()))

    async def respond(self, context: RunContext) -> Transcript:
        if self.model is None:
            context.model = _NoModel()
        try:
            returned = await self.function(context)
        except SystemExit as error:  # it would end the whole job, and perhaps with the exit code of success
            raise RuntimeError(f"the pipeline called sys.exit({error.code!r})") from error
        try:
            return from_custom(returned, context)
        except RecordError as error:
            code = getattr(self.function, "__code__", None)
            place = f" ({Path(code.co_filename).name}:{code.co_firstlineno})" if code else ""
            raise RecordError(f"pipeline {self.name!r}{place}: {error}") from None


class _NoModel:
    async def complete(self, request: Request, listen: Listener | None = None) -> Reply:
        raise ConfigError("this pipeline has no model to call: give it one, as in @as_pipeline(name, model)")


def _takes_one(function: Callable[..., Any]) -> bool:
    try:
        signature(function).bind(None)
    except TypeError:
        return False
    return True


def as_pipeline(
    name: str,
    model: str | Model | None = None,
    tools: Iterable[Any] = (),
    close: Callable[[], Any] | None = None,
    *,
    environment: str | Environment = Pipeline.environment,
    **options: Any,
) -> Callable[[Callable[[RunContext], Awaitable[Any]]], Pipeline]:
    """Make a pipeline of an `async def (context)`, in which `run_loop(context)` uses these tools and options.

    `options` are those of `ChatPipeline`. `close` is called when the pipeline closes, before its model does.
    """
    if callable(name):
        raise ConfigError('as_pipeline needs a name: write @as_pipeline("name", model)')
    parts = {part: options.pop(part) for part in getfullargspec(ChatPipeline).kwonlyargs if part in options}
    config = LoopConfig(LoopOptions.parse(options), tools=tools, **parts)

    def make(function: Callable[[RunContext], Awaitable[Any]]) -> Pipeline:
        pipeline = FunctionPipeline(function, name, model, config, close)
        pipeline.environment = environment
        return pipeline

    return make
