"""Stages that run in their reader's task, read nothing ahead and start no task."""

from collections.abc import AsyncGenerator, Callable, Sequence
from inspect import isawaitable
from typing import Any

from streamflow.flow.cancel import CancelToken
from streamflow.flow.failures import Blaming
from streamflow.flow.link import STRIDE, Link, give_way

Items = AsyncGenerator[Any, None]


async def take(upstream: Link, count: int) -> Items:
    async with upstream as items:
        if count:
            async for item in items:
                yield item
                if not (count := count - 1):
                    break


async def skip(upstream: Link, count: int) -> Items:
    async for item in upstream.items:
        if count:
            count -= 1
        else:
            yield item


async def batch(upstream: Link, size: int) -> Items:
    gathered = []
    try:
        async for item in upstream.items:
            gathered.append(item)
            if len(gathered) == size:
                yield gathered
                gathered = []
    except Exception:
        if gathered:
            yield gathered
        raise
    if gathered:
        yield gathered


async def flat_map(upstream: Link, function: Callable[[Any], Any], label: str, connect: Callable[[Any], Link]) -> Items:
    countdown, deadline = STRIDE, 0.0
    with Blaming(label):
        async for item in upstream.items:
            result = function(item)
            if type(result) not in _CONTAINERS and isawaitable(result):
                result = await result
            if type(result) in _CONTAINERS:
                for part in result:
                    yield part
                    if not (countdown := countdown - 1):
                        countdown, deadline = STRIDE, await give_way(deadline)
            else:
                async with connect(result) as parts:
                    async for part in parts:
                        yield part


# Iterables with nothing to close.
_CONTAINERS = frozenset({list, tuple, range, str, set, dict})


async def concat(links: Sequence[Link]) -> Items:
    for link in links:
        async with link as items:
            async for item in items:
                yield item


async def zip_together(links: Sequence[Link]) -> Items:
    first, *others = links
    reads = [link.items.__anext__ for link in others]
    async for item in first.items:
        row = [item]
        try:
            for read in reads:
                row.append(await read())
        except StopAsyncIteration:
            break
        yield tuple(row)


async def until_cancelled(upstream: Link, token: CancelToken) -> Items:
    """Notice the token at the very next item, though no await may suspend until much later."""
    token.raise_if_cancelled()
    async for item in upstream.items:
        if token.cancelled:
            break
        yield item
        if token.cancelled:
            break
    token.raise_if_cancelled()
