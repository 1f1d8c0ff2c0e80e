import asyncio
import subprocess
import sys

import pytest
from msgspec import UNSET
from msgspec.structs import replace

from streamflow import ProviderTool, run_loop
from streamflow.errors import AbortedError, ConfigError
from streamflow.llm.errors import (
    EmptyAnswerError,
    FilteredError,
    InvalidToolCallError,
    LoopError,
    ProviderError,
    StepLimitError,
    ToolCallLimitError,
    TruncatedError,
    UnsupportedToolError,
)
from streamflow.llm.messages import AssistantMessage, SystemMessage, UserMessage
from streamflow.llm.model import Reply
from streamflow.llm.repairs import without_repairs
from streamflow.llm.usage import Usage
from streamflow.providers.scripted import call
from tests.llm.support import add, configure, context_for, roles, run


async def test_a_plain_turn_sends_the_prompt():
    result = await run_loop(context_for(["hello"]))
    assert result.messages == (UserMessage("hi"), AssistantMessage("hello"))
    assert (result.answer, result.stop_reason, result.steps, result.output) == ("hello", "stop", 1, UNSET)


async def test_follow_ups_share_the_transcript_and_sum_their_usage():
    replies = [Reply(AssistantMessage(text), usage=Usage(1, 2, 3)) for text in "ab"]
    result, requests = await run(replies, ["one", "two"], system="Be brief.")
    assert roles(result.messages) == ["system", "user", "assistant", "user", "assistant"]
    assert (result.answer, result.usage) == ("b", Usage(2, 4, 6))
    assert [request.will_continue for request in requests] == [True, False]


async def test_a_conversation_is_continued_and_keeps_its_own_system_prompt():
    context, config = context_for(["a", "b"], messages=[SystemMessage("own"), UserMessage("q")]), configure(system="x")
    await run_loop(context, config)
    await run_loop(context, config, ["more"])
    assert [message.content for message in context.messages] == ["own", "q", "a", "more", "b"]


async def test_the_context_gives_turns_config_and_a_seed_for_each_sample():
    context = context_for(["a", "b"])
    context.turns, context.config, context.sample = ("one", "two"), configure(parameters={"seed": 5}, max_tokens=9), 2
    result = await run_loop(context, parameters={"temperature": 0})
    assert (result.steps, context.turns) == (2, ())
    assert context.model.requests[1].parameters == {"seed": 7, "max_tokens": 9, "temperature": 0}
    assert context.config.parameters == {"seed": 5, "max_tokens": 9}


@pytest.mark.parametrize("last", [AssistantMessage("done"), AssistantMessage(None, tool_calls=(call("add", a=1),))])
async def test_a_conversation_that_cannot_go_on_is_refused_before_any_request(last):
    with pytest.raises(LoopError) as raised:
        await run_loop(context_for([], messages=[UserMessage("q"), last]), configure(tools=[add]))
    assert raised.value.code == "bad_conversation"


async def test_first_request_is_what_a_run_sends():
    config = configure(system="my secret", tools=[add], max_tokens=50, redact=lambda text: text.replace("secret", "x"))
    context = context_for(["a", "b"])
    await run_loop(context, config, ["one", "two"])
    expected, sent = config.first_request([], ["one", "two"]), context.model.requests[0]
    assert (list(expected.messages), expected.tools, expected.parameters) == (
        sent.messages,
        sent.tools,
        sent.parameters,
    )


@pytest.mark.parametrize(("limit", "error"), [("max_steps", StepLimitError), ("max_tool_calls", ToolCallLimitError)])
async def test_a_limit_fails_a_job_and_ends_a_chat_with_every_call_answered(limit, error):
    def forever(request):
        return AssistantMessage("working", tool_calls=(call("add", a=1),))

    with pytest.raises(error) as raised:
        await run(forever, tools=[add], **{limit: 2})
    assert raised.value.usage.total_tokens > 0
    result, _ = await run(forever, ["one", "two"], tools=[add], preset="chat", **{limit: 2})
    assert (result.stop_reason, result.answer, result.tool_calls) == (limit, "working", 2)
    assert roles(result.messages)[-2:] == ["assistant", "tool"]


async def test_follow_ups_share_the_step_limit():
    with pytest.raises(StepLimitError):
        await run(["a", "b", "c"], ["1", "2", "3"], max_steps=2)


@pytest.mark.parametrize("claimed", ["length", "tool_calls"])
async def test_no_call_of_a_cut_off_reply_runs_even_if_it_claims_to_be_whole(claimed):
    cut = Reply(AssistantMessage("so", tool_calls=(call("add", a=1),)), claimed, Usage(completion_tokens=8))
    with pytest.raises(TruncatedError):
        await run([cut], tools=[add], max_tokens=8)
    for lenience in ({"preset": "chat"}, {"allow_truncated": True}):
        result, _ = await run([cut], tools=[add], max_tokens=8, **lenience)
        assert (result.stop_reason, result.messages[-1]) == ("length", AssistantMessage("so"))


async def test_a_later_turn_does_not_hide_a_truncated_one():
    result, _ = await run([Reply(AssistantMessage("a"), "length"), "b"], ["1", "2"], allow_truncated=True)
    assert (result.stop_reason, result.answer) == ("length", "b")


async def test_a_reply_cut_off_before_any_answer_is_never_kept():
    with pytest.raises(TruncatedError):
        await run([Reply(AssistantMessage(None, thinking="hm"), "length")], allow_truncated=True)


@pytest.mark.parametrize("reason", ["content_filter", "refusal"])
async def test_a_filtered_reply_is_no_answer_in_a_job(reason):
    reply = Reply(AssistantMessage("I cannot"), reason)
    with pytest.raises(FilteredError) as raised:
        await run([reply])
    assert raised.value.code == reason == (await run([reply], preset="chat"))[0].stop_reason


async def test_an_empty_reply_is_asked_for_once_more():
    result, _ = await run([" \n", "ok"])
    assert (roles(result.messages), result.repairs) == (["user", "assistant"], 1)
    context = context_for([AssistantMessage(None, thinking="hm")] * 2)
    with pytest.raises(EmptyAnswerError, match="only reasoning"):
        await run_loop(context)
    assert context.messages[-1].thinking == "hm"


@pytest.mark.parametrize(
    "text",
    [
        '{"name": "add", "arguments": {"a": 1}}',
        '```json\n[{"type": "function", "function": {"name": "add", "parameters": {}}}]\n```',
        'Sure.\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>',
    ],
)
async def test_a_call_written_as_text_is_not_taken_for_an_answer(text):
    result, _ = await run([text, call("add", a=1), "2"], tools=[add])
    assert (result.answer, result.invalid_calls) == ("2", 1)
    with pytest.raises(InvalidToolCallError, match="written as text"):
        await run([text] * 3, tools=[add])


@pytest.mark.parametrize("text", ['{"name": "Ada", "arguments": []}', '{"name": "add"}', "Its name is add."])
async def test_an_answer_that_only_resembles_a_call_stands(text):
    assert (await run([text], tools=[add]))[0].answer == text


async def test_a_paused_reply_is_sent_back_and_provider_calls_are_kept():
    search = call("web_search", query="x")
    result, requests = await run([Reply(AssistantMessage("looking"), "pause", provider_calls=(search,)), "found"])
    assert (result.answer, result.provider_calls) == ("found", (search,))
    assert roles(requests[1].messages) == ["user", "assistant"]


async def test_an_unsupported_provider_tool_is_dropped_and_the_model_told():
    search, code = ProviderTool({"type": "web_search"}), ProviderTool({"type": "code_interpreter"})
    script = [UnsupportedToolError("web_search is not supported"), "a", "b"]
    result, requests = await run(script, ["1", "2"], tools=[search, code, add], system="Be brief.")
    assert [request.tools for request in requests[1:]] == [(code, add.spec)] * 2
    assert requests[1].messages[0].content.startswith("Be brief.\n\nThese tools are not available: web_search.")
    assert (result.steps, result.messages[0].content) == (2, "Be brief.")
    with pytest.raises(UnsupportedToolError):
        await run([UnsupportedToolError("no tools")] * 2, tools=[search, code])


async def test_a_provider_failure_is_an_error_in_a_chat_too():
    with pytest.raises(ProviderError):
        await run([ProviderError("boom")], preset="chat")


async def test_a_token_interrupts_a_tool():
    async def hang():
        context.token.cancel("enough")
        await asyncio.Event().wait()

    context, config = context_for([call("hang")]), configure(tools=[hang], preset="chat")
    with pytest.raises(AbortedError, match="enough"):
        await run_loop(context, config)
    assert config.running_tools.runs == 0


@pytest.mark.parametrize(
    "settings", [{"tools": [add, add]}, {"tools": add}, {"tools": ["add"]}, {"redact": "x"}, {"preset": "other"}]
)
def test_a_bad_config_is_refused(settings):
    with pytest.raises(ConfigError):
        configure(**settings)


def test_the_options_load_without_the_loop():
    code = "import sys, streamflow.llm.options; sys.exit('streamflow.llm.loop' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


async def test_the_default_limits_are_for_each_turn():
    def script(request):
        return "ok" if request.messages[-1].role == "tool" else [call("add", a=n) for n in range(4)]

    result, _ = await run(script, ["turn"] * 20, tools=[add])
    assert (result.steps, result.tool_calls) == (40, 80)
    context = context_for(lambda request: call("add", a=1) if len(request.messages) > 1 else "ok")
    with pytest.raises(StepLimitError):
        await run_loop(context, configure(tools=[add]), ["turn"] * 20)
    assert len(context.model.requests) == 1 + 16


async def test_more_turns_than_steps_fail_before_any_is_paid_for():
    with pytest.raises(StepLimitError, match="its 3 turns need more than 2 steps"):
        await run([], ["a", "b", "c"], max_steps=2)


async def test_a_token_stops_a_request_at_once_whatever_config_the_context_has():
    async def stuck(request):
        context.token.cancel()
        await asyncio.Event().wait()

    context = replace(context_for(stuck), config=configure())
    with pytest.raises(AbortedError):
        await run_loop(context)


def test_temperature_and_top_p_are_short_for_parameters():
    assert repr(configure(temperature=0, top_p=0.9).parameters) == repr({"temperature": 0, "top_p": 0.9})


async def test_a_record_can_be_had_without_its_repairs():
    valid = call("add", a=1)
    script = [call("add", a="x"), [call("nothing"), valid], '{"n": "two"}', '{"n": 2}']
    result, _ = await run(script, tools=[add], output_schema={"properties": {"n": {"type": "integer"}}})
    clean = without_repairs(result.messages)
    assert (len(result.messages), roles(clean)) == (9, ["user", "assistant", "tool", "assistant"])
    assert (clean[1].tool_calls, clean[2].content, clean[3].content) == ((valid,), "2", '{"n": 2}')
    written, _ = await run(['{"name": "add", "arguments": {}}', "2"], ["That is not valid: is it?"], tools=[add])
    assert [message.content for message in without_repairs(written.messages)] == ["That is not valid: is it?", "2"]
