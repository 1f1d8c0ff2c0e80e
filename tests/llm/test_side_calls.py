"""`model.generate`, typed answers, and second conversations inside a row."""

from dataclasses import dataclass

import pytest
from pydantic import BaseModel

from streamflow import ChatSession, ConfigError, as_pipeline, get_model, run_job, run_loop, tool
from streamflow.llm.errors import InvalidAnswerError, LoopError, TruncatedError
from streamflow.llm.messages import UserMessage
from streamflow.testing import ScriptedModel, call
from tests.llm.support import add, roles, run


@dataclass
class Score:
    stars: int
    note: str = ""


class Verdict(BaseModel):
    good: bool


async def test_generate_takes_a_question_or_a_conversation():
    model = ScriptedModel(lambda _: "ok")
    earlier = [{"role": "system", "content": "old"}, UserMessage("a"), {"role": "assistant", "content": "b"}]
    first = await model.generate("c", messages=earlier, system="new")
    await model.generate([*first.messages, {"role": "user", "content": "d"}])
    await model.generate([{"type": "text", "text": "parts"}])
    assert [message.content for message in model.requests[1].messages] == ["new", "a", "b", "c", "ok", "d"]
    assert model.requests[2].messages[0].content[0].text == "parts"


async def test_parameters_are_keywords_or_a_dict_and_a_vendors_own_pass():
    model = ScriptedModel(lambda _: "ok")
    await model.generate("x", parameters={"temperature": 0, "max_token": 1}, max_tokens=9, mirostat=2)
    await model.generate("x", parameters={"seed": 1}, top_p=0.5, max_repairs=0)
    assert model.requests[0].parameters == {"temperature": 0, "max_token": 1, "max_tokens": 9, "mirostat": 2}
    assert model.requests[1].parameters == {"seed": 1, "top_p": 0.5}


@pytest.mark.parametrize(
    ("slip", "meant"),
    [
        ("max_token", "max_tokens"),
        ("max_new_tokens", "max_tokens"),
        ("temp", "temperature"),
        ("schema", "output_schema"),
        ("params", "parameters"),
        ("system_prompt", "system"),
    ],
)
async def test_a_misspelt_keyword_is_refused_before_any_request(slip, meant):
    with pytest.raises(ConfigError, match=f"did you mean '{meant}'"):
        await ScriptedModel([]).generate("x", **{slip: 1})


async def test_generate_runs_tools_repairs_the_answer_and_gives_the_users_type():
    model = ScriptedModel([call("add", a=2, b=3), '{"stars": "five"}', '{"stars": 5}'])
    reply = await get_model(model).generate("Rate it.", tools=[add], output_schema=Score)
    assert (reply.parsed, reply.output, reply.text) == (Score(5), {"stars": 5}, '{"stars": 5}')
    assert roles(reply.messages) == ["user", "assistant", "tool", "assistant", "user", "assistant"]
    assert reply.usage.completion_tokens == 5


async def test_a_structured_answer_that_stays_invalid_or_is_cut_off_raises():
    with pytest.raises(InvalidAnswerError):
        await ScriptedModel(["{}", "{}"]).generate("x", output_schema=Score, max_repairs=1)
    with pytest.raises(TruncatedError):
        await ScriptedModel(['{"stars": 5, "note": "a"}']).generate("x", output_schema=Score, max_tokens=2)
    with pytest.raises(ConfigError, match="needs approval"):
        await ScriptedModel([]).generate("x", tools=[tool(add.execute, approval="always")])


async def test_a_loop_and_a_chat_give_the_users_type_too():
    result, _ = await run(['{"good": true}'], output_schema=Verdict)
    chat = ChatSession(ScriptedModel(['{"stars": 1}', '{"stars": 2, "note": "a"}']), output_schema=Score)
    await chat.send("Rate it.")
    assert (result.parsed, chat.result.parsed) == (Verdict(good=True), Score(1))
    await chat.send("Again.", max_tokens=1)
    with pytest.raises(LoopError, match="ended with 'length'"):
        _ = chat.result.parsed
    with pytest.raises(LoopError, match="give an output_schema"):
        _ = (await ScriptedModel(["a"]).generate("x")).parsed


async def test_a_chat_inside_a_row_is_a_second_conversation_that_the_row_pays_for(tmp_path):
    customer = get_model(ScriptedModel(lambda _: "where is my order"), price=(0, 1_000_000))

    @as_pipeline("dialogue", get_model(ScriptedModel(lambda _: "shipped"), price=(0, 1_000_000)))
    async def dialogue(context):
        user = ChatSession(customer, "You are a customer.")
        answer = context.prompt
        for _ in range(2):
            answer = (await run_loop(context, turns=[await user.send(answer)])).answer

    record = await dialogue.run("Begin.")
    assert [message.content for message in record.messages] == ["where is my order", "shipped"] * 2
    assert record.metadata["usage"]["cost_usd"] == 10
    assert (await run_job(["a", "b"], tmp_path / "out.jsonl", dialogue)).usage.cost_usd == 20


async def test_a_tool_of_a_side_call_is_listed_under_its_row():
    @as_pipeline("sides", "mock:echo")
    async def sides(context):
        async def look() -> str:
            running = context.config.running_tools.oldest()
            return f"{running.name} {running.run_id == context.run_id}"

        return (await context.model.generate("a", tools=[look])).messages

    assert (await sides.run("x")).messages[2].content == "look True"
