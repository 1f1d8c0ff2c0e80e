"""The output of one running stage. It owns that stage and, through its inputs, all that is upstream."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

from streamflow.errors import AbortedError, StreamflowError
from streamflow.flow.cancel import CancelToken
from streamflow.flow.channel import Channel
from streamflow.flow.checks import check_iterable
from streamflow.flow.failures import StageGuard, add_stage_note, raise_first
from streamflow.flow.tasks import Checkpoint

EMPTY: Any = object()


class Abortable(ABC):
    """A stage's iterator whose `aclose` must know a failure from a reader that has simply had enough."""

    @abstractmethod
    def abort(self, cause: BaseException) -> None:
        """Hear, before being closed, that a later stage has failed or that the Flow was cancelled."""


class StageOutput:
    """An async iterator over `items` that is closed explicitly. Nothing runs until it is first read.

    A read runs inside the `inputs` too, so cancelling it ends them all, unless the stage has `own_tasks` to read them.
    A stage that awaits anything but its input does so inside a `guard`: its own, or that input's.
    """

    # As a slot, `__anext__` is the generator's own method, which saves a Python call for each item.
    __slots__ = ("__anext__", "_guards", "_owned", "depth", "guard", "inputs", "items", "label", "raw")

    def __init__(
        self,
        label: str,
        items: AsyncIterator[Any],
        *inputs: StageOutput,
        owns: Iterable[object] = (),
        guard: StageGuard | None = None,
        own_tasks: bool = False,
        depth: Callable[[], int] = int,
        raw: AsyncIterator[Any] | None = None,
    ) -> None:
        self.label = label
        self.items = items
        self.inputs = inputs
        self.guard = guard or StageGuard(label)
        self.depth = depth
        """How many items are queued in the stage."""
        self.raw = items if raw is None else raw
        """A user's async iterator with nothing around it, for a reader that enters `guard` and yields by itself."""
        self._owned = [*reversed([items, *owns])]
        self._guards: list[StageGuard] = [self.guard, *(g for each in inputs if not own_tasks for g in each._guards)]
        self.__anext__: Callable[[], Any] = items.__anext__
        for each in self._guards:
            each.on_cancel(self._mark_interrupted)

    def __aiter__(self) -> AsyncIterator[Any]:
        return self

    def through(self, label: str, upstream: StageOutput) -> StageOutput:
        """This output as that of the stage `label`, which a user's function has built on `upstream`."""
        output = StageOutput(label, self.items, self, depth=self.depth)
        output.inputs += (upstream,)  # closed with it; how it is read is that function's business
        return output

    def _mark_interrupted(self) -> None:
        self.__anext__ = partial(_read_after_cancellation, self.items)

    def abort(self, cause: BaseException) -> None:
        """Tell this stage and those before it that they are about to be closed because of a failure."""
        for each in (*self._owned, *self.inputs):
            if isinstance(each, Abortable | StageOutput):
                each.abort(cause)

    async def release(self) -> list[BaseException]:
        """Close this stage, then its inputs, once each and whatever happens. Returns all that was raised."""
        errors = []
        while self._guards:  # they refer back to this, which would wait for the garbage collector
            self._guards.pop().forget(self._mark_interrupted)
        while self._owned:
            resource = self._owned.pop()
            try:
                if aclose := getattr(resource, "aclose", None):
                    await aclose()
                elif isinstance(resource, Iterator) and (close := getattr(resource, "close", None)):
                    close()
            except BaseException as error:
                errors.append(add_stage_note(error, self.label))
        for output in self.inputs:
            errors += await output.release()
        return errors

    async def aclose(self, cause: BaseException | None = None) -> None:
        """Release everything. If that fails, raise the failure, or `cause` if that came first."""
        causes = [] if cause is None or isinstance(cause, GeneratorExit) else [cause]
        if causes:
            self.abort(causes[0])
        if errors := await self.release():
            raise_first([*causes, *errors])

    async def __aenter__(self) -> AsyncIterator[Any]:
        return self.items

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self.aclose(error)


async def _read_after_cancellation(items: AsyncIterator[Any]) -> Any:
    """A cancelled read ends the generators, which must not then look as if the data had run out."""
    with suppress(StopAsyncIteration):
        return await items.__anext__()
    raise StreamflowError(
        "a cancelled read has ended this Flow; to wait with a deadline, keep one read pending in a task",
        code="read_cancelled",
    )


def adopt(source: Any, label: str, drain: CancelToken | None = None) -> StageOutput:
    """Make an output of a user's iterable or async iterable, which ends early if `drain` is cancelled."""
    guard = StageGuard(label)
    if isinstance(source, AsyncIterable):
        reader = aiter(source)
        items = reader if drain is None else _read_until(drain, reader)
        owned = [reader] if drain is None else [items, reader]
        return StageOutput(label, _relay(items, guard), owns=owned, guard=guard, raw=items)
    check_iterable(f"the result of {label}", source)
    iterator = iter(source)
    rest = iterator if drain is None else _iterate_until(drain, iterator)
    return StageOutput(label, _lift(rest, guard), owns=[iterator], guard=guard)


def _iterate_until(drain: CancelToken, items: Iterator[Any]) -> Iterator[Any]:
    while not drain.cancelled and (item := next(items, EMPTY)) is not EMPTY:
        yield item


async def _read_until(drain: CancelToken, items: AsyncIterator[Any]) -> AsyncGenerator[Any, None]:
    """Interrupt a read that is waiting when `drain` is cancelled. What a channel has accepted still comes through."""
    while True:
        item = EMPTY
        try:
            with drain.scope():
                item = await anext(items, EMPTY)
        except AbortedError:
            if not drain.cancelled:
                raise
        if item is EMPTY:
            break
        yield item
    if isinstance(items, Channel):
        items.close()
        async for item in items:
            yield item


async def _lift(items: Iterator[Any], guard: StageGuard) -> AsyncGenerator[Any, None]:
    checkpoint, stride = Checkpoint(), 1
    with guard:
        for first in items:
            yield first
            for item in islice(items, stride - 1):
                yield item
            stride = await checkpoint.maybe_yield()


async def _relay(items: AsyncIterator[Any], guard: StageGuard) -> AsyncGenerator[Any, None]:
    checkpoint, countdown = Checkpoint(), 1
    with guard:
        async for item in items:
            yield item
            if not (countdown := countdown - 1):
                countdown = await checkpoint.maybe_yield()
