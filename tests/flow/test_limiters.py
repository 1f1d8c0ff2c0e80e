import asyncio
import pickle

import pytest
from pytest import approx

from streamflow.errors import ConfigError
from streamflow.flow import Backoff, ConcurrencyLimiter, RateLimiter
from tests.flow.clock import now, run, virtual


async def admitted(limiter, *cost):
    await limiter.acquire(*cost)
    return now()


def test_backoff_doubles_to_its_maximum_and_jitters_downwards():
    assert [Backoff(jitter=0).delay(attempt) for attempt in (1, 2, 5, 6, 10**6)] == [0.5, 1, 8, 8, 8]
    delays = {Backoff().delay(2) for _ in range(50)}
    assert len(delays) > 1
    assert 0.75 <= min(delays) <= max(delays) <= 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: Backoff(-1),
        lambda: Backoff(jitter=2),
        lambda: RateLimiter(0),
        lambda: RateLimiter(float("nan")),
        lambda: RateLimiter(1, burst=0),
        lambda: RateLimiter(1).try_acquire(-1),
        lambda: ConcurrencyLimiter(0),
        lambda: ConcurrencyLimiter(1).resize(1.5),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(ConfigError, match="must be"):
        make()


def test_limiters_pickle_after_use():
    rate, slots = RateLimiter(3, burst=2), ConcurrencyLimiter(4)
    run(rate.acquire())
    rate, slots, backoff = pickle.loads(pickle.dumps((rate, slots, Backoff(1))))
    assert (rate.rate, rate.burst, slots.limit, backoff) == (3, 2, 4, Backoff(1))


@virtual
async def test_rate_is_first_come_first_served_with_debt():
    limiter = RateLimiter(10, burst=10)
    times = await asyncio.gather(*(admitted(limiter, cost) for cost in (8, 5, 1, 30, 1)))
    assert times == approx([0, 0.3, 0.4, 1.4, 3.5])


@virtual
async def test_idle_time_buys_no_more_than_the_burst():
    limiter = RateLimiter(1, burst=2)
    await limiter.acquire()
    await asyncio.sleep(100)
    limiter.refund(50)
    assert [await admitted(limiter) for _ in range(3)] == approx([100, 100, 101])


@virtual
async def test_rate_changes_and_refunds_reach_those_waiting():
    limiter = RateLimiter(1, burst=10)
    await limiter.acquire(10)
    waiter = asyncio.create_task(admitted(limiter, 10))
    await asyncio.sleep(2)
    assert limiter.waiting == 1
    limiter.refund(5)
    limiter.refund(-1)
    limiter.rate = 2
    assert await waiter == approx(4)


@virtual
async def test_the_burst_can_be_changed_with_the_rate():
    limiter = RateLimiter(1)
    limiter.adjust(2, burst=3)
    await asyncio.sleep(10)
    assert [await admitted(limiter) for _ in range(4)] == approx([10, 10, 10, 10.5])


@virtual
async def test_a_cancelled_wait_costs_nothing_and_holds_up_nobody():
    limiter = RateLimiter(1, burst=10)
    await limiter.acquire(10)
    large, small = (asyncio.create_task(admitted(limiter, cost)) for cost in (10, 1))
    await asyncio.sleep(2)
    large.cancel()
    assert await small == 2
    assert await admitted(limiter, 2) == approx(3)


@virtual
async def test_late_timers_do_not_lower_the_rate():
    loop, limiter = asyncio.get_running_loop(), RateLimiter(10_000)
    select = loop.selector.select
    loop.selector.select = lambda timeout: select(timeout and max(timeout, 0.001))
    for _ in range(1000):
        await limiter.acquire()
    assert now() == approx(0.1, rel=0.02)


@virtual
async def test_resizing_admits_or_holds_back_waiters():
    limiter = ConcurrencyLimiter(1)

    async def hold():
        async with limiter:
            started = now()
            await asyncio.sleep(10)
        return started

    holders = asyncio.gather(*(hold() for _ in range(5)))
    await asyncio.sleep(1)
    assert (limiter.active, limiter.waiting, limiter.try_acquire()) == (1, 4, False)
    limiter.resize(3)
    limiter.resize(1)
    assert await holders == [0, 1, 1, 11, 21]
    with pytest.raises(RuntimeError, match="more often"):
        limiter.release()


@pytest.mark.parametrize("granted_first", [True, False])
@virtual
async def test_a_cancelled_waiter_passes_its_slot_on(granted_first):
    limiter = ConcurrencyLimiter(1)
    await limiter.acquire()
    first, second = (asyncio.create_task(limiter.acquire()) for _ in range(2))
    await asyncio.sleep(1)
    for act in (limiter.release, first.cancel)[:: 1 if granted_first else -1]:
        act()
    await second
    assert (limiter.active, limiter.waiting) == (1, 0)
