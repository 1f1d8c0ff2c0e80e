import asyncio
from types import SimpleNamespace as Hook

import pytest
from msgspec.structs import replace

from streamflow import ProviderTool, ToolResult, run_loop, tool
from streamflow.errors import ConfigError
from streamflow.llm.errors import ContextOverflowError, UnsupportedToolError
from streamflow.llm.messages import AssistantMessage, Opaque, UserMessage
from streamflow.llm.model import ToolSpec
from streamflow.llm.state import Deferred, LoopState
from streamflow.providers.scripted import ScriptedModel, call
from tests.llm.support import Events, add, configure, context_for, raw_call, run


def payer(approval):
    paid = []
    return paid, tool(lambda amount: paid.append(amount), name="pay", approval=approval)


async def resume(paused, script, config, decisions=None):
    state = LoopState.from_json(paused.state.to_json())
    return await run_loop(context_for(script), config, state=state, decisions=decisions)


async def test_a_run_pauses_for_approval_and_resumes_from_json():
    (paid, pay), events = payer("always"), Events()
    config = configure(tools=[add, pay], hooks=[events])
    calls = first, yes, _, no = call("add", a=1), call("pay", amount=1), call("add", a=2), call("pay", amount=2)
    message = AssistantMessage(None, tool_calls=calls, opaque=Opaque("x", {"signature": "s"}))
    paused = await run_loop(context_for([message]), config, ["1", "2"])
    assert (paused.stop_reason, paused.pending, paid, config.needs_approver) == ("approval", (yes, no), [], True)
    assert [made.id for event in events.of("actions.requested") for made in event.calls] == [first.id]
    assert events[-1].calls == (yes, no)

    result = await resume(paused, ["a", "b"], config, {yes.id: True, no.id: False})
    assert (paid, result.answer, result.steps, result.state, result.messages[1]) == ([1], "b", 3, None, message)
    assert [m.tool_call_id for m in result.messages[2:6]] == [made.id for made in calls]
    assert "denied" in result.messages[5].content
    assert [event.status for event in events.of("action.result")] == ["completed"] * 3 + ["rejected"]
    assert [event.seq for event in events] == list(range(1, len(events) + 1))


@pytest.mark.parametrize("decisions", [None, {"c1": "no"}, {"c1": True, "other": True}])
async def test_wrong_decisions_are_refused_and_the_state_stays_usable(decisions):
    paid, pay = payer("always")
    config = configure(tools=[pay])
    paused = await run_loop(context_for([raw_call("pay", '{"amount": 1}')]), config)
    with pytest.raises(ConfigError):
        await run_loop(context_for([]), config, state=paused.state, decisions=decisions)
    saved = paused.state.to_json()
    await run_loop(context_for(["done"]), config, state=paused.state, decisions={"c1": True})
    assert (paid, paused.state.to_json()) == ([1], saved)


async def test_a_yes_does_not_cover_a_later_call_with_the_same_id():
    paid, pay = payer("always")
    config, made = configure(tools=[pay]), raw_call("pay", '{"amount": 1}')
    again = await resume(await run_loop(context_for([made]), config), [made], config, {"c1": True})
    assert (again.stop_reason, paid) == ("approval", [1])


@pytest.mark.parametrize(
    ("approval", "expected"), [("always", [1, 50, 2]), ("once", [1]), (lambda arguments: arguments["amount"] > 9, [50])]
)
async def test_an_approver_is_asked_as_the_tool_says(approval, expected):
    (paid, pay), asked = payer(approval), []

    def approver(context, made):
        asked.append(made.arguments["amount"])
        return True

    await run([*(call("pay", amount=n) for n in (1, 50, 2)), "done"], tools=[pay], approver=approver)
    assert (asked, paid) == (expected, [1, 50, 2])


async def test_only_a_true_approves():
    paid, pay = payer("always")

    async def approver(context, made):
        return ToolResult("too much", is_error=True)

    result, _ = await run([call("pay", amount=1), "done"], tools=[pay], approver=approver)
    with pytest.raises(ConfigError, match="must return True, False"):
        await run([call("pay", amount=1)], tools=[pay], approver=lambda *_: "no")
    assert (paid, result.messages[2].content) == ([], "too much")


async def test_memory_carries_an_approval_to_the_next_run():
    paid, pay = payer("once")
    config, made = configure(tools=[pay]), call("pay", amount=1)
    first = await resume(await run_loop(context_for([made]), config), ["done"], config, {made.id: True})
    await run_loop(context_for([made, "done"], messages=first.messages), config, ["again"], memory=first.memory)
    assert paid == [1, 1]


async def test_a_hook_cannot_run_a_call_that_has_missed_its_approval():
    seen = []
    hook = Hook(on_tool_call=lambda _, made: seen.append(made))
    result, _ = await run([call("pay", wrong=1), call("pay", amount=1)], tools=[payer("always")[1]], hooks=hook)
    assert (result.stop_reason, result.invalid_calls, seen) == ("approval", 1, [])


async def test_a_clients_calls_are_handed_back_after_the_others_have_run():
    config = configure(tools=[add], client_tools=[ToolSpec("locate", "", {})])
    theirs = call("locate")
    paused = await run_loop(context_for([[theirs, call("add", a=1)]]), config)
    assert (paused.stop_reason, paused.pending, paused.messages[-1].content) == ("tool_calls", (theirs,), "2")
    with pytest.raises(ConfigError, match="must be a ToolResult"):
        await resume(paused, [], config, {theirs.id: True})
    result = await resume(paused, ["done"], config, {theirs.id: ToolResult("Oslo")})
    assert [message.content for message in result.messages[2:]] == ["2", "Oslo", "done"]


@pytest.mark.parametrize("amend", [False, True])
async def test_deferring_every_request_changes_nothing(amend):
    search = ProviderTool({"type": "web_search"})
    script = [
        UnsupportedToolError("web_search"), raw_call("add", "?"), raw_call("add", '{"a": 1}'), "", "long " * 200,
        ContextOverflowError("too long"), "summary", "summary", "prose", "[]",
    ]  # fmt: skip

    async def whole_run(defer):
        fired, events, model, deferred = [], Events(), ScriptedModel(lambda request: answer(request)), []

        def prepare_step(context, request):
            fired.append("prepare_step")
            messages = (*request.messages, UserMessage(str(len(fired))))
            return replace(request, messages=messages, tools=request.tools[::-1], parameters={"seed": len(fired)})

        def answer(request):
            if defer and not deferred:
                deferred.append(request)
                raise Deferred
            assert not defer or deferred.pop() == request
            fired.append(request)
            return next(replies)

        replies = iter(script)
        names = ("before_run", "on_message", "on_tool_call", "on_tool_result")
        hook = Hook(**{name: lambda *_, name=name: fired.append(name) for name in names})
        hooks = [hook, events, *[Hook(prepare_step=prepare_step)] * amend]
        config = configure(
            tools=[add, search], hooks=hooks, compact=True, output_schema=list[int], parameters={"key": "k3y"}
        )
        result = await run_loop(context_for(model), config, ["1", "2"])
        while result.state:
            assert result.stop_reason == "deferred"
            assert "k3y" not in result.state.to_json()
            result = await resume(result, model, config)
        return result, fired, events

    straight, paused = await asyncio.gather(whole_run(False), whole_run(True))
    assert straight == paused
    assert (paused[0].output, paused[0].compactions) == ([], 1)


def test_a_state_of_another_version_is_refused():
    with pytest.raises(ConfigError, match="version"):
        LoopState.from_json('{"version": 2, "memory": {}}')
