import asyncio
import math
import random
import resource
from datetime import UTC, datetime, timedelta

import pytest

from streamflow.llm.model import Load
from streamflow.providers.factory import get_model
from streamflow.providers.pacing.rate_limit import RateLimitHeaders
from streamflow.server.mock.conditions import RunningBatch
from tests.flow.clock import now, virtual
from tests.providers.simulated import (
    Bucket,
    FixedWindow,
    Server,
    ask,
    job,
    no_connection,
    server_error,
    stacked,
    throttled,
)


def refused_share(server):
    return server.errors / len(server.arrivals)


@pytest.mark.parametrize("retry_after", [False, True])
@pytest.mark.parametrize(("rate", "rows"), [(100, 1500), (5, 300)])
@virtual
async def test_an_unannounced_limit_is_reached_with_few_refusals(rate, rows, retry_after):
    server = Server(0.05, limit=Bucket(rate, retry_after=retry_after))
    assert await job(stacked(server, max_retries=0), rows) == []
    assert rows / now() > 0.95 * rate and refused_share(server) < 0.1


@pytest.mark.parametrize(("rate", "burst"), [(0.25, 15), (1, 1)])
@virtual
async def test_a_very_low_limit_is_not_hammered(rate, burst):
    server = Server(0.2, limit=Bucket(rate, burst))
    await job(stacked(server), 80)
    assert now() < 1.5 * 80 / rate and server.errors < 100


@pytest.mark.parametrize(("rate", "rows", "retry_after"), [(20, 400, False), (100, 1500, False), (20, 1200, True)])
@virtual
async def test_a_limit_that_allows_no_burst_is_reached_with_few_refusals(rate, rows, retry_after):
    server = Server(0.2, limit=Bucket(rate, 1, retry_after=retry_after))
    await job(stacked(server), rows)
    assert rows / now() > 0.9 * rate and refused_share(server) < 0.1


@pytest.mark.parametrize(("held_up", "share"), [(0, 0.96), (0.05, 0.92)])
@virtual
async def test_a_limit_that_allows_no_burst_is_nearly_reached_though_some_requests_are_held_up(held_up, share):
    class Distant(Server):
        async def complete(self, request, listen=None):
            await asyncio.sleep(self.random.expovariate(250) if self.random.random() < held_up else 0)
            return await super().complete(request, listen)

    server = Distant(0.05, limit=Bucket(20, 1))
    await job(stacked(server), 1000)
    assert 1000 / now() > share * 20 and refused_share(server) < 0.08


@virtual
async def test_a_server_that_stalls_and_so_gets_requests_together_is_not_taken_for_a_lower_limit():
    class Stalling(Server):
        async def complete(self, request, listen=None):
            await asyncio.sleep(max(0, 0.14 - (now() + 2) % 5))
            return await super().complete(request, listen)

    server = Stalling(0.05, limit=Bucket(20, 1))
    await job(stacked(server), 1000)
    assert 1000 / now() > 0.92 * 20 and refused_share(server) < 0.1


@pytest.mark.parametrize(("rate", "seconds"), [(10, 20 + 2400 / 10), (40, 20 + 2400 / 25)])
@virtual
async def test_the_pace_follows_a_limit_with_no_burst_that_changes(rate, seconds):
    before, after = Bucket(20, 1), Bucket(rate, 1)
    server = Server(0.05, limit=lambda: before() if now() < 20 else after())
    await job(stacked(server), 2600)
    assert now() < seconds and refused_share(server) < 0.1


@pytest.mark.parametrize(("number", "retry_after"), [(1, None), (20, 1), (100, None)])
@virtual
async def test_a_stray_refusal_does_not_slow_the_job(number, retry_after):
    await job(stacked(Server(0.5, slots=50)), 600)
    undisturbed = now()
    server = Server(0.5, slots=50, fault=lambda _: throttled(retry_after) if len(server.arrivals) == number else None)
    await job(stacked(server), 600)
    assert server.errors == 1 and now() - undisturbed < 1.1 * undisturbed


@pytest.mark.parametrize("seed", range(3))
@virtual
async def test_refusals_that_arrive_out_of_order_do_not_upset_the_estimate(seed):
    server = Server(0.001, limit=Bucket(100), seed=seed)
    server.refusal_delay = lambda: server.random.uniform(0, 0.2)
    await job(stacked(server), 600)
    assert now() < 6.5


@virtual
async def test_a_limit_that_starts_afresh_each_minute_is_used_every_minute():
    server = Server(1, limit=FixedWindow(100, 60, retry_after=True))
    await job(stacked(server), 500)
    assert now() < 6 * 60 and refused_share(server) < 0.2


@virtual
async def test_the_pace_follows_a_limit_that_is_lifted():
    bucket = Bucket(5)
    await job(stacked(Server(0.05, limit=lambda: bucket() if now() < 5 else None)), 600)
    assert now() < 30


@virtual
async def test_refusals_that_have_nothing_to_do_with_the_pace_do_not_bring_it_down():
    chance = random.Random(0)
    await job(stacked(Server(0.5, slots=20, fault=lambda _: throttled() if chance.random() < 0.2 else None)), 1500)
    assert now() < 2 * 1500 / 40


@virtual
async def test_a_limit_announced_in_headers_is_kept_without_a_refusal():
    server = Server(0.05, limit=Bucket(50, announce=True))
    await job(stacked(server), 500)
    assert server.errors == 0 and now() < 10


@pytest.mark.parametrize(
    ("name", "reset"),
    [
        ("x-ratelimit-{}-tokens", lambda: "0m30.0s"),
        ("x-ratelimit-{}-tokens", lambda: "30000ms"),
        ("x-ratelimit-{}-tokens", lambda: "30"),
        ("anthropic-ratelimit-tokens-{}", lambda: f"{datetime.now(UTC) + timedelta(0, 30):%Y-%m-%dT%H:%M:%SZ}"),
    ],
)
def test_headers_say_when_more_may_be_sent(name, reset):
    allowance = RateLimitHeaders("tokens")
    allowance.read(
        {name.format("limit"): "6000", name.format("remaining"): "3000", name.format("reset"): reset()}, 0, 0
    )
    assert allowance.ready_at(2000) < 0 and allowance.ready_at(4000) == pytest.approx(10, abs=0.1)


@pytest.mark.parametrize("values", [("-1", "-1", "0"), ("10", "0", "soon"), ("nan", "0", "1s"), ("10", "0", "T")])
def test_headers_that_make_no_sense_are_ignored(values):
    allowance = RateLimitHeaders("requests")
    names = (f"x-ratelimit-{part}-requests" for part in ("limit", "remaining", "reset"))
    allowance.read(dict(zip(names, values, strict=True)), 0, 0)
    assert not allowance.known and allowance.ready_at(1e9) < 0


@virtual
async def test_rpm_spaces_requests_evenly():
    server = Server(0)
    await job(stacked(server, rpm=120), 5)
    assert server.arrivals == pytest.approx([0, 0.5, 1, 1.5, 2], abs=0.01)


@virtual
async def test_tpm_is_charged_what_each_request_really_used():
    await job(stacked(Server(0.1), tpm=30 * 20 * 60), 400)
    assert 18 < now() < 22


@virtual
async def test_a_request_larger_than_the_token_limit_is_admitted_as_a_debt():
    server = Server(0)
    async with stacked(server, tpm=1) as model:
        await model.complete(ask())
        await model.complete(ask())
    assert server.arrivals == pytest.approx([0, 30 * 60], abs=1)


@virtual
async def test_a_fixed_concurrency_is_used_from_the_start_whatever_the_queue():
    server = Server(0.1, slots=2)
    await job(stacked(server), 300, concurrency=100)
    assert server.arrivals[99] == 0 and server.arrivals[-1] < now() - 4.8


@pytest.mark.parametrize("sigma", [0, 0.7])
@virtual
async def test_a_server_that_queues_is_kept_full_but_not_swamped(sigma):
    fixed, server = (Server(0.5, sigma=sigma, slots=50) for _ in range(2))
    await job(stacked(fixed), 1500, concurrency=100)
    best = now()
    await job(stacked(server), 1500)
    assert best / (now() - best) > 0.9 and server.peak <= 4 * 50


@pytest.mark.parametrize("timeout", [5, 30, 1800])
@virtual
async def test_a_server_with_one_slot_has_no_timeouts(timeout):
    server = Server(2, slots=1, timeout=timeout)
    await job(stacked(server, timeout=timeout), 60)
    assert server.errors == 0 and now() < 121


@pytest.mark.parametrize("sigma", [0, 1])
@virtual
async def test_a_far_server_gets_hundreds_in_flight_within_seconds(sigma):
    server = Server(1, sigma=sigma)
    await job(stacked(server), 1200)
    assert server.peak > 400 and server.arrivals[-1] < 6


@pytest.mark.parametrize(
    ("servers", "capacity"),
    [
        (lambda: [Server(1, slots=200)], 200),
        (lambda: [Server(fault=lambda _: no_connection()), Server(1, slots=200)], 200),
        (lambda: [Server(0.25, slots=32), Server(2, slots=32)], 144),
    ],
    ids=["far", "dead and live", "slow and fast"],
)
@virtual
async def test_a_job_of_fifteen_seconds_gets_most_of_the_capacity(servers, capacity):
    await job(stacked(*servers()), 15 * capacity)
    assert 15 / now() > 0.85


@pytest.mark.parametrize("sigma", [0.1, pytest.param(0.5, marks=pytest.mark.full)])
@pytest.mark.parametrize("slowdown", [pytest.param(4, marks=pytest.mark.full), 8])
@virtual
async def test_a_server_that_batches_is_given_as_much_as_raises_its_throughput(slowdown, sigma):
    server = Server(1, sigma=sigma, batch=RunningBatch(512, slowdown))
    await job(stacked(server), 6000)
    peak = 512 / slowdown / math.exp(sigma**2 / 2)
    assert 3000 / (server.answer_times[4999] - server.answer_times[1999]) > 0.9 * peak


@pytest.mark.parametrize("slower", [0.6, 2])
@virtual
async def test_answers_that_grow_slower_are_not_taken_for_a_queue(slower):
    await job(stacked(Server(lambda _: 0.2 if now() < 2 else slower, slots=20)), 800)
    assert now() < 1.2 * (2 + 600 * slower / 20)


@virtual
async def test_timeouts_lower_the_concurrency_which_then_comes_back():
    server = Server(lambda _: 1 if now() < 5 or now() > 20 else 6, slots=20, timeout=10)
    assert await job(stacked(server, timeout=10), 1000) == []
    assert server.errors < 100 and now() < 85


@virtual
async def test_capacity_stays_below_the_file_limit(monkeypatch):
    monkeypatch.setattr(resource, "getrlimit", lambda which: (100, 100))
    server = Server(1)
    await job(stacked(server), 400)
    assert 50 < server.peak < 100


@virtual
async def test_an_endpoint_s_own_capacity_is_honoured():
    server = Server()
    server.load = lambda: Load(capacity=1)
    await job(stacked(server), 20)
    assert server.peak == 1


@pytest.mark.parametrize("concurrency", [None, 60])
@virtual
async def test_unequal_endpoints_are_all_kept_busy_and_no_row_is_lost_to_one_that_dies(concurrency):
    dies = Server(0.2, slots=10, fault=lambda _: no_connection() if now() > 5 else None)
    model = stacked(Server(0.1, slots=10), dies, Server(0.4, slots=10), max_retries=0)
    assert await job(model, 1500, concurrency=concurrency) == []
    assert 1500 / (125 * now() + 50 * 5) > 0.9 and dies.errors < 100


@virtual
async def test_an_endpoint_that_is_dead_at_first_is_probed_and_taken_back():
    late = Server(0.1, slots=5, fault=lambda _: no_connection() if now() < 3 else None)
    await job(stacked(Server(0.1, slots=5), late), 700)
    assert late.answered > 100


@virtual
async def test_outside_a_job_a_dead_endpoint_is_set_aside():
    dead = Server(fault=lambda _: no_connection())
    async with stacked(dead, Server()) as model:
        for _ in range(10):
            await asyncio.gather(*(model.complete(ask()) for _ in range(10)))
    assert dead.prompts["hi"] <= 10 and dead.prompts["Say OK."] < 8


@pytest.mark.parametrize("retry_after", [False, True])
@virtual
async def test_each_key_has_a_limit_of_its_own_and_a_slow_one_hoards_no_rows(retry_after):
    await job(stacked(*(Server(0.05, limit=Bucket(rate, retry_after=retry_after)) for rate in (4, 60))), 700)
    assert 700 / now() > 0.9 * 64


def hosted(server):
    server.hosted = True
    return stacked(server)


@virtual
async def test_a_hosted_api_gets_hundreds_in_flight_before_its_first_slow_answer():
    server = Server(30)
    await job(hosted(server), 1000)
    assert server.arrivals[255] < 2 < 29 < server.arrivals[256] and now() < 92


@pytest.mark.parametrize(("rate", "rows", "share"), [(300, 5000, 0.75), (5, 300, 0.9)])
@virtual
async def test_a_far_hosted_api_s_limit_is_soon_reached_with_few_refusals(rate, rows, share):
    server = Server(2, limit=Bucket(rate))
    await job(hosted(server), rows)
    assert rows / now() > share * rate and refused_share(server) < 0.1


def test_only_a_vendor_s_own_service_is_taken_to_be_hosted():
    models = get_model("openai:m"), get_model("vllm:m"), get_model("openai:m", base_url="https://example.com/v1")
    assert [model.endpoints[0].hosted for model in models] == [True, False, False]


@pytest.mark.parametrize(("others", "reason"), [(0, "retries"), (3, None)])
@virtual
async def test_a_stray_retry_is_not_what_holds_a_model_back(others, reason):
    errors = [server_error()]
    async with stacked(Server(1, fault=lambda _: errors.pop() if errors else None)) as model:
        calls = asyncio.gather(*(model.complete(ask()) for _ in range(1 + others)))
        await asyncio.sleep(0.1)
        load = model.load()
        await calls
    assert (load.backing_off, load.waiting_for) == (1, reason)
