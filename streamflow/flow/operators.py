"""Stages that run in their reader's task, read nothing ahead and start no task."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import suppress
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from streamflow.flow.cancel import CancelToken
from streamflow.flow.failures import StageGuard
from streamflow.flow.limiters import RateLimiter
from streamflow.flow.mapping import is_awaitable
from streamflow.flow.stage_output import StageOutput, adopt
from streamflow.flow.tasks import Checkpoint

Items = AsyncGenerator[Any, None]

# These need no closing once they have run to their end, which saves flat_map an output for each item.
_COMMON = frozenset({list, tuple, range, str, set, dict, GeneratorType, AsyncGeneratorType})


async def take(upstream: StageOutput, count: int) -> Items:
    async with upstream as items:
        if count:
            async for item in items:
                yield item
                if not (count := count - 1):
                    break


async def skip(upstream: StageOutput, count: int) -> Items:
    async for item in upstream.items:
        if count:
            count -= 1
        else:
            yield item


async def batch(upstream: StageOutput, size: int) -> Items:
    gathered = []
    try:
        async for item in upstream.items:
            gathered.append(item)
            if len(gathered) == size:
                yield gathered
                gathered = []
    except Exception:
        if gathered:
            with suppress(GeneratorExit):  # a reader that stops after this last batch still gets the failure
                yield gathered
        raise
    if gathered:
        yield gathered


async def throttle(upstream: StageOutput, rate: float | RateLimiter) -> Items:
    limiter = rate if isinstance(rate, RateLimiter) else RateLimiter(rate)
    with upstream.guard:
        async for item in upstream.items:
            if not limiter.try_acquire(1.0):
                await limiter.acquire(1.0)
            yield item


async def flat_map(
    upstream: StageOutput,
    function: Callable[[Any], Any],
    label: str,
    open_source: Callable[[Any, str], Awaitable[StageOutput]],
) -> Items:
    checkpoint, countdown = Checkpoint(), 1
    with upstream.guard, StageGuard(label):
        async for item in upstream.items:
            parts = function(item)
            if type(parts) not in _COMMON and is_awaitable(type(parts)):
                parts = await parts
            if type(parts) not in _COMMON:
                async with await open_source(parts, label) as parts:
                    async for part in parts:
                        yield part
            elif type(parts) is AsyncGeneratorType:
                try:
                    async for part in parts:
                        yield part
                        if not (countdown := countdown - 1):
                            countdown = await checkpoint.maybe_yield()
                except BaseException as error:
                    await StageOutput(label, parts).aclose(error)
                    raise
            else:
                try:
                    for part in parts:
                        yield part
                        if not (countdown := countdown - 1):
                            countdown = await checkpoint.maybe_yield()
                except BaseException as error:
                    await adopt(parts, label).aclose(error)
                    raise


async def concat(outputs: Sequence[StageOutput]) -> Items:
    for output in outputs:
        with output.guard:
            async with output as items:
                async for item in items:
                    yield item


async def zip_rows(outputs: Sequence[StageOutput]) -> Items:
    first, *others = outputs
    reads = [output.items.__anext__ for output in others]
    async for item in first.items:
        row = [item]
        try:
            for read in reads:
                row.append(await read())
        except StopAsyncIteration:
            break
        yield tuple(row)


async def until_cancelled(upstream: StageOutput, token: CancelToken) -> Items:
    """Notice the token at the very next item, though no await may suspend until much later."""
    token.raise_if_cancelled()
    async for item in upstream.items:
        if token.cancelled:
            break
        yield item
        if token.cancelled:
            break
    token.raise_if_cancelled()
