"""What replies have in common, whatever their format: how they are decoded, and whether they are whole."""

import json
import os
import re
from collections.abc import Container, Mapping
from functools import cache
from types import UnionType
from typing import Annotated, Any, Generic, TypeVar, Union, get_args, get_origin

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import fields, replace

from streamflow.llm.answers import is_json
from streamflow.llm.errors import ContextOverflowError, ProviderError
from streamflow.llm.messages import AssistantMessage, ToolCall, text_of
from streamflow.llm.model import OUTPUT_CAPS, Reply, Request, StopReason
from streamflow.llm.usage import Usage
from streamflow.masking import has_secrets, mask, mask_json
from streamflow.wire.dialect import Dialect
from streamflow.wire.errors import UNREADABLE, incomplete
from streamflow.wire.reasoning import may_hold_reasoning, split_reasoning
from streamflow.wire.schemas import unwrapped

Json = dict[str, Any]
Headers = Mapping[str, str] | None

# A figure such as -1 or NaN would corrupt a job's totals and its budget, and so counts as odd.
Count = Annotated[int, Meta(ge=0, lt=10**9)]
Dollars = Annotated[float, Meta(ge=0, lt=10**9)]

# Every format's words for an ending. Any other is "incomplete". None is a server's failure, worth another attempt.
_ENDINGS: dict[str, StopReason | None] = {
    **dict.fromkeys(("stop", "end_turn", "stop_sequence", "eos", "eos_token", "complete", "completed"), "stop"),
    **dict.fromkeys(("tool_calls", "tool_call", "tool_use", "function_call"), "tool_calls"),
    **dict.fromkeys(("pause_turn", "compaction"), "pause"),
    **dict.fromkeys(("length", "model_length", "max_tokens", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("max_output_tokens", "repetition"), "length"),
    **dict.fromkeys(("content_filter", "safety", "recitation", "sensitive"), "content_filter"),
    **dict.fromkeys(("content_filtered", "guardrail_intervened", "prohibited_content", "blocklist"), "content_filter"),
    **dict.fromkeys(("error", "abort", "insufficient_system_resource", "network_error"), None),
    **dict.fromkeys(("function_call_filter", "malformed_function_call", "cancelled", "canceled", "timeout"), None),
    **dict.fromkeys(("in_progress", "queued"), None),
    **dict.fromkeys(("spii", "image_safety", "language"), "content_filter"),
    "unexpected_tool_call": None,
    "normal": "stop",
    "refusal": "refusal",
}
_OVERSHOOT = 1.25  # servers count a few tokens past the cap, such as those that close the reply
_SHORTEST_CUT = 17  # a lower cap is there to get a label or a word, which may well fill it

# Each match is at least a token in any tokenizer: a few CJK characters, or a word or long part of one.
_CJK = r"\u3040-\u9fff\uac00-\ud7af"
_LEAST_TOKEN = rf"[{_CJK}]{{1,3}}|[^\W_{_CJK}]{{1,12}}"
_LEAST_TRIMMED = 256

_LONGEST_WORD = 100
_TOKEN_DATA = frozenset(("logprobs", "top_logprobs", "return_token_ids"))

_ReplyText = tuple[AssistantMessage, str | None, str | None, str | None, tuple[ToolCall, ...], str | None]
"""All the text in a `Reply`."""

_encode = msgspec.json.Encoder().encode
_decode_object = msgspec.json.Decoder(Json).decode

T = TypeVar("T")

# The fields that an answer is made of. An odd value in one of these makes a reply unreadable.
_NEEDED = frozenset(
    (
        *("choices", "message", "delta", "content", "text", "refusal", "type", "error", "data", "embedding"),
        *("tool_calls", "function", "function_call", "name", "arguments", "input", "partial_json", "content_block"),
        *("finish_reason", "stop_reason", "status", "incomplete_details", "reason", "response", "item", "output"),
    )
)
_CONSTANTS = {"-Infinity": -9999.0}  # as OpenAI writes the log of zero; NaN and Infinity become null


class Details(Struct, gc=False):
    cached_tokens: Count | None = None
    cache_write_tokens: Count | None = None
    reasoning_tokens: Count | None = None
    upstream_inference_cost: Dollars | None = None
    total_cost: Dollars | None = None


class Billed(Struct, gc=False):
    """The cost that a gateway adds to the usage of any format."""

    cost: Dollars | Details | None = None
    is_byok: bool | None = None
    cost_details: Details | None = None

    def usd(self) -> float | None:
        cost = self.cost.total_cost if isinstance(self.cost, Details) else self.cost
        # With the user's own upstream key, `cost` is only the gateway's fee.
        upstream = self.cost_details.upstream_inference_cost if self.is_byok and self.cost_details else None
        return cost if upstream is None else upstream + (cost or 0.0)


def known(usage: Usage) -> Usage | None:
    """`usage`, unless it says nothing."""
    return None if usage.prompt_tokens is usage.completion_tokens is usage.cost_usd is None else usage


class Identified(Struct, gc=False):
    """What a reply has in every format. A gateway names the `provider` that it chose."""

    id: str | None = None
    model: str | None = None
    provider: str | None = None
    system_fingerprint: str | None = None
    error: Any = None


class Exchange(Struct, gc=False):
    """What is known of a reply before it is read. A stream has no `body`.

    The text of a `verbatim` one is not searched for reasoning. A `wrapped` answer was asked for inside an object.
    `prefix` is the digest to which the reply's thinking is bound.
    """

    request: Request
    dialect: Dialect
    headers: Headers
    body: bytes | None
    verbatim: bool = False
    wrapped: bool = False
    prefix: str | None = None

    def reply(
        self,
        message: AssistantMessage,
        finish: str | None,
        usage: Usage | None,
        envelope: Identified,
        vendor_calls: tuple[ToolCall, ...] = (),
    ) -> Reply:
        """The reply for a message that the provider ended with the word `finish`. Raises a `ProviderError`."""
        request = self.request
        if self.dialect.trims_prompts or envelope.system_fingerprint == "fp_ollama":
            _check_prompt_was_read(request, usage)
        if message.content and may_hold_reasoning(message.content) and not self.verbatim:
            text, thinking = split_reasoning(message.content, message.thinking, self.in_prompt)
            message = replace(message, content=text or None, thinking=thinking or None)
        stop: StopReason = "stop" if finish == "stop" else _stop_reason(finish, message, usage, vendor_calls)
        if stop == "stop":
            if request.output_schema is not None and not message.tool_calls:
                message = self._structured(message)
            if request.parameters:
                if not _TOKEN_DATA.isdisjoint(request.parameters):
                    _check_token_data(request, message, usage)
                stop = "length" if _is_cut(request, message, usage, bool(finish)) else stop
            if message.tool_calls and stop == "stop":
                stop = "tool_calls"
        if self.prefix and message.opaque:
            message = replace(message, opaque=replace(message.opaque, prefix=self.prefix))
        headers, provider = self.headers, envelope.provider or self.dialect.vendor
        ident = (headers and (headers.get("x-request-id") or headers.get("request-id"))) or envelope.id
        word = finish if stop == "incomplete" else None
        said: _ReplyText = message, envelope.model or None, provider, ident or None, vendor_calls, word
        # A server may echo what it was sent, key and all, in any field.
        if has_secrets() and (hidden := mask_json(encoded := _encode(said))) is not encoded:
            said = msgspec.json.decode(hidden, type=_ReplyText)
        clean, model, provider, ident, vendor_calls, word = said
        if masked := clean is not message and clean != message:  # tokens would spell it out, and no signature fits
            clean = AssistantMessage(clean.content, clean.thinking, clean.tool_calls)
        word = word and word[:_LONGEST_WORD]
        return Reply(clean, stop, usage, model, provider, ident, vendor_calls, self.body, headers, word, (), masked)

    def in_prompt(self, mark: str) -> bool:
        return any(mark in text_of(m.content) for m in self.request.messages if type(m) is not AssistantMessage)

    def _structured(self, message: AssistantMessage) -> AssistantMessage:
        if not (message.content or "").strip() and message.thinking and is_json(message.thinking):
            # The grammar left the model no way to close its reasoning, so the server took the answer for that.
            message = replace(message, content=message.thinking.strip(), thinking=None, opaque=None)
        return replace(message, content=unwrapped(message.content)) if self.wrapped and message.content else message


def ending_of(finish: str) -> StopReason | None:
    """What a provider's word for an ending means, or None if it is a failure."""
    return _ENDINGS.get(finish.partition(":")[0].strip().lower(), "incomplete")


def _stop_reason(
    finish: str | None, message: AssistantMessage, usage: Usage | None, vendor_calls: tuple[ToolCall, ...]
) -> StopReason:
    if not finish:  # some servers never give one, while Ollama leaves it out, and counts nothing, if it gave up
        gave_up = usage is not None and usage.completion_tokens == 0 and (message.content or message.tool_calls)
        return "incomplete" if gave_up else "stop"
    if (stop := ending_of(finish)) is None:
        raise incomplete(
            f"the provider did not finish the answer ({mask(finish)[:_LONGEST_WORD]})", usage, "server_error"
        )
    if stop == "tool_calls" and not (message.tool_calls or vendor_calls):
        raise incomplete("the reply says that it calls a tool, and holds no call", usage)
    return "stop" if stop == "tool_calls" else stop


def _is_cut(request: Request, message: AssistantMessage, usage: Usage | None, said_whole: bool) -> bool:
    """Whether a reply was cut at the cap. Some servers report such a one whole, and even close a call's arguments."""
    if (cap := reached_cap(request, usage)) is None:
        return False
    if message.tool_calls:
        return True
    if request.output_schema is not None and is_json(message.content or ""):
        return False
    return cap >= _SHORTEST_CUT or not said_whole


def reached_cap(request: Request, usage: Usage | None) -> int | None:
    """The cap at which a reply ended, with or without its reasoning. One that it went far past did not bind it."""
    if usage is None or not (used := usage.completion_tokens):
        return None
    for name in OUTPUT_CAPS:
        if isinstance(cap := request.parameters.get(name), int) and 0 < cap <= used:
            visible = used - (usage.reasoning_tokens or 0)
            if (visible if visible >= cap else used) <= cap * _OVERSHOOT + 2:
                return cap
    return None


def _check_token_data(request: Request, message: AssistantMessage, usage: Usage | None) -> None:
    for name in sorted(_TOKEN_DATA):
        if not request.parameters.get(name) or not message.content or message.tool_calls:
            continue
        if not (message.token_ids if name == "return_token_ids" else message.logprobs):
            why = f"the provider ignored the parameter {name}; drop it, or choose a model that supports it"
            raise ProviderError(why, code="no_token_data", status=200, usage=usage)


def _check_prompt_was_read(request: Request, usage: Usage | None) -> None:
    """Raise if a server counted fewer prompt tokens than the prompt must have. Ollama counts cached ones too."""
    read = (usage and usage.prompt_tokens) or 0
    if not read or (read < _LEAST_TRIMMED and len(request.messages) <= 2):
        return  # it drops only whole messages to get this low, so this is a version that leaves out what was cached
    text = " ".join(text_of(message.content) for message in request.messages)
    # It keeps half of the window and a token or two more, which gives away dense text that the count of words misses.
    halved = read > _LEAST_TRIMMED and any((read - extra).bit_count() == 1 for extra in (2, 3))
    if (halved and len(text) > 6 * read) or 0.9 * len(re.findall(_LEAST_TOKEN, text)) > read:
        why = (
            f"the server read only {read:,} tokens of a prompt of {len(text):,} characters, and dropped the rest; "
            "start Ollama with a larger OLLAMA_CONTEXT_LENGTH"
        )
        raise ContextOverflowError(why, status=200, usage=usage)


def text_in(value: Any) -> str:
    """The text in a string, in a part that holds one under any of the usual names, or in a list of those."""
    if isinstance(value, list):
        return "".join(map(text_in, value))
    if isinstance(value, dict):
        held = (text_in(value.get(name)) for name in ("text", "thinking", "reasoning", "content", "summary"))
        return next(filter(None, held), "")
    return value if isinstance(value, str) else ""


def call_id(given: str | None = None, taken: Container[str] = ()) -> str:
    """The `given` id, or a new one if it is missing or `taken`. Nine letters and digits suit every vendor."""
    return given if given and given not in taken else os.urandom(5).hex()[:9]


def arguments_text(arguments: Any) -> str:
    """A call's arguments as JSON text, whether they came as text, as an object or not at all."""
    if not arguments:
        return "{}"
    return arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()


def arguments_object(text: str) -> Json | None:
    """The object that `text` spells, if it spells one."""
    try:
        return _decode_object(text)
    except (*UNREADABLE, UnicodeEncodeError):
        return None


class Decoder(Generic[T]):
    """Decodes JSON as `kind`, without the odd values. `exact` is the quick decoder that refuses them."""

    def __init__(self, kind: type[T]) -> None:
        self._kind = kind
        self.exact = msgspec.json.Decoder(kind, strict=False)

    def decode(self, data: bytes) -> T:
        try:
            return self.exact.decode(data)
        except UNREADABLE as error:
            try:  # the standard decoder also takes NaN, and strings that are not Unicode
                value = json.loads(data.decode(errors="surrogateescape"), parse_constant=_CONSTANTS.get)
                return self.exact.decode(msgspec.json.encode(_sound_parts(value, self._kind)))
            except (ValueError, RecursionError):
                raise error from None


def convert(value: dict[str, Any], kind: type[T]) -> T:
    """As `Decoder`, for a part of a reply that is also kept as it came."""
    try:
        return msgspec.convert(value, kind, strict=False)
    except msgspec.ValidationError:
        return msgspec.convert(_sound_parts(value, kind), kind, strict=False)


def _sound_parts(value: Any, kind: Any) -> Any:
    for option in get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,):
        if isinstance(value, list) and get_origin(option) in (list, tuple):
            return [_sound_parts(item, get_args(option)[0]) for item in value]
        if isinstance(value, dict) and isinstance(option, type) and issubclass(option, Struct):
            types = _field_types(option)
            parts = {name: _sound_parts(part, types[name]) for name, part in value.items() if name in types}
            return {
                name: part for name, part in parts.items() if (part and name in _NEEDED) or _fits(part, types[name])
            }
    return value


@cache
def _field_types(kind: type[Struct]) -> dict[str, Any]:
    return {field.name: field.type for field in fields(kind)}


def _fits(value: Any, kind: Any) -> bool:
    try:
        msgspec.json.decode(msgspec.json.encode(value), type=kind, strict=False)
    except ValueError:
        return False
    return True
