import pickle

import pytest

from streamflow import ProviderError
from streamflow.errors import MissingExtraError, hide_credentials, mask, mask_secrets, register_secret


def test_data_loses_only_known_secrets_and_a_message_the_credentials_of_any_url_too():
    register_secret("sk-known-secret")
    text = "postgres://app:example@db with sk-known-secret"
    assert mask_secrets(text) == "postgres://app:example@db with ***"
    assert mask(text) == "postgres://***@db with ***"


def test_credentials_among_parameters_are_hidden_from_then_on():
    parameters = {"max_tokens": 5, "stop_token": "</s>", "byok": [{"apiKey": "sk-nested-secret"}]}
    assert hide_credentials(parameters) == parameters | {"byok": [{"apiKey": "***"}]}
    assert str(ProviderError("bad key sk-nested-secret")) == "bad key ***"


def test_an_error_survives_pickling():
    error = pickle.loads(pickle.dumps(ProviderError("slow down", code="rate_limit", status=429)))
    assert (type(error), str(error), error.code, error.status) == (ProviderError, "slow down", "rate_limit", 429)


@pytest.mark.parametrize(
    "escaped", ["sk-y/val+ue=", "sk-y%2Fval%2bue%3D", r"sk-y\/val\u002Bue=", "sk-y&#x2F;val&#43;ue="]
)
def test_a_secret_is_found_however_it_is_escaped(escaped):
    register_secret("sk-y/val+ue=")
    assert mask_secrets(f"<{escaped}>") == "<***>"


@pytest.mark.parametrize("value", ["anything", "not-needed", "Production", "2024-01-01", "gpt-4o-mini"])
def test_a_stand_in_key_or_a_plain_header_does_not_alter_data(value, monkeypatch):
    monkeypatch.setattr("streamflow.errors._secrets", [])
    register_secret(value)
    assert (mask_secrets(value), mask(value)) == (value, "***")
    register_secret(value, certain=True)
    assert mask_secrets(value) == "***"


def test_a_missing_extra_names_its_packages():
    assert str(MissingExtraError("Reading Parquet", "parquet")).endswith("pip install pyarrow")
