"""The mock's prefix cache and its batch of running requests."""

import asyncio

import pytest

from streamflow import get_model
from streamflow.llm.messages import UserMessage
from streamflow.llm.model import Request
from streamflow.server.mock.conditions import RunningBatch
from streamflow.testing import MockProvider
from tests.flow.clock import virtual

STORY = "once upon a time " * 240  # about 1,000 tokens


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_a_follow_up_is_cached_until_other_conversations_evict_it(api):
    async with MockProvider(prefix_cache=2500) as server, get_model("m", base_url=server.url, api=api) as model:

        async def cached(*messages):
            return (await model.complete(Request(messages))).usage.cached_tokens

        first = await model.complete(Request([UserMessage(STORY)]))
        follow_up = (UserMessage(STORY), first.message, UserMessage("and then?"))
        assert first.usage.cached_tokens == 0
        assert first.usage.prompt_tokens < await cached(*follow_up) == server.stats.cached_tokens
        assert [await cached(UserMessage(f"{n} {STORY}")) for n in range(3)] == [0, 0, 0]
        assert await cached(*follow_up) == 0


async def test_only_tokens_that_are_not_cached_delay_the_answer():
    async with MockProvider(prefix_cache=2500) as server, get_model("m", base_url=server.url) as model:
        await model.generate(STORY)
        server.configure(prefill_rate=200, saturation=4)
        cold = asyncio.create_task(model.generate(f"x {STORY}"))
        await model.generate(STORY)
        assert not cold.done()
        cold.cancel()
        await asyncio.gather(cold, return_exceptions=True)


@pytest.mark.parametrize(("running", "seconds"), [(1, 1.0), (257, 2.5), (513, 4.0), (1026, 8.0)])
@virtual
async def test_latency_rises_with_the_batch_and_throughput_until_saturation(running, seconds):
    async def request(batch):
        with batch.joined():
            await batch.work(1.0)

    batch, start = RunningBatch(513, 4.0), asyncio.get_running_loop().time()
    await asyncio.gather(*(request(batch) for _ in range(running)))
    assert asyncio.get_running_loop().time() - start == pytest.approx(seconds, rel=0.01)
