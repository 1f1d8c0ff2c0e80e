"""How a vendor's or a model family's use of a format differs from the commonest: prompt caching, routing and quirks."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from streamflow.llm.messages import AssistantMessage, Message, SystemMessage
from streamflow.llm.model import ProviderTool, Request

_MARKER = {"cache_control": {"type": "ephemeral"}}
_BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}
_USERS_OWN = ("prompt_cache_options", "prompt_cache_key", "prompt_cache_retention")
_REMEMBERED = 4096
THINKING_BLOCKS = ("thinking", "redacted_thinking")


class PrefixHistory:
    """Remembers what recent requests began with. A write costs extra, so only repeats earn one."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._tools: object = ()
        self._tools_key, self._tools_have_marker = 0, False

    def of(self, request: Request) -> tuple[bool, bool, bool]:
        """Whether the tools, the system prompt and the whole conversation are each worth caching.

        None is, where the user has placed markers.
        """
        tools = request.tools
        if tools is not self._tools:
            self._tools_key = hash(msgspec.json.encode(tools)) if tools else 0
            self._tools_have_marker = _has_marker([tool.spec for tool in tools if isinstance(tool, ProviderTool)])
            self._tools = tools
        if self._tools_have_marker or _has_marker(request.parameters):
            return False, False, False
        if request.will_continue:
            self._again(_turn_key(request.messages[-1:]))
            return True, True, True
        if len(request.messages) > 2 and hash(_turn_key(_before_last_reply(request.messages))) in self._seen:
            return True, True, True  # the last turn of a conversation, which reads the cache only if it is marked
        key = self._tools_key
        first = request.messages[0] if request.messages else None
        system = first.content if isinstance(first, SystemMessage) else None
        return bool(tools and self._again(key)), bool(system and self._again((key, system))), False

    def _again(self, prefix: object) -> bool:
        key = hash(prefix)
        if key in self._seen:
            return True
        if len(self._seen) >= _REMEMBERED:
            self._seen.clear()
        self._seen.add(key)
        return False


def _turn_key(messages: Sequence[Message]) -> object:
    return tuple((message.role, message.content) for message in messages)


def _before_last_reply(messages: Sequence[Message]) -> Sequence[Message]:
    replies = [index for index, message in enumerate(messages) if type(message) is AssistantMessage]
    return messages[replies[-1] - 1 : replies[-1]] if replies else ()


def limit_cache_writes(
    body: dict[str, Any], items: list[Any], part: str, request: Request, reuse: PrefixHistory | None
) -> None:
    """Have OpenAI write to its cache only what will be read again. With no `reuse`, that is nothing.

    `items` are the body's messages, and `part` the type of their text parts.
    """
    if reuse is not None and any(name in request.parameters for name in _USERS_OWN):
        return
    tools, system, end = (False, False, False) if reuse is None else reuse.of(request)
    if end or (tools and not system):  # its own breakpoint, at the end, is then the right one or the only one
        return
    body["prompt_cache_options"] = {"mode": "explicit"}
    if system:
        items[0] = {"role": "system", "content": [{"type": part, "text": request.messages[0].content, **_BREAKPOINT}]}


def mark_last(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A copy of some tools or content blocks, with a marker on the last that can take one."""
    for index in reversed(range(len(items))):
        if (item := items[index]).get("type") not in THINKING_BLOCKS:
            return [*items[:index], item | _MARKER, *items[index + 1 :]]
    return items


def mark_message(message: Any) -> Any:
    """A copy of a wire message, with a marker at the end of its content."""
    fields = msgspec.to_builtins(message)
    content = fields.get("content")
    if not content:
        return message
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else list(content)
    return fields | {"content": mark_last(blocks)}


def _has_marker(value: object) -> bool:
    if isinstance(value, Mapping):
        return "cache_control" in value or any(map(_has_marker, value.values()))
    return isinstance(value, list | tuple) and any(map(_has_marker, value))


class OpenRouterRouting(Struct, frozen=True):
    """`provider` holds `order`, `only` and `sort`, as far as they were set."""

    provider: dict[str, Any]

    def apply(self, body: dict[str, Any], request: Request, reuse: PrefixHistory | None) -> None:
        body["provider"] = self.provider | (body.get("provider") or {})


class VercelRouting(Struct, frozen=True):
    """`gateway` holds `order`, `only` and `sort`. `creator` is the vendor whose own tools the model can run."""

    gateway: dict[str, Any]
    pinned: str | None
    creator: str | None

    def apply(self, body: dict[str, Any], request: Request, reuse: PrefixHistory | None) -> None:
        options = body.get("providerOptions") or {}
        gateway = self.gateway | (options.get("gateway") or {})
        if "only" not in gateway and "order" not in gateway:
            # Another host of the same model would not know the vendor's tool.
            has_vendor_tool = any(isinstance(tool, ProviderTool) for tool in request.tools)
            if pinned := self.pinned or (self.creator if has_vendor_tool else None):
                gateway["only"] = [pinned]
        if reuse is not None and any(reuse.of(request)):
            gateway.setdefault("caching", "auto")
        if gateway:
            body["providerOptions"] = {**options, "gateway": gateway}


Routing = OpenRouterRouting | VercelRouting
"""What a gateway is told about the providers behind it. The user's own parameters always win."""


class Dialect(Struct, frozen=True, kw_only=True):
    """The defaults are those that are safe with a server of which nothing is known."""

    # Set from the model's prefix and the user's options, whatever a vendor's row says.
    vendor: str | None = None
    routing: Routing | None = None
    cache: bool = True
    replay_reasoning: bool = True
    fixed_format: bool = False  # the user named the format, so no other is chosen

    # A server that enforces a schema with a grammar does not show it to the model, and the grammar forbids tool calls.
    schema_in_words: Literal["never", "if_described", "always"] = "if_described"
    schema_with_tools: bool = False
    self_hosted: bool = False  # takes a schema of any root, and a seed in every format
    trims_prompts: bool = False  # drops part of a prompt that is too long, without a word
    binds_thinking: bool = False  # refuses a thinking block once anything before it has changed
    cache_breakpoints: bool = False  # charges for writing each prompt to its cache, unless told where to stop

    # The rest concern the chat format only.
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] = "max_tokens"
    seed_field: str | None = "seed"
    nested_effort: bool = False  # takes reasoning.effort
    stream_options: bool = True
    json_schema: bool = True  # else it has only a JSON mode
    cache_markers: bool = False  # takes Anthropic's cache_control
    refuses_tools: Literal["never", "with_effort", "unless_no_effort"] = "never"  # but takes them in Responses
    short_call_ids: bool = False  # takes only ids of nine letters and digits
    needs_reasoning: bool = False  # wants reasoning_content on every message with tool calls
    needs_signature: bool = False  # wants a thought signature on every message with tool calls
    needs_reply_to_tools: bool = False  # wants an assistant message between a tool's and the user's

    def for_model(self, model: str) -> "Dialect":
        """This dialect, with what is known of the model's family."""
        dialect = self
        for vendors, pattern, changes in _FAMILIES:
            if (not vendors or self.vendor in vendors) and re.search(pattern, model, re.IGNORECASE):
                dialect = replace(dialect, **changes)
        return dialect


THINKING_BUDGET_MODELS = r"claude-(3|[a-z]+-4(?![-.]([6-9]|\d\d)(?!\d)))"
"""Up to version 4.5, Claude is given a number of tokens to think in. Later ones take the effort itself."""

_FROM_GPT_5_6 = r"^(ft:)?gpt-(5\.([6-9]|\d\d)|[6-9]|[12]\d)"

# The vendors at which a rule holds (none for all), a pattern for the model's name, and how its dialect differs.
_FAMILIES: tuple[tuple[tuple[str, ...], str, dict[str, Any]], ...] = (
    (("openai", "azure"), r"^(ft:)?gpt-5\.[45](?!\d)", {"refuses_tools": "with_effort"}),
    (("openai", "azure"), _FROM_GPT_5_6, {"refuses_tools": "unless_no_effort"}),
    (("openai",), _FROM_GPT_5_6, {"cache_breakpoints": True}),
    (("openrouter", "vercel"), "^(openai/(?!gpt-oss)|anthropic/)", {"schema_with_tools": True}),
    (("openrouter",), "anthropic/", {"cache_markers": True}),
    ((), f"(?!{THINKING_BUDGET_MODELS})claude-", {"binds_thinking": True}),
    ((), "(mis|mix|minis|magis|devs|codes|pix)tral", {"needs_reply_to_tools": True, "short_call_ids": True}),
)
