import json
import random

import pytest

from streamflow import (
    AbortedError,
    CancelToken,
    ChatPipeline,
    ConfigError,
    ConflictError,
    Flow,
    InputError,
    distinct,
    export_dataset,
    read_prompts,
)
from streamflow.jobs.inputs import InputOptions
from streamflow.jobs.validators import unique_answers
from streamflow.providers.scripted import last_prompt
from streamflow.testing import ScriptedModel
from tests.jobs.support import numbered, read

full = pytest.mark.full
ENGLISH = (
    "A train leaves the station at nine in the morning and travels north at sixty miles an hour, while a second "
    "train leaves an hour later on the same track at eighty. When does the second catch up with the first?"
)
CHINESE = "火车早上九点从车站出发，以每小时六十公里的速度向北行驶，另一列火车一小时后以八十公里的速度出发，何时追上？"
THAI = "รถไฟออกจากสถานีตอนเก้าโมงเช้าและวิ่งไปทางเหนือด้วยความเร็วหกสิบกิโลเมตรต่อชั่วโมงอีกขบวนหนึ่งออกทีหลังจะตามทันเมื่อใด"


async def kept(rows, *arguments, **options):
    return await Flow(rows).pipe(distinct(*arguments, **options)).collect()


def echo(answer=lambda prompt: prompt, bought=None):
    def reply(request):
        (bought if bought is not None else []).append(last_prompt(request))
        return answer(last_prompt(request))

    return ChatPipeline(ScriptedModel(reply))


async def test_a_stage_keeps_the_first_and_says_what_it_dropped(caplog):
    dropped = []
    rows = [{"q": "a", "n": 0}, {"q": "b"}, {"q": "a", "n": 2}, {"q": "A"}]
    stage = distinct("q", on_drop=dropped.append)
    assert await Flow(rows).pipe(stage).collect() == [rows[0], rows[1], rows[3]]
    assert [(each.row, each.place, each.match, each.similarity) for each in dropped] == [
        (rows[2], "row 2", "row 0", None)
    ]
    assert "dropped 1 of 4 rows: row 2 has the same q as row 0" in caplog.text
    assert len(await Flow(rows).pipe(stage).collect()) == 3


async def test_a_key_names_any_part_of_a_saved_record(desk):
    await desk.run([{"prompt": "a1", "topic": "x"}, {"prompt": "a2", "topic": "y"}], echo(lambda prompt: prompt[0]))
    counts = {key: len(await kept(desk.rows, key)) for key in ("prompt", "answer", "topic", "model")}
    assert counts == {"prompt": 2, "answer": 1, "topic": 2, "model": 1}


async def test_values_are_equal_whatever_the_order_of_their_keys():
    assert len(await kept([{"v": {"a": 1, "b": 2}}, {"v": {"b": 2, "a": 1}}, {"v": 0}], "v")) == 2


async def test_one_question_about_two_images_is_two_prompts():
    rows = [{"prompt": "What is this?", "images": [f"https://example.com/{name}.png"]} for name in "aba"]
    assert [prompt.line for prompt in await kept(read_prompts(rows), "prompt")] == [1, 2]


async def test_unreadable_prompts_go_on_to_fail_in_their_job():
    prompts = await kept(read_prompts(["a", 5, 5, "a"]), "prompt")
    assert [prompt.error is None for prompt in prompts] == [True, False, False]


async def test_a_missing_key_is_named_with_the_row_and_its_columns():
    with pytest.raises(ConfigError, match="no 'question' in row 1, which has 'text', 'id'"):
        await kept([{"question": "a"}, {"text": "b", "id": 1}], "question")


@pytest.mark.parametrize("arguments", [(None,), ("",), ("prompt", 80), ("prompt", 0), ("prompt", True)])
def test_bad_options_are_refused_at_once(arguments):
    with pytest.raises(ConfigError):
        distinct(*arguments)


async def test_a_test_set_is_read_by_the_key_or_by_a_named_column(tmp_path):
    (file := tmp_path / "test.csv").write_text("id,question\n1,b\n2,c\n")
    dropped = []
    rows = [{"question": "a"}, {"question": "c"}]
    assert await kept(rows, "question", against=file, on_drop=dropped.append) == rows[:1]
    assert dropped[0].match.endswith("test.csv:3")
    assert await kept("abc", "prompt", against=read_prompts(file, InputOptions(prompt_field="question"))) == ["a"]
    with pytest.raises(InputError, match=r"test\.csv:2: distinct finds no 'prompt'.*'question'"):
        await kept(["a"], "prompt", against=file)


@full
@pytest.mark.parametrize(
    ("text", "edited"),
    [
        (ENGLISH, ENGLISH.replace("north", "south").upper()),
        (CHINESE, CHINESE.replace("北", "南").replace("，", ", ")),
        (THAI, THAI.replace("เหนือ", "ใต้")),
    ],
)
async def test_a_small_edit_is_near_and_half_of_the_text_is_not(text, edited):
    half = text[: len(text) // 2]
    assert await kept([text, edited, half], "prompt", near=0.8) == [text, half]
    assert await kept([edited, half], "prompt", near=0.8, against=[text]) == [half]


@full
async def test_short_questions_that_differ_in_what_matters_are_kept():
    rows = [
        "What is 2 + 3?",
        "What is 2 - 3?",
        "What is the capital of Peru?",
        "What is the capital of Chad?",
        "?",
        "!",
    ]
    assert await kept([*rows, "what is the capital of peru"], "prompt", near=0.8) == rows


@full
@pytest.mark.parametrize("near", [0.7, 0.8, 0.9])
async def test_copies_are_found_among_many_texts_of_one_template(near):
    dice = random.Random(0)
    texts = [f"{ENGLISH} " + " ".join(str(dice.random())[2:] for _ in range(30)) for _ in range(2000)]
    copies = [f"{text} thanks" for text in texts[::10]]
    assert await kept(texts + copies, "prompt", near=near) == texts


@full
async def test_a_validator_counts_toward_the_target_and_names_the_match(desk):
    prompts = [ENGLISH, ENGLISH.replace("north", "south"), CHINESE, "held out", "last", "not needed"]
    rule = distinct("answer", near=0.8, against=["Held out."])
    await desk.run(prompts, echo(), validators=[rule], target=3)
    assert desk.answers == [ENGLISH, CHINESE, "last"]
    first, second = (error["message"] for error in read(desk.errors))
    assert "nearly the same answer as row 0 (similarity 0." in first
    assert "as <prompts>:1" in second


async def test_a_stopped_job_exports_no_duplicate_and_resumes_to_the_same_rows(desk, tmp_path):
    drain, bought = CancelToken(), []

    def answer(prompt):
        if len(bought) == 30:
            drain.cancel()
        return str(int(prompt[1:]) // 3)

    options = {"validators": [unique_answers], "concurrency": 1}
    with pytest.raises(AbortedError):
        await desk.run(numbered(60), echo(answer, bought), drain=drain, **options)
    await export_dataset(desk.out, tmp_path / "train.jsonl", format="trl")
    exported = [row["messages"][-1]["content"] for row in read(tmp_path / "train.jsonl")]
    assert exported == [str(n) for n in range(10)]
    await desk.run(None, echo(answer, bought), **options)
    assert (desk.answers, bought) == ([str(n) for n in range(20)], numbered(60))


async def test_a_row_that_one_validator_drops_is_no_match_for_another(desk):
    rows = [{"prompt": "a", "topic": "x"}, {"prompt": "b", "topic": "x"}, {"prompt": "b", "topic": "y"}]
    await desk.run(rows, echo(), validators=[distinct("prompt"), distinct("topic")])
    assert [row["metadata"]["index"] for row in desk.rows] == [0, 2]


async def test_calling_it_on_one_record_stops_the_job(desk):
    with pytest.raises(ConfigError, match=r"validators=\[unique_answers\]"):
        await desk.run(["a", "a"], validators=[lambda record: unique_answers(record)])


async def test_a_wrong_key_loses_no_answer_and_a_changed_one_is_noticed(desk):
    with pytest.raises(ConfigError, match="no 'anwser' in row 0"):
        await desk.run(["a", "b"], validators=[distinct("anwser")])
    with pytest.raises(ConflictError, match="--revalidate"):
        await desk.run(validators=[distinct("answer")])
    await desk.run(validators=[distinct("answer")], revalidate=True)
    assert (desk.asked, len(desk.bought)) == (["a", "b"], 2)


async def test_a_test_set_that_cannot_be_read_stops_the_job_before_it_buys(desk, tmp_path):
    (file := tmp_path / "test.jsonl").write_text(json.dumps({"question": "a"}))
    with pytest.raises(InputError, match="distinct finds no 'prompt'"):
        await desk.run(["a"], validators=[distinct("prompt", against=file)])
    assert not desk.bought
