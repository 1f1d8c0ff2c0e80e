"""What a service asks of a Flow: order by key, a graceful drain, crawling, and a host that cancels through anyio."""

import asyncio
import gc
import random
import weakref
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import anyio
import pytest

from streamflow import CancelToken, ConfigError, Flow, StreamflowError
from streamflow.flow import Backoff, Channel, ConcurrencyLimiter


async def numbers(stop):
    for number in range(stop):
        yield number


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("concurrency", [5, ConcurrencyLimiter])
async def test_items_of_one_key_run_in_order_through_their_retries(ordered, concurrency):
    chance, started, running, most = random.Random(1), defaultdict(list), set(), 0

    async def work(number):
        nonlocal most
        assert number % 7 not in running
        running.add(number % 7)
        most = max(most, len(running))
        started[number % 7].append(number)
        for _ in range(chance.randrange(5)):
            await asyncio.sleep(0)
        running.remove(number % 7)
        if chance.random() < 0.2:
            raise OSError
        return number

    workers = concurrency if concurrency == 5 else concurrency(5)
    flow = Flow(range(300)).map(work, concurrency=workers, ordered=ordered, key=lambda number: number % 7)
    results = await flow.retry(20, on=OSError, backoff=Backoff(0, 0)).collect()
    assert (results if ordered else sorted(results)) == list(range(300))
    assert all(calls == sorted(calls) for calls in started.values())
    assert most == 5


async def test_a_busy_key_keeps_no_worker_from_the_others():
    other_ran = asyncio.Event()

    async def work(item):
        await other_ran.wait() if item == "busy" else other_ran.set()
        return item

    items = ["busy"] * 10 + ["other"]
    assert await Flow(items).map(work, concurrency=2, key=str).collect() == items


async def test_nothing_is_held_for_an_idle_key():
    class Key:
        pass

    keys, channel = weakref.WeakSet(), Channel()

    def key(_):
        keys.add(made := Key())
        return made

    async with Flow(channel).map(abs, concurrency=4, key=key).open() as items:
        for number in range(20):
            await channel.send(number)
            assert await anext(items) == number
        gc.collect()
        assert not keys


async def test_a_drain_lets_the_open_batch_through_and_interrupts_a_waiting_source():
    drain, closed = CancelToken(), []

    async def source():
        try:
            for number in range(3):
                yield number
            drain.cancel()
            await asyncio.Future()
        finally:
            closed.append(True)

    async with Flow(source()).batch(10, timeout=3600).open(drain=drain) as batches:
        assert [batch async for batch in batches] == [[0, 1, 2]]
    assert closed == [True]


async def test_a_drain_loses_nothing_that_was_read_from_an_endless_source():
    drain, read, seen = CancelToken(), [], []
    flow = Flow(read.append(number) or number for number in count()).map(abs, concurrency=4).buffer(8)
    async with flow.open(drain=drain) as items:
        async for item in items:
            seen.append(item)
            if item == 50:
                drain.cancel()
    assert seen == read


async def test_a_drain_closes_a_channel_and_delivers_what_it_had_accepted():
    drain, channel = CancelToken(), Channel()
    for number in range(5):
        await channel.send(number)
    drain.cancel()
    async with Flow(channel).open(drain=drain) as items:
        assert [item async for item in items] == [0, 1, 2, 3, 4]
    assert channel.closed


@pytest.mark.parametrize("concurrency", [1, 8])
async def test_a_crawl_visits_all_that_it_finds_and_ends_by_itself(concurrency):
    async def fetch(page):
        await asyncio.sleep(0)
        if page == 3:
            raise OSError
        return page

    def links(page):
        return range(100 * page + 1, 100 * page + 101) if page < 5 else ()

    failed = []
    crawl = Flow([0]).map(fetch, concurrency=concurrency, follow=links).catch(lambda _, page: failed.append(page))
    assert sorted(await crawl.collect()) == [n for n in range(501) if n != 3 and not 300 < n <= 400]
    assert failed == [3]


@pytest.mark.parametrize(("seeds", "links"), [([0], range(1, 1000)), (range(1000), ())])
async def test_a_crawl_starts_many_calls_in_each_turn_of_the_loop(seeds, links):
    crawl = asyncio.create_task(Flow(seeds).map(abs, concurrency=64, follow=lambda n: () if n else links).collect())
    turns = 0
    while not crawl.done():
        turns += 1
        await asyncio.sleep(0)
    assert len(crawl.result()) == 1000
    assert turns < 500


async def test_an_endless_crawl_ends_when_it_is_drained():
    drain, seen = CancelToken(), []
    async with Flow([0]).map(abs, follow=lambda page: [page + 1]).open(drain=drain) as pages:
        async for page in pages:
            seen.append(page)
            if page == 10:
                drain.cancel()
    assert seen == list(range(len(seen)))


async def test_a_failure_ends_a_crawl():
    with pytest.raises(ZeroDivisionError):
        await Flow([2]).map(lambda page: page // page and page, follow=lambda page: [page - 1]).collect()
    with pytest.raises(ConfigError, match="follow"):
        Flow([1]).tap(print, follow=list)


async def test_a_key_or_follow_that_would_mislead_is_refused():
    for name in ("key", "follow"):
        with pytest.raises(TypeError, match=f"{name} takes a plain function"):
            Flow([1]).map(str, concurrency=2, **{name: asyncio.sleep})
    for found in (None, "https://one/link"):
        with pytest.raises(TypeError, match="follow must return an iterable of items"):
            await Flow([1]).map(str, follow=lambda _, found=found: found).drain()


def test_an_executor_with_no_concurrency_is_remarked_on():
    with ThreadPoolExecutor(4) as pool:
        with pytest.warns(UserWarning, match="one item at a time") as warned:
            Flow([1]).map(abs, executor=pool)
        Flow([1]).map(abs, executor=pool, concurrency=1)
    assert warned[0].filename == __file__


@pytest.mark.parametrize(
    "make",
    [
        lambda: Flow(x for x in range(5)),
        lambda: Flow(iter(range(5))).map(abs),
        lambda: Flow(numbers(5)),
        lambda: Flow([]).concat(numbers(5)),
        lambda: Flow(Flow(numbers(5))),
    ],
)
async def test_a_second_run_on_a_used_iterator_raises(make):
    flow = make()
    assert await flow.collect() == [0, 1, 2, 3, 4]
    with pytest.raises(StreamflowError, match="used up"):
        await flow.collect()


@pytest.mark.parametrize("stages", [lambda flow: flow, lambda flow: flow.map(abs).skip(0), lambda flow: flow.buffer(2)])
async def test_an_iterator_taken_before_a_cancelled_read_does_not_end_silently(stages):
    async with stages(Flow(Channel())).open() as items:
        iterator = aiter(items)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(iterator), 0.001)
        with pytest.raises(StreamflowError, match="cancelled read"):
            await anext(iterator)


async def test_a_cancelled_anyio_scope_waits_for_cleanup_without_spinning():
    async def work(_):
        try:
            scope.cancel()
            await asyncio.Future()
        finally:
            await asyncio.sleep(0.05)
            cancellations.append(host.cancelling())

    host, cancellations = asyncio.current_task(), []
    with anyio.CancelScope() as scope:
        await Flow([1]).map(work, concurrency=2).drain()
    assert scope.cancelled_caught
    assert cancellations[0] < 5
