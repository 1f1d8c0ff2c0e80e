"""What a row that runs again has paid for, but which is not among its saved calls."""

from typing import Any

import msgspec
from msgspec import Struct

from streamflow.jobs.pipelines.records import Transcript, from_loop
from streamflow.jobs.rows import Prompt
from streamflow.llm.context import RunContext
from streamflow.llm.loop import run_loop
from streamflow.llm.messages import AssistantMessage, Record, ToolCall
from streamflow.llm.model import Listener, ProviderTool, Reply, Request, ToolSpec
from streamflow.llm.replay import SavedCalls
from streamflow.llm.saved_calls import BatchResult, SavedReply, model_version
from streamflow.llm.state import LoopState
from streamflow.llm.usage import Meter, Usage
from streamflow.providers.retrying_model import RetryingModel

PAUSED = b"paused"
"""The entry of `Row.calls` that holds a `Paused`, with the `BatchResult` of its request if there is one."""


def offer_record(calls: SavedCalls, prompt: Prompt, record: Record, settings: dict[str, Any]) -> None:
    """Make a saved call of the record of a plain row of one call, which holds the reply and what was sent for it.

    `settings` are the `plain_settings` of the pipeline that made it.
    """
    metadata, (*asked, message) = record.metadata, record.messages
    replies = [sum(type(each) is AssistantMessage for each in messages) for messages in (asked, prompt.messages)]
    if type(message) is not AssistantMessage or replies[0] != replies[1] or "repairs" in metadata:
        return
    tools = [
        ToolSpec(**each["function"]) if each.get("type") == "function" else ProviderTool(each)
        for each in metadata.get("tools", ())
    ]
    request = Request(asked, tuple(tools), settings["schema"], metadata.get("parameters", {}))
    reply = SavedReply(
        message,
        metadata["stop_reason"],
        msgspec.convert(metadata.get("usage"), Usage | None),
        metadata.get("served_model"),
        metadata.get("request_id"),
        provider=metadata.get("provider"),
        provider_calls=msgspec.convert(metadata.get("provider_calls", ()), tuple[ToolCall, ...]),
        masked=metadata.get("masked", False),
    )
    calls.offer(settings["model"]["name"], model_version(settings["model"]), request, reply)


class Paused(Struct):
    """A row as streamflow 0.1.0 saved it between two batches. `metadata` is there only if user code changed it."""

    loop: LoopState
    usage: Usage | None = None
    state: dict[str, Any] = {}
    metadata: dict[str, Any] | None = None


async def resume_paused(context: RunContext, saved: bytes, calls: SavedCalls, meter: Meter) -> Transcript:
    """Go on from the entry `PAUSED`, in place of the row's start."""
    paused, result = msgspec.json.decode(saved, type=tuple[Paused, BatchResult | None])
    context.take_turns()
    context.state.update(paused.state)
    if paused.metadata is not None:
        context.metadata.clear()
        context.metadata.update(paused.metadata)
    if paused.usage is not None:
        meter.record_replayed(paused.usage)
    assert isinstance(context.model, RetryingModel)
    return from_loop(await run_loop(context, state=paused.loop, model=_WithResult(context.model, calls, result)))


class _WithResult:
    """Saves `result` as the answer to the first request, whose key was not known until now."""

    def __init__(self, model: RetryingModel, calls: SavedCalls, result: BatchResult | None) -> None:
        self._model, self._calls, self._result = model, calls, result

    async def complete(self, request: Request, listen: Listener | None = None) -> Reply:
        result, self._result = self._result, None
        if result is not None:
            self._calls.offer(self._model.name, self._model.version, request, result)
        return await self._model.complete(request, listen)
