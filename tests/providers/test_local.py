import asyncio
import json
import pickle
import re
import sys

import pytest
import pytest_asyncio

from streamflow.errors import ConfigError, MissingExtraError
from streamflow.llm.errors import ContextOverflowError
from streamflow.llm.messages import ToolMessage, UserMessage
from streamflow.llm.model import Listener, Request, ToolSpec
from streamflow.providers.local import LocalModel
from streamflow.providers.weights import download
from tests.llama import MODEL

FRANCE = "What is the capital of France?"
GREEDY = {"temperature": 0, "max_tokens": 30}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}

full = pytest.mark.full
pytestmark = pytest.mark.asyncio(loop_scope="module")


class Heard(Listener):
    def __init__(self):
        self.pieces, self.started = [], asyncio.Event()

    def chunk(self, at, text, thinking):
        self.pieces.append(text)
        self.started.set()


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def model():
    async with pickle.loads(pickle.dumps(LocalModel(f"local:{MODEL}"))) as opened:
        yield opened


async def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mistralrs", None)
    with pytest.raises(MissingExtraError, match="'local' extra"):
        await LocalModel("local:any").generate("hi")


@full
async def test_a_batch_gets_its_own_answers_and_streams_them(model):
    heard = Heard()
    streamed = model.complete(Request([UserMessage(FRANCE)], parameters=GREEDY, stream=True), heard)
    france, japan = await asyncio.gather(streamed, model.generate("What is the capital of Japan?", seed=1, **GREEDY))
    assert "".join(heard.pieces) == france.text == "The capital of France is Paris."
    assert len(heard.pieces) > 1
    assert "Tokyo" in japan.text
    assert (france.stop_reason, france.usage.prompt_tokens, france.usage.completion_tokens) == ("stop", 37, 8)


@full
async def test_limits_end_an_answer_or_refuse_a_prompt(model):
    cut = await model.generate(FRANCE, temperature=0, max_tokens=2)
    assert (cut.text, cut.stop_reason) == ("The capital", "length")
    assert "Paris" not in (await model.generate(FRANCE, stop="Paris", **GREEDY)).text
    with pytest.raises(ContextOverflowError, match="8192"):
        await model.generate("word " * model.context_window)


@full
async def test_a_schema_constrains_the_answer(model):
    schema = CITY | {"additionalProperties": False, "not": {"const": 1}}
    reply = await model.complete(Request([UserMessage(FRANCE)], output_schema=schema, parameters=GREEDY))
    assert json.loads(reply.text) == {"city": "Paris"}


@full
async def test_cancelled_requests_free_the_model(model):
    endless = Request([UserMessage("Go on.")], parameters={"ignore_eos": True}, stream=True)
    listeners = [Heard() for _ in range(model.load().capacity)]
    tasks = [asyncio.create_task(model.complete(endless, heard)) for heard in listeners]
    for heard in listeners:
        await heard.started.wait()
    for task in tasks:
        task.cancel()
    assert "Paris" in (await model.generate(FRANCE, **GREEDY)).text


@full
@pytest.mark.parametrize(
    ("parameters", "message"),
    [({"seed": 1}, "cannot seed"), ({"temprature": 0}, "did you mean"), ({"top_k": "many"}, "wrong type")],
)
async def test_a_parameter_that_cannot_be_honoured_is_refused(model, parameters, message):
    with pytest.raises(ConfigError, match=message):
        await model.generate("hi", **parameters)


@full
async def test_a_folder_whose_template_takes_tools_calls_them_quietly(tmp_path, capfd):
    for file in download(MODEL).iterdir():
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "chat_template.jinja").write_text(
        "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
        "Write calls in <tool_call> tags."
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "<|im_start|>assistant\n"
    )
    # The small model cannot decide on a call, so a grammar dictates one.
    written = '<tool_call>{"name":"weather","arguments":{"city":"Paris"}}</tool_call>'
    dictated = {"grammar_type": "regex", "grammar": re.escape(written)}
    tools, messages = (ToolSpec("weather", "The weather.", CITY),), [UserMessage("Is it warm?")]
    async with LocalModel(f"local:{tmp_path}") as model:
        first = await model.complete(Request(messages, tools, parameters=dictated))
        [call] = first.message.tool_calls
        assert (first.stop_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "Paris"})
        messages += [first.message, ToolMessage(call.id, "weather", "")]
        second = await model.complete(Request(messages, tools, parameters={"max_tokens": 1}))
    assert second.usage.prompt_tokens >= first.usage.total_tokens
    assert capfd.readouterr() == ("", "")
    pickle.dumps(model)


@full
async def test_a_model_of_which_another_library_cached_a_part_is_fetched_whole(monkeypatch, tmp_path):
    from huggingface_hub import hf_hub_download

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    tokenizer = hf_hub_download(MODEL, "tokenizer.json")
    assert tokenizer.startswith(str(tmp_path))
    assert (download(MODEL) / "model.safetensors").exists()


@full
async def test_a_downloaded_model_needs_no_network_and_a_wrong_name_is_explained(model, monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert (download(MODEL) / "model.safetensors").exists()
    with pytest.raises(ConfigError, match="neither a folder nor"):
        download(str(tmp_path / "absent"))
    with pytest.raises(ConfigError, match=r"lacks config\.json"):
        await LocalModel(f"local:{tmp_path}").generate("hi")
