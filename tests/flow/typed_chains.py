"""Read by mypy and pyright, never run. Every `assert_type` must hold, and every ignored error must occur."""

# pyright: reportUnnecessaryTypeIgnoreComment=error

from collections.abc import AsyncIterable, AsyncIterator
from typing import TypeGuard, assert_type

from streamflow.flow import Channel, Flow


async def fetch(number: int) -> bytes:
    return bytes(number)


async def pages(number: int) -> list[str]:
    return [str(number)]


async def halves(items: AsyncIterable[int]) -> AsyncIterator[float]:
    async for item in items:
        yield item / 2


async def total(items: AsyncIterable[int]) -> int:
    return sum([item async for item in items])


def present(item: int | None) -> TypeGuard[int]:
    return item is not None


async def chains(channel: Channel[str], maybe: list[int | None]) -> None:
    numbers = Flow(range(3))
    assert_type(numbers, Flow[int])
    assert_type(Flow(numbers), Flow[int])
    assert_type(Flow(channel), Flow[str])
    assert_type(numbers.map(fetch, concurrency=2), Flow[bytes])
    assert_type(numbers.map(lambda n: fetch(n)).map(lambda data: data.hex()), Flow[str])
    assert_type(numbers.filter(lambda n: n > 1).tap(fetch).take(1).skip(1).buffer(1).throttle(1), Flow[int])
    assert_type(Flow(maybe).filter(present), Flow[int])
    assert_type(numbers.map(fetch).retry().catch(print), Flow[bytes])
    assert_type(numbers.map(fetch).recover(lambda error, item: error), Flow[bytes | Exception])
    assert_type(numbers.map(str).recover(lambda error, item: fetch(0)), Flow[str | bytes])
    assert_type(numbers.flat_map(pages), Flow[str])
    assert_type(numbers.flat_map(lambda n: pages(n)), Flow[str])
    assert_type(numbers.flat_map(lambda n: [n / 2]), Flow[float])
    assert_type(numbers.flat_map(lambda n: halves(Channel[int](n))), Flow[float])
    assert_type(numbers.batch(2).flat_map(lambda batch: Flow(batch).map(fetch)), Flow[bytes])
    assert_type(numbers.pipe(halves).batch(2), Flow[list[float]])
    assert_type(numbers.pipe(lambda items: Flow(items).map(fetch)), Flow[bytes])
    assert_type(numbers.merge(channel), Flow[int | str])
    assert_type(numbers.concat(numbers), Flow[int])
    assert_type(numbers.zip(channel, numbers.map(fetch)), Flow[tuple[int, str, bytes]])
    assert_type(await numbers.collect(), list[int])
    assert_type(await numbers.broadcast(total, lambda items: Flow(items).collect()), tuple[int, list[int]])
    async with numbers.map(fetch).open() as items:
        async for item in items:
            assert_type(item, bytes)

    Flow(channel).map(fetch)  # type: ignore
    numbers.map(fetch, concurency=2)  # type: ignore
    aiter(numbers)  # type: ignore
