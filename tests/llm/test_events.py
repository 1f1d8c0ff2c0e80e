import asyncio
from types import SimpleNamespace as Hook
from typing import get_args

import msgspec
import pytest

from streamflow import ToolResult, run_loop, tool
from streamflow.errors import AbortedError
from streamflow.llm.errors import ProviderError
from streamflow.llm.events import Event
from streamflow.llm.messages import AssistantMessage
from streamflow.llm.model import Listener, Reply
from streamflow.llm.stream import EventStream
from streamflow.providers.scripted import call
from tests.llm.support import Events, add, configure, context_for, run


async def test_streamed_and_plain_runs_differ_only_in_deltas():
    script = [call("add", a=1), AssistantMessage("it is 2", thinking="easy")]
    plain, streamed = Events(), Events()
    await run(script, tools=[add], hooks=[plain])
    await run(script, tools=[add], hooks=[streamed], stream=True)
    assert [(event.type, event.turn, event.step) for event in plain] == [
        ("turn.started", 1, 0), ("step.started", 1, 1), ("actions.requested", 1, 1), ("action.result", 1, 1),
        ("step.completed", 1, 1), ("step.started", 1, 2), ("step.completed", 1, 2), ("turn.ended", 1, 2),
    ]  # fmt: skip
    assert [kind for kind in streamed.types if "delta" not in kind] == plain.types
    assert [event.text for event in streamed if "delta" in event.type] == ["easy", "it", " is", " 2"]
    assert [event.usage.completion_tokens for event in plain.of("step.completed")] == [1, 4]
    assert msgspec.json.decode(msgspec.json.encode(list(streamed)), type=list[Event]) == streamed


async def test_a_retried_step_starts_once_and_a_listener_hears_it_too():
    heard, events = [], Events()

    async def complete(request, listen):
        listen.chunk(0, "void", "")
        listen.retried(ProviderError("reset"), 0.5)
        return Reply(AssistantMessage("ok"))

    listener = Listener()
    listener.retried = lambda error, delay: heard.append(delay)
    await run_loop(context_for(Hook(complete=complete)), configure(hooks=[events]), listen=listener)
    assert events.types[1:-1] == ["step.started", "text.delta", "step.retried", "step.completed"]
    assert heard == [events[3].delay] == [0.5]


async def test_invalid_and_hidden_calls_stay_out_of_the_action_events():
    events, hidden = Events(), tool(lambda: "x", name="note", hidden=True)
    stand_in = Hook(on_tool_call=lambda _, made: ToolResult("no", is_error=True) if made.name == "mocked" else None)
    calls = [call("note"), call("add"), call("add", a=1), call("mocked")]
    await run([calls, "done"], tools=[add, hidden], hooks=[events, stand_in])
    assert [made.id for event in events.of("actions.requested") for made in event.calls] == [c.id for c in calls[2:]]
    assert [(e.name, e.status) for e in events.of("action.result")] == [("add", "completed"), ("mocked", "failed")]
    assert [event.call for event in events.of("call.invalid")] == [calls[1]]


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("error", [KeyError, AbortedError])
async def test_every_requested_call_gets_one_result_when_the_run_fails(parallel, error):
    async def stop():
        if error is KeyError:
            raise KeyError
        context.token.cancel()
        await asyncio.Event().wait()

    events, calls = Events(), [call("add", a=1), call("stop"), call("add", a=2)]
    context = context_for([calls])
    with pytest.raises(error):
        await run_loop(context, configure(tools=[add, stop], hooks=[events], parallel_tools=parallel))
    assert [event.call_id for event in events.of("action.result")] == [made.id for made in calls]
    assert events.types[-2:] == ["step.failed", "turn.ended"]


async def test_calls_past_the_limit_are_rejected_in_a_chat():
    events = Events()
    await run([call("add", a=1)], tools=[add], hooks=[events], max_tool_calls=0, preset="chat")
    assert events.types[2:] == ["actions.requested", "action.result", "step.completed", "turn.ended"]
    assert (events[3].status, events[-1].stop_reason) == ("rejected", "max_tool_calls")


async def test_the_iterator_ends_with_the_result():
    async with EventStream(context_for(["a b"]), configure(stream=True)) as events:
        text = [event.text async for event in events if event.type == "text.delta"]
    assert (text, (await events.result()).answer) == (["a", " b"], "a b")


async def test_a_stream_that_dies_raises_after_its_last_event():
    async def complete(request, listen):
        listen.chunk(0, "half", "")
        raise ProviderError("cut")

    seen = []
    async with EventStream(context_for(Hook(complete=complete)), configure()) as events:
        with pytest.raises(ProviderError):
            async for event in events:
                seen.append(event.type)
    assert seen[2:] == ["text.delta", "step.failed", "turn.ended"]


async def test_deltas_arrive_during_the_call_and_leaving_cancels_it():
    async def complete(request, listen):
        listen.chunk(0, "first", "")
        await asyncio.Event().wait()

    async with EventStream(context_for(Hook(complete=complete)), configure()) as events:
        async for event in events:
            if event.type == "text.delta":
                break
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_deltas_are_joined_for_a_reader_that_falls_far_behind():
    events, text = Events(), " ".join(["word"] * 5000)
    await run([text], hooks=[events], stream=True)
    assert "".join(event.text for event in events.of("text.delta")) == text
    assert [event.seq for event in events] == list(range(1, len(events) + 1))
    assert len(events) < 300


def test_the_iterator_must_be_opened():
    with pytest.raises(TypeError, match="async with"):
        anext(EventStream(context_for([]), configure())).send(None)


async def waiting_for_ever():
    await asyncio.Event().wait()


async def cancelled_in_a_tool(*hooks):
    inside = asyncio.Event()

    async def slow():
        inside.set()
        await waiting_for_ever()

    context = context_for([[call("slow"), call("add", a=1)]])
    task = asyncio.create_task(run_loop(context, configure(tools=[slow, add], hooks=list(hooks))))
    await inside.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_a_run_whose_task_is_cancelled_closes_its_calls_its_step_and_its_turn():
    events, errors = Events(), []
    await cancelled_in_a_tool(events, Hook(on_error=lambda _, error: errors.append(error)))
    assert events.types[3:] == ["action.result", "action.result", "step.failed", "turn.ended"]
    assert (events[-2].code, events[-1].stop_reason, errors) == ("cancelled", "error", [])


@pytest.mark.parametrize("trouble", [waiting_for_ever, lambda: 1 / 0])
async def test_a_listener_cannot_hold_up_or_replace_a_cancellation(trouble, monkeypatch):
    monkeypatch.setattr("streamflow.llm.loop._PARTING_SECONDS", 0.01)
    await cancelled_in_a_tool(Hook(on_event=lambda _, event: trouble() if event.type == "step.failed" else None))


async def test_leaving_the_iterator_closes_the_step_for_other_listeners_and_its_result_is_an_error():
    heard = Events()
    model = Hook(complete=lambda *_: waiting_for_ever())
    async with EventStream(context_for(model), configure(hooks=[heard])) as events:
        await anext(events), await anext(events)
    assert heard.types[-2:] == ["step.failed", "turn.ended"]
    with pytest.raises(AbortedError):
        await events.result()


@pytest.mark.parametrize("kind", get_args(Event))
def test_an_events_type_is_the_one_in_its_json(kind):
    assert kind.type == kind.__struct_config__.tag
