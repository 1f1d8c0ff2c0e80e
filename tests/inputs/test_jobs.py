"""Whole jobs on the kinds of input that need more of a job than its prompts."""

import json

import pytest

from streamflow import ChatPipeline, run_job, tool
from streamflow.jobs.preview import preview_job
from streamflow.jobs.progress import RowsFailedError
from streamflow.llm.messages import AssistantMessage, FunctionCall, ToolCall
from streamflow.providers.scripted import last_prompt
from streamflow.testing import ScriptedModel
from tests.inputs.test_layouts import MESSAGES, WEATHER
from tests.jobs.support import Desk, read


def calling(name, arguments):
    return AssistantMessage(None, tool_calls=(ToolCall("c1", FunctionCall(name, arguments)),))


async def test_a_call_of_a_rows_own_tool_ends_the_row_and_the_pipelines_tool_runs(tmp_path):
    @tool
    def add(a: int) -> str:
        """Add one."""
        return str(a + 1)

    offered = {}

    def answer(request):
        if request.messages[-1].role == "tool":
            return "done"
        offered[last_prompt(request)] = [spec.name for spec in request.tools]
        return calling(*last_prompt(request).split(" ", 1))

    own = [WEATHER, {"name": "add", "parameters": {}}]
    rows = [{"prompt": text, "tools": own} for text in ('weather {"city": "Oslo"}', 'add {"a": 1}', "weather [1]")]
    with pytest.raises(RowsFailedError):
        await run_job([*rows, 'add {"a": 2}'], tmp_path / "out.jsonl", ChatPipeline(ScriptedModel(answer), tools=[add]))
    ended, ran, plain = read(tmp_path / "out.jsonl")
    assert (ended["messages"][-1]["tool_calls"][0]["function"]["name"], len(ended["messages"])) == ("weather", 2)
    assert (ended["metadata"]["stop_reason"], ended["metadata"]["tools"][1]["function"]) == ("tool_calls", WEATHER)
    assert [message["content"] for message in ran["messages"][2:]] == ["2", "done"]
    assert (offered['add {"a": 1}'], offered['add {"a": 2}']) == (["add", "weather"], ["add"])
    assert len(plain["metadata"]["tools"]) == 1
    assert "are no JSON object" in read(tmp_path / "out.jsonl.errors")[0]["message"]


async def test_a_rows_parameters_go_over_the_jobs_and_are_estimated(tmp_path):
    pipeline = ChatPipeline(ScriptedModel(lambda request: json.dumps(dict(request.parameters))), max_tokens=9, top_p=1)
    rows = [{"prompt": "a", "own": {"max_completion_tokens": 5, "seed": 3}}, {"prompt": "b", "own": None}]
    arguments, options = (rows, tmp_path / "out.jsonl", pipeline), {"parameters_field": "own", "samples": 2}
    assert (await preview_job(*arguments, **options)).completion_tokens == 2 * (5 + 9)
    await run_job(*arguments, **options)
    records = read(tmp_path / "out.jsonl")
    sent = [json.loads(record["messages"][-1]["content"]) for record in records]
    assert sent == [record["metadata"]["parameters"] for record in records]
    assert sent[1:3] == [{"top_p": 1, "max_completion_tokens": 5, "seed": 4}, {"max_tokens": 9, "top_p": 1}]


@pytest.mark.parametrize(("which", "bought"), [("last", ["Why?"]), ("all", ["Hi", "Why?"])])
async def test_a_regenerated_conversation_holds_no_answer_that_was_replaced(tmp_path, which, bought):
    desk = Desk(tmp_path)
    await desk.run([{"prompt": "Hi", "messages": MESSAGES}], regenerate=which)
    said = [message["content"] for message in desk.rows[0]["messages"]]
    assert said == ["Be brief.", "Hi", "Hello" if which == "last" else "Hi#1", "Why?", f"Why?#{len(bought)}"]
    assert desk.bought == bought


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
async def test_an_integer_past_64_bits_is_passed_on(tmp_path, name):
    (source := tmp_path / "in.jsonl").write_text(f'{{"prompt": "a", "id": {10**30}}}\n')
    await run_job(source, tmp_path / name, ChatPipeline("mock:demo"))
    assert str(10**30) in (tmp_path / name).read_text()
