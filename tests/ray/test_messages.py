"""Ray may write a large message to disk, so none that can be large holds a secret."""

import pickle

import pytest

from streamflow.masking import register_secret

pytestmark = pytest.mark.full


def test_a_parcel_travels_in_pieces_too_small_for_the_object_store():
    from streamflow.jobs.executors.ray.bundle import PipelineBundle

    pieces = (bundle := PipelineBundle(bytes(500_000), {}, ".")).pieces()
    assert max(map(len, pieces)) < 100_000
    assert pickle.loads(b"".join(pieces)) == bundle


def test_an_exception_that_holds_a_secret_travels_without_it():
    from streamflow.jobs.executors.ray.protocol import RemoteError, encode_report

    register_secret(key := "sk-in-an-exception")
    raised = RemoteError.of(ValueError(f"{key} was refused"))
    assert key.encode() not in encode_report(raised)
    assert (type(raised.error()).__name__, str(raised.error())) == ("ValueError", "*** was refused")
