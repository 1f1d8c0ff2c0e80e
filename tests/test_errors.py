import pickle

from streamflow import ProviderError
from streamflow.errors import hide_credentials, mask, mask_secrets, register_secret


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
