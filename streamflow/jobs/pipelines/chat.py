"""`ChatPipeline`: a prompt and its follow-ups, sent through the loop."""

from collections.abc import Callable, Iterable
from typing import Any

from streamflow.jobs.pipelines.base import Pipeline
from streamflow.jobs.pipelines.records import Transcript, from_loop
from streamflow.llm.config import LoopConfig
from streamflow.llm.context import RunContext
from streamflow.llm.loop import run_loop
from streamflow.llm.model import Model
from streamflow.llm.options import LoopOptions
from streamflow.providers.factory import get_model
from streamflow.providers.retrying_model import RetryingModel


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
