"""Builds wire bodies by hand, and reads them back through a codec."""

import json

import pytest
from msgspec.structs import replace

from streamflow.llm.errors import ProviderError
from streamflow.llm.messages import UserMessage
from streamflow.llm.model import Listener, Request
from streamflow.providers.factory import VENDORS
from streamflow.wire.chat import ChatCodec

ASK = Request([UserMessage("hi")])
NO_ARGUMENTS = {"type": "object", "properties": {}}
DONE = b"data: [DONE]\n\n"


class Heard(Listener):
    def __init__(self):
        self.sent_at, self.chunks = [], []

    def sent(self, at):
        self.sent_at.append(at)

    def chunk(self, at, text, thinking):
        self.chunks.append((at, text, thinking))

    @property
    def text(self):
        return "".join(chunk[1] for chunk in self.chunks)

    @property
    def thinking(self):
        return "".join(chunk[2] for chunk in self.chunks)


def sse(*events):
    return b"".join(b"data: %s\n\n" % json.dumps(event, ensure_ascii=False).encode() for event in events)


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


def completion(finish="stop", usage=None, **message):
    return json.dumps({"choices": [{"message": message, "finish_reason": finish}], "usage": usage}).encode()


def streamed(codec, data, size=None, request=ASK, listen=None):
    stream = codec.stream(request, listen)
    for start in range(0, len(data), size or len(data) or 1):
        stream.feed(data[start : start + (size or len(data))])
    return stream.finish()


def chat_reply(request=ASK, finish="stop", usage=None, codec=None, **said):
    """The reply to a chat message, which must be the same plain and streamed a character and a byte at a time."""
    codec, content = codec or ChatCodec("m"), said.get("content")
    plain = codec.decode(completion(finish, usage, **said), request)
    pieces = [delta(content=each) for each in content] if isinstance(content, str) else []
    data = sse(delta(**said | ({"content": ""} if pieces else {})), *pieces, delta(finish), {"usage": usage}) + DONE
    assert replace(plain, body=None) == streamed(codec, data, 1, request, Heard())
    return plain


def vendor_codec(vendor, model="m", kind=ChatCodec, **changes):
    return kind(model, replace(VENDORS[vendor].dialect, vendor=vendor, **changes))


def sent(codec, request):
    return json.loads(codec.encode(request))


def calls_of(reply):
    return [(call.function.name, json.loads(call.function.arguments)) for call in reply.message.tool_calls]


def failure(function, *arguments):
    with pytest.raises(ProviderError) as caught:
        function(*arguments)
    return caught.value
