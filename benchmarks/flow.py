"""Flow beside streamable and aiostream: python -m benchmarks.flow [maps] [sync] [latency] [operators] [scaling]

Each library runs in a process of its own. Rates are items per second of CPU time, the best of several runs.
"""

import argparse
import asyncio
import json
import math
import random
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

from benchmarks.harness import Table, isolate, parse_with_cases, peer_python, run_client

PEERS = {"streamable": "2.0.0", "aiostream": "0.8.2"}
WORKERS = 64
RUN_SECONDS = 0.05
RUNS = 5
THREADS = ThreadPoolExecutor(4)


# aiostream passes one argument for each source, so every function here takes exactly one.
async def suspend(x):
    await asyncio.sleep(0)
    return x


async def instant(x):
    return x


def increment(x):
    return x + 1


def odd(x):
    return x & 1


def pair(x):
    return [x, x]


def fail_some(x):
    if not x % 10:
        raise ValueError(x)
    return x


async def produce(items):
    for item in items:
        yield item


def async_pair(x):
    return produce((x, x))


def flow_chains():
    from streamflow.flow import Flow, RateLimiter

    def maps(source, workers=WORKERS):
        flow = Flow(source)
        for _ in range(3):
            flow = flow.map(suspend, concurrency=workers)
        return flow

    async def consume(flow):
        async with flow.open() as items:
            async for _ in items:
                pass

    return consume, {
        "maps": lambda r, workers=WORKERS: maps(produce(r), workers),
        "sync": lambda r: Flow(produce(r)).map(increment).filter(odd).map(increment),
        "maps, range": maps,
        "sync, range": lambda r: Flow(r).map(increment).filter(odd).map(increment),
        "async source": lambda r: Flow(produce(r)).map(increment),
        "map, async": lambda r: Flow(r).map(instant),
        "map, ordered": lambda r, f=suspend, workers=WORKERS: Flow(r).map(f, concurrency=workers),
        "map, unordered": lambda r, f=suspend, workers=WORKERS: Flow(r).map(f, concurrency=workers, ordered=False),
        "map, async source": lambda r: Flow(produce(r)).map(suspend, concurrency=WORKERS),
        "map, threads": lambda r: Flow(r).map(increment, concurrency=4, executor=THREADS),
        "map, timeout": lambda r: Flow(r).map(suspend, timeout=60),
        "filter": lambda r: Flow(r).filter(odd),
        "tap": lambda r: Flow(r).tap(increment),
        "flat_map": lambda r: Flow(r).flat_map(pair),
        "flat_map, async": lambda r: Flow(r).flat_map(async_pair),
        "batch": lambda r: Flow(r).batch(100),
        "batch, timeout": lambda r: Flow(r).batch(100, timeout=1),
        "take": lambda r: Flow(r).take(len(r) - 1),
        "skip": lambda r: Flow(r).skip(1),
        "buffer": lambda r: Flow(r).buffer(64),
        "throttle": lambda r: Flow(r).throttle(RateLimiter(10**9, burst=10**9)),
        "catch": lambda r: Flow(r).map(fail_some).catch(lambda error, item: None),
        "merge": lambda r: Flow(r[::2]).merge(r[1::2]),
        "concat": lambda r: Flow(r[::2]).concat(r[1::2]),
        "zip": lambda r: Flow(r).zip(r),
    }


def streamable_chains():
    from streamable import stream

    def maps(source):
        chain = stream(source)
        for _ in range(3):
            chain = chain.map(suspend, concurrency=WORKERS)
        return chain

    async def consume(chain):
        async for _ in chain:
            pass

    second = timedelta(seconds=1)
    return consume, {
        "maps": lambda r: maps(produce(r)),
        "sync": lambda r: stream(produce(r)).map(increment).filter(odd).map(increment),
        "maps, range": maps,
        "sync, range": lambda r: stream(r).map(increment).filter(odd).map(increment),
        "async source": lambda r: stream(produce(r)).map(increment),
        "map, async": lambda r: stream(r).map(instant),
        "map, ordered": lambda r, f=suspend: stream(r).map(f, concurrency=WORKERS),
        "map, unordered": lambda r: stream(r).map(suspend, concurrency=WORKERS, as_completed=True),
        "map, async source": lambda r: stream(produce(r)).map(suspend, concurrency=WORKERS),
        "map, threads": lambda r: stream(r).map(increment, concurrency=4),
        "filter": lambda r: stream(r).filter(odd),
        "tap": lambda r: stream(r).do(increment),
        "flat_map": lambda r: stream(r).map(pair).flatten(),
        "flat_map, async": lambda r: stream(r).map(async_pair).flatten(),
        "batch": lambda r: stream(r).group(100),
        "batch, timeout": lambda r: stream(r).group(100, within=second),
        "take": lambda r: stream(r).take(len(r) - 1),
        "skip": lambda r: stream(r).skip(1),
        "buffer": lambda r: stream(r).buffer(64),
        "throttle": lambda r: stream(r).throttle(10**9, per=second),
        "catch": lambda r: stream(r).map(fail_some).catch(ValueError, do=lambda error: None),
        "concat": lambda r: stream(r[::2]) + r[1::2],
    }


def aiostream_chains():
    from aiostream import stream

    def maps(source):
        chain = stream.iterate(source)
        for _ in range(3):
            chain = stream.map(chain, suspend, task_limit=WORKERS)
        return chain

    async def consume(chain):
        async with chain.stream() as items:
            async for _ in items:
                pass

    # Its own source for plain iterables suspends at every item. It is quicker with a generator that does not.
    return consume, {
        "maps": lambda r: maps(produce(r)),
        "sync": lambda r: stream.map(stream.filter(stream.map(produce(r), increment), odd), increment),
        "async source": lambda r: stream.map(produce(r), increment),
        "map, async": lambda r: stream.map(produce(r), instant, task_limit=1),
        "map, ordered": lambda r, f=suspend: stream.map(produce(r), f, task_limit=WORKERS),
        "map, unordered": lambda r: stream.map(produce(r), suspend, task_limit=WORKERS, ordered=False),
        "map, async source": lambda r: stream.map(produce(r), suspend, task_limit=WORKERS),
        "map, timeout": lambda r: stream.timeout(stream.action(produce(r), suspend, task_limit=1), 60),
        "filter": lambda r: stream.filter(produce(r), odd),
        "tap": lambda r: stream.action(produce(r), increment),
        "flat_map, async": lambda r: stream.concatmap(produce(r), async_pair, task_limit=1),
        "batch": lambda r: stream.chunks(produce(r), 100),
        "take": lambda r: stream.take(produce(r), len(r) - 1),
        "skip": lambda r: stream.skip(produce(r), 1),
        "throttle": lambda r: stream.spaceout(produce(r), 0),
        "merge": lambda r: stream.merge(produce(r[::2]), produce(r[1::2])),
        "concat": lambda r: stream.chain(produce(r[::2]), produce(r[1::2])),
        "zip": lambda r: stream.zip(produce(r), produce(r)),
    }


LIBRARIES = {"Flow": flow_chains, "streamable": streamable_chains, "aiostream": aiostream_chains}


def cpu_seconds(consume, chain, count):
    async def timed():
        start = time.process_time()
        await consume(chain(range(count)))
        return time.process_time() - start

    return asyncio.run(timed())


def rate(consume, chain, seconds=RUN_SECONDS):
    count = max(1000, round(1000 * seconds / cpu_seconds(consume, chain, 1000)))
    return count / min(cpu_seconds(consume, chain, count) for _ in range(RUNS))


def peak_bytes(consume, chain, count):
    tracemalloc.start()
    cpu_seconds(consume, chain, count)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def latencies():
    generator = random.Random(1)
    return [generator.lognormvariate(math.log(0.020), 1) for _ in range(6000)]


async def nap(seconds):
    await asyncio.sleep(seconds)


async def bare_pool(delays):
    async def work(shared):
        for seconds in shared:
            await asyncio.sleep(seconds)

    await asyncio.gather(*map(work, [iter(delays)] * WORKERS))


def wall_seconds(coroutine):
    start = time.perf_counter()
    asyncio.run(coroutine)
    return time.perf_counter() - start


def measure(library, case):
    consume, chains = LIBRARIES[library]()
    if case == "latency":
        return wall_seconds(consume(chains["map, ordered"](latencies(), nap)))
    if case == "operators":
        return {name: rate(consume, chain) for name, chain in chains.items() if name not in ("maps", "sync")}
    return rate(consume, chains[case], 4 * RUN_SECONDS)


def measured(pythons, case, library):
    command = [pythons[library], "-m", "benchmarks.flow", "--measure", library, case]
    return json.loads(run_client(command).stdout)


def compare(table, title, rates, factor):
    ratio = rates["Flow"] / max(rates.get(peer, 0) for peer in PEERS)
    figures = ", ".join(f"{library} {figure:,.0f}" for library, figure in rates.items())
    table.row(title, f"{ratio:.2f}x; items/s: {figures}", f"at least {factor}x the faster peer", ratio >= factor)


def headline(title, case, factor, table, pythons):
    compare(table, title, {library: measured(pythons, case, library) for library in LIBRARIES}, factor)


def operators(table, pythons):
    rates = {library: measured(pythons, "operators", library) for library in LIBRARIES}
    for name in rates["Flow"]:
        compare(table, name, {library: known[name] for library, known in rates.items() if name in known}, 1)


def latency(table, pythons):
    # These mostly sleep, so they can share the machine.
    seconds = THREADS.map(partial(measured, pythons, "latency"), LIBRARIES)
    pool = wall_seconds(bare_pool(latencies()))
    seconds = dict(zip(LIBRARIES, seconds, strict=True))
    ratio = seconds["Flow"] / pool
    figures = ", ".join(f"{library} {figure:.2f}" for library, figure in (seconds | {"pool": pool}).items())
    target = "at most 1.1x the time of a bare unordered pool"
    table.row("ordered map, log-normal latency", f"{ratio:.2f}x; seconds: {figures}", target, ratio <= 1.1)


def fully_staffed(chain, workers, items):
    """Workers start on demand, so the first calls wait until all of them have."""
    staffed = asyncio.Event()

    async def work(x):
        if x == workers - 1:
            staffed.set()
        await (staffed.wait() if x < workers else asyncio.sleep(0))
        return x

    return chain(items, work, workers)


def keyed_map(keys, items):
    from streamflow.flow import Flow

    return Flow(produce(items)).map(suspend, concurrency=WORKERS, key=lambda x: x % keys)


def scaling(table, _):
    consume, chains = flow_chains()

    def flat(title, times, peaks, peak_unit):
        figure = f"{times[0]:.2f} to {times[1]:.2f} µs an item; {peaks[0]:,.1f} to {peaks[1]:,.1f} {peak_unit}"
        table.row(title, figure, "flat: neither grows by half", all(b <= 1.5 * a for a, b in (times, peaks)))

    def microseconds(chain, count, runs):
        return min(cpu_seconds(consume, chain, count) for _ in range(runs)) / count * 1e6

    for name in ("sync", "map, ordered", "flat_map", "batch, timeout", "buffer", "merge", "zip"):
        times = microseconds(chains[name], 10**4, RUNS), microseconds(chains[name], 10**6, 1)
        peaks = [peak_bytes(consume, chains[name], count) / 1e3 for count in (10**4, 10**6)]
        flat(f"{name}: 10^4 to 10^6 items", times, peaks, "KB at peak")
    for name in ("map, ordered", "map, unordered"):
        sized = {workers: partial(fully_staffed, chains[name], workers) for workers in (10, 10_000)}
        times = [microseconds(chain, 300_000, 2) for chain in sized.values()]
        peaks = [peak_bytes(consume, chain, 50_000) / 1e3 / workers for workers, chain in sized.items()]
        flat(f"{name}: 10 to 10,000 workers", times, peaks, "KB a worker")
    keyed = [partial(keyed_map, keys) for keys in (100, 100_000)]
    times, peaks = (
        [microseconds(each, 300_000, 2) for each in keyed],
        [peak_bytes(consume, each, 200_000) / 1e3 for each in keyed],
    )
    flat("map, keyed: 100 to 100,000 keys", times, peaks, "KB at peak")


CASES = {
    "maps": partial(headline, f"three ordered maps, {WORKERS} workers each, on an async generator", "maps", 2.5),
    "sync": partial(headline, "sync map, filter, map, on an async generator", "sync", 1.8),
    "latency": latency,
    "operators": operators,
    "scaling": scaling,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    arguments = parse_with_cases(parser, CASES)
    if arguments.measure:
        print(json.dumps(measure(*arguments.measure)))
        return

    peers = peer_python("flow-peers", *(f"{name}=={version}" for name, version in PEERS.items()))
    isolate()
    pythons = {"Flow": sys.executable, **dict.fromkeys(PEERS, peers)}
    table = Table()
    for case in arguments.cases:
        CASES[case](table, pythons)
    sys.exit(bool(table.missed))


if __name__ == "__main__":
    main()
