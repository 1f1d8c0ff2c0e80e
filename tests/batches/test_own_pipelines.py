"""A pipeline of the user's own runs in batches, by being run again on its saved calls."""

import asyncio
import signal
from collections import Counter
from itertools import count

import pytest

from streamflow import ToolContext, as_pipeline, get_model, run_loop, tool
from streamflow.jobs.executors.batch_api import executor
from streamflow.llm.errors import ProviderError
from streamflow.llm.messages import AssistantMessage
from streamflow.llm.model import Reply
from tests.batches.test_rounds import comparable
from tests.jobs.support import cli, numbered, read, start, until

SIMULATED_USER = """
from streamflow import ChatSession, as_pipeline, get_model, run_loop

model = get_model("m", base_url="{url}", price="1000000,1000000")

@as_pipeline("dialogue", model)
async def pipeline(context):
    user = ChatSession(model, system=f"You are a customer, number {{context.random.randrange(10**9)}}.")
    result = await run_loop(context)
    for _ in range(2):
        follow_up = await user.send(result.answer)
        result = await run_loop(context, turns=[follow_up])
    return result
"""


@pytest.mark.full
async def test_a_simulated_user_killed_between_rounds_gives_the_records_of_a_direct_run(desk):
    (code := desk.folder / "dialogue.py").write_text(SIMULATED_USER.format(url=desk.mock.url))
    desk.write(["a", "b", "a"])
    command = ["run", str(code), str(desk.prompts), "-o"]
    assert (await cli([*command, str(direct := desk.folder / "direct.jsonl")]))[0] == 0
    asked_directly = desk.requested
    desk.mock.log.clear()
    command += [str(desk.out), "--batch-api"]
    for rounds in (2, 4):
        desk.mock.configure(batch_delay=0.5)
        process = await start(command)
        await until(lambda rounds=rounds, process=process: len(desk.sizes) == rounds or process.returncode is not None)
        process.kill()
        await process.communicate()
        assert process.returncode == -signal.SIGKILL
    status, _, said = await cli(command)
    assert (status, desk.sizes, desk.requested) == (0, [3] * 5, asked_directly), said
    assert comparable(desk.rows, 0.5) == comparable(read(direct), 1)


async def test_calls_made_together_share_a_batch_and_another_model_is_called_directly_once(desk):
    other = get_model("other", base_url=desk.mock.url)

    @as_pipeline("own", desk.model())
    async def pipeline(context):
        async def branch():
            topic = await other.generate(context.prompt)
            return await context.model.generate(topic.text)

        drafts = await asyncio.gather(branch(), branch(), context.model.generate(context.prompt))
        return [(await context.model.generate(" ".join(draft.request_id for draft in drafts))).message]

    result = await desk.run(["a", "b"], pipeline)
    assert (desk.sizes, desk.mock.stats.answered, result.calls.replayed, result.calls.bought) == ([6, 2], 12, 0, 12)
    assert [len(set(answer.split()[2:])) for answer in desk.answers] == [3, 3]


async def test_a_row_with_more_requests_than_a_batch_holds_takes_several(desk, limit):
    @as_pipeline("own", desk.model())
    async def pipeline(context):
        return [each.message for each in await asyncio.gather(*map(context.model.generate, numbered(5)))]

    limit(most_requests=2)
    await desk.run(["a"], pipeline)
    assert (desk.sizes, desk.requested) == ([2, 2, 1], dict.fromkeys(numbered(5), 1))


async def test_a_row_that_yields_between_rounds_gives_each_record_once(desk):
    @as_pipeline("own", desk.model())
    async def pipeline(context):
        for n in range(int(context.prompt)):
            yield {"said": (await context.model.generate(f"{context.prompt}.{n}")).text}

    result = await desk.run(["2", "0", "1"], pipeline, validators=[lambda record: True])
    assert [row["said"] for row in desk.rows] == ["You said: 2.0", "You said: 2.1", "You said: 1.0"]
    assert (desk.sizes, result.rejected) == ([2, 1], 1)


async def test_a_request_that_is_never_the_same_twice_wastes_one_reply_and_no_more(desk):
    ticks = count()

    @as_pipeline("own", desk.model())
    async def pipeline(context):
        return await run_loop(context, turns=[f"it is {next(ticks)}", "and then", "and last"])

    await desk.run(["a"], pipeline)
    assert desk.requested == {"it is 0": 1, "it is 1": 1, "and then": 1, "and last": 1}


@pytest.mark.parametrize(("settings", "starts"), [({}, 4), ({"replay": False}, 2)], ids=["saved", "in memory"])
async def test_no_round_runs_a_tool_again(desk, settings, starts):
    ran = Counter()

    @tool(**settings)
    async def send(context: ToolContext) -> str:
        """Send it."""
        ran["tool"] += 1
        context.run.state["sent"] = True
        return "sent"

    @as_pipeline("own", desk.model(), tools=[send])
    async def pipeline(context):
        ran["pipeline"] += 1
        await run_loop(context)
        return [(await context.model.generate(str(context.state))).message]

    await desk.run(["a"], pipeline)
    assert (ran, desk.answers) == ({"tool": 1, "pipeline": starts}, ["You said: {'sent': True}"])


async def test_only_so_many_rows_wait_in_memory_and_a_stop_loses_none_of_their_replies(desk, monkeypatch):
    class Hooks:
        def before_run(self, context):
            context.state["anything"] = {object()}

    monkeypatch.setattr(executor, "MOST_IN_MEMORY", 4)
    monkeypatch.setattr(executor, "_LINGER_SECONDS", 0.02)
    prompts, pipeline = [{"prompt": [f"p{i}", f"q{i}"]} for i in range(10)], desk.pipeline(hooks=Hooks())
    await desk.leave_running(prompts, pipeline, concurrency=1)
    desk.let_end()
    await desk.run(None, pipeline, concurrency=1)
    assert (max(desk.sizes) <= 4 + 2, len(desk.requested), set(desk.requested.values())) == (True, 20, {1})


async def test_each_event_of_a_parked_row_is_reported_once(desk):
    await desk.run([{"prompt": ["a", "b", "c"]}], events=(events := desk.folder / "events"))
    steps = ["turn.started", "step.started", "step.completed", "turn.ended"]
    assert [(event["type"], event["seq"]) for event in read(events)] == list(zip(steps * 3, count(1), strict=False))
    assert {event["run"] for event in read(events)} == {desk.rows[0]["metadata"]["run_id"]}


async def test_a_refusal_that_the_pipeline_catches_is_not_sent_again_in_each_round(desk):
    @as_pipeline("own", desk.model())
    async def pipeline(context):
        try:
            await context.model.generate("bad")
        except ProviderError:
            return await run_loop(context, turns=["a", "b"])

    desk.mock.configure(fail_prompts=["bad"], fail_status=400)
    await desk.run(["a"], pipeline)
    assert desk.sizes == [1, 1, 1]


@pytest.mark.parametrize("fault", ["refused", "cut off"])
async def test_a_retry_sends_only_the_request_that_failed_and_sends_it_once(desk, fault):
    def respond(request):
        if len(request.messages) > 1 and fault == "refused":
            raise ProviderError("no", status=400)
        return Reply(AssistantMessage("Text."), "length" if len(request.messages) > 1 else "stop")

    desk.mock.respond = respond
    for _ in range(3):
        await desk.run([{"prompt": ["a", "b"]}], on_failure="skip", retry_failed=True)
    assert desk.requested == {"a": 1, "b": 3}


async def test_a_row_that_catches_its_cancellation_cannot_hold_the_job(desk):
    @as_pipeline("own", desk.model())
    async def pipeline(context):
        try:
            return await run_loop(context)
        finally:
            await context.model.generate("farewell")

    await desk.run(["a"], pipeline)
    assert desk.requested == {"a": 1, "farewell": 1}


@pytest.fixture
def in_memory(monkeypatch):
    """Rows wait as they do after a side effect."""
    monkeypatch.setattr(executor.Round, "can_park", False)


async def test_a_row_that_waits_with_a_lock_that_another_needs_still_gets_its_batch(desk, in_memory, monkeypatch):
    monkeypatch.setattr(executor, "_STUCK_SECONDS", 0.05)
    lock = asyncio.Lock()

    @as_pipeline("own", desk.model())
    async def pipeline(context):
        async with lock:
            return await run_loop(context)

    async with asyncio.timeout(10):
        await desk.run(["a", "b"], pipeline)
    assert desk.requested == {"a": 1, "b": 1}


async def test_a_waiting_row_that_catches_its_cancellation_cannot_hold_up_a_stop(desk, in_memory):
    @as_pipeline("own", desk.model())
    async def pipeline(context):
        try:
            return await run_loop(context)
        finally:
            await context.model.generate("farewell")

    await desk.leave_running(["a"], pipeline)
    desk.let_end()
    await desk.run(None, pipeline)
    assert desk.requested == {"a": 1, "farewell": 1}
