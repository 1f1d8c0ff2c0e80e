import copy

import pytest

from streamflow.llm.model import Request
from streamflow.wire.anthropic import MessagesCodec
from streamflow.wire.chat import ChatCodec
from streamflow.wire.dialect import Dialect
from streamflow.wire.responses import ResponsesCodec
from tests.wire.frames import ASK, sent

TEXT = {"type": "string"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def body(codec, schema):
    before = copy.deepcopy(schema)
    result = sent(codec, Request(ASK.messages, output_schema=schema))
    assert schema == before
    return result


@pytest.mark.parametrize(
    ("schema", "strict"),
    [
        (record(a=TEXT, oneOf={"type": "array", "items": record(b={"anyOf": [TEXT, {"type": "null"}]})}), True),
        (record(a={"$ref": "#/$defs/A"}) | {"$defs": {"A": record(b=TEXT)}}, True),
        (record(a=TEXT) | {"required": []}, False),
        (record(a={"type": "object"}), False),
        (record(a={"oneOf": [TEXT]}), False),
        (record(a=True), False),
    ],
)
def test_strict_mode_only_where_the_schema_qualifies(schema, strict):
    named = {"name": "output", "schema": schema, "strict": strict}
    assert body(ChatCodec("m"), schema)["response_format"] == {"type": "json_schema", "json_schema": named}
    assert body(ResponsesCodec("m"), schema)["text"] == {"format": {"type": "json_schema", **named}}


def test_a_vendor_with_only_a_json_mode_is_told_the_schema():
    result = body(ChatCodec("m", Dialect(json_schema=False)), record(city=TEXT))
    assert result["response_format"] == {"type": "json_object"}
    assert '"city"' in result["messages"][0]["content"]


def test_anthropic_gets_closed_objects_and_no_bounds():
    schema = {"type": "object", "properties": {"minimum": {"type": "integer", "minimum": 1}}}
    assert body(MessagesCodec("m"), schema)["output_config"]["format"]["schema"] == {
        "type": "object",
        "properties": {"minimum": {"type": "integer", "description": '{"minimum":1}'}},
        "additionalProperties": False,
    }
    shared = record(a={"$ref": "#/$defs/A"}) | {"$defs": {"A": record(b={"$ref": "#/$defs/B"}), "B": TEXT}}
    assert body(MessagesCodec("m"), shared)["output_config"]["format"]["schema"] == shared


@pytest.mark.parametrize(
    "schema",
    [
        record(a={"$ref": "#"}),
        record(a={"$ref": "#/$defs/A"}) | {"$defs": {"A": record(b={"$ref": "#/$defs/A"})}},
        record(a={"type": "object"}),
        record(a=TEXT) | {"additionalProperties": TEXT},
        record(a={"type": "string", "anyOf": [{"const": "x"}]}),
        record(a={"enum": [[1]]}),
    ],
)
def test_a_schema_that_anthropic_cannot_take_is_asked_for_in_words(schema):
    result = body(MessagesCodec("m"), schema)
    assert "output_config" not in result
    assert '"properties"' in result["system"][-1]["text"]
