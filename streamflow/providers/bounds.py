"""The most tokens that a request can be billed for. What has no bound is refused by name, with a `ConfigError`."""

from streamflow.errors import ConfigError
from streamflow.llm.messages import AssistantMessage, ImagePart
from streamflow.llm.model import OUTPUT_CAPS, ProviderTool, Request
from streamflow.llm.tokens import estimate_request

# Providers add instructions of their own to a request that has tools or a schema, and bill for them.
_HIDDEN_TOKENS = 1000
_IMAGE_TOKENS = 50_000  # gpt-4o-mini bills up to 48,169 for one

# Each of these has the vendor search, or add text that the request does not hold.
_UNBOUNDED = (
    *("tools", "plugins", "mcp_servers", "web_search_options", "search_parameters"),
    *("previous_response_id", "conversation", "prediction"),
)
# Parameters that can raise the price of a token, each with the values that do not.
_STANDARD: dict[str, tuple[object, ...]] = {
    "service_tier": ("auto", "default", "flex", "standard_only"),
    "speed": ("standard",),
    "inference_geo": ("global",),
    "modalities": (["text"],),
    "cache_control": ({"type": "ephemeral"}, {"type": "ephemeral", "ttl": "5m"}),
}


def most_prompt(request: Request) -> int:
    """A token for each byte, counting parameters, which may hold text, and the reasoning that is sent back."""
    for name in request.parameters:
        if name in _UNBOUNDED:
            raise ConfigError(f"nothing bounds what the parameter {name} costs: drop either it or the budget")
    if any(isinstance(tool, ProviderTool) for tool in request.tools):
        raise ConfigError("nothing bounds what a vendor's own tool costs: drop either the tool or the budget")
    tokens = estimate_request(request, bytes_per_token=1)
    tokens += sum(len(ascii(value)) for value in request.parameters.values() if not isinstance(value, int | float))
    for message in request.messages:
        if isinstance(message.content, tuple):
            tokens += _IMAGE_TOKENS * sum(isinstance(part, ImagePart) for part in message.content)
        elif isinstance(message, AssistantMessage) and message.opaque is not None:
            tokens += len(ascii(message.opaque.data))
    return tokens + (_HIDDEN_TOKENS if request.tools or request.output_schema else 0)


def most_output(request: Request) -> int:
    """Only `max_tokens` is sure to bind. Its other names win where a server knows them, and are ignored elsewhere."""
    if not _largest(request, "max_tokens"):
        raise ConfigError("a budget needs a cap on each answer: give --max-tokens, or the parameter max_tokens")
    return _largest(request, *OUTPUT_CAPS) * (_largest(request, "n", "best_of") or 1)


def refuse_surcharges(request: Request) -> None:
    for name, standard in _STANDARD.items():
        if (value := request.parameters.get(name)) is not None and value not in standard:
            raise ConfigError(
                f"the parameter {name} may cost more than the list price, so a budget needs its own: "
                "give --price IN,OUT in USD a million tokens"
            )


def _largest(request: Request, *names: str) -> int:
    return max([0, *(value for name in names if isinstance(value := request.parameters.get(name), int))])
