import asyncio
import json
from itertools import count
from types import SimpleNamespace

import pytest

from streamflow.bench import run_bench
from streamflow.bench.options import LoadOptions
from streamflow.bench.tables import findings
from streamflow.bench.targets import Sample
from streamflow.bench.verdicts import Objective, highest_met, next_level
from streamflow.errors import ConfigError
from streamflow.llm.errors import ProviderError
from streamflow.llm.messages import AssistantMessage
from streamflow.llm.model import Reply
from streamflow.llm.usage import Usage
from streamflow.testing import ScriptedModel
from tests.bench.support import Slotted
from tests.flow.clock import now, virtual


def verdict(text, samples):
    objective = Objective.parse(text)
    for sample in samples:
        objective.judge(sample)
    found = objective.verdict({})
    return found.value, found.met


def test_a_failure_is_slower_than_any_limit():
    samples = [Sample(ttft_ms=10.0)] * 294 + [Sample(ttft_ms=1.0, error="throttled")] * 6
    assert verdict("ttft_p99=1s", samples) == (None, False)
    assert verdict("ttft_p98=10ms", samples) == (10, True)
    assert verdict("error_rate=2%", samples) == (0.02, True)
    assert verdict("error_rate=0.01", samples) == (0.02, False)


def test_a_wait_in_the_client_counts():
    assert verdict("latency_p50=200ms", [Sample(latency_ms=190.0, send_delay_ms=110.0)] * 5) == (300, False)


def test_too_few_samples_give_no_verdict_unless_more_could_not_save_it():
    quick, slow = [Sample(ttft_ms=10.0)] * 40, [Sample(ttft_ms=2000.0)]
    assert [verdict("ttft_p99=1s", quick + slow * count)[1] for count in range(4)] == [None, None, None, False]
    assert verdict("tpot_p99=50ms", [Sample()] * 999 + [Sample(tpot_ms=1.0)]) == (1, None)


@pytest.mark.parametrize("text", ["ttft=1s", "ttft_p99=500", "speed_p50=1s", "ttft_p0=1s", "error_rate=5"])
def test_an_unclear_objective_is_refused(text):
    with pytest.raises(ConfigError, match="such as ttft_p99=500ms"):
        Objective.parse(text)


def search(capacity, client_limit=1e9, **options):
    plan, done = LoadOptions.parse({"sweep": True, "slo": "ttft_p99=1s", **options}), []
    while level := next_level(plan, done):
        client = SimpleNamespace(limited=level > client_limit)
        met = level <= capacity
        done.append(
            SimpleNamespace(level=level, slo_met=met, overloaded=not met, client=client, complete=True, queue_growth=0)
        )
    assert len(done) < 20
    return highest_met(done)


@pytest.mark.parametrize("capacity", [1, 2, 3, 7, 50, 1000])
@pytest.mark.parametrize("start", [{}, {"concurrency": 64}, {"rate": 5}])
def test_a_sweep_ends_within_a_tenth_of_the_capacity(capacity, start):
    assert capacity / 1.1 <= search(capacity, **start) <= capacity


def test_a_sweep_stops_at_its_ceiling_at_the_clients_limit_and_at_nothing():
    assert search(1e9, max_concurrency=100) == 100
    assert search(1e9, client_limit=100, rate=1) == 128
    assert search(1e9, rate=1000) == 1_000_000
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

    options = {"concurrency": 8, "requests": 29, "warmup": 0, "slo": "latency_p90=100s"}
    report = await run_bench(ScriptedModel(five_at_most), sweep=True, **options)
    assert (report.highest_load, report.passed) == ({"scripted": 5}, True)
    assert [(run.concurrency, run.slo_met) for run in report.runs] == [(4, True), (5, True), (6, False), (8, False)]
    assert report.runs[-1].goodput_per_s == report.runs[-1].requests_per_s


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("slo", ["ttft_p99=500ms", "ttft_p99=100s"])
@virtual
async def test_a_rate_sweep_names_a_load_that_can_be_sustained(jumping_clock, slo, seed):
    report = await run_bench(Slotted(6, 0.206), rate=8, sweep=True, duration=5, slo=slo, seed=seed)
    assert 22 <= report.highest_load["Slotted"] <= 6 / 0.206
    assert all(run.requests >= 299 for run in report.runs if run.slo_met)


@virtual
async def test_a_growing_queue_is_a_miss_though_every_request_was_quick_enough(jumping_clock):
    steady, growing = (await run_bench(Slotted(1, 0.1), rate=[5, 12], slo="ttft_p50=100s")).runs
    assert (steady.queue_growth, steady.slo_met, growing.slo_met) == (0, True, False)
    assert [each.objective for each in growing.slo if not each.met] == ["a steady queue"]
    assert growing.queue_growth == pytest.approx(0.2, abs=0.08)


class Batching:
    """Takes every request at once, and writes more slowly the more it holds. It can finish 20 a second."""

    held = 0

    async def complete(self, request, listen=None):
        self.held += 1
        for _ in range(10):
            listen.chunk(now(), "word", "")
            await asyncio.sleep(0.03 + 0.005 * self.held)
        self.held -= 1
        return Reply(AssistantMessage("live"), usage=Usage(5, 10))


@virtual
async def test_a_growing_batch_is_a_miss_though_no_request_waits(jumping_clock):
    steady, growing = (await run_bench(Batching(), rate=[12, 22], slo="ttft_p99=1ms")).runs
    assert (steady.slo_met, [each.met for each in growing.slo]) == (True, [True, False])


@virtual
async def test_throughput_leaves_out_the_time_that_long_sessions_take_to_fill_a_rate(jumping_clock):
    sessions = {"rate": 2, "arrivals": "constant", "turns": 4, "think_time": 8}
    long, short = [(await run_bench(Slotted(99, 1), duration=each, **sessions)).runs[0] for each in (60, 20)]
    assert long.requests_per_s == pytest.approx(8, rel=0.03)
    assert ["too short" in run.warnings[-1] for run in (long, short)] == [False, True]


@virtual
async def test_a_percentile_is_measured_for_longer_unless_it_is_lost_already(jumping_clock):
    (met,) = (await run_bench(Slotted(1, 1), slo="latency_p90=2s")).runs
    (lost,) = (await run_bench(Slotted(1, 1), slo="latency_p90=0.5s")).runs
    assert (met.requests, met.slo_met, lost.requests, lost.slo_met) == (29, True, 20, False)
    assert any("longer" in warning for warning in met.warnings)


@virtual
async def test_every_turn_of_a_session_counts_toward_a_percentile(jumping_clock):
    (run,) = (await run_bench(Slotted(1, 1), turns=10, slo="latency_p99=2s")).runs
    assert (run.slo_met, run.requests) == (True, pytest.approx(310, abs=10))


@pytest.mark.parametrize(
    "limit",
    [
        {"requests": 40},
        {"requests": 40, "sweep": True},
        {"duration": 5},
        {"duration": 5, "sweep": True, "price": "1,1"},
    ],
    ids=str,
)
@virtual
async def test_a_given_limit_holds_though_it_leaves_no_verdict(jumping_clock, limit):
    model = Slotted(9, 0.1)
    report = await run_bench(model, rate=8, warmup=0, slo="ttft_p99=1s", **limit)
    assert (len(model.requests), report.runs[0].slo_met, report.passed) == (40, None, False)
    assert "it takes 299 requests to judge, and 40 were" in dict(findings(report))["No verdict"]


@virtual
async def test_a_sweep_rises_past_loads_that_are_short_of_a_floor_on_throughput(jumping_clock):
    report = await run_bench(Slotted(8, 1), sweep=True, slo=["requests_per_s=6", "latency_p90=1.1s"])
    assert (report.highest_load, report.runs[0].slo[0].reason) == ({"Slotted": 8}, "at 1")
    assert not (await run_bench(Slotted(8, 1), concurrency=8, slo="output_tokens_per_s>=81")).passed


class Failing(Slotted):
    """One request in ten fails."""

    numbers = count()

    async def complete(self, request, listen=None):
        if not next(self.numbers) % 10:
            raise ProviderError("oops", status=500)
        return await super().complete(request, listen)


@virtual
async def test_the_page_prefers_the_endpoint_that_did_not_fail_and_draws_the_slo(jumping_clock, tmp_path):
    endpoints = {"flaky": {"model": Failing(9, 1)}, "sound": {"model": Slotted(9, 2)}}
    await run_bench(endpoints=endpoints, concurrency=[1, 4], slo="ttft_p75=3s", html=tmp_path / "out.html")
    page = (tmp_path / "out.html").read_text()
    assert all(text in page for text in ("Best: sound", "TTFT p75", "SLO: 3,000 ms", ">4 at once</text>", "% failed<"))


@pytest.mark.parametrize(
    ("kind", "seconds", "options", "regressed"),
    [
        (Slotted, 1.03, {}, set()),
        (Slotted, 0.5, {}, set()),
        (Slotted, 1.2, {}, {"ttft_ms p50", "tpot_ms p50", "latency_ms p50", "requests_per_s", "output_tokens_per_s"}),
        (Slotted, 1.2, {"tolerance": "25%"}, set()),
        (Failing, 1.0, {}, {"error_rate"}),
    ],
)
@virtual
async def test_a_regression_is_a_change_past_the_tolerance(jumping_clock, tmp_path, kind, seconds, options, regressed):
    load, old = {"concurrency": 4, "requests": 200}, tmp_path / "old.json"
    await run_bench(Slotted(4, 1), json=old, **load)
    report = await run_bench(kind(4, seconds), baseline=old, **load, **options)
    assert ({each.figure for each in report.changes if each.regressed}, report.passed) == (regressed, not regressed)
    assert report.changes[0].ci95 == pytest.approx((seconds - 1, seconds - 1), abs=0.01)


@virtual
async def test_five_failures_after_none_in_fifty_are_a_regression(jumping_clock, tmp_path):
    await run_bench(Slotted(1, 1), json=(old := tmp_path / "old.json"), requests=50)
    report = await run_bench(Failing(1, 1), baseline=old, requests=50)
    assert [(each.figure, each.new) for each in report.changes if each.regressed] == [("error_rate", 0.1)]


@virtual
async def test_a_run_too_short_to_compare_does_not_pass_the_gate(jumping_clock, tmp_path):
    load, old = {"concurrency": 4, "requests": 4}, tmp_path / "old.json"
    await run_bench(Slotted(4, 1), json=old, **load)
    report = await run_bench(Slotted(4, 10), baseline=old, **load)
    assert (report.passed, "too few samples" in dict(findings(report))["No verdict"]) == (False, True)


@virtual
async def test_a_sweep_is_compared_by_its_highest_load(jumping_clock, tmp_path):
    options, old = {"sweep": True, "slo": "latency_p90=1.1s"}, tmp_path / "old.json"
    await run_bench(Slotted(8, 1), json=old, **options)
    same, worse = [await run_bench(Slotted(slots, 1), baseline=old, **options) for slots in (8, 5)]
    assert (same.passed, worse.passed, [(each.old, each.new) for each in worse.changes]) == (True, False, [(8, 5)])


async def test_a_baseline_of_other_loads_is_refused_and_one_of_other_work_is_noted(tmp_path):
    await run_bench("mock:echo", json=(old := tmp_path / "old.json"))
    stored = json.loads(old.read_text())
    for name in ("speed", "reconnects", "turns", "server", "queue_growth", "requests_per_s_ci95"):  # not in 0.1.0
        del stored["runs"][0][name]
    old.write_text(json.dumps(stored))
    with pytest.raises(ConfigError, match="1 at once"):
        await run_bench(ScriptedModel([]), baseline=old, rate=1)
    (run,) = (await run_bench("mock:echo", baseline=old, input_tokens=9)).runs
    assert "input_tokens" in run.warnings[-1]
