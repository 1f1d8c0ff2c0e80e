"""What is written loads in the libraries that people use."""

import json

import pytest

from streamflow.datasets import export_dataset
from tests.datasets.samples import IMAGE, PLAIN, TOOLS, WITH_IMAGE, WITH_TOOLS, assistant, job, user, write

# `datasets` leaves files for the garbage collector to close.
pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore::ResourceWarning")]


async def load(folder, rows, kind):
    import datasets

    result = await export_dataset(write(folder / "in.jsonl", rows), folder / "out", format=kind)
    reader = datasets.Dataset.from_parquet if kind == "parquet" else datasets.Dataset.from_json
    return reader(str(result.path), cache_dir=str(folder / "cache")), result


@pytest.mark.parametrize("kind", ["trl", "openai", "sharegpt", "parquet"])
@pytest.mark.parametrize("early", [{}, {"tools": TOOLS}], ids=["tools defined late", "tools defined early"])
async def test_a_first_tool_call_after_10_mb_loads(tmp_path, kind, early):
    long = {"messages": [user("Hi"), assistant("word " * 2000)], "metadata": early}
    loaded, result = await load(tmp_path, [long] * 1200 + [WITH_IMAGE, WITH_TOOLS], kind)
    assert len(loaded) == result.rows >= 1201
    assert result.moved == (kind == "openai" and not early)
    row = loaded[0 if result.moved else -1]
    if kind == "sharegpt":
        assert row["conversations"][1]["from"] == "function_call"
    else:
        arguments = row["messages"][2]["tool_calls"][0]["function"]["arguments"]
        assert arguments == ({"a": "12"} if kind == "trl" else '{"a": "12"}')


async def test_parquet_loses_nothing(tmp_path):
    (tools, image), result = await load(tmp_path, [WITH_TOOLS, WITH_IMAGE], "parquet")
    present = [{k: v for k, v in m.items() if v is not None or k == "content"} for m in tools["messages"]]
    assert {"messages": present, "metadata": json.loads(tools["metadata"])} == WITH_TOOLS
    assert (tools["index"], tools["usage"]["prompt_tokens"], result.left_out) == (7, 3, {})
    assert json.loads(image["messages"][0]["parts"]) == IMAGE


async def test_a_trl_row_renders_through_a_chat_template(tmp_path):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    (plain, row), _ = await load(tmp_path, [PLAIN, WITH_TOOLS], "trl")
    text = tokenizer.apply_chat_template(plain["messages"], tokenize=False)
    assert text.endswith("<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nHello<|im_end|>\n")
    text = tokenizer.apply_chat_template(row["messages"], tools=json.loads(row["tools"]), tokenize=False)
    assert "<|im_start|>tool\n12<|im_end|>" in text


async def test_a_job_s_own_file_loads_in_pandas_and_duckdb(tmp_path):
    import duckdb
    import pandas

    await job(path := tmp_path / "d.jsonl", [{"prompt": "a", "id": "007"}, {"prompt": ["b", "c"], "id": "008"}])
    with path.open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in (WITH_TOOLS, WITH_IMAGE))
    frame = pandas.read_json(path, lines=True)
    assert (len(frame), frame["metadata"][0]["input"]) == (4, {"id": "007"})
    with duckdb.connect() as db:
        found = db.execute("SELECT metadata.input.id, len(messages) FROM read_json(?)", [str(path)]).fetchall()
    assert found == [("007", 2), ("008", 4), ("007", 6), (None, 2)]
