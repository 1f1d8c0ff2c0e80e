"""Calls that a server left in the text, and the schemas that real tools and types have."""

from datetime import datetime

import pydantic
import pytest

from streamflow.llm.answers import OutputSchema, call_in_text
from streamflow.llm.errors import TruncatedError
from streamflow.llm.messages import AssistantMessage
from streamflow.llm.model import Reply
from streamflow.llm.schema import MismatchError
from streamflow.llm.tools import Tool
from streamflow.testing import call
from tests.llm.support import run
from tests.llm.test_schema import problems

CALLS = {
    "qwen": '<tool_call>\n{"name": "twice", "arguments": {"n": 21}}\n</tool_call>',
    "qwen, opening lost": '{"name": "twice", "arguments": {"n": 21}}\n</tool_call>',
    "qwen coder": "Let me see.\n<tool_call>\n<function=twice>\n<parameter=n>21</parameter></function></tool_call>",
    "qwen coder, opening lost": "<function=twice><parameter=n>21</parameter></function></tool_call>",
    "glm": "Sure.<tool_call>twice<arg_key>n</arg_key><arg_value>21</arg_value></tool_call>",
    "glm, no arguments": "<tool_call>twice\n</tool_call>",
    "glm, stripped": "twice\n<arg_key>n</arg_key><arg_value>21</arg_value>",
    "deepseek v3": '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>twice\n```json\n{"n": 21}\n```',
    "deepseek v3.1": '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>twice<｜tool▁sep｜>{"n": 21}<｜tool▁call▁end｜>',
    "deepseek v4": '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="twice">\n<｜DSML｜parameter name="n" string="false">21',
    "kimi k2": "<|tool_calls_section_begin|><|tool_call_begin|>functions.twice:0<|tool_call_argument_begin|>{}",
    "kimi k2, stripped": 'functions.twice:0{"n": 21}',
    "kimi k3": '<|open|>tools<|sep|><|open|>call tool="twice" index="1"<|sep|><|close|>call<|sep|>',
    "mistral": '[TOOL_CALLS] [{"name": "twice", "arguments": {"n": 21}}]',
    "mistral v13": '[TOOL_CALLS]twice[ARGS]{"n": 21}',
    "mistral v11": '[TOOL_CALLS]twice{"n": 21}',
    "gemma 3": "```tool_code\nprint(default_api.twice(n=21))\n```",
    "gemma 4": "<|tool_call>call:twice{n:21}<tool_call|>",
    "gemma 4, stripped": "call:twice{n:21}",
    "llama 3": '<|python_tag|>{"name": "twice", "parameters": {"n": 21}}',
    "llama 3, two": '{"name": "twice", "parameters": {"n": 21}}; {"name": "twice", "parameters": {"n": 1}}',
    "llama 4": "<|python_start|>[twice(n=21)]<|python_end|>",
    "llama 4, stripped": "[twice(n=21)]",
    "gpt-oss": '<|channel|>commentary to=functions.twice <|constrain|>json<|message|>{"n": 21}<|call|>',
    "hunyuan 3": "<tool_calls:opensource><tool_call:opensource>twice<tool_sep:opensource><arg_key:opensource>n",
    "inkling": '<|content_invoke_tool_json|>{"name": "twice", "args": {"n": 21}}',
    "muse": '<atem:function_calls><atem:invoke name="twice">',
    "minimax m3": ']<]minimax[>[<tool_call>\n]<]minimax[>[<invoke name="twice">',
    "minimax": '<minimax:tool_call>\n<invoke name="twice">\n<parameter name="n">21</parameter>',
}


@pytest.mark.parametrize("text", CALLS.values(), ids=CALLS)
def test_a_call_in_any_open_models_marks_is_found(text):
    assert call_in_text(text, {"twice"}) == call_in_text(text) == "twice"


@pytest.mark.parametrize(
    "text",
    [
        'functools[{"name": "twice", "arguments": {"n": 21}}]',
        '<|tools_prefix|>[{"twice": {"n": 21}}]<|tools_suffix|>',
        'Let me see.\n{"name": "twice", "arguments": {"n": 21}}',
        '<tools>{"name": "twice", "arguments": {"n": 21}}</tools>',
        'function call<|role_sep|>\n{"name": "twice", "arguments": {}}',
        "<tool_call>{'name': 'twice', 'arguments': {}}</tool_call>",
        "<tool_use><name>twice</name></tool_use>",
        "<invoke name='twice'>",
        '{"tool": "twice", "args": {"n": 21}}',
        '{"type": "tool_use", "name": "functions.twice", "input": {"n": 21}}',
        '{"name": "twice", "arguments": {"n": 21}',
        'assistantcommentary to=functions.twicejson{"n": 21}',
        'twice{"n": 21}',
        "twice(n=21)",
        "Sure. [twice(n=21)]",
    ],
)
def test_a_call_in_marks_of_its_own_is_found_if_its_tool_was_offered(text):
    assert (call_in_text(text, {"twice"}), call_in_text(text, {"thrice"})) == ("twice", None)


@pytest.mark.parametrize(
    "text",
    [
        "twice(n=21) is 42.",
        'Send `{"name": "twice", "arguments": {}}` to call it.',
        "Qwen writes `<function=twice>` to call it.",
        "Call twice(n=21) and see.",
        "[twice(3), twice(4)] is [6, 8]",
        'Its format is <tool_call>{"name": "example"}</tool_call>.',
        "<tool_call> is the tag that opens a call.",
    ],
)
def test_an_answer_that_speaks_of_calls_is_no_call(text):
    assert call_in_text(text, {"twice"}) is None


def test_an_answer_that_is_a_marked_call_of_an_unknown_tool_is_a_call():
    assert call_in_text("<tool_call><function=thrice></function></tool_call>", {"twice"}) == "thrice"


async def test_an_unknown_ending_fails_by_name_and_runs_no_tool():
    ran = []
    tool = Tool("twice", "", {}, ran.append)
    reply = Reply(AssistantMessage("The three", None, (call("twice"),)), "incomplete", finish_reason="server_timeout")
    with pytest.raises(TruncatedError, match=r"'server_timeout'.*allow_truncated"):
        await run([reply], tools=[tool])
    result, _ = await run([reply], tools=[tool], allow_truncated=True)
    assert (result.answer, result.stop_reason, ran) == ("The three", "incomplete", [])


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"maxLength": 2.0}, "ab", "abc"),
        ({"pattern": r"^\p{L}+$"}, "Zoë中", "a1"),
        ({"pattern": r"^[\p{Lu}\p{N}$_]\P{L}$"}, "$1", "Ab"),
        ({"pattern": r"^(?<x>\u{1F600})\k<x>$"}, "😀😀", "😀"),
    ],
)
def test_whole_floats_and_javascripts_patterns_are_enforced(schema, good, bad):
    assert not problems(schema, good)
    [problem] = problems(schema, bad)
    assert schema.get("pattern", "2") in problem


def test_a_tool_that_checks_itself_is_held_to_what_can_be_enforced():
    schema = {"properties": {"a": {"type": "string", "pattern": r"\p{Han}"}}, "unevaluatedProperties": False}
    tool = Tool("f", "", schema, checks_itself=True)
    assert (tool.bind({"a": "x"}), tool.spec.parameters["properties"]) == ({"a": "x"}, schema["properties"])
    with pytest.raises(MismatchError):
        tool.bind({"a": 1})


def test_a_naive_datetime_can_be_given():
    class Meeting(pydantic.BaseModel):
        at: pydantic.NaiveDatetime

    output = OutputSchema(Meeting)
    assert output.read('{"at": "2026-03-01T09:30:00"}')[1].at == datetime(2026, 3, 1, 9, 30)
    with pytest.raises(MismatchError):
        output.parse('{"at": "2026-03-01T09:30:00Z"}')
