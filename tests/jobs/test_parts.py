"""Pipelines that yield many rows, or plain ones, and what their records carry."""

from types import SimpleNamespace

import pytest

from streamflow import ChatPipeline, ConfigError, InputError, RowsFailedError, accept, as_pipeline, get_model, run_loop
from streamflow.testing import ScriptedModel
from tests.jobs.support import numbered, read


def splitter(desk, **options):
    """It buys one reply, and yields as many rows as the input's `n`."""

    @as_pipeline("split", desk.pipeline().model, **options)
    async def pipeline(context):
        reply = await context.model.generate(context.metadata["topic"])
        for number in range(context.metadata["n"]):
            yield {"prompt": f"{reply.text}/{number}"}

    return pipeline


TOPICS = [{"topic": "a", "n": 2}, {"topic": "b", "n": 0}, {"topic": "c", "n": 3}]


async def test_an_inputs_rows_are_written_in_order_and_the_first_carries_the_usage(desk):
    result = await desk.run(TOPICS, splitter(desk), concurrency=1)
    assert [row["prompt"] for row in desk.rows] == ["a#1/0", "a#1/1", "c#3/0", "c#3/1", "c#3/2"]
    assert {tuple(row) for row in desk.rows} == {("prompt", "metadata")}
    places = [(each["index"], each["part"], "usage" in each) for each in (row["metadata"] for row in desk.rows)]
    assert places == [(0, 0, True), (0, 1, False), (2, 0, True), (2, 1, False), (2, 2, False)]
    (none,) = read(desk.errors)
    assert (none["index"], none["status"], result.records, result.rejected) == (1, "rejected", 5, 1)
    again = await desk.run(None, splitter(desk))
    assert (again.records, again.rejected, len(desk.bought)) == (5, 1, 3)


async def test_validators_judge_each_row_and_the_target_counts_each(desk):
    def not_first(record):
        return accept(seen=True) if not record.fields["prompt"].endswith("/0") else "a first"

    result = await desk.run(
        [{"topic": each, "n": 3} for each in "abcdef"], splitter(desk), validators=[not_first], target=3
    )
    assert [(row["prompt"][0], row["metadata"]["part"], row["metadata"]["seen"]) for row in desk.rows] == [
        ("a", 1, True),
        ("a", 2, True),
        ("b", 1, True),
    ]
    assert result.records == 3 and len(desk.bought) <= 3


async def test_rows_whose_validator_raised_are_judged_again_without_being_bought(desk):
    broken = [True]

    def check(record):
        assert not (broken and record.metadata["part"])

    with pytest.raises(RowsFailedError):
        await desk.run(TOPICS, splitter(desk), validators=[check])
    broken.clear()
    assert (await desk.run(None, splitter(desk), validators=[check], retry_failed=True)).records == 5
    assert len(desk.bought) == 3


@pytest.mark.parametrize(
    ("value", "says"),
    [
        ("text", "it yielded a str; yield a dict"),
        (None, "it yielded None"),
        ({}, "no keys of its own"),
        ({1: 2}, "keys are text"),
        ({"a": object()}, "not valid"),
        ({"a": 1, "metadata": 2}, "not valid"),
        ({"a": 1, "metadata": {"part": 2}}, "metadata.part is filled in"),
    ],
)
async def test_a_bad_yield_fails_its_row_clearly_and_its_reply_is_kept(desk, value, says):
    values = [value]

    @as_pipeline("bad", desk.pipeline().model)
    async def pipeline(context):
        await run_loop(context)
        yield values[-1]

    with pytest.raises(RowsFailedError):
        await desk.run(["a"], pipeline)
    (error,) = read(desk.errors)
    assert error["code"] == "invalid_record" and says in error["message"] and "test_parts.py:" in error["message"]
    values.append({"fine": True})
    await desk.run(None, pipeline, retry_failed=True)
    assert (desk.rows[0]["fine"], desk.bought) == (True, ["a"])


async def test_a_row_is_taken_as_it_was_when_yielded_and_conversations_mix_with_plain_rows(desk):
    @as_pipeline("mixed", desk.pipeline().model)
    async def pipeline(context):
        row = {"step": 1}
        yield row
        row["step"] = 2
        yield await run_loop(context)

    plain, conversation = await pipeline.run_all("a")
    assert (plain.fields, conversation.answer) == ({"step": 1}, "a#1")
    with pytest.raises(ConfigError, match="run_all"):
        await pipeline.run("a")


async def test_a_pipeline_that_reads_the_prompt_still_refuses_an_input_with_none(desk):
    @as_pipeline("reads", desk.pipeline().model)
    async def pipeline(context):
        return {"answer": (await context.model.generate(f"About {context.prompt}")).text}

    with pytest.raises(InputError, match="--prompt-field"):
        await desk.run([{"topic": "a"}], pipeline)
    await desk.run(["a"], pipeline)
    assert desk.rows[0]["answer"] == "About a#1"


async def about(context):
    return (await context.model.generate(f"About {context.prompt}")).messages


@pytest.mark.parametrize("helper", [about, run_loop])
async def test_a_missing_prompt_is_not_sent_as_an_empty_one(desk, helper):
    @as_pipeline("reads", desk.pipeline().model, system="Be brief.")
    async def pipeline(context):
        return await helper(context)

    await desk.run([{"topic": "a"}, "b"], pipeline, on_failure="skip")
    assert len(desk.bought) == len(desk.rows) == 1
    assert "no 'prompt' among the columns ('topic'); use --prompt-field" in read(desk.errors)[0]["message"]


async def test_the_prompt_of_another_object_does_not_make_the_input_need_one(desk):
    @as_pipeline("reads")
    async def pipeline(context):
        return {"prompt": SimpleNamespace(prompt=context.metadata["topic"]).prompt}

    await desk.run([{"topic": "a"}], pipeline)
    assert desk.rows[0]["prompt"] == "a"


async def test_usage_is_broken_down_by_model_and_the_judges_is_given_apart(desk):
    other, judge = get_model("mock:other"), get_model("mock:judge")

    @as_pipeline("two", "mock:main")
    async def pipeline(context):
        if context.prompt == "both":
            await other.generate("aside")
        return await run_loop(context)

    async def judged(record):
        if record.metadata["index"]:
            await judge.generate("good?")

    await desk.run(["one", "both"], pipeline, validators=[judged])
    one, both = (row["metadata"]["usage"] for row in desk.rows)
    assert not {"by_model", "validators"} & one.keys()
    assert set(both["by_model"]) == {"mock:main", "mock:other", "mock:judge"}
    assert sum(each["total_tokens"] for each in both["by_model"].values()) == both["total_tokens"]
    assert both["validators"] == both["by_model"]["mock:judge"]


async def test_a_returned_dict_keeps_how_its_answer_ended_and_not_how_a_side_call_did(desk):
    @as_pipeline("dict", "mock:main", max_tokens=2, allow_truncated=True)
    async def pipeline(context):
        result = await run_loop(context)
        await get_model(ScriptedModel(["fine"])).generate("aside")
        return {"messages": result.messages, "metadata": {"mine": 1}}

    await desk.run(["a long prompt that is echoed"], pipeline)
    metadata = desk.rows[0]["metadata"]
    assert (metadata["stop_reason"], metadata["served_model"], metadata["mine"]) == ("length", "main", 1)


async def test_a_record_has_the_parameters_that_its_answer_was_asked_with(desk):
    @as_pipeline("several", "mock:main", parameters={"seed": 5})
    async def pipeline(context):
        yield await run_loop(context, parameters={"temperature": 1})
        yield (await context.model.generate("aside", max_tokens=9)).messages
        yield (await context.model.generate("another")).messages
        yield {"prompt": "plain"}

    await desk.run(["a"], pipeline, samples=2)
    parameters = [row["metadata"].get("parameters") for row in desk.rows[4:]]
    assert parameters == [{"seed": 6, "temperature": 1}, {"max_tokens": 9}, None, None]


@pytest.mark.parametrize("by", ["hook", "validator"])
async def test_editing_one_records_parameters_changes_no_other(desk, by):
    def edit(record):
        if not record.metadata["index"]:
            record.metadata["parameters"]["temperature"] = 9

    class Hooks:
        def after_run(self, context, record):
            edit(record)

    pipeline = ChatPipeline("mock:m", parameters={"temperature": 0}, hooks=Hooks() if by == "hook" else ())
    await desk.run(numbered(30), pipeline, concurrency=1, validators=[edit] if by == "validator" else [])
    assert [row["metadata"]["parameters"]["temperature"] for row in desk.rows] == [9] + [0] * 29
