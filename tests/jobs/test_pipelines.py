import pickle
import sys

import pytest

from streamflow import ChatPipeline, ConfigError, StreamflowError, as_pipeline, run_job, run_loop
from streamflow.jobs.rows import RecordError
from streamflow.jobs.usercode import ModuleError, load_pipeline
from tests.jobs.support import cli, read

HELLO = [{"role": "user", "content": "hello"}]
MODULE = """
from pathlib import Path
from streamflow import as_pipeline, run_loop
from sibling_of_pipeline import score

@as_pipeline("scored", "mock:demo")
async def scored(context):
    with Path(__file__).with_name("calls").open("a") as calls:
        print(context.prompt, file=calls)
    result = await run_loop(context)
    return {"messages": result.messages, "metadata": {"score": score(context.prompt)}}
"""


@as_pipeline("twice", "mock:demo", system="Be brief.")
async def twice(context):
    await run_loop(context)
    return await run_loop(context, turns=["Again."])


def returning(value):
    async def fixed(context):
        return value

    return as_pipeline("fixed")(fixed)


async def test_run_loads_a_file_and_resumes_it(tmp_path):
    (tmp_path / "mine.py").write_text(MODULE)
    (tmp_path / "sibling_of_pipeline.py").write_text("def score(text):\n    return 6 // int(text)\n")
    prompts, out = tmp_path / "prompts.jsonl", tmp_path / "out.jsonl"
    for numbers in ("20", "203"):
        prompts.write_text("".join(f'{{"prompt": "{number}"}}\n' for number in numbers))
        assert (await cli(["run", f"{tmp_path}/mine.py:scored", prompts, "-o", out]))[0] == 3
    assert sorted((tmp_path / "calls").read_text().split()) == ["0", "2", "3"]
    rows = [row["metadata"] for row in read(out)]
    assert [(row["index"], row["score"], row["pipeline"]) for row in rows] == [(0, 3, "scored"), (2, 2, "scored")]
    assert rows[0]["usage"]["total_tokens"] > 0
    (failed,) = read(tmp_path / "out.jsonl.errors")
    assert 'sibling_of_pipeline.py", line 2, in score' in failed["traceback"]
    assert len(failed["messages"]) == 2


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("x = 1\n1 / 0", r"broken.py:2: ZeroDivisionError"),
        ("\ndef (", r"broken.py:2: SyntaxError"),
        ("async def pipeline(context): ...", "pipeline is a function"),
        ("import streamflow\nmine = streamflow.ChatPipeline('mock:a')", r"did you mean .*broken.py:mine"),
        ("import streamflow\n@streamflow.as_pipeline\nasync def pipeline(context): ...", ":2: .*needs a name"),
        ("import streamflow\n@streamflow.as_pipeline('a')\nasync def pipeline(): ...", ":2: .*of one argument"),
        ("import streamflow\n@streamflow.as_pipeline('a')\ndef pipeline(context): ...", ":2: .*`async def`"),
    ],
)
def test_an_invalid_module_says_what_is_wrong_and_where(source, said, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "broken.py").write_text(source)
    with pytest.raises(ModuleError, match=said):
        load_pipeline(str(tmp_path / "broken.py"))


def test_an_error_in_a_sibling_is_placed_there(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "importer.py").write_text("import faulty_sibling")
    (tmp_path / "faulty_sibling.py").write_text("import json\n\njson.loads('')")
    with pytest.raises(ModuleError, match=r"importer.py:1: in faulty_sibling.py:3: JSONDecodeError"):
        load_pipeline(str(tmp_path / "importer.py"))


async def test_a_pipeline_that_exits_fails_its_row(tmp_path):
    source = "import sys, streamflow\n@streamflow.as_pipeline('a')\nasync def pipeline(context): sys.exit(0)"
    (tmp_path / "exits.py").write_text(source)
    (tmp_path / "prompts.jsonl").write_text('{"prompt": "a"}')
    assert (await cli(["run", tmp_path / "exits.py", tmp_path / "prompts.jsonl", "-o", tmp_path / "out"]))[0] == 3
    assert 'exits.py", line 3' in read(tmp_path / "out.errors")[0]["traceback"]


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ("text", "returned a str"),
        (None, "no messages"),
        ({"metadata": {}}, "no keys of its own"),
        ([{"role": "robot", "content": ""}], r"\$.messages\[0\].role"),
        ([{"role": "user", "content": "a", "weight": 1}], r"`weight`.*\$.messages\[0\]"),
        ([*HELLO, {"role": "tool", "tool_call_id": "c", "name": "n", "content": ""}], r"call 'c'.*messages\[1\]"),
        ({"messages": HELLO, "score": 1}, "`score`, which belongs in metadata"),
        ({"messages": HELLO, "metadata": {"made": object()}}, "object"),
        ({"messages": HELLO, "metadata": {"index": 7}}, "metadata.index is filled in for you"),
    ],
)
async def test_an_invalid_record_says_what_is_wrong_and_where(value, said):
    with pytest.raises(RecordError, match=rf"pipeline 'fixed' \(test_pipelines.py:\d+\): .*{said}"):
        await returning(value).run("a")


async def test_a_pipeline_needs_no_model_until_it_calls_one():
    record = await returning(HELLO).run("a")
    assert record.metadata["pipeline"] == "fixed"
    assert not {"model", "usage"} & record.metadata.keys()
    with pytest.raises(ConfigError, match="has no model"):
        await as_pipeline("none")(twice.function).run("a")


async def test_another_pipeline_run_within_a_row_is_counted_for_it(tmp_path):
    inner = ChatPipeline("mock:inner")

    @as_pipeline("outer")
    async def outer(context):
        await inner.run(context.prompt)
        return await inner.run(context.prompt)

    once = (await inner.run("a b c")).metadata["usage"]["total_tokens"]
    result = await run_job(["a b c"], tmp_path / "out.jsonl", outer)
    (metadata,) = [row["metadata"] for row in read(tmp_path / "out.jsonl")]
    assert metadata["usage"]["total_tokens"] == result.usage.total_tokens == 2 * once
    assert (metadata["pipeline"], metadata["model"], metadata["job_id"]) == ("outer", "mock:inner", result.job_id)


async def test_a_decorated_pipeline_can_be_pickled_before_and_after_a_run():
    for _ in range(2):
        record = await pickle.loads(pickle.dumps(twice)).run("a")
        assert [message.role for message in record.messages] == ["system", "user", "assistant", "user", "assistant"]
        await twice.run("a")


async def test_the_model_is_closed_even_if_close_fails(caplog):
    async def close():
        raise StreamflowError("it would not close")

    pipeline = as_pipeline("closing", "mock:demo", close=close)(twice.function)
    await pipeline.run("a")
    assert not pipeline.model.is_open
    assert "it would not close" in caplog.text
