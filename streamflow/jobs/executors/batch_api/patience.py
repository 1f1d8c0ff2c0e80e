"""How long to keep trying a batch service, and how often to ask it for news."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from itertools import count
from math import inf
from typing import TypeVar

from streamflow.errors import Disposition
from streamflow.flow import Backoff
from streamflow.jobs.errors import JobStoppedError
from streamflow.jobs.executors.batch_api.saved import Batch
from streamflow.llm.errors import ProviderError, StalledError
from streamflow.providers.batches import BatchService

T = TypeVar("T")

TICK_SECONDS = 0.02
_LONGEST_POLL_SECONDS = 60.0
_BACKOFF = Backoff(0.1, 60.0)
_FIRST_CONNECTS = 3


async def patiently(attempt: Callable[[], Awaitable[T]], service: BatchService, stall_timeout: float) -> T:
    """Repeat `attempt` through throttling and outages, until `stall_timeout` seconds after its first failure."""
    deadline, tries = inf, count(1)
    while True:
        try:
            return await attempt()
        except ProviderError as error:
            if error.disposition not in (Disposition.RETRY, Disposition.THROTTLE):
                raise
            deadline = min(deadline, time.monotonic() + stall_timeout)
            failures, left = next(tries), deadline - time.monotonic()
            if failures >= _FIRST_CONNECTS and not service.answered:
                why = f"{error}. It has never answered: check the URL, and that the server is running"
                raise JobStoppedError(why, code="unreachable") from None
            if left <= 0:
                why = f"the batch service has failed for {stall_timeout:g} s (--stall-timeout allows more): {error}"
                raise StalledError(why) from None
            await asyncio.sleep(min(max(_BACKOFF.delay(failures), error.retry_after or 0.0), left))


def poll_seconds(batch: Batch) -> float:
    """The wait before the next look, which grows with the batch's age."""
    return min(max((time.time() - (batch.sent_at or 0.0)) / 5, TICK_SECONDS), _LONGEST_POLL_SECONDS)
