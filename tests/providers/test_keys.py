"""Where keys go, and where they never do. Nothing here is sent anywhere but to a server that the test starts."""

import os
import pickle
import traceback

import pytest

from streamflow.errors import ConfigError
from streamflow.llm.errors import ProviderError
from streamflow.llm.model import Request
from streamflow.masking import mask
from streamflow.providers.factory import VENDORS, endpoints, get_model
from streamflow.providers.options import ModelOptions
from tests.providers.raw_server import endpoint, http, raw_server
from tests.wire.frames import ASK, completion

BOTH_FORMATS = http({"choices": [{"message": {"content": "ok"}}], "content": [{"type": "text", "text": "ok"}]})
USUAL = {
    "openai": ("OPENAI_API_KEY", "https://api.openai.com/v1/chat/completions"),
    "anthropic": ("ANTHROPIC_API_KEY", "https://api.anthropic.com/v1/messages"),
    "openrouter": ("OPENROUTER_API_KEY", "https://openrouter.ai/api/v1/chat/completions"),
    "vercel": ("AI_GATEWAY_API_KEY", "https://ai-gateway.vercel.sh/v1/chat/completions"),
    "azure": ("AZURE_OPENAI_API_KEY", "https://resource.example/openai/v1/chat/completions"),
    "gemini": ("GEMINI_API_KEY", "https://generativelanguage.googleapis.com/v1beta/openai/chat/completions"),
    "deepseek": ("DEEPSEEK_API_KEY", "https://api.deepseek.com/v1/chat/completions"),
    "mistral": ("MISTRAL_API_KEY", "https://api.mistral.ai/v1/chat/completions"),
    "groq": ("GROQ_API_KEY", "https://api.groq.com/openai/v1/chat/completions"),
}


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith(("_API_KEY", "_PROXY")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://resource.example/")


@pytest.mark.parametrize("prefix", USUAL)
async def test_a_prefix_needs_only_its_usual_variable(prefix, monkeypatch):
    variable, url = USUAL[prefix]
    model = endpoint(f"{prefix}:m")
    assert model.preview(ASK)["url"] == url
    with pytest.raises(ConfigError, match=variable):
        await model.__aenter__()
    monkeypatch.setenv(variable, "sk-usual-0123\n")
    assert b"sk-usual" not in pickle.dumps(model)
    async with model:
        assert await model.key() == "sk-usual-0123"


@pytest.mark.parametrize("prefix", ["ollama", "vllm", "llamacpp"])
async def test_local_servers_need_no_key(prefix):
    async with endpoint(f"{prefix}:m") as model:
        assert await model.key() is None


@pytest.mark.parametrize("prefix", VENDORS)
async def test_an_overridden_url_gets_a_key_only_when_told(prefix, monkeypatch):
    monkeypatch.setenv(VENDORS[prefix].key_env or "UNUSED", "sk-usual-0123")
    monkeypatch.setenv("MINE", "sk-mine-0123")
    async with raw_server(BOTH_FORMATS) as server:
        await endpoint(f"{prefix}:m", base_url=server.url).generate("hi")
        await endpoint(f"{prefix}:m", base_url=server.url, api_key_env="MINE").generate("hi")
    unasked, asked = ({k: v for k, v in r.headers.items() if "sk-" in v} for r in server.requests)
    header = {"anthropic": "x-api-key", "azure": "api-key"}.get(prefix)
    assert unasked == {}
    assert asked == ({header: "sk-mine-0123"} if header else {"authorization": "Bearer sk-mine-0123"})


async def test_a_refusal_with_no_key_sent_says_how_to_send_one():
    async with raw_server(http({}, 401)) as server:
        with pytest.raises(ProviderError, match="--api-key-env"):
            await endpoint("openai:m", base_url=server.url).generate("hi")


async def test_an_ordinary_header_s_value_stays_in_an_answer_and_a_credential_does_not():
    headers = {"X-Model": "gpt-4o-mini", "X-Api-Key": "7f3kq9zm2x8w4bv6"}
    echo = http(completion(content=" ".join(headers.values())))
    async with raw_server(echo) as server, endpoint(base_url=server.url, headers=headers) as model:
        assert (await model.complete(ASK)).text == "gpt-4o-mini ***"


async def test_no_secret_is_shown_even_when_the_server_repeats_it():
    async def repeat(request):
        return http({"error": {"message": f"{request.target} {request.headers} token hush-header"}}, 400)

    async with raw_server(repeat) as server:
        url = server.url.replace("//", "//me:hush-password@") + "?api-version=1&code=hush-query"
        model = endpoint("azure:m", base_url=url, api_key="hush-api-key", headers={"X-Team": "Bearer hush-header"})
        with pytest.raises(ProviderError) as caught:
            await model.generate("hi")
    [request] = server.requests
    assert request.target == "/v1/chat/completions?api-version=1&code=hush-query"
    assert (request.headers["x-team"], request.headers["authorization"]) == (
        "Bearer hush-header",
        "Basic bWU6aHVzaC1wYXNzd29yZA==",
    )
    preview = model.preview(Request([], parameters={"byok": {"api_key": "hush-parameter"}}))
    shown = f"{traceback.format_exception(caught.value)} {model.url} {model.credentials} {preview}"
    assert "hush" not in shown
    assert "bWU6" not in shown


def test_the_values_of_headers_that_are_public_stay_ordinary_text():
    endpoint("openrouter:a/b", headers={"X-Title": "translation", "Accept": "application/json", "X-Team": "hush-team"})
    assert mask("a translation in application/json for hush-team") == "a translation in application/json for ***"


async def test_proxy_variables_are_honoured(monkeypatch):
    async with raw_server() as proxy, raw_server() as server:
        monkeypatch.setenv("HTTP_PROXY", proxy.origin.replace("//", "//me:pw@"))
        await endpoint(base_url=server.url).generate("hi")
        assert ([r.target for r in proxy.requests], server.requests) == ([f"{server.url}/chat/completions"], [])
        assert proxy.requests[0].headers["proxy-authorization"] == "Basic bWU6cHc="
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        await endpoint(base_url=server.url).generate("hi")
        assert (len(proxy.requests), len(server.requests)) == (1, 1)


@pytest.mark.parametrize(
    ("urls", "variables", "pairs"), [("ab", "X", "aX bX"), ("a", "XY", "aX aY"), ("ab", "XY", "aX bY")]
)
def test_urls_and_keys_pair_up(urls, variables, pairs):
    options = ModelOptions(base_url=tuple(f"http://{url}" for url in urls), api_key_env=tuple(variables))
    assert [model.url[-1] + model.credentials.key_env for model in endpoints("m", options)] == pairs.split()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"base_url": "me:hush-typo@localhost:8000"}, "should look like"),
        ({"base_url": "http://localhost:port/v1"}, "should look like"),
        ({"api_key_env": "sk-hush-0123456789"}, "name of a variable"),
        ({"api_key_env": "gsk_hush0123456789AbCdEfGhIjKl"}, "name of a variable"),
        ({"api_key_env": "A", "api_key": "hush-hush"}, "not both"),
        ({"base_url": ("http://a", "http://b"), "api_key_env": ("A", "B", "C")}, "not 3"),
        ({"headers": {"X": "hush\r\nHost: b"}}, "line break"),
        ({"headers": {"X: hush": ""}}, "NAME=VALUE"),
    ],
)
def test_a_mistake_is_named_without_its_secret(options, words):
    with pytest.raises(ConfigError, match=words) as caught:
        endpoint("openai:m", **options)
    assert "hush" not in str(caught.value)


def test_identity_is_the_name_and_routing_but_not_the_url_key_or_limits():
    here = get_model("m", base_url="http://a/v1", api_key="sk-first-secret", rpm=5)
    assert here.identity == get_model("m", base_url=("http://b/v1", "http://c/v1")).identity == {"name": "m"}
    assert get_model("openrouter:m", provider_sort="price", text_tools=True, api="chat").identity == {
        "name": "openrouter:m",
        "routing": {"provider_sort": "price", "text_tools": True},
        "parameters": {"api": "chat"},
    }


async def test_an_open_model_is_pickled_closed():
    async with get_model("m", base_url="http://localhost:1/v1") as model:
        copy = pickle.loads(pickle.dumps(model))
    assert not copy.is_open
    assert not copy.limiters
    assert not copy.endpoints[0].is_open
