"""Edited code and settings, and the flags that say what becomes of finished rows."""

import asyncio
import sqlite3
import sys
from contextlib import closing

import pytest

from streamflow import (
    AbortedError,
    CancelToken,
    ChatPipeline,
    ConflictError,
    ProviderError,
    StreamflowError,
    export_dataset,
    get_model,
    inspect_dataset,
    run_job,
)
from streamflow.jobs.journal.matching import Matcher
from streamflow.jobs.preview import preview_job
from streamflow.jobs.usercode import load_module
from streamflow.jobs.validators import answer_length, unique_answers
from streamflow.testing import MockProvider, ScriptedModel
from tests.jobs.support import cli, failing, numbered, read, until
from tests.jobs.test_resume import stop_after

RECIPE = """
from streamflow import as_pipeline, tool

LAST = "{last}"
THRESHOLD = {threshold}

@tool
def search() -> str:
    "Search."
    return "found"

@as_pipeline("three", tools=[search])
async def pipeline(context):
    texts = [(await context.model.generate(f"{{context.prompt}} {{step}}")).text for step in ("one", "two", LAST)]
    return [{{"role": "assistant", "content": " ".join(texts)}}]

def long_enough(record):
    return len(record.answer) > THRESHOLD
"""


@pytest.fixture
def recipe(desk, monkeypatch):
    """Writes the recipe, with edits, and runs it."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    async def run(prompts=None, last="three", threshold=0, **options):
        (file := desk.folder / "judge.py").write_text(RECIPE.format(last=last, threshold=threshold))
        sys.modules.pop("judge", None)
        module = load_module(file)
        pipeline = module.pipeline.with_model(desk.pipeline().model)
        return await desk.run(prompts, pipeline, validators=[module.long_enough], **options)

    yield run
    sys.modules.pop("judge", None)


async def test_an_edited_constant_is_named_and_a_rerun_buys_only_the_call_that_it_changed(desk, recipe, caplog):
    await recipe(["a", "b"], concurrency=1)
    with pytest.raises(ConflictError, match=r"\(LAST in judge\.py\)\. Pass --rerun"):
        await recipe(last="four")
    await recipe(last="four", rerun=True, concurrency=1)
    assert desk.answers == ["a one#1 a two#2 a four#7", "b one#4 b two#5 b four#8"]
    assert ["rerunning 2 rows" in caplog.text, "will run again: search" in caplog.text] == [True, True]
    written = desk.out.read_bytes()
    await recipe(last="four", rerun=True)
    await recipe(last="four")
    assert desk.out.read_bytes() == written
    await recipe(rerun=True)
    assert (desk.answers[0], len(desk.bought)) == ("a one#1 a two#2 a three#3", 8)


async def test_an_edited_validator_is_named_and_is_run_on_the_saved_answers(desk, recipe):
    await recipe(["a", "longer"])
    with pytest.raises(ConflictError, match=r"\(THRESHOLD in judge\.py\)\. Pass --revalidate"):
        await recipe(threshold=30)
    assert (await recipe(threshold=30, revalidate=True)).rejected == 1
    assert (await recipe(rerun=True)).rejected == 0
    with pytest.raises(ConflictError, match="--rerun"):
        await recipe(last="four", revalidate=True)
    assert len(desk.bought) == 6


async def test_a_subclass_of_a_pipeline_is_code(desk):
    class Polite(ChatPipeline):
        def __init__(self, model, word):
            super().__init__(model)
            self.word = word

        async def respond(self, context):
            context.turns = (f"{self.word} {context.prompt}",)
            return await super().respond(context)

    for _ in range(2):
        await desk.run(["a"], Polite(desk.pipeline().model, "Please"))
    with pytest.raises(ConflictError, match="word of Polite"):
        await desk.run(None, Polite(desk.pipeline().model, "Kindly"))


async def test_a_factorys_argument_is_code(desk):
    await desk.run(["a"], validators=[answer_length(1)])
    with pytest.raises(ConflictError, match="answer_length"):
        await desk.run(validators=[answer_length(100)])


async def test_allowed_changes_stay_allowed_until_the_next_change_and_can_still_be_rerun(desk, recipe):
    await recipe(["a"])
    await recipe(["a", "b"], last="four", allow_changes=True)
    await recipe(last="four")
    await recipe(last="four", threshold=1, revalidate=True)
    assert [answer.split()[-1][:4] for answer in desk.answers] == ["thre", "four"]
    with pytest.raises(ConflictError, match="LAST"):
        await recipe(last="five", threshold=1)
    await recipe(last="four", rerun=True)
    assert (desk.answers[0], len(desk.bought)) == ("a one#1 a two#2 a four#7", 7)


async def test_a_row_of_older_code_that_returns_to_the_input_is_not_mixed_in(desk, recipe):
    await recipe(["a", "b"], concurrency=1)
    await recipe(["a", "c"], last="four", rerun=True)
    await recipe(["a", "c", "b"], last="four")
    assert desk.answers[2] == "b one#4 b two#5 b four#11"


async def test_a_failure_at_the_last_call_is_retried_for_the_price_of_that_call(desk, recipe):
    desk.before_answer = failing(ProviderError("no"), "a three")
    await recipe(["a", "b"], on_failure="skip", concurrency=1)
    await recipe(last="four", retry_failed=True)
    assert desk.answers == ["a one#1 a two#2 a four#6", "b one#3 b two#4 b three#5"]


async def test_a_rerun_that_fails_does_not_lose_the_answer_that_it_was_to_replace(desk):
    async with MockProvider(log=True, fail_prompts=["b"], fail_status=400) as refusing, MockProvider() as mock:
        await desk.run(["a", "b"], ChatPipeline(get_model("m", base_url=mock.url)))
        first = desk.rows[1]
        edited = ChatPipeline(get_model("m", base_url=refusing.url), system="Be brief.")
        assert (await desk.run(None, edited, rerun=True, on_failure="skip")).failed == 1
        assert (await desk.run(None, edited, retry_failed=True, on_failure="skip")).failed == 1
        await desk.run(None, ChatPipeline(get_model("m", base_url=mock.url)), rerun=True)
        assert (desk.rows[1], mock.stats.requests) == (first, 2)


async def test_a_one_call_row_stores_no_call_and_its_record_is_replayed(desk):
    async with MockProvider() as mock:
        await desk.run(["a"], ChatPipeline(get_model("m", base_url=mock.url)))
        with closing(sqlite3.connect(desk.journal)) as db:
            assert db.execute("SELECT count(*) FROM calls UNION ALL SELECT count(*) FROM answers").fetchall() == [
                (0,),
                (1,),
            ]
        await desk.run(None, ChatPipeline(get_model("m", base_url=mock.url), name="renamed"), rerun=True)
    assert (desk.rows[0]["metadata"]["pipeline"], mock.stats.requests) == ("renamed", 1)


async def test_allowing_truncation_accepts_the_saved_cut_off_answers(desk):
    desk.write(numbered(3))
    async with MockProvider(answer_tokens=50) as mock:
        command = desk.command(mock.url, "--max-tokens", "5")
        assert (await cli(command))[0] == 3
        assert (await cli([*command, "--allow-truncated", "--retry-failed"]))[0] == 0
    assert ([row["metadata"]["stop_reason"] for row in desk.rows], mock.stats.requests) == (["length"] * 3, 3)


@pytest.mark.parametrize("status", [400, 404])
@pytest.mark.parametrize("finished", [True, False])
async def test_overwrite_erases_nothing_until_a_new_answer_is_saved(desk, status, finished):
    await (desk.run(numbered(5)) if finished else stop_after(desk, 5, numbered(6)))
    async with MockProvider(fail_prompts=["p"], fail_status=status) as mock:
        for _ in range(2):
            with pytest.raises(StreamflowError):
                await desk.run(None, ChatPipeline(get_model("mistyped", base_url=mock.url)), overwrite=True)
    await desk.run()
    assert desk.bought == desk.asked
    await desk.run(None, desk.pipeline(system="Be brief."), overwrite=True)
    assert b'p0#1"' not in b"".join(body for (body,) in stored(desk, "SELECT body FROM answers"))
    assert not stored(desk, "SELECT 1 FROM sqlite_master WHERE name LIKE 'replaced%'")


def stored(desk, query):
    with closing(sqlite3.connect(desk.journal)) as db:
        return db.execute(query).fetchall()


async def test_overwrite_replays_no_call_of_the_old_job_and_says_when_it_continues(desk, recipe, caplog):
    await recipe(["a"])
    await recipe(overwrite=True)
    assert desk.answers == ["a one#4 a two#5 a three#6"]
    await stop_after(desk, 1, numbered(3), overwrite=True)
    await desk.run(overwrite=True)
    assert ("continuing the unfinished job" in caplog.text, len(desk.bought)) == (True, 9)


async def test_a_dry_run_counts_what_is_kept_and_changes_nothing(desk):
    async with MockProvider() as mock:
        pipeline = ChatPipeline(get_model("m", base_url=mock.url, price=(1e6, 1e6)), max_tokens=10)
        spent = (await desk.run(numbered(4), pipeline)).usage.cost_usd
        desk.write(["new", *numbered(5)])
        before = desk.files(), desk.journal.read_bytes()
        preview = await preview_job(desk.prompts, desk.out, pipeline)
        assert (preview.rows, preview.kept, preview.requests, preview.likely_cost_usd) == (6, 4, 2, spent / 2)
        assert (await preview_job(desk.prompts, desk.out, pipeline, overwrite=True)).requests == 6
        with pytest.raises(ConflictError, match="--rerun"):
            await preview_job(desk.prompts, desk.out, ChatPipeline(pipeline.model))
        _, out, _ = await cli(desk.command(mock.url, "--max-tokens", "10", "--dry-run"))
    assert "4 rows are kept" in out
    assert (desk.files(), desk.journal.read_bytes()) == before


async def test_what_an_earlier_job_filled_in_does_not_make_another_row(desk, recipe):
    first = desk.folder / "first.jsonl"
    for prompts in (["a", "b"], ["new", "a", "b"]):
        await run_job(prompts, first, ChatPipeline("mock:m"))
        await recipe([{"prompt": row["messages"][0]["content"], "from": [row["metadata"]]} for row in read(first)])
    assert len(desk.bought) == 9
    assert [row["metadata"]["input"]["from"][0]["index"] for row in desk.rows] == [0, 1, 2]


async def test_an_unchanged_span_of_finished_rows_is_skipped_and_an_edit_in_one_is_still_found(desk, monkeypatch):
    rows, matched = [{"prompt": f"p{i}", "tag": 0} for i in range(2100)], []

    def match(self, rows, source, real=Matcher.match):
        matched.extend(rows)
        return real(self, rows, source)

    await desk.run(rows)
    monkeypatch.setattr(Matcher, "match", match)
    assert ((await desk.run()).records, len(matched)) == (2100, 52)
    for tag in (1, 0):
        rows[1500]["tag"] = tag
        await desk.run(rows)
        assert (desk.rows[1500]["metadata"]["input"], len(desk.bought)) == ({"tag": tag}, 2100)
    rows[700]["prompt"] = "edited"
    await desk.run(rows)
    assert (desk.asked, desk.bought[2100:]) == ([row["prompt"] for row in rows], ["edited"])


async def test_rows_that_unique_answers_has_not_seen_are_not_yet_accepted(desk):
    async def behind_a_straggler(request):
        if request.messages[-1].content == "p2":
            await until(lambda: len(stored(desk, "SELECT 1 FROM places WHERE status = 1")) == 9)
            await until(desk.partial.exists)
            token.cancel()
        return "The same"

    token = CancelToken()
    with pytest.raises(AbortedError):
        await desk.run(
            numbered(10), ChatPipeline(ScriptedModel(behind_a_straggler)), validators=[unique_answers], token=token
        )
    summary = await inspect_dataset(desk.out)
    assert (summary.accepted, summary.rejected, summary.pending) == (1, 1, 8)
    assert (await export_dataset(desk.out, desk.folder / "train.jsonl", format="kto")).rows == 1


async def test_a_restart_is_not_refused_for_old_rows_that_an_edit_of_the_input_brought_back(tmp_path):
    out, token = tmp_path / "out.jsonl", CancelToken()

    def pipeline(system, answer=lambda _: "Done."):
        return ChatPipeline(ScriptedModel(answer), system=system)

    async def stop(request):
        token.cancel()
        await asyncio.sleep(60)

    await run_job(["a", "b"], out, pipeline("Old."))
    await run_job(["a"], out, pipeline("New."), rerun=True, allow_changes=True)
    with pytest.raises(AbortedError):
        await run_job(["a", "b"], out, pipeline("New.", stop), token=token)
    await run_job(["a", "b"], out, pipeline("New."))
    assert [row["messages"][0]["content"] for row in read(out)] == ["New.", "New."]
