"""Reads a reply in OpenAI's chat or completions format, with each vendor's deviations. Any field may be null."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from streamflow.llm.messages import AssistantMessage, FunctionCall, Logprob, Opaque, ToolCall
from streamflow.llm.model import ProviderTool, Reply, Request, ToolSpec
from streamflow.llm.usage import Usage
from streamflow.wire.errors import incomplete, no_choices, reported
from streamflow.wire.replies import (
    Billed,
    Count,
    Decoder,
    Details,
    Exchange,
    Identified,
    Json,
    arguments_text,
    call_id,
    ending_of,
    known,
    text_in,
)

FORMAT = "chat"

_REASONING_PARTS = ("think", "thought", "reasoning", "summary", "redacted")  # how the types of such parts begin


class Counts(Billed, gc=False):
    prompt_tokens: Count | None = None
    completion_tokens: Count | None = None
    total_tokens: Count | None = None
    prompt_tokens_details: Details | None = None
    completion_tokens_details: Details | None = None
    prompt_cache_hit_tokens: Count | None = None
    num_cached_tokens: Count | None = None
    cached_tokens: Count | None = None

    def usage(self) -> Usage | None:
        prompt, completion, total = self.prompt_tokens, self.completion_tokens, self.total_tokens
        cached, written = self.prompt_cache_hit_tokens or self.num_cached_tokens or self.cached_tokens, None
        if (details := self.prompt_tokens_details) is not None:
            cached, written = cached or details.cached_tokens, details.cache_write_tokens
        reasoning = self.completion_tokens_details.reasoning_tokens if self.completion_tokens_details else None
        if prompt is None or completion is None:
            return known(Usage(prompt, completion, total, cached, written, reasoning, self.usd()))
        if total is not None and total > prompt + completion:  # Gemini and xAI count reasoning in the total only
            reasoning, completion = reasoning or total - prompt - completion, total - prompt
        return Usage(prompt, completion, prompt + completion, cached, written, reasoning, self.usd())


class Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class Call(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: Function | None = None
    extra_content: Any = None


class ChatMessage(Struct, gc=False):
    """A whole message, or one delta of it."""

    content: str | list[Any] | Json | None = None
    reasoning_content: Any = None
    reasoning: Any = None
    tool_calls: list[Call] | None = None
    refusal: str | None = None
    reasoning_details: list[Json] | None = None
    function_call: Function | None = None
    extra_content: Any = None
    thinking: Any = None
    reasoning_text: Any = None

    def thought(self) -> str:
        """The reasoning, in whichever field it came."""
        return text_in(self.reasoning_content or self.reasoning or self.thinking or self.reasoning_text) or text_in(
            self.reasoning_details
        )


class Logprobs(Struct, gc=False):
    """The chat format lists `content`. The completions format has three lists side by side."""

    content: tuple[Logprob, ...] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def listed(self) -> tuple[Logprob, ...] | None:
        if self.tokens is None or self.token_logprobs is None:
            return self.content
        tops = self.top_logprobs or [None] * len(self.tokens)
        return tuple(
            Logprob(token, logprob, tuple(Logprob(*pair) for pair in (top or {}).items()))
            for token, logprob, top in zip(self.tokens, self.token_logprobs, tops, strict=False)
        )


class ChoiceFields(Struct, gc=False):
    """What a choice has both whole and in a chunk. `text` is the completions format's."""

    index: int | None = None
    text: str | None = None
    finish_reason: Any = None
    native_finish_reason: str | None = None
    error: Any = None
    logprobs: Logprobs | None = None
    token_ids: tuple[int, ...] | None = None
    prompt_token_ids: tuple[int, ...] | None = None

    def finish(self) -> str | None:
        """Its word for the ending. A gateway may say "stop" for a word of its provider's that is known to be bad."""
        finish, native = self.finish_reason, self.native_finish_reason
        if native and ending_of(native) in ("length", "content_filter", "refusal", None) and not is_bad(finish):
            return native
        return str(finish) if finish else None


class Choice(ChoiceFields, gc=False):
    message: ChatMessage | None = None


class Envelope(Identified, gc=False):
    """What a reply has besides its choices. An old vLLM's errors are flat, and so have a `message` here."""

    usage: Counts | None = None
    message: Any = None
    code: Any = None
    prompt_token_ids: tuple[int, ...] | None = None

    def failure(self) -> Any:
        return self.error or (self.message and {"message": self.message, "code": self.code})


class _Completion(Envelope, gc=False):
    choices: list[Choice] | None = None


_decode = Decoder(_Completion).decode


def read(body: bytes, exchange: Exchange) -> Reply:
    completion = _decode(body)
    usage = completion.usage.usage() if completion.usage else None
    if not completion.choices:
        if failure := completion.failure():
            raise reported(failure, exchange.request, usage)
        raise no_choices(body, exchange.request, usage)
    if completion.error:
        raise reported(completion.error, exchange.request, usage)
    return assemble(completion.choices, completion, usage, exchange)


def assemble(choices: list[Choice], envelope: Envelope, usage: Usage | None, exchange: Exchange) -> Reply:
    """The reply for whole choices, plain or put together from a stream."""
    choice = choices[0] if len(choices) == 1 else _merged(choices, exchange.request)
    if choice.error:
        raise reported(choice.error, exchange.request, usage)
    finish = "stop" if choice.finish_reason == "stop" and not choice.native_finish_reason else choice.finish()
    if (said := choice.message) is None:
        if choice.text is None and finish in (None, "stop"):
            raise incomplete("the reply has no message", usage)
        said = ChatMessage(choice.text)

    kept: Json = {}
    content, thinking = said.content, ""
    if (
        said.reasoning_content is not None
        or said.reasoning
        or said.reasoning_details
        or said.extra_content
        or said.thinking
        or said.reasoning_text
    ):
        thinking = said.thought()
        if echoed := _echoed(said):
            kept["message"] = echoed
    if content is not None and not isinstance(content, str):
        content, thought, is_mistral = split_parts(content)
        thinking = thought or thinking
        if thought and is_mistral:
            kept["parts"] = [{"type": "thinking", "thinking": [{"type": "text", "text": thought}]}]
    if said.refusal:
        content, finish = content or said.refusal, "refusal"

    calls, vendor_calls = _calls(said, kept, exchange.request) if said.tool_calls or said.function_call else ((), ())
    message = AssistantMessage(
        content or None,
        thinking or None,
        calls,
        Opaque(FORMAT, kept) if kept else None,
        choice.logprobs.listed() if choice.logprobs else None,
        choice.token_ids,
        choice.prompt_token_ids or envelope.prompt_token_ids,
    )
    return exchange.reply(message, finish, usage, envelope, vendor_calls)


def is_bad(finish: Any) -> bool:
    """Whether a finish reason was given, and is not one of a whole answer."""
    return bool(finish) and ending_of(str(finish)) not in ("stop", "tool_calls")


def split_parts(parts: list[Any] | Json) -> tuple[str, str, bool]:
    """The text and the reasoning in content parts, and whether that has the shape which Mistral wants back."""
    text, thought, is_mistral = "", "", False
    for part in parts if isinstance(parts, list) else [parts]:
        fields = part if isinstance(part, dict) else {}
        if str(fields.get("type")).startswith(_REASONING_PARTS) or fields.get("thought") or fields.get("thinking"):
            thought, is_mistral = thought + text_in(part), is_mistral or isinstance(fields.get("thinking"), list)
        else:
            text += text_in(part)
    return text, thought, is_mistral


def _merged(choices: list[Choice], request: Request) -> Choice:
    """Some gateways give each block of one answer a choice of its own. Choices that were asked for are not read."""
    whole = choices[0]
    for other in choices[1:] if request.parameters.get("n") in (None, 1) else ():
        said, more = whole.message or ChatMessage(), other.message or ChatMessage()
        if more.tool_calls or (more.content and not said.content):
            calls = [*(said.tool_calls or ()), *(more.tool_calls or ())]
            said = replace(said, content=said.content or more.content, tool_calls=calls)
            finish = whole.finish() if is_bad(whole.finish()) else other.finish() or whole.finish()
            whole = replace(whole, message=said, finish_reason=finish, error=whole.error or other.error)
    return whole


def _echoed(said: ChatMessage) -> Json:
    """The fields that go back to the provider, under the names that they came by."""
    fields = {"reasoning_content": said.reasoning_content, "extra_content": said.extra_content}
    if said.reasoning_details:
        fields["reasoning_details"] = said.reasoning_details
    else:
        fields["reasoning"] = said.reasoning or None
    return {name: value for name, value in fields.items() if value is not None}


def _calls(said: ChatMessage, kept: Json, request: Request) -> tuple[tuple[ToolCall, ...], tuple[ToolCall, ...]]:
    """The calls for us to run, and those of the vendor's own tools. Their signatures are added to `kept`."""
    calls: dict[str, ToolCall] = {}
    for call in said.tool_calls or [Call(function=said.function_call)]:
        function = call.function
        if function is None or not (function.name or function.arguments):
            continue
        ident = call_id(call.id, calls)
        calls[ident] = ToolCall(ident, FunctionCall(function.name or "", arguments_text(function.arguments)))
        if call.extra_content:
            kept.setdefault("calls", {})[ident] = {"extra_content": call.extra_content}
    theirs = {tool.spec.get("name") or tool.spec.get("type") for tool in request.tools if type(tool) is ProviderTool}
    if not theirs:
        return tuple(calls.values()), ()
    theirs -= {tool.name for tool in request.tools if isinstance(tool, ToolSpec)}
    return (
        tuple(call for call in calls.values() if call.function.name not in theirs),
        tuple(call for call in calls.values() if call.function.name in theirs),
    )
