"""`as_pipeline`: a pipeline made of the user's own function."""

import sys
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from inspect import iscoroutinefunction, signature
from pathlib import Path
from typing import Any, Unpack

from streamflow.errors import ConfigError
from streamflow.jobs.environments import Environment
from streamflow.jobs.errors import RecordError
from streamflow.jobs.pipelines.base import Pipeline
from streamflow.jobs.pipelines.records import Transcript, from_custom
from streamflow.keywords import LoopKeywords
from streamflow.llm.config import Approver, HookObjects, LoopConfig
from streamflow.llm.context import RunContext, current_row
from streamflow.llm.hooks import resolved
from streamflow.llm.model import Listener, ManagedModel, Model, OutputShape, Reply, Request
from streamflow.llm.options import LoopOptions
from streamflow.llm.redaction import Redact
from streamflow.llm.tools import ToolLike


class FunctionPipeline(Pipeline):
    """What `as_pipeline` makes."""

    def __init__(
        self,
        function: Callable[[RunContext], Awaitable[Any]],
        name: str,
        model: str | Model | None,
        config: LoopConfig,
        close: Callable[[], Any] | None,
        environment: str | Environment,
    ) -> None:
        if not (iscoroutinefunction(function) and _takes_one(function)):
            raise ConfigError(f"the pipeline {name!r} must be an `async def` of one argument, the context")
        super().__init__(name, model, config)
        self.function, self._close, self.environment = function, close, environment

    def __getstate__(self) -> dict[str, Any]:
        # As a decorator, this has taken the name under which pickle would look for the function.
        if getattr(sys.modules.get(self.function.__module__), getattr(self.function, "__qualname__", ""), None) is self:
            self.function.__qualname__ += ".function"
        return super().__getstate__()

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
        binding = current_row.set(context)
        try:
            returned = await self.function(context)
        except SystemExit as error:  # it would end the whole job, and perhaps with the exit code of success
            raise RuntimeError(f"the pipeline called sys.exit({error.code!r})") from error
        finally:
            current_row.reset(binding)
        try:
            return from_custom(returned, context)
        except RecordError as error:
            code = getattr(self.function, "__code__", None)
            place = f" ({Path(code.co_filename).name}:{code.co_firstlineno})" if code else ""
            raise RecordError(f"pipeline {self.name!r}{place}: {error}") from None


class _NoModel(ManagedModel):
    name = "no model"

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
    tools: Iterable[ToolLike] = (),
    close: Callable[[], Any] | None = None,
    *,
    environment: str | Environment = Pipeline.environment,
    hooks: HookObjects = (),
    output_schema: OutputShape | None = None,
    approver: Approver | None = None,
    redact: Redact | None = None,
    **options: Unpack[LoopKeywords],
) -> Callable[[Callable[[RunContext], Awaitable[Any]]], Pipeline]:
    """Make a pipeline of an `async def (context)`, in which `run_loop(context)` uses these tools and options.

    `options` are those of `ChatPipeline`. `close` is called when the pipeline closes, before its model does.
    """
    if callable(name):
        raise ConfigError('as_pipeline needs a name: write @as_pipeline("name", model)')
    parsed = LoopOptions.parse(options)
    config = LoopConfig(parsed, tools=tools, hooks=hooks, output_schema=output_schema, approver=approver, redact=redact)
    return lambda function: FunctionPipeline(function, name, model, config, close, environment)
