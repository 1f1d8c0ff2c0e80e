"""Eight workers and their driver on the virtual clock, passing the messages that Ray would carry."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from tests.flow.clock import now, virtual
from tests.providers.simulated import Bucket, Server, job, stacked

pytestmark = pytest.mark.full

WORKERS, GATHER_SECONDS = 8, 0.04


async def on_workers(server, rows):
    from streamflow.jobs.executors.ray.limits import BudgetClient, BudgetServer, open_shared_models, share_models
    from streamflow.jobs.executors.ray.protocol import Orders, WorkerConfig

    def model():
        return stacked(server, tpm=10**9)  # with no key to lend, a limit is what has it shared

    async def carry(place, client, far, grants, server):
        await asyncio.sleep(GATHER_SECONDS * place / WORKERS)
        while True:
            server.receive(client.take_report())
            pace.receive(far.take_traffic())
            await asyncio.sleep(GATHER_SECONDS)
            far.follow(pace.advice(), place, WORKERS)
            client.receive(Orders(grants=grants))
            grants.clear()

    prompts, models, carriers = map(str, range(rows)), [model() for _ in range(WORKERS)], []
    async with AsyncExitStack() as stack:
        shared = await share_models([model()], None, None, stack)
        (pace,) = shared.paces
        for place, each in enumerate(models):
            client, grants = BudgetClient(WorkerConfig("job", WORKERS, None, 600, None, False, 0)), {}
            (far,) = await open_shared_models([each], shared.keys, client, stack)
            each.limiters[0].tpm = None
            far.follow(pace.advice(), place, WORKERS)  # which comes with a worker's first rows
            server = BudgetServer(None, shared.limiters, grants.__setitem__)
            carriers.append(asyncio.create_task(carry(place, client, far, grants, server)))
        assert not any(await asyncio.gather(*(job(each, prompts) for each in models)))
        for carrier in carriers:
            carrier.cancel()
        await asyncio.wait(carriers)


@virtual
async def test_a_limit_announced_in_headers_is_the_jobs():
    await on_workers(server := Server(0.05, limit=Bucket(50, announce=True)), 600)
    assert server.errors < 30 and now() < 12.5


@virtual
async def test_a_limit_learnt_from_refusals_is_the_jobs():
    await on_workers(server := Server(0.2, limit=Bucket(50)), 1000)
    assert now() < 21
    await job(stacked(alone := Server(0.2, limit=Bucket(50))), 1000)
    assert server.errors < 1.2 * alone.errors


@virtual
async def test_auto_concurrency_is_the_jobs():
    await on_workers(server := Server(1, sigma=0.4, slots=8), 400)
    assert now() < 58
    await job(stacked(alone := Server(1, sigma=0.4, slots=8)), 400)
    assert server.peak < 1.2 * alone.peak


@virtual
async def test_a_hosted_api_gets_hundreds_in_flight_before_its_first_slow_answer():
    server = Server(30)
    server.hosted = True
    await on_workers(server, 600)
    assert server.arrivals[48] > 1 and server.arrivals[255] < 3 < 29 < server.arrivals[256]


@virtual
async def test_a_hosted_api_that_refuses_some_workers_gets_no_wider_window_from_the_others():
    server = Server(30, limit=Bucket(0.5, burst=12))
    server.hosted = True
    await on_workers(server, 100)
    assert sum(at < 2 for at in server.arrivals) < 48
