import asyncio
import json

import pytest

from streamflow import ChatPipeline, run_job
from streamflow.cli.app import run
from streamflow.datasets import DatasetError, export_dataset
from streamflow.errors import ConfigError, ConflictError
from streamflow.testing import ScriptedModel
from tests.datasets.samples import PLAIN, TOOLS, WITH_IMAGE, WITH_TOOLS, add, assistant, job, read, running, user, write


async def export(folder, rows, kind, **options):
    result = await export_dataset(write(folder / "in.jsonl", rows), folder / f"out.{kind}", format=kind, **options)
    return result if kind == "parquet" else (read(result.path), result.left_out)


async def test_trl(tmp_path):
    (plain, row), left_out = await export(tmp_path, [PLAIN, WITH_TOOLS], "trl")
    assert plain == {"messages": PLAIN["messages"]}
    assert json.loads(row["tools"]) == TOOLS
    first, second = (message["tool_call_id"] for message in row["messages"][3:5])
    assert first != second and all(len(each) == 9 and each.isalnum() for each in (first, second))
    calls = [add(first, {"a": "12"}), add(second, {})]
    assert row["messages"][2] == assistant("", thinking="Add.", reasoning_content="Add.", tool_calls=calls)
    assert left_out == {"the is_error mark of a tool's result": 1, "metadata": 2}


async def test_openai(tmp_path):
    (row, image), left_out = await export(tmp_path, [WITH_TOOLS, WITH_IMAGE], "openai")
    assert row["tools"] == TOOLS
    assert row["messages"][2:4] == [
        assistant(None, tool_calls=WITH_TOOLS["messages"][2]["tool_calls"]),
        {"role": "tool", "tool_call_id": "c1", "content": "12"},
    ]
    assert image == {"messages": WITH_IMAGE["messages"]}
    assert left_out["reasoning (--thinking inline keeps it)"] == 1


async def test_sharegpt(tmp_path):
    (row,), left_out = await export(tmp_path, [WITH_TOOLS, WITH_IMAGE], "sharegpt")
    calls = '[{"name": "add", "arguments": {"a": "12"}}, {"name": "add", "arguments": {}}]'
    assert [(turn["from"], turn["value"]) for turn in row["conversations"]] == [
        ("human", "Sum?"),
        ("function_call", f"<think>\nAdd.\n</think>\n\n{calls}"),
        ("observation", "12\nno a"),
        ("gpt", "12"),
    ]
    assert (row["system"], json.loads(row["tools"])) == ("Be brief.", [TOOLS[0]["function"]])
    assert left_out["whole rows with images"] == 1


@pytest.mark.parametrize(("thinking", "content"), [("inline", "<think>\nHm.\n</think>\n\nYes"), ("drop", "Yes")])
async def test_reasoning_can_go_inline_or_be_dropped(tmp_path, thinking, content):
    rows = [{"messages": [user("So?"), assistant("Yes", thinking="Hm.")]}]
    (row,), _ = await export(tmp_path, rows, "trl", thinking=thinking)
    assert row["messages"][1] == assistant(content)
    with pytest.raises(ConfigError, match="no field for reasoning"):
        await export(tmp_path, rows, "openai", thinking="field")


async def test_a_row_that_the_format_cannot_hold_is_reported(tmp_path):
    unfit = [{"messages": [user("a"), assistant(None, tool_calls=[add("c", "{oops")])]}, {"messages": [user("a")]}]
    rows, left_out = await export(tmp_path, [*unfit, PLAIN], "trl")
    assert len(rows) == 1
    assert [count for what, count in left_out.items() if what.startswith("whole rows")] == [1, 1]


@pytest.mark.parametrize(
    ("rows", "message"),
    [([PLAIN, {"prompt": "a"}], r"in\.jsonl:2: not a row"), ([PLAIN | {"metadata": 3}], ":1: "), ([], "no rows")],
)
async def test_a_failed_export_leaves_the_earlier_one(tmp_path, rows, message):
    (tmp_path / "out.trl").write_text("earlier")
    with pytest.raises(DatasetError, match=message):
        await export(tmp_path, rows, "trl")
    assert (tmp_path / "out.trl").read_text() == "earlier"
    assert {path.name for path in tmp_path.iterdir()} == {"in.jsonl", "out.trl"}


async def test_a_cancelled_export_leaves_nothing(tmp_path):
    (path := tmp_path / "in.jsonl").write_text(f"{json.dumps(WITH_TOOLS)}\n" * 40_000)
    task = asyncio.create_task(export_dataset(path, tmp_path / "out", format="trl"))
    await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert list(tmp_path.iterdir()) == [path]


async def test_a_job_s_files_are_never_overwritten(tmp_path):
    await job(path := tmp_path / "d.jsonl", write(tmp_path / "prompts.jsonl", ["a"]))
    for name in "d.jsonl", "d.jsonl.journal", "d.jsonl.errors", "prompts.jsonl":
        with pytest.raises(ConflictError):
            await export_dataset(path, tmp_path / name, format="trl")


async def test_an_unfinished_job_gives_its_accepted_rows(tmp_path):
    path, out = tmp_path / "d.jsonl", tmp_path / "out"
    async with running(path):
        assert (await export_dataset(path, out, format="trl")).state == "running"
    assert [row["messages"][1]["content"] for row in read(out)] == ["On a", "On b"]
    result = await export_dataset(tmp_path / "d.jsonl.journal", out, format="openai")
    assert (result.state, result.rows) == ("stopped", 2)


def test_the_command_says_what_it_left_out(tmp_path, capsys):
    path = write(tmp_path / "in.jsonl", [WITH_TOOLS])
    assert run(["export", str(path), "--format", "openai", "-o", str(tmp_path / "out")]) == 0
    said = capsys.readouterr().err
    assert all(words in said for words in ("Wrote 1 row to", "Left out: reasoning", "at least 10"))
    assert run(["export", str(tmp_path / "absent"), "--format", "trl", "-o", str(tmp_path / "out")]) == 2


@pytest.mark.parametrize("name", ["other.jsonl", "other.jsonl.journal", "other.jsonl.errors", "kept.db"])
async def test_nor_are_another_job_s(tmp_path, name):
    await job(tmp_path / "other.jsonl", ["a", "dull"])
    await job(tmp_path / "third.jsonl", ["a"], journal=tmp_path / "kept.db")
    with pytest.raises(ConflictError):
        await export_dataset(write(tmp_path / "in.jsonl", [PLAIN]), tmp_path / name, format="trl")


@pytest.mark.parametrize(("kind", "name"), [("trl", "t.parquet"), ("openai", "t.jsonl.gz"), ("parquet", "t.JSONL")])
async def test_a_name_that_would_mislead_a_loader_is_refused(tmp_path, kind, name):
    with pytest.raises(ConfigError, match="must end in"):
        await export_dataset(write(tmp_path / "in.jsonl", [PLAIN]), tmp_path / name, format=kind)


@pytest.mark.full
@pytest.mark.parametrize("metadata", [b'{"index": 18446744073709551616}', b'{"note": "\xff"}'])
async def test_metadata_that_parquet_cannot_hold_is_refused(tmp_path, metadata):
    (path := tmp_path / "in.jsonl").write_bytes(b'{"messages": [], "metadata": %b}' % metadata)
    with pytest.raises(DatasetError):
        await export_dataset(path, tmp_path / "out.parquet", format="parquet")


@pytest.mark.full
async def test_parquet_holds_a_row_of_megabytes(tmp_path):
    import pyarrow.parquet

    answer = "为什么" * 300_000
    result = await export(tmp_path, [PLAIN, {"messages": [user("a"), assistant(answer)]}], "parquet")
    assert pyarrow.parquet.read_table(result.path).to_pylist()[1]["messages"][1]["content"] == answer


async def test_repairs_are_left_out_unless_they_are_asked_for(tmp_path):
    schema = {"type": "object", "required": ["n"]}
    pipeline = ChatPipeline(ScriptedModel(["oops", '{"n": 1}']), output_schema=schema)
    await run_job(["Count."], path := tmp_path / "d.jsonl", pipeline)
    (row,), left_out = await export(tmp_path, read(path), "openai")
    assert row["messages"][-2:] == [user("Count."), assistant('{"n": 1}')]
    assert any("--keep-repairs" in what for what in left_out)
    (row,), _ = await export(tmp_path, read(path), "openai", keep_repairs=True)
    assert row["messages"][-3] == assistant("oops")


async def test_one_image_gives_every_row_the_vision_layout(tmp_path):
    (plain, image), _ = await export(tmp_path, [PLAIN, WITH_IMAGE], "trl")
    assert (plain["images"], plain["messages"][0]) == ([], user([{"type": "text", "text": "Hi"}]))
    assert image["images"] == ["https://example.com/a.png"]
    assert image["messages"][0] == user([{"type": "text", "text": "What?"}, {"type": "image"}])


async def test_parallel_calls_can_each_have_a_turn(tmp_path):
    (row,), _ = await export(tmp_path, [WITH_TOOLS], "openai", split_calls=True)
    ids = [[call["id"] for call in m["tool_calls"]] if "tool_calls" in m else m["role"] for m in row["messages"]]
    assert ids == ["system", "user", ["c1"], "tool", ["c2"], "tool", "assistant"]


async def test_plain_rows_keep_their_keys_unless_the_file_has_conversations(tmp_path):
    plain = {"text": "a", "metadata": {"schema_version": 1}}
    assert (await export(tmp_path, [plain], "trl"))[0] == [{"text": "a"}]
    for kind in ("trl", "openai"):
        rows, left_out = await export(tmp_path, [plain, PLAIN], kind)
        assert (rows, left_out["whole rows that are no conversation"]) == ([{"messages": PLAIN["messages"]}], 1)
