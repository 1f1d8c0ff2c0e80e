"""Random chains of operators, each with a plain sequential model of what it should give."""

import asyncio
import sys
from collections import Counter
from dataclasses import dataclass

from hypothesis import strategies as st

from streamflow.flow import Backoff, ConcurrencyLimiter, Flow
from tests.flow.parts import Source


class Injected(Exception):
    pass


class World:
    """Keeps track of all that one run opens, starts and raises. Its hooks fail at the calls numbered in `faults`."""

    def __init__(self, delays, faults=()):
        self.delays = delays
        self.faults = faults
        self.calls = 0
        self.raised = []
        self.sources = []
        self.limiters = []
        self.unfinished = 0

    def touch(self):
        self.calls += 1
        if self.calls in self.faults:
            self.raised.append(Injected(self.calls))
            raise self.raised[-1]

    async def work(self, item):
        self.unfinished += 1
        try:
            if (delay := self.delays[self.calls % len(self.delays)]) is not None:
                await asyncio.sleep(delay)
            return item
        finally:
            self.unfinished -= 1
            self.touch()  # also while being cancelled

    def source(self, items):
        self.sources.append(Source(items, self.delays[-1]))
        return self.sources[-1]

    def generate(self, items):
        self.unfinished += 1
        try:
            for item in items:
                self.touch()
                yield item
        finally:
            self.unfinished -= 1
            self.touch()

    async def stage(self, items):
        self.unfinished += 1
        try:
            async for item in items:
                yield await self.work(item)
        finally:
            self.unfinished -= 1
            # A cancellation during this await would replace a failure here, before any Flow could see it.
            if not isinstance(sys.exception(), Injected):
                await self.work(None)

    def limiter(self, limit):
        self.limiters.append(ConcurrencyLimiter(limit))
        return self.limiters[-1]

    def flaky(self):
        seen = Counter()

        def call(item):
            seen[item] += 1
            return 1 // (seen[item] > 1) * item

        return call

    def assert_tidy(self):
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert [source.closes for source in self.sources] == [1] * len(self.sources)
        assert not self.unfinished
        assert not any(limiter.active or limiter.waiting for limiter in self.limiters)


@dataclass(frozen=True)
class Operator:
    """`build(flow, world, n, name)` is the real thing, `model(items, n)` its meaning, `holds(n)` its bound."""

    build: object
    model: object = lambda items, n: items
    holds: object = None


def twice(items, n):
    return [item for item in items for _ in range(2)]


def same(item):
    return item


ONE_TO_ONE = {
    "sync map": Operator(
        lambda f, w, n, name: f.map(lambda x: x + n, name=name), lambda xs, n: [x + n for x in xs], lambda n: 0
    ),
    "async map": Operator(lambda f, w, n, name: f.map(w.work, name=name), holds=lambda n: 0),
    "pool": Operator(lambda f, w, n, name: f.map(w.work, concurrency=n, name=name), holds=lambda n: 32 * n),
    "window": Operator(
        lambda f, w, n, name: f.map(w.work, concurrency=n, window=n + 1, name=name), holds=lambda n: n + 1
    ),
    "limiter": Operator(
        lambda f, w, n, name: f.map(w.work, concurrency=w.limiter(n), window=5, name=name), holds=lambda n: 5
    ),
    "tap": Operator(lambda f, w, n, name: f.tap(w.work, concurrency=n, window=n, timeout=99, name=name), holds=same),
    "buffer": Operator(lambda f, w, n, name: f.buffer(n, name=name), holds=same),
    "throttle": Operator(lambda f, w, n, name: f.throttle(n, name=name), holds=lambda n: 0),
    "batch": Operator(lambda f, w, n, name: f.batch(n, name=name).flat_map(same), holds=same),
    "timed batch": Operator(
        lambda f, w, n, name: f.batch(n, timeout=1, name=name).flat_map(same), holds=lambda n: 2 * n
    ),
    "pipe": Operator(lambda f, w, n, name: f.pipe(w.stage, name=name), holds=lambda n: 0),
    "pipe a Flow": Operator(
        lambda f, w, n, name: f.pipe(lambda xs: Flow(xs).map(w.work, window=n), name=name), holds=same
    ),
}
ITEMWISE = ONE_TO_ONE | {
    "filter": Operator(
        lambda f, w, n, name: f.filter(lambda x: w.work(x % 3), concurrency=n, name=name),
        lambda xs, n: [x for x in xs if x % 3],
    ),
    "flat_map a generator": Operator(lambda f, w, n, name: f.flat_map(lambda x: w.generate([x, x]), name=name), twice),
    "flat_map a stage": Operator(lambda f, w, n, name: f.flat_map(lambda x: w.stage(Source([x, x])), name=name), twice),
    "flat_map a Flow": Operator(
        lambda f, w, n, name: f.flat_map(lambda x: Flow(w.source([x, x])).map(w.work, concurrency=n), name=name), twice
    ),
    "retry": Operator(
        lambda f, w, n, name: f.map(w.flaky(), concurrency=n, name=name).retry(2, backoff=Backoff(jitter=0))
    ),
    "recover": Operator(
        lambda f, w, n, name: f.map(lambda x: 9 // (x % 3), concurrency=n, name=name).recover(
            lambda error, x: w.work(x), on=ZeroDivisionError
        ),
        lambda xs, n: [9 // (x % 3) if x % 3 else x for x in xs],
    ),
    "catch": Operator(
        lambda f, w, n, name: f.tap(lambda x: 1 // (x % 2), concurrency=n, name=name).catch(lambda error, x: w.work(x)),
        lambda xs, n: [x for x in xs if x % 2],
    ),
    "concat": Operator(
        lambda f, w, n, name: f.concat(Flow(w.source(range(n))).buffer(2), name=name), lambda xs, n: [*xs, *range(n)]
    ),
}
IN_ORDER = ITEMWISE | {
    "take": Operator(lambda f, w, n, name: f.take(3 * n - 3, name=name), lambda xs, n: xs[: 3 * n - 3]),
    "skip": Operator(lambda f, w, n, name: f.skip(n, name=name), lambda xs, n: xs[n:]),
    "sum": Operator(
        lambda f, w, n, name: f.batch(n).map(sum, name=name),
        lambda xs, n: [sum(xs[i : i + n]) for i in range(0, len(xs), n)],
    ),
    "zip": Operator(
        lambda f, w, n, name: f.zip(Flow(w.source(range(4 * n))).map(w.work, concurrency=2), name=name).map(sum),
        lambda xs, n: [x + i for i, x in enumerate(xs[: 4 * n])],
    ),
}
REORDERING = {
    "unordered": Operator(
        lambda f, w, n, name: f.map(w.work, concurrency=n, ordered=False, name=name), holds=lambda n: 2 * n
    ),
    "merge": Operator(
        lambda f, w, n, name: f.merge(w.source(range(n)), w.generate([7]), name=name), lambda xs, n: [*xs, *range(n), 7]
    ),
}
ALL = IN_ORDER | REORDERING

# None is a call that does not suspend at all.
delays = st.lists(st.sampled_from([None, 0, 0.1, 0.7, 5]), min_size=1, max_size=5)
sources = st.sampled_from(["list", "generator", "async"])


def chains(operators):
    return st.lists(st.tuples(st.sampled_from(sorted(operators)), st.integers(1, 4), st.booleans()), max_size=5)


def build(world, source, items, chain):
    flow = Flow({"list": same, "generator": world.generate, "async": world.source}[source](items))
    for place, (operator, n, named) in enumerate(chain):
        flow = ALL[operator].build(flow, world, n, f"stage {place}" if named else None)
    return flow


def model(items, chain):
    items = list(items)
    for operator, n, _ in chain:
        items = ALL[operator].model(items, n)
    return items
