"""What is written loads in the libraries that people use."""

import copy
import io
import json
import random
import re
from base64 import b64encode
from importlib.resources import files

import pytest

from streamflow.datasets import export_dataset
from tests.datasets.samples import (
    IMAGE,
    PLAIN,
    TOOLS,
    WITH_IMAGE,
    WITH_TOOLS,
    add,
    assistant,
    job,
    result,
    sampled,
    user,
    write,
)

# `datasets` leaves files for the garbage collector to close.
pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("ignore::ResourceWarning")]
DEMO_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


async def load(folder, rows, kind, **options):
    import datasets

    result = await export_dataset(write(folder / "in.jsonl", rows), folder / "out", format=kind, **options)
    reader = datasets.Dataset.from_parquet if kind == "parquet" else datasets.Dataset.from_json
    return reader(str(result.path), cache_dir=str(folder / "cache")), result


@pytest.mark.parametrize("kind", ["trl", "openai", "sharegpt", "parquet"])
@pytest.mark.parametrize("early", [{}, {"tools": TOOLS}], ids=["tools defined late", "tools defined early"])
async def test_a_first_tool_call_after_10_mb_loads(tmp_path, kind, early):
    long = {"messages": [user("Hi"), assistant("word " * 2000)], "metadata": early}
    loaded, result = await load(tmp_path, [long] * 1200 + [WITH_IMAGE, WITH_TOOLS], kind)
    assert len(loaded) == result.rows >= 1201
    tools_moved = kind == "openai" and not early
    assert result.moved == (tools_moved or kind == "trl")  # in trl, the row with the image
    row = loaded[0 if tools_moved else -1]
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


async def test_parquet_holds_plain_rows_and_logprobs(tmp_path):
    logprobs = [{"token": "a", "logprob": -1e-12, "top_logprobs": [{"token": "b", "logprob": -0.7}]}]
    rows = [{"q": [1], "metadata": {"schema_version": 1}}, {"messages": [user("a"), assistant("a", logprobs=logprobs)]}]
    (plain, row), _ = await load(tmp_path, rows, "parquet")
    (token,) = row["messages"][1]["logprobs"]
    assert (json.loads(plain["fields"]), token["logprob"], token["top_logprobs"][0]["logprob"]) == (
        {"q": [1]},
        -1e-12,
        -0.7,
    )


async def test_logprobs_and_token_ids_load_from_trl_files_and_tables(tmp_path):
    import pyarrow.parquet

    tokens = {"logprobs": [{"token": "a", "logprob": -0.25}], "token_ids": [64]}
    (row,), _ = await load(tmp_path, [{"messages": [user("a"), assistant("a", **tokens)]}], "trl")
    assert row["messages"][1] == assistant("a", **tokens)
    await export_dataset(tmp_path / "in.jsonl", table := tmp_path / "table.parquet", format="table")
    assert pyarrow.parquet.read_table(table, columns=list(tokens)).to_pylist() == [tokens]


def calling(arguments):
    return {"messages": [user("a"), assistant(None, tool_calls=[add("c", json.dumps(arguments))])]}


async def test_floats_in_tool_calls_load_exactly(tmp_path):
    dice = random.Random(0)
    numbers = [0.7, 1e-12, 0.5, -0.0, 3.0, 1e22, 6.02e23, 0.1 + 0.2, 1e-300, 2**63 - 1, {"deep": [-0.07]}]
    numbers += [round(dice.uniform(-180, 180), dice.randint(1, 8)) for _ in range(1000)]
    numbers += [dice.random() * 10.0 ** dice.randint(-20, 20) for _ in range(1000)]
    loaded, result = await load(tmp_path, [calling({"x": number}) for number in [*numbers, 2**64]], "trl")
    found = [row["messages"][1]["tool_calls"][0]["function"]["arguments"]["x"] for row in loaded]
    altered = [place for place, (one, other) in enumerate(zip(found, numbers, strict=True)) if one != other]
    reported = sum(count for what, count in result.left_out.items() if "last digits" in what)
    assert len(altered) == reported <= 10
    assert all(place > 1010 for place in altered)  # only those of 16 digits or more
    assert any("64 bits" in what for what in result.left_out)


@pytest.mark.parametrize("kind", ["dpo", "kto"])
async def test_preference_rows_load_when_calls_and_images_come_late(tmp_path, kind):
    prompts = [
        ({"messages": [user("Hi"), assistant("word " * 1000)]}, {"messages": [user("Hi"), assistant("b" * 5000)]})
    ]
    prompts *= 1100
    prompts += [(calling({"x": 1e-12}), calling({"y": 0.7})), (WITH_IMAGE, {"messages": [user(IMAGE), assistant("1")]})]
    rows = [
        row | {"metadata": {"index": 2 * prompt + sample, "sample": sample, "mark": -sample}}
        for prompt, pair in enumerate(prompts)
        for sample, row in enumerate(pair)
    ]
    loaded, result = await load(tmp_path, rows, kind, score="mark")
    assert (result.moved, loaded[0]["images"]) == (1, ["https://example.com/a.png"])
    called = loaded[-1]["chosen"] if kind == "dpo" else loaded[-3]["completion"]
    assert called[0]["tool_calls"][0]["function"]["arguments"] == {"x": 1e-12}


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(DEMO_MODEL)


@pytest.mark.parametrize(
    "name", ["gptoss", "gptoss_training", "mistral_nemo", "mistral_7b_v0_3", "mistral_medium_3_5", "qwen3", "llama3_1"]
)
async def test_tool_calls_render_through_trl_s_templates(tmp_path, tokenizer, name):
    template = files("trl").joinpath(f"chat_templates/{name}.jinja").read_text()
    calls = [add("call_1", '{"a": 0.7}'), add("call_2", '{"a": 1e-12}')]
    messages = [user("Sum?"), assistant("Adding.", thinking="Hm.", tool_calls=calls)]
    messages += [result("call_1", "one"), result("call_2", "two"), assistant("Done")]
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object", "properties": {}}}}]
    rows = [PLAIN, {"messages": messages, "metadata": {"tools": tools}}]
    (_, row), _ = await load(tmp_path, rows, "trl", split_calls=name.startswith(("gptoss", "llama")))
    text = tokenizer.apply_chat_template(
        row["messages"], tools=json.loads(row["tools"]), chat_template=template, tokenize=False
    )
    assert re.search(r'{"a": 0\.7}.*{"a": 1e-12}.*two.*Done', text, re.DOTALL)


async def test_a_json_answer_about_an_image_stays_text_for_trl(tmp_path, tokenizer):
    from PIL import Image
    from transformers.image_utils import load_image
    from trl.data_utils import prepare_multimodal_messages

    Image.new("RGB", (3, 2)).save(png := io.BytesIO(), "PNG")
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{b64encode(png.getvalue()).decode()}"}}
    rows = [{"messages": [user(asked), assistant('{"n": 1}')]} for asked in ("Hi", [image, IMAGE[0]])]
    loaded, _ = await load(tmp_path, rows, "trl")
    template = files("trl").joinpath("chat_templates/smolvlm.jinja").read_text()
    for row, images in zip(loaded, (0, 1), strict=True):
        messages = prepare_multimodal_messages(row["messages"], images=row["images"])
        text = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
        assert (text.count("<image>"), 'Assistant: {"n": 1}' in text) == (images, True)
    assert load_image(loaded[1]["images"][0]).size == (3, 2)


@pytest.mark.filterwarnings("ignore")  # the trainers' advice on a run so small
@pytest.mark.parametrize(("kind", "method"), [("trl", "SFT"), ("dpo", "DPO"), ("kto", "KTO")])
async def test_trl_takes_a_training_step(tmp_path, tokenizer, kind, method):
    import datasets
    import torch
    import trl
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)  # its threads spin while they wait for each other, which is slow on a busy machine
    await sampled(path := tmp_path / "d.jsonl", ["9 1 x", "2 x 7"])
    await export_dataset(path, file := tmp_path / "train.jsonl", format=kind)
    rows = datasets.Dataset.from_json(str(file), cache_dir=str(tmp_path / "cache"))
    model = AutoModelForCausalLM.from_pretrained(DEMO_MODEL, dtype=torch.float32)
    model.requires_grad_(False)
    trained = model.model.norm.weight.requires_grad_()  # only the last layer, so that the step is quick
    before = trained.detach().clone()
    reference = {} if kind == "trl" else {"ref_model": copy.deepcopy(model)}
    config = getattr(trl, f"{method}Config")(
        str(tmp_path),
        max_steps=1,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
    )
    trainer = getattr(trl, f"{method}Trainer")
    step = trainer(model, args=config, train_dataset=rows, processing_class=tokenizer, **reference).train()
    assert step.global_step == 1 and 0 < step.training_loss < 20
    assert not torch.equal(before, trained)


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
