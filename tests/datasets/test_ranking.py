"""Preference pairs, labelled rows and the best of each prompt."""

import pytest

from streamflow import ChatPipeline, ConfigError, accept, run_job
from streamflow.cli.app import run
from streamflow.datasets import DatasetError, export_dataset
from streamflow.jobs.validators import unique_answers
from streamflow.testing import ScriptedModel
from tests.datasets.samples import add, answers, assistant, graded, read, result, sampled, user, write

PROMPTS = ["5 1 9", "6 8 7", "2 x 3", "x 4 6", "7 7 7"]


@pytest.fixture
async def path(tmp_path):
    await sampled(tmp_path / "d.jsonl", PROMPTS)
    return tmp_path / "d.jsonl"


async def export(path, kind, **options):
    return read((await export_dataset(path, path.with_name("out.jsonl"), format=kind, **options)).path)


def mark(messages):
    return int(messages[-1]["content"].split()[0])


async def pairs(path, **options):
    return [(mark(row["chosen"]), mark(row["rejected"])) for row in await export(path, "dpo", **options)]


@pytest.mark.parametrize("deleted", ["d.jsonl.journal", "d.jsonl", "d.jsonl.errors"])
async def test_accepted_answers_are_paired_with_rejected_ones_and_never_with_failures(path, deleted):
    path.with_name(deleted).unlink()
    first, second = await export(path, "dpo")
    assert first == {"prompt": [user("5 1 9")], "chosen": [assistant("5 points")], "rejected": [assistant("1 points")]}
    assert (mark(second["chosen"]), mark(second["rejected"])) == (6, 4)


async def test_a_score_pairs_the_best_with_the_worst_and_never_chooses_a_rejected_row(path):
    assert await pairs(path, score="mark") == [(9, 1), (8, 6), (6, 4)]
    assert await pairs(path, score="rubric.brevity") == [(5, 9), (6, 8)]


async def test_an_input_s_column_does_not_stand_in_for_a_score_that_the_judge_left_null(tmp_path):
    pipeline, marks = ChatPipeline(ScriptedModel(["unmarked", "good"])), {"unmarked": None, "good": 2}
    options = {"samples": 2, "validators": [lambda record: accept(score=marks[record.answer])], "concurrency": 1}
    await run_job([{"prompt": "a", "score": 9}], path := tmp_path / "d.jsonl", pipeline, **options)
    assert [row["messages"][-1] for row in await export(path, "trl", score="score", best=1)] == [assistant("good")]


async def test_a_duplicate_is_not_a_bad_answer(tmp_path):
    await sampled(path := tmp_path / "d.jsonl", ["5 6 1", "5 9 9"], [graded, unique_answers])
    assert await pairs(path) == [(5, 1)]


async def test_a_row_that_was_rejected_for_its_mistake_is_not_shown_as_bad_without_it(tmp_path):
    pipeline = ChatPipeline(ScriptedModel(['{"n": 1}', "oops", '{"n": 2}']), output_schema={"type": "object"})
    validators = [lambda record: not record.metadata.get("repairs")]
    await run_job(["Count."], path := tmp_path / "d.jsonl", pipeline, samples=2, validators=validators, concurrency=1)
    assert [row["label"] for row in await export(path, "kto")] == [True]
    (pair,) = await export(path, "dpo", keep_repairs=True)
    assert pair["rejected"][0] == assistant("oops")


async def test_kto_labels_by_verdict_or_by_the_mean_score(path):
    async def labels(**options):
        rows = await export(path, "kto", **options)
        return [mark(row["completion"]) * (1 if row["label"] else -1) for row in rows]

    assert await labels() == [5, -1, 9, 6, 8, 7, -2, -3, -4, 6, 7, 7, 7]
    assert await labels(score="mark", best=1) == [-1, 9, -6, 8, -2, -4, 6]


async def test_the_best_of_each_prompt_keep_their_order_in_any_format(path):
    assert [mark(row["messages"]) for row in await export(path, "trl", best=1)] == [5, 6, 6, 7]
    assert [mark(row["messages"]) for row in await export(path, "openai", best=2, score="mark")] == [
        5,
        9,
        8,
        7,
        6,
        7,
        7,
    ]
    await export_dataset(path, table := path.with_name("best.csv"), format="table", best=1, score="mark")
    assert [line.split(" points")[0][-1] for line in table.read_text().splitlines()[1:]] == list("9867")


async def test_the_parts_of_an_input_are_ranked_together(tmp_path):
    await run_job(["5 9 2 6", "7 8"], path := tmp_path / "d.jsonl", answers, validators=[graded])
    assert await pairs(path, score="mark", best=2) == [(9, 2), (6, 5), (8, 7)]


async def test_a_pair_s_prompt_is_all_that_the_two_share(tmp_path):
    def row(sample, call, answer, asked="Sum?"):
        messages = [user(asked), assistant(None, tool_calls=[add(call, "{}")]), result(call, "3"), assistant(answer)]
        return {"messages": messages, "metadata": {"index": sample, "sample": sample, "mark": int(answer)}}

    path = write(tmp_path / "d.jsonl", [row(0, "a", "3"), row(1, "b", "2"), row(2, "c", "1", "Another question?")])
    (pair,) = await export(path, "dpo", score="mark")
    assert (len(pair["prompt"]), pair["chosen"], pair["rejected"]) == (3, [assistant("3")], [assistant("2")])


async def test_plain_rows_that_are_pairs_already_pass_through(tmp_path):
    pair = {"prompt": "a", "chosen": "b", "rejected": "c"}
    path = write(tmp_path / "d.jsonl", [row | {"metadata": {"schema_version": 1}} for row in (pair, {"note": 1})])
    assert await export(path, "dpo") == [pair]


async def test_mistakes_are_explained(path, tmp_path):
    with pytest.raises(DatasetError, match=r"no row of .* has a number as its 'score'.*'mark'"):
        await export(path, "dpo", score="score")
    with pytest.raises(ConfigError, match="add --best"):
        await export(path, "trl", score="mark")
    with pytest.raises(DatasetError, match="not in its job's order"):
        await export(write(tmp_path / "shuffled.jsonl", read(path)[::-1]), "trl", best=1)
    await sampled(all_good := tmp_path / "good.jsonl", ["5 6 7"])
    with pytest.raises(DatasetError, match="a pair needs"):
        await export(all_good, "dpo")


def test_the_command_says_which_prompts_gave_no_pair(path, capsys):
    assert run(["export", str(path), "--format", "dpo", "--score", "mark", "-o", str(path.with_name("o.jsonl"))]) == 0
    assert "prompts with no better and worse answer to pair (2)" in capsys.readouterr().err
