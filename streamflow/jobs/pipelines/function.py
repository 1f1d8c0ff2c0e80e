"""`as_pipeline`: a pipeline made of the user's own function."""

import sys
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack, aclosing
from dis import get_instructions
from inspect import isasyncgenfunction, iscoroutinefunction, isfunction, signature
from itertools import pairwise
from pathlib import Path
from types import CodeType
from typing import Any, Unpack

from streamflow.errors import ConfigError
from streamflow.jobs.environments import Environment
from streamflow.jobs.errors import RecordError
from streamflow.jobs.inputs.opening import listed
from streamflow.jobs.pipelines.base import Pipeline
from streamflow.jobs.pipelines.records import Made, Transcript, from_custom
from streamflow.jobs.prompt import InputError
from streamflow.jobs.rows import PlainRecord
from streamflow.keywords import LoopKeywords
from streamflow.llm.config import Approver, HookObjects, LoopConfig
from streamflow.llm.context import RunContext, current_row
from streamflow.llm.hooks import resolved
from streamflow.llm.messages import SystemMessage
from streamflow.llm.model import Listener, ManagedModel, Model, OutputShape, Reply, Request
from streamflow.llm.options import LoopOptions
from streamflow.llm.redaction import Redact
from streamflow.llm.tools import ToolLike
from streamflow.providers.retrying_model import Ending, current_endings

RowFunction = Callable[[RunContext], Any]
"""An `async def` that returns one row, or yields any number."""

_MOST_PARTS = 100_000  # they commit together, so they wait in memory


class FunctionPipeline(Pipeline):
    """What `as_pipeline` makes."""

    def __init__(
        self,
        function: RowFunction,
        name: str,
        model: str | Model | None,
        config: LoopConfig,
        close: Callable[[], Any] | None,
        environment: str | Environment,
    ) -> None:
        self.yields = isasyncgenfunction(function)
        if not ((self.yields or iscoroutinefunction(function)) and takes_one_argument(function)):
            raise ConfigError(f"the pipeline {name!r} must be an `async def` of one argument, the context")
        super().__init__(name, model, config)
        self.function, self._close, self.environment = function, close, environment
        self.needs_prompt = isfunction(function) and _reads_prompt(function.__code__)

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

    async def respond(self, context: RunContext) -> Made:
        if self.model is None:
            context.model = _NoModel()
        prompt = context.prompt
        if not (context.turns or any(type(message) is not SystemMessage for message in context.messages)):
            del context.prompt  # code that read an empty one would pay for nonsense
        row_binding = current_row.set(context)
        endings: list[Ending] = []
        binding = current_endings.set(endings)
        try:
            if self.yields:
                return await self._parts(context, endings)
            returned = await self.function(context)
            return self._checked(context.messages if returned is None else returned, endings)
        except AttributeError as error:
            if error.obj is not context or error.name != "prompt":
                raise
            raise InputError(
                f"the pipeline {self.name!r} uses the row's prompt, but there is no 'prompt' among the columns "
                f"({listed(context.metadata)}); use --prompt-field or --template"
            ) from error
        except SystemExit as error:  # it would end the whole job, and perhaps with the exit code of success
            raise RuntimeError(f"the pipeline called sys.exit({error.code!r})") from error
        finally:
            context.prompt = prompt
            current_row.reset(row_binding)
            current_endings.reset(binding)

    async def _parts(self, context: RunContext, endings: list[Ending]) -> list[Transcript | PlainRecord]:
        parts: list[Transcript | PlainRecord] = []
        async with aclosing(self.function(context)) as rows:
            async for row in rows:
                if len(parts) == _MOST_PARTS:
                    raise self._located(f"it yielded more than {_MOST_PARTS:,} rows for one input")
                parts.append(self._checked(row, endings))
        return parts

    def _checked(self, row: Any, endings: list[Ending]) -> Transcript | PlainRecord:
        try:
            return from_custom(row, endings, yielded=self.yields)
        except RecordError as error:
            raise self._located(str(error)) from None

    def _located(self, problem: str) -> RecordError:
        code = self.function.__code__ if isfunction(self.function) else None
        place = f" ({Path(code.co_filename).name}:{code.co_firstlineno})" if code else ""
        return RecordError(f"pipeline {self.name!r}{place}: {problem}")


class _NoModel(ManagedModel):
    name = "no model"

    async def complete(self, request: Request, listen: Listener | None = None) -> Reply:
        raise ConfigError("this pipeline has no model to call: pass --model, or write @as_pipeline(name, model)")


def _reads_prompt(code: CodeType) -> bool:
    """Whether a function itself reads `context.prompt`, so that an input with none can be refused at once."""
    return any(
        step.opname == "LOAD_ATTR" and step.argval == "prompt" and before.argval in code.co_varnames[:1]
        for before, step in pairwise(get_instructions(code))
    )


def takes_one_argument(function: Callable[..., Any]) -> bool:
    try:
        signature(function).bind(None)
    except TypeError:
        return False
    except ValueError:  # a builtin that tells nothing of its arguments
        pass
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
) -> Callable[[RowFunction], Pipeline]:
    """Make a pipeline of an `async def (context)`, in which `run_loop(context)` uses these tools and options.

    It returns one row or yields any number: conversations, or plain dicts.
    `options` are those of `ChatPipeline`. `close` is called when the pipeline closes, before its model does.
    """
    if callable(name):
        raise ConfigError('as_pipeline needs a name: write @as_pipeline("name", model)')
    parsed = LoopOptions.parse(options)
    config = LoopConfig(parsed, tools=tools, hooks=hooks, output_schema=output_schema, approver=approver, redact=redact)
    return lambda function: FunctionPipeline(function, name, model, config, close, environment)
