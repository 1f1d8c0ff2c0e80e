import pytest

from streamflow import run_loop
from streamflow.llm.errors import ContextOverflowError, EmptyAnswerError, TruncatedError
from streamflow.llm.messages import AssistantMessage, SystemMessage, UserMessage
from streamflow.llm.model import Reply
from streamflow.llm.request import estimate_request
from streamflow.llm.state import Memory
from streamflow.llm.usage import Usage
from streamflow.providers.scripted import ScriptedModel, call
from tests.llm.support import Events, configure, context_for, roles

WINDOW = 1000


def read():
    return "secret page " * 40


def is_summary(request):
    return "Open work" in request.messages[0].content


def small_model(answers, *, window=WINDOW, summary="the gist"):
    answers = iter(answers)

    def answer(request):
        if estimate_request(request) > WINDOW:
            return ContextOverflowError("too long")
        return summary if is_summary(request) else next(answers)

    model = ScriptedModel(answer)
    model.context_window = window
    return model


def history(turns):
    pairs = ((UserMessage(f"question {n}"), AssistantMessage("x" * 400)) for n in range(turns))
    return [SystemMessage("rules"), *(message for pair in pairs for message in pair)]


@pytest.mark.parametrize("window", [WINDOW, None])
async def test_a_long_run_is_summarised_but_its_transcript_stays_whole(window):
    model = small_model([*([call("read"), call("read")] for _ in range(10)), "done"], window=window)
    events = Events()
    config = configure(system="rules", tools=[read], compact=True, hooks=[events])
    result = await run_loop(context_for(model), config)
    assert (len(result.messages), result.steps, len(events.of("step.started"))) == (33, 11, 11)
    assert result.compactions == len(events.of("compaction.completed")) > 1
    assert bool(events.of("step.retried")) == (window is None)
    assert result.usage.total_tokens > sum(event.usage.total_tokens for event in events.of("step.completed"))
    for request in (request for request in model.requests if not is_summary(request)):
        made = [made.id for message in request.messages for made in getattr(message, "tool_calls", ())]
        assert made == [message.tool_call_id for message in request.messages if message.role == "tool"]
        assert request.messages[0].content == "rules"
    assert "the gist" in model.requests[-1].messages[1].content


@pytest.mark.parametrize("window", [WINDOW, None])
async def test_a_history_of_many_windows_is_summarised_in_parts_and_only_once(window):
    model, config = small_model(["a", "b"], window=window), configure(compact=True)
    context = context_for(model, messages=history(50))
    first = await run_loop(context, config, ["next"])
    shown = "".join(r.messages[-1].content for r in model.requests if is_summary(r) and estimate_request(r) <= WINDOW)
    shown += "".join(message.content for message in model.requests[-1].messages)
    assert all(f"question {n}" in shown for n in range(50))
    assert roles(model.requests[-1].messages)[:4] == ["system", "user", "assistant", "user"]
    assert (await run_loop(context, config, ["more"], memory=first.memory)).compactions == 0


async def test_the_providers_count_corrects_the_estimate():
    model = small_model([Reply(AssistantMessage("a"), usage=Usage(prompt_tokens=950)), "b"])
    result = await run_loop(context_for(model, messages=history(3)), configure(compact=True), ["1", "2"])
    assert result.compactions == 1


async def test_an_overflow_stands_without_compaction_or_with_nothing_to_summarise():
    with pytest.raises(ContextOverflowError):
        await run_loop(context_for(small_model([]), messages=history(20)), configure(), ["next"])
    with pytest.raises(ContextOverflowError):
        await run_loop(context_for(small_model([]), prompt="x" * 9000), configure(compact=True))


async def test_an_empty_summary_does_not_replace_the_conversation():
    with pytest.raises(EmptyAnswerError):
        await run_loop(
            context_for(small_model([], summary=""), messages=history(20)), configure(compact=True), ["next"]
        )


async def test_what_is_summarised_and_the_summary_are_redacted():
    model = small_model([*(call("read") for _ in range(10)), "done"], summary="a secret")
    config = configure(tools=[read], compact=True, redact=lambda text: text.replace("secret", "######"))
    assert (await run_loop(context_for(model), config)).compactions
    assert "secret" not in repr(model.requests)


async def test_a_summary_is_routed_like_any_request_but_not_shaped_like_an_answer():
    private = {"store": False, "provider": {"zdr": True}}
    context = context_for(small_model(["ok"]), messages=history(10))
    config = configure(compact=True, max_tokens=5, parameters={"store": False, "stop": ["\n"]})
    await run_loop(context, config, ["next"], parameters={"provider": {"zdr": True}, "tool_choice": "none"})
    assert next(filter(is_summary, context.model.requests)).parameters == private


async def test_a_summary_is_dropped_when_a_hook_changes_the_messages_that_it_stands_for():
    class Recent:
        def before_run(self, context):
            del context.messages[1:-2]

    context = context_for(small_model(["one", "two"]), messages=history(10))
    first = await run_loop(context, configure(compact=True), ["first"])
    await run_loop(context, configure(compact=True, hooks=Recent()), ["second"], memory=first.memory)
    assert [message.content for message in context.model.requests[-1].messages] == ["rules", "first", "one", "second"]


@pytest.mark.parametrize("ending", ["length", "incomplete"])
async def test_a_summary_that_is_cut_off_is_asked_for_again_and_never_used(ending):
    cut = Reply(AssistantMessage("Goal: to"), ending)
    model = ScriptedModel(lambda request: "whole" if "cut off" in request.messages[0].content else cut)
    model.context_window = WINDOW
    result = await run_loop(context_for(model, messages=history(10)), configure(compact=True, preset="chat"), ["next"])
    assert result.memory.summary == "whole"
    assert "Goal: to" not in repr(model.requests)

    model, memory = small_model([], summary=cut), Memory()
    with pytest.raises(TruncatedError, match="summary"):
        await run_loop(context_for(model, messages=history(10)), configure(compact=True), ["next"], memory=memory)
    assert (memory.summary, memory.summarised, len(model.requests)) == (None, 0, 3)


@pytest.mark.parametrize("window", [WINDOW, None])
@pytest.mark.parametrize("word", ["word", "语言"])
async def test_all_of_a_message_longer_than_the_window_is_summarised(window, word):
    long = " ".join(f"{word}{n} secret" for n in range(2000))
    model = small_model(["ok"], window=window)
    context = context_for(model, messages=[*history(1), UserMessage(long), AssistantMessage("read")])
    await run_loop(context, configure(compact=True, redact=lambda text: text.replace("secret", "#")), ["next"])
    parts = [r.messages[-1].content for r in model.requests if is_summary(r) and estimate_request(r) <= WINDOW]
    assert long.replace("secret", "#") in "".join(part.rpartition("the gist\n\n")[2] for part in parts)
