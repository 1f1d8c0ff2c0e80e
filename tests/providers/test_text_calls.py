import pytest

from streamflow.providers.text_tools import LiveAnswer, read_constrained, read_free
from tests.wire.frames import Heard

LONG_NAME = "f" * 64


def hear(text, size, *, constrained=False):
    """The answer and the calls in `text`, once a listener has been shown to hear just that answer."""
    answer, calls = read_constrained(text, None) if constrained else read_free(text, {"f", LONG_NAME})
    live = LiveAnswer(heard := Heard(), constrained)
    for start in range(0, len(text), size):
        live.chunk(0.0, text[start : start + size], "")
    live.finish(answer)
    assert heard.text == answer
    return answer, calls


@pytest.mark.parametrize("before", ["\n", "\n   ", "\n" * 70, " <tool_call>\n", "\n```json\n"])
def test_a_listener_hears_no_part_of_a_call_with_a_long_name(before):
    answer, [call] = hear(f'One moment.{before}{{"name": "{LONG_NAME}", "arguments": {{}}}}', 1)
    assert (answer, call.function.name) == ("One moment.", LONG_NAME)


@pytest.mark.parametrize(
    ("written", "answer"), [(r"a\ud8zz\ude00", "a"), (r'\ud83d\ud83d\ude00"}', "\ufffd\U0001f600")]
)
def test_a_broken_escape_in_an_answer_is_no_error(written, answer):
    assert hear('{"answer": "' + written, 1, constrained=True)[0] == answer


def test_a_lone_surrogate_in_a_call_is_replaced():
    _, [call] = read_constrained(r'{"name": "\ud800", "arguments": "\ud800"}', None)
    assert (call.function.name, call.function.arguments) == ("\ufffd", "\ufffd")


@pytest.mark.parametrize(
    ("text", "size"), [("a" + " " * 10**6 + "b", 100), ("<b> " * 10**6, 10**7)], ids=["blank", "tags"]
)
def test_megabytes_that_look_like_the_start_of_a_call_are_passed_on(text, size):
    assert hear(text, size) == (text, ())
