import math
import pickle
import random

import pytest

from streamflow.datasets.histogram import Histogram


def test_percentiles_are_close_in_bounded_memory_and_merging_loses_nothing():
    generator = random.Random(0)
    values = [generator.lognormvariate(0, 2) for _ in range(50_000)]
    merged = Histogram(values[:777])
    merged.merge(pickle.loads(pickle.dumps(Histogram(values[777:]))))
    assert merged.buckets() == Histogram(values).buckets()
    assert len(merged.buckets()) < 5000
    values.sort()
    for percent, rank in (0, 1), (50, 25_000), (99, 49_500), (99.9, 49_950), (100, 50_000):
        assert merged.percentile(percent) == pytest.approx(values[rank - 1], rel=0.002)


def test_small_integers_are_exact():
    assert Histogram(range(-3, 513)).buckets() == [(n, 1) for n in range(-3, 513)]


def test_nothing_is_made_up():
    assert Histogram().distribution() is None
    with pytest.raises(ValueError, match="no percentile"):
        Histogram().percentile(50)
    with pytest.raises(ValueError, match="cannot hold"):
        Histogram([math.nan])
