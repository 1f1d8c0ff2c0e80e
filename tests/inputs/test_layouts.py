"""The rows of public datasets, as they come."""

import json

import pytest

from streamflow.jobs.inputs import InputOptions, read_prompts, to_prompt
from streamflow.jobs.rows import InputError, Prompt
from streamflow.llm.messages import AssistantMessage, UserMessage
from streamflow.llm.model import ToolSpec
from tests.inputs.reading import asked, read, read_file

SAID = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello"), ("user", "Why?"), ("assistant", "Because.")]
MESSAGES = [{"role": role, "content": text} for role, text in SAID]
SHAREGPT = [{"from": {"user": "human", "assistant": "gpt"}.get(role, role), "value": text} for role, text in SAID]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "weather", "description": "Look it up.", "parameters": SCHEMA}
TOOL = ToolSpec("weather", "Look it up.", SCHEMA)


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"messages": MESSAGES}, {}),
        ({"prompt": "Hi", "messages": MESSAGES}, {}),
        ({"conversations": SHAREGPT}, {}),
        ({"conversation": [message | {"toxic": False} for message in MESSAGES]}, {}),
        ({"chosen": MESSAGES}, {"prompt_field": "chosen"}),
        ({"dialogue": SHAREGPT}, {"prompt_field": "dialogue"}),
    ],
)
async def test_a_finished_conversation_is_answered_anew_only_when_asked(row, options):
    with pytest.raises(InputError, match="--regenerate last or --regenerate all"):
        await read([row], **options)
    (last,), (each,) = [await read([row], regenerate=which, **options) for which in ("last", "all")]
    assert (last.messages, last.turns) == ((UserMessage("Hi"), AssistantMessage("Hello")), ("Why?",))
    assert (each.messages, each.turns) == ((), ("Hi", "Why?"))
    assert last.system == each.system == "Be brief."


async def test_a_prompt_that_repeats_the_conversation_is_refused_before_any_row(tmp_path):
    rows = [{"prompt": "Other", "messages": MESSAGES}, {"prompt": " hi\n", "messages": MESSAGES}]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for source in (path, rows):
        with pytest.raises(InputError, match=r":2: 'prompt' repeats the first user turn"):
            await anext(aiter(read_prompts(source)))
    _, alone = await read(rows, template="{{ prompt }}")
    _, again = await read(rows, template="{{ prompt }}", follow_up=True)
    assert (len(alone.messages), len(again.messages)) == (0, 4)
    assert asked(await read(iter(rows))) == ["Other", None]  # a row has gone on by then


async def test_a_system_column_of_single_words_must_be_confirmed(tmp_path):
    content = "prompt,system\na,ios\nb,linux\nc,Windows 11\nd,\n"
    with pytest.raises(InputError, match=r"a\.csv:2: .*\('ios', 'linux'\).*--system-field '',.*--system-field system"):
        await read_file(tmp_path, "a.csv", content)
    assert (await read_file(tmp_path, "a.csv", content, system_field="system"))[0].system == "ios"
    systems = ["Be brief.", "你是一个助手"]
    for rows in ([{"prompt": "a", "system": text}] for text in systems):
        assert (await read(rows))[0].system == rows[0]["system"]
    assert (await read([Prompt(("a",), system="Terse")]))[0].system == "Terse"


def test_sharegpt_calls_are_paired_with_their_results():
    call = json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})
    turns = [("human", "Rain?"), ("function_call", call), ("observation", "wet")]
    row = {"conversations": [{"from": who, "value": text} for who, text in turns], "tools": json.dumps([WEATHER])}
    prompt = to_prompt(row)
    _, asking, result = prompt.messages
    assert asking.tool_calls[0].function.arguments == '{"city":"Oslo"}'
    assert (result.tool_call_id, result.name, result.content) == (asking.tool_calls[0].id, "weather", "wet")
    assert prompt.tools == (TOOL,)


async def test_alpaca(tmp_path):
    rows = [
        {"instruction": "Translate.", "input": "Hallo", "output": "Hello"},
        {"instruction": "Greet.", "input": "", "output": "Hi"},
        {"instruction": "Again.", "output": "Hi", "history": [["Greet.", "Hi"]]},
    ]
    prompts = await read(rows)
    assert asked(prompts) == ["Translate.\n\nHallo", "Greet.", "Again."]
    assert (prompts[0].metadata, prompts[2].messages) == (rows[0], (UserMessage("Greet."), AssistantMessage("Hi")))
    assert asked(await read_file(tmp_path, "a.csv", "Instruction,Input\nAdd.,1 2\n")) == ["Add.\n\n1 2"]
    with pytest.raises(InputError, match="--template"):
        await read([{"instruction": "Who?", "context": "Ann did.", "response": "Ann"}])


async def test_a_line_of_an_openai_batch():
    tools = [{"type": "function", "function": WEATHER}]
    body = {"model": "gpt-4o", "messages": MESSAGES[:2], "tools": tools, "max_tokens": 9, "stream": False}
    line = {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body}
    (prompt,) = await read([line])
    assert (prompt.system, prompt.turns, prompt.tools) == ("Be brief.", ("Hi",), (TOOL,))
    assert (prompt.parameters, prompt.metadata) == ({"max_tokens": 9}, {"custom_id": "a", "model": "gpt-4o"})
    with pytest.raises(InputError, match="not '/v1/embeddings'"):
        await read([line | {"url": "/v1/embeddings", "body": {"input": "a"}}])


@pytest.mark.parametrize(
    ("tools", "expected"),
    [
        ([WEATHER], (TOOL,)),
        ([{"name": "weather", "description": "Look it up.", "input_schema": SCHEMA}], (TOOL,)),
        ([WEATHER | {"parameters": SCHEMA | {"properties": SCHEMA["properties"] | {"other": None}}}], (TOOL,)),
        (["hammer", "saw"], ()),
        ([{"name": "hammer", "description": "Heavy."}], ()),
        ("[unknown]", ()),
    ],
)
def test_a_rows_tools_count_only_if_they_are_definitions(tools, expected):
    prompt = to_prompt({"prompt": "a", "tools": tools})
    assert (prompt.tools, prompt.metadata) == (expected, {} if expected else {"tools": tools})
    assert to_prompt(prompt) == prompt


async def test_tools_that_no_provider_takes_are_refused_with_a_way_out():
    rows = [{"prompt": "a", "tools": [{"name": "weather", "parameters": {"city": {"type": "str"}}}]}]
    with pytest.raises(InputError, match="--tools-field ''"):
        await read(rows)
    assert (await read(rows, tools_field=""))[0].tools == ()


async def test_a_template_that_starts_anew_leaves_a_conversations_tools_behind():
    rows = [{"messages": MESSAGES, "tools": [WEATHER]}]
    assert (await read(rows, template="Judge {{ answer }}"))[0].tools == ()
    assert (await read(rows, template="Sure?", follow_up=True))[0].tools == (TOOL,)


async def test_a_rows_parameters(tmp_path):
    content = 'prompt,settings\na,"{""seed"": 1}"\nb,\nc,"{""model"": ""dear""}"\nd,hot\n'
    own, none, *bad = await read_file(tmp_path, "a.csv", content, parameters_field="settings")
    assert (own.parameters, own.metadata, none.parameters) == ({"seed": 1}, {}, None)
    assert "cannot set 'model'" in str(bad[0].error)
    assert "a.csv:5: " in str(bad[1].error)
    with pytest.raises(InputError, match="no 'setings' among the columns"):
        await read_file(tmp_path, "a.csv", content, parameters_field="setings")


@pytest.mark.parametrize(
    ("row", "advice"),
    [
        ({"id": "a", "conversations": SHAREGPT}, "--regenerate last"),
        ({"question_id": 81, "category": "writing", "turns": ["a", "b"]}, "pass --prompt-field 'turns'"),
        ({"timestamp": 0, "input_length": 6755, "hash_ids": [0, 1]}, "none of them holds text: this may be a trace"),
    ],
)
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
async def test_a_well_known_file_is_told_what_would_read_it(tmp_path, row, advice, count, name):
    with pytest.raises(InputError, match=advice):
        await read_file(tmp_path, name, f"{json.dumps(row)}\n" * count)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"prompt_field": "q"}, "the system prompt from 'System'; the prompt from 'Q'; passed on: 'id'"),
        ({"template": "{{ q }}", "system_field": ""}, "the template takes 'q'; passed on: 'id', 'System'"),
    ],
)
async def test_the_reader_says_which_columns_it_uses(tmp_path, options, expected):
    (path := tmp_path / "a.csv").write_text("id,Q,System\n1,a,Be brief.\n")
    reader = read_prompts(path, InputOptions.parse(options))
    assert [reader.describe() async for _ in reader] == [f"Reading {path}: {expected}"]


@pytest.mark.parametrize(
    ("template", "expected"), [(None, "each line is a prompt"), ("Say {{ prompt }}", "each line fills the template")]
)
async def test_a_text_file_is_described_without_columns(tmp_path, template, expected):
    (path := tmp_path / "a.txt").write_text("Why is the sky blue?\n")
    reader = read_prompts(path, InputOptions(template=template))
    assert [reader.describe() async for _ in reader] == [f"Reading {path}: {expected}"]
