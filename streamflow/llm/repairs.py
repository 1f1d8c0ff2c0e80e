"""What a model is told about an invalid answer or call, and how those exchanges are found again in a record.

A complaint is recognised by its first and last lines, so these texts are part of the record's format.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from streamflow.llm.messages import AssistantMessage, Message, ToolMessage, UserMessage

_OPENING = "That is not valid:"
CORRECT_JSON = "Reply with only the corrected JSON."
CORRECT_ANSWER = "Reply with the corrected answer."
CORRECT_CALL = "Correct the call and try again."
CALL_PROPERLY = "Call the tool through tool calling, or answer without it."
_CLOSINGS = tuple(f"\n{advice}" for advice in (CORRECT_JSON, CORRECT_ANSWER, CORRECT_CALL, CALL_PROPERLY))


def complaint(problems: Sequence[str], advice: str) -> str:
    """The message that asks for a repair. `advice` is one of this module's four."""
    return "\n".join((_OPENING, *(f"- {problem}" for problem in problems), advice))


def is_complaint(message: Message) -> bool:
    """Whether the loop wrote `message`, to ask for a repair."""
    ours = isinstance(message, UserMessage) or (isinstance(message, ToolMessage) and message.is_error)
    text = message.content
    return ours and isinstance(text, str) and text.startswith(f"{_OPENING}\n- ") and text.endswith(_CLOSINGS)


def without_repairs(messages: Sequence[Message]) -> list[Message]:
    """The conversation as if the model had been right at once: no invalid answer or call, and no complaint of one.

    A reply that made valid calls beside an invalid one keeps those, with their results.
    """
    kept: list[Message] = []
    reply_at = None
    for message in messages:
        if isinstance(message, AssistantMessage):
            reply_at = len(kept)
        elif reply_at is not None and is_complaint(message) and isinstance(reply := kept[reply_at], AssistantMessage):
            invalid = message.tool_call_id if isinstance(message, ToolMessage) else None
            if calls := tuple(call for call in reply.tool_calls if call.id != invalid):
                kept[reply_at] = replace(reply, tool_calls=calls, opaque=None)
            else:
                del kept[reply_at]
                reply_at = None
            continue
        kept.append(message)
    return kept
