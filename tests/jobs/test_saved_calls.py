"""A job buys each reply once: across kills, failures and edits of its code."""

import asyncio
import signal
from collections import Counter
from itertools import count

import pytest

from streamflow import CancelToken, ChatPipeline, as_pipeline, get_model, run_loop, tool
from streamflow.errors import AbortedError
from streamflow.jobs.journal.store import read_journal
from streamflow.jobs.progress import RowsFailedError
from streamflow.llm.errors import ProviderError
from streamflow.llm.messages import AssistantMessage
from streamflow.llm.model import Reply
from streamflow.providers.scripted import last_prompt
from streamflow.testing import MockProvider, ScriptedModel, call
from tests.jobs.support import cli, numbered, read, start, until


def replies_in(request):
    return sum(message.role == "assistant" for message in request.messages)


def saved_calls(desk):
    with read_journal(desk.journal) as journal:
        return journal.db.execute("SELECT count(*) FROM calls").fetchone()[0]


@pytest.fixture
async def mock():
    """Its every answer is different."""
    numbers = count()
    async with MockProvider(log=True, respond=lambda request: f"{last_prompt(request)}#{next(numbers)}") as provider:
        provider.model = get_model("m", base_url=provider.url, price="1,1", max_retries=0)
        yield provider


THREE_CALLS = """
from streamflow import as_pipeline, get_model

@as_pipeline("three", get_model("m", base_url="{url}", price="1,1"))
async def pipeline(context):
    draft = await context.model.generate(context.prompt)
    critique = await context.model.generate(f"Criticise {{draft.text}}")
    final = await context.model.generate(f"{last} {{critique.text}}")
    return [{{"role": "user", "content": context.prompt}}, final.message]
"""


@pytest.mark.full
async def test_after_an_edit_of_the_last_of_three_calls_a_rerun_buys_one_call_a_row(desk, mock):
    code = desk.folder / "three.py"
    command = ["run", str(code), str(desk.prompts), "-o", str(desk.out), "--samples", "2"]
    desk.write(["a", "b", "a"])
    code.write_text(THREE_CALLS.format(url=mock.url, last="Mend"))
    assert (await cli(command))[0] == 0
    first = desk.answers
    code.write_text(THREE_CALLS.format(url=mock.url, last="Rewrite"))
    status, _, said = await cli(command)
    assert (status, "--rerun" in said, mock.stats.requests) == (2, True, 18)
    status, _, said = await cli([*command, "--rerun"])
    assert (status, mock.stats.requests, "12 calls replayed, 6 bought" in said) == (0, 24, True), said
    assert [each.rpartition("#")[0].replace("Rewrite", "Mend") for each in desk.answers] == [
        each.rpartition("#")[0] for each in first
    ]
    assert ((await cli([*command, "--rerun"]))[0], mock.stats.requests) == (0, 24)


STEP_TOOL = """
from streamflow import tool

@tool(replay=True)
def step(row: str, n: int) -> str:
    "Take a step."
    with open({log!r}, "a") as log:
        print(row, n, file=log)
    return "done"
"""


@pytest.mark.full
async def test_a_kill_among_long_rows_buys_again_only_the_calls_in_flight(desk):
    asked, go_on = Counter(), asyncio.Event()

    async def respond(request):
        row, step = request.messages[0].content, replies_in(request)
        asked[row, step] += 1
        if step == 10 + int(row[1:]):
            await go_on.wait()
        return "Done." if step == 29 else [call("step", row=row, n=step)]

    tools, log = desk.folder / "tools.py", desk.folder / "ran"
    tools.write_text(STEP_TOOL.format(log=str(log)))
    desk.write(numbered(16))
    async with MockProvider(respond=respond) as mock:
        command = desk.command(mock.url, "--tools", str(tools), "--max-steps", "30", "--concurrency", "16")
        process = await start(command)
        await until(lambda: all(asked[f"p{row}", 10 + row] for row in range(16)))
        await asyncio.sleep(1)  # ten times what is promised
        process.kill()
        await process.communicate()
        go_on.set()
        status, _, said = await cli(command)
    assert (process.returncode, status) == (-signal.SIGKILL, 0), said
    assert {key for key, times in asked.items() if times > 1} == {(f"p{row}", 10 + row) for row in range(16)}
    assert sorted(log.read_text().splitlines()) == sorted(f"p{row} {n}" for row in range(16) for n in range(29))
    assert [len(row["messages"]) for row in desk.rows] == [60] * 16


async def test_a_record_counts_its_replayed_calls_and_the_job_counts_each_once(desk, mock):
    mock.configure(fail_prompts=["third"], fail_status=400)
    pipeline, events = ChatPipeline(mock.model), desk.folder / "events"
    await desk.run([{"prompt": ["first", "second", "third"]}, "other"], pipeline, on_failure="skip")
    mock.configure(fail_prompts=[])
    result = await desk.run(None, pipeline, retry_failed=True, events=events)
    assert Counter(request.prompt for request in mock.log) == {"first": 1, "second": 1, "third": 2, "other": 1}
    assert (result.calls.replayed, result.calls.bought) == (2, 1)
    tokens = mock.stats.prompt_tokens + mock.stats.completion_tokens
    assert result.usage.total_tokens == tokens == sum(row["metadata"]["usage"]["total_tokens"] for row in desk.rows)
    steps = [event.get("replayed", False) for event in read(events) if event["type"] == "step.completed"]
    assert steps == [True, True, False]


@pytest.mark.parametrize(("settings", "bought"), [({}, ["cut", "cut"]), ({"allow_truncated": True}, ["cut"])])
@pytest.mark.parametrize("turns", [["cut"], ["whole", "cut"]])
async def test_a_cut_off_reply_is_bought_again_unless_the_new_settings_accept_it(desk, turns, settings, bought):
    def respond(request):
        desk.bought.append(prompt := last_prompt(request))
        return Reply(AssistantMessage(prompt), "length" if desk.bought.count("cut") == 1 else "stop")

    async with MockProvider(respond=respond) as mock:
        model = get_model("m", base_url=mock.url)
        await desk.run(["fine", {"prompt": turns}], ChatPipeline(model), on_failure="skip", concurrency=1)
        await desk.run(None, ChatPipeline(model, **settings), retry_failed=True)
    assert (desk.bought, desk.answers) == (["fine", *turns[:-1], *bought], ["fine", "cut"])


@pytest.mark.parametrize(("max_steps", "bought"), [(2, 4), (3, 3)])
async def test_a_row_that_met_a_step_limit_starts_from_nothing_unless_the_limit_is_raised(desk, max_steps, bought):
    def respond(request):
        return [call("step")] if len(model.requests) in (1, 2) or (len(model.requests) == 3 and max_steps == 2) else "."

    model, tools = ScriptedModel(respond), [tool(lambda: "done", name="step")]
    with pytest.raises(RowsFailedError):
        await desk.run(["a"], ChatPipeline(model, tools=tools, max_steps=2))
    await desk.run(None, ChatPipeline(model, tools=tools, max_steps=max_steps), retry_failed=True)
    assert (len(model.requests), desk.answers) == (bought, ["."])


async def test_an_exception_in_the_users_code_never_costs_a_reply(desk, mock):
    broken = [True]

    @as_pipeline("own", mock.model)
    async def pipeline(context):
        result = await run_loop(context)
        if broken:
            raise KeyError("mine")
        return result

    for _ in range(2):
        await desk.run(["a"], pipeline, on_failure="skip", retry_failed=True)
    broken.clear()
    assert ((await desk.run(None, pipeline, retry_failed=True)).records, mock.stats.requests) == (1, 1)


async def test_a_plain_row_saves_no_call_and_its_record_stands_in_for_it(desk, mock):
    @as_pipeline("chat", mock.model, system="Be brief.", temperature=0.5, parameters={"seed": 1})
    async def longer(context):
        await run_loop(context)
        return await run_loop(context, turns=["and then"])

    plain = ChatPipeline(mock.model, system="Be brief.", temperature=0.5, parameters={"seed": 1})
    await desk.run(["a", "a"], plain, samples=2)
    first, saved = desk.answers, saved_calls(desk)
    result = await desk.run(None, longer, samples=2, rerun=True)
    assert (saved, [row["messages"][2]["content"] for row in desk.rows]) == (0, first)
    assert (result.calls.replayed, result.calls.bought, mock.stats.requests) == (4, 4, 8)


async def test_a_record_does_not_stand_in_for_a_request_that_changed(desk, mock):
    await desk.run(["a"], ChatPipeline(mock.model))
    await desk.run(None, ChatPipeline(mock.model, temperature=0.5), rerun=True)
    assert desk.answers == ["a#1"]


async def test_a_judge_pays_once_and_never_gets_the_pipelines_reply(desk, mock):
    def judge(threshold):
        async def check(record):
            heard.append((await mock.model.generate("a")).text)
            return len(heard) > threshold

        return check

    @as_pipeline("own", mock.model)
    async def pipeline(context):
        return [(await context.model.generate("a")).message]

    heard = []
    assert (await desk.run(["a"], pipeline, validators=[judge(1)])).rejected == 1
    assert (await desk.run(None, pipeline, validators=[judge(1)], revalidate=True)).records == 1
    assert (desk.answers, heard) == (["a#0"], ["a#1", "a#1"])


async def test_a_judges_reply_that_failed_its_row_is_bought_again(desk):
    teacher = get_model(scripted := ScriptedModel(["no JSON", "{}"]))

    async def judge(record):
        await teacher.generate("a", output_schema={"type": "object"}, max_repairs=0)

    await desk.run(["a"], validators=[judge], on_failure="skip")
    assert (await desk.run(validators=[judge], retry_failed=True)).records == 1
    assert (desk.bought, len(scripted.requests)) == (["a"], 2)


async def test_a_stopped_row_goes_on_with_its_values_and_its_random_numbers(desk, mock):
    token, ticks = CancelToken(), count()

    @as_pipeline("own", mock.model)
    async def pipeline(context):
        now = await context.once("now", lambda: next(ticks))
        reply = await context.model.generate(f"{now} {context.random.random()}")
        await until(lambda: mock.stats.answered == 2)
        if not token.cancelled:
            await until(lambda: saved_calls(desk) == 4)
            token.cancel()
            await asyncio.Future()
        return [reply.message]

    with pytest.raises(AbortedError):
        await desk.run(["same", "same"], pipeline, token=token)
    await desk.run(None, pipeline)
    assert (mock.stats.requests, len({answer.split()[1].partition("#")[0] for answer in desk.answers})) == (2, 2)


async def test_the_result_names_a_tool_whose_changed_result_cost_money(desk):
    def respond(request):
        if replies_in(request) == 2 and failing:
            raise ProviderError("no")
        return [call("clock")] if replies_in(request) < 2 else "Done."

    failing, ticks = [True], count()
    pipeline = ChatPipeline(ScriptedModel(respond), tools=[tool(lambda: next(ticks), name="clock")])
    await desk.run(["a"], pipeline, on_failure="skip")
    failing.clear()
    calls = (await desk.run(None, pipeline, retry_failed=True)).calls
    assert (calls.replayed, calls.bought, calls.changed_tools) == (1, 2, {"clock": 1})
