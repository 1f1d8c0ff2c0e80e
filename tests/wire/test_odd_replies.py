"""Whatever a server sends, a codec gives a reply that can be sent back, or a `ProviderError`."""

import json
from contextlib import suppress

import pytest

from streamflow.llm.errors import ProviderError
from streamflow.llm.model import Request
from streamflow.wire.anthropic import MessagesCodec
from streamflow.wire.chat import ChatCodec
from streamflow.wire.responses import ResponsesCodec
from tests.wire import test_messages, test_responses
from tests.wire.frames import ASK, Heard, delta, sse, streamed

ODD = (None, "", "x", 1, [], [None], {"a": 1})
SAID = {
    "content": [{"type": "thinking", "thinking": [{"text": "a"}]}, {"text": "b"}],
    "reasoning_details": [{"type": "reasoning.text", "text": "a", "index": 0}],
    "tool_calls": [{"index": 0, "id": "a", "function": {"name": "f", "arguments": "{}"}}],
}
USE = {"type": "tool_use", "id": "a", "name": "f", "input": {}}
ERROR = {"error": {"code": 429, "type": "t", "message": "m", "metadata": {"raw": "r"}, "retry_after": 1}}
RESPONSE = {"status": "completed", "output": test_responses.OUTPUT, "usage": {"input_tokens": 1}}
REPLIES = [
    (ChatCodec, {"choices": [{"message": SAID, "finish_reason": "stop"}], "usage": {"prompt_tokens": 1, "cost": 1}}),
    (ChatCodec, [delta(**SAID), delta("stop", **SAID)]),
    (ChatCodec, ERROR),
    (MessagesCodec, {"content": [test_messages.THOUGHT, {"type": "text", "text": "a"}, USE], "stop_reason": "x"}),
    (MessagesCodec, [test_messages.START, *test_messages.TEXT, *test_messages.end("x")]),
    (MessagesCodec, [*test_messages.block(USE, {"partial_json": "{"}), *test_messages.end("x")]),
    (ResponsesCodec, RESPONSE),
    (ResponsesCodec, [test_responses.TEXT, {"type": "response.completed", "response": RESPONSE}]),
]


def variants(value):
    """`value` with each of its parts in turn left out, or replaced by something of another type."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        without = value.copy()
        del without[key]
        yield without
        for odd in (*ODD, *variants(value[key])):
            changed = value.copy()
            changed[key] = odd
            yield changed


@pytest.mark.parametrize(("kind", "sound"), REPLIES)
def test_no_shape_of_reply_escapes_as_another_exception(kind, sound):
    codec = kind("m")
    for body in variants(sound):
        with suppress(ProviderError):
            if isinstance(body, list):
                reply = streamed(codec, sse(*body), listen=Heard())
            else:
                reply = codec.decode(json.dumps(body).encode(), ASK)
            assert isinstance(reply.text, str)
            assert json.loads(codec.encode(Request([reply.message], will_continue=True)))["model"] == "m"
