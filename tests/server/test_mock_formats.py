"""The vendors' own SDKs as the mock's clients."""

import json

import pytest

from streamflow.llm.messages import AssistantMessage
from streamflow.testing import MockProvider

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
ASK = {"role": "user", "content": "Is it warm? ☀"}
ANSWER = "You said: Is it warm? ☀ | weather said: yes"

pytestmark = [pytest.mark.full, pytest.mark.parametrize("streamed", [False, True])]


@pytest.fixture
async def mock():
    async with MockProvider(require_key="key") as provider:
        yield provider


async def test_openai_chat(mock, streamed):
    import openai

    async def ask(**fields):
        if not streamed:
            return await client.chat.completions.create(model="m", **fields)
        async with client.chat.completions.stream(model="m", stream_options={"include_usage": True}, **fields) as s:
            return await s.get_final_completion()

    tools = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]
    async with openai.AsyncOpenAI(base_url=mock.url, api_key="key", _strict_response_validation=True) as client:
        [first] = (await ask(messages=[ASK], tools=tools)).choices
        [call] = first.message.tool_calls
        assert (first.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", {"city": "mock"})
        result = {"role": "tool", "tool_call_id": call.id, "content": "yes"}
        second = await ask(messages=[ASK, first.message.to_dict(), result], tools=tools)
        assert (second.choices[0].message.content, second.usage.completion_tokens) == (ANSWER, 10)
        shape = {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}
        assert (await ask(messages=[ASK], response_format=shape)).choices[0].message.content == '{"city":"mock"}'
        assert [model.id async for model in client.models.list()] == ["mock"]
        with pytest.raises(openai.AuthenticationError):
            await client.with_options(api_key="wrong").chat.completions.create(model="m", messages=[ASK])


async def test_openai_responses(mock, streamed):
    import openai

    async def ask(**fields):
        if not streamed:
            return await client.responses.create(model="m", **fields)
        async with client.responses.stream(model="m", **fields) as stream:
            events = [event async for event in stream]
        final = events[-1].response
        assert (
            "".join(event.delta for event in events if event.type == "response.output_text.delta") == final.output_text
        )
        return final

    tools = [{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": False}]
    async with openai.AsyncOpenAI(base_url=mock.url, api_key="key", _strict_response_validation=True) as client:
        [call] = (await ask(input=[ASK], tools=tools)).output
        assert json.loads(call.arguments) == {"city": "mock"}
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "yes"}
        second = await ask(input=[ASK, call.to_dict(), result], tools=tools)
        assert (second.output_text, second.usage.output_tokens) == (ANSWER, 10)
        cut = await ask(input="hi", max_output_tokens=1)
        assert (cut.output_text, cut.incomplete_details.reason) == ("You", "max_output_tokens")
        mock.respond = lambda request: AssistantMessage("Yes.", thinking="It is July.")
        assert (await ask(input="hi")).output[0].summary[0].text == "It is July."


async def test_anthropic_messages(mock, streamed):
    import anthropic

    async def ask(max_tokens=100, **fields):
        if not streamed:
            return await client.messages.create(model="m", max_tokens=max_tokens, **fields)
        async with client.messages.stream(model="m", max_tokens=max_tokens, **fields) as stream:
            return await stream.get_final_message()

    tools = [{"name": "weather", "input_schema": SCHEMA}]
    url = mock.url.removesuffix("/v1")
    async with anthropic.AsyncAnthropic(base_url=url, api_key="key", _strict_response_validation=True) as client:
        first = await ask(messages=[ASK], tools=tools, system="Be brief.")
        [call] = first.content
        assert (first.stop_reason, call.input) == ("tool_use", {"city": "mock"})
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "yes"}]}
        second = await ask(messages=[ASK, {"role": "assistant", "content": first.content}, result], tools=tools)
        assert (second.content[0].text, second.usage.output_tokens) == (ANSWER, 10)
        assert (await ask(1, messages=[ASK])).stop_reason == "max_tokens"
        mock.respond = lambda request: AssistantMessage("Yes.", thinking="It is July.")
        thought, said = (await ask(messages=[ASK])).content
        assert (thought.thinking, bool(thought.signature), said.text) == ("It is July.", True, "Yes.")
