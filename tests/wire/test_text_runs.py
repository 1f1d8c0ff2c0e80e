"""In every format, events that differ only in their text give what they would if each were read in full."""

import random

import msgspec
import pytest

from streamflow.wire.anthropic import MessagesCodec
from streamflow.wire.chat import ChatCodec
from streamflow.wire.responses import ResponsesCodec
from streamflow.wire.text_runs import TextEvents
from tests.wire.frames import ASK, DONE, Heard, delta, failure, streamed

TEXTS = [" a"] * 6 + ["", " é", '"', "\\", '","', "\n\n", "😀"]


class Chat:
    codec = ChatCodec("m")
    opening = ({"id": "a", "model": "m", **delta(role="assistant", content="")},)
    others = (
        delta(reasoning_content="r"),
        delta(content="c", reasoning_content="r"),
        delta(content=None),
        delta(content="<think>"),
        {"choices": [{"index": 1, "delta": {"content": "second"}, "finish_reason": "stop"}]},
    )
    closing = (delta("stop"), DONE)

    def text(self, text, number):
        return delta(content=text)


def block(index, **fields):
    return {"type": "content_block_delta", "index": index, "delta": fields}


class Messages:
    codec = MessagesCodec("m")
    opening = tuple({"type": "content_block_start", "index": n, "content_block": {"type": "text"}} for n in range(2))
    others = (block(0, type="text_delta", text="first"), block(1, type="text_delta", text=None), {"type": "ping"})
    closing = ({"type": "message_delta", "delta": {"stop_reason": "end_turn"}}, {"type": "message_stop"})

    def text(self, text, number):
        return block(1, type="text_delta", text=text)


class Responses:
    codec = ResponsesCodec("m")
    opening = ({"type": "response.created"},)
    others = (
        {"type": "response.output_item.added", "item": {"phase": "commentary"}},
        {"type": "response.output_item.added", "item": {}},
        {"type": "response.reasoning_text.delta", "delta": "r"},
        {"type": "response.output_text.delta", "delta": None},
    )
    closing = ({"type": "response.completed", "response": {"output": [{"type": "message", "content": []}]}},)

    def text(self, text, number):
        return {"type": "response.output_text.delta", "sequence_number": number, "delta": text}


every_format = pytest.mark.parametrize("api", [Chat(), Messages(), Responses()], ids=lambda api: type(api).__name__)


def framed(event):
    if isinstance(event, bytes):
        return event
    name = b"event: %b\n" % event["type"].encode() if "type" in event else b""
    return b"%bdata: %b\n\n" % (name, msgspec.json.encode(event))


def read(api, reads, *, joins=False):
    """The reply, what a listener heard, and which reads were progress."""
    heard = Heard()
    heard.joins_chunks = joins
    stream = api.codec.stream(ASK, heard)
    progress = [stream.feed(data, at) for at, data in enumerate(reads)]
    return stream.finish(), heard.chunks, progress


@every_format
@pytest.mark.parametrize("seed", range(12))
def test_a_template_changes_nothing_that_is_read_or_heard(api, seed, monkeypatch):
    chance = random.Random(seed)
    body = [api.text(chance.choice(TEXTS), number) for number in range(150)]
    for _ in range(seed % 4):
        body.insert(chance.randrange(len(body)), chance.choice(api.others))
    events = [*map(framed, [*api.opening, *body, *api.closing, *[api.text("late", 0)] * 60])]
    data = b"".join(events)
    cuts = [chance.randrange(len(event)) if chance.random() < 0.1 else 0 for event in events]
    ways = [[part for event, cut in zip(events, cuts, strict=True) for part in (event[:cut], event[cut:]) if part]]
    ways += [[data[start : start + size] for start in range(0, len(data), size)] for size in (len(data), 2500, 7)]
    quickly = [read(api, reads, joins=joins) for reads in ways for joins in (False, True)]
    monkeypatch.setattr(TextEvents, "template", lambda self, data: None)
    assert quickly == [read(api, reads, joins=joins) for reads in ways for joins in (False, True)]


@every_format
@pytest.mark.parametrize("together", [False, True])
def test_few_events_of_a_run_are_decoded_in_full(api, together, monkeypatch):
    taken, take = [], api.codec.reader.take
    monkeypatch.setattr(api.codec.reader, "take", lambda *given: taken.extend(given[1]) or take(*given))
    events = [*map(framed, [*api.opening, *(api.text(f"{n} ", n) for n in range(200)), *api.closing])]
    _, chunks, _ = read(api, [b"".join(events)] if together else events)
    assert "".join(text for _, text, _ in chunks) == "".join(f"{n} " for n in range(200))
    assert len(taken) < 10


@every_format
def test_a_failure_in_the_middle_of_a_run_is_raised(api):
    body = [api.text("a", number) for number in range(100)]
    body[30] = {"type": "error", "error": {"message": "it broke"}}
    data = b"".join(map(framed, [*api.opening, *body, *api.closing]))
    assert "it broke" in str(failure(streamed, api.codec, data))
