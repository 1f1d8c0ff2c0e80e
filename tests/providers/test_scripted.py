import json
import pickle

import fastjsonschema
import pytest

from streamflow.errors import ConfigError
from streamflow.llm.errors import ProviderError
from streamflow.llm.messages import AssistantMessage, ToolMessage, UserMessage
from streamflow.llm.model import Listener, Reply, Request, ToolSpec
from streamflow.providers.scripted import MockModel, ScriptedModel, call, example_of

ORDER = {"type": "object", "properties": {"id": {"type": "integer", "minimum": 7}}, "required": ["id"]}
TREE = {
    "$ref": "#/$defs/Node",
    "$defs": {
        "Node": {
            "type": "object",
            "properties": {
                "children": {"type": "array", "items": {"$ref": "#/$defs/Node"}},
                "next": {"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}]},
            },
            "required": ["children", "next"],
        }
    },
}


class Heard(Listener):
    def __init__(self):
        self.text = self.thinking = ""

    def chunk(self, at, text, thinking):
        self.text += text
        self.thinking += thinking


async def test_the_mock_model_echoes_with_usage_and_survives_pickling():
    reply = await pickle.loads(pickle.dumps(MockModel("mock:a"))).generate("two words")
    assert (reply.text, reply.model, reply.stop_reason) == ("You said: two words", "a", "stop")
    assert reply.usage.completion_tokens == 4
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + 4


async def test_long_prompts_that_start_alike_get_short_distinct_answers():
    first, second = [(await MockModel().generate("x" * 5000 + end)).text for end in "ab"]
    assert first != second
    assert len(first) < 250


async def test_a_tool_is_called_once_in_each_turn():
    model, tools, messages = MockModel(), (ToolSpec("order", "", ORDER),), []
    for prompt in ("one", "two"):
        messages.append(UserMessage(prompt))
        reply = await model.complete(Request(messages, tools))
        [asked] = reply.message.tool_calls
        assert (reply.stop_reason, json.loads(asked.function.arguments)) == ("tool_calls", {"id": 7})
        messages += [reply.message, ToolMessage(asked.id, "order", "sent")]
        assert (await model.complete(Request(messages, tools))).text == f"You said: {prompt} | order said: sent"


async def test_max_tokens_cuts_the_answer():
    reply = await MockModel().generate("a b c", max_tokens=3)
    assert (reply.text, reply.stop_reason, reply.usage.completion_tokens) == ("You said: a", "length", 3)


async def test_an_output_schema_is_answered_with_json():
    assert (await MockModel().complete(Request([UserMessage("hi")], output_schema=ORDER))).text == '{"id":7}'


@pytest.mark.parametrize(
    "schema",
    [
        TREE,
        {"type": "integer", "exclusiveMinimum": 10, "multipleOf": 5},
        {"type": "integer", "exclusiveMaximum": -3},
        {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
        {"type": "string", "minLength": 9},
        {"type": "string", "maxLength": 2},
        {"type": "string", "format": "date-time"},
        {"type": "string", "pattern": "^[A-Z]$", "examples": ["Q"]},
        {"type": ["null", "boolean"]},
        {"type": "array", "items": {"type": "string"}, "minItems": 3, "uniqueItems": True},
        {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "uniqueItems": True},
        {"type": "array", "maxItems": 0},
        {"allOf": [ORDER, {"properties": {"kind": {"const": "x"}}, "required": ["kind"]}]},
    ],
)
def test_a_made_up_value_fits_its_schema(schema):
    value = json.loads(json.dumps(example_of(schema)))
    assert fastjsonschema.validate(schema, value) == value


async def test_a_script_plays_in_order_and_then_says_that_it_has_ended():
    whole = Reply(AssistantMessage("no"), "refusal")
    model = ScriptedModel(["hi", call("a", name=1), [call("a"), call("b")], whole, ProviderError("down")])
    assert (await model.generate("1")).text == "hi"
    assert (await model.generate("2")).message.tool_calls[0].function.arguments == '{"name":1}'
    assert len({each.id for each in (await model.generate("3")).message.tool_calls}) == 2
    assert (await model.generate("4")).message is whole.message
    with pytest.raises(ProviderError, match="down"):
        await model.generate("5")
    with pytest.raises(ConfigError, match="no reply for request 6"):
        await model.generate("6")


async def test_a_function_streams_its_answer_and_requests_are_kept_as_they_came():
    async def think(request):
        return AssistantMessage(request.messages[0].content.upper(), thinking="let me see")

    model, heard, messages = ScriptedModel(think), Heard(), [UserMessage("a  b")]
    await model.complete(Request(messages, stream=True), heard)
    messages.clear()
    assert (heard.text, heard.thinking) == ("A  B", "let me see")
    assert model.requests[0].messages == [UserMessage("a  b")]
