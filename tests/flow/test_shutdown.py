import asyncio
import time
from contextlib import suppress
from dataclasses import dataclass

import pytest

from streamflow.errors import AbortedError, StreamflowError
from streamflow.flow import CancelToken, ConcurrencyLimiter, Flow
from tests.flow.clock import now, virtual
from tests.flow.parts import Source, forever, listed, nap, notes, stalling, through

either_way = pytest.mark.parametrize("concurrency", [1, 3])


async def fail_after(seconds):
    await asyncio.sleep(seconds)
    raise ValueError(seconds)


async def fail_when_cancelled(item):
    try:
        return await forever() if item else item
    except asyncio.CancelledError:
        raise OSError(item) from None


@virtual
async def test_a_break_cancels_and_awaits_the_workers():
    ended = []

    async def work(seconds):
        try:
            return await nap(seconds)
        finally:
            ended.append(await nap(1))

    async with Flow([0, 99, 99]).map(work, concurrency=3).open() as items:
        async for _ in items:
            break
    assert (len(ended), now()) == (3, 2)


@virtual
async def test_stages_close_from_the_consumer_to_the_source():
    closed = []

    def stage(name):
        async def run(items):
            try:
                async for item in items:
                    yield item
            finally:
                closed.append(await nap(name))

        return run

    await Flow(Source()).pipe(stage(1)).pipe(stage(2)).map(abs, concurrency=2).pipe(stage(3)).take(1).drain()
    assert closed == [3, 2, 1]


@virtual
async def test_the_first_failure_is_raised_as_itself_at_once():
    with pytest.raises(ValueError, match=r"^1\n") as caught:
        await Flow([50, 1, 60]).map(fail_after, concurrency=3, name="fetch").buffer(2).pipe(through).drain()
    assert (notes(caught.value), now()) == ("in Flow stage 'fetch'", 1)


@pytest.mark.parametrize(
    ("flow", "label"),
    [
        (lambda: Flow("x").map(str).map(int).map(abs), "map(int)"),
        (lambda: Flow(map(int, "1x")).map(abs), "source"),
        (lambda: Flow(map(int, "123456x")).map(nap, concurrency=2), "source"),
        (lambda: Flow([1]).pipe(lambda items: (int("x") async for _ in items), name="parse"), "parse"),
    ],
)
@virtual
async def test_a_note_names_the_stage(flow, label):
    with pytest.raises(ValueError, match="invalid literal") as caught:
        await flow().drain()
    assert notes(caught.value) == f"in Flow stage {label!r}"


@virtual
async def test_a_frozen_exception_is_raised_as_itself():
    @dataclass(frozen=True)
    class Frozen(Exception):
        pass

    with pytest.raises(Frozen):
        await Flow(Source([], error=Frozen())).map(abs).drain()


@virtual
async def test_calls_under_way_finish_after_a_failure_upstream():
    seen = []
    with pytest.raises(OSError, match="disk"):
        await Flow(Source([2, 1], error=OSError("disk"))).map(nap, concurrency=4).tap(seen.append).drain()
    assert seen == [2, 1]


@virtual
async def test_a_stage_can_handle_a_failure_upstream():
    async def forgiving(items):
        with suppress(ValueError):
            async for item in items:
                yield item
        yield "handled"

    assert await Flow([1]).map(fail_after, concurrency=2).pipe(forgiving).collect() == ["handled"]


@virtual
async def test_the_consumer_s_error_wins_and_mentions_the_others():
    with pytest.raises(KeyError) as caught:
        async with Flow(range(14)).map(fail_when_cancelled, concurrency=14).open() as items:
            raise KeyError(await anext(items))
    assert "also failed with OSError(1)" in notes(caught.value)
    assert "also failed with 2 more errors" in notes(caught.value)


@virtual
async def test_a_failure_during_cancellation_reaches_the_loop_s_handler():
    reported = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: reported.append(context["exception"]))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(Flow([1]).map(fail_when_cancelled, concurrency=2).drain(), 1)
    assert [type(error) for error in reported] == [OSError]


@either_way
@virtual
async def test_a_stray_cancellation_is_a_failure(concurrency):
    future = asyncio.get_running_loop().create_future()
    future.cancel()
    with pytest.raises(StreamflowError, match="cancelled, but its Flow was not"):
        await Flow([1]).map(lambda _: future, concurrency=concurrency).drain()


@either_way
@pytest.mark.parametrize("error", [StopIteration, StopAsyncIteration])
@virtual
async def test_a_function_cannot_end_the_stream_by_accident(concurrency, error):
    def stop(_):
        raise error

    with pytest.raises(RuntimeError):
        await Flow([1]).map(stop, concurrency=concurrency).drain()


@either_way
@virtual
async def test_a_function_that_swallows_cancellation_still_stops(concurrency):
    async def stubborn(_):
        with suppress(asyncio.CancelledError):
            await forever()

    with pytest.raises(AbortedError):
        await Flow(Source()).map(stubborn, concurrency=concurrency).drain(token=CancelToken.after(1))


@virtual
async def test_a_token_is_noticed_at_the_next_item():
    token, source = CancelToken(), Source()
    with pytest.raises(AbortedError, match="enough"):
        async with Flow(source).open(token=token) as items:
            async for _ in items:
                token.cancel("enough")
    assert (source.reads, source.closes) == (1, 1)


@virtual
async def test_a_token_interrupts_the_consumer_too():
    with pytest.raises(AbortedError):
        async with Flow([1]).open(token=CancelToken.after(1)):
            await forever()


@virtual
async def test_a_token_cancelled_beforehand_closes_the_source_unread():
    token, source = CancelToken(), Source()
    token.cancel()
    with pytest.raises(AbortedError):
        await Flow(source).buffer(2).drain(token=token)
    assert (source.reads, source.closes) == (0, 1)


@pytest.mark.parametrize("stage", [lambda _: 1 + "", lambda _: None])
@virtual
async def test_a_stage_that_fails_to_start_leaves_no_source_open(stage):
    sources = [Source(), Source()]
    with pytest.raises(TypeError, match=r"pipe\(<lambda>\)"):
        await Flow(sources[0]).merge(Flow(sources[1]).pipe(stage)).drain()
    assert [source.closes for source in sources] == [1, 1]


@virtual
async def test_a_cancelled_read_is_never_mistaken_for_the_end():
    async with Flow(stalling([])).buffer(1).open() as items:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(items), 1)
        with pytest.raises(StreamflowError, match="a cancelled read has ended this Flow"):
            await anext(items)
        with pytest.raises(StreamflowError, match="a cancelled read has ended this Flow"):
            await listed(items)


# Each waits for 2 s or more in a different place.
WAITING = {
    "source": lambda: Flow(Source(range(3), delay=2)),
    "map": lambda: Flow([2, 2]).map(nap),
    "named map": lambda: Flow([2, 2]).map(nap, name="nap"),
    "concurrent map": lambda: Flow([2, 2]).map(nap, concurrency=2),
    "throttle": lambda: Flow(range(3)).throttle(0.5),
    "flat_map": lambda: Flow([2]).flat_map(lambda delay: Source(range(3), delay)),
    "pipe": lambda: Flow([2, 2]).pipe(lambda items: (await nap(item) async for item in items)),
    "zip": lambda: Flow(range(3)).zip(Source(delay=2)),
    "closing in concat": lambda: Flow(Source([], delay=0.995)).concat(Source(range(3), delay=2)),
    "timed batch": lambda: Flow(Source(range(3), delay=2)).batch(2, timeout=9),
}


@pytest.mark.parametrize("waiting", WAITING)
@pytest.mark.parametrize("then", [lambda f: f, lambda f: f.skip(0).batch(9).take(9), lambda f: f.pipe(Flow)])
@virtual
async def test_a_cancelled_loop_is_never_mistaken_for_the_end(waiting, then):
    async with then(WAITING[waiting]()).open() as items:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(listed(items), 1)
        for read in (listed, anext):
            with pytest.raises(StreamflowError, match="a cancelled read has ended this Flow"):
                await read(items)


@virtual
async def test_a_flow_that_stopped_its_own_stages_has_simply_ended():
    async with Flow(Source(delay=1)).map(nap).buffer(2).take(2).open() as items:
        assert (await listed(items), await listed(items)) == ([0, 1], [])


@pytest.mark.parametrize("waiting", WAITING)
@pytest.mark.parametrize("by_token", [False, True])
@virtual
async def test_cancellation_takes_effect_within_100_ms(waiting, by_token):
    token = CancelToken()
    task = asyncio.create_task(WAITING[waiting]().map(forever, concurrency=1000).buffer(8).drain(token=token))
    await nap(1)
    (token if by_token else task).cancel()
    with pytest.raises(AbortedError if by_token else asyncio.CancelledError):
        await task
    assert now() < 1.1


@pytest.mark.parametrize("source", [range, lambda count: Source(range(count))])
async def test_a_slow_plain_function_is_cancelled_after_one_call(source):
    calls = []

    def slow(item):
        calls.append(asyncio.get_running_loop().call_soon(task.cancel))
        time.sleep(0.02)

    task = asyncio.create_task(Flow(source(99)).map(slow).drain())
    with pytest.raises(asyncio.CancelledError):
        await task
    assert len(calls) == 1


@virtual
async def test_a_stage_s_cancelled_read_is_never_mistaken_for_the_end():
    async def impatient(items):
        reader = aiter(items)
        with suppress(TimeoutError):
            yield await asyncio.wait_for(anext(reader), 1)
        async for item in reader:
            yield item

    with pytest.raises(StreamflowError, match="a cancelled read has ended this Flow"):
        await Flow(Source(range(3), delay=2)).pipe(impatient).drain()


@virtual
async def test_cancelled_calls_free_their_slots_before_the_source_closes():
    limiter = ConcurrencyLimiter(2)

    async def pages():
        try:
            for page in range(9):
                yield page
        finally:
            async with limiter:  # one more request, to free a cursor
                await nap(1)

    task = asyncio.create_task(Flow(pages()).map(forever, concurrency=limiter).drain(token=CancelToken.after(1)))
    await nap(3)
    stuck = limiter.active
    limiter.resize(3)
    with pytest.raises(AbortedError):
        await task
    assert not stuck


@virtual
async def test_cancelling_every_task_as_a_program_ends_is_not_a_failure():
    task = asyncio.create_task(Flow(Source()).map(forever, concurrency=3).batch(5, timeout=1).drain())
    await nap(1)
    for each in asyncio.all_tasks() - {asyncio.current_task()}:
        each.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.parametrize("read_ahead", [lambda flow: flow.batch(5), lambda flow: flow.buffer(5)])
@virtual
async def test_a_failure_that_the_consumer_never_reached_is_raised_with_its_context(read_ahead):
    def source():
        yield 1
        try:
            raise KeyError
        finally:
            raise OSError("disk")

    with pytest.raises(OSError, match="disk") as caught:
        async with read_ahead(Flow(source())).open() as items:
            await anext(items)
    assert isinstance(caught.value.__context__, KeyError)
