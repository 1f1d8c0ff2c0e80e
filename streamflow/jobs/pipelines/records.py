"""From what a pipeline returns to the messages and metadata of a record."""

from collections.abc import Sequence
from typing import Any

import msgspec

from streamflow.jobs.errors import RecordError
from streamflow.llm.context import RunContext
from streamflow.llm.messages import AssistantMessage, Message, Record, ToolMessage
from streamflow.llm.state import LoopResult

Transcript = tuple[Sequence[Message], dict[str, Any]]

FILLED_IN = {
    *("schema_version", "job_id", "run_id", "pipeline", "index", "sample", "input"),
    *("created_at", "duration_ms", "usage", "environment"),
}
"""The metadata that a job gives each record, whatever its pipeline."""


def from_loop(result: LoopResult) -> Transcript:
    metadata: dict[str, Any] = {"stop_reason": result.stop_reason}
    if (reply := result.reply) is not None:
        if reply.model:
            metadata["served_model"] = reply.model
        if reply.provider:
            metadata["provider"] = reply.provider
        if reply.request_id:
            metadata["request_id"] = reply.request_id
    if result.output is not msgspec.UNSET:
        metadata["output"] = result.output
    if result.invalid_calls:
        metadata["invalid_calls"] = result.invalid_calls
    if result.repairs:
        metadata["repairs"] = result.repairs
    if result.compactions:
        metadata["compactions"] = result.compactions
    if result.masked:
        metadata["masked"] = True
    if result.provider_calls:
        metadata["provider_calls"] = msgspec.to_builtins(result.provider_calls)
    return result.messages, metadata


def from_custom(returned: Any, context: RunContext) -> Transcript:
    """Accepts a `LoopResult`, a `Record` or its dict, a list of messages, or None for the context's transcript."""
    if isinstance(returned, LoopResult):
        returned = dict(zip(("messages", "metadata"), from_loop(returned), strict=True))
    elif returned is None or isinstance(returned, list | tuple):
        returned = {"messages": context.messages if returned is None else returned}
    elif not isinstance(returned, Record | dict):
        raise RecordError(
            f"it returned a {type(returned).__name__}; return the result of run_loop, a list of messages, "
            'or {"messages": [...], "metadata": {...}}'
        )
    record = checked(returned)
    taken = FILLED_IN.intersection(record.metadata)
    # A whole record, such as another pipeline's, has these from its own run.
    if taken and not {"schema_version", "run_id"} <= taken:
        raise RecordError(f"metadata.{min(taken)} is filled in for you; give yours another name")
    return record.messages, {name: value for name, value in record.metadata.items() if name not in taken}


def checked(value: Any) -> Record:
    """`value` as a record, by way of its JSON, so that nothing passes that could not be read back or would be lost."""
    try:
        record = msgspec.json.decode(msgspec.json.encode(value), type=Record)
        if not record.messages:
            raise ValueError("it has no messages")
        _check_fields(value, record, "$")
        given = value["messages"] if isinstance(value, dict) else value.messages
        _check_messages(given, record.messages)
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise RecordError(f"the record is not valid: {error}") from None
    return record


def _check_messages(given: Sequence[Any], messages: Sequence[Message]) -> None:
    called: set[str] = set()
    for place, (each, message) in enumerate(zip(given, messages, strict=True)):
        _check_fields(each, message, f"$.messages[{place}]", "role")
        if type(message) is AssistantMessage:
            called.update(call.id for call in message.tool_calls)
        elif type(message) is ToolMessage and message.tool_call_id not in called:
            raise ValueError(f"no earlier message makes the call {message.tool_call_id!r} - at `$.messages[{place}]`")


def _check_fields(given: object, read: msgspec.Struct, place: str, tag: str | None = None) -> None:
    if isinstance(given, dict):
        for name, value in given.items():
            if name not in read.__struct_fields__ and name != tag and value is not None:
                raise ValueError(f"unknown field `{name}`, which belongs in metadata - at `{place}`")
