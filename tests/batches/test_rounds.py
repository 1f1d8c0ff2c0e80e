"""A job in batches makes what a direct one makes."""

import asyncio
import json
from uuid import uuid4

import pytest

from streamflow import as_pipeline, inspect_dataset, preview_job, run_loop, tool
from streamflow.errors import ConfigError
from streamflow.jobs.executors.batch_api import backlog, executor
from streamflow.jobs.progress import RowsFailedError
from streamflow.llm.errors import BudgetError
from streamflow.llm.messages import UserMessage
from streamflow.llm.model import Request
from streamflow.providers.scripted import last_prompt
from streamflow.testing import MockProvider
from tests.batches.support import NEVER, BatchDesk, echoes
from tests.jobs.support import numbered, read, until

VARYING = ("job_id", "run_id", "created_at", "duration_ms", "request_id")


@tool
async def look_up(word: str) -> str:
    """Look a word up."""
    return "found"


def comparable(rows, share):
    for row in rows:
        assert all(row["metadata"].pop(name) is not None for name in VARYING)
        row["metadata"].pop("tool_ms", None)
        row["metadata"]["usage"]["cost_usd"] /= share
    return rows


@pytest.mark.parametrize("api", ["chat", "messages", pytest.param("responses", marks=pytest.mark.full)])
async def test_records_and_errors_are_those_of_a_direct_job_at_half_the_price(desk, api):
    desk.api = api
    desk.mock.configure(fail_prompts=["bad"], fail_status=400)
    prompts = ["a", {"prompt": ["b", "and then"], "topic": "x"}, "bad", {"prompt": 7}, "a"]
    made = {}
    for batch_api in (False, True):
        pipeline = desk.pipeline(system="Be brief.", tools=[look_up], stream=True)
        result = await desk.run(prompts, pipeline, batch_api=batch_api, overwrite=True, on_failure="skip", samples=2)
        share = 0.5 if batch_api else 1
        errors = [(error["index"], error["code"]) for error in read(desk.errors)]
        made[batch_api] = comparable(desk.rows, share), errors, result.usage.cost_usd / share
    assert made[True] == made[False]
    assert len(made[True][0]) == 6
    assert desk.sizes == [8, 6, 2, 2]


async def test_a_schema_repair_goes_in_a_later_batch(either):
    either.mock.respond = lambda request: '{"n": 1}' if len(request.messages) > 2 else "no JSON"
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    await either.run(["a", "b"], either.pipeline(output_schema=schema))
    assert [(row["metadata"]["output"], row["metadata"]["repairs"]) for row in either.rows] == [({"n": 1}, 1)] * 2
    assert either.sizes == [2, 2]


async def test_batches_are_split_by_count(either, limit):
    limit(most_requests=300)
    await either.run(numbered(700))
    assert either.sizes == [300, 300, 100]
    assert either.answers == echoes(numbered(700))


async def test_batches_are_split_by_size_and_a_request_that_fits_none_fails(either, limit):
    limit(most_bytes=3000)
    with pytest.raises(RowsFailedError):
        await either.run([*(letter * 1000 for letter in "abcde"), "f" * 3000])
    assert either.sizes == [2, 2, 1]
    assert [error["code"] for error in read(either.errors)] == ["request_too_large"]


async def test_requests_that_differ_in_each_round_get_one_warning(either, caplog):
    @as_pipeline("random", either.model())
    async def unsteady(context):
        return {"said": (await context.model.generate(uuid4().hex)).text}

    await either.run(["a", "b"], unsteady)
    assert (sum(either.sizes), caplog.text.count("both are paid for")) == (4, 1)


async def test_a_reply_past_the_limit_fails_its_row_and_the_rest_of_the_batch_is_kept(either, monkeypatch):
    monkeypatch.setattr("streamflow.providers.batches.MAX_REPLY_BYTES", 10_000)
    async with MockProvider(respond=lambda asked: last_prompt(asked) * 1000, batch_order="input") as either.mock:
        with pytest.raises(RowsFailedError):
            await either.run(["a", "b" * 900, "c"])
    assert (either.answers, either.sizes) == (["a" * 1000, "c" * 1000], [3])
    assert [error["code"] for error in read(either.errors)] == ["reply_too_large"]


@pytest.mark.full
async def test_only_so_many_rows_are_under_way(desk, monkeypatch):
    monkeypatch.setattr(executor, "MOST_ROWS", 200)
    monkeypatch.setattr(executor, "_LINGER_SECONDS", 0.02)
    await desk.run(numbered(1000))
    assert max(desk.sizes) <= 200
    assert desk.answers == echoes(numbered(1000))


async def test_hooks_run_once_keep_their_state_and_call_the_model_directly(desk):
    direct = []

    class Hooks:
        async def before_run(self, context):
            reply = await context.model.complete(Request([UserMessage("direct")]))
            context.state["heard"] = [reply.text]
            direct.append(reply.usage.total_tokens)
            context.metadata["seen"] = context.run_id

        def prepare_step(self, context, request):
            context.state["heard"].append("step")

        def after_run(self, context, record):
            record.metadata["heard"] = context.state["heard"]
            assert context.metadata == {"seen": context.run_id}

    await desk.run([{"prompt": ["a", "b"]}], desk.pipeline(hooks=Hooks()), events=desk.folder / "events")
    (row,) = desk.rows
    assert row["metadata"]["heard"] == ["You said: direct", "step", "step"]
    assert (desk.mock.stats.answered, desk.mock.stats.batched) == (3, 2)
    assert row["metadata"]["usage"]["cost_usd"] == direct[0] + (desk.tokens - direct[0]) / 2
    assert [event["seq"] for event in read(desk.folder / "events")] == list(range(1, 9))


async def test_tools_described_in_text_work_too(desk):
    desk.mock.respond = lambda r: "Done." if len(r.messages) > 2 else '{"name": "look_up", "arguments": {"word": "a"}}'
    await desk.run(["a"], desk.pipeline(desk.model(text_tools=True), tools=[look_up]))
    assert [message["content"] for message in desk.rows[0]["messages"]] == ["a", None, "found", "Done."]


async def test_a_target_buys_only_what_the_validators_leave_wanting(desk):
    result = await desk.run(numbered(50), target=5, validators=[lambda record: record.answer[-1] not in "13"])
    assert desk.answers == echoes(["p0", "p2", "p4", "p5", "p6"])
    assert (result.rejected, sum(desk.sizes)) == (2, 7)


@pytest.mark.parametrize("is_plain", [True, False], ids=["plain", "own code"])
async def test_a_budget_buys_whole_rows(desk, is_plain):
    async def every_turn(context):
        return await run_loop(context)

    desk.mock.configure(answer_tokens=1)
    model = desk.model(price=(0, 2e4))  # a cent a call, in a batch
    own = as_pipeline("own", model, max_tokens=1)(every_turn)
    prompts = [{"prompt": [f"{row} {turn}" for turn in range(3)]} for row in range(200)]
    with pytest.raises(BudgetError):
        await desk.run(prompts, desk.pipeline(model, max_tokens=1) if is_plain else own, budget=1.505)
    assert ((await inspect_dataset(desk.out)).accepted, desk.mock.stats.batched) == (50, 150)


async def test_each_request_is_logged_with_its_result(either):
    either.mock.configure(fail_prompts=["bad"], fail_status=400)
    model = either.model(log_requests=(log := either.folder / "log"), api_key="sk-logged-1234567890")
    await either.run(["good", "bad"], either.pipeline(model), on_failure="skip")
    lines = {json.dumps(line["request"]["body"]["messages"]).count("good"): line for line in read(log)}
    assert (len(read(log)), "You said: good" in lines[1]["response"]["body"], lines[0]["batch"]) == (2, True, True)
    assert "sk-logged" not in log.read_text()


async def test_a_budget_holds_and_a_larger_one_goes_on(either):
    pipeline = either.pipeline(max_tokens=10)
    with pytest.raises(BudgetError):
        await either.run(numbered(40), pipeline, budget=50)
    assert 0 < either.spend.charged == either.tokens / 2 <= 50
    assert either.spend.reserved == 0
    await either.run(None, pipeline, budget=5000)
    assert either.requested == dict.fromkeys(numbered(40), 1)


async def test_progress_shows_each_batch(desk, limit):
    limit(most_requests=2)
    desk.mock.configure(batch_delay=NEVER)
    seen = []
    job = asyncio.create_task(desk.run(numbered(3), on_progress=seen.append))
    wanted = [("batch_2", "in_progress", 2), ("batch_4", "in_progress", 1)]
    await until(lambda: seen and [(b.name, b.state, b.requests) for b in seen[-1].batches] == wanted)
    await until(lambda: seen[-1].pace == "the batch service")
    desk.let_end()
    await job
    assert seen[-1].batches == ()


async def test_a_dry_run_estimates_half_the_cost(desk):
    direct, batched = [await preview_job(["a"], desk.out, desk.pipeline(), batch_api=on) for on in (False, True)]
    assert batched.cost_usd == direct.cost_usd / 2 > 0


async def test_what_cannot_run_in_batches_is_refused_before_any_request(desk):
    async def own(context):
        raise AssertionError

    cases = [
        ("with no model", as_pipeline("own")(own), {}),
        ("workspace", None, {"environment": "filesystem"}),
        ("no batch service", desk.pipeline("mock:demo"), {}),
        ("one base URL", desk.pipeline(desk.model(base_url=[desk.mock.url] * 2)), {}),
        ("needs the price", desk.pipeline(desk.model(price=None)), {"budget": 1}),
        ("--max-tokens", None, {"budget": 1}),
    ]
    for message, pipeline, options in cases:
        with pytest.raises(ConfigError, match=message):
            await desk.run(["a"], pipeline, **options)
    assert not desk.mock.batches


async def test_no_credential_reaches_the_journal(desk):
    pipeline = desk.pipeline(desk.model(api_key="sk-the-key-itself"), parameters={"api_key": "sk-in-a-parameter"})
    desk.mock.configure(require_key="sk-the-key-itself")
    await desk.leave_running(["a"], pipeline)
    assert not any(b"sk-" in path.read_bytes() for path in desk.folder.iterdir())


@pytest.mark.parametrize("api", ["chat", "messages"])
async def test_a_key_that_a_result_echoes_does_not_reach_the_journal(tmp_path, api):
    key = "sk-echoed/by-the-server"
    async with MockProvider(respond=lambda request: f"Your key is {key}.") as mock:
        desk = BatchDesk(tmp_path, mock, api)
        pipeline = desk.pipeline(desk.model(api_key=key))
        await desk.leave_running(["a", "b"], pipeline)
        await desk.cancel(api_key=key)  # which saves a result that no row has read
        stored = b"".join(path.read_bytes() for path in desk.folder.iterdir())
        assert (b"Your key is" in stored, b"by-the-server" in stored) == (True, False)
        desk.let_end()
        await desk.run(None, pipeline)
    assert (desk.sizes, desk.answers) == ([2, 1], ["Your key is ***."] * 2)


async def test_large_rows_wait_in_files_and_come_back_a_few_at_a_time(desk, monkeypatch):
    async def take(spool, real=backlog.Spool.take):
        blocks.append(len(block := await real(spool)))
        return block

    blocks, prompts = [], [f"{number} {'x' * 10_000}" for number in range(40)]
    monkeypatch.setattr(backlog, "BLOCK_BYTES", 50_000)
    monkeypatch.setattr(backlog.Spool, "take", take)
    await desk.run(prompts)
    assert [answer.split()[2] for answer in desk.answers] == [str(number) for number in range(40)]
    assert (desk.sizes, max(blocks)) == ([40], 5)
