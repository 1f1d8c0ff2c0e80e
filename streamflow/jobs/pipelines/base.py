"""`Pipeline`: the base of everything that makes records of prompts."""

from abc import ABC, abstractmethod
from contextlib import AsyncExitStack
from copy import copy
from typing import Any, Self, Unpack

import msgspec

from streamflow.errors import ConfigError
from streamflow.flow import CancelToken
from streamflow.jobs.environments import Environment, take_environment
from streamflow.jobs.environments.base import EnvironmentOptions
from streamflow.jobs.inputs import to_prompt
from streamflow.jobs.pipelines.records import Made
from streamflow.jobs.pipelines.runner import Runner
from streamflow.jobs.rows import Row
from streamflow.jobs.scope import RowScope
from streamflow.keywords import EnvironmentKeywords
from streamflow.llm.config import LoopConfig
from streamflow.llm.context import RunContext
from streamflow.llm.messages import Record
from streamflow.llm.model import ManagedModel, Model, ProviderTool
from streamflow.llm.resource import Resource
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
