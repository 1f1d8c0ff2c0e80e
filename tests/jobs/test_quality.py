import asyncio
import re

import pytest

from streamflow import (
    AbortedError,
    CancelToken,
    ChatPipeline,
    ConfigError,
    Flow,
    IncompleteError,
    accept,
    generate,
    get_model,
    open_job,
    read_prompts,
    reject,
    schedule,
    tool,
    validate,
    write_ordered,
)
from streamflow.errors import JobStoppedError
from streamflow.jobs.journal.schema import Status
from streamflow.jobs.journal.store import read_journal
from streamflow.jobs.validators import answer_length, no_repaired_calls, no_tool_call_in_text, unique_answers
from streamflow.providers.scripted import last_prompt
from streamflow.testing import ScriptedModel, call
from tests.jobs.support import numbered, read


def even(record):
    return int(re.search(r"\d+", record.answer)[0]) % 2 == 0


def first_letter():
    return ChatPipeline(ScriptedModel(lambda request: last_prompt(request)[0]))


async def test_a_rejected_row_is_no_failure_and_is_not_bought_again(desk):
    validators = [lambda record: accept(score=1) if even(record) else reject("odd", score=0)]
    for _ in range(3):
        result = await desk.run(numbered(3), validators=validators)
    assert (result.records, result.rejected, result.failed, len(desk.bought)) == (2, 1, 0, 3)
    assert [row["metadata"]["score"] for row in desk.rows] == [1, 1]
    [error] = read(desk.errors)
    assert (error["status"], error["metadata"]["score"], len(error["messages"])) == ("rejected", 0, 2)


async def test_judges_work_concurrently_on_answers_that_are_on_disk_and_their_usage_counts(desk):
    judge, everyone = get_model("mock:judge"), asyncio.Barrier(5)

    async def judged(record):
        with read_journal(desk.journal) as journal:
            query = "SELECT status FROM places WHERE position = ?"
            assert journal.db.execute(query, (record.metadata["index"],)).fetchone() == (Status.ANSWERED,)
        await everyone.wait()
        await judge.generate("Good?")

    result = await desk.run(numbered(5), validators=[judged])
    assert [row["metadata"]["usage"]["completion_tokens"] for row in desk.rows] == [4] * 5
    assert result.usage.completion_tokens == 20


async def test_neither_a_judges_failure_nor_a_stop_buys_the_answer_again(desk):
    token = CancelToken()

    async def broken(record):
        raise TimeoutError

    async def interrupted(record):
        token.cancel()
        await asyncio.sleep(60)

    assert (await desk.run(["p0"], validators=[broken], on_failure="skip")).failed == 1
    with pytest.raises(AbortedError):
        await desk.run(["p0", "p2"], validators=[interrupted], token=token)
    assert (await desk.run(validators=[even], retry_failed=True)).records == 2
    assert desk.bought == ["p0", "p2"]


async def test_revalidation_starts_from_the_answer_as_it_was_bought(desk):
    await desk.run(numbered(2), validators=[even, lambda record: accept(old=True)])
    await desk.run(validators=[lambda record: accept(new=record.metadata["index"])], revalidate=True)
    assert [(row["metadata"].get("old"), row["metadata"]["new"]) for row in desk.rows] == [(None, 0), (None, 1)]
    assert len(desk.bought) == 2


async def test_a_validator_that_returns_something_else_stops_the_job(desk):
    with pytest.raises(ConfigError, match="returned float"):
        await desk.run(["a"], validators=[lambda record: 0.2])


async def test_the_first_of_equal_answers_in_input_order_stays(desk):
    async def first_is_slow(record):
        await asyncio.sleep(0.1 if record.metadata["index"] == 0 else 0)

    result = await desk.run(["a1", "b1", "a2"], first_letter(), validators=[unique_answers, first_is_slow])
    assert (result.records, result.rejected) == (2, 1)
    assert [(error["index"], error["code"]) for error in read(desk.errors)] == [(2, "duplicate")]
    await desk.run(["c1", "b1", "a2"], first_letter(), validators=[unique_answers, first_is_slow])
    assert (desk.answers, desk.errors.exists()) == (["c", "b", "a"], False)


async def test_the_shipped_validators(desk):
    @tool
    def ping() -> str:
        """Ping."""
        return "pong"

    script = ["no", "far too long an answer", '{"name": "other", "arguments": {}}', call("pong"), "sorry", "fine"]
    pipeline = ChatPipeline(ScriptedModel(script), tools=[ping])
    validators = [no_tool_call_in_text, no_repaired_calls, answer_length(3, 10)]
    await desk.run(numbered(5), pipeline, validators=validators, concurrency=1)
    assert desk.answers == ["fine"]
    for error, words in zip(read(desk.errors), ["fewer", "more", "as answer text", "invalid tool call"], strict=True):
        assert words in error["message"]


async def test_samples_get_their_own_seeds_and_raising_them_buys_only_the_extra(desk):
    model = ScriptedModel(lambda request: f"{last_prompt(request)}{request.parameters['seed']}")
    pipeline = ChatPipeline(model, parameters={"seed": 7})
    await desk.run(["a", "b"], pipeline)
    await desk.run(None, pipeline, samples=2)
    assert (desk.answers, len(model.requests)) == (["a7", "a8", "b7", "b8"], 4)
    assert [(row["metadata"]["sample"], row["metadata"]["parameters"]["seed"]) for row in desk.rows[:2]] == [
        (0, 7),
        (1, 8),
    ]


async def test_raising_the_limit_buys_only_the_extra(desk):
    await desk.run(numbered(9), limit=2)
    await desk.run(limit=5)
    assert sorted(desk.bought) == desk.asked == numbered(5)


async def test_a_target_takes_the_first_accepted_rows_and_buys_none_beyond(desk):
    await desk.run(numbered(100), target=3, validators=[even])
    assert (desk.asked, len(desk.bought)) == (["p0", "p2", "p4"], 5)
    await desk.run(target=5, validators=[even])
    await desk.run(target=2, validators=[even])
    assert (desk.asked, len(desk.bought)) == (["p0", "p2"], 9)
    with pytest.raises(IncompleteError, match="50 of the 60"):
        await desk.run(target=60, validators=[even])
    assert (len(desk.rows), len(desk.bought)) == (50, 100)


async def test_duplicates_do_not_count_toward_a_target(desk):
    await desk.run(["a1", "a2", "b", "a3", "c", "d"], first_letter(), target=3, validators=[unique_answers])
    assert desk.answers == ["a", "b", "c"]


async def test_a_shard_takes_every_nth_row_and_keeps_its_index(desk):
    for _ in range(2):
        await desk.run(numbered(8), shard="1/3")
    assert [row["metadata"]["index"] for row in desk.rows] == [1, 4, 7]
    assert sorted(desk.bought) == ["p1", "p4", "p7"]


async def by_hand(desk, stage):
    pipeline = desk.pipeline()
    async with open_job(desk.out, pipeline) as job:
        rows = Flow(read_prompts(numbered(3))).pipe(schedule(job)).pipe(generate(pipeline, job))
        await rows.pipe(stage).pipe(validate([even], job)).pipe(write_ordered(job)).drain()
    return job.result


async def test_the_stages_compose_by_hand_around_a_users_own(desk):
    result = await by_hand(desk, lambda outcomes: Flow(outcomes).map(lambda each: each.with_metadata(mine=1)))
    assert (result.records, desk.rows[0]["metadata"]["mine"]) == (2, 1)


async def test_a_stage_that_drops_rows_is_told_so_and_the_answers_are_kept(desk):
    with pytest.raises(JobStoppedError, match="never reached write_ordered"):
        await by_hand(desk, lambda outcomes: Flow(outcomes).filter(lambda each: each.row.index))
    await by_hand(desk, lambda outcomes: outcomes)
    assert len(desk.bought) == 3


async def test_runs_can_be_consumed_with_no_job(desk):
    flow = Flow(read_prompts(numbered(3))).pipe(schedule()).pipe(generate(desk.pipeline(), concurrency=1))
    assert [outcome.record.answer for outcome in await flow.collect()] == ["p0#1", "p1#2", "p2#3"]
    assert desk.files() == []
