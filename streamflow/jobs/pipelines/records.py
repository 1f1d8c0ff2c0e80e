"""From what a pipeline returns or yields to the messages, fields and metadata of its records."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from streamflow.jobs.rows import PlainRecord, RecordError
from streamflow.llm.messages import AssistantMessage, Message, Record, ToolMessage, last_reply
from streamflow.llm.state import LoopResult
from streamflow.llm.usage import Meter
from streamflow.masking import hide_credentials
from streamflow.providers.retry import Ending

Transcript = tuple[Sequence[Message], dict[str, Any]]
Made = Transcript | PlainRecord | list[Transcript | PlainRecord]
"""What a pipeline makes of one prompt, before the standard metadata is added."""

FILLED_IN = {
    *("schema_version", "job_id", "run_id", "pipeline", "index", "sample", "prompt_index", "input"),
    *("created_at", "duration_ms", "tool_ms", "usage", "environment"),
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


def from_custom(given: Any, endings: Sequence[Ending], *, yielded: bool = False) -> Transcript | PlainRecord:
    """Accepts a `LoopResult`, a `Record` or its dict, a list of messages, or a dict with no messages, as a plain row.

    `endings` are of the row's replies so far. That of a conversation's last message goes into its metadata.
    A plain row has no one reply behind it, so it has none of the pipeline's `parameters`.
    """
    if isinstance(given, LoopResult):
        given = dict(zip(("messages", "metadata"), from_loop(given), strict=True))
    elif isinstance(given, list | tuple):
        given = {"messages": given}
    elif isinstance(given, dict) and "messages" not in given:
        fields = {name: value for name, value in given.items() if name != "metadata"}
        given = PlainRecord((), given.get("metadata", {}), fields)
    elif not isinstance(given, Record | dict):
        did, do = ("yielded", "yield") if yielded else ("returned", "return")
        what = "None" if given is None else f"a {type(given).__name__}"
        raise RecordError(
            f'it {did} {what}; {do} a dict such as {{"prompt": text}}, the result of run_loop, a list of messages, '
            'or {"messages": [...], "metadata": {...}}'
        )
    record = checked(given)
    taken = (FILLED_IN | {"part"} if yielded else FILLED_IN).intersection(record.metadata)
    # A whole record, such as another pipeline's, has these from its own run.
    if taken and not {"schema_version", "run_id"} <= taken:
        raise RecordError(f"metadata.{min(taken)} is filled in for you; give yours another name")
    metadata = {name: value for name, value in record.metadata.items() if name not in taken}
    if isinstance(record, PlainRecord):
        return replace(record, metadata={"parameters": {}} | metadata)
    return record.messages, _ending_of(record, endings) | metadata


def _ending_of(record: Record, endings: Sequence[Ending]) -> dict[str, Any]:
    """How the reply ended that the record's answer came from, even if user code has trimmed or wrapped its text."""
    if last_reply(record.messages) is None:
        return {}
    answer = record.answer.strip()
    exact = (each for each in reversed(endings) if each.text.strip() == answer)
    texts = ((each.text.strip(), each) for each in sorted(endings, key=lambda each: -len(each.text)))
    edited = (each for text, each in texts if text and answer and (answer in text or text in answer))
    if (ending := next(chain(exact, edited), None)) is None:
        return {}
    known = {name: value for name, value in asdict(ending).items() if value and name != "text"}
    return known | {"parameters": hide_credentials(dict(ending.parameters))}


def usage_metadata(meter: Meter, model: str | None) -> object:
    """A record's `usage`, ready for msgspec. It is broken down if any was by another model than the record's own."""
    if not meter.has_others_than(model):
        return meter.usage
    return {**msgspec.to_builtins(meter.usage), "by_model": meter.by_model}


def checked(value: Any) -> Record:
    """`value` as a record, by way of its JSON, so that nothing passes that could not be read back or would be lost."""
    try:
        if isinstance(value, PlainRecord):
            return _checked_plain(value)
        record = msgspec.json.decode(msgspec.json.encode(value), type=Record)
        if not record.messages:
            raise ValueError("it has no messages")
        _check_fields(value, record, "$")
        given = value["messages"] if isinstance(value, dict) else value.messages
        _check_messages(given, record.messages)
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise RecordError(f"the record is not valid: {error}") from None
    return record


def _checked_plain(record: PlainRecord) -> PlainRecord:
    if not record.fields:
        raise ValueError("it has no keys of its own")
    if not all(type(name) is str for name in record.fields) or record.fields.keys() & {"messages", "metadata"}:
        raise ValueError("a plain row's keys are text, other than messages and metadata")
    return msgspec.json.decode(msgspec.json.encode(record), type=PlainRecord)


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
