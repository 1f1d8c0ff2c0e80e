"""Logprobs, token ids, the completions API and embeddings, from the mock model, the mock server and llama.cpp."""

import asyncio
import json
import math

import pytest

from streamflow import ChatPipeline, as_pipeline, get_model, run_job
from streamflow.errors import ConfigError
from streamflow.llm.errors import ProviderError
from streamflow.llm.messages import AssistantMessage, Logprob, SystemMessage, UserMessage
from streamflow.llm.model import Request, ToolSpec
from streamflow.testing import MockProvider, ScriptedModel
from streamflow.wire.chat import ChatCodec
from streamflow.wire.formats import CompletionsCodec, EmbeddingsCodec
from tests.wire.frames import ASK, completion, failure, sent

TWO_TEXTS = Request([UserMessage("a"), UserMessage("b")], embed=True)


def near(one, other):
    return sum(a * b for a, b in zip(one, other, strict=True))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", [None, "chat", "responses", "completions"])
async def test_logprobs_and_token_ids_reach_the_record(api, stream, tmp_path):
    parameters = {"logprobs": True, "top_logprobs": 2} | ({} if api == "responses" else {"return_token_ids": True})
    async with MockProvider() as server:
        model = get_model("m", base_url=server.url, api=api) if api else "mock:echo"
        await run_job(["hi there"], tmp_path / "out.jsonl", ChatPipeline(model, parameters=parameters, stream=stream))
    answer = json.loads((tmp_path / "out.jsonl").read_text())["messages"][-1]
    assert [each["token"] for each in answer["logprobs"]] == ["You", " said:", " hi", " there"]
    assert [round(math.exp(top["logprob"]), 2) for top in answer["logprobs"][0]["top_logprobs"]] == [0.5, 0.25]
    if api != "responses":
        assert (len(answer["token_ids"]), answer["prompt_token_ids"][-1]) == (4, answer["token_ids"][-1])


def test_token_data_is_not_sent_back():
    message = AssistantMessage("a", logprobs=(Logprob("a", -1.0),), token_ids=(1,))
    assert sent(ChatCodec("m"), Request([message]))["messages"] == [{"role": "assistant", "content": "a"}]


@pytest.mark.parametrize("name", ["logprobs", "top_logprobs", "return_token_ids"])
def test_token_data_that_was_asked_for_and_not_given_fails_the_row(name):
    error = failure(ChatCodec("m").decode, completion(content="a"), Request([], parameters={name: 1}))
    assert (error.disposition, name in str(error)) == ("fail_row", True)


def test_a_token_of_no_probability_does_not_lose_the_logprobs():
    body = (
        b'{"choices":[{"text":"a","logprobs":{"tokens":["a"],"token_logprobs":[0],"top_logprobs":[{"b":-Infinity}]}}]}'
    )
    assert CompletionsCodec("m").decode(body, ASK).message.logprobs == (Logprob("a", 0.0, (Logprob("b", -9999.0),)),)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_base_model_gets_the_text_as_it_is_and_its_continuation_is_kept_as_it_is(stream):
    async with (
        MockProvider(log=True, respond=lambda request: " <think>a</think>b\n") as server,
        get_model("m", base_url=server.url, api="completions") as model,
    ):
        messages = [SystemMessage("Tales."), UserMessage("Once"), AssistantMessage(" upon")]
        reply = await model.complete(Request(messages, stream=stream))
        with pytest.raises(ConfigError, match="text_tools"):
            await model.complete(Request(messages, (ToolSpec("f", "", {}),)))
    assert (server.log[0].body["prompt"], reply.text) == ("Tales.\n\nOnce upon", " <think>a</think>b\n")
    assert reply.usage.completion_tokens == 2


async def test_embeddings_come_in_order_through_faults_and_alike_from_model_and_server():
    texts = [f"text number {n}" for n in range(50)]
    async with MockProvider(fault_rate=0.3, faults=["500"], seed=3) as server:
        model = get_model("m", base_url=server.url, text_tools=True)
        vectors = await model.embed(texts, batch_size=25, dimensions=32)
    assert vectors == await get_model("mock:echo").embed(texts, dimensions=32)
    assert (server.stats.answered, server.stats.failed > 0, len(vectors[0])) == (2, True, 32)
    cats, kittens, taxes = await get_model("mock:echo").embed(["cats purr", "small cats purr", "taxes rise"])
    assert near(cats, kittens) > near(cats, taxes)


async def test_a_rows_embeddings_are_counted_under_a_budget_and_not_bought_again(tmp_path):
    broken = {"a"}
    async with MockProvider() as server:
        model = get_model("m", base_url=server.url, price="1,1")

        @as_pipeline("vectors", model)
        async def vectors(context):
            found = await context.model.embed([context.prompt, "b", "c"], batch_size=2)
            if context.prompt in broken:
                raise ValueError("not yet")
            return [UserMessage(context.prompt), AssistantMessage(str(len(found)))]

        await asyncio.gather(run_job(["a"], tmp_path / "out.jsonl", vectors, budget=1), return_exceptions=True)
        broken.clear()
        await run_job(["a"], tmp_path / "out.jsonl", vectors, budget=1, retry_failed=True)
    record = json.loads((tmp_path / "out.jsonl").read_text())
    assert (record["messages"][-1]["content"], server.stats.requests) == ("3", 2)
    assert record["metadata"]["usage"]["cost_usd"] == pytest.approx(server.stats.prompt_tokens / 1e6)


async def test_a_script_gives_vectors():
    assert await ScriptedModel([[[1, 0], [0, 0.5]]]).embed(["a", "b"]) == [[1.0, 0.0], [0.0, 0.5]]
    with pytest.raises(ConfigError, match="list of vectors"):
        await ScriptedModel(["text"]).embed(["a"])


@pytest.mark.parametrize(("texts", "why"), [("text", "a list"), (["a", ""], r"texts\[1\]"), ([None], r"texts\[0\]")])
async def test_what_cannot_be_embedded_is_refused_before_any_request(texts, why):
    with pytest.raises(ConfigError, match=why):
        await ScriptedModel([]).embed(texts)
    assert await ScriptedModel([]).embed([]) == []


def test_vectors_are_put_in_the_order_of_their_texts():
    body = {"data": [{"index": 1, "embedding": [2.0]}, {"index": 0, "embedding": "AACAPw=="}]}
    assert EmbeddingsCodec("m").decode(json.dumps(body).encode(), TWO_TEXTS).embeddings == (b"\0\0\x80?", b"\0\0\0@")


@pytest.mark.parametrize("vectors", [[[1.0]], [[1.0], [1.0, 2.0]], [[], []], [[1.0], [None]], [[1.0], "AAA="]])
def test_a_reply_without_a_whole_vector_for_each_text_is_retried(vectors):
    body = json.dumps({"data": [{"embedding": vector} for vector in vectors]}).encode()
    with pytest.raises(ProviderError) as raised:
        EmbeddingsCodec("m").decode(body, TWO_TEXTS)
    assert raised.value.disposition == "retry"


@pytest.mark.full
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["chat", "completions"])
async def test_llama_cpp_gives_logprobs(llama_server, api, stream):
    parameters = {"max_tokens": 6, "temperature": 0, "logprobs": True, "top_logprobs": 3}
    async with get_model("llamacpp:m", base_url=llama_server, api=api) as model:
        reply = await model.complete(Request([UserMessage("The capital of France is")], (), None, parameters, stream))
    logprobs = reply.message.logprobs
    assert "".join(each.token for each in logprobs) == reply.text
    assert all(each.logprob == each.top_logprobs[0].logprob <= 0 and len(each.top_logprobs) == 3 for each in logprobs)
    assert (reply.stop_reason, reply.usage.completion_tokens) == ("length", 6)
    assert api == "chat" or reply.text.startswith(" Paris")


@pytest.mark.full
async def test_llama_cpp_holds_a_completion_to_a_schema(llama_server):
    model = get_model("llamacpp:m", base_url=llama_server, api="completions")
    assert (await model.generate("A colour:", output_schema={"enum": ["red", "blue"]})).output in ("red", "blue")


@pytest.mark.full
async def test_llama_cpp_gives_embeddings(llama_embedder):
    texts = ["The cat sat on the mat.", "A kitten lay on the rug.", "def add(a, b): return a + b"]
    model = get_model("llamacpp:m", base_url=llama_embedder)
    cat, kitten, code = await model.embed(texts, batch_size=2)
    assert near(cat, kitten) > near(cat, code) and near(cat, cat) == pytest.approx(1, abs=1e-3)
    [packed], [listed] = [await model.embed(texts[:1], encoding_format=form) for form in ("base64", "float")]
    assert packed == pytest.approx(listed, abs=1e-4)
