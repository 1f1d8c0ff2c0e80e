import asyncio

import pytest
from pytest import approx

from streamflow.flow import ConcurrencyLimiter, Flow, StageReport
from tests.flow.clock import virtual
from tests.flow.parts import Source, forever, nap, stalling, taking, through


async def finish(flow, pause=0):
    async with flow.open() as items:
        async for _ in items:
            await asyncio.sleep(pause)
    return items.report()


@pytest.mark.parametrize("slow", ["source", "read", "between read and fetch", "fetch", "write", "consumer"])
@pytest.mark.parametrize("concurrency", [1, 4, ConcurrencyLimiter(4)])
@virtual
async def test_the_slowest_part_is_the_bottleneck(slow, concurrency):
    def cost(name):
        return 20 if name == slow else 1

    flow = (
        Flow(Source(range(100), delay=cost("source")))
        .map(taking(cost("read")), name="read")
        .map(taking(cost("between read and fetch")))
        .pipe(lambda rows: Flow(rows).map(taking(cost("fetch")), concurrency=concurrency, ordered=False, name="fetch"))
        .pipe(lambda rows: (await taking(cost("write"))(row) async for row in rows), name="write")
    )
    report = await finish(flow, cost("consumer"))
    assert [stage.name for stage in report.stages] == ["read", "fetch", "write"]
    assert report.bottleneck == slow


@virtual
async def test_an_inline_stage_s_time_is_split_three_ways():
    report = await finish(Flow([1] * 10).map(nap).filter(lambda _: nap(2), name="check").batch(5, name="batch"), 3)
    assert report["check"] == StageReport("check", 10, 10, 0, working=20, starved=10, blocked=6)
    assert report["batch"] == StageReport("batch", 10, 2, 0, working=0, starved=30, blocked=6)
    assert report.elapsed == 36
    assert str(report).splitlines()[1].split() == ["check", "10", "10", "0", "20.00s", "10.00s", "6.00s"]


@virtual
async def test_a_pool_s_time_is_the_average_over_its_workers():
    stage = (await finish(Flow(stalling([8])).map(nap, concurrency=4, name="pool").take(1)))["pool"]
    assert (stage.working, stage.starved, stage.blocked) == approx((2, 6, 0))


@pytest.mark.parametrize("concurrency", [64, ConcurrencyLimiter(64)])
@virtual
async def test_a_pool_whose_input_has_ended_is_not_starved(concurrency):
    report = await finish(Flow([8] * 10).map(nap, concurrency=concurrency, name="pool"))
    assert (report.bottleneck, report["pool"].working, report["pool"].starved) == ("pool", 8, 0)


@virtual
async def test_a_pool_that_has_finished_its_calls_is_blocked_until_the_last_result_is_taken():
    async with Flow([1] * 8).map(nap, concurrency=8, name="pool").open() as items:
        async for _ in items:
            await asyncio.sleep(5)
    await asyncio.sleep(100)
    report = items.report()
    assert (report.bottleneck, report["pool"].working, report["pool"].blocked) == ("consumer", 1, 35)


@virtual
async def test_a_straggler_that_fills_the_window_counts_as_work():
    report = await finish(Flow([100] + [1] * 20).map(nap, concurrency=4, window=4, name="pool"))
    assert report.bottleneck == "pool"


@virtual
async def test_a_report_is_current_while_everything_waits():
    flow = Flow(Source()).buffer(5, name="queue").map(abs, concurrency=2, window=3, name="pool")
    async with flow.pipe(through, name="last").open() as items:
        assert items.report().bottleneck is None
        await anext(items)
        await asyncio.sleep(7)
        report = items.report()
    assert [(s.items_in, s.items_out, s.queued, s.blocked) for s in report.stages] == [
        (9, 4, 5, 7),
        (4, 1, 3, 7),
        (1, 1, 0, 7),
    ]
    assert report.bottleneck == "consumer"


@virtual
async def test_a_stage_that_is_stuck_is_named_before_it_gives_anything():
    with pytest.raises(TimeoutError):
        async with Flow([1]).map(forever, name="stuck").open() as items, asyncio.timeout(4):
            await anext(items)
    assert (items.report().bottleneck, items.report()["stuck"].working) == ("stuck", 4)


@virtual
async def test_unnamed_stages_are_not_reported():
    report = await finish(Flow([1]).map(nap, concurrency=2))
    assert (report.stages, report.bottleneck) == ((), None)
