"""The endpoint's answers, with OpenAI's own SDK as its client."""

import asyncio
from types import SimpleNamespace as Hook

import openai
import pytest

from streamflow import ProviderError, Reply, Usage, get_model
from streamflow.errors import Disposition
from streamflow.llm.config import LoopConfig
from streamflow.llm.errors import ContextOverflowError
from streamflow.llm.messages import AssistantMessage, FunctionCall, ImagePart, Opaque, ToolCall, UserMessage
from streamflow.server.agent import Agent
from streamflow.testing import MockProvider, ScriptedModel, call
from tests.server.clients import HELLO, WEATHER, add, as_sent_back, ask, both_ways


@both_ways
@pytest.mark.parametrize("api", ["chat", "messages"])
async def test_an_answer_has_the_providers_text_and_usage(client_of, stream, api):
    async with MockProvider() as provider, client_of(get_model("m", base_url=provider.url, api=api)) as client:
        reply = await ask(client, stream)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("You said: hello there", "stop")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (provider.stats.prompt_tokens, 4)


async def test_the_model_is_listed(client_of):
    async with client_of("mock:a/b") as client:
        assert [model.id async for model in client.models.list()] == ["mock:a/b"]
        assert (await client.models.retrieve("mock:a/b")).id == "mock:a/b"
        with pytest.raises(openai.NotFoundError):
            await client.models.retrieve("other")
        with pytest.raises(openai.NotFoundError, match="no such route"):
            await client.embeddings.create(model="m", input="x")


@both_ways
async def test_the_servers_tools_run_inside_and_usage_covers_every_step(client_of, stream):
    first = Reply(AssistantMessage(None, tool_calls=(call("add", a=1, b=2),)), "tool_calls", Usage(10, 1, 11))
    model = ScriptedModel([first, Reply(AssistantMessage("It is 3."), usage=Usage(20, 2, 22, cached_tokens=7))])
    async with client_of(model, tools=[add]) as client:
        reply = await ask(client, stream)
    assert model.requests[1].messages[-1].content == "3"
    assert (reply.choices[0].message.content, reply.choices[0].message.tool_calls) == ("It is 3.", None)
    assert (reply.usage.total_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (33, 7)


@both_ways
async def test_a_clients_calls_come_back_and_the_servers_are_remembered(client_of, stream):
    asked = call("weather", city="Oslo")
    model = ScriptedModel([call("add", a=1, b=2), [asked, call("add", a=3, b=4)], "Rain."])
    async with client_of(model, tools=[add], system="Be brief.") as client:
        choice = (await ask(client, stream, tools=WEATHER)).choices[0]
        assert choice.finish_reason == "tool_calls"
        assert [(c.function.name, c.function.arguments) for c in choice.message.tool_calls] == [
            ("weather", '{"city":"Oslo"}')
        ]
        reply = await ask(client, stream, HELLO + as_sent_back(choice.message, "wet"), tools=WEATHER)
    assert reply.choices[0].message.content == "Rain."
    seen = model.requests[-1].messages
    assert [m.content for m in seen] == ["Be brief.", "hello there", None, "3", None, "7", "wet"]
    assert seen[-1].tool_call_id == asked.id


async def test_two_clients_with_the_same_call_ids_keep_their_own_results(client_of):
    weather = ToolCall("call_0", FunctionCall("weather", "{}"))
    model = ScriptedModel([call("add", a=1, b=1), weather, call("add", a=2, b=2), weather, "done"])
    async with client_of(model, tools=[add]) as client:
        first = await ask(client, tools=WEATHER)
        await ask(client, tools=WEATHER)
        await ask(client, False, HELLO + as_sent_back(first.choices[0].message, "wet"), tools=WEATHER)
    assert model.requests[-1].messages[2].content == "2"


async def test_a_providers_signature_survives_the_clients_tool_call(client_of):
    signed = AssistantMessage(None, "hm", (call("weather"),), Opaque("messages", {"signature": "s"}))
    model = ScriptedModel([signed, "done"])
    async with client_of(model) as client:
        message = (await ask(client, tools=WEATHER)).choices[0].message
        await ask(client, False, HELLO + as_sent_back(message, "wet"), tools=WEATHER)
    assert model.requests[1].messages[1] == signed
    assert model.requests[1].messages[2].tool_call_id == signed.tool_calls[0].id


async def test_a_signed_message_goes_back_only_to_its_own_conversation(client_of):
    def signed(text):
        return AssistantMessage(text, None, (ToolCall("call_0", FunctionCall("weather", "{}")),), Opaque("chat", text))

    ada, bob = ([{"role": "system", "content": name}, *HELLO] for name in ("Ada", "Bob"))
    model = ScriptedModel([signed("for Ada"), signed("for Bob"), "done"])
    async with client_of(model) as client:
        message = (await ask(client, False, ada, tools=WEATHER)).choices[0].message
        await ask(client, False, bob, tools=WEATHER)
        await ask(client, False, ada + as_sent_back(message, "wet"), tools=WEATHER)
    assert model.requests[-1].messages[2] == signed("for Ada")


async def test_the_servers_calls_are_remembered_when_a_hook_rewrites_the_question(client_of):
    def before_run(context):
        context.messages[0] = UserMessage(f"Notes. {context.messages[0].content}")

    model = ScriptedModel([call("add", a=1, b=2), call("weather"), "Rain."])
    async with client_of(model, tools=[add], hooks=Hook(before_run=before_run)) as client:
        message = (await ask(client, tools=WEATHER)).choices[0].message
        await ask(client, False, HELLO + as_sent_back(message, "wet"), tools=WEATHER)
    assert [m.content for m in model.requests[-1].messages] == ["Notes. hello there", None, "3", None, "wet"]


async def test_the_texts_of_two_steps_are_streamed_apart(client_of):
    model = ScriptedModel([AssistantMessage("Adding.", "think", (call("add", a=1, b=2),)), "It is 3."])
    async with client_of(model, tools=[add]) as client:
        message = (await ask(client, True)).choices[0].message
    assert (message.content, message.reasoning_content) == ("Adding.\n\nIt is 3.", "think")


@both_ways
async def test_limits_end_in_length(client_of, stream):
    async with client_of("mock:echo", max_tokens=2) as client:
        choice = (await ask(client, stream, max_completion_tokens=100)).choices[0]
    assert (choice.message.content, choice.finish_reason) == ("You said:", "length")
    async with client_of(ScriptedModel(lambda _: call("add", a=1, b=1)), tools=[add], max_steps=2) as client:
        assert (await ask(client, stream)).choices[0].finish_reason == "length"


@both_ways
async def test_a_structured_answer_is_repaired_before_the_client_sees_it(client_of, stream):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    async with client_of(ScriptedModel(["{}", '```json\n{"n": 1}\n```'])) as client:
        assert (await ask(client, stream, response_format=wanted)).choices[0].message.content == '{"n":1}'


async def test_a_clients_schema_is_compiled_once(client_of):
    model = ScriptedModel(["1", "2"])
    wanted = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"type": "integer"}}}
    async with client_of(model) as client:
        for _ in range(2):
            await ask(client, response_format=wanted)
    assert model.requests[0].output_schema is model.requests[1].output_schema


async def test_the_model_gets_redacted_text_images_and_only_sampling_parameters(client_of):
    model = ScriptedModel(["ok"])
    parts = [{"type": "text", "text": "I am Ada"}, {"type": "image_url", "image_url": {"url": "data:,x"}}]
    messages = [{"role": "developer", "content": "Ada's helper"}, {"role": "user", "content": parts}]
    async with client_of(model, redact=lambda text: text.replace("Ada", "X")) as client:
        await ask(client, False, messages, temperature=0.5, extra_body={"models": ["dear"], "top_p": None})
    [request] = model.requests
    system, user = request.messages
    assert (system.content, user.content[0].text, type(user.content[1])) == ("X's helper", "I am X", ImagePart)
    assert request.parameters == {"temperature": 0.5}


@both_ways
@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        (ContextOverflowError("too long"), 400, "context_length_exceeded"),
        (ProviderError("bad key", code="auth", status=401), 502, "auth"),
        (ProviderError("slow down", disposition=Disposition.THROTTLE, retry_after=3), 429, "rate_limit_exceeded"),
        (RuntimeError("private detail"), 500, None),
    ],
)
async def test_a_failure_has_openais_shape(client_of, stream, error, status, code):
    async with client_of(get_model(ScriptedModel([error]), max_retries=0)) as client:
        with pytest.raises(openai.APIStatusError) as raised:
            await ask(client, stream)
    assert (raised.value.status_code, raised.value.code) == (status, code)
    assert "private detail" not in raised.value.message


async def test_the_sdk_does_not_retry_a_failure_that_follows_a_tool(client_of):
    model = ScriptedModel([call("add", a=1, b=2), ProviderError("down")])
    async with client_of(model, tools=[add]) as client:
        with pytest.raises(openai.InternalServerError, match="down"):
            await ask(client.with_options(max_retries=2))


async def test_the_sdk_does_not_run_a_tool_again_whose_result_is_not_in_the_transcript(client_of):
    ran = []

    async def pay() -> None:
        ran.append(1)

    def trim(context):
        del context.messages[:-1]

    hooks = Hook(before_run=trim, on_tool_result=lambda *_: 1 / 0)
    async with client_of(ScriptedModel(lambda _: call("pay")), tools=[pay], hooks=hooks) as client:
        with pytest.raises(openai.InternalServerError):
            await ask(client.with_options(max_retries=1), False, HELLO * 5)
    assert ran == [1]


async def test_a_stream_holds_back_what_the_servers_own_check_may_reject(client_of):
    config = LoopConfig(check=lambda _, text: "rude" if text == "No." else None, preset="chat")
    agent = Agent(ScriptedModel(["No.", "Gladly."]), config)
    async with agent.model, client_of(agent_for=lambda _: agent) as client:
        assert (await ask(client, True)).choices[0].message.content == "Gladly."


async def test_a_stream_that_dies_after_output_ends_in_an_error_and_is_not_repeated(client_of):
    read = asyncio.Event()

    class Dying:
        async def complete(self, request, listen=None):
            listen.chunk(0.0, "half", "")
            await read.wait()
            raise ProviderError("cut", disposition=Disposition.RETRY)

    text = ""
    async with client_of(Dying()) as client:
        with pytest.raises(openai.APIError, match="cut"):
            async with await client.chat.completions.create(model="m", messages=HELLO, stream=True) as chunks:
                async for chunk in chunks:
                    text += chunk.choices[0].delta.content
                    read.set()
    assert text == "half"


NAMED = {"type": "function", "function": {"name": "weather"}}


@pytest.mark.parametrize(
    ("api", "given", "sent"),
    [
        ("chat", {"stop": "x", "seed": 1, "tool_choice": NAMED}, {"stop": "x", "seed": 1, "tool_choice": NAMED}),
        ("messages", {"stop": "x", "seed": 1, "presence_penalty": 0}, {"stop_sequences": ["x"]}),
        ("messages", {"tool_choice": "none"}, {"tool_choice": {"type": "none"}}),
        ("messages", {"tool_choice": "required"}, {"tool_choice": {"type": "any"}}),
        (
            "messages",
            {"tool_choice": NAMED, "parallel_tool_calls": False},
            {"tool_choice": {"type": "tool", "name": "weather", "disable_parallel_tool_use": True}},
        ),
        ("responses", {"tool_choice": NAMED, "seed": 1}, {"tool_choice": {"type": "function", "name": "weather"}}),
    ],
)
async def test_parameters_reach_the_provider_in_its_own_spelling(client_of, api, given, sent):
    async with MockProvider(log=True) as provider, client_of(get_model("m", base_url=provider.url, api=api)) as client:
        await ask(client, tools=WEATHER, **given)
    assert {name: value for name, value in provider.log[0].body.items() if name in given | sent} == sent
