import pytest

from streamflow.errors import ConfigError
from streamflow.llm.model import ProviderTool, Request
from tests.providers.raw_server import endpoint

SEARCH = (ProviderTool({"type": "web_search"}),)


def gateway(request, **options):
    body = endpoint("vercel:anthropic/claude-x", **options).preview(request)["body"]
    assert "cache_control" not in str(body)
    return body.get("providerOptions", {}).get("gateway")


def own(**fields):
    return {"providerOptions": {"gateway": fields}}


def test_openrouter_routing_yields_to_the_users_parameters():
    model = endpoint("openrouter:a/b", provider_order=["x", "y"], provider_only="x", provider_sort="price")
    request = Request([], parameters={"provider": {"sort": "latency", "zdr": True}})
    assert model.preview(request)["body"]["provider"] == {
        "order": ["x", "y"],
        "only": ["x"],
        "sort": "latency",
        "zdr": True,
    }
    assert request.parameters == {"provider": {"sort": "latency", "zdr": True}}
    assert model.routing == {"provider_order": ("x", "y"), "provider_only": "x", "provider_sort": "price"}


def test_pinning_yields_to_only_and_order():
    assert gateway(Request([])) is None
    assert gateway(Request([]), pin_provider="bedrock") == {"only": ["bedrock"]}
    assert gateway(Request([]), pin_provider="bedrock", provider_order="vertex") == {"order": ["vertex"]}
    assert gateway(Request([], parameters=own(only=["vertex"])), pin_provider="bedrock") == {"only": ["vertex"]}


def test_a_vendors_own_tool_pins_that_vendor():
    parameters = own(user="u")
    assert gateway(Request([], SEARCH, parameters=parameters)) == {"user": "u", "only": ["anthropic"]}
    assert parameters == own(user="u")
    assert gateway(Request([], SEARCH, parameters=own(order=["vertex"]))) == {"order": ["vertex"]}


@pytest.mark.parametrize("api", ["chat", "messages"])
def test_the_gateway_caches_what_will_be_reused(api):
    assert gateway(Request([], SEARCH, will_continue=True), api=api)["caching"] == "auto"
    assert gateway(Request([], will_continue=True), api=api, cache=False) is None
    assert gateway(Request([], parameters=own(caching=None), will_continue=True), api=api) == {"caching": None}


@pytest.mark.parametrize("options", [{"provider_sort": "price"}, {"pin_provider": "x"}, {"ephemeral_key": True}])
def test_a_gateways_option_is_refused_elsewhere(options):
    with pytest.raises(ConfigError, match="works only with"):
        endpoint("openai:m", **options)
