"""An event loop whose clock jumps to the next timer whenever nothing is ready, so that sleeps take no time.

Use `run(coroutine)`, or decorate an async test with `@virtual`. The clock does not wait for threads or sockets: if a
timer is pending, it fires first.
"""

import asyncio
import functools
import random
import selectors
from unittest.mock import patch

# With no timer pending only a thread or socket can end the wait. After this many real seconds it is a deadlock.
PATIENCE = 20


class JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        events = super().select(PATIENCE if timeout is None else 0)
        if not events:
            if timeout is None:
                raise RuntimeError("deadlock: every task is waiting and no timer is set")
            self.now += timeout
        return events


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.selector = JumpingSelector()
        super().__init__(self.selector)

    def time(self):
        return self.selector.now

    async def shutdown_default_executor(self, timeout=None):
        await super().shutdown_default_executor()  # a timeout would fire at once


def now():
    return asyncio.get_running_loop().time()


def work_for(seconds):
    """Let time pass without a turn of the loop, as if the CPU were busy."""
    asyncio.get_running_loop().selector.now += seconds


def run(coroutine):
    """Run `coroutine` from time 0. Fails if it leaves a task behind or anything reaches the loop's error handler."""
    reported = []

    async def main():
        asyncio.get_running_loop().set_exception_handler(lambda loop, context: reported.append(context))
        result = await coroutine
        assert asyncio.all_tasks() == {asyncio.current_task()}, "tasks were left running"
        return result

    seeded_jitter = patch("streamflow.flow.limiters._random", random.Random(0))
    with seeded_jitter, asyncio.Runner(loop_factory=VirtualLoop) as runner:
        result = runner.run(main())
    assert not reported
    return result


def virtual(test):
    """Turn an async test into a plain one that runs on the virtual clock."""

    @functools.wraps(test)
    def wrapper(*args, **kwargs):
        run(test(*args, **kwargs))

    return wrapper
