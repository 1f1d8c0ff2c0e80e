"""ChatSession: its history, limits, failures, pauses and files."""

import asyncio
import json
import subprocess
import sys

import pytest

from streamflow import AbortedError, CancelToken, ChatSession, ConfigError, ProviderError, Tool, get_model, tool
from streamflow.chat import ApprovalNeededError
from streamflow.llm.messages import text_of
from streamflow.testing import MockProvider, ScriptedModel, call
from tests.llm.support import Events


def said(chat):
    return [(message.role, message.content) for message in chat.history]


def paying(paid):
    @tool(approval="always")
    async def pay(amount: int) -> str:
        paid.append(amount)
        return "paid"

    return pay


async def paused(model, paid):
    chat = ChatSession(model, tools=[paying(paid)])
    with pytest.raises(ApprovalNeededError, match="pay"):
        await chat.send("Pay 5.")
    return chat


async def test_each_message_is_sent_with_those_before_it():
    async with MockProvider(log=True) as provider:
        model = get_model("m", base_url=provider.url)
        async with ChatSession(model, "Be brief.", messages=[{"role": "user", "content": "a"}]) as chat:
            chat.append({"role": "assistant", "content": "b"})
            before = chat.history
            assert await chat.send("c", parameters={"temperature": 0}) == "You said: c"
            await chat.send("d")
    first, second = (entry.body for entry in provider.log)
    assert [m["content"] for m in second["messages"]] == ["Be brief.", "a", "b", "c", "You said: c", "d"]
    assert (first["temperature"], "temperature" in second) == (0, False)
    assert (len(before), len(chat.history), chat.usage.completion_tokens) == (3, 7, 6)


async def test_a_send_has_ten_steps_unless_it_is_given_its_own():
    chat = ChatSession(ScriptedModel(lambda _: call("again")), tools=[Tool("again", "", {}, lambda _: "more")])
    await chat.send("go", max_steps=2)
    assert (chat.result.steps, chat.result.stop_reason) == (2, "max_steps")
    await chat.send("go on")
    assert chat.result.steps == 10


async def test_execute_tool_runs_the_valid_calls_of_tools_that_are_only_schemas():
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    good = call("double", n=4)
    model = ScriptedModel([call("double", n="x"), good, "8", call("double", n=1), "failed"])
    seen = []

    def execute(name, arguments, call_id):
        seen.append((name, arguments, call_id))
        return {"value": 2 * arguments["n"]}

    async def broken(name, arguments, call_id):
        raise KeyError("gone")

    chat = ChatSession(model, tools=[{"name": "double", "description": "Twice n.", "parameters": schema}])
    with pytest.raises(ConfigError, match="pass execute_tool"):
        await chat.send("Double 4.")
    assert await chat.send("Double 4.", execute_tool=execute) == "8"
    assert (seen, chat.history[-2].content) == ([("double", {"n": 4}, good.id)], '{"value":8}')
    await chat.send("Again.", execute_tool=broken)
    assert chat.history[-2].is_error


async def test_a_failure_before_any_reply_leaves_the_history_as_it_was():
    chat = ChatSession(ScriptedModel([ProviderError("down"), "hello"]))
    with pytest.raises(ProviderError):
        await chat.send("hi")
    await chat.send("hi")
    assert said(chat) == [("user", "hi"), ("assistant", "hello")]


async def test_a_cancelled_send_keeps_what_was_done_and_the_chat_goes_on():
    token = CancelToken()

    @tool
    async def work(stop: bool) -> str:
        if stop:
            token.cancel()
            await asyncio.Event().wait()
        return "done"

    chat = ChatSession(ScriptedModel([[call("work", stop=False), call("work", stop=True)], "ok"]), tools=[work])
    with pytest.raises(AbortedError):
        await chat.send("work", token=token)
    assert chat.history[-2].content == "done"
    assert chat.history[-1].is_error and "interrupted" in chat.history[-1].content
    assert await chat.send("and now?") == "ok"


async def test_a_stream_gives_events_that_count_on_across_sends():
    chat = ChatSession("mock:echo")
    events = []
    for text in ("one", "two"):
        async with chat.stream(text) as stream:
            events += [event async for event in stream]
    assert "".join(e.text for e in events if e.type == "text.delta" and e.turn == 2) == "You said: two"
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert (chat.result.answer, len(chat.history)) == ("You said: two", 4)


async def test_leaving_a_stream_stops_its_run_and_a_busy_chat_refuses_more():
    ran = []
    chat = ChatSession("mock:echo", tools=[Tool("act", "", {}, ran.append)])
    async with chat.stream("go") as stream:
        async for event in stream:
            with pytest.raises(ConfigError, match="still answering"):
                await chat.send("more")
            if event.type == "actions.requested":
                break
    assert (ran, chat.result, chat.history[-1].is_error) == ([], None, True)
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_leaving_a_stream_at_the_question_keeps_the_pause():
    paid = []
    chat = ChatSession(ScriptedModel([call("pay", amount=5), "Not paid."]), tools=[paying(paid)])
    async with chat.stream("Pay 5.") as stream:
        async for event in stream:
            if event.type == "input.requested":
                break
    async with chat.stream(decisions={chat.pending[0].id: False}) as stream:
        assert (await stream.result()).answer == "Not paid."
    assert (paid, chat.pending, "denied" in chat.history[-2].content) == ([], (), True)


async def test_a_paused_chat_is_resumed_by_another_process(tmp_path):
    chat = await paused(ScriptedModel([call("pay", amount=5)]), [])
    await chat.save(tmp_path / "chat.json")
    program = """
import asyncio
from streamflow import tool
from streamflow import ChatSession

@tool(approval="always")
def pay(amount: int) -> str:
    print("paying", amount)
    return "paid"

async def main():
    chat = await ChatSession.load("chat.json", "mock:echo", tools=[pay])
    print(await chat.resume({call.id: True for call in chat.pending}))
    await chat.save("chat.json")

asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "paying 5\nYou said: Pay 5. | pay said: paid\n", done.stderr
    later = await ChatSession.load(tmp_path / "chat.json", "mock:echo")
    assert (later.pending, [role for role, _ in said(later)]) == ((), ["user", "assistant", "tool", "assistant"])


async def test_a_pause_outlasts_mistakes_but_an_approved_call_never_runs_twice():
    paid = []
    chat = await paused(ScriptedModel([call("pay", amount=5), ProviderError("down"), "It is paid."]), paid)
    decisions = {chat.pending[0].id: True}
    with pytest.raises(ConfigError, match="waits for approval"):
        await chat.send("hello?")
    with pytest.raises(ConfigError, match="exactly the calls"):
        await chat.resume({"other": True})
    with pytest.raises(ProviderError):
        await chat.resume(decisions)
    with pytest.raises(ConfigError, match="no pending"):
        await chat.resume({"other": True})
    assert (await chat.resume(decisions), paid) == ("It is paid.", [5])
    assert [role for role, _ in said(chat)] == ["user", "assistant", "tool", "assistant"]
    with pytest.raises(ConfigError, match="no pending"):
        await chat.resume(decisions)


async def test_compaction_is_on_and_saved_and_the_history_stays_whole():
    model = ScriptedModel(lambda request: "summary" if "replace it" in request.messages[0].content else "ok")
    chat = ChatSession(get_model(model, context_window=400), redact=lambda text: text.replace("Ada", "X"))
    for _ in range(5):
        await chat.send("Ada " + "word " * 80)
    chat = ChatSession.from_json(chat.to_json(), model)
    assert not any("Ada" in message.content for request in model.requests for message in request.messages)
    await chat.send("last")
    assert model.requests[-1].messages[0].content.endswith("summary")
    assert (len(chat.history), chat.history[0].content[:3]) == (12, "Ada")


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"version": 2}, "version 2"), ({"format": "other"}, "not a saved chat"), ({"messages": [1]}, "not a saved chat")],
)
def test_a_file_of_another_kind_is_refused(change, reason):
    saved = json.loads(ChatSession("mock:echo").to_json())
    with pytest.raises(ConfigError, match=reason):
        ChatSession.from_json(json.dumps(saved | change), "mock:echo")


async def test_bad_arguments_are_refused():
    chat = ChatSession("mock:echo")
    for text, options, reason in (
        (" ", {}, "empty"),
        (5, {}, "content"),
        ("x", {"max_step": 1}, "did you mean 'max_steps'"),
        ("x", {"max_steps": 0}, "max_steps"),
    ):
        with pytest.raises(ConfigError, match=reason):
            await chat.send(text, **options)
    assert chat.history == ()


async def test_leaving_a_stream_at_its_last_event_keeps_the_result():
    chat = ChatSession("mock:echo")
    async with chat.stream("hi") as events:
        async for event in events:
            if event.type == "turn.ended":
                break
    assert (chat.result.answer, chat.usage.completion_tokens) == ("You said: hi", 3)


async def test_a_chat_with_broken_unicode_can_be_saved():
    name = b"caf\xe9".decode(errors="surrogateescape")
    chat = ChatSession(ScriptedModel(["ok"]), name, messages=[{"role": "user", "content": name}])
    chat.append({"role": "assistant", "content": name})
    await chat.send([{"type": "text", "text": name}])
    loaded = ChatSession.from_json(chat.to_json(), "mock:echo")
    assert [text_of(message.content) for message in loaded.history] == ["caf\ufffd"] * 4 + ["ok"]


async def test_a_resumed_send_that_fails_still_remembers_its_approval_and_its_events():
    once = tool(paying([]).execute, approval="once")
    model = ScriptedModel([call("pay", amount=1), ProviderError("down"), call("pay", amount=2), "ok"])
    chat = ChatSession(model, tools=[once], hooks=[events := Events()])
    with pytest.raises(ApprovalNeededError):
        await chat.send("Pay.")
    with pytest.raises(ProviderError):
        await chat.resume({chat.pending[0].id: True})
    assert await chat.send("Again.") == "ok"
    assert [event.seq for event in events] == list(range(1, len(events) + 1))


async def test_a_failed_send_keeps_its_tool_call_even_if_a_hook_has_trimmed_the_history():
    class Recent:
        def before_run(self, context):
            del context.messages[:-2]

    model = ScriptedModel(["a", "b", call("ping"), ProviderError("down")])
    chat = ChatSession(model, tools=[Tool("ping", "", {}, lambda _: "pong")], hooks=Recent())
    await chat.send("1")
    await chat.send("2")
    with pytest.raises(ProviderError):
        await chat.send("3")
    assert said(chat)[-1] == ("tool", "pong")


async def test_a_step_that_failed_after_its_tools_ran_is_tried_again_even_from_a_saved_chat():
    ran = []
    model = ScriptedModel([call("act"), ProviderError("down"), "done"])
    chat = ChatSession(model, tools=[Tool("act", "", {}, ran.append)])
    with pytest.raises(ConfigError, match="no failed step"):
        await chat.resume()
    with pytest.raises(ProviderError):
        await chat.send("go")
    chat = ChatSession.from_json(chat.to_json(), model, tools=[Tool("act", "", {}, ran.append)])
    assert (await chat.resume(), len(ran), len(chat.history)) == ("done", 1, 4)


async def test_messages_are_taken_in_openais_form():
    asked = {"id": "c1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    chat = ChatSession(
        "mock:echo",
        messages=[
            {"role": "developer", "content": [{"type": "text", "text": "Be brief."}]},
            {"role": "user", "content": "a", "name": None},
            {"role": "assistant", "tool_calls": [asked, asked | {"id": "c2"}], "refusal": None},
            {"role": "tool", "tool_call_id": "c1", "content": "one"},
        ],
    )
    chat.append({"role": "tool", "tool_call_id": "c2", "content": [{"type": "text", "text": "two"}]})
    chat.append({"role": "assistant", "content": "b", "tool_calls": None})
    assert said(chat)[0] == ("system", "Be brief.")
    assert [(each.name, each.content) for each in chat.history[3:5]] == [("look", "one"), ("look", "two")]
    with pytest.raises(ConfigError, match="'c9', which no earlier message has called"):
        chat.append({"role": "tool", "tool_call_id": "c9", "content": ""})


async def test_a_system_prompt_given_to_a_saved_chat_replaces_the_saved_one():
    model = ScriptedModel(lambda _: "ok")
    chat = ChatSession(model, "OLD")
    await chat.send("hi")
    for settings, system in ({}, "OLD"), ({"system": "NEW"}, "NEW"):
        await ChatSession.from_json(chat.to_json(), model, **settings).send("again")
        assert [message.content for message in model.requests[-1].messages] == [system, "hi", "ok", "again"]


@pytest.mark.parametrize("stop", ["leaving", "the token", "a cancelled task"])
@pytest.mark.parametrize("kept", ["one two", "one two three"])
async def test_a_stopped_stream_keeps_the_question_and_the_text_that_was_read(stop, kept):
    chat, token = ChatSession(ScriptedModel(["one two three", "next"])), CancelToken()

    async def read():
        async with chat.stream("count", token=token) as events:
            async for event in events:
                if event.type == "text.delta" and kept.endswith(event.text):
                    if stop == "leaving":
                        break
                    token.cancel() if stop == "the token" else asyncio.current_task().cancel()

    await asyncio.gather(read(), return_exceptions=True)
    assert [role for role, _ in said(chat)] == ["user", "assistant"]
    assert chat.history[1].content.startswith(kept)
    assert await chat.send("go on") == "next"


async def test_a_stream_that_the_provider_breaks_off_can_be_sent_again():
    class Breaks:
        async def complete(self, request, listen=None):
            listen.chunk(0, "half", "")
            raise ProviderError("down")

    chat = ChatSession(Breaks())
    with pytest.raises(ProviderError):
        async with chat.stream("hi") as events:
            await events.result()
    assert chat.history == ()
