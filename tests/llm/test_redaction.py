import json
import re
from types import SimpleNamespace as Hook

import pytest
from msgspec.structs import replace

from streamflow import Tool
from streamflow.errors import ConfigError
from streamflow.llm.messages import AssistantMessage, ImagePart, ImageURL, Opaque, TextPart, UserMessage
from tests.llm.support import raw_call, run


def redact(text):
    return re.sub(r'\bsécret\b|4111\d{12}|"pin": ?"\d+"', "X", text)


async def test_no_redacted_text_leaves_and_the_transcript_keeps_it():
    echo = Tool("echo", "a sécret", {"properties": {"title": {"description": "sécret"}}}, lambda arguments: arguments)
    made = raw_call("echo", json.dumps({"sécret": ["line\nsécret"], "card": 4111111111111111}))
    reply = AssistantMessage("sécret", "sécret", (made,), Opaque("x", "sécret"))
    turn = (TextPart("sécret"), ImagePart(ImageURL("https://example.com/sécret")))
    hook = Hook(prepare_step=lambda _, request: replace(request, messages=[UserMessage("sécret"), *request.messages]))
    schema = {"description": "sécret"}
    settings = {"system": "sécret", "tools": [echo], "hooks": hook, "output_schema": schema}
    result, requests = await run([reply, "1"], [turn], redact=redact, **settings)
    assert not re.search("cret|4111", repr(requests))
    assert json.loads(requests[1].messages[3].tool_calls[0].function.arguments) == {"X": ["line\nX"], "card": "X"}
    assert result.messages[1:3] == (UserMessage(turn), reply)
    assert "line\\nsécret" in result.messages[3].content


async def test_a_pattern_may_span_a_key_and_its_value():
    echo = Tool("echo", "", {}, lambda arguments: arguments)
    _, requests = await run([raw_call("echo", '{"pin": "9876"}'), "done"], tools=[echo], redact=redact)
    assert "9876" not in repr(requests)
    assert json.loads(requests[1].messages[1].tool_calls[0].function.arguments) == {}


async def test_an_unchanged_message_keeps_its_signature():
    reply = AssistantMessage("fine", opaque=Opaque("x", "signature"))
    _, requests = await run([reply, "done"], ["1", "2"], redact=redact)
    assert requests[1].messages[1] == reply


async def test_a_function_that_returns_no_text_is_refused():
    with pytest.raises(ConfigError, match="returns a string"):
        await run(["a"], redact=lambda text: None)


@pytest.mark.parametrize(
    "shape", ["{0}\n{0}", "[{0}, NaN]", "[{0}, {{", "got {0}", "[" * 2000 + "{0}" + "]" * 2000], ids=range(5)
)
async def test_escapes_hide_nothing_in_a_result_that_is_not_quite_json(shape):
    result = shape.format(json.dumps({"note": "a\nsécret", "kept": "é"}))
    read = Tool("read", "", {}, lambda arguments: result)
    _, requests = await run([raw_call("read", ""), "done"], tools=[read], redact=redact)
    assert requests[1].messages[-1].content == result.replace("s\\u00e9cret", "X")


async def test_a_long_conversation_is_redacted_a_message_at_a_time():
    seen = []
    turns = [f"turn {n}" for n in range(10)]
    _, requests = await run(["ok"] * 10, turns, redact=lambda text: seen.append(text) or text.upper())
    assert [message.content for message in requests[-1].messages[::2]] == [turn.upper() for turn in turns]
    assert len(seen) == 19
