"""A `Link` is the output of one running stage. It owns that stage and, through its inputs, all that is upstream."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from time import perf_counter
from typing import Any

from streamflow.errors import StreamflowError
from streamflow.flow.checks import check_iterable
from streamflow.flow.failures import Blaming, blame, raise_first
from streamflow.flow.tasks import Turn

EMPTY: Any = object()


class Link:
    """An async iterator that is closed explicitly. Nothing runs until it is first read."""

    __slots__ = ("blaming", "depth", "inputs", "items", "label", "poll", "raw", "reads_through", "resources", "runs")

    def __init__(self, label: str, items: AsyncIterator[Any], *inputs: Link, owns: Iterable[object] = ()) -> None:
        self.label = label
        self.items = items
        self.inputs = inputs
        # A stage that awaits anything but its input does so inside a link's `blaming`: its own, or that input's.
        self.blaming = Blaming(label)
        # The inputs that a read of this link runs in, and which a cancelled read therefore ends too.
        self.reads_through = inputs
        self.resources = [*reversed([items, *owns])]
        self.depth: Callable[[], int] = int
        # Gives the next item, or EMPTY, without suspending, so any task may call it.
        self.poll: Callable[[], Any] | None = None
        # Quicker ways to read than `items`, for a reader that blames `label` and gives way to the loop itself:
        # a user's async iterator with nothing around it, and a synchronous source as lazy runs of items.
        self.raw = items
        self.runs: AsyncIterator[Iterator[Any]] | None = None

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    async def __anext__(self) -> Any:
        try:
            return await self.items.__anext__()
        except StopAsyncIteration:
            if not self.interrupted:
                raise
        raise StreamflowError(
            "a cancelled read has ended this Flow; to wait with a deadline, keep one read pending in a task",
            code="read_cancelled",
        )

    @property
    def interrupted(self) -> bool:
        """Whether a cancelled read has ended the generators, which then look as if the data had run out."""
        return self.blaming.cancelled or any(link.interrupted for link in self.reads_through)

    async def release(self) -> list[BaseException]:
        """Close this stage, then its inputs, once each and whatever happens. Returns all that was raised."""
        errors = []
        while self.resources:
            resource = self.resources.pop()
            try:
                if aclose := getattr(resource, "aclose", None):
                    await aclose()
                elif isinstance(resource, Iterator) and (close := getattr(resource, "close", None)):
                    close()
            except BaseException as error:
                errors.append(blame(error, self.label))
        for link in self.inputs:
            errors += await link.release()
        return errors

    async def aclose(self, cause: BaseException | None = None) -> None:
        """Release everything. If that fails, raise the failure, or `cause` if that came first."""
        if errors := await self.release():
            raise_first(errors if cause is None or isinstance(cause, GeneratorExit) else [cause, *errors])

    async def __aenter__(self) -> AsyncIterator[Any]:
        return self.items

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self.aclose(error)


def adopt(source: Any, label: str) -> Link:
    """Make a link of a user's iterable or async iterable."""
    blaming = Blaming(label)
    if isinstance(source, AsyncIterable):
        items = aiter(source)
        link = Link(label, _relay(items, blaming), owns=[items])
        link.raw = items
    else:
        check_iterable(f"the result of {label}", source)
        iterator = iter(source)
        runs = _split(iterator)
        link = Link(label, _lift(runs, blaming), owns=[runs, iterator])
        link.runs = runs
        link.poll = partial(next, iterator, EMPTY)
    link.blaming = blaming
    return link


async def _split(iterator: Iterator[Any]) -> AsyncGenerator[Iterator[Any], None]:
    turn, stride = Turn(), 1
    for first in iterator:
        yield chain((first,), islice(iterator, stride - 1))
        if perf_counter() >= turn.due:
            stride = await turn.give_way()


async def _lift(runs: AsyncIterator[Iterator[Any]], blaming: Blaming) -> AsyncGenerator[Any, None]:
    with blaming:
        async for run in runs:
            for item in run:
                yield item


async def _relay(items: AsyncIterator[Any], blaming: Blaming) -> AsyncGenerator[Any, None]:
    turn, countdown = Turn(), 1
    with blaming:
        async for item in items:
            yield item
            if not (countdown := countdown - 1):
                countdown = await turn.give_way()
