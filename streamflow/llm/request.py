"""Plain functions of a request or a reply: a hook's overrides, refused tools, faulty endings, and token estimates."""

from itertools import repeat
from typing import Any, Self

import msgspec
from msgspec import Struct
from msgspec.structs import asdict, replace

from streamflow.llm.errors import FilteredError, LoopError, TruncatedError
from streamflow.llm.messages import AssistantMessage, ImagePart, Message, SystemMessage, ToolCall, text_of
from streamflow.llm.model import OUTPUT_CAPS, ProviderTool, Reply, Request, ToolSpec

_BYTES_PER_TOKEN = 4
_MESSAGE_TOKENS = 8  # the role and the chat template's markers
_IMAGE_TOKENS = 1600


class RequestOverrides(Struct, frozen=True, omit_defaults=True):
    """What `prepare_step` changed in a request, as data, so that a paused run can make that request again.

    The rest of the request, which may hold credentials, comes from the config.
    """

    messages: tuple[Message, ...] | None = None
    fields: dict[str, Any] = {}
    parameters: dict[str, Any] = {}
    removed_parameters: tuple[str, ...] = ()

    @classmethod
    def between(cls, draft: Request, request: Request) -> Self:
        old, new, before = asdict(draft), asdict(request), draft.parameters
        del new["messages"], new["parameters"]
        return cls(
            None if request.messages is draft.messages else tuple(request.messages),
            {name: value for name, value in new.items() if value != old[name]},
            {name: value for name, value in request.parameters.items() if name not in before or before[name] != value},
            tuple(name for name in before if name not in request.parameters),
        )

    def apply(self, draft: Request) -> Request:
        fields: dict[str, Any] = msgspec.to_builtins(self.fields)
        if "tools" in fields:
            fields["tools"] = tuple(ProviderTool(**t) if "spec" in t else ToolSpec(**t) for t in fields["tools"])
        kept = {name: value for name, value in draft.parameters.items() if name not in self.removed_parameters}
        messages = draft.messages if self.messages is None else self.messages
        return replace(draft, messages=messages, parameters=kept | self.parameters, **fields)


def refused_tools(request: Request, refusal: str) -> tuple[str, ...]:
    """The labels of the provider's tools that `refusal` names, or of all of them if it names none."""
    sent = [spec for spec in request.tools if isinstance(spec, ProviderTool)]
    named = [spec for spec in sent if any(label in refusal for label in _labels(spec))]
    return tuple(_labels(spec)[0] for spec in named or sent)


def without_tools(request: Request, refused: tuple[str, ...]) -> Request:
    """`request` without the provider's tools of these labels, and with a note that tells the model so."""
    tools = tuple(t for t in request.tools if isinstance(t, ToolSpec) or _labels(t)[0] not in refused)
    note = f"These tools are not available: {', '.join(refused)}. Answer without them, and say so if it matters."
    messages = list(request.messages)
    if messages and isinstance(messages[0], SystemMessage):
        note = f"{text_of(messages.pop(0).content)}\n\n{note}"
    return replace(request, messages=(SystemMessage(note), *messages), tools=tools)


def _labels(tool: ProviderTool) -> list[str]:
    """What a vendor may call its tool. Some have neither a name nor a type, but one key."""
    return [str(tool.spec[key]) for key in ("name", "type") if key in tool.spec] or [", ".join(tool.spec)]


def checked_calls(reply: Reply, request: Request) -> Reply:
    """Correct what some servers get wrong in a reply with tool calls."""
    used = reply.usage and reply.usage.completion_tokens
    # A reply cut at the cap may claim to end in calls, and its cut arguments may even parse.
    if used and request.parameters and used in map(request.parameters.get, OUTPUT_CAPS):
        return replace(reply, stop_reason="length")
    calls = reply.message.tool_calls
    if len(calls) > 1 and len({call.id for call in calls}) < len(calls):
        # Results and decisions find their call by its id.
        calls = tuple(ToolCall(f"{call.id}_{i}", call.function) for i, call in enumerate(calls))
        return replace(reply, message=replace(reply.message, tool_calls=calls))
    return reply


def unfinished_error(reply: Reply, can_keep: bool) -> LoopError:
    """Why a reply that is not whole fails its run. `can_keep` says that `allow_truncated` would accept it."""
    reason = reply.stop_reason
    if reason == "length":
        advice = ", or keep such answers with allow_truncated" * can_keep
        return TruncatedError(f"the reply was cut off at the token limit; raise max_tokens{advice}")
    if reason == "incomplete":
        ending = repr(reply.finish_reason) if reply.finish_reason else "no finish reason"
        advice = "; keep such answers with allow_truncated" * can_keep
        return TruncatedError(f"the reply may not be whole, since the provider ended it with {ending}{advice}")
    return FilteredError("the model refused" if reason == "refusal" else "the provider filtered the reply", code=reason)


def estimate_tokens(text: str, bytes_per_token: int = _BYTES_PER_TOKEN) -> int:
    """About how many tokens `text` takes: one for every four bytes of UTF-8."""
    size = len(text) if text.isascii() else len(text.encode(errors="replace"))  # the first copies nothing
    return -(-size // bytes_per_token)


def estimate_message(message: Message, bytes_per_token: int = _BYTES_PER_TOKEN) -> int:
    text, images = message.content or "", 0
    if isinstance(text, tuple):
        text, images = text_of(text), sum(isinstance(part, ImagePart) for part in text)
    elif type(message) is AssistantMessage and (message.thinking or message.tool_calls):
        calls = [call.function.name + call.function.arguments for call in message.tool_calls]
        text = "".join((text, message.thinking or "", *calls))
    return _MESSAGE_TOKENS + estimate_tokens(text, bytes_per_token) + images * _IMAGE_TOKENS


def estimate_request(request: Request, bytes_per_token: int = _BYTES_PER_TOKEN) -> int:
    """About how many prompt tokens `request` takes. No tokenizer makes more tokens than bytes, so 1 bounds its text."""
    tokens = sum(map(estimate_message, request.messages, repeat(bytes_per_token)))
    if request.tools or request.output_schema:
        tokens += len(msgspec.json.encode((request.tools, request.output_schema))) // bytes_per_token
    return tokens
