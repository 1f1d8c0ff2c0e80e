import math
import random

import pytest

from streamflow.reporting.histogram import Distribution, Histogram, Thinned


def test_percentiles_are_close_in_bounded_memory():
    generator = random.Random(0)
    values = [generator.lognormvariate(0, 2) for _ in range(50_000)]
    histogram = Histogram(values)
    assert len(histogram.buckets()) < 5000
    values.sort()
    for percent, rank in (0, 1), (50, 25_000), (99, 49_500), (99.9, 49_950), (100, 50_000):
        assert histogram.percentile(percent) == pytest.approx(values[rank - 1], rel=0.002)


def test_a_sample_stays_small_and_even_however_its_items_come():
    single, batched = Thinned(), Thinned()
    for start in range(0, 100_000, 125):
        batch = range(start, start + 125)
        batched.add_some(len(batch), batch.__getitem__)
        for item in batch:
            single.add(item)
    assert single.items == batched.items == list(range(0, 100_000, 128))


def test_small_integers_are_exact():
    assert Histogram(range(-3, 513)).buckets() == [(n, 1) for n in range(-3, 513)]


def test_nothing_is_made_up():
    assert Distribution.of(Histogram()) == Distribution(0)
    with pytest.raises(ValueError, match="no percentile"):
        Histogram().percentile(50)
    with pytest.raises(ValueError, match="cannot hold"):
        Histogram([math.nan])
