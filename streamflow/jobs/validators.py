"""Verdicts, and the validators that ship.

A validator is a function, sync or async, of a `Record`. It accepts by returning None, True or `accept(...)`, and
rejects by returning False, a reason, or `reject(...)`.
"""

from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct

from streamflow.errors import ConfigError
from streamflow.jobs.distinct import distinct
from streamflow.jobs.pipelines.records import FILLED_IN
from streamflow.llm.answers import call_in_text
from streamflow.llm.messages import AssistantMessage, Record

_RECORDED = FILLED_IN | {"model", "served_model", "provider", "request_id", "parameters", "tools", "stop_reason"}


class Verdict(Struct, frozen=True):
    """Accepts a record if `reason` is None. Either way, `metadata` is added to it."""

    reason: str | None = None
    metadata: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if taken := _RECORDED.intersection(self.metadata):
            name = min(taken)
            raise ConfigError(f"a verdict cannot replace the record's {name!r}; use another key, such as judge_{name}")


Judgement = Verdict | str | bool | None
Validator = Callable[[Record], Judgement | Awaitable[Judgement]]


def accept(**metadata: Any) -> Verdict:
    """A validator's yes, which adds `metadata` to the record."""
    return Verdict(None, metadata)


def reject(reason: str, **metadata: Any) -> Verdict:
    """A validator's no, which keeps the row out of the dataset without failing it."""
    return Verdict(str(reason or "rejected with no reason"), metadata)


unique_answers = distinct("answer")
"""Rejects an answer that an earlier accepted row has word for word."""


def answer_length(minimum: int = 0, maximum: int | None = None) -> Validator:
    """Reject an answer with fewer or more characters than this."""
    if minimum < 0 or (maximum is not None and maximum < minimum):
        raise ConfigError(f"no answer can have between {minimum} and {maximum} characters")

    def check_length(record: Record) -> str | None:
        length = len(record.answer)
        if length < minimum:
            return f"the answer has fewer than {minimum} characters"
        return f"the answer has more than {maximum} characters" if maximum is not None and length > maximum else None

    return check_length


def no_tool_call_in_text(record: Record) -> str | None:
    """Reject a transcript in which the model wrote a tool call as text instead of making it."""
    written = (message.content or "" for message in record.messages if isinstance(message, AssistantMessage))
    return "a tool call was written as answer text" if any(map(call_in_text, written)) else None


def no_repaired_calls(record: Record) -> str | None:
    """Reject a transcript that holds an invalid tool call, even if the model then put it right."""
    return "the transcript holds an invalid tool call" if record.metadata.get("invalid_calls") else None
