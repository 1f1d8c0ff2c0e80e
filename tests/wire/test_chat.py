import json

import msgspec
import pytest

from streamflow.errors import ConfigError, Disposition
from streamflow.llm.messages import (
    AssistantMessage,
    FunctionCall,
    ImagePart,
    ImageURL,
    Message,
    Opaque,
    SystemMessage,
    TextPart,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from streamflow.llm.model import ProviderTool, Request, ToolSpec
from streamflow.providers.factory import VENDORS
from streamflow.wire.chat import ChatCodec
from streamflow.wire.dialect import Dialect
from tests.wire.frames import ASK, DONE, NO_ARGUMENTS, calls_of, completion, delta, failure, sent, sse, streamed

CODEC = ChatCodec("m")
HISTORY = [
    AssistantMessage(None, "hm", (ToolCall("call:1", FunctionCall("f", '{"a":')),)),
    ToolMessage("call:1", "f", "bad JSON", is_error=True),
]


def vendor(name):
    return ChatCodec("m", VENDORS[name].dialect)


def call(name=None, arguments=None, **fields):
    return {"function": {"name": name, "arguments": arguments}, **fields}


def test_a_whole_request():
    picture = UserMessage((TextPart("what?"), ImagePart(ImageURL("https://example.com/a.png"))))
    tools = (ToolSpec("f", "Does.", NO_ARGUMENTS), ProviderTool({"type": "browser_search"}))
    request = Request([SystemMessage("s"), picture, *HISTORY], tools, parameters={"top_p": 1}, stream=True)
    assert sent(CODEC, request) == {
        "model": "m",
        "messages": [
            {"role": "system", "content": "s"},
            {
                "role": "user",
                "content": [
                    {"type": "text", "text": "what?"},
                    {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}},
                ],
            },
            {"role": "assistant", "content": None, "tool_calls": [call("f", "{}", id="call:1", type="function")]},
            {"role": "tool", "tool_call_id": "call:1", "content": "bad JSON"},
        ],
        "tools": [
            {"type": "function", "function": {"name": "f", "description": "Does.", "parameters": NO_ARGUMENTS}},
            {"type": "browser_search"},
        ],
        "stream": True,
        "stream_options": {"include_usage": True},
        "top_p": 1,
    }


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("openai", {"max_completion_tokens": 9, "reasoning_effort": "low"}),
        ("ollama", {"max_tokens": 9, "reasoning_effort": "low"}),
        ("openrouter", {"max_tokens": 9, "reasoning": {"effort": "low"}}),
    ],
)
def test_the_cap_and_the_effort_are_spelt_for_the_vendor(name, spelling):
    parameters = {"max_tokens": 9, "reasoning_effort": "low"}
    assert sent(vendor(name), Request([], parameters=parameters)) == {"model": "m", "messages": [], **spelling}
    assert parameters == {"max_tokens": 9, "reasoning_effort": "low"}


def test_history_from_elsewhere_is_made_acceptable():
    body = sent(vendor("mistral"), Request(HISTORY, stream=True))
    ident = body["messages"][0]["tool_calls"][0]["id"]
    assert (len(ident), ident.isalnum(), body["messages"][1]["tool_call_id"]) == (9, True, ident)
    assert "stream_options" not in body
    assert sent(vendor("deepseek"), Request(HISTORY))["messages"][0]["reasoning_content"] == "hm"
    assert "skip_thought_signature" in str(sent(vendor("gemini"), Request(HISTORY)))


def test_what_cannot_be_encoded_is_named():
    error = failure(CODEC.encode, Request([UserMessage("\ud83d")]))
    assert ("lone surrogate" in str(error), error.disposition) == (True, Disposition.FAIL_ROW)
    with pytest.raises(ConfigError, match="JSON"):
        CODEC.encode(Request([], parameters={"stop": object()}))


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
def test_reasoning_is_kept_and_goes_back_under_its_own_key(key):
    for reply in (CODEC.decode(completion(**{key: "hm"}), ASK), streamed(CODEC, sse(delta("stop", **{key: "hm"})))):
        assert (reply.message.content, reply.message.thinking) == (None, "hm")
        saved = msgspec.json.decode(msgspec.json.encode(reply.message), type=Message)
        assert sent(CODEC, Request([saved]))["messages"] == [{"role": "assistant", "content": "", key: "hm"}]
        assert key not in sent(ChatCodec("m", Dialect(replay_reasoning=False)), Request([saved]))["messages"][0]


def test_even_empty_reasoning_goes_back():
    message = streamed(CODEC, sse(delta(reasoning_content=""), delta("stop", content="a"))).message
    assert message.thinking is None
    assert sent(CODEC, Request([message]))["messages"][0]["reasoning_content"] == ""


def test_another_formats_opaque_fields_are_not_sent():
    message = AssistantMessage("a", opaque=Opaque("messages", [{"signature": "s"}]))
    assert sent(CODEC, Request([message]))["messages"] == [{"role": "assistant", "content": "a"}]


@pytest.mark.parametrize(
    "deltas",
    [
        [call("f", '{"a"', index=1, id="x"), call("g", "", index=2, id="y"), call("", ":1}", index=1, id="")],
        [call("f", '{"a":1}', index=0, id="x"), call("g", "{}", index=0, id="y")],
        [call("f", '{"a"', id="x"), call("g", id="y"), call(None, ":1}", id="x")],
        [call("f", {"a": 1}, id=""), call("g", id="")],
        [call("f", '{"a"', index=0, id="x"), call("f", ":1}", index=0, id="x"), call("g", index=1, id="x")],
    ],
    ids=["interleaved", "one index", "no index", "no index or id", "one id"],
)
def test_streamed_calls_are_told_apart(deltas):
    reply = streamed(CODEC, sse(*(delta(tool_calls=[d]) for d in deltas), delta("stop")))
    assert (calls_of(reply), reply.stop_reason) == ([("f", {"a": 1}), ("g", {})], "tool_calls")
    assert len({c.id for c in reply.message.tool_calls if c.id}) == 2


def test_a_signature_in_its_own_delta_goes_back_on_its_call():
    extra = {"google": {"thought_signature": "sig"}}
    data = sse(delta(tool_calls=[call("f", "{}", id="")]), delta("stop", tool_calls=[{"extra_content": extra}]))
    [wire] = sent(vendor("gemini"), Request([streamed(CODEC, data).message]))["messages"][0]["tool_calls"]
    assert wire["extra_content"] == extra


def test_the_legacy_function_call():
    plain = CODEC.decode(completion("function_call", function_call={"name": "f", "arguments": {"a": 1}}), ASK)
    data = sse(delta(function_call={"name": "f"}), delta("function_call", function_call={"arguments": '{"a":1}'}))
    assert calls_of(plain) == calls_of(streamed(CODEC, data)) == [("f", {"a": 1})]


def test_a_call_of_the_vendors_own_tool_is_not_ours_to_run():
    request = Request([], (ProviderTool({"type": "web_search"}),))
    reply = CODEC.decode(completion(content="a", tool_calls=[call("web_search", "{}", id="x")]), request)
    assert (reply.message.tool_calls, reply.stop_reason, len(reply.provider_calls)) == ((), "stop", 1)


@pytest.mark.parametrize(("used", "stop"), [(15, "tool_calls"), (16, "length")])
def test_calls_that_reach_the_cap_are_cut_off(used, stop):
    request, usage, calls = Request([], parameters={"max_tokens": 16}), {"completion_tokens": used}, [call("f", "{}")]
    assert CODEC.decode(completion("tool_calls", usage, tool_calls=calls), request).stop_reason == stop
    data = sse(delta("tool_calls", tool_calls=calls), {"usage": usage})
    assert streamed(CODEC, data, request=request).stop_reason == stop


@pytest.mark.parametrize(
    ("finish", "stop"),
    [
        ("model_length", "length"),
        ("repetition", "length"),
        ("content_filter: RECITATION", "content_filter"),
        ("PROHIBITED_CONTENT", "content_filter"),
        ("guardrail_intervened", "content_filter"),
        ("eos", "stop"),
    ],
)
def test_finish_reasons(finish, stop):
    assert CODEC.decode(completion(finish, content="a"), ASK).stop_reason == stop
    assert streamed(CODEC, sse(delta(finish, content="a"), delta("stop"))).stop_reason == stop


@pytest.mark.parametrize(
    ("data", "code"),
    [
        (sse(delta(content="a"), delta(content="b")), "truncated_stream"),
        (b"", "truncated_stream"),
        (sse(delta(content="a"))[:-9], "bad_reply"),
        (DONE, "bad_reply"),
        (sse(delta(content="a")) + b"event: error\n" + sse({"error": {"message": "x"}}) + DONE, "server_error"),
        (sse(delta(content="a"), {"object": "error", "message": "x", "code": 500}) + DONE, "server_error"),
        (sse(delta("error", content="a")) + DONE, "server_error"),
        (sse(delta("cancelled", content="a")) + DONE, "server_error"),
        (sse(delta("tool_calls", content="Let me look that up.")) + DONE, "bad_reply"),
        (sse(delta("insufficient_system_resource", content="a")) + DONE, "server_error"),
    ],
)
def test_a_broken_stream_is_no_answer(data, code):
    error = failure(streamed, CODEC, data)
    assert (error.code, error.disposition) == (code, Disposition.RETRY)


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ({"error": {"code": 429, "message": "slow down"}}, "rate_limited"),
        ({"choices": [{"message": {"content": "par"}, "error": {"code": 502, "message": "x"}}]}, "server_error"),
        ({"choices": None}, "bad_reply"),
        ({"choices": [{}]}, "bad_reply"),
        ({"choices": [{"message": {"content": "Let me look."}, "finish_reason": "tool_calls"}]}, "bad_reply"),
    ],
)
def test_a_failure_inside_http_200_keeps_its_usage(body, code):
    data = json.dumps({**body, "usage": {"prompt_tokens": 3}}).encode()
    error = failure(CODEC.decode, data, ASK)
    assert (error.code, error.usage.prompt_tokens) == (code, 3)


@pytest.mark.parametrize(
    "body", [b"<html>", b"[]", completion(content="?").replace(b"?", b"\xff"), b'{"error":' * 10**5], ids=len
)
def test_an_unreadable_reply_is_a_typed_error(body):
    assert failure(CODEC.decode, body, ASK).code == "bad_reply"


def test_a_lone_surrogate_costs_one_row_and_is_named():
    error = failure(CODEC.decode, completion(content="a\ud83d"), ASK)
    assert ("lone surrogate" in str(error), error.disposition) == (True, Disposition.FAIL_ROW)


def test_only_the_first_choice_and_the_last_usage_are_read():
    other = {"choices": [{"index": 1, "delta": {"content": "x"}, "finish_reason": "length"}]}
    counts = [{"usage": {"prompt_tokens": 1.0, "completion_tokens": n}, **delta(content="a")} for n in (1, 2)]
    reply = streamed(CODEC, sse(*counts, other) + DONE)
    assert (reply.text, reply.stop_reason, reply.usage.total_tokens) == ("aa", "stop", 3)
