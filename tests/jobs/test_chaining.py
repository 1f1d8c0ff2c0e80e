"""Jobs as the stages of one Flow."""

import asyncio
from itertools import count

import pytest

from streamflow import (
    AbortedError,
    Budget,
    CancelToken,
    ChatPipeline,
    ConfigError,
    ConflictError,
    Flow,
    InputError,
    ProviderError,
    RowsFailedError,
    as_pipeline,
    as_stage,
    distinct,
    get_model,
)
from streamflow.errors import JobStoppedError
from streamflow.jobs import chaining
from streamflow.llm.errors import BudgetError
from streamflow.providers.scripted import last_prompt
from streamflow.testing import ScriptedModel
from tests.jobs.support import failing, numbered, read, until
from tests.jobs.test_budget import Till


class Recipe:
    """Topics to three questions each, and those to answers."""

    def __init__(self, folder):
        self.questions, self.answers = folder / "questions.jsonl", folder / "answers.jsonl"
        self.bought, self.before_answer = [], lambda prompt: None

    def model(self):
        async def answer(request):
            if asyncio.iscoroutine(waiting := self.before_answer(prompt := last_prompt(request))):
                await waiting
            self.bought.append(prompt)
            return f"{prompt}!"

        return get_model(ScriptedModel(answer))

    def ask(self, model=None, **options):
        @as_pipeline("questions", model or self.model())
        async def questions(context):
            await context.model.generate(context.prompt, max_tokens=10)
            for number in range(3):
                yield {"prompt": f"{context.prompt}/{number}"}

        return as_stage(questions, self.questions, **options)

    def answer(self, **options):
        return as_stage(ChatPipeline(self.model()), self.answers, **options)

    def flow(self, topics, **options):
        return Flow(topics).pipe(self.ask()).pipe(self.answer(**options))

    @property
    def topics_bought(self):
        return sum("/" not in prompt for prompt in self.bought)


@pytest.fixture
def recipe(tmp_path):
    return Recipe(tmp_path)


def endless():
    return (f"p{number}" for number in count())


async def test_a_chain_yields_its_last_datasets_records_and_an_unchanged_run_buys_nothing(recipe):
    rows = await recipe.flow(numbered(200)).collect()
    assert rows == read(recipe.answers) and len(read(recipe.questions)) == 600
    assert [row["messages"][-1]["content"] for row in rows] == [f"p{i}/{j}!" for i in range(200) for j in range(3)]
    assert await recipe.flow(numbered(200)).collect() == rows
    assert len(recipe.bought) == 800


async def test_an_edited_input_buys_only_what_is_new_and_may_be_shorter(recipe, caplog):
    await recipe.flow(numbered(5)).drain()
    recipe.bought.clear()
    rows = await recipe.flow(["new", "p0", "p3"]).collect()
    assert sorted(recipe.bought) == ["new", "new/0", "new/1", "new/2"] and len(rows) == 9
    assert "2 fewer rows" in caplog.text and "6 fewer rows" in caplog.text


async def test_a_later_stage_starts_before_an_earlier_one_ends(recipe):
    recipe.before_answer = lambda prompt: prompt == "p1" and until(lambda: "p0/2" in recipe.bought)
    assert len(await recipe.flow(numbered(2)).collect()) == 6


async def test_every_stage_is_checked_before_any_request(recipe):
    recipe.answers.write_text("someone else's")
    with pytest.raises(ConflictError, match=r"answers\.jsonl exists"):
        await recipe.flow(numbered(5)).drain()
    with pytest.raises(ConfigError, match="did you mean 'samples'"):
        recipe.answer(sampels=2)
    assert not recipe.bought


async def test_two_stages_cannot_write_one_output(recipe):
    recipe.answers = recipe.questions
    with pytest.raises(ConflictError, match="two stages write"):
        await recipe.flow(numbered(5)).drain()
    assert not recipe.bought and not list(recipe.answers.parent.iterdir())


async def test_a_later_target_ends_an_endless_chain_well_and_a_second_run_buys_nothing(recipe):
    assert len(await recipe.flow(endless(), target=20).collect()) == 20
    assert len(read(recipe.questions)) == 3 * recipe.topics_bought
    bought = len(recipe.bought)
    assert len(await recipe.flow(endless(), target=20).collect()) == 20
    assert len(recipe.bought) == bought == recipe.topics_bought + 20


@pytest.mark.parametrize("between", [lambda flow: flow, lambda flow: flow.buffer(4)])
async def test_a_stage_whose_reader_has_enough_finishes_its_rows_and_commits(recipe, between):
    recipe.before_answer = lambda prompt: asyncio.sleep(0.01)
    assert len(await between(Flow(endless()).pipe(recipe.ask(concurrency=4))).take(5).collect()) == 5
    assert len(read(recipe.questions)) == 3 * len(recipe.bought)


@pytest.mark.parametrize("between", [lambda flow: flow, lambda flow: flow.buffer(4)])
async def test_a_flow_that_fails_commits_no_stage(recipe, between):
    with pytest.raises(ZeroDivisionError):
        await between(recipe.flow(endless()).map(lambda row: 1 / 0)).drain()
    assert not recipe.questions.exists() and not recipe.answers.exists()


@pytest.mark.parametrize("between", [lambda flow: flow, lambda flow: flow.buffer(4)])
async def test_a_failure_after_the_last_stage_loses_no_request_in_flight(recipe, between):
    sent = []
    recipe.before_answer = lambda prompt: sent.append(prompt) or asyncio.sleep(0 if prompt == "p0" else 0.4)
    with pytest.raises(ConfigError, match="finds no 'question' in row 0 part 0, which has 'model', 'prompt'"):
        await between(Flow(numbered(5)).pipe(recipe.ask())).pipe(distinct("question")).drain()
    assert len(await Flow(numbered(5)).pipe(recipe.ask()).collect()) == 15
    assert sorted(sent) == numbered(5)


async def test_a_later_stages_test_set_is_read_before_any_request(recipe, tmp_path):
    with pytest.raises(InputError, match="cannot be read"):
        await recipe.flow(numbered(2), validators=[distinct("prompt", against=tmp_path / "none.jsonl")]).drain()
    assert not recipe.bought


async def test_a_stage_cannot_write_a_file_beside_anothers_output(recipe):
    recipe.answers = f"{recipe.questions}.errors"
    with pytest.raises(ConflictError, match=r"two stages write .*questions\.jsonl\.errors"):
        await recipe.flow(numbered(2)).drain()
    assert not recipe.bought


def test_a_files_name_is_not_taken_for_prompts_of_one_letter():
    with pytest.raises(TypeError, match="read_prompts"):
        Flow(__file__)


async def test_cancelling_stops_every_stage_at_once_and_loses_no_finished_row(recipe):
    recipe.before_answer = lambda prompt: prompt in ("p3", "p2/1") and asyncio.sleep(600)
    running = asyncio.create_task(recipe.flow(numbered(5)).drain())
    await until(lambda: len(recipe.bought) == 4 + 8)
    running.cancel()
    await asyncio.gather(running, return_exceptions=True)
    recipe.before_answer = lambda prompt: None
    assert len(await recipe.flow(numbered(5)).collect()) == 15
    assert len(recipe.bought) == 20


async def test_when_a_later_stage_stops_an_earlier_one_keeps_its_requests_in_flight(recipe):
    drain = CancelToken()

    async def answer(prompt):
        if prompt == "p0/0":
            drain.cancel()
        if prompt == "p1":
            await drain.wait()
            await asyncio.sleep(0.1)

    recipe.before_answer = answer
    with pytest.raises(AbortedError):
        await recipe.flow(numbered(2), drain=drain).drain()
    assert "p1" in recipe.bought and not recipe.answers.exists()


async def test_an_earlier_stage_runs_ahead_only_so_far(recipe):
    recipe.before_answer = lambda prompt: asyncio.sleep(600 if "/" in prompt else 0.01)
    flow = Flow(endless()).pipe(recipe.ask(concurrency=8)).pipe(recipe.answer(concurrency=4))
    running = asyncio.create_task(flow.drain())
    await until(lambda: len(recipe.bought) > 80)
    await asyncio.sleep(0.5)
    running.cancel()
    await asyncio.gather(running, return_exceptions=True)
    assert len(recipe.bought) < 300


async def test_a_stage_that_is_held_up_does_nothing_until_a_row_moves_or_it_must_end(recipe, monkeypatch):
    looks, is_held_up = [], chaining._JobStage._is_held_up
    monkeypatch.setattr(chaining._JobStage, "_is_held_up", lambda stage: looks.append(1) or is_held_up(stage))
    drain = CancelToken()
    async with Flow(endless()).pipe(recipe.ask(concurrency=8, drain=drain)).open() as questions:
        await anext(questions)
        async with asyncio.timeout(20):
            seen = None
            while seen != (seen := len(looks)):
                await asyncio.sleep(0.2)
        bought = len(recipe.bought)
        while len(recipe.bought) == bought:
            await anext(questions)
        drain.cancel()
        with pytest.raises(AbortedError):
            await Flow(questions).drain()


async def test_an_earlier_stage_buys_little_more_than_a_later_target_needs(recipe):
    assert len(await recipe.flow(endless(), target=10).collect()) == 10
    assert recipe.topics_bought <= 10


async def test_a_target_that_one_inputs_rows_overshoot_still_ends_the_chain(recipe):
    flow = Flow(endless()).pipe(recipe.answer()).map(lambda row: row["messages"][0]["content"])
    assert len(await flow.filter(lambda prompt: prompt != "p1").pipe(recipe.ask(target=2)).collect()) == 2


async def test_failed_rows_are_raised_after_the_later_stages_have_finished(recipe):
    recipe.before_answer = failing(ProviderError("refused"), "p1")
    with pytest.raises(RowsFailedError, match=r"1 of 3 rows failed; see .*questions\.jsonl\.errors"):
        await recipe.flow(numbered(3)).drain()
    assert len(read(recipe.answers)) == 6


async def test_a_chain_that_gives_nothing_at_its_end_stops(recipe, monkeypatch):
    monkeypatch.setattr("streamflow.jobs.chaining._MOST_BARREN", 100)
    flow = Flow(endless()).pipe(recipe.ask(concurrency=4)).filter(lambda row: row["prompt"] == "p0/0")
    flow = flow.pipe(recipe.answer(target=5))
    with pytest.raises(JobStoppedError, match="100 rows in a row were bought"):
        await flow.drain()
    assert 100 <= recipe.topics_bought < 250


async def test_a_shared_budget_goes_to_the_later_stage_first(recipe):
    till, budget = Till(), Budget(4)
    answers = as_stage(till.pipeline(), recipe.answers, budget=budget)
    rows = []
    with pytest.raises(BudgetError):
        await Flow(endless()).pipe(recipe.ask(till.model(), budget=budget)).pipe(answers).tap(rows.append).drain()
    assert till.calls <= 400 and len(rows) >= 240  # of the 300 that the money could buy


async def test_progress_on_one_stage_shows_a_line_for_each(recipe, capsys):
    await recipe.flow(numbered(2), progress=True).drain()
    first, second = capsys.readouterr().err.splitlines()[-2:]
    assert first.startswith("questions.jsonl: 2 rows in") and "6 written" in first
    assert second.startswith("answers.jsonl: 6 rows in")
