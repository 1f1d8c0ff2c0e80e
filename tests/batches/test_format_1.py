"""Rows that 0.1.0 left between rounds go on. Each has called a tool, and its second request is in a batch."""

import gzip
import json
import time
from pathlib import Path

import msgspec
import pytest

from streamflow import tool
from streamflow.errors import ConflictError
from streamflow.server.mock.batches import MockBatch, _Item
from tests.batches.support import NEVER

SAVED = Path(__file__).parents[1] / "formats" / "1" / "batches"


@tool
async def look_up(order: str) -> str:
    """Say where an order is."""
    raise AssertionError("it has run already")


@pytest.fixture
def left(desk):
    desk.journal.write_bytes(gzip.decompress((SAVED / "out.jsonl.journal.gz").read_bytes()))
    sent = json.loads((SAVED / "batch.json").read_text())
    items = msgspec.json.decode(json.dumps(sent["requests"]), type=list[_Item])
    batch = MockBatch(sent["id"], "/v1/chat/completions", 3, time.time(), sent["file"], sent["metadata"], items)
    desk.mock._batching.batches[batch.id] = batch
    desk.write(["c", "new", "a", "b"])
    return desk


def check(desk):
    """Returns what the three rows cost."""
    rows = [row for row in desk.rows if row["messages"][0]["content"] != "new"]
    answers = [row["messages"][-1]["content"] for row in rows]
    assert answers == [f"You said: {each} | look_up said: shipped" for each in "cab"]
    assert {name: desk.requested[name] for name in "abc"} == dict.fromkeys("abc", 1)
    return sum(row["metadata"]["usage"]["cost_usd"] for row in rows)


async def test_their_batch_is_collected_wherever_they_now_stand(left):
    result = await left.run(["c", "a", "b"], left.pipeline(tools=[look_up]))
    assert (left.sizes, result.usage.cost_usd) == ([3], check(left))


@pytest.mark.parametrize("batch_api", [True, False])
async def test_after_a_cancel_only_the_missing_requests_are_bought(left, batch_api):
    left.mock.configure(batch_delay=NEVER)
    (cancelled,) = await left.cancel()
    assert 0 < cancelled.answered < 3
    with pytest.raises(ConflictError, match="3 unfinished rows hold replies"):
        await left.run(None, left.pipeline(system="Other."), batch_api=batch_api)
    left.let_end()
    await left.run(None, left.pipeline(tools=[look_up]), batch_api=batch_api, on_failure="skip")
    check(left)
