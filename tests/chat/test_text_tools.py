"""Tools for a model that has no tool calling."""

import json
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import Struct

from streamflow import ChatPipeline, ChatSession, Request, get_model, tool
from streamflow.llm.messages import UserMessage
from streamflow.llm.model import Listener
from streamflow.llm.schema import MismatchError, Schema
from streamflow.providers.text_tools import LiveAnswer, TextTools, read_constrained, read_free
from streamflow.testing import MockProvider, ScriptedModel

CALL = '{"name": "add", "arguments": {"a": 1, "b": 2}}'


@tool
async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


class Point(Struct):
    x: int


class Line(Struct):
    start: Point


@tool
async def draw(line: Line) -> str:
    return "drawn"


class Heard(Listener):
    def __init__(self):
        self.pieces = []

    def chunk(self, at, text, thinking):
        self.pieces += filter(None, [text])


def heard(text, size, constrained, answer):
    listener = Heard()
    live = LiveAnswer(listener, constrained)
    for start in range(0, len(text), size):
        live.chunk(0.0, text[start : start + size], "")
    live.finish(answer)
    return listener.pieces


@pytest.mark.parametrize(
    ("text", "said", "count"),
    [
        (CALL, "", 1),
        (f"Let me add.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "Let me add.", 2),
        (f"Adding:\n```json\n{CALL}\n```\n```json\n{CALL}\n```", "Adding:", 2),
        (f"{CALL}\nResult of add: 9\n{CALL}", "", 1),
        (CALL.replace("arguments", "parameters"), "", 1),
        (f"You could send {CALL} to it.", None, 0),
        ('{"name": "Ada", "age": 36}', None, 0),
        ('{"name": "add", "description": "Adds.", "parameters": {}}', None, 0),
        ("If a < b:\n```python\n{1: 2}\n```\n" + "and so on " * 20, None, 0),
    ],
)
def test_calls_are_read_from_text_and_never_streamed(text, said, count):
    answer, calls = read_free(text, {"add"})
    assert answer == (text if said is None else said)
    assert [(c.function.name, json.loads(c.function.arguments)) for c in calls] == [("add", {"a": 1, "b": 2})] * count
    for size in (1, 3, 1000):
        assert "".join(heard(text, size, False, answer)) == answer


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.sampled_from([CALL, "<tool_call>", "```json", "```", "\n", " ", "{", "<", "word " * 15]), max_size=8),
    st.integers(1, 20),
)
def test_the_streamed_text_is_the_answer_however_it_is_split(parts, size):
    answer, _ = read_free(text := "".join(parts), {"add"})
    assert "".join(heard(text, size, False, answer)) == answer


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.text(max_size=20), st.booleans())
def test_a_constrained_answer_streams_a_character_at_a_time(answer, escaped):
    text = json.dumps({"answer": answer}, ensure_ascii=escaped)
    assert read_constrained(text, None) == read_constrained(text[:-2], None) == (answer, ())
    assert heard(text, 1, True, answer) == list(answer)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_job_records_ordinary_calls_and_the_server_sees_no_tools(stream):
    script = iter(['{"name": "add", "arguments": {"a": 1,', f"{CALL}\n{CALL}", "It is 3."])
    async with MockProvider(respond=lambda _: next(script), log=True) as provider:
        model = pickle.loads(pickle.dumps(get_model("m", base_url=provider.url, text_tools=True)))
        record = await ChatPipeline(model, system="Be brief.", tools=[add], stream=stream).run("1 + 2?")
    results = [m for m in record.messages if m.role == "tool"]
    assert [(m.is_error, m.is_error or m.content) for m in results] == [(True, True), (False, "3"), (False, "3")]
    assert (record.messages[0].content, record.answer) == ("Be brief.", "It is 3.")
    last = provider.log[-1].body
    assert "tools" not in last and "- add: Add two numbers." in last["messages"][0]["content"]
    assert [m["role"] for m in last["messages"]] == ["system", *["user", "assistant"] * 2, "user"]
    assert last["messages"][-1]["content"] == "Result of add: 3\n\nResult of add: 3"


async def test_the_constraint_allows_only_a_valid_call_or_the_answer():
    inner = ScriptedModel(lambda _: '{"answer": {"x": 1}}')
    model = TextTools(inner, constrained=True)
    shape = {"type": "object", "properties": {"x": {"$ref": "#/$defs/n"}}, "$defs": {"n": {"type": "integer"}}}
    reply = await model.complete(Request([UserMessage("go")], (add.spec, draw.spec), shape))
    await model.complete(Request([UserMessage("go")], (add.spec,), None, {"tool_choice": "required"}))
    either, call_only = (Schema(request.output_schema, "choice", "reply") for request in inner.requests)
    assert (json.loads(reply.text), inner.requests[1].parameters) == ({"x": 1}, {})
    for valid in (json.loads(CALL), {"name": "draw", "arguments": {"line": {"start": {"x": 1}}}}, {"answer": {"x": 1}}):
        either.check(valid)
    for schema, invalid in (
        (either, {"name": "draw", "arguments": {"line": {"start": {"x": "1"}}}}),
        (either, {"name": "erase", "arguments": {}}),
        (either, {"answer": {"x": "1"}}),
        (call_only, {"answer": "3"}),
    ):
        with pytest.raises(MismatchError):
            schema.check(invalid)


@pytest.mark.full
@pytest.mark.timeout(600)
async def test_a_real_local_model_calls_a_tool_and_then_answers():
    from tests.llama import MODEL

    @tool
    async def order_status(order_id: str) -> str:
        """Look up an order's status."""
        return "shipped"

    settings = {"parameters": {"temperature": 0}, "max_tokens": 50}
    chat = ChatSession(f"local:{MODEL}", tools=[order_status, draw], **settings)
    async with chat.stream("What is the status of order 12?") as events:
        streamed = "".join([event.text async for event in events if event.type == "text.delta"])
    assert (chat.history[1].tool_calls[0].function.arguments, chat.history[2].content) == (
        '{"order_id": "12"}',
        "shipped",
    )
    assert streamed and (streamed, chat.result.invalid_calls) == (chat.result.answer, 0)
