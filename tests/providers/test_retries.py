import asyncio
import pickle
import random

import pytest

from streamflow.errors import AbortedError, ConfigError, Disposition
from streamflow.llm.errors import ProviderError, StalledError
from streamflow.llm.model import Listener
from streamflow.llm.usage import Meter, Usage, current_meter
from tests.flow.clock import now, virtual
from tests.providers.simulated import Account, Server, ask, job, no_connection, row, server_error, stacked, throttled


def first(*errors):
    left = list(errors)
    return lambda prompt: left.pop(0) if left else None


def between(start, end, error):
    return lambda prompt: error() if start <= now() < end else None


def poisoned(prompt):
    return server_error() if prompt.startswith("poison") else None


def stale():
    return server_error(code="stale_connection", status=None)


@virtual
async def test_a_transient_error_is_retried_after_growing_delays_that_the_listener_hears():
    heard = []

    class Hears(Listener):
        def retried(self, error, delay):
            heard.append(delay)

    server = Server(0, fault=first(server_error(), server_error(), server_error()))
    async with stacked(server) as model:
        assert (await model.complete(ask(), Hears())).text == "hi"
    assert heard == sorted(heard) and now() == pytest.approx(sum(heard), abs=0.05)
    assert len(heard) == model.load().retries == 3


@pytest.mark.parametrize("error", [server_error, no_connection, throttled])
@virtual
async def test_outside_a_job_every_wait_is_bounded_by_max_retries(error):
    server = Server(fault=lambda prompt: error())
    with pytest.raises(ProviderError, match=str(error())):
        await stacked(server, max_retries=3).generate("hi")
    assert server.prompts == {"hi": 4}


@pytest.mark.parametrize("disposition", [Disposition.FAIL_ROW, Disposition.STOP_JOB])
@virtual
async def test_a_final_error_is_raised_at_once(disposition):
    server = Server(fault=first(server_error(disposition=disposition)))
    async with stacked(server) as model:
        with pytest.raises(ProviderError):
            await row(model, ask(), Account())
    assert len(server.arrivals) == 1


@pytest.mark.parametrize("error", [throttled(7), server_error(status=503, retry_after=7)])
@virtual
async def test_retry_after_is_obeyed(error):
    server = Server(fault=first(error))
    await stacked(server).generate("hi")
    assert 7 <= server.arrivals[1] < 7.5


@virtual
async def test_outside_a_job_a_very_long_retry_after_is_raised_to_every_caller():
    async with stacked(Server(fault=first(throttled(3600)))) as model:
        for _ in range(2):
            with pytest.raises(ProviderError) as raised:
                await model.complete(ask())
            assert raised.value.retry_after > 3590
    assert now() < 1


@virtual
async def test_a_stale_connection_is_retried_at_once_and_counted_apart():
    model = stacked(Server(0, fault=first(stale(), stale())), max_retries=0)
    await model.generate("hi")
    assert (model.load().reconnects, model.load().retries) == (2, 0) and now() < 0.01


@virtual
async def test_a_row_whose_connection_always_drops_still_ends():
    assert await job(stacked(Server(fault=lambda prompt: stale() if prompt == "0" else None)), 3) == ["0"]


@virtual
async def test_random_failures_neither_idle_the_endpoint_nor_exceed_a_fixed_concurrency():
    chance = random.Random(0)
    server = Server(0.1, fault=lambda prompt: server_error() if chance.random() < 0.2 else None)
    assert await job(stacked(server, max_retries=8), 1000, concurrency=20) == []
    assert server.peak == 20
    assert sum(arrival < 4 for arrival in server.arrivals) * 0.8 > 0.9 * 4 * 20 / 0.1


@pytest.mark.parametrize("healthy_rows", [0, 50])
@pytest.mark.parametrize(("poison_rows", "max_retries"), [(1, 0), (1, 5), (40, 0), (40, 5)])
@virtual
async def test_rows_that_always_fail_end_as_failed_even_if_no_other_is_left(healthy_rows, poison_rows, max_retries):
    server, poison = Server(fault=poisoned), [f"poison {n}" for n in range(poison_rows)]
    failed = await job(stacked(server, max_retries=max_retries), [*map(str, range(healthy_rows)), *poison])
    assert sorted(failed) == sorted(poison) and now() < 20
    assert {server.prompts[prompt] for prompt in poison} == {max_retries + 1}


@pytest.mark.parametrize("error", [server_error, no_connection, throttled])
@pytest.mark.parametrize(("concurrency", "max_retries"), [(1, 0), (1, 5), (None, 0), (None, 5)])
@virtual
async def test_a_30_second_outage_fails_no_row_and_is_probed_gently(error, concurrency, max_retries):
    server = Server(0.1, slots=10, fault=between(0.5, 30.5, error))
    rows = 10 if concurrency else 100
    assert await job(stacked(server, max_retries=max_retries), rows, concurrency=concurrency) == []
    assert now() < 39 and sum(2 < arrival < 30 for arrival in server.arrivals) < 40


@virtual
async def test_an_outage_from_the_first_request_on_is_waited_out_if_the_server_answers_at_all():
    assert await job(stacked(Server(fault=between(0, 30, server_error))), 20) == []


@virtual
async def test_rows_that_always_fail_are_told_from_an_outage_that_they_meet():
    server = Server(fault=lambda prompt: poisoned(prompt) or between(1, 31, server_error)(prompt))
    assert await job(stacked(server), ["poison"]) == ["poison"]
    assert 31 < now() < 50


@pytest.mark.parametrize("rows", [1, 100])
@virtual
async def test_an_endpoint_that_has_never_answered_stops_the_job_quickly(rows):
    with pytest.raises(ProviderError, match="never answered") as raised:
        await job(stacked(Server(fault=lambda prompt: no_connection())), rows)
    assert raised.value.disposition is Disposition.STOP_JOB and now() < 1


@pytest.mark.parametrize("error", [server_error, no_connection, throttled, lambda: throttled(3600)])
@virtual
async def test_trouble_that_outlasts_the_stall_timeout_stops_the_job(error):
    with pytest.raises(StalledError, match="--stall-timeout"):
        await job(stacked(Server(slots=5, fault=between(1, 9999, error))), 200, stall_timeout=20)
    assert 20 <= now() < 25


@virtual
async def test_a_row_that_always_times_out_fails_however_short_the_stall_timeout():
    class Slow(Server):
        async def complete(self, request, listen=None):
            self.latency = 99 if request.messages[0].content == "slow" else 0
            return await super().complete(request, listen)

    assert await job(stacked(Slow(timeout=10), max_retries=2), ["slow"], stall_timeout=5) == ["slow"]


@virtual
async def test_draining_ends_the_wait_of_rows_that_have_paid_for_nothing():
    account = Account()

    async def paid_row():
        meter = Meter(account)
        meter.record(Usage(1, 1, 2), "m")
        current_meter.set(meter)
        return await model.complete(ask())

    async with stacked(Server(fault=between(0, 10, throttled))) as model:
        paid = asyncio.create_task(paid_row())
        unpaid = asyncio.create_task(row(model, ask(), account))
        await asyncio.sleep(3)
        assert (model.load().waiting, model.load().waiting_for) == (2, "the rate limit")
        account.draining.cancel()
        with pytest.raises(AbortedError):
            await unpaid
        assert now() == 3 and (await paid).text == "hi"


@pytest.mark.parametrize("error", [server_error, no_connection, throttled])
@pytest.mark.parametrize("moment", [0.001, 0.15, 0.3, 1, 5])
@virtual
async def test_cancelled_calls_leave_nothing_counted_or_held(error, moment):
    account = Account(concurrency=3)
    async with stacked(Server(0.01, fault=between(0.05, 6, error)), rpm=1200) as model:
        await model.complete(ask())
        rows = [asyncio.create_task(row(model, ask(), account)) for _ in range(10)]
        await asyncio.sleep(moment)
        for task in rows:
            task.cancel()
        await asyncio.wait(rows)
        assert (model.load().in_flight, model.load().waiting) == (0, 0)
        await asyncio.gather(*(row(model, ask(), account) for _ in range(3)))


@virtual
async def test_a_model_works_only_while_open_and_can_be_pickled_before_and_after():
    model = stacked(Server(), price="1,2", rpm=60)
    with pytest.raises(ConfigError, match="not open"):
        await model.complete(ask())
    for _ in range(2):
        model = pickle.loads(pickle.dumps(model))
        assert (await model.generate("hi")).text == "hi"


@virtual
async def test_a_job_that_follows_a_stopped_one_on_an_open_model_gets_a_fresh_look():
    async with stacked(Server(fault=between(0, 5, no_connection))) as model:
        with pytest.raises(ProviderError, match="never answered"):
            await job(model, 3)
        await asyncio.sleep(5)
        assert await job(model, 3) == []
