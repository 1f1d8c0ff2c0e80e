"""Which endpoint a request goes to."""

import asyncio
import random
from collections import defaultdict

import pytest

from streamflow import as_pipeline, get_model, run_job, run_loop
from streamflow.llm.messages import UserMessage
from streamflow.llm.model import Request
from streamflow.providers.pacing import load_balancer
from tests.flow.clock import now, virtual
from tests.llama import serving
from tests.providers.simulated import Account, Replica, Server, ask, job, no_connection, row, stacked

TURNS = 8


def conversation(seed=0):
    chance = random.Random(seed)

    async def converse(model, prompt, account):
        messages = [UserMessage(f"{prompt} " + "document " * 1200)]
        for turn in range(TURNS):
            reply = await row(model, Request(tuple(messages)), account)
            messages += [reply.message, UserMessage(f"question {turn}")]
            await asyncio.sleep(chance.uniform(0, 0.2))

    return converse


def share_that_stayed(replicas):
    places = {request: replica for replica in replicas for request in replica.served}
    stayed = [replica is places[text, length - 2] for (text, length), replica in places.items() if length > 1]
    return sum(stayed) / len(stayed)


@pytest.mark.parametrize("concurrency", [None, 128])
@virtual
async def test_follow_ups_stay_at_their_replica_which_doubles_the_rate(monkeypatch, concurrency):
    async def seconds(replicas):
        began = now()
        await job(stacked(*replicas), 300, work=conversation(), concurrency=concurrency)
        return now() - began

    replicas = [Replica(8) for _ in range(4)]
    sticky = await seconds(replicas)
    assert share_that_stayed(replicas) >= 0.95
    monkeypatch.setattr(load_balancer, "_is_overloaded", lambda home, best, times: True)
    assert await seconds([Replica(8) for _ in range(4)]) >= 2 * sticky


@pytest.mark.parametrize("concurrency", [None, 64])
@virtual
async def test_the_samples_of_a_prompt_share_a_replica(concurrency):
    servers, places = [Server(1, sigma=0.3, slots=16, seed=n) for n in range(4)], defaultdict(list)
    await job(stacked(*servers), [str(n // 8) for n in range(1200)], concurrency=concurrency)
    for server in servers:
        assert server.answered > 200
        for prompt, count in server.prompts.items():
            places[prompt].append(count)
    assert sum(map(max, places.values())) / 1200 >= 0.95


@virtual
async def test_many_samples_of_one_prompt_still_use_every_replica():
    await job(stacked(*(Server(1, slots=16) for _ in range(4))), ["same"] * 1280)
    assert now() < 1.15 * 1280 / 64


@virtual
async def test_a_conversation_leaves_a_replica_that_is_down():
    first, second = Server(fault=lambda _: no_connection() if now() > 0.05 else None), Server()
    async with stacked(first, second) as model:
        reply = await row(model, opening := ask(), account := Account())
        await row(model, Request([*opening.messages, reply.message, UserMessage("more")]), account)
    assert (first.answered, second.answered) == (1, 1)


@virtual
async def test_a_fixed_concurrency_is_not_spent_on_waiting_for_a_slow_endpoint():
    await job(stacked(Server(0.1), Server(2)), 4000, concurrency=32)
    assert 4000 / now() > 0.75 * 32 / 0.1


@pytest.fixture
def second_llama_server(tmp_path_factory):
    yield from serving(tmp_path_factory)


@pytest.mark.full
@pytest.mark.timeout(600)
async def test_two_real_servers_read_each_conversation_only_once(llama_server, second_llama_server, tmp_path):
    """Rows pause until each has had its turn, and go on in any order. One that moved would cost 6% of the hits."""
    chance, pause = random.Random(0), asyncio.Barrier(4)
    model = get_model("llamacpp:m", base_url=[llama_server, second_llama_server])

    @as_pipeline("turns", model, max_tokens=2, allow_truncated=True)
    async def pipeline(context):
        await run_loop(context)
        for _ in range(3):
            await pause.wait()
            await asyncio.sleep(chance.uniform(0, 0.05))
            await run_loop(context, turns=["And?"])

    documents = [" ".join(chance.choices(["red", "green", "blue", "black"], k=100)) for _ in range(4)]
    usage = (await run_job(documents, tmp_path / "out.jsonl", pipeline, concurrency=4)).usage
    assert usage.cached_tokens > 0.68 * usage.prompt_tokens
