import copy
import dataclasses
import threading

import msgspec
import pydantic
import pytest

from streamflow.errors import ConfigError
from streamflow.llm.answers import OutputSchema
from streamflow.llm.errors import InvalidAnswerError, TruncatedError
from streamflow.llm.messages import AssistantMessage
from streamflow.llm.model import Reply
from streamflow.llm.schema import MismatchError, Schema
from tests.llm.support import configure, run

PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name"],
}


def problems(schema, value):
    try:
        Schema(schema, "the schema", "value").check(value)
    except MismatchError as mismatch:
        return mismatch.problems
    return []


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"prefixItems": [{"type": "string"}], "items": False}, ["a"], ["a", 1]),
        ({"prefixItems": [{"type": "string"}]}, ["a", 1], [1]),
        ({"items": [{"type": "string"}], "additionalItems": False}, ["a"], ["a", 1]),
        ({"dependentRequired": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"dependentSchemas": {"a": {"required": ["b"]}}}, {}, {"a": 1}),
        ({"$ref": "#/$defs/n", "maximum": 3, "$defs": {"n": {"type": "integer"}}}, 3, 4),
        (
            {
                "prefixItems": [{"$ref": "#/$defs/A"}, {"$ref": "#/$defs/a"}],
                "$defs": {"A": {"const": 1}, "a": {"const": 2}},
            },
            [1, 2],
            [2, 2],
        ),
        ({"type": "array", "items": {"$ref": "#"}}, [[], [[]]], [[1]]),
        ({"minimum": 1, "exclusiveMinimum": True}, 2, 1),
        ({"pattern": "^[$€]\\d$"}, "$1", "$1\n"),
        ({"format": "uuid"}, "123e4567-e89b-12d3-a456-426614174000", "123"),
        ({"type": "string", "format": "colour", "x-note": 1, "name": 2, "contentEncoding": "base64"}, "?", 1),
        ({"properties": {"unevaluatedItems": {"type": "null"}}}, {"unevaluatedItems": None}, {"unevaluatedItems": 1}),
        ({"uniqueItems": True}, [1, True, "True", "1", [1], "[1]"], [{"a": 1, "b": 2}, {"b": 2, "a": 1.0}]),
    ],
)
def test_constraints_of_every_draft_are_enforced(schema, good, bad):
    assert not problems(schema, good)
    assert problems(schema, bad)


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"items": {"unevaluatedProperties": False}}, "unevaluatedProperties"),
        ({"contains": {}, "maxContains": 2}, "maxContains"),
        ({"$dynamicRef": "#a"}, r"\$dynamicRef"),
        ({"$ref": "#anchor"}, "#anchor"),
        ({"$ref": "#/$defs/missing"}, "points to nothing"),
        ({"items": {"$id": "a", "items": {"$ref": "#"}}}, r"nested \$id"),
        ({"pattern": r"\p{Script=Han}"}, "#/pattern"),
        ({"properties": {"a": {"required": True}}}, "#/properties/a/required"),
        ({"properties": {"a": "string"}}, "#/properties/a"),
    ],
)
def test_what_cannot_be_enforced_is_refused_by_name(schema, named):
    with pytest.raises(ConfigError, match=named):
        configure(output_schema=schema)


def test_a_reference_to_another_document_is_not_followed(tmp_path):
    (target := tmp_path / "other.json").write_text("{}")
    reference = {"$ref": target.as_uri()}
    with pytest.raises(ConfigError, match="not followed"):
        configure(output_schema=reference)
    with pytest.raises(ConfigError, match="not followed"):
        configure(output_schema={"const": reference})


def test_neither_the_schema_nor_the_value_is_changed():
    schema = {"$id": "urn:a", "properties": {"a": {"default": 1}, "b": {"$ref": "#/properties/a"}}}
    original, value = copy.deepcopy(schema), {}
    assert not problems(schema, value)
    assert (schema, value, configure(output_schema=schema).output_schema) == (original, {}, original)


def test_every_problem_is_reported_also_inside_a_choice():
    schema = {"items": {"anyOf": [{"$ref": "#/$defs/person"}, {"type": "null"}]}, "$defs": {"person": PERSON}}
    assert problems(schema, [{"age": "x"}, None, {"name": 1}]) == [
        "value[0] must contain ['name'] properties and value[0].age must be integer, or else value[0] must be null",
        "value[2].name must be string, or else value[2] must be null",
    ]
    assert problems({"items": False}, []) == []
    assert problems({"items": {"type": "null"}}, [0] * 150)[-1] == "and 50 more problems"


async def test_a_wrong_answer_is_repaired_twice_at_most():
    result, requests = await run(["Ada", '{"age": "x"}', '```json\n{"name": "Ada"}\n```'], output_schema=PERSON)
    assert (result.output, result.repairs, requests[0].output_schema) == ({"name": "Ada"}, 2, PERSON)
    assert "['name']" in result.messages[4].content
    assert "answer.age must be integer" in result.messages[4].content
    with pytest.raises(InvalidAnswerError) as raised:
        await run(['{"age": "x"}'] * 3, output_schema=PERSON)
    assert len(raised.value.details["problems"]) == 2


async def test_null_is_an_output_and_only_the_last_turn_is_bound():
    result, requests = await run(["prose", "null"], ["1", "2"], output_schema={"type": "null"})
    assert result.output is None
    assert [request.output_schema for request in requests] == [None, {"type": "null"}]


async def test_a_cut_off_structured_answer_is_not_kept():
    with pytest.raises(TruncatedError):
        await run([Reply(AssistantMessage('{"na'), "length")], output_schema=PERSON, allow_truncated=True)


def refuse_odd(self):
    if self.n % 2:
        raise ValueError("n must be even")


class EvenStruct(msgspec.Struct):
    n: int
    __post_init__ = refuse_odd


@dataclasses.dataclass
class EvenData:
    n: int
    __post_init__ = refuse_odd


class EvenModel(pydantic.BaseModel):
    n: int

    def model_post_init(self, context):
        refuse_odd(self)


@pytest.mark.parametrize("kind", [EvenStruct, EvenData, EvenModel])
async def test_a_type_gives_its_schema_and_its_own_checks(kind):
    result, requests = await run(['{"n": "2"}', '{"n": 1}', '{"n": 2}'], output_schema=kind)
    assert (result.output, requests[0].output_schema["type"]) == ({"n": 2}, "object")
    assert "n must be even" in result.messages[4].content


async def test_a_check_shares_the_repairs():
    async def check(context, answer):
        return None if answer["name"] == "Ada" else "the name must be Ada"

    result, _ = await run(['{"name": "Bob"}', '{"name": "Ada"}'], output_schema=PERSON, check=check)
    assert "- the name must be Ada" in result.messages[2].content
    with pytest.raises(InvalidAnswerError, match="must be Ada"):
        await run(["?", '{"name": "Bob"}'], output_schema=PERSON, check=check, max_repairs=1)


@pytest.mark.parametrize("shape", [{"name": "review", "schema": {"type": "object"}}, {"stars": "integer"}])
def test_an_output_schema_that_would_pass_anything_is_refused(shape):
    with pytest.raises(ConfigError, match="constrains nothing"):
        OutputSchema(shape)


@pytest.mark.parametrize("keyword", ["items", "contains", "additionalItems"])
def test_a_schema_may_be_nested_deeply(keyword):
    schema, good, bad = {"type": "string"}, "a", 1
    for _ in range(40):
        schema, good, bad = {"items": [True], keyword: schema}, [good], [bad]
        if keyword == "additionalItems":
            good, bad = [0, *good], [0, *bad]
    assert not problems(schema, good)
    assert problems(schema, bad)


def test_a_schema_too_deep_to_read_is_refused():
    schema = {}
    for _ in range(100_000):
        schema = {"items": schema}
    with pytest.raises(ConfigError, match="nested too deeply"):
        configure(output_schema=schema)


def test_definitions_may_form_a_long_chain():
    chain = {f"d{n}": {"type": "array", "items": {"$ref": f"#/$defs/d{(n + 1) % 300}"}} for n in range(300)}
    assert problems({"$ref": "#/$defs/d0", "$defs": chain}, [[[1]]]) == ["value[0][0][0] must be array"]


def test_a_long_enum_does_not_flood_the_model():
    (problem,) = problems({"enum": list(range(10_000))}, "x")
    assert problem.startswith("value must be one of [0, 1")
    assert len(problem) < 1100


async def test_a_long_answer_is_checked_off_the_event_loop():
    threads = []

    @dataclasses.dataclass
    class Essay:
        text: str

        def __post_init__(self):
            threads.append(threading.current_thread())

    result, _ = await run([f'{{"txt": "{"a" * 50_000}"}}', f'{{"text": "{"a" * 50_000}"}}'], output_schema=Essay)
    assert (len(result.output["text"]), result.repairs) == (50_000, 1)
    assert [thread.name for thread in threads] == ["streamflow"]
