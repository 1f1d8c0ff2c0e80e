"""Replies that no sound server sends: those that fuzzing found, and long ones that must take linear time."""

import json

import pytest

from streamflow.llm.model import ProviderTool, Request
from streamflow.llm.usage import Usage
from streamflow.masking import register_secret
from streamflow.wire.anthropic import MessagesCodec
from streamflow.wire.chat import ChatCodec
from streamflow.wire.errors import refused
from streamflow.wire.reasoning import LiveReasoning
from streamflow.wire.responses import ResponsesCodec
from tests.wire import test_messages
from tests.wire.frames import ASK, DONE, Heard, completion, delta, failure, sse, streamed

CHAT, MESSAGES, RESPONSES = ChatCodec("m"), MessagesCodec("m"), ResponsesCodec("m")
JUNK = b"data: junk\n\n"
ERROR = sse({"type": "error", "error": {"code": 429}})
COMPLETED = {"type": "response.completed", "response": {"output": [{"type": "message", "content": [{"text": "a"}]}]}}
SIZES = pytest.mark.parametrize("size", [1, None], ids=["bytewise", "whole"])


@SIZES
@pytest.mark.parametrize("after", [JUNK, ERROR])
@pytest.mark.parametrize(
    ("codec", "events"),
    [(MESSAGES, [test_messages.START, *test_messages.TEXT, *test_messages.end("end_turn")]), (RESPONSES, [COMPLETED])],
)
def test_what_follows_the_last_event_cannot_spoil_a_reply(codec, events, after, size):
    assert streamed(codec, sse(*events) + after, size).text


@SIZES
def test_what_came_before_an_unreadable_event_still_counts(size):
    assert failure(streamed, CHAT, ERROR + JUNK, size).code == "rate_limited"
    assert failure(streamed, CHAT, sse({"usage": {"prompt_tokens": 3}}) + JUNK, size).usage == Usage(3)


@SIZES
def test_a_byte_order_mark_does_not_hide_the_first_event(size):
    assert streamed(CHAT, b"\xef\xbb\xbf" + sse(delta(content="a"), delta("stop", content="b")), size).text == "ab"


@pytest.mark.parametrize("odd", [{"cost": "nan"}, {"cost": -1}, {"prompt_tokens": -1, "input_tokens": -1}])
@pytest.mark.parametrize("codec", [CHAT, MESSAGES, RESPONSES])
def test_usage_that_cannot_be_true_is_unknown(codec, odd):
    body = {"choices": [{"message": {}}], "content": [], "output": [], "usage": odd}
    assert codec.decode(json.dumps(body).encode(), ASK).usage is None


@pytest.mark.parametrize("codec", [MESSAGES, RESPONSES])
def test_calls_that_share_an_id_are_told_apart(codec):
    body = {"content": [{"type": "tool_use", "id": "a"}] * 2, "output": [{"type": "function_call", "call_id": "a"}] * 2}
    first, second = codec.decode(json.dumps(body).encode(), ASK).message.tool_calls
    assert first.id == "a" != second.id


def test_a_key_that_the_server_echoes_is_masked():
    register_secret(key := "sk-echoed-by-the-server")
    said = {"content": key, "reasoning_content": key, "tool_calls": [{"function": {"arguments": f'{{"a":"{key}"}}'}}]}
    plain = CHAT.decode(completion(**said), ASK).message
    assert CHAT.decode(completion(), ASK, {"x-request-id": key}).request_id == "***"
    assert (plain.content, plain.thinking, plain.tool_calls[0].function.arguments) == ("***", "***", '{"a":"***"}')
    reply = streamed(CHAT, sse(delta(**said)) + DONE, listen=(heard := Heard()))
    assert key not in repr([plain, reply, heard.chunks])


def test_an_error_body_may_be_nested_to_any_depth():
    assert {refused(500, b"[" * n + b"]" * n, None, {}).code for n in range(850, 1001)} == {"server_error"}


def test_a_wait_too_large_for_a_float_is_ignored():
    assert refused(429, b'{"retry_after": %d}' % 10**400, None, {}).retry_after is None


def test_a_long_error_code_is_cut():
    error = refused(400, json.dumps({"code": "tool " * 200_000}).encode(), Request([], (ProviderTool({}),)), {})
    assert len(error.details["provider_code"]) <= 100


def test_a_megabyte_of_surrogates_that_is_cut_off_is_retried():
    assert failure(CHAT.decode, b'{"id":"' + b"\\ud800" * 200_000, ASK).disposition == "retry"


def test_a_long_run_of_white_space_is_kept_until_a_word_comes():
    live = LiveReasoning(lambda mark: False)
    assert {live.feed("\n" * 100) for _ in range(20_000)} == {("", "")}
    assert live.feed("a") == ("\n" * 2_000_000 + "a", "")


@SIZES
def test_a_stream_is_identified_by_its_opening_events_however_it_is_split(size):
    events = sse({"id": "a", "choices": []}, delta(content="x"), delta("stop"))
    assert streamed(CHAT, b": wait\n\n" * 20 + events, size).request_id == "a"
