import asyncio
import io
import itertools
from concurrent.futures import Executor

import pytest
from pytest import approx

from streamflow.errors import ConfigError
from streamflow.flow import Channel, ChannelClosedError, Flow, RateLimiter
from tests.flow.clock import now, virtual
from tests.flow.parts import Source, forever, listed, nap, stalling, taking, through


def stamped(item):
    return item, now()


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda _: Flow(5), TypeError, "source must be an iterable"),
        (lambda f: f.map(5), TypeError, "map takes a function"),
        (lambda f: f.map(str, concurency=2), TypeError, "concurency"),
        (lambda f: f.map(str, concurrency=0), ConfigError, "concurrency must be"),
        (lambda f: f.map(str, concurrency=4, window=3), ConfigError, "window must be a whole number of at least 4"),
        (lambda f: f.map(str, timeout=0), ConfigError, "timeout must be"),
        (lambda f: f.map(str, executor="threads"), TypeError, "executor must be"),
        (lambda f: f.map(nap, executor=Executor()), ConfigError, "plain functions"),
        (lambda f: f.map(str, name=""), ConfigError, "name must be"),
        (lambda f: f.filter(None), TypeError, "filter takes a function"),
        (lambda f: f.flat_map([]), TypeError, "flat_map takes a function"),
        (lambda f: f.batch(True), ConfigError, "size must be"),
        (lambda f: f.batch(2, timeout=-1), ConfigError, "timeout must be"),
        (lambda f: f.take(-1), ConfigError, "count must be"),
        (lambda f: f.skip(1.5), ConfigError, "count must be"),
        (lambda f: f.buffer(0), ConfigError, "size must be"),
        (lambda f: f.throttle(float("inf")), ConfigError, "rate must be"),
        (lambda f: f.pipe(nap), TypeError, "use map"),
        (lambda f: f.merge(None), TypeError, "each argument of merge"),
        (lambda f: f.retry(), ConfigError, "straight after a map or filter or tap"),
        (lambda f: f.map(str).retry(0), ConfigError, "attempts must be"),
        (lambda f: f.map(str).retry(backoff=1), TypeError, "backoff must be"),
        (lambda f: f.map(str).catch(print, on=BaseException), TypeError, "subclass of Exception"),
        (lambda f: f.filter(bool).recover(print), ConfigError, "straight after a map"),
        (lambda f: f.open(token=True), TypeError, "token must be"),
        (aiter, TypeError, r"async with flow\.open\(\) as items"),
        (lambda f: aiter(f.open()), TypeError, r"async with flow\.open\(\) as items"),
    ],
)
def test_a_bad_argument_fails_where_the_chain_is_built(build, error, message):
    with pytest.raises(error, match=message):
        build(Flow([]))


@virtual
async def test_a_flow_is_a_description_that_can_be_reused():
    base = Flow(range(3)).map(lambda n: 1 // n)
    safe = base.recover(lambda *_: -1)
    assert await safe.collect() == await Flow(safe).collect() == [-1, 1, 0]
    with pytest.raises(ZeroDivisionError):
        await base.drain()


@virtual
async def test_items_of_any_value_pass_through():
    items = [None, False, 0, (), StopAsyncIteration(), ValueError]
    assert await Flow(items).tap(repr, concurrency=2).buffer(2).merge([]).collect() == items


@virtual
async def test_a_batch_leaves_when_full_or_when_its_first_item_is_old():
    flow = Flow([5, 1, 1, 1, 9, 0.5]).map(nap).batch(3, timeout=2.5).map(stamped)
    assert await flow.collect() == [([5, 1, 1], 7), ([1], 10.5), ([9, 0.5], 17.5)]


@virtual
async def test_a_batch_may_be_filled_by_weight():
    assert await Flow(["a", "bb", "cccc", "d"]).batch(3, weigh=len).collect() == [["a", "bb"], ["cccc"], ["d"]]


@virtual
async def test_a_batch_keeps_filling_while_its_consumer_is_busy():
    flow = Flow(Source(range(9), delay=1)).batch(5, timeout=0.5).map(taking(4.25))
    assert await flow.collect() == [[0], [1, 2, 3, 4], [5, 6, 7, 8]]


@pytest.mark.parametrize("timeout", [None, 9])
@virtual
async def test_a_partial_batch_goes_ahead_of_a_failure(timeout):
    seen = []
    with pytest.raises(OSError, match="disk"):
        await Flow(Source(range(3), error=OSError("disk"))).batch(2, timeout=timeout).tap(seen.append).drain()
    assert seen == [[0, 1], [2]]


@pytest.mark.parametrize("count", [0, 3])
@virtual
async def test_take_reads_no_more_than_it_needs_and_closes_at_once(count):
    source = Source()
    async with Flow(source).take(count).open() as items:
        assert await listed(items) == list(range(count))
        assert (source.reads, source.closes) == (count, 1)


@virtual
async def test_buffer_overlaps_the_stages_around_it():
    await Flow([1] * 10).map(nap).buffer(1).map(nap).drain()
    assert now() == 11


@virtual
async def test_throttle_spaces_items_and_can_share_a_limiter():
    assert await Flow(range(3)).throttle(4).map(lambda _: now()).collect() == approx([0, 0.25, 0.5])
    flow = Flow(range(5)).throttle(RateLimiter(1, burst=4))
    await asyncio.gather(flow.drain(), flow.drain())
    assert now() == approx(6.5)


@virtual
async def test_merge_is_fair_and_not_held_up_by_a_stalled_input():
    items = await Flow(stalling([])).merge(itertools.repeat("a"), itertools.repeat("b")).take(320).collect()
    assert items.count("a") == approx(160, abs=16)


@virtual
async def test_merge_holds_a_bounded_number_of_each():
    sources = [Source(), Source()]
    async with Flow(sources[0]).merge(sources[1]).open() as items:
        for taken in range(1, 100):
            await anext(items)
            await asyncio.sleep(1)
            assert sum(source.reads for source in sources) - taken <= 32


@virtual
async def test_concat_starts_each_in_turn_and_closes_those_never_reached():
    first, second = Source("ab"), Source("cd")
    assert await Flow(first).concat(Flow(second).buffer(4)).take(2).collect() == ["a", "b"]
    assert (first.closes, second.reads, second.closes) == (1, 0, 1)


@virtual
async def test_zip_ends_with_the_shortest():
    assert await Flow("abc").zip(Source(), Flow([1, 2]).map(nap)).collect() == [("a", 0, 1), ("b", 1, 2)]


@virtual
async def test_flat_map_takes_any_source_or_an_awaitable_of_one():
    file = io.StringIO("x\n")
    parts = [[1], iter([2]), Source([3]), Flow([4]), through(Source([5])), taking(1)([6]), file]
    assert await Flow(parts).flat_map(lambda part: part).collect() == [1, 2, 3, 4, 5, 6, "x\n"]
    assert file.closed
    with pytest.raises(TypeError, match=r"result of flat_map\(abs\) must be an iterable"):
        await Flow([1]).flat_map(abs).drain()


@virtual
async def test_plain_stages_start_no_task():
    flow = Flow([1]).pipe(through, name="a").map(nap).batch(1).pipe(through)
    assert await flow.map(lambda _: asyncio.all_tasks()).collect() == [{asyncio.current_task()}]


@virtual
async def test_senders_feel_the_flow_s_backpressure():
    channel = Channel(2)

    async def handler(item):
        await channel.send(item)
        return now()

    results = asyncio.create_task(Flow(channel).map(taking(1)).collect())
    assert await asyncio.gather(*map(handler, range(5))) == [0, 0, 0, 1, 2]
    assert (channel.try_send(5), len(channel)) == (False, 2)
    channel.close()
    assert await results == [0, 1, 2, 3, 4]


@virtual
async def test_a_flow_that_stops_turns_senders_away():
    channel = Channel(1)
    sends = asyncio.gather(*map(channel.send, range(4)), return_exceptions=True)
    await Flow(channel).map(taking(1)).take(1).drain()
    assert [type(result) for result in await sends] == [type(None)] * 2 + [ChannelClosedError] * 2
    with pytest.raises(ChannelClosedError):
        channel.try_send(0)


@virtual
async def test_a_cancelled_send_sends_nothing_and_an_error_follows_the_queue():
    channel, seen = Channel(1), []
    await channel.send(1)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(channel.send(2), 1)
    channel.close(OSError("gone"))
    with pytest.raises(OSError, match="gone"):
        await Flow(channel).tap(seen.append).drain()
    assert seen == [1]


@virtual
async def test_the_slowest_consumer_paces_a_broadcast():
    source = Source(range(30))

    async def slow(items):
        return max([await taking(1)(source.reads - item) async for item in items])

    items, lead = await Flow(source).broadcast(listed, slow, buffer=3)
    assert items == list(range(30))
    assert lead <= 3 + 2  # its queue, and one item in the hands of each end


@virtual
async def test_a_broadcast_ends_with_its_last_consumer_or_first_failure():
    assert await Flow(stalling([1])).broadcast(anext, lambda _: nap(2)) == (1, 2)
    with pytest.raises(ZeroDivisionError):
        await Flow(Source()).broadcast(forever, lambda items: Flow(items).map(lambda n: 1 / n).drain())
    with pytest.raises(OSError, match="disk"):
        await Flow(Source([], error=OSError("disk"))).broadcast(listed, forever)


def feeding(channel, only=None):
    async def feed(number):
        await asyncio.sleep(1)
        for child in range(3) if only in (None, number) else ():
            await channel.send(100 + child)
        return number

    return feed


@pytest.mark.parametrize(
    "stages",
    [
        lambda flow, channel: flow.map(feeding(channel)),
        lambda flow, channel: flow.map(abs, name="a").tap(feeding(channel), name="b").batch(2),
        lambda flow, channel: flow.map(feeding(channel), concurrency=4, ordered=False),
        lambda flow, channel: flow.map(feeding(channel, only=0), concurrency=2, window=4),
        lambda flow, channel: flow.map(taking(1), concurrency=2).tap(feeding(channel)),
        lambda flow, channel: flow.map(feeding(channel), concurrency=2).catch(lambda error, item: None),
    ],
)
@virtual
async def test_a_stage_that_waits_on_its_own_full_channel_is_told_of_follow(stages):
    channel = Channel(5)
    for number in range(5):
        await channel.send(number)
    flow = stages(Flow(channel), channel)
    for_room = asyncio.gather(*map(channel.send, range(5, 9)), return_exceptions=True)
    with pytest.raises(ChannelClosedError, match="follow="):
        async with asyncio.timeout(1000):
            await flow.drain()
    await for_room


@virtual
async def test_a_stage_may_wait_on_its_own_channel_while_another_worker_can_make_room():
    channel = Channel(1)

    async def work(item):
        await asyncio.sleep({"sender": 1, "slow": 60}.get(item, 0))
        if item == "sender":
            await channel.send("fed back")
            channel.close()
        return item

    results = asyncio.create_task(Flow(channel).map(work, concurrency=2).collect())
    for item in ("sender", "slow", "queued"):
        await channel.send(item)
    assert await results == ["sender", "slow", "queued", "fed back"]
