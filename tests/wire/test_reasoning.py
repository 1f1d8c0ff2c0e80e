"""Reasoning lands in `thinking` and the answer in `content`, whichever marks a model's family uses."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamflow.llm.messages import UserMessage
from streamflow.llm.model import Request
from streamflow.wire.chat import ChatCodec
from streamflow.wire.reasoning import MARKS
from tests.wire.frames import Heard, chat_reply, delta, sent, sse, streamed

CODEC = ChatCodec("m")
FINAL = "<|start|>assistant<|channel|>final<|message|>It is 4."
OPENED = [
    "<think>Add them.</think>It is 4.",
    "\n<think>\nAdd them.\n</think>\n\nIt is 4.",
    "<think> Add them. </think> It is 4.",
    "<thought>Add them.</thought>It is 4.",
    "[THINK]Add them.[/THINK]It is 4.",
    "◁think▷Add them.◁/think▷It is 4.",
    "<|channel>thought\nAdd them.<channel|>It is 4.",
    "<seed:think>Add them.</seed:think>It is 4.",
    f"<|channel|>analysis<|message|>Add them.<|end|>{FINAL}<|return|>",
    "<|open|>think<|sep|>Add them.<|close|>think<|sep|><|open|>response<|sep|>It is 4.<|close|>response<|sep|>",
    "<|START_THINKING|>Add them.<|END_THINKING|><|START_RESPONSE|>It is 4.<|END_RESPONSE|>",
    "<|START_THINKING|>Add them.<|END_THINKING|><|START_TEXT|>It is 4.<|END_TEXT|>\n",
    "<think:opensource>Add them.</think:opensource>It is 4.",
    " to=self<|message|>Add them.<|eom|><|start|>assistant to=user<|message|>It is 4.<|eot|>",
    "<|content_thinking|>Add them.<|end_message|><|message_model|><|content_text|>It is 4.<|end_message|>",
]


def said(content, prompt="hi", **fields):
    message = chat_reply(Request([UserMessage(prompt)]), content=content, **fields).message
    return message.content, message.thinking


@pytest.mark.parametrize("content", OPENED)
def test_reasoning_in_any_familys_marks_is_set_apart_also_for_a_listener(content):
    assert said(content) == ("It is 4.", "Add them.")
    streamed(CODEC, sse(*(delta(content=each) for each in content), delta("stop")), listen=(heard := Heard()))
    assert (heard.text, heard.thinking.strip()) == ("It is 4.", "Add them.")


@pytest.mark.parametrize(
    "content",
    [
        "Add them.</think>It is 4.",
        "Add them.\n</think>\n\nIt is 4.",
        "Add them. </think>\nIt is 4.",
        "Add them.[/THINK]It is 4.",
        "Add them.<channel|>It is 4.",
        f"Add them.<|end|>{FINAL}",
        "analysisAdd them.assistantfinalIt is 4.",
        "<think>Add them.</think>It is 4.</think>",
    ],
)
def test_a_closing_mark_ends_reasoning_that_the_template_opened(content):
    assert said(content) == ("It is 4.", "Add them.")


@pytest.mark.parametrize(
    ("content", "prompt"),
    [
        ("End it with </think> as usual.", "hi"),
        ("End it with `</think>`.", "hi"),
        ("Write `a</think>b` there.", "hi"),
        ('It is called "</think>".', "hi"),
        ("```\n</think>\n```", "hi"),
        ("So:\n<think>\nx\n</think>\ny", "hi"),
        ('{"tag": "a</think>b"}', "hi"),
        ("a</think>b", "Repeat a</think>b"),
        ("<thinking>a</thinking>b", "Plan in <thinking> tags."),
        ("analysis of variance", "hi"),
    ],
)
def test_a_mark_that_is_only_spoken_of_stays_text(content, prompt):
    assert said(content, prompt) == (content, None)


@pytest.mark.parametrize(
    "thought", ["Not `</think>` yet.", "Is </think> a tag?", "```\n</think>\n```", "An open ``` fence.", "One ` tick."]
)
def test_quoted_marks_and_stray_quotes_do_not_move_the_end_of_reasoning(thought):
    assert said(f"<think>{thought}</think>It is 4.") == ("It is 4.", thought)


@pytest.mark.parametrize("thought", ["One ` tick.", "An open\n```py\nfence."])
def test_a_quote_that_is_never_closed_does_not_hide_a_closing_mark(thought):
    assert said(f"{thought}</think>It is 4.") == ("It is 4.", thought)


def test_reasoning_that_is_closed_twice_ends_at_the_second_mark():
    assert said("<think>Add.</think>Check.</think>It is 4.") == ("It is 4.", "Add.Check.")


@pytest.mark.parametrize(
    ("content", "text", "thinking"),
    [
        ("<think>cut off", None, "cut off"),
        ("<think>no `</think>` y", None, "no `</think>` y"),
        ("<think>\n</think>a", "a", None),
    ],
)
def test_unclosed_or_empty_reasoning(content, text, thinking):
    assert said(content) == (text, thinking)


@pytest.mark.parametrize(
    ("field", "content", "thinking"),
    [
        ("Add them.", "</think>\n\nIt is 4.", "Add them."),
        ("Add them.", "It is 4.</think>", "Add them."),
        ("Add them.", "<think>Add them.</think>It is 4.", "Add them."),
        ("Not `", "` yet.</think>It is 4.", "Not `` yet."),
    ],
)
def test_marks_left_over_beside_a_reasoning_field_leave_the_answer(field, content, thinking):
    assert said(content, reasoning_content=field) == ("It is 4.", thinking)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Add them."}]},
        {"type": "reasoning", "text": "Add them."},
        {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Add them."}]},
        {"type": "thinking", "thinking": "Add them."},
        {"type": "text", "text": "Add them.", "thought": True},
    ],
)
def test_a_content_part_of_reasoning_is_no_answer(part):
    assert said([part, {"type": "text", "text": "It is 4."}]) == ("It is 4.", "Add them.")


@pytest.mark.parametrize("field", ["thinking", "reasoning_text"])
def test_reasoning_in_a_field_of_another_name_is_kept(field):
    assert said("It is 4.", **{field: "Add them."}) == ("It is 4.", "Add them.")


def test_a_structured_answer_that_came_as_reasoning_is_taken():
    request = Request([], output_schema={"type": "object"})
    message = chat_reply(request, content="", reasoning_content='{"sum": 4}').message
    assert (message.content, message.thinking) == ('{"sum": 4}', None)
    assert sent(CODEC, Request([message]))["messages"] == [{"role": "assistant", "content": '{"sum": 4}'}]
    assert chat_reply(request, content="", reasoning_content="Hm, {}").text == ""
    assert chat_reply(request, "length", content="", reasoning_content="{}").text == ""


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.sampled_from(MARKS), st.lists(st.integers(0, 9), max_size=7), st.integers(1, 9))
def test_a_listener_hears_what_the_reply_holds(marks, picks, size):
    tokens = [marks.opening, marks.closing, marks.closing, marks.closing[:3], " ", "a", "`", "\n", FINAL, "<|end|>"]
    text, heard = marks.opening + "".join(tokens[pick] for pick in picks), Heard()
    pieces = [delta(content=text[start : start + size]) for start in range(0, len(text), size)]
    reply = streamed(CODEC, sse(*pieces, delta("stop")), listen=heard)
    if heard.text != reply.text:  # a second closing mark comes too late for a listener
        assert any(each.closing in heard.text for each in MARKS)
        assert reply.text in heard.text
    else:
        assert heard.thinking.strip() == (reply.message.thinking or "")
