import json

import pytest
from msgspec.structs import replace

from streamflow.errors import ConfigError, Disposition
from streamflow.llm.messages import (
    AssistantMessage,
    FunctionCall,
    ImagePart,
    ImageURL,
    SystemMessage,
    ToolCall,
    ToolMessage,
    UserMessage,
)
from streamflow.llm.model import ProviderTool, Request, ToolSpec
from streamflow.wire.anthropic import MessagesCodec
from tests.wire.frames import ASK, NO_ARGUMENTS, failure, sent, sse, streamed

CODEC = MessagesCodec("m")
START = {"type": "message_start", "message": {"content": [], "usage": {"input_tokens": 5, "output_tokens": 1}}}
THOUGHT = {"type": "thinking", "thinking": "", "signature": "sig"}


def block(start, *deltas):
    opening = {"type": "content_block_start", "index": 0, "content_block": start}
    return [opening, *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas)]


def end(reason):
    usage = {"input_tokens": None, "output_tokens": 9}
    return [{"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}, {"type": "message_stop"}]


def plain(*content, stop="end_turn"):
    return CODEC.decode(json.dumps({"content": content, "stop_reason": stop}).encode(), ASK)


TEXT = block({"type": "text", "text": ""}, {"type": "text_delta", "text": "a"})


def test_a_whole_request():
    images = (ImagePart(ImageURL("data:image/png;base64,AAAA")), ImagePart(ImageURL("https://example.com/a.png")))
    calls = (ToolCall("f:0", FunctionCall("f", '{"a":1}')), ToolCall("b", FunctionCall("f", "{")))
    messages = [
        SystemMessage("s"),
        UserMessage(images),
        AssistantMessage(" ", "unsigned", calls),
        ToolMessage("f:0", "f", "1"),
        ToolMessage("b", "f", "no", is_error=True),
        UserMessage("go on"),
    ]
    tools = (ToolSpec("f", "Does.", NO_ARGUMENTS), ProviderTool({"type": "web_search_20250305", "name": "w"}))
    assert sent(MessagesCodec("m"), Request(messages, tools, parameters={"max_tokens": 9})) == {
        "model": "m",
        "max_tokens": 9,
        "system": [{"type": "text", "text": "s"}],
        "tools": [{"name": "f", "description": "Does.", "input_schema": NO_ARGUMENTS}, tools[1].spec],
        "messages": [
            {
                "role": "user",
                "content": [
                    {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
                    {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}},
                ],
            },
            {
                "role": "assistant",
                "content": [
                    {"type": "tool_use", "id": "f_0", "name": "f", "input": {"a": 1}},
                    {"type": "tool_use", "id": "b", "name": "f", "input": {}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "f_0", "content": "1"},
                    {"type": "tool_result", "tool_use_id": "b", "content": "no", "is_error": True},
                    {"type": "text", "text": "go on"},
                ],
            },
        ],
    }


def with_effort(model, effort="high", **parameters):
    return sent(MessagesCodec(model), Request([], parameters={"reasoning_effort": effort, **parameters}))


@pytest.mark.parametrize("model", ["claude-3-7-sonnet-latest", "claude-sonnet-4-20250514", "claude-haiku-4-5"])
def test_older_models_get_a_budget_below_the_cap(model):
    for body in (with_effort(model), with_effort(model, "max"), with_effort(model, max_tokens=1100)):
        assert 1024 <= body["thinking"]["budget_tokens"] < body["max_tokens"]
        assert not body.keys() & {"reasoning_effort", "output_config"}
    with pytest.raises(ConfigError, match="above 1024"):
        with_effort(model, max_tokens=500)


@pytest.mark.parametrize("model", ["claude-opus-4-7", "anthropic/claude-sonnet-4.6", "claude-fable-5"])
def test_newer_models_get_the_effort(model):
    body = with_effort(model)
    assert (body["thinking"]["type"], body["output_config"]) == ("adaptive", {"effort": "high"})
    assert with_effort(model, thinking={"type": "disabled"})["thinking"] == {"type": "disabled"}


@pytest.mark.parametrize(
    ("reason", "stop"),
    [
        ("max_tokens", "length"),
        ("model_context_window_exceeded", "length"),
        ("refusal", "refusal"),
        ("pause_turn", "pause"),
    ],
)
def test_stop_reasons(reason, stop):
    assert plain(stop=reason).stop_reason == streamed(CODEC, sse(START, *TEXT, *end(reason))).stop_reason == stop


def test_counts_that_the_last_event_leaves_out_still_stand():
    assert streamed(CODEC, sse(START, *TEXT, *end("end_turn"))).usage.total_tokens == 14


def test_an_error_event_is_no_answer():
    event = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    error = failure(streamed, CODEC, sse(START, *TEXT, event, *end("end_turn")))
    assert (error.disposition, error.usage.prompt_tokens) == (Disposition.THROTTLE, 5)


@pytest.mark.parametrize("events", [[START, *TEXT], [START, *TEXT, {"type": "message_stop"}], [START, TEXT[1]]])
def test_a_broken_stream_is_retried(events):
    assert failure(streamed, CODEC, sse(*events)).disposition is Disposition.RETRY


@pytest.mark.parametrize("body", [b"{}", b'{"content":[{"type":"text","text":1}]}', b'{"error":{"type":"api_error"}}'])
def test_a_plain_reply_without_an_answer_is_retried(body):
    assert failure(CODEC.decode, body, ASK).disposition is Disposition.RETRY


def test_pings_are_no_progress():
    assert not CODEC.stream(ASK).feed(sse({"type": "ping"}))


def test_broken_arguments_reach_the_loop_and_go_back_as_an_object():
    call = block({"type": "tool_use", "id": "a", "name": "f", "input": {}}, {"partial_json": '{"a":'})
    message = streamed(CODEC, sse(START, *call, *end("tool_use"))).message
    assert message.tool_calls[0].function.arguments == '{"a":'
    assert sent(CODEC, Request([message]))["messages"][0]["content"][0]["input"] == {}


def test_an_edited_message_keeps_its_signature_and_not_its_old_text():
    message = plain(THOUGHT, {"type": "text", "text": "secret"}).message
    content = sent(CODEC, Request([replace(message, content="***")]))["messages"][0]["content"]
    assert content == [THOUGHT, {"type": "text", "text": "***"}]
