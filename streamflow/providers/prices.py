"""What tokens cost: the user's price, or a vendor's list price from genai-prices."""

import math
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from streamflow.errors import ConfigError
from streamflow.llm.model import Request
from streamflow.llm.usage import Usage
from streamflow.providers.base import Endpoint
from streamflow.providers.bounds import most_output, most_prompt, refuse_surcharges

if TYPE_CHECKING:
    from genai_prices.types import ModelPrice

BATCH_SHARE = 0.5
"""What the batch services charge, as a share of the usual price."""


class Price(Struct, frozen=True):
    """USD a million tokens, and a `fee` in USD a request.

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
        return (millionths + cached * price.cached + written * price.cache_write) / 1e6 + price.fee

    def worst(self, request: Request) -> float:
        """The most that `request` can cost. Raises `ConfigError` if nothing bounds it."""
        if self.listed:
            refuse_surcharges(request)
        output = most_output(request) if self.output else 0
        prompt = most_prompt(request)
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
    known = [each for each in hours if each.input_mtok is not None and each.output_mtok is not None]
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
    return Price(prompt, rate("output_mtok"), cached, written, rate("requests_kcount") / 1000)
