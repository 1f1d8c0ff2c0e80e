import pickle

from streamflow import ProviderError
from streamflow.errors import MissingExtraError


def test_an_error_survives_pickling():
    error = pickle.loads(pickle.dumps(ProviderError("slow down", code="rate_limit", status=429)))
    assert (type(error), str(error), error.code, error.status) == (ProviderError, "slow down", "rate_limit", 429)


def test_a_missing_extra_names_its_packages():
    assert str(MissingExtraError("Reading Parquet", "parquet")).endswith("pip install pyarrow")
