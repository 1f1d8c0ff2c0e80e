import gc
import json
import weakref

import pytest

from streamflow.errors import ConfigError
from streamflow.jobs.inputs import InputOptions, read_prompts, to_prompt
from streamflow.jobs.rows import InputError, Prompt
from streamflow.llm.messages import AssistantMessage, ImagePart, ImageURL, TextPart, UserMessage
from tests.inputs.reading import asked, read, read_file

USER, ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}
EARLIER = {"messages": [USER, ANSWER], "metadata": {"index": 0, "input": {"topic": "sky"}}}


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("a", Prompt(("a",))),
        ({"prompt": ["a", "b"], "system": "s"}, Prompt(("a", "b"), system="s")),
        ({"prompt": "a", "metadata": {"k": 1}, "id": "007"}, Prompt(("a",), {"k": 1, "id": "007"})),
        ({"prompt": "a", "metadata": {"id": 1}, "id": 2}, Prompt(("a",), {"metadata": {"id": 1}, "id": 2})),
        ({"prompt": "a", "metadata": "x", "system": ""}, Prompt(("a",), {"metadata": "x"})),
        ({"messages": [{"role": "developer", "content": "s"}, USER]}, Prompt(("Why?",), system="s")),
        ({"prompt": [USER]}, Prompt(("Why?",))),
        ({"prompt": [{"type": "text", "text": "a"}]}, Prompt(((TextPart("a"),),))),
        (Prompt(("a", (TextPart("b"),)), {"k": 1}, (UserMessage("u"), AssistantMessage("v")), "s", "db", 9), None),
    ],
)
def test_forms_of_a_row(value, expected):
    assert to_prompt(value) == (expected or value)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("", "empty"),
        ("\ud83d", "surrogate"),
        (b"a", "not bytes"),
        (None, "not null"),
        (Prompt(), "empty"),
        (Prompt(("a",), {"k": object()}), "type object"),
        ({"prompt": ["a", ""]}, "empty"),
        ({"prompt": "a", "system": 1}, "'system' must be text"),
        ({"messages": [{"role": "bot", "content": "a"}]}, "message 1: its role"),
        (EARLIER, "nothing new to ask"),
    ],
)
def test_a_bad_value_is_refused_with_its_place(value, message):
    with pytest.raises(InputError, match=f"^here:3: .*{message}"):
        to_prompt(value, "here", 3)


def test_the_value_is_copied():
    value = {"prompt": "a", "metadata": {"tags": []}}
    to_prompt(value).metadata["tags"].append(1)
    assert value == {"prompt": "a", "metadata": {"tags": []}}


def test_a_conversation_may_end_in_a_tool_result():
    call = {"id": "c", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    result = {"role": "tool", "tool_call_id": "c", "content": "2"}
    prompt = to_prompt({"messages": [USER, {"role": "assistant", "tool_calls": [call]}, result]})
    assert prompt.turns == ()
    assert prompt.messages[1].tool_calls[0].function.arguments == '{"a":1}'
    assert prompt.messages[2].name == "add"


async def test_images_are_found_beside_the_file_and_must_be_images(tmp_path):
    (tmp_path / "cat.png").write_bytes(b"\x89PNG")
    (tmp_path / "notes.png").write_text("private")
    images = [["cat.png", "https://example.com/a.jpg"], "notes.png", "gone.png"]
    lines = "\n".join(json.dumps({"prompt": "What?", "images": each}) for each in images)
    good, other, gone = await read_file(tmp_path, "a.jsonl", lines)
    urls = ["data:image/png;base64,iVBORw==", "https://example.com/a.jpg"]
    assert good.turns == ((TextPart("What?"), *(ImagePart(ImageURL(url)) for url in urls)),)
    assert "is no PNG" in str(other.error)
    assert "no image file" in str(gone.error)


async def test_special_columns_can_be_made_plain():
    (prompt,) = await read([{"prompt": "a", "system": "Linux", "images": 3}], system_field="", image_field="")
    assert (prompt.system, prompt.metadata) == (None, {"system": "Linux", "images": 3})


async def test_a_template_fills_in_values_as_text_and_fails_a_row_that_lacks_one():
    prompts = await read([{"topic": "{{ 7 * 7 }}"}, {"other": 1}, {"topic": None}], template="On {{ topic }}")
    assert asked(prompts) == ["On {{ 7 * 7 }}", None, None]
    assert [prompt.metadata for prompt in prompts] == [{"topic": "{{ 7 * 7 }}"}, {"other": 1}, {"topic": None}]
    assert "'topic' is undefined; the row has 'other'" in str(prompts[1].error)


async def test_a_template_from_a_file(tmp_path):
    (path := tmp_path / "a.j2").write_text("Translate: {{ prompt }}\n")
    assert asked(await read(["a"], template_file=path)) == ["Translate: a"]


@pytest.mark.parametrize(
    "options",
    [
        {"template": "prompt.j2"},
        {"template": "On {topic}"},
        {"template": "{{ topic"},
        {"template_file": "absent.j2"},
        {"follow_up": True},
        {"encoding": "latin-99"},
        {"delimiter": "ab"},
    ],
)
def test_wrong_options_are_refused_before_reading(options):
    with pytest.raises(ConfigError):
        read_prompts(["a"], InputOptions.parse(options))


async def test_a_template_starts_anew_from_an_earlier_answer():
    (critique,) = await read([EARLIER], template="{{ topic }}: {{ prompt }} {{ answer }}")
    assert (critique.messages, critique.turns) == ((), ("sky: Why? Because.",))
    second = {"messages": [USER, {"role": "assistant", "content": "Short."}], "metadata": {"input": critique.metadata}}
    assert asked(await read([second], template="{{ topic }} {{ input.answer }} {{ answer }}")) == [
        "sky Because. Short."
    ]


async def test_a_follow_up_continues_an_earlier_conversation():
    (by_template,) = await read([EARLIER], template="Sure?", follow_up=True)
    (by_key,) = await read([EARLIER | {"prompt": "Sure?"}])
    assert by_template == by_key
    assert (by_key.messages, by_key.turns) == ((UserMessage("Why?"), AssistantMessage("Because.")), ("Sure?",))


def test_a_refused_prompt_does_not_keep_its_error_alive():
    with pytest.raises(InputError) as raised:
        to_prompt({"prompt": ""})
    error = weakref.ref(raised.value)
    del raised
    gc.collect()
    assert error() is None
