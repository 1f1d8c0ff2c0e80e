"""Turns the description of a chain into links, and owns them while the Flow is open."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from types import TracebackType
from typing import Any, Generic, Self, TypeVar

from streamflow.errors import AbortedError
from streamflow.flow.cancel import CancelToken
from streamflow.flow.failures import Blaming, is_stray, overtaken
from streamflow.flow.link import Link, adopt
from streamflow.flow.operators import until_cancelled
from streamflow.flow.pool import Pool
from streamflow.flow.report import FlowReport, Probe, StageReport
from streamflow.flow.steps import Step, run_inline

T_co = TypeVar("T_co", covariant=True)


@dataclass(frozen=True, slots=True)
class Stage:
    """Any operator that is not a `Step`. `build` gets its label, its input and the wiring."""

    label: str
    name: str | None
    build: Callable[[str, Link, Wiring], Link]


class Chain:
    """A source and the stages after it."""

    __slots__ = ("_source", "_stages")
    _source: object
    _stages: tuple[Step | Stage, ...]


class Wiring:
    """Builds links. Nothing starts until the last is read, and closing that one closes them all."""

    def __init__(self) -> None:
        self.reporters: list[Callable[[], StageReport]] = []
        self._links: list[Link] = []

    def connect(self, source: object, label: str = "source") -> Link:
        if not isinstance(source, Chain):
            with Blaming(label):
                return self._keep(source if isinstance(source, Link) else adopt(source, label))
        link = self.connect(source._source, label)
        for fused, stages in groupby(source._stages, lambda s: isinstance(s, Step) and s.inline and s.name is None):
            if fused:
                link = self._keep(run_inline(link, [stage for stage in stages if isinstance(stage, Step)]))
            else:
                for stage in stages:
                    link = self._keep(self._attach(stage, link))
        return link

    async def open(self, source: object, label: str = "source") -> Link:
        """Connect `source`. If that fails halfway, close whatever has been built."""
        try:
            return self.connect(source, label)
        except BaseException as error:
            await Link(label, adopt((), label), *reversed(self._links)).aclose(error)
            raise

    def _keep(self, link: Link) -> Link:
        self._links.append(link)
        return link

    def _attach(self, stage: Step | Stage, upstream: Link) -> Link:
        if isinstance(stage, Step) and not stage.inline:
            pool = Pool(upstream, stage)
            if stage.name is not None:
                self.reporters.append(pool.report)
            return pool.link()
        if stage.name is None:
            return self._build(stage, upstream)
        inlet = upstream if isinstance(upstream, Probe) else Probe(upstream)
        outlet = Probe(self._build(stage, inlet))
        self.reporters.append(partial(outlet.report, stage.name, inlet))
        return outlet

    def _build(self, stage: Step | Stage, upstream: Link) -> Link:
        return run_inline(upstream, [stage]) if isinstance(stage, Step) else stage.build(stage.label, upstream, self)


class RunningFlow(Generic[T_co]):
    """An open Flow: an async iterator over its items, inside the `async with` that owns its tasks and sources."""

    def __init__(self, chain: Chain, token: CancelToken | None) -> None:
        if token is not None and not isinstance(token, CancelToken):
            raise TypeError(f"token must be a CancelToken, not {type(token).__name__}")
        self._chain = chain
        self._token = token
        self._wiring = Wiring()
        self._scope = ExitStack()
        self._link: Link | None = None
        self._clock: Callable[[], float] = float
        self._opened = 0.0
        self._closed: float | None = None

    def report(self) -> FlowReport:
        """A snapshot of the named stages. It can also be taken after the Flow has closed."""
        elapsed = (self._clock() if self._closed is None else self._closed) - self._opened
        return FlowReport(tuple(report() for report in self._wiring.reporters), elapsed)

    async def __aenter__(self) -> Self:
        if self._link is not None:
            raise RuntimeError("this Flow has been entered before: call flow.open() again")
        self._clock = asyncio.get_running_loop().time
        self._opened = self._clock()
        self._link = link = await self._wiring.open(self._chain)
        if self._token is not None:
            self._link = Link(link.label, until_cancelled(link, self._token), link)
            try:
                self._scope.enter_context(self._token.scope())
            except AbortedError as error:
                await self._link.aclose(error)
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
            if error is not None and (failures := [each for each in overtaken(error) if not is_stray(each)]):
                # A cancellation has to pass through, and nobody reads its notes.
                context = {"message": "A Flow failed while it was being cancelled", "exception": failures[0]}
                asyncio.get_running_loop().call_exception_handler(context)

    def __aiter__(self) -> AsyncIterator[T_co]:
        link = self._entered()
        # The bare generator saves a call for each item, but cannot say why it has ended.
        return link if link.interrupted else link.items

    def __anext__(self) -> Coroutine[Any, Any, T_co]:
        return self._entered().__anext__()

    def _entered(self) -> Link:
        if self._link is None:
            raise TypeError("enter it first: `async with flow.open() as items: async for item in items: ...`")
        return self._link
