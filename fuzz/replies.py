"""Replies in the three formats, plain and streamed.

Only a `ProviderError` may escape. A stream gives the same outcome however its bytes are split. A reply has usage that
can be billed, and can be sent back.
"""

import json
import math
from typing import Any

import atheris
import msgspec

from fuzz.harness import Choices, damaged, pick, run, several, split

with atheris.instrument_imports(include=["streamflow.wire"]):
    from streamflow.llm.errors import ProviderError
    from streamflow.llm.messages import UserMessage
    from streamflow.llm.model import Listener, Reply, Request
    from streamflow.llm.usage import Usage
    from streamflow.wire.anthropic import MessagesCodec
    from streamflow.wire.chat import ChatCodec
    from streamflow.wire.codec import Codec
    from streamflow.wire.responses import ResponsesCodec

ASK = Request([UserMessage("hi")], parameters={"max_tokens": 9})
ERROR = {"type": "error", "error": {"code": 429, "type": "t", "message": "m", "metadata": {"raw": 1}, "retry_after": 1}}
COST = {"cost": 0.5, "is_byok": True, "cost_details": {"upstream_inference_cost": 1}}

CALL = {"index": 0, "id": "a", "function": {"name": "f", "arguments": '{"a":'}, "extra_content": {"signature": "s"}}
SAID = [
    {"content": "caf\u00e9 "},
    {"content": "<think>a</think>"},
    {"content": [{"thinking": [{"text": "a"}]}, {"text": "b"}]},
    {"reasoning_content": "a", "reasoning": "a", "refusal": ""},
    {"reasoning_details": [{"type": "reasoning.text", "text": "a", "index": 0}, {"type": "reasoning.encrypted"}]},
    {"tool_calls": [CALL, CALL | {"id": "b"}]},
    {"tool_calls": [{"index": 0, "function": {"arguments": "1}"}}]},
    {"function_call": CALL["function"]},
]
COUNTS = {"prompt_tokens": 3, "completion_tokens": 2, "total_tokens": 6, "prompt_tokens_details": {"cached_tokens": 1}}
CHAT = [{"id": "i", "choices": [{"message": said, "finish_reason": "stop"}], "usage": COUNTS | COST} for said in SAID]
CHAT_EVENTS = [
    *({"id": "i", "model": "m", "choices": [{"index": 0, "delta": said}]} for said in SAID),
    *({"choices": [{"delta": {}, "finish_reason": reason}]} for reason in ("stop", "length", "tool_calls")),
    {"id": "j", "choices": [], "usage": COUNTS | COST},
]

TOKENS = {"input_tokens": 3, "output_tokens": 2, "cache_read_input_tokens": 1, **COST}
BLOCKS = [
    {"type": "text", "text": "a"},
    {"type": "thinking", "thinking": "a", "signature": "s"},
    {"type": "tool_use", "id": "a", "name": "f", "input": {}},
    {"type": "server_tool_use", "id": "b", "name": "search", "input": {"q": 1}},
]
DELTAS = [{"text": "b"}, {"thinking": "b"}, {"partial_json": "{}"}, {"signature": "s"}, {"citation": {"url": "u"}}]
MESSAGE = {"id": "i", "content": BLOCKS, "stop_reason": "end_turn", "usage": TOKENS}
MESSAGES_EVENTS = [
    {"type": "message_start", "message": {"id": "i", "content": [], "usage": TOKENS}},
    *({"type": "content_block_start", "index": n % 2, "content_block": block} for n, block in enumerate(BLOCKS)),
    *({"type": "content_block_delta", "index": n % 2, "delta": delta} for n, delta in enumerate(DELTAS)),
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 5}},
    {"type": "message_stop"},
]

ITEMS = [
    {"type": "reasoning", "summary": [{"text": "a"}], "encrypted_content": "e"},
    {"type": "message", "content": [{"text": "a", "refusal": ""}]},
    {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"},
    {"type": "web_search_call", "id": "b", "action": {"q": 1}},
]
RESPONSE = {"id": "i", "status": "completed", "output": ITEMS, "usage": TOKENS, "incomplete_details": {"reason": "r"}}
RESPONSES_EVENTS = [
    *({"type": f"response.{kind}.delta", "delta": "a"} for kind in ("output_text", "reasoning_text")),
    *({"type": "response.output_item.done", "item": item} for item in ITEMS),
    {"type": "response.completed", "response": RESPONSE},
    {"type": "response.incomplete", "response": {"output": []}},
]

FORMATS = [
    (ChatCodec("m"), CHAT, CHAT_EVENTS),
    (MessagesCodec("m"), [MESSAGE], MESSAGES_EVENTS),
    (ResponsesCodec("m"), [RESPONSE], RESPONSES_EVENTS),
]
FRAMES = (b"data: %b\n\n", b"data:%b\r\n\r\n", b": wait\n\nevent: e\ndata: %b\n\n")
ENDINGS = (b"", b"data: [DONE]\n\n", b"data: [DONE]\n\ndata: junk\n\n", b"data: junk\n\n", b'data: {"cut')


def check(choices: Choices) -> None:
    codec, bodies, events = pick(choices, FORMATS)
    if choices.ConsumeBool():
        body = written(choices, pick(choices, [*bodies, ERROR]))
        try:
            check_reply(codec, codec.decode(body, ASK))
        except ProviderError as error:
            check_usage(error.usage)
        return
    frame = pick(choices, FRAMES)
    data = b"".join(frame % written(choices, event) for event in several(choices, [*events, ERROR], 8))
    data += pick(choices, ENDINGS)
    whole, in_pieces = outcome(codec, [data]), outcome(codec, split(choices, data))
    assert whole == in_pieces, (data, whole, in_pieces)


def written(choices: Choices, value: Any) -> bytes:
    for _ in range(pick(choices, (0, 0, 0, 1, 1, 2))):
        value = damaged(choices, value)
    return json.dumps(value).encode()


def outcome(codec: Codec, pieces: list[bytes]) -> object:
    """All that a caller learns from a stream, but for the ids of calls, which may be made up."""
    stream = codec.stream(ASK, Listener())
    try:
        for piece in pieces:
            stream.feed(piece)
        reply = stream.finish()
    except ProviderError as error:
        check_usage(error.usage)
        return error.code, error.disposition, error.usage
    check_reply(codec, reply)
    calls = [call.function for call in (*reply.message.tool_calls, *reply.provider_calls)]
    return reply.text, reply.message.thinking, calls, reply.stop_reason, reply.usage, reply.model, reply.request_id


def check_reply(codec: Codec, reply: Reply) -> None:
    check_usage(reply.usage)
    ids = [call.id for call in reply.message.tool_calls]
    assert len(set(ids)) == len(ids), reply
    assert json.loads(codec.encode(Request([reply.message], will_continue=True)))["model"] == "m"


def check_usage(usage: Usage | None) -> None:
    for count in msgspec.structs.astuple(usage or Usage()):
        assert count is None or 0 <= float(count) < math.inf, usage


if __name__ == "__main__":
    run(check)
