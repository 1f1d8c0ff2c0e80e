import json

import pytest
from msgspec.structs import replace

from streamflow.errors import Disposition
from streamflow.llm.errors import ProviderError
from streamflow.llm.messages import ImagePart, ImageURL, SystemMessage, TextPart, ToolMessage, UserMessage
from streamflow.llm.model import Request, ToolSpec
from streamflow.llm.usage import Usage
from streamflow.wire.responses import ResponsesCodec
from tests.wire.frames import ASK, NO_ARGUMENTS, Heard, calls_of, failure, sent, sse, streamed

CODEC = ResponsesCodec("gpt-5")
SAID = {"type": "message", "id": "msg_1", "role": "assistant", "content": [{"type": "output_text", "text": "a"}]}
CALL = {"type": "function_call", "id": "fc_1", "call_id": "c", "name": "f", "arguments": '{"a":1}'}
OUTPUT = [
    {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "hm"}], "encrypted_content": "e"},
    {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"query": "q"}},
    SAID,
    CALL,
]
TEXT = {"type": "response.output_text.delta", "delta": "a"}


def plain(**response):
    return CODEC.decode(json.dumps({"status": "completed", "output": OUTPUT, **response}).encode(), ASK)


def test_a_whole_request():
    messages = [SystemMessage("s"), UserMessage((TextPart("t"), ImagePart(ImageURL("u")))), ToolMessage("c", "f", "1")]
    parameters = {"max_tokens": 99, "reasoning_effort": "low"}
    assert sent(CODEC, Request(messages, (ToolSpec("f", "Does.", {}),), parameters=parameters)) == {
        "model": "gpt-5",
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "input": [
            {"role": "system", "content": "s"},
            {
                "role": "user",
                "content": [
                    {"type": "input_text", "text": "t"},
                    {"type": "input_image", "image_url": "u", "detail": "auto"},
                ],
            },
            {"type": "function_call_output", "call_id": "c", "output": "1"},
        ],
        "tools": [
            {"type": "function", "name": "f", "description": "Does.", "parameters": NO_ARGUMENTS, "strict": False}
        ],
        "max_output_tokens": 99,
        "reasoning": {"effort": "low", "summary": "auto"},
    }
    assert "include" not in sent(ResponsesCodec("gpt-4.1"), ASK)


def test_a_reply_is_read_and_its_items_go_back_unchanged():
    usage = {"input_tokens": 5, "output_tokens": 7, "output_tokens_details": {"reasoning_tokens": 3}}
    reply = plain(usage=usage)
    assert (reply.text, reply.message.thinking, reply.stop_reason) == ("a", "hm", "tool_calls")
    assert (calls_of(reply), reply.usage) == ([("f", {"a": 1})], Usage(5, 7, 12, reasoning_tokens=3, web_searches=1))
    assert [(c.function.name, c.function.arguments) for c in reply.provider_calls] == [("web_search", '{"query":"q"}')]
    assert sent(CODEC, Request([reply.message]))["input"] == OUTPUT


def test_an_edited_message_is_sent_as_it_now_stands():
    items = sent(CODEC, Request([replace(plain().message, content="***")]))["input"]
    assert [item["type"] for item in items] == ["message", "function_call"]
    assert items[0]["content"] == "***"


@pytest.mark.parametrize("last_output", [OUTPUT, []])
def test_a_stream_reads_like_a_plain_reply(last_output):
    events = [
        {"type": "response.created", "response": {"status": "in_progress", "output": []}},
        {"type": "response.reasoning_summary_text.delta", "delta": "hm"},
        TEXT,
        {"type": "response.function_call_arguments.delta", "delta": '{"a":1}'},
        *({"type": "response.output_item.done", "item": item} for item in OUTPUT),
        {"type": "response.completed", "response": {"status": "completed", "output": last_output}},
    ]
    heard = Heard()
    assert streamed(CODEC, sse(*events), 1, listen=heard).message == plain().message
    assert [chunk[1:] for chunk in heard.chunks] == [("", "hm"), ("a", ""), ("", "")]


def test_cut_filtered_and_refused_replies_say_so():
    assert plain(status="incomplete", incomplete_details={"reason": "max_output_tokens"}).stop_reason == "length"
    assert plain(status="incomplete", incomplete_details={"reason": "content_filter"}).stop_reason == "content_filter"
    assert plain(output=[{**SAID, "content": [{"type": "refusal", "refusal": "no"}]}]).stop_reason == "refusal"
    with pytest.raises(ProviderError, match="did not finish"):
        plain(status="cancelled")


@pytest.mark.parametrize(
    ("last", "disposition"),
    [
        ({"type": "response.output_item.done", "item": SAID}, Disposition.RETRY),
        ({"type": "response.failed", "response": {"output": [SAID]}}, Disposition.RETRY),
        ({"type": "response.failed", "response": {"error": {"code": "rate_limit_exceeded"}}}, Disposition.THROTTLE),
        ({"type": "error", "code": "insufficient_quota", "message": "x"}, Disposition.STOP_JOB),
        ({"type": "error", "error": {"code": "context_length_exceeded"}}, Disposition.FAIL_ROW),
    ],
)
def test_a_stream_that_does_not_complete_is_no_answer(last, disposition):
    assert failure(streamed, CODEC, sse(TEXT, last)).disposition is disposition


def test_keep_alives_are_no_progress():
    assert not CODEC.stream(ASK).feed(sse({"type": "keepalive"}, {"type": "response.in_progress"}))
