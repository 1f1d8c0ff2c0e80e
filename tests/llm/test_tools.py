import asyncio
import contextvars
import dataclasses
import datetime
import enum
import functools
import inspect
import json
import pickle
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import pydantic
import pytest

from streamflow import ChatPipeline, Tool, ToolContext, ToolError, ToolResult, run_job, run_loop, tool
from streamflow.errors import ConfigError
from streamflow.llm.errors import InvalidToolCallError, ToolTimeoutError
from streamflow.masking import register_secret
from streamflow.providers.scripted import call
from streamflow.testing import ScriptedModel
from tests.llm.support import add, configure, context_for, raw_call, roles, run


class Size(enum.Enum):
    SMALL = "small"


@dataclasses.dataclass
class Box:
    size: Size
    sent: datetime.date


class Address(pydantic.BaseModel):
    city: str


async def result_of(function, made=None, **settings):
    made = made or call(getattr(function, "name", None) or function.__name__)
    return (await run([made, "done"], tools=[function], **settings))[0].messages[2]


def test_a_function_gives_its_name_description_and_schema():
    assert (add.spec.name, add.spec.description) == ("add", "Add two numbers.")
    assert add.spec.parameters == {
        "type": "object",
        "properties": {"a": {"type": "integer"}, "b": {"type": "integer", "default": 1}},
        "required": ["a"],
        "additionalProperties": False,
    }


@tool
def weigh(kilograms: Annotated[float, msgspec.Meta(gt=0, description="The weight.")]) -> float:
    """Weigh a parcel."""
    return kilograms


def test_a_tool_with_constraints_survives_pickling():
    copy = pickle.loads(pickle.dumps(weigh))
    assert copy.bind({"kilograms": 2}) == {"kilograms": 2.0}
    assert copy.schema.json["properties"]["kilograms"]["exclusiveMinimum"] == 0


async def test_a_config_with_a_decorated_tool_survives_pickling_and_the_tool_stays_callable():
    config = pickle.loads(pickle.dumps(configure(tools=[add], output_schema=Box)))
    config.compile()
    result = await run_loop(context_for([call("add", a=2), '{"size": "small", "sent": "2026-01-02"}']), config)
    assert (result.messages[2].content, result.output["size"]) == ("3", "small")
    assert await add(2, b=3) == await pickle.loads(pickle.dumps(add))(2, 3) == 5


async def test_arguments_arrive_as_their_annotated_types():
    @tool(name="ship")
    def send(
        box: Box, to: Address, count: Annotated[int, "How many."], tag: Annotated[str, pydantic.Field(min_length=2)]
    ):
        return repr((box.size, box.sent.year, to.city, count, tag))

    arguments = {"box": {"size": "small", "sent": "2026-01-02"}, "to": {"city": "Oslo"}, "count": 2.0, "tag": "ab"}
    assert (
        await result_of(send, call("ship", **arguments))
    ).content == "(<Size.SMALL: 'small'>, 2026, 'Oslo', 2, 'ab')"
    assert send.spec.parameters["properties"]["count"]["description"] == "How many."
    assert (await result_of(send, call("ship", **arguments | {"tag": "a"}))).is_error


async def test_what_a_partial_fixes_is_hidden_from_the_model():
    made = tool(functools.partial(add.execute, b=10))
    assert list(made.spec.parameters["properties"]) == ["a"]
    assert (await result_of(made, call("add", a=1))).content == "11"


async def test_a_tool_can_ask_for_its_context():
    def decorated(context: ToolContext):
        return [context.run.run_id, context.call_id, context.tool_name, roles(context.messages)]

    raw = Tool("decorated", "", {}, lambda arguments, context: decorated(context))
    for made in (tool(decorated), raw):
        message = await result_of(made, raw_call("decorated", ""))
        assert message.content == '["run","c1","decorated",["user","assistant"]]'
        assert configure(tools=[made]).reads_context
    assert not configure(tools=[add]).reads_context


@pytest.mark.parametrize(
    "define",
    [
        lambda: tool(lambda: 1),
        lambda: tool("name"),
        lambda: tool(lambda *a: 1, name="t"),
        lambda: tool(lambda self: 1, name="t"),
        lambda: tool(lambda: (yield), name="t"),
        lambda: tool(approvel="always"),
        lambda: tool(add.execute, approval=True),
        lambda: tool(threading.Thread.join, name="t"),
        lambda: Tool("t", "", {"type": "string"}, len),
        lambda: Tool("t", "", {"properties": {"a": {"type": "text"}}}, len),
        lambda: Tool("t", "", {}, lambda: 1),
    ],
)
def test_a_bad_definition_fails_when_defined(define):
    with pytest.raises(ConfigError):
        define()


def test_a_type_that_json_cannot_hold_is_refused_by_name():
    def wait(event: threading.Event): ...

    with pytest.raises(ConfigError, match="parameter 'event' of tool 'wait'"):
        tool(wait)


@pytest.mark.parametrize(
    ("value", "content"),
    [
        ("text", "text"),
        (None, "null"),
        ({"é": Path("a"), "to": Address(city="x")}, '{"é":"a","to":{"city":"x"}}'),
        (ToolResult({"a": 1}), '{"a":1}'),
        ("a\ud83d", "a\ufffd"),
        ({"k\udc00": ["\ud83d", "😀"]}, '{"k\ufffd":["\ufffd","😀"]}'),
    ],
)
async def test_a_result_becomes_text_that_a_record_can_hold(value, content):
    message = await result_of(tool(lambda: value, name="t"))
    assert msgspec.json.decode(msgspec.json.encode(message))["content"] == content


async def test_a_tool_error_goes_to_the_model_and_another_exception_only_in_a_chat():
    register_secret("sk-tool-secret")
    failure = KeyError("sk-tool-secret")

    def refuse():
        raise ToolError("no such order \ud83d")

    def crash():
        raise failure

    message = await result_of(refuse)
    assert (message.content, message.is_error) == ("no such order \ufffd", True)
    message = await result_of(crash, preset="chat")
    assert (message.content, message.is_error) == ("KeyError: '***'", True)
    with pytest.raises(KeyError) as raised:
        await result_of(crash)
    assert raised.value is failure


@pytest.mark.parametrize(
    ("made", "told"),
    [
        (raw_call("add", '{"a": '), ["must be valid JSON"]),
        (raw_call("add", "[1]"), ["must be a JSON object"]),
        (raw_call("add", "[" * 100_000), ["must be valid JSON"]),
        (call("sum"), ["no tool named 'sum'; the tools are add"]),
        (call("add", b="x", c=1), ["must contain ['a']", "arguments.b must be integer", "must not contain {'c'}"]),
    ],
)
async def test_the_model_is_told_all_that_is_wrong_with_a_call_twice_at_most(made, told):
    result, _ = await run([made, made, call("add", a=1), made, "done"], tools=[add])
    assert result.messages[2].is_error
    assert all(problem in result.messages[2].content for problem in told)
    assert (result.invalid_calls, result.repairs, result.tool_calls) == (3, 3, 4)
    with pytest.raises(InvalidToolCallError):
        await run([made] * 3, tools=[add], preset="chat")
    with pytest.raises(InvalidToolCallError):
        await run([made], tools=[add], on_invalid_call="raise")


async def test_the_invalid_calls_of_one_reply_are_one_slip():
    result, _ = await run([[call("x"), call("y"), call("z"), call("add", a=1)], "done"], tools=[add])
    assert (result.invalid_calls, result.repairs, result.messages[-2].content) == (3, 1, "2")


async def test_calls_that_share_an_id_are_told_apart():
    result, _ = await run([[raw_call("add", '{"a":1}'), raw_call("add", '{"a":2}')], "done"], tools=[add])
    assert [made.id for made in result.messages[1].tool_calls] == [m.tool_call_id for m in result.messages[2:4]]
    assert result.messages[2].tool_call_id != result.messages[3].tool_call_id


async def test_parallel_calls_run_together_and_are_answered_in_order():
    second_ran = asyncio.Event()

    async def work(n: int):
        await second_ran.wait() if n == 1 else second_ran.set()
        return n

    result, _ = await run([[call("work", n=1), call("work", n=2)], "done"], tools=[work], parallel_tools=True)
    assert [message.content for message in result.messages[2:4]] == ["1", "2"]


async def test_a_failed_parallel_call_cancels_the_others():
    async def work(fail: bool):
        if fail:
            raise KeyError
        await asyncio.Event().wait()

    with pytest.raises(KeyError):
        await run([[call("work", fail=False), call("work", fail=True)]], tools=[work], parallel_tools=True)
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_each_row_gets_a_thread_with_its_context_variables():
    rows, row, counts = 100, contextvars.ContextVar("row"), []
    everyone = threading.Barrier(rows, action=lambda: counts.append(config.running_tools.runs), timeout=60)

    def meet():
        everyone.wait()
        return row.get()

    async def one(n):
        row.set(n)
        return (await run_loop(context_for([call("meet"), "done"]), config)).messages[2].content

    config = configure(tools=[meet])
    assert await asyncio.gather(*map(one, range(rows))) == [str(n) for n in range(rows)]
    assert (counts, config.running_tools.runs) == ([rows], 0)


async def test_a_stuck_sync_tool_does_not_hold_up_cancellation():
    release, loop = threading.Event(), asyncio.get_running_loop()

    def stuck():
        loop.call_soon_threadsafe(task.cancel)
        release.wait()

    task = asyncio.create_task(result_of(stuck))
    with pytest.raises(asyncio.CancelledError):
        await task
    release.set()


async def test_a_key_in_a_result_reaches_neither_the_transcript_nor_the_model():
    register_secret(key := "sk-tool-4f9c2b7e81d04a6fb3c5")
    environment = Tool("environment", "", {}, lambda arguments: {"API_KEY": key, "HOME": "/home/ada"})
    result, requests = await run([call("environment"), "done"], tools=[environment])
    assert key not in repr((result, requests))
    assert "/home/ada" in result.messages[2].content


@pytest.mark.parametrize("parallel", [False, True])
async def test_a_tool_that_hangs_is_listed_while_it_runs_and_then_timed_out(parallel):
    seen = []

    @tool
    async def hang() -> str:
        seen.append(config.running_tools.oldest())
        await asyncio.Event().wait()

    config = configure(tools=[hang], tool_timeout=0.01, parallel_tools=parallel)
    with pytest.raises(ToolTimeoutError, match=r"'hang' gave no result in 0\.01 s"):
        await run_loop(context_for([[call("hang"), call("hang")]]), config)
    assert (seen[0].name, seen[0].run_id, config.running_tools.oldest()) == ("hang", "run", None)
    result = await run_loop(context_for([call("hang"), "sorry"]), config.replace(preset="chat"))
    assert result.messages[2].is_error and "tool_timeout" in result.messages[2].content


@dataclass(frozen=True)
class FrozenError(Exception):
    order: int


@pytest.mark.parametrize("error", [FrozenError(7), TimeoutError("the tool's own")], ids=repr)
async def test_a_tools_exception_comes_out_as_itself(error):
    def fail(arguments):
        raise error

    pipeline = ChatPipeline(ScriptedModel([call("fail")]), tools=[Tool("fail", "", {}, fail)])
    [raised] = await asyncio.gather(pipeline.run("hi"), return_exceptions=True)
    assert (raised, raised.__notes__) == (error, ["in tool 'fail'"])


def test_a_tool_keeps_its_functions_signature():
    assert str(inspect.signature(add)) == "(a: int, b: int = 1) -> int"


async def test_a_frozen_exception_is_itself_in_a_jobs_errors_and_when_it_stops_the_job(tmp_path):
    def fail(arguments):
        raise FrozenError(7)

    pipeline = ChatPipeline("mock:echo", tools=[Tool("fail", "", {}, fail)])
    await run_job(["a"], tmp_path / "skipped.jsonl", pipeline, on_failure="skip")
    assert "FrozenError: 7" in json.loads((tmp_path / "skipped.jsonl.errors").read_text())["message"]
    stopped = run_job(["a"], tmp_path / "stopped.jsonl", pipeline, on_failure="stop", environment="filesystem")
    assert await asyncio.gather(stopped, return_exceptions=True) == [FrozenError(7)]
