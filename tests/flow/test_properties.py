import asyncio
import itertools
import os
from contextlib import nullcontext

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from streamflow.errors import AbortedError
from streamflow.flow import CancelToken, Flow
from tests.flow import chains
from tests.flow.chains import ALL, IN_ORDER, ITEMWISE, ONE_TO_ONE, REORDERING, Injected, World, build, model
from tests.flow.clock import run
from tests.flow.parts import Source, listed, notes, through

seeded = settings(
    max_examples=int(os.environ.get("FLOW_EXAMPLES", "80")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
sizes = st.integers(0, 20)
INTERRUPTIONS = {
    "token": AbortedError,
    "cancel": asyncio.CancelledError,
    "cancel again and again": asyncio.CancelledError,
    "token and cancel": asyncio.CancelledError,
    "timeout": TimeoutError,
}


@pytest.fixture(autouse=True)
def give_way_by_count_alone(monkeypatch):
    """Otherwise the order of tasks would depend on how fast the machine is."""
    monkeypatch.setattr("streamflow.flow.tasks.SLICE", -1)
    monkeypatch.setattr("streamflow.flow.tasks.TOO_LONG", float("inf"))


@seeded
@given(chains.chains(IN_ORDER), chains.sources, sizes, chains.delays)
def test_results_equal_the_sequential_model(chain, source, size, delays):
    async def main():
        world = World(delays)
        assert await build(world, source, range(size), chain).collect() == model(range(size), chain)
        world.assert_tidy()

    run(main())


@seeded
@given(chains.chains(ITEMWISE | REORDERING), chains.sources, sizes, chains.delays)
def test_reordering_loses_and_repeats_nothing(chain, source, size, delays):
    async def main():
        world = World(delays)
        assert sorted(await build(world, source, range(size), chain).collect()) == sorted(model(range(size), chain))
        world.assert_tidy()

    run(main())


@seeded
@given(chains.chains([*ONE_TO_ONE, "unordered"]), chains.sources, chains.delays, st.sampled_from([0, 1, 1000]))
def test_items_held_never_exceed_the_stated_bound(chain, source, delays, pause):
    # The chain's own buffers, and the one item on its way to the consumer.
    bound = sum(ALL[operator].holds(n) for operator, n, _ in chain) + 1
    consumed = 0

    def items():
        for read in itertools.count(1):
            assert read - consumed <= bound
            yield read

    async def main():
        nonlocal consumed
        async with build(World(delays), source, items(), chain).take(12).open() as results:
            async for _ in results:
                consumed += 1
                await asyncio.sleep(pause)

    run(main())
    assert consumed == 12


@seeded
@given(chains.chains(ALL), chains.sources, chains.delays, st.integers(0, 8), st.booleans())
def test_leaving_early_leaves_nothing_behind(chain, source, delays, count, by_error):
    async def main():
        world = World(delays)
        with pytest.raises(LookupError) if by_error else nullcontext():
            async with build(world, source, range(20), chain).open() as items:
                for _ in range(count):
                    await anext(items, None)
                if by_error:
                    raise LookupError
        world.assert_tidy()

    run(main())


@seeded
@given(
    chains.chains(IN_ORDER),
    chains.sources,
    chains.delays,
    st.sets(st.integers(1, 40), min_size=1, max_size=4),
    st.integers(1, 30),
)
def test_no_error_is_swallowed(chain, source, delays, faults, count):
    async def main():
        world, results, caught = World(delays, faults), [], None
        try:
            async with build(world, source, range(15), chain).open() as items:
                async for item in items:
                    results.append(item)
                    if len(results) == count:
                        break
        except Injected as error:
            caught = error
        world.assert_tidy()
        assert bool(caught) == bool(world.raised)
        assert not caught or "in Flow stage" in notes(caught)
        replaced = [error.__context__ for error in world.raised]  # by a `finally` that failed as well
        assert all(error is caught or repr(error) in notes(caught) or error in replaced for error in world.raised)
        if not any(operator == "sum" for operator, _, _ in chain):  # a batch cut short has another sum
            assert results == model(range(15), chain)[: len(results)]

    run(main())


async def interrupt_at(turn, how, world, flow):
    """Run `flow`, interrupting it at that turn of the loop. Returns its items, or None if it was interrupted."""
    loop, token, timeout = asyncio.get_running_loop(), CancelToken(), asyncio.timeout(None)
    interrupted = False

    async def consume():
        async with timeout:
            return await flow.collect(token=token if "token" in how else None)

    def interrupt():
        nonlocal interrupted
        if task.done():
            return
        interrupted = True
        if "token" in how:
            token.cancel()
        if "cancel" in how:
            task.cancel()
        if how == "timeout":
            timeout.reschedule(loop.time())

    def on_turn(turns):
        if turns == turn or (turn < turns < turn + 12 and "again" in how):
            loop.call_soon(interrupt)

    task = asyncio.create_task(consume())
    await asyncio.sleep(0)
    turns, select = itertools.count(), loop.selector.select
    loop.selector.select = lambda timeout: on_turn(next(turns)) or select(0 if loop._ready else timeout)
    try:
        results = await task
    except INTERRUPTIONS[how]:
        assert interrupted
        results = None
    finally:
        del loop.selector.select
    # A token or a timeout takes a turn to arrive, and the Flow may have ended by then.
    assert results is None or not (interrupted and "cancel" in how)
    assert "cancel" in how or not task.cancelling()
    world.assert_tidy()
    return results


@seeded
@given(chains.chains(ALL), chains.sources, chains.delays, st.integers(0, 60), st.sampled_from(sorted(INTERRUPTIONS)))
def test_an_interruption_leaves_nothing_behind(chain, source, delays, turn, how):
    world = World(delays)
    run(interrupt_at(turn, how, world, build(world, source, range(12), chain)))


@pytest.mark.parametrize("how", INTERRUPTIONS)
def test_an_interruption_at_every_suspension_in_turn(how):
    chain = [(name, 2, True) for name in ("limiter", "pipe", "timed batch", "take", "concat", "zip", "window")]
    for turn in itertools.count():
        world = World([0, 0.7, 0.1])
        if results := run(interrupt_at(turn, how, world, build(world, "async", range(4), chain))):
            break
    assert turn > 30
    assert results == model(range(4), chain)


async def instant(item):
    return item


ENDLESS = {
    "iterator": lambda: Flow(itertools.count()),
    "async iterator": lambda: Flow(Source()),
    "inline steps": lambda: Flow(itertools.count()).map(instant).filter(lambda _: False),
    "inline steps, async source": lambda: Flow(Source()).filter(lambda _: False),
    "pool": lambda: Flow(itertools.count()).map(instant, concurrency=4, window=10**9),
    "pool that drops all": lambda: Flow(itertools.count()).filter(lambda _: False, concurrency=4),
    "buffer": lambda: Flow(itertools.count()).buffer(10**9),
    "batch": lambda: Flow(itertools.count()).batch(10**9),
    "skip": lambda: Flow(itertools.count()).skip(10**12),
    "throttle": lambda: Flow(itertools.count()).throttle(1e30),
    "merge": lambda: Flow(itertools.count()).merge(Source()),
    "flat_map to nothing": lambda: Flow(itertools.count()).flat_map(lambda _: []),
    "flat_map to a range": lambda: Flow([10**12]).flat_map(range),
    "flat_map to a generator": lambda: Flow([0]).flat_map(lambda _: through(Source())),
    "pipe": lambda: Flow([]).pipe(lambda _: through(Source())),
}


@pytest.mark.parametrize("name", ENDLESS)
async def test_a_fast_source_never_starves_a_timer(name):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.003):
            await ENDLESS[name]().drain()


@seeded
@given(chains.chains(IN_ORDER), sizes, chains.delays, st.integers(1, 3), st.integers(0, 6))
def test_broadcast_gives_each_consumer_the_model_s_results(chain, size, delays, buffer, count):

    async def main():
        world, expected = World(delays), model(range(size), chain)
        results = await build(world, "async", range(size), chain).broadcast(
            listed,
            lambda items: Flow(items).map(world.work).collect(),
            lambda items: Flow(items).take(count).collect(),
            buffer=buffer,
        )
        assert results == (expected, expected, expected[:count])
        world.assert_tidy()

    run(main())
