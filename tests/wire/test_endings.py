"""Only an ending that is known to be good passes for a whole answer, and nothing odd beside an answer loses it."""

import json

import pytest
from msgspec.structs import replace

from streamflow.llm.messages import UserMessage
from streamflow.llm.model import Request
from streamflow.llm.usage import Usage
from streamflow.providers.prices import Price
from streamflow.wire.anthropic import MessagesCodec
from streamflow.wire.chat import ChatCodec
from streamflow.wire.dialect import Dialect
from streamflow.wire.responses import ResponsesCodec
from tests.wire import test_messages
from tests.wire.frames import ASK, DONE, Heard, calls_of, chat_reply, delta, failure, sent, sse, streamed, vendor_codec

CHAT, MESSAGES, RESPONSES = ChatCodec("m"), MessagesCodec("m"), ResponsesCodec("m")
CALL = {"id": "a", "function": {"name": "f", "arguments": "{}"}}
SIZES = pytest.mark.parametrize("size", [1, None], ids=["bytewise", "whole"])


def decoded(codec, request=ASK, **body):
    return codec.decode(json.dumps(body).encode(), request)


def item(text, **fields):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}], **fields}


@SIZES
@pytest.mark.parametrize(
    "event",
    [
        b'error: {"code":500,"message":"out of memory"}\n\n',
        b"error:out of memory\r\n\r\n",
        b'event: error\ndata: {"detail":"out of memory"}\n\n',
        b'{"detail": "out of memory"}\n\n',
        b"event: error\ndata: out of memory\n\n",
        b'{\n "error": {"message": "out of memory"}\n}\n\n',
    ],
)
@pytest.mark.parametrize("codec", [CHAT, MESSAGES, RESPONSES])
def test_an_error_outside_the_data_of_a_stream_is_the_servers_error(codec, event, size):
    start = sse(delta(content="The three")) if codec is CHAT else b""
    error = failure(streamed, codec, start + event + DONE, size)
    assert (error.code, "out of memory" in str(error)) == ("server_error", True)


@SIZES
@pytest.mark.parametrize(
    "stray",
    [b"Internal Server Error\n\n", b"<html>502</html>\n\n", sse({"errors": ["x"]}), sse({"type": "error", "msg": "x"})],
)
def test_a_stream_with_no_finish_reason_is_not_whole_after_something_foreign(stray, size):
    start = sse(delta(content="The three"))
    assert failure(streamed, CHAT, start + stray + DONE, size).code == "truncated_stream"
    assert streamed(CHAT, start + stray + sse(delta("stop")) + DONE, size).text == "The three"


@SIZES
@pytest.mark.parametrize(
    "ping", [b"event: ping\r\ndata: 2026-01-01 10:00\r\n\r\n", b"data: ping\n\n", b"data: null\n\n"]
)
def test_a_keep_alive_that_is_no_json_is_passed_over(ping, size):
    assert streamed(CHAT, sse(delta(content="a")) + ping + sse(delta(content="b")) + DONE, size).text == "ab"


@pytest.mark.parametrize(
    ("body", "code"),
    [
        ({"choices": None, "base_resp": {"status_code": 1008, "status_msg": "insufficient balance"}}, "quota"),
        ({"code": 401, "msg": "bad token"}, "auth"),
        ({"detail": "bad luck"}, "bad_reply"),
    ],
)
def test_a_reply_with_no_choices_says_what_it_had_instead(body, code):
    error = failure(lambda: decoded(CHAT, **body))
    assert (error.code, "bad " in str(error) or "insufficient" in str(error)) == (code, True)


def test_an_answer_may_speak_of_errors():
    assert chat_reply(content='\nerror: x\nevent: error\n{"error"').stop_reason == "stop"


@pytest.mark.parametrize(
    ("cap", "usage", "stop"),
    [
        (40, {"completion_tokens": 40}, "length"),
        (40, {"completion_tokens": 41}, "length"),
        (40, {"completion_tokens": 39}, "stop"),
        (16, {"completion_tokens": 16}, "stop"),
        (40, {"completion_tokens": 300}, "stop"),
        (40, {"completion_tokens": 300, "completion_tokens_details": {"reasoning_tokens": 260}}, "length"),
    ],
)
def test_an_answer_that_ends_at_the_cap_is_cut_off_whatever_the_server_says(cap, usage, stop):
    assert chat_reply(Request([], parameters={"max_tokens": cap}), usage=usage, content="a").stop_reason == stop


@pytest.mark.parametrize(("text", "stop"), [('{"a": 1}', "stop"), ('{"a": 1', "length")])
def test_whole_json_may_fill_the_cap_in_every_format(text, stop):
    request = Request([], output_schema={"type": "object"}, parameters={"max_tokens": 40})
    usage = {"completion_tokens": 40, "output_tokens": 40}
    replies = [
        chat_reply(request, usage=usage, content=text),
        decoded(MESSAGES, request, content=[{"type": "text", "text": text}], stop_reason="end_turn", usage=usage),
        decoded(RESPONSES, request, output=[item(text)], status="completed", usage=usage),
    ]
    assert {reply.stop_reason for reply in replies} == {stop}


@pytest.mark.parametrize("finish", [None, ""])
@pytest.mark.parametrize(("used", "stop"), [(0, "incomplete"), (8, "length"), (7, "stop")])
def test_with_no_finish_reason_the_counts_decide(finish, used, stop):
    request = Request([], parameters={"max_tokens": 8})
    assert chat_reply(request, finish, {"completion_tokens": used}, content="a").stop_reason == stop


@pytest.mark.parametrize("word", ["incomplete", "server_timeout", "OTHER", "unload"])
def test_an_unknown_ending_keeps_its_text_and_its_word(word):
    events = sse(test_messages.START, *test_messages.TEXT, *test_messages.end(word))
    replies = [
        chat_reply(finish=word, content="a", tool_calls=[CALL]),
        streamed(CHAT, sse(delta(word, content="a"), delta("tool_calls", tool_calls=[CALL]))),
        decoded(MESSAGES, content=[{"type": "text", "text": "a"}], stop_reason=word),
        streamed(MESSAGES, events, 1),
        decoded(RESPONSES, output=[item("a")], status=word),
        decoded(RESPONSES, output=[item("a")], status="incomplete", incomplete_details={"reason": word}),
    ]
    assert {(r.text, r.stop_reason, r.finish_reason) for r in replies} == {("a", "incomplete", word)}


def test_a_bad_ending_is_found_behind_a_good_one():
    choice = {"finish_reason": "stop", "native_finish_reason": "MAX_TOKENS"}
    assert decoded(CHAT, choices=[{"message": {"content": "a"}, **choice}]).stop_reason == "length"
    assert streamed(CHAT, sse({"choices": [{"delta": {"content": "a"}, **choice}]})).stop_reason == "length"
    assert decoded(RESPONSES, output=[item("a", status="incomplete")], status="completed").stop_reason == "incomplete"
    assert chat_reply(finish={"type": "odd"}, content="a").stop_reason == "incomplete"


@pytest.mark.parametrize(
    ("prompt", "read", "overflowed"),
    [
        ("word " * 18_400, 2050, True),
        ("x" * 92_000, 2050, True),
        ("字" * 20_000, 4096, True),
        ("a[i]+=b(); " * 1300, 2050, True),
        ("word " * 18_400, 18_420, False),
        ("a" + " " * 92_000, 1500, False),
        ("word " * 18_400, 0, False),
    ],
    ids=lambda value: str(value)[:6],
)
def test_a_prompt_that_ollama_trimmed_is_an_overflow(prompt, read, overflowed):
    body = {"choices": [{"message": {"content": "a"}, "finish_reason": "stop"}], "usage": {"prompt_tokens": read}}
    request = Request([UserMessage(prompt)])
    assert decoded(CHAT, request, **body).text == "a"
    for codec, more in ((vendor_codec("ollama"), {}), (CHAT, {"system_fingerprint": "fp_ollama"})):
        if overflowed:
            assert failure(codec.decode, json.dumps(body | more).encode(), request).code == "context_overflow"
        else:
            assert decoded(codec, request, **body | more).text == "a"


def test_commentary_is_no_part_of_the_answer_and_phases_and_namespaces_go_back():
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}", "namespace": "n"}
    output = [item("Let me see.", phase="commentary"), item("It is 4.", phase="final_answer"), call]
    events = []
    for each in output[:2]:
        text = {"type": "response.output_text.delta", "delta": each["content"][0]["text"]}
        events += [{"type": "response.output_item.added", "item": each}, text]
    data = sse(*events, {"type": "response.completed", "response": {"output": output}})
    message = streamed(RESPONSES, data, 1, listen=(heard := Heard())).message
    assert (message.content, message.thinking) == (heard.text, heard.thinking) == ("It is 4.", "Let me see.")
    assert sent(RESPONSES, Request([message]))["input"] == output
    bare = sent(ResponsesCodec("m", Dialect(replay_reasoning=False)), Request([message]))["input"]
    assert [each.get("phase") or each["namespace"] for each in bare] == ["commentary", "final_answer", "n"]
    edited = sent(RESPONSES, Request([replace(message, content="***")]))["input"]
    assert [each.get("phase") or each["namespace"] for each in edited] == ["final_answer", "n"]


def test_a_cost_may_be_an_object():
    usage = {"prompt_tokens": 1, "completion_tokens": 2, "cost": {"total_cost": 0.006, "request_cost": 0.005}}
    assert chat_reply(usage=usage, content="a").usage == Usage(1, 2, 3, cost_usd=0.006)


@pytest.mark.parametrize("odd", ["[1]", '{"a":[]}', '"x"', "-1.5", "true", "NaN", "1e999", '"\\ud800"', '"\udcff"'])
def test_no_odd_value_beside_the_answer_loses_it(odd):
    counts = dict.fromkeys(
        ("cost", "total_tokens", "prompt_tokens_details", "output_tokens_details", "iterations"), "?"
    )
    top = dict.fromkeys(("id", "model", "provider", "created", "system_fingerprint", "x_groq"), "?")
    top["usage"] = counts | {"prompt_tokens": 3, "input_tokens": 3}
    said = {"content": "a", "role": "?", "reasoning_details": "?", "annotations": "?"}
    choice = {"logprobs": "?", "token_ids": "?", "native_finish_reason": "?", "finish_reason": "stop"}
    bodies = [
        (CHAT, top | {"choices": [choice | {"index": "?", "message": said}]}),
        (MESSAGES, top | {"content": [{"type": "text", "text": "a"}], "stop_reason": "end_turn"}),
        (RESPONSES, top | {"output": [item("a")], "status": "completed"}),
    ]

    def with_odd(data):
        return data.replace(b'"?"', odd.encode(errors="surrogateescape"))

    replies = [codec.decode(with_odd(json.dumps(body).encode()), ASK) for codec, body in bodies]
    replies.append(streamed(CHAT, with_odd(sse(top | {"choices": [choice | {"delta": said}]})) + DONE, 1))
    assert {(reply.text, reply.stop_reason, reply.usage.prompt_tokens) for reply in replies} == {("a", "stop", 3)}


def test_text_in_one_choice_and_calls_in_others_make_one_answer():
    other = {"id": "b", "function": {"name": "g", "arguments": "{}"}}
    parts = [
        ({"content": "Let me see."}, "tool_calls"),
        ({"tool_calls": [CALL]}, None),
        ({"tool_calls": [other]}, "stop"),
    ]
    plain = decoded(CHAT, choices=[{"message": said, "finish_reason": finish} for said, finish in parts])
    chunks = [{"choices": [{"index": i, "delta": said, "finish_reason": end}]} for i, (said, end) in enumerate(parts)]
    for reply in (plain, streamed(CHAT, sse(*chunks) + DONE, 1)):
        assert (reply.text, calls_of(reply), reply.stop_reason) == ("Let me see.", [("f", {}), ("g", {})], "tool_calls")
    cut = [{"message": {"content": "a"}, "finish_reason": "stop"}, {"message": parts[1][0], "finish_reason": "length"}]
    assert decoded(CHAT, choices=cut).stop_reason == "length"
    assert decoded(CHAT, Request([], parameters={"n": 2}), choices=cut).stop_reason == "stop"


def test_anthropics_iterations_and_searches_are_counted():
    message = {"input_tokens": 220, "output_tokens": 8}
    iterations = [{"type": "compaction", "input_tokens": 55_196, "output_tokens": 125}, {"type": "message", **message}]
    usage = message | {"iterations": iterations, "server_tool_use": {"web_search_requests": 3}}
    last = {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage}
    plain = decoded(MESSAGES, content=[], stop_reason="end_turn", usage=usage)
    assert plain.usage == streamed(MESSAGES, sse(test_messages.START, last)).usage
    assert plain.usage == Usage(55_416, 133, 55_549, web_searches=3)
    assert Price.parse("1,0").cost(plain.usage) == pytest.approx(0.055416 + 0.03)
