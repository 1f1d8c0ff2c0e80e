import asyncio
from types import SimpleNamespace

import pytest

from streamflow.bench import run_bench
from streamflow.bench.options import LoadOptions
from streamflow.bench.slo import Objective
from streamflow.bench.sweep import highest_met, next_level
from streamflow.bench.timing import Sample
from streamflow.errors import ConfigError
from streamflow.llm.errors import ProviderError
from streamflow.testing import ScriptedModel


def verdict(text, samples):
    objective = Objective.parse(text)
    for sample in samples:
        objective.judge(sample)
    found = objective.verdict()
    return found.value, found.met


def test_a_failure_is_slower_than_any_limit():
    samples = [Sample(ttft_ms=10.0)] * 98 + [Sample(ttft_ms=1.0, error="throttled")] * 2
    assert verdict("ttft_p99=1s", samples) == (None, False)
    assert verdict("ttft_p98=10ms", samples) == (10, True)
    assert verdict("error_rate=2%", samples) == (0.02, True)
    assert verdict("error_rate=0.01", samples) == (0.02, False)


def test_a_wait_in_the_client_counts():
    assert verdict("latency_p50=200ms", [Sample(latency_ms=190.0, send_delay_ms=110.0)]) == (300, False)


def test_an_objective_with_nothing_to_judge_is_missed():
    assert verdict("tpot_p99.9=50ms", [Sample()]) == (None, False)


@pytest.mark.parametrize("text", ["ttft=1s", "ttft_p99=500", "speed_p50=1s", "ttft_p0=1s", "error_rate=5"])
def test_an_unclear_objective_is_refused(text):
    with pytest.raises(ConfigError, match="such as ttft_p99=500ms"):
        Objective.parse(text)


def search(capacity, client_limit=1e9, **options):
    plan, done = LoadOptions.parse({"sweep": True, "slo": "ttft_p99=1s", **options}), []
    while level := next_level(plan, done):
        client = SimpleNamespace(limited=level > client_limit)
        done.append(SimpleNamespace(level=level, slo_met=level <= capacity, client=client, complete=True))
    assert len(done) < 20
    return highest_met(done)


@pytest.mark.parametrize("capacity", [1, 2, 3, 7, 50, 1000])
@pytest.mark.parametrize("start", [{}, {"concurrency": 64}, {"rate": 5}])
def test_a_sweep_ends_within_a_tenth_of_the_capacity(capacity, start):
    assert capacity / 1.1 <= search(capacity, **start) <= capacity


def test_a_sweep_stops_at_its_ceiling_at_the_clients_limit_and_at_nothing():
    assert search(1e9, max_concurrency=100) == 100
    assert search(1e9, client_limit=100, rate=1) == 128
    assert search(0) is search(0, rate=8) is None


async def test_a_sweep_finds_where_a_server_starts_refusing():
    active = 0

    async def five_at_most(request):
        nonlocal active
        if active == 5:
            return ProviderError("busy", status=429)
        active += 1
        for _ in range(50):
            await asyncio.sleep(0)
        active -= 1
        return "two words"

    options = {"concurrency": 8, "requests": 24, "warmup": 0, "slo": "latency_p99=100s"}
    report = await run_bench(ScriptedModel(five_at_most), sweep=True, **options)
    assert (report.highest_load, report.passed) == ({"scripted": 5}, True)
    assert [(run.concurrency, run.slo_met) for run in report.runs] == [(4, True), (5, True), (6, False), (8, False)]
    assert report.runs[-1].goodput_per_s == report.runs[-1].requests_per_s
