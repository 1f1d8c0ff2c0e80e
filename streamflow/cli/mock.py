"""`streamflow mock`."""

import asyncio

from msgspec.structs import asdict

from streamflow.cli.command import command
from streamflow.cli.process import on_interrupt, prepare_for_load
from streamflow.server.mock.options import MockOptions
from streamflow.terminal import say


@command
async def mock(*, behaviour: MockOptions) -> None:
    """Serve a mock provider on loopback until Ctrl-C. Its URL is the first line of stdout.

    It speaks OpenAI chat, Anthropic Messages and OpenAI Responses, and answers to any model name.

    Example: streamflow mock --port 8000 --latency 0.2 --rate-limit 300 --fault-rate 0.05
    """
    from streamflow.server.mock.provider import MockProvider

    prepare_for_load()
    interrupted = asyncio.Event()
    with on_interrupt(interrupted.set):
        async with MockProvider(**asdict(behaviour)) as provider:
            print(provider.url, flush=True)
            await interrupted.wait()
    stats = provider.stats
    outcomes = f"{stats.answered:,} answered, {stats.throttled:,} throttled, {stats.failed:,} failed"
    say(f"{stats.requests:,} requests: {outcomes}")
