"""Turns the description of a chain into outputs, and owns them while the Flow is open."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby
from types import TracebackType
from typing import Any, Generic, Self, TypeVar, cast

from streamflow.errors import AbortedError, StreamflowError
from streamflow.flow.buffers import MERGE_BURST, Buffer
from streamflow.flow.cancel import CancelToken
from streamflow.flow.channel import Channel
from streamflow.flow.concurrent_map import ConcurrentMap
from streamflow.flow.deadlock import DeadlockDetector, Reader
from streamflow.flow.errors import StageGuard, is_stray, suppressed_errors
from streamflow.flow.operators import Frontier, MapSpec, run_inline, until_cancelled
from streamflow.flow.stage_output import FlowReport, Probe, StageOutput, StageReport, adopt

T_co = TypeVar("T_co", covariant=True)

_SOURCE = "source"  # the label of a source that is no stage's result


@dataclass(frozen=True, slots=True)
class Stage:
    """Any operator that is not a `MapSpec`. `build` gets its label, its input and the wiring."""

    label: str
    name: str | None
    build: Callable[[str, StageOutput, Wiring], StageOutput]


class Chain:
    """A source and the stages after it."""

    __slots__ = ("_source", "_stages")
    _source: object
    _stages: tuple[MapSpec | Stage, ...]


class _SingleUse:
    """An iterator as a source. The Flow that reads it also closes it, so a second run would find nothing."""

    def __init__(self, iterator: object) -> None:
        self._iterator = iterator

    def take(self) -> object:
        iterator, self._iterator = self._iterator, None
        if iterator is None:
            raise StreamflowError(
                "this Flow's source is an iterator, which an earlier run has used up; "
                "make a new Flow on a new iterator, or give it a collection",
                code="source_used",
            )
        return iterator


def single_use(source: object) -> object:
    """`source` as a chain keeps it: an iterator is marked, so that a second run raises."""
    return _SingleUse(source) if isinstance(source, Iterator | AsyncIterator) else source


class Wiring:
    """Builds outputs. Nothing starts until the last is read, and closing that one closes them all."""

    def __init__(self, drain: CancelToken | None = None) -> None:
        self._drain = drain
        self.reporters: list[Callable[[], StageReport]] = []
        self._outputs: list[StageOutput] = []

    def connect(self, source: object, label: str = _SOURCE) -> StageOutput:
        if isinstance(source, _SingleUse):
            source = source.take()
        if isinstance(source, StageOutput):
            return self._keep(source)
        if not isinstance(source, Chain):
            with StageGuard(label):
                return self._keep(adopt(source, label, self._drain if label == _SOURCE else None))
        origin = source._source.take() if isinstance(source._source, _SingleUse) else source._source
        output = self.connect(origin, label)
        detector = DeadlockDetector(origin) if isinstance(origin, Channel) else None
        for fused, group in groupby(source._stages, lambda s: isinstance(s, MapSpec) and s.inline and s.name is None):
            for stages in [[*group]] if fused else ([stage] for stage in group):
                if not all(isinstance(s, MapSpec) and s.follow is None and s.timeout is None for s in stages):
                    detector = None  # from here on, nothing shows whether the channel will be read again
                output = self._keep(self._attach(stages, output, detector))
        return output

    async def open(self, source: object, label: str = _SOURCE) -> StageOutput:
        """Connect `source`. If that fails halfway, close whatever has been built."""
        try:
            return self.connect(source, label)
        except BaseException as error:
            await StageOutput(label, adopt((), label), *reversed(self._outputs)).aclose(error)
            raise

    def _keep(self, output: StageOutput) -> StageOutput:
        self._outputs.append(output)
        return output

    def _attach(
        self, stages: Sequence[MapSpec | Stage], upstream: StageOutput, detector: DeadlockDetector | None
    ) -> StageOutput:
        """Build one stage, or several unnamed inline ones as a single loop."""
        stage = stages[0]
        if isinstance(stage, MapSpec) and not stage.inline:
            if stage.follow is not None:
                frontier = Frontier(stage.follow)
                seeds = StageOutput(upstream.label, frontier.count_seeds(upstream.items), upstream)
                followed = self.connect(frontier.followed())
                upstream = Buffer(stage.label, seeds, followed, capacity=1, burst=MERGE_BURST).output()
                stage = replace(stage, wrappers=(*stage.wrappers, frontier.wrap))
            concurrent = ConcurrentMap(upstream, stage)
            if stage.name is not None:
                self.reporters.append(concurrent.report)
            if detector is not None:
                detector.add(concurrent)
            return concurrent.output()
        if stage.name is not None and not isinstance(upstream, Probe):
            upstream = Probe(upstream)
        if isinstance(stage, Stage):
            output = stage.build(stage.label, upstream, self)
        else:
            output = run_inline(upstream, [each for each in stages if isinstance(each, MapSpec)])
            if detector is not None:
                detector.add(cast(Reader, output.items))
        if stage.name is not None and isinstance(upstream, Probe):
            output = Probe(output)
            self.reporters.append(partial(output.report, stage.name, upstream))
        return output


class RunningFlow(Generic[T_co]):
    """An open Flow: an async iterator over its items, inside the `async with` that owns its tasks and sources."""

    def __init__(self, chain: Chain, token: CancelToken | None, drain: CancelToken | None) -> None:
        for name, given in (("token", token), ("drain", drain)):
            if given is not None and not isinstance(given, CancelToken):
                raise TypeError(f"{name} must be a CancelToken, not {type(given).__name__}")
        self._chain = chain
        self._token = token
        self._wiring = Wiring(drain)
        self._scope = ExitStack()
        self._output: StageOutput | None = None
        self._clock: Callable[[], float] = float
        self._opened = 0.0
        self._closed: float | None = None

    def report(self) -> FlowReport:
        """A snapshot of the named stages. It can also be taken after the Flow has closed."""
        elapsed = (self._clock() if self._closed is None else self._closed) - self._opened
        return FlowReport(tuple(report() for report in self._wiring.reporters), elapsed)

    async def __aenter__(self) -> Self:
        if self._output is not None:
            raise RuntimeError("this Flow has been entered before: call flow.open() again")
        self._clock = asyncio.get_running_loop().time
        self._opened = self._clock()
        self._output = output = await self._wiring.open(self._chain)
        if self._token is not None:
            self._output = StageOutput(output.label, until_cancelled(output, self._token), output)
            try:
                self._scope.enter_context(self._token.scope())
            except AbortedError as error:
                await self._output.aclose(error)
                raise
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            try:
                self._scope.__exit__(kind, error, traceback)  # first, so that the token cannot interrupt the cleanup
            except AbortedError as aborted:
                error = aborted
                raise
            finally:
                await self._entered().aclose(error)
        except asyncio.CancelledError as cancellation:
            error = cancellation
            raise
        finally:
            self._closed = self._clock()
            # A program that ends cancels every task, so its stages' cancellations were not stray after all.
            if error is not None and (failures := [each for each in suppressed_errors(error) if not is_stray(each)]):
                # A cancellation has to pass through, and nobody reads its notes.
                context = {"message": "A Flow failed while it was being cancelled", "exception": failures[0]}
                asyncio.get_running_loop().call_exception_handler(context)

    def __aiter__(self) -> AsyncIterator[T_co]:
        return self._entered()

    def __anext__(self) -> Coroutine[Any, Any, T_co]:
        read: Coroutine[Any, Any, T_co] = self._entered().__anext__()
        return read

    def _entered(self) -> StageOutput:
        if self._output is None:
            raise TypeError("enter it first: `async with flow.open() as items: async for item in items: ...`")
        return self._output
