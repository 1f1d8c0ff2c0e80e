"""How one vendor's or one model family's use of a format differs from the commonest, and how gateways are routed."""

import re
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from streamflow.llm.model import ProviderTool, Request
from streamflow.wire.cache import Reuse


class OpenRouterRouting(Struct, frozen=True):
    """`provider` holds `order`, `only` and `sort`, as far as they were set."""

    provider: dict[str, Any]

    def apply(self, body: dict[str, Any], request: Request, reuse: Reuse | None) -> None:
        body["provider"] = self.provider | (body.get("provider") or {})


class VercelRouting(Struct, frozen=True):
    """`gateway` holds `order`, `only` and `sort`. `creator` is the vendor whose own tools the model can run."""

    gateway: dict[str, Any]
    pinned: str | None
    creator: str | None

    def apply(self, body: dict[str, Any], request: Request, reuse: Reuse | None) -> None:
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

    # From the user's options.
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
