import asyncio
import math
import operator
import os
import random
import threading
import time
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextvars import ContextVar
from multiprocessing import get_context

import pytest

from streamflow.errors import AbortedError
from streamflow.flow import Backoff, CancelToken, ConcurrencyLimiter, Flow
from streamflow.flow.tasks import Checkpoint
from tests.flow.clock import now, virtual, work_for
from tests.flow.parts import Source, forever, nap, stalling, taking

either_way = pytest.mark.parametrize("concurrency", [1, 3])


@virtual
@pytest.mark.parametrize(
    ("cpu", "seconds", "fewest", "most"), [(5e-5, 0, 16, 64), (5e-5, 1, 500, 500), (1e-6, 0, 256, 500)]
)
async def test_much_of_the_concurrency_is_used_only_if_the_calls_wait_or_are_trivial(cpu, seconds, fewest, most):
    running, peak = set(), 0

    async def call(item):
        nonlocal peak
        running.add(item)
        peak = max(peak, len(running))
        work_for(cpu)
        await asyncio.sleep(seconds)
        running.remove(item)

    await Flow(range(900)).map(call, concurrency=500).drain()
    assert fewest <= peak <= most
    assert now() < 2 * seconds + 0.1


async def test_a_checkpoint_does_not_count_the_time_of_other_tasks():
    checkpoint, turns = Checkpoint(), []
    asyncio.get_running_loop().call_soon(time.sleep, 0.005)
    await asyncio.sleep(0)
    asyncio.get_running_loop().call_soon(turns.append, "turned")
    await checkpoint.maybe_yield()
    assert not turns
    time.sleep(0.005)
    await checkpoint.maybe_yield()
    assert turns


@virtual
async def test_workers_stay_busy_behind_a_straggler():
    delays = [10] + [1] * 30
    assert await Flow(delays).map(nap, concurrency=4).collect() == delays
    assert now() == 10


@virtual
async def test_the_default_window_keeps_pace_with_an_unordered_pool():
    generator = random.Random(1)
    delays = [generator.lognormvariate(math.log(0.02), 1) for _ in range(3000)]
    await Flow(delays).map(nap, concurrency=64, ordered=False).drain()
    unordered = now()
    await Flow(delays).map(nap, concurrency=64).drain()
    assert now() - unordered <= 1.02 * unordered


@virtual
async def test_unordered_results_come_as_they_finish():
    assert await Flow([3, 1, 2]).map(nap, concurrency=3, ordered=False).collect() == [1, 2, 3]


@pytest.mark.parametrize("concurrency", [4, ConcurrencyLimiter(4)])
@virtual
async def test_nothing_is_read_until_a_worker_is_free(concurrency):
    source = Source()
    async with Flow(source).map(lambda n: forever() if n else n, concurrency=concurrency).open() as items:
        await anext(items)
        await asyncio.sleep(1)
        assert source.reads == 5


@virtual
async def test_a_stalled_source_holds_back_no_finished_item():
    async with Flow(stalling([1, 2])).map(nap, concurrency=8).open() as items:
        assert (await anext(items), await anext(items), now()) == (1, 2, 2)


@virtual
async def test_workers_start_on_demand_and_are_reused():
    flow = Flow(Source(range(50), delay=1)).map(lambda _: {asyncio.current_task()}, concurrency=10_000)
    assert len(set().union(*await flow.collect())) == 1


@virtual
async def test_a_limiter_resizes_a_running_map():
    limiter, loop = ConcurrencyLimiter(1), asyncio.get_running_loop()
    loop.call_at(1.5, limiter.resize, 4)
    loop.call_at(1.7, limiter.resize, 1)
    starts = await Flow(range(7)).map(lambda _: taking(1)(now()), concurrency=limiter, ordered=False).collect()
    assert starts == [0, 1, 1.5, 1.5, 1.5, 2.5, 3.5]


@virtual
async def test_stages_and_flows_can_share_a_limiter():
    limiter = ConcurrencyLimiter(1)
    flow = Flow([1] * 5).map(nap, concurrency=limiter).map(nap, concurrency=limiter)
    assert await asyncio.gather(flow.collect(), flow.collect()) == [[1] * 5] * 2
    assert now() == 20


@virtual
async def test_an_async_source_stays_in_one_task():
    variable, tasks = ContextVar("variable"), set()

    async def source():
        reset = variable.set(1)
        try:
            while True:
                tasks.add(asyncio.current_task())
                yield 1
        finally:
            variable.reset(reset)

    await Flow(source()).map(nap, concurrency=4).take(20).drain()
    assert len(tasks) == 1


@either_way
@virtual
async def test_a_function_may_return_any_awaitable_for_some_items(concurrency):
    def mixed(n):
        return nap(n) if n == 1 else asyncio.ensure_future(nap(n)) if n == 2 else n

    assert await Flow([0, 1, 2, 0]).map(mixed, concurrency=concurrency).collect() == [0, 1, 2, 0]


@either_way
@virtual
async def test_results_that_have_left_are_not_kept(concurrency):
    class Large:
        pass

    alive = weakref.WeakSet()
    flow = Flow(range(500)).map(lambda _: Large(), concurrency=concurrency, ordered=False).tap(alive.add)
    assert max(await flow.map(lambda _: len(alive)).collect()) <= 2


@either_way
@virtual
async def test_each_attempt_has_its_own_timeout_and_backs_off(concurrency):
    delays = iter([9, 9, 1])
    flow = Flow([0]).map(lambda _: nap(next(delays)), timeout=2, concurrency=concurrency)
    assert await flow.retry(3, backoff=Backoff(jitter=0)).collect() == [1]
    assert now() == 2 + 0.5 + 2 + 1 + 1


@pytest.mark.parametrize(("error", "calls"), [(KeyError, 4), (ValueError, 1), (AbortedError, 1)])
@virtual
async def test_retry_gives_up(error, calls):
    seen = []

    def fail(item):
        seen.append(item)
        raise error

    with pytest.raises(error):
        await Flow([0]).map(fail).retry(4, on=(KeyError, AbortedError)).drain()
    assert len(seen) == calls


@either_way
@virtual
async def test_handlers_apply_in_the_order_written(concurrency):
    dropped = []
    flow = (
        Flow([1, 0, "x", 0.1, 4])
        .map(lambda x: nap(1 / x), concurrency=concurrency, timeout=5)
        .recover(lambda error, item: f"no {item}", on=ZeroDivisionError)
        .catch(lambda error, item: dropped.append((type(error), item)))
    )
    assert await flow.collect() == [1, "no 0", 0.25]
    assert dropped == [(TypeError, "x"), (TimeoutError, 0.1)]


@either_way
@virtual
async def test_handlers_see_only_their_own_stage_s_failures(concurrency):
    with pytest.raises(OSError, match="disk"):
        await Flow(Source([1], error=OSError("disk"))).map(nap, concurrency=concurrency).catch(pytest.fail).drain()


@either_way
@virtual
async def test_a_cancellation_turned_into_an_error_is_not_retried(concurrency):
    async def translate(_):
        try:
            await forever()
        except asyncio.CancelledError:
            raise OSError("interrupted") from None

    with pytest.raises((OSError, AbortedError)):
        await Flow([0]).map(translate, concurrency=concurrency).retry(9).drain(token=CancelToken.after(1))
    assert now() == 1


@virtual
async def test_a_failed_task_group_can_be_recovered_from():
    async def fail():
        raise ValueError

    async def group(_):
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(fail())

    assert await Flow(range(4)).map(group, concurrency=2).recover(lambda _, item: item).collect() == [0, 1, 2, 3]


async def test_threads_run_calls_together():
    barrier = threading.Barrier(3, timeout=60)
    with ThreadPoolExecutor(3) as threads:
        results = await Flow(range(6)).map(lambda _: barrier.wait(), concurrency=3, executor=threads).collect()
    assert sorted(results) == [0, 0, 1, 1, 2, 2]


@either_way
async def test_a_running_thread_is_awaited_before_the_source_closes(concurrency):
    source, token, closes_seen = Source(), CancelToken(), []

    def work(_):
        token.cancel()
        time.sleep(0.05)
        closes_seen.append(source.closes)

    with ThreadPoolExecutor(1) as threads:
        with pytest.raises(AbortedError):
            await Flow(source).map(work, concurrency=concurrency, executor=threads).drain(token=token)
        assert set(closes_seen) == {0}


@pytest.mark.full
async def test_processes_run_calls():
    with ProcessPoolExecutor(2, get_context("spawn")) as processes:
        flow = Flow([os.getpid]).map(operator.call, executor=processes, concurrency=1)
        assert await flow.collect() != [os.getpid()]
        with pytest.raises(ValueError, match="invalid literal"):
            await Flow("12x").map(int, concurrency=2, executor=processes).drain()


@virtual
async def test_a_quick_stage_reads_ahead_within_bounds_and_stops_when_its_calls_turn_slow():
    source, started, ahead = Source(range(3000)), [], {}

    async def call(item):
        started.append(item)
        ahead[item] = source.reads - len(started)
        await asyncio.sleep(0 if item < 2000 else 1)
        return item

    assert await Flow(source).map(call, concurrency=4).collect() == list(range(3000))
    assert 4 < max(ahead.values()) <= 4 * 5
    assert max(ahead[item] for item in (*range(900), *range(2100, 3000))) <= 4
