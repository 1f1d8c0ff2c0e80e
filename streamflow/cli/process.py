"""What the CLI, but never the library, may do to its process."""

import asyncio
import gc
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_ENOUGH_FILES = (2**20, 10_240)  # macOS refuses the first


def prepare_for_load() -> None:
    """Allow a socket for every request in flight, and keep the garbage collector off what start-up made."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        for wanted in _ENOUGH_FILES:
            with suppress(ValueError, OSError):
                limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
                resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit), hard))
                break
    gc.freeze()


@contextmanager
def on_interrupt(*steps: Callable[[], object], hangup: bool = False) -> Iterator[None]:
    """Call the next of `steps`, on the loop, at each Ctrl-C or SIGTERM. The signal after the last ends the process.

    With `hangup`, a closed terminal takes the first step too, and no other: it may send its signal more than once.
    """
    loop, remaining = asyncio.get_running_loop(), list(steps)
    numbers = [signal.SIGINT, signal.SIGTERM]
    if hangup and sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as under nohup
        numbers.append(signal.SIGHUP)

    def handle(number: int, frame: object) -> None:
        if number not in numbers[:2] and len(remaining) < len(steps):
            return
        if len(remaining) == 1:
            for each in previous:
                signal.signal(each, signal.SIG_DFL)
        loop.call_soon_threadsafe(remaining.pop(0))

    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
