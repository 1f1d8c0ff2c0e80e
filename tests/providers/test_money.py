import asyncio
import json
import subprocess
import sys
from datetime import UTC, datetime
from decimal import Decimal

import pytest

from streamflow.errors import ConfigError, Disposition
from streamflow.flow import CancelToken
from streamflow.jobs.budget import BudgetAccount, Spend
from streamflow.llm.errors import BudgetError, ProviderError
from streamflow.llm.messages import AssistantMessage, ImagePart, ImageURL, Opaque, UserMessage
from streamflow.llm.model import ProviderTool, Reply, Request
from streamflow.llm.usage import Meter, Usage, current_meter
from streamflow.providers.base import Endpoint
from streamflow.providers.factory import get_model
from streamflow.providers.prices import Price
from streamflow.wire.chat import ChatCodec
from streamflow.wire.codec import Dialect
from tests.flow.clock import virtual
from tests.providers.raw_server import http, raw_server
from tests.providers.simulated import USAGE, Account, Server, ask, no_connection, row, server_error, stacked, throttled

PRICE = (1e6, 2e6)  # a dollar a token in, two out
COST = 10 + 2 * 20


class WebSearch(ProviderTool, frozen=True):
    pass


class Answers(Endpoint):
    name = "answers"

    def __init__(self, usage, **attributes):
        vars(self).update(attributes, usage=usage)

    async def complete(self, request, listen=None):
        return Reply(AssistantMessage("hello"), usage=self.usage)


def fails_once(error):
    errors = [error]
    return Server(fault=lambda prompt: errors.pop() if errors else None)


@pytest.mark.parametrize(
    ("usage", "price", "cost"),
    [(Usage(10, 20, cost_usd=0.5), PRICE, 0.5), (USAGE, PRICE, COST), (USAGE, None, None), (Usage(10), PRICE, None)],
)
async def test_cost_is_the_provider_s_or_else_by_the_given_price_or_else_unknown(usage, price, cost):
    assert (await stacked(Answers(usage), price=price).generate("hi")).usage.cost_usd == cost


@pytest.mark.parametrize("price", ["1", "1,2,3", "a,b", "-1,2", "1,inf", "nan,1"])
def test_a_bad_price_is_refused_with_the_right_form(price):
    with pytest.raises(ConfigError, match="IN,OUT"):
        stacked(Server(), price=price)


@pytest.mark.parametrize(
    ("name", "provider"),
    [
        ("openai:gpt-4o-mini", "openai"),
        ("anthropic:claude-sonnet-4-5", "anthropic"),
        ("gemini:gemini-2.5-pro", "google"),
        ("openrouter:openai/gpt-4o-mini", "openrouter"),
        ("vercel:openai/gpt-4o-mini", "openai"),
    ],
)
@pytest.mark.parametrize("prompt", [5000, 200_000, 200_001])
def test_list_prices_agree_with_the_library_for_cached_tokens_and_every_tier(name, provider, prompt):
    import genai_prices

    usage = genai_prices.Usage(input_tokens=prompt, output_tokens=70, cache_read_tokens=900, cache_write_tokens=300)
    model = name.partition("/" if name.startswith("vercel") else ":")[2]
    expected = float(genai_prices.calc_price(usage, model, provider_id=provider).total_price)
    used = Usage(prompt, 70, cached_tokens=900, cache_write_tokens=300)
    assert get_model(name).price.cost(used) == pytest.approx(expected)


async def test_a_listed_model_s_replies_are_priced():
    model = stacked(Answers(USAGE, url="https://api.openai.com/v1", codec=ChatCodec("gpt-4o-mini", Dialect())))
    assert (await model.generate("hi")).usage.cost_usd == model.price.cost(USAGE) > 0
    assert model.context_window == 128_000
    assert stacked(*model.endpoints, context_window=99).context_window == 99


def test_a_model_on_the_user_s_own_server_gets_no_vendor_s_price():
    model = get_model("openai:gpt-4o-mini", base_url="https://llm.example.com/v1")
    assert (model.price, model.context_window) == (None, None)


def test_the_price_list_is_not_imported_for_models_that_cannot_be_in_it():
    script = """
import asyncio, sys
from streamflow.providers.factory import get_model
asyncio.run(get_model("mock:m").generate("hi"))
sys.exit(get_model("openai:gpt-4o", base_url="http://localhost:1/v1").price or "genai_prices" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@virtual
async def test_failed_attempts_are_metered_too():
    meter = Meter(account := Account())
    current_meter.set(meter)
    await stacked(fails_once(server_error(usage=Usage(10, 5, 15))), price=PRICE).generate("hi")
    assert meter.usage == account.usage == Usage(20, 25, 45, cost_usd=20 + COST)


@virtual
async def test_a_user_s_model_that_wraps_another_is_metered_once():
    class Wrapper:
        async def complete(self, request, listen=None):
            return await stacked(Server(), price=PRICE).generate("hi")

    async with get_model(Wrapper()) as model:
        await row(model, ask(), account := Account())
    assert account.usage.cost_usd == COST


@pytest.mark.parametrize(
    ("error", "free"),
    [
        (throttled(), True),
        (no_connection(), True),
        (server_error(), True),
        (server_error(status=504), False),
        (server_error(status=None, code="timeout"), False),
        (server_error(status=200, usage=Usage(10, 1, 11)), False),
    ],
)
@virtual
async def test_a_refusal_costs_nothing_and_an_unknown_fate_its_whole_reservation(error, free):
    account, request = Account(remaining=1000.0), ask(max_tokens=100)
    async with stacked(fails_once(error), price=PRICE) as model:
        await row(model, request, account)
    worst = model.price.worst(request)
    assert worst >= 2 + 2 * 100
    first, *_test_requests, last = account.settled
    assert (first, last[1]) == ((worst, 0 if free else worst), COST)


@virtual
async def test_a_cancelled_attempt_and_one_that_reports_no_usage_cost_their_reservations():
    account = Account(remaining=1000.0)
    async with stacked(Server(5), price=PRICE) as slow, stacked(Answers(None), price=PRICE) as silent:
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(1):
                await row(slow, ask(max_tokens=100), account)
        await row(silent, ask(max_tokens=100), account)
    assert [spent == reserved for reserved, spent in account.settled] == [True, True]


@virtual
async def test_a_test_request_is_paid_from_the_budget_but_not_by_the_row():
    meter = Meter(account := Account(remaining=1000.0))
    current_meter.set(meter)
    server = Server(fault=lambda prompt: server_error() if prompt == "hi" else None)
    with pytest.raises(ProviderError):
        await stacked(server, price=PRICE, max_retries=0).generate("hi", max_tokens=1)
    assert (meter.usage, account.usage.cost_usd, account.remaining) == (None, COST, 1000 - COST)


@pytest.mark.parametrize(
    ("price", "request_", "error", "advice"),
    [
        (None, ask(max_tokens=1), ConfigError, "--price"),
        (PRICE, ask(), ConfigError, "--max-tokens"),
        (PRICE, Request([], (ProviderTool({}),), parameters={"max_tokens": 1}), ConfigError, "vendor's own tool"),
        (PRICE, Request([], (WebSearch({}),), parameters={"max_tokens": 1}), ConfigError, "vendor's own tool"),
        (PRICE, ask(max_tokens=10, n=5), BudgetError, "used up"),
        (PRICE, ask(max_tokens=10, best_of=5), BudgetError, "used up"),
        (PRICE, ask(max_tokens=1, max_completion_tokens=50), BudgetError, "used up"),
        (PRICE, ask(max_tokens=1, system="x" * 100), BudgetError, "used up"),
        (PRICE, ask(max_output_tokens=1), ConfigError, "--max-tokens"),
        (PRICE, ask(max_tokens=1, web_search_options={}), ConfigError, "web_search_options"),
        (PRICE, ask(max_tokens=1, tools=[{"type": "web_search"}]), ConfigError, "tools"),
    ],
)
@virtual
async def test_what_the_budget_cannot_cover_is_never_sent(price, request_, error, advice):
    server = Server()
    async with stacked(server, price=price) as model:
        with pytest.raises(error, match=advice) as raised:
            await row(model, request_, Account(remaining=100.0))
    assert raised.value.disposition is Disposition.STOP_JOB and not server.arrivals


def test_a_free_model_needs_no_cap():
    assert Price.parse("0,0").worst(ask()) == 0


@pytest.mark.parametrize(
    "parameter",
    [
        {"service_tier": "priority"},
        {"speed": "fast"},
        {"modalities": ["text", "audio"]},
        {"cache_control": {"type": "ephemeral", "ttl": "1h"}},
    ],
)
def test_a_parameter_that_raises_the_price_needs_a_price_to_be_given(parameter):
    request = ask(max_tokens=10, **parameter)
    with pytest.raises(ConfigError, match=f"{next(iter(parameter))}.*--price"):
        get_model("openai:gpt-4o-mini").price.worst(request)
    assert get_model("openai:gpt-4o-mini", price=PRICE).price.worst(request) > 20
    assert get_model("openai:gpt-4o-mini").price.worst(ask(max_tokens=10, service_tier="flex")) > 0


def test_a_reservation_covers_the_dearest_image():
    request = Request([UserMessage((ImagePart(ImageURL("data:image/png;base64,")),))], parameters={"max_tokens": 1})
    price = get_model("openai:gpt-4o-mini").price
    assert price.worst(request) >= price.cost(Usage(2833 + 8 * 5667, 1))


def test_a_reservation_covers_encrypted_reasoning_that_is_sent_back():
    earlier = AssistantMessage("Yes.", opaque=Opaque("responses", [{"encrypted_content": "x" * 9000}]))
    assert Price.parse(PRICE).worst(Request([earlier], parameters={"max_tokens": 1})) > 9000


def test_a_price_that_changes_with_the_hour_is_taken_at_its_highest(monkeypatch):
    from genai_prices.types import ModelInfo, ModelPrice

    dear_hour = (datetime.now(UTC).hour + 12) % 24

    def price_at(model, at):
        return ModelPrice(input_mtok=Decimal(1), output_mtok=Decimal(4 if at.hour == dear_hour else 2))

    monkeypatch.setattr(ModelInfo, "get_prices", price_at)
    assert get_model("deepseek:deepseek-chat").price.output == 4


@virtual
async def test_a_provider_that_charges_more_than_was_reserved_cannot_pass_the_budget_with_later_requests():
    account = Account(remaining=1000.0)
    async with stacked(Answers(Usage(10, 1, cost_usd=300.0)), price=PRICE) as model:
        with pytest.raises(BudgetError):
            while True:
                await row(model, ask(max_tokens=1), account)
    assert account.remaining == 100


async def test_under_a_budget_openrouter_may_use_only_providers_that_the_reservation_covers():
    refusal = http({"error": {"message": "No endpoints found that satisfy the max price for this request"}}, 404)
    request, account = ask(max_tokens=100, provider={"zdr": True}), Account(remaining=1.0)
    async with (
        raw_server(refusal) as server,
        get_model("openrouter:a/b", base_url=server.url, price=(0.5, 3), provider_sort="latency") as model,
    ):
        for each in (account, Account()):
            with pytest.raises(ProviderError, match="--price"):
                await row(model, request, each)
    capped, free = (json.loads(sent.body)["provider"] for sent in server.requests)
    assert free == {"sort": "latency", "zdr": True}
    assert capped == free | {"max_price": {"prompt": "1.000000", "completion": "6.000000"}}
    assert account.settled == [(Price.parse((1, 6)).worst(request), 0)]


@virtual
async def test_a_provider_that_bills_past_the_cap_is_found_out_before_many_requests_are_in_flight():
    account = BudgetAccount(1000.0, Spend(), stall_timeout=600, draining=CancelToken(), concurrency=100)
    async with stacked(server := Server(), price=PRICE) as model:
        assert model.price.worst(ask(max_tokens=1)) < COST / 4
        await asyncio.gather(*(row(model, ask(max_tokens=1), account) for _ in range(100)), return_exceptions=True)
    assert (account.remaining, server.answered) == (0, 1000 / COST)


@virtual
async def test_an_ample_budget_holds_no_request_back():
    account = Account(remaining=1e6)
    async with stacked(server := Server(), price=PRICE) as model:
        await asyncio.gather(*(row(model, ask(max_tokens=100), account) for _ in range(100)))
    assert server.peak == 100


def test_more_cached_tokens_than_prompt_tokens_do_not_lower_the_cost():
    assert Price(1e6, 0, 1e5, 1e6).cost(Usage(10, 0, cached_tokens=100)) == 10


@virtual
async def test_a_row_that_waits_for_the_first_bill_is_not_sent_once_the_job_drains():
    account = Account(remaining=1000.0, draining=CancelToken.after(1))
    async with stacked(server := Server(5), price=PRICE) as model:
        rows = (row(model, ask(max_tokens=100), account) for _ in range(2))
        first, second = await asyncio.gather(*rows, return_exceptions=True)
    assert (first.text, second.code, server.answered) == ("hi", "aborted", 1)
