"""From what a pipeline returns to the messages and metadata of a record."""

from collections.abc import Sequence
from typing import Any

import msgspec

from streamflow.jobs.errors import RecordError
from streamflow.llm.context import RunContext
from streamflow.llm.messages import Message, Record
from streamflow.llm.state import LoopResult

Transcript = tuple[Sequence[Message], dict[str, Any]]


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
    if result.provider_calls:
        metadata["provider_calls"] = msgspec.to_builtins(result.provider_calls)
    return result.messages, metadata


def from_custom(returned: Any, context: RunContext) -> Transcript:
    """Accepts a `LoopResult`, a `Record` or its dict, a list of messages, or None for the context's transcript."""
    if isinstance(returned, LoopResult):
        returned = dict(zip(("messages", "metadata"), from_loop(returned), strict=True))
    elif returned is None or isinstance(returned, list | tuple):
        returned = {"messages": context.messages if returned is None else returned}
    record = checked(returned)
    return record.messages, record.metadata


def checked(value: Any) -> Record:
    """`value` as a record, by way of its JSON, so that nothing passes that could not be read back."""
    try:
        record = msgspec.json.decode(msgspec.json.encode(value), type=Record)
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise RecordError(f"the record is not valid: {error}") from None
    if not record.messages:
        raise RecordError("the record is not valid: it has no messages")
    return record
