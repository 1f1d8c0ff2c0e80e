"""`ChatPipeline`: a prompt and its follow-ups, sent through the loop."""

from collections.abc import Iterable
from typing import Any, Unpack

from streamflow.jobs.pipelines.base import Pipeline
from streamflow.jobs.pipelines.records import Transcript, from_loop
from streamflow.keywords import LoopKeywords
from streamflow.llm.config import Approver, HookObjects, LoopConfig
from streamflow.llm.context import RunContext
from streamflow.llm.loop import run_loop
from streamflow.llm.model import Model, OutputShape
from streamflow.llm.options import LoopOptions
from streamflow.llm.redaction import Redact
from streamflow.llm.tools import ToolLike
from streamflow.providers.factory import get_model
from streamflow.providers.retrying_model import RetryingModel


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
