import pytest

from streamflow.errors import Disposition
from streamflow.llm.errors import ProviderError
from streamflow.wire.chat import ChatCodec
from tests.wire.frames import ASK, DONE, Heard, delta, sse, streamed

CODEC = ChatCodec("m")
MIB = 1 << 20


@pytest.mark.parametrize("ending", [b"\n", b"\r\n"])
def test_every_legal_framing_survives_a_split_at_any_byte(ending):
    data = (
        b": keep-alive\n\n\n"
        b'event: message\nid: 1\ndata:{"choices":[{"delta":\ndata: {"content":"caf\xc3\xa9"}}]}\n\n'
        + sse(delta(content="\u2028\U0001f600 data: [DONE]\r\n"), delta("stop"))
        + b"data:[DONE]\n\n"
    ).replace(b"\n", ending)
    for cut in range(len(data)):
        stream = CODEC.stream(ASK)
        stream.feed(data[:cut])
        stream.feed(data[cut:])
        assert stream.finish().text == "café\u2028\U0001f600 data: [DONE]\r\n"


def test_the_last_event_needs_no_blank_line():
    assert streamed(CODEC, sse(delta("stop", content="a")).rstrip()).text == "a"


def test_nothing_after_the_end_is_read():
    assert streamed(CODEC, sse(delta(content="a")) + DONE + b"data: junk\n\n", 5).text == "a"


def test_one_line_of_a_megabyte():
    assert streamed(CODEC, sse(delta("stop", content="x" * MIB)), 4096).text == "x" * MIB


@pytest.mark.parametrize("piece", [b"x" * MIB, sse(delta(content="x" * MIB))], ids=["one event", "many events"])
def test_a_stream_past_the_limit_is_refused(piece):
    stream = CODEC.stream(ASK)
    with pytest.raises(ProviderError, match="64 MiB") as caught:
        for _ in range(73):
            stream.feed(piece)
    assert caught.value.disposition is Disposition.FAIL_ROW


def test_framing_does_not_count_toward_the_limit():
    stream = CODEC.stream(ASK)
    piece = sse({"padding": "x" * MIB, **delta(content="a")})
    for _ in range(66):
        stream.feed(piece)
    stream.feed(DONE)
    assert stream.finish().text == "a" * 66


def test_only_output_is_progress():
    stream = CODEC.stream(ASK)
    idle = [b": OPENROUTER PROCESSING\n\n", b"\n", sse(delta(role="assistant", content="")), sse({"choices": []})]
    assert not any(stream.feed(data) for data in idle)
    call = {"index": 0, "function": {"arguments": "{"}}
    assert all(stream.feed(sse(d)) for d in (delta(content="a"), delta(reasoning="b"), delta(tool_calls=[call])))


def test_a_stream_that_ends_just_past_the_limit_is_refused():
    stream, piece = CODEC.stream(ASK), sse(delta("stop", content="x" * MIB))
    for _ in range(63):
        stream.feed(piece)
    stream.feed(sse({"padding": "x" * MIB}))
    stream.feed(piece * 2)
    with pytest.raises(ProviderError, match="64 MiB"):
        stream.finish()


def test_a_listener_that_joins_chunks_hears_a_read_s_text_at_once_and_in_order():
    heard = Heard()
    heard.joins_chunks = True
    deltas = delta(content="a"), delta(content="b"), delta(reasoning="c"), delta(content="d"), delta(content="e")
    CODEC.stream(ASK, heard).feed(sse(*deltas), 1.0)
    assert heard.chunks == [(1.0, "ab", ""), (1.0, "", "c"), (1.0, "de", "")]
