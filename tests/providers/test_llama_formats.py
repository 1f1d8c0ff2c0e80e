"""Each wire format, plain and streamed, against a real llama.cpp server."""

import json

import pytest

from streamflow import ChatPipeline, get_model, run_job
from streamflow.llm.errors import ContextOverflowError
from streamflow.llm.messages import AssistantMessage, FunctionCall, SystemMessage, ToolCall, ToolMessage, UserMessage
from streamflow.llm.model import Request, ToolSpec
from tests.wire.frames import Heard

pytestmark = [
    pytest.mark.full,
    pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"]),
    pytest.mark.parametrize("api", ["chat", "messages", "responses"]),
]

CITY = {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]}
WEATHER = ToolSpec("weather", "The weather in a city.", CITY)
CAPITAL = UserMessage("What is the capital of France?")


@pytest.fixture
async def ask(llama_server, api, stream):
    async with get_model("llamacpp:small", base_url=llama_server, api=api, max_retries=0) as model:

        def complete(*messages, listen=None, parameters=None, **fields):
            parameters = {"temperature": 0, "max_tokens": 60, **(parameters or {})}
            return model.complete(Request(messages, parameters=parameters, stream=stream, **fields), listen)

        yield complete


async def test_an_answer(ask, stream):
    heard = Heard()
    reply = await ask(SystemMessage("Answer briefly."), CAPITAL, listen=heard, will_continue=True)
    assert ("Paris" in reply.text, reply.stop_reason) == (True, "stop")
    assert heard.text == (reply.text if stream else "")
    assert reply.usage.prompt_tokens > 15
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens


async def test_a_cut_off_answer_says_so(ask):
    reply = await ask(UserMessage("Tell a long story."), parameters={"max_tokens": 4})
    assert (reply.stop_reason, reply.usage.completion_tokens) == ("length", 4)


async def test_a_prompt_that_is_too_long(ask):
    with pytest.raises(ContextOverflowError):
        await ask(UserMessage("word " * 10_000))


async def test_a_history_with_calls_is_accepted(ask):
    call = AssistantMessage("Let me see.", tool_calls=(ToolCall("c1", FunctionCall("weather", '{"city": "Pa')),))
    history = UserMessage("Weather?"), call, ToolMessage("c1", "weather", "It is sunny."), AssistantMessage("Sunny.")
    assert (await ask(*history, CAPITAL, tools=(WEATHER,), parameters={"max_tokens": 8})).text


async def test_the_output_schema_reaches_the_model(ask, api):
    reply = await ask(CAPITAL, output_schema=CITY)
    if api == "chat":
        assert json.loads(reply.text)["city"] == "Paris"
    else:
        assert reply.usage.prompt_tokens > (await ask(CAPITAL)).usage.prompt_tokens


async def test_a_job(llama_server, api, stream, tmp_path):
    model = get_model("small", base_url=llama_server, api=api)
    pipeline = ChatPipeline(model, stream=stream, parameters={"temperature": 0, "max_tokens": 60})
    prompts = [f"What is the capital of {country}?" for country in ("France", "Italy")]
    await run_job(prompts, tmp_path / "out.jsonl", pipeline)
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [city in row["messages"][-1]["content"] for city, row in zip(("Paris", "Rome"), rows, strict=True)] == [
        True
    ] * 2
