"""Our requests, held to what each vendor refuses (through the mock) and to the official SDKs' request types."""

import collections.abc
import dataclasses
import enum
import json
import types
import typing
from datetime import date
from typing import Annotated, Literal

import msgspec
import pydantic
import pytest
import typing_extensions
from msgspec.structs import replace

from streamflow import get_model
from streamflow.errors import ConfigError
from streamflow.llm.answers import OutputSchema
from streamflow.llm.errors import ContextOverflowError, ProviderError
from streamflow.llm.messages import AssistantMessage, ImagePart, ImageURL, SystemMessage, ToolMessage, UserMessage
from streamflow.llm.model import Request, ToolSpec
from streamflow.llm.tools import Tool
from streamflow.providers.prices import Price
from streamflow.testing import MockProvider, call
from streamflow.wire.anthropic import MessagesCodec
from streamflow.wire.chat import ChatCodec
from streamflow.wire.formats import CompletionsCodec, EmbeddingsCodec
from streamflow.wire.responses import ResponsesCodec
from tests.wire.frames import ASK, Heard, sent, vendor_codec

SUM = {"type": "object", "properties": {"sum": {"type": "integer", "description": "of both"}}, "required": ["sum"]}
TOOLS = (ToolSpec("f", "Does.", {"type": "object"}),)
CALL = call("f")
STEP = [UserMessage("go"), AssistantMessage(None, None, (CALL,)), ToolMessage(CALL.id, "f", "1")]


class Colour(enum.Enum):
    RED = "red"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Owner(pydantic.BaseModel):
    name: str = pydantic.Field(min_length=1)
    colour: Colour = pydantic.Field(Colour.RED, description="Of the door.")
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    nickname: str | None = None
    tags: list[str] = pydantic.Field(default_factory=list)


@dataclasses.dataclass
class Visit:
    at: date
    colour: Colour
    count: int = 1


class Page(msgspec.Struct):
    visits: list[Visit]
    title: Annotated[str, msgspec.Meta(max_length=9)] = ""


@pytest.mark.parametrize(
    ("name", "effort", "path"),
    [
        ("gpt-5.6-sol", None, "responses"),
        ("gpt-6.1-sol", "low", "responses"),
        ("gpt-5.4-mini", "low", "responses"),
        ("gpt-5.4-mini", None, "chat/completions"),
        ("gpt-5.6-sol", "none", "chat/completions"),
        ("gpt-5.2", "low", "chat/completions"),
    ],
)
async def test_tools_go_by_responses_where_the_chat_format_refuses_them(name, effort, path):
    parameters = {"reasoning_effort": effort, "seed": 1, "tool_choice": {"type": "function", "function": {"name": "f"}}}
    request = Request(ASK.messages, TOOLS, parameters=parameters)
    async with (
        MockProvider(imitate="openai", log=True) as server,
        get_model(f"openai:{name}", base_url=server.url) as m,
    ):
        assert (await m.complete(request)).stop_reason == "tool_calls"
        await m.complete(ASK)
        assert [each.path for each in server.log] == [f"/v1/{path}", "/v1/chat/completions"]
        assert m.preview(request)["url"].endswith(path)


async def test_a_format_that_the_user_named_is_kept():
    async with (
        MockProvider(imitate="openai") as server,
        get_model("openai:gpt-5.6-sol", base_url=server.url, api="chat") as model,
    ):
        with pytest.raises(ProviderError, match="/v1/responses"):
            await model.complete(Request(ASK.messages, TOOLS))


@pytest.mark.parametrize(
    ("name", "vendor"),
    [("vllm:m", "vllm"), ("ollama:m", "ollama"), ("groq:m", "groq"), ("mistral:m", "mistral"), ("m", "vllm")],
)
async def test_a_schema_leaves_the_model_free_to_call_its_tools(name, vendor):
    ran = []
    async with MockProvider(imitate=vendor) as server:
        tool = Tool("f", "", {}, lambda arguments: ran.append(arguments))
        reply = await get_model(name, base_url=server.url).generate("Add.", tools=[tool], output_schema=SUM)
    assert (ran, list(reply.output)) == ([{}], ["sum"])


@pytest.mark.parametrize(("vendor", "told"), [("ollama", True), ("llamacpp", True), ("vllm", True), ("openai", False)])
def test_a_schema_that_only_a_grammar_would_see_is_also_told_in_the_one_system_message(vendor, told):
    body = sent(vendor_codec(vendor), Request([SystemMessage("s"), *ASK.messages], output_schema=SUM))
    assert [message["role"] for message in body["messages"]] == ["system", "user"]
    assert ("of both" in body["messages"][0]["content"], "response_format" in body) == (told, True)


@pytest.mark.parametrize("api", ["chat", "responses"])
@pytest.mark.parametrize("shape", [Owner, Visit, Page, list[Visit]])
async def test_a_python_type_goes_out_strict(shape, api):
    async with MockProvider(imitate="openai", log=True) as server:
        await get_model("openai:gpt-5", base_url=server.url, api=api).generate("a", output_schema=shape)
    [body] = [each.body for each in server.log]
    assert (body["text"]["format"] if api == "responses" else body["response_format"]["json_schema"])["strict"] is True


def test_a_type_that_strict_mode_would_change_is_not_made_strict():
    class Open(pydantic.BaseModel, extra="allow"):
        a: int

    @dataclasses.dataclass
    class Counts:
        by_name: dict[str, int]

    for shape in (Open, Counts):
        wanted = sent(vendor_codec("openai"), Request([], output_schema=(schema := OutputSchema(shape).json)))
        assert wanted["response_format"]["json_schema"] == {"name": "output", "schema": schema, "strict": False}


@pytest.mark.parametrize("name", ["openai:gpt-5", "openai:gpt-6-sol", "anthropic:m"])
@pytest.mark.parametrize(
    "schema",
    [
        {"type": "object"},
        {"properties": {"a": {"anyOf": [{"type": "array"}, {"type": "null"}]}}},
        {
            "type": "object",
            "oneOf": [{"properties": {"a": {"type": "string"}}}, {"$ref": "#/$defs/b"}],
            "$defs": {"b": SUM},
        },
    ],
)
async def test_a_loose_tool_schema_is_completed(name, schema):
    async with (
        MockProvider(imitate=name.partition(":")[0], log=True) as server,
        get_model(name, base_url=server.url) as model,
    ):
        assert (await model.complete(Request(ASK.messages, (ToolSpec("f", "", schema),)))).message.tool_calls
    assert ('"sum": {"type": "integer"' in json.dumps(server.log[0].body)) == ("oneOf" in schema)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
async def test_a_schema_whose_root_is_no_object_is_wrapped_and_its_answer_unwrapped(api, stream):
    schema = {
        "type": "array",
        "items": {"anyOf": [{"type": "integer"}, {"$ref": "#/$defs/n"}]},
        "$defs": {"n": {"type": "null"}},
    }
    async with (
        MockProvider(imitate="openai", respond=lambda request: '{"value": [1, null]}') as server,
        get_model("openai:gpt-5", base_url=server.url, api=api) as model,
    ):
        reply = await model.complete(Request(ASK.messages, output_schema=schema, stream=stream), heard := Heard())
    assert (reply.text, heard.text) == ("[1, null]", "[1, null]" if stream else "")


@pytest.mark.parametrize("stream", [False, True])
async def test_thinking_goes_back_only_while_all_before_it_is_unchanged(stream):
    async def step(messages, **changes):
        reply = await model.complete(Request(messages, TOOLS, stream=stream, will_continue=True, **changes))
        kept = json.dumps(server.log[-1].body).count('"signature"')
        return [*messages, reply.message, UserMessage("go on")], kept

    async with (
        MockProvider(imitate="anthropic", log=True, respond=lambda _: AssistantMessage("a", "hm")) as server,
        get_model("anthropic:claude-fable-5-1", base_url=server.url) as model,
    ):
        talk, _ = await step([SystemMessage("s"), UserMessage("1")])
        talk, kept = await step(talk)
        assert (kept, (await step(talk))[1]) == (1, 2)
        assert (await step(talk, output_schema={"type": "object"}))[1] == 0
        compacted, kept = await step([SystemMessage("s"), UserMessage("summary"), *talk[-2:]])
        assert (kept, (await step(compacted))[1]) == (0, 1)
        unbound = replace(talk[2], opaque=replace(talk[2].opaque, prefix=None))
        with pytest.raises(ProviderError, match="bound to another conversation"):
            await step([UserMessage("other"), unbound, UserMessage("go on")])


@pytest.mark.parametrize(("name", "taken"), [("mistral:m", True), ("vllm:Devstral-2", True), ("m", False)])
async def test_mistral_gets_an_assistant_message_between_a_tools_and_the_users(name, taken):
    async with MockProvider(imitate="mistral") as server, get_model(name, base_url=server.url) as model:
        if taken:
            assert (await model.complete(Request([*STEP, UserMessage("stop")]))).text == "You said: stop"
        else:
            with pytest.raises(ProviderError, match="after role 'tool'"):
                await model.complete(Request([*STEP, UserMessage("stop")]))


async def test_a_prompt_too_long_for_ollama_fails():
    async with MockProvider(imitate="ollama") as server:
        with pytest.raises(ContextOverflowError, match="OLLAMA_CONTEXT_LENGTH"):
            await get_model("ollama:m", base_url=server.url).generate("word " * 18_400)


@pytest.mark.parametrize("kind", [ChatCodec, ResponsesCodec])
def test_openai_writes_to_its_cache_only_what_will_be_read(kind):
    def writes(codec, request):
        body = sent(codec, request)
        return body.get("prompt_cache_options", {}).get("mode", "implicit"), "breakpoint" in json.dumps(body)

    codec, instructed = vendor_codec("openai", "gpt-5.6-sol", kind), Request([SystemMessage("s"), *ASK.messages])
    assert [writes(codec, instructed) for _ in range(2)] == [("explicit", False), ("explicit", True)]
    assert writes(codec, replace(ASK, will_continue=True)) == ("implicit", False)
    assert writes(codec, Request([*ASK.messages, AssistantMessage("a"), UserMessage("last")])) == ("implicit", False)
    uncached = vendor_codec("openai", "gpt-6-sol", kind, cache=False)
    assert writes(uncached, replace(instructed, will_continue=True)) == ("explicit", False)
    assert writes(vendor_codec("openai", "gpt-5.5", kind), ASK) == ("implicit", False)


def test_compaction_on_the_server_is_refused_under_a_budget():
    def worst(kind):
        edits = {"context_management": {"edits": [{"type": kind}]}}
        return Price.parse("1,1").worst(Request([], parameters={"max_tokens": 9, **edits}))

    assert worst("clear_tool_uses_20250919") < 0.01
    with pytest.raises(ConfigError, match="context_management"):
        worst("compact_20260112")


@pytest.mark.parametrize("kind", [ChatCodec, MessagesCodec, ResponsesCodec, CompletionsCodec])
def test_a_null_parameter_is_left_out(kind):
    nulls = dict.fromkeys(("stream_options", "store", "temperature", "reasoning_effort", "max_tokens"))
    body = sent(vendor_codec("openrouter", kind=kind), Request(ASK.messages, parameters=nulls, stream=True))
    assert body.keys() & {*nulls, "reasoning", "max_output_tokens"} == (
        {"max_tokens"} if kind is MessagesCodec else set()
    )
    assert None not in body.values()


@pytest.mark.parametrize(
    ("vendor", "kind", "name"),
    [
        ("openai", ChatCodec, "seed"),
        ("mistral", ChatCodec, "random_seed"),
        ("gemini", ChatCodec, None),
        ("anthropic", MessagesCodec, None),
        ("vllm", ResponsesCodec, "seed"),
    ],
)
def test_the_seed_is_spelt_for_the_vendor(vendor, kind, name):
    body = sent(vendor_codec(vendor, kind=kind), Request([], parameters={"seed": 7}))
    assert [key for key, value in body.items() if value == 7] == ([name] if name else [])


@pytest.mark.full
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", [ChatCodec, ResponsesCodec, MessagesCodec, CompletionsCodec, EmbeddingsCodec])
def test_requests_fit_the_official_sdks_types(kind, stream):
    from anthropic.types.message_create_params import MessageCreateParams
    from openai.types import CompletionCreateParams, EmbeddingCreateParams, chat, responses

    picture = UserMessage((ImagePart(ImageURL("data:image/png;base64,AAAA")),))
    talk = [SystemMessage("s"), picture, AssistantMessage("a"), *STEP]
    choice = {"tool_choice": {"type": "function", "function": {"name": "f"}}, "parallel_tool_calls": False}
    parameters = {"max_tokens": 5000, "reasoning_effort": "low", "seed": 1, **choice}
    whole = Request(talk, TOOLS, OutputSchema(Owner).json, parameters, stream, will_continue=True)
    repeated = [Request(talk[:2], stream=stream)] * 2
    official, requests = {
        ChatCodec: (chat.CompletionCreateParams, [whole, *repeated, replace(ASK, parameters={"top_logprobs": 2})]),
        ResponsesCodec: (
            responses.ResponseCreateParams,
            [whole, *repeated, replace(ASK, parameters={"logprobs": True})],
        ),
        MessagesCodec: (MessageCreateParams, [whole, *repeated, replace(ASK, parameters={"stop": "x"})]),
        CompletionsCodec: (
            CompletionCreateParams,
            [Request(ASK.messages, parameters={"logprobs": True}, stream=stream)],
        ),
        EmbeddingsCodec: (EmbeddingCreateParams, [Request(ASK.messages, parameters={"dimensions": 8}, embed=True)]),
    }[kind]
    codec = vendor_codec(
        *("anthropic", "claude-fable-5-1") if kind is MessagesCodec else ("openai", "gpt-5.6-sol"), kind
    )
    for request in requests:
        assert misfits(sent(codec, request), official) == []
    assert misfits(sent(codec, requests[-1]) | {"surplus": 1}, official)


def misfits(value, kind, at="$"):
    """Where `value` does not fit an SDK's type. Pydantic would skip what is in an `Iterable`, and unknown keys."""
    origin, arguments = typing_extensions.get_origin(kind), typing_extensions.get_args(kind)
    if origin in (typing.Union, types.UnionType):
        return min((misfits(value, option, at) for option in arguments), key=len)
    if origin in (Annotated, typing_extensions.Required):
        return misfits(value, arguments[0], at)
    if origin in (Literal, typing_extensions.Literal):
        return [] if value in arguments else [f"{at} is not one of {arguments}"]
    if typing_extensions.is_typeddict(kind) and isinstance(value, dict):
        hints = typing_extensions.get_type_hints(kind, include_extras=True)
        required = [
            name for name, hint in hints.items() if typing_extensions.get_origin(hint) is typing_extensions.Required
        ]
        wrong = [f"{at}.{name} is unknown" for name in value.keys() - hints.keys()]
        wrong += [f"{at}.{name} is missing" for name in required if name not in value]
        return wrong + [
            each for name in value.keys() & hints for each in misfits(value[name], hints[name], f"{at}.{name}")
        ]
    if origin is not None and origin not in (dict, collections.abc.Mapping) and isinstance(value, list):
        return [each for i, item in enumerate(value) for each in misfits(item, arguments[0], f"{at}[{i}]")]
    plain = {float: (int, float), None: type(None)}.get(kind, dict if origin is dict else kind)
    fits = origin in (None, dict) and not typing_extensions.is_typeddict(kind) and isinstance(value, plain)
    return [] if fits else [f"{at} is no {kind}"]
