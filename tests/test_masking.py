import re

import pytest

from streamflow import ProviderError, get_model
from streamflow.masking import StreamMask, hide_credentials, mask, mask_json, mask_secrets, register_secret


@pytest.fixture(autouse=True)
def no_secrets_yet(monkeypatch):
    monkeypatch.setattr("streamflow.masking._secrets", [])


def test_data_loses_only_known_secrets_and_a_message_the_credentials_of_any_url_too():
    register_secret("sk-known-secret")
    text = "postgres://app:example@db with sk-known-secret"
    assert mask_secrets(text) == "postgres://app:example@db with ***"
    assert mask(text) == "postgres://***@db with ***"


def test_credentials_among_parameters_are_hidden_from_then_on():
    parameters = {"max_tokens": 5, "stop_token": "</s>", "byok": [{"apiKey": "sk-nested-secret"}]}
    assert hide_credentials(parameters) == parameters | {"byok": [{"apiKey": "***"}]}
    assert str(ProviderError("bad key sk-nested-secret")) == "bad key ***"


@pytest.mark.parametrize(
    "escaped", ["sk-y/val+ue=", "sk-y%2Fval%2bue%3D", r"sk-y\/val\u002Bue=", "sk-y&#x2F;val&#43;ue="]
)
def test_a_secret_is_found_however_it_is_escaped(escaped):
    register_secret("sk-y/val+ue=")
    assert mask_secrets(f"<{escaped}>") == "<***>"


@pytest.mark.parametrize(
    ("name", "value", "in_data"),
    [
        *(("key", value, False) for value in ["anything", "not-needed", "CHANGEME", "2024-01-01", "gpt-4o-mini"]),
        *(("key", value, False) for value in ["sk-no-key-required", "test1234", "sk-xxxxxxxx"]),
        *(("key", value, False) for value in ["sk-dummy-key", "token-abc123", "password123", "YOUR_API_KEY_HERE"]),
        *(("X-Model", value, False) for value in ["llama31instruct70b", "mistral7binstruct03", "qwen25coder32b"]),
        *(("X-Team", value, True) for value in ["k3j5h2l9qwer", "deadbeef12cafe34", "Zx81mQpL0aRt77"]),
        *(("key", value, True) for value in ["hunter2026x", "sk-a8Kd92mQx123", "9f8a7b6c5d4e"]),
        ("SORT_KEY", "created_at", False),
        ("POSTGRES_PASSWORD", "postgres", False),
        ("KEYCLOAK_REALM", "production", False),
        ("X-Model", "meta-llama/Llama-3.1-8B-Instruct", False),
        ("X-App", "OpenRouter", False),
        ("POSTGRES_PASSWORD", "correct-horse", True),
        ("API_TOKEN", "qwhzkvbnrtplmxcd", True),
        ("X-Api-Key", "a-long-phrase-for-our-server", True),
        ("X-Team", "550e8400-e29b-41d4-a716-44665544000a", True),
    ],
)
def test_a_message_loses_every_secret_and_data_only_what_is_not_ordinary(name, value, in_data):
    register_secret(value, name)
    register_secret(value, "X-Also")
    assert (mask_secrets(value), mask(value)) == ("***" if in_data else value, "***")


def test_the_settings_of_a_model_do_not_alter_data():
    headers = {"X-Project": "customer-support-dataset"}
    get_model("m", base_url="http://127.0.0.1:1/v1?team=OpenRouter", api_key="sk-local", headers=headers)
    hide_credentials({"metadata": {"key": "category"}})
    text = "a task-local category of OpenRouter's customer-support-dataset"
    assert mask_secrets(f"{text} sk-local") == f"{text} ***"


def test_json_loses_a_secret_wherever_it_stands_and_stays_json():
    register_secret("n0t/4f9a8c7e11d2")
    clean = b'{"a": "4f9a8c7e11d2\\n0t/4f9a8c7e11d2"}'
    assert mask_json(clean) is clean
    leaky = b'{"n0t/4f9a8c7e11d2":["x n0t\\/4f9a8c7e11d2 \xc3\xa9",1.5,null]}'
    assert mask_json(leaky) == '{"***":["x *** é",1.5,null]}'.encode()


@pytest.mark.parametrize("size", range(1, 12))
def test_a_stream_shows_no_more_than_the_first_letters_of_a_secret_that_is_split(size):
    register_secret("sk-9f8a7b6c5d4e")

    def streamed(text):
        masker = StreamMask()
        return "".join(masker.feed(text[at : at + size]) for at in range(0, len(text), size)) + masker.flush()

    assert re.fullmatch(r"a (s|sk|sk-)?\*\*\*, (s|sk|sk-)?\*\*\*!", streamed("a sk-9f8a7b6c5d4e, sk-9f8a7b6c5d4e!"))
    assert streamed(innocent := "tasks sk-9 sk-9f8a7 and sk-9f") == innocent
