"""`Pipeline`, which makes records of prompts, and its two usual kinds: `ChatPipeline` and the user's own function."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack, aclosing
from copy import copy
from dis import get_instructions
from inspect import isasyncgenfunction, iscoroutinefunction, isfunction, signature
from itertools import pairwise
from pathlib import Path
from types import CodeType
from typing import Any, Self, Unpack

import msgspec

from streamflow.errors import ConfigError
from streamflow.flow import CancelToken
from streamflow.jobs.environments import Environment, take_environment
from streamflow.jobs.environments.base import EnvironmentOptions
from streamflow.jobs.inputs import to_prompt
from streamflow.jobs.inputs.opening import listed
from streamflow.jobs.pipelines.records import Made, Transcript, from_custom, from_loop
from streamflow.jobs.pipelines.runner import Runner
from streamflow.jobs.rows import InputError, PlainRecord, RecordError, Row
from streamflow.jobs.scope import RowScope
from streamflow.keywords import EnvironmentKeywords, LoopKeywords
from streamflow.llm.config import Approver, HookObjects, LoopConfig, resolved
from streamflow.llm.context import RunContext, current_row
from streamflow.llm.loop import run_loop
from streamflow.llm.messages import Record, SystemMessage
from streamflow.llm.model import Listener, ManagedModel, Model, OutputShape, ProviderTool, Reply, Request
from streamflow.llm.options import LoopOptions
from streamflow.llm.redaction import Redact
from streamflow.llm.resource import Resource
from streamflow.llm.tools import ToolLike
from streamflow.masking import hide_credentials
from streamflow.options import refuse_unknown
from streamflow.providers.factory import get_model
from streamflow.providers.retry import Ending, RetryingModel, current_endings

USUAL_CONCURRENCY = 64
"""Rows at once, if neither the user nor a model says how many."""

RowFunction = Callable[[RunContext], Any]
"""An `async def` that returns one row, or yields any number."""

_MOST_PARTS = 100_000  # they commit together, so they wait in memory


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

    needs_prompt = True
    """Whether an input with no prompt column is refused. If it is not, its columns are each row's `metadata`."""

    yields = False
    """Whether `respond` gives a list, with any number of rows for one prompt."""

    rows_are_light = True
    """Whether a job may start further rows while others wait to retry."""

    def __init__(self, name: str, model: str | Model | None, config: LoopConfig) -> None:
        if not isinstance(name, str) or not name:
            raise ConfigError(f"a pipeline's name must be text, not {name!r}")
        self.name = name
        self.model: ManagedModel | None = None if model is None else get_model(model)
        self.config = config

    @abstractmethod
    async def respond(self, context: RunContext) -> Made:
        """The row's messages and the metadata that only the pipeline knows; or a `PlainRecord`; or a list of those."""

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
    def has_own_code(self) -> bool:
        """Whether user code makes its model calls, and so sees the replies. If not, only the loop does."""
        return True

    @property
    def plain_settings(self) -> dict[str, Any] | None:
        """With no user code: what a request holds that its record does not. The record can then stand for its reply."""
        return None

    @property
    def user_code(self) -> list[object]:
        tools = [each.execute for each in self.config.tools if not isinstance(each, ProviderTool)]
        subclass = [] if type(self).__module__.startswith("streamflow.") else [self]
        return [*subclass, *tools, *self.config.hook_objects, *filter(None, (self.config.approver, self.config.redact))]

    def with_model(self, model: str | Model) -> Self:
        """A copy of this pipeline that calls `model`."""
        other = copy(self)
        other.model = get_model(model)
        return other

    def capacity(self) -> int:
        """How many rows it would best have under way now."""
        return (self.model and self.model.load().capacity) or USUAL_CONCURRENCY

    async def open(self, stack: AsyncExitStack) -> None:
        self.config.compile()
        if self.config.needs_approver:
            raise ConfigError("a tool needs approval, and nobody can be asked in a job: give the pipeline an approver")
        if self.model is not None:
            await stack.enter_async_context(self.model)

    async def run(
        self, prompt: Any, *, token: CancelToken | None = None, **options: Unpack[EnvironmentKeywords]
    ) -> Record:
        """Run one prompt, with no job and no files. It is a string, a dict like a prompt line, or a `Prompt`.

        `options` are the fields of `EnvironmentOptions`; `environment` may also be an `Environment`.
        """
        if self.yields:
            raise ConfigError(f"the pipeline {self.name!r} yields its rows: call run_all, which returns a list of them")
        (record,) = await self.run_all(prompt, token=token, **options)
        return record

    async def run_all(
        self, prompt: Any, *, token: CancelToken | None = None, **options: Unpack[EnvironmentKeywords]
    ) -> list[Record]:
        """Like `run`, for a pipeline that may yield any number of rows."""
        refuse_unknown(options, EnvironmentOptions.__struct_fields__)
        token, environment = token or CancelToken(), take_environment({**options}, self.environment)
        async with environment, self:
            runner = Runner(self, RowScope.within_current_job(token), environment)
            with token.scope():
                outcome = await runner.run(Row(b"", 0, to_prompt(prompt, needs_prompt=self.needs_prompt)))
        if outcome.error is not None:
            raise outcome.error
        return outcome.records


class ChatPipeline(Pipeline):
    """Sends each prompt and its follow-ups through the loop. `options` are the fields of `LoopOptions`."""

    def __init__(
        self,
        model: str | Model,
        name: str = "chat",
        *,
        tools: Iterable[ToolLike] = (),
        hooks: HookObjects = (),
        output_schema: OutputShape | None = None,
        approver: Approver | None = None,
        redact: Redact | None = None,
        **options: Unpack[LoopKeywords],
    ) -> None:
        parsed = LoopOptions.parse(options)
        config = LoopConfig(
            parsed, tools=tools, hooks=hooks, output_schema=output_schema, approver=approver, redact=redact
        )
        super().__init__(name, get_model(model), config)

    @property
    def reads_metadata(self) -> bool:
        return self.config.reads_context

    @property
    def has_own_code(self) -> bool:
        return type(self).respond is not ChatPipeline.respond

    @property
    def plain_settings(self) -> dict[str, Any] | None:
        model = self.model
        if self.has_own_code or self.user_code or not isinstance(model, RetryingModel) or model.runs_user_code:
            return None
        return {"model": model.identity, "schema": self.config.output_schema}

    async def respond(self, context: RunContext) -> Transcript:
        return from_loop(await run_loop(context))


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
