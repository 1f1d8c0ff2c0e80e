"""What tokens cost, by the user's price or a vendor's list price from genai-prices, and the most that a request can."""

import math
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from streamflow.errors import ConfigError
from streamflow.llm.messages import AssistantMessage, ImagePart
from streamflow.llm.model import OUTPUT_CAPS, ProviderTool, Request
from streamflow.llm.request import estimate_request
from streamflow.llm.usage import Usage
from streamflow.providers.base import Endpoint

if TYPE_CHECKING:
    from genai_prices.types import ModelPrice

BATCH_SHARE = 0.5
"""What the batch services charge, as a share of the usual price."""

_SEARCH = 0.01  # Anthropic's and OpenAI's, which stands in where no list has another

# Providers add instructions of their own to a request that has tools or a schema, and bill for them.
_HIDDEN_TOKENS = 1000
_IMAGE_TOKENS = 50_000  # gpt-4o-mini bills up to 48,169 for one

# Each of these has the vendor search, run the model more than once, or add text that the request does not hold.
_UNBOUNDED = (
    *("tools", "plugins", "mcp_servers", "web_search_options", "search_parameters"),
    *("previous_response_id", "conversation", "prediction"),
    *("context_management", "compaction", "fallbacks", "container"),
)
# Parameters that can raise the price of a token, each with the values that do not.
_STANDARD: dict[str, tuple[object, ...]] = {
    "service_tier": ("auto", "default", "flex", "standard_only"),
    "speed": ("standard",),
    "inference_geo": ("global",),
    "modalities": (["text"],),
    "cache_control": ({"type": "ephemeral"}, {"type": "ephemeral", "ttl": "5m"}),
}


class Price(Struct, frozen=True):
    """USD a million tokens, a `fee` in USD a request, and the USD of each web `search` that the vendor runs.

    Each of `tiers` is a prompt length and the price of a whole request that is longer, longest first. A `listed`
    price is the vendor's standard one, and says nothing of its dearer services.
    """

    input: float
    output: float
    cached: float
    cache_write: float
    fee: float = 0.0
    tiers: tuple[tuple[int, "Price"], ...] = ()
    listed: bool = False
    search: float = _SEARCH

    @classmethod
    def parse(cls, given: str | tuple[float, float]) -> "Price":
        try:
            prompt, output = map(float, given.split(",") if isinstance(given, str) else given)
        except ValueError:
            prompt = output = math.nan
        if not (0 <= prompt < math.inf and 0 <= output < math.inf):
            raise ConfigError(f"price takes USD a million tokens as IN,OUT, such as 0.15,0.6, not {given!r}")
        return cls(prompt, output, prompt, prompt)

    def cost(self, usage: Usage) -> float | None:
        """What `usage` costs in USD, or None if it lacks the counts."""
        prompt, completion = usage.prompt_tokens, usage.completion_tokens
        if prompt is None or completion is None:
            return None
        price = self._for(prompt) if self.tiers else self
        cached, written = usage.cached_tokens or 0, usage.cache_write_tokens or 0
        millionths = max(prompt - cached - written, 0) * price.input + completion * price.output
        fees = price.fee + (usage.web_searches or 0) * price.search
        return (millionths + cached * price.cached + written * price.cache_write) / 1e6 + fees

    def worst(self, request: Request) -> float:
        """The most that `request` can cost. Raises `ConfigError` if nothing bounds it."""
        if self.listed:
            _refuse_surcharges(request)
        output = _most_output(request) if self.output and not request.embed else 0
        prompt = _most_prompt(request)
        price = self._for(prompt)
        return (prompt * max(price.input, price.cache_write) + output * price.output) / 1e6 + price.fee

    def _for(self, prompt_tokens: int) -> "Price":
        for start, price in self.tiers:
            if prompt_tokens > start:
                return price
        return self


class Listing(Struct, frozen=True):
    """What is published about a model."""

    price: Price | None = None
    context_window: int | None = None


def may_be_listed(endpoint: Endpoint) -> bool:
    """False if `listing` is sure to be empty, and so returns at once."""
    return endpoint.url is not None and endpoint.url.startswith("https://")


def listing(endpoint: Endpoint) -> Listing:
    """Look `endpoint` up by its URL, so that a model on the user's own server never gets a vendor's price.

    It reads no network, but the first look-up blocks while the price list is imported.
    """
    if endpoint.codec is None or not may_be_listed(endpoint):
        return Listing()
    return _look_up(endpoint.url, endpoint.codec.model)


@cache
def _look_up(url: str, model: str) -> Listing:
    from genai_prices.data_snapshot import get_snapshot

    try:
        if url.startswith("https://ai-gateway.vercel.sh/"):  # it passes on the creator's own price
            creator, _, model = model.partition("/")
            _, found = get_snapshot().find_provider_model(model, None, creator, None)
        else:
            _, found = get_snapshot().find_provider_model(model, None, None, url)
    except LookupError:
        return Listing()
    # Some prices change with the hour, and a job that began in a cheap one must not pass its budget in a dear one.
    hours = (found.get_prices(datetime.now(UTC) + timedelta(hours=ahead)) for ahead in range(24))
    embeds = "embed" in model  # and so has no output to put a price on
    known = [each for each in hours if each.input_mtok is not None and (embeds or each.output_mtok is not None)]
    if not known:
        return Listing(None, found.context_window)
    listed = max(known, key=lambda each: _price_at(each, 0).output)
    starts = {tier.start for rate in vars(listed).values() for tier in getattr(rate, "tiers", ())}
    tiers = tuple((start, _price_at(listed, start + 1)) for start in sorted(starts, reverse=True))
    return Listing(replace(_price_at(listed, 0), tiers=tiers, listed=True), found.context_window)


def _price_at(listed: "ModelPrice", prompt_tokens: int) -> Price:
    from genai_prices.types import calc_unit_price

    def rate(name: str, default: float = 0.0) -> float:
        value = getattr(listed, name)
        return default if value is None else float(calc_unit_price(value, 1, prompt_tokens, 1))

    prompt = rate("input_mtok")
    cached, written = rate("cache_read_mtok", prompt), rate("cache_write_mtok", prompt)
    fee, search = rate("requests_kcount") / 1000, rate("web_searches_kcount", _SEARCH * 1000) / 1000
    return Price(prompt, rate("output_mtok"), cached, written, fee, search=search)


def _most_prompt(request: Request) -> int:
    """A token for each byte, counting parameters, which may hold text, and the reasoning that is sent back."""
    tokens = estimate_request(request, bytes_per_token=1)
    for name, value in request.parameters.items():
        if name in _UNBOUNDED and value is not None and not _only_clears(value):
            raise ConfigError(f"nothing bounds what the parameter {name} costs: drop either it or the budget")
        if not isinstance(value, (int, float)):
            tokens += len(ascii(value))
    if request.tools and any(isinstance(tool, ProviderTool) for tool in request.tools):
        raise ConfigError("nothing bounds what a vendor's own tool costs: drop either the tool or the budget")
    for message in request.messages:
        if isinstance(message.content, tuple):
            tokens += _IMAGE_TOKENS * sum(isinstance(part, ImagePart) for part in message.content)
        elif type(message) is AssistantMessage and message.opaque is not None:
            tokens += len(ascii(message.opaque.data))
    return tokens + (_HIDDEN_TOKENS if request.tools or request.output_schema else 0)


def _most_output(request: Request) -> int:
    """Only `max_tokens` is sure to bind. Its other names win where a server knows them, and are ignored elsewhere."""
    cap, answers = request.parameters.get("max_tokens"), 1
    if not (isinstance(cap, int) and cap > 0):
        raise ConfigError(
            "a budget needs a cap on each answer: give --max-tokens, or max_tokens to the pipeline and to each call "
            "of model.generate"
        )
    for name, value in request.parameters.items():
        if name in OUTPUT_CAPS and isinstance(value, int):
            cap = max(cap, value)
        elif name in ("n", "best_of") and isinstance(value, int):
            answers = max(answers, value)
    return cap * answers


def _refuse_surcharges(request: Request) -> None:
    for name, standard in _STANDARD.items():
        if (value := request.parameters.get(name)) is not None and value not in standard:
            raise ConfigError(
                f"the parameter {name} may cost more than the list price, so a budget needs its own: "
                "give --price IN,OUT in USD a million tokens"
            )


def _only_clears(value: object) -> bool:
    """Whether it is a `context_management` whose edits only take text out, whereas compaction is billed on top."""
    match value:
        case {"edits": list(edits)}:
            return all(isinstance(edit, dict) and str(edit.get("type")).startswith("clear_") for edit in edits)
    return False
