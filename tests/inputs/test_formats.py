import csv
import gzip
import io
import json
import tracemalloc
from contextlib import aclosing

import msgspec
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from streamflow.jobs.inputs import csv_rows, json_rows, read_prompts, source
from streamflow.jobs.rows import InputError
from tests.datasets.samples import job
from tests.inputs.reading import asked, read, read_file

ROWS = [{"id": "007", "prompt": "Café, why?"}, {"id": "1.50", "prompt": 'Say "hi"\nin two lines'}]
CSV = 'id,prompt\n007,"Café, why?"\n1.50,"Say ""hi""\nin two lines"\n'
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CLEAN = {
    "a.jsonl": JSONL,
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "objects.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "wrapped.json": json.dumps({"version": 1, "tags": ["a"], "data": ROWS, "more": {"data": [1]}}),
    "wrapped-unnamed": json.dumps({"anything": ROWS}, indent=2),
    "jsonl-unnamed": JSONL,
    "a.csv": CSV,
    "csv-unnamed": CSV,
    "a.tsv": 'id\tprompt\n007\tCafé, why?\n1.50\t"Say ""hi""\nin two lines"\n',
    "excel.txt": 'id\tprompt\n007\tCafé, why?\n1.50\t"Say ""hi""\nin two lines"\n',
    "semicolons.csv": 'sep=;\nid;prompt\n007;Café, why?\n1.50;"Say ""hi""\nin two lines"\n',
    "header.csv": CSV.replace("prompt", " Prompt "),
    "key.jsonl": JSONL.replace('"prompt"', '"Prompt"'),
    "titled.csv": "Our prompts,\n\n" + CSV + ",\n",
    "repeated.csv": CSV.replace("1.50", "id,prompt\n1.50"),
    "spaced.csv": 'id, prompt\n007, "Café, why?"\n1.50, "Say ""hi""\nin two lines"\n',
    "padded.csv": 'id,prompt,,\n007,"Café, why?",,\n1.50,"Say ""hi""\nin two lines"\n',
}
SAVINGS = {
    "as it is": str.encode,
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "UTF-16 with no BOM": lambda text: text.encode("utf-16-be"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no last newline": lambda text: text.rstrip("\n").encode(),
    "blank lines": lambda text: f"\n{text}\n \n".encode(),
    "fenced": lambda text: f"```data\n{text}\n```\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
}


@pytest.mark.parametrize("name", CLEAN)
async def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name):
    for how, save in SAVINGS.items():
        prompts = await read_file(tmp_path, name, save(CLEAN[name]))
        assert asked(prompts) == [row["prompt"] for row in ROWS], how
        assert [prompt.metadata for prompt in prompts] == [{"id": "007"}, {"id": "1.50"}], how


@pytest.mark.parametrize("name", ["a.jsonl", "indented.json", "a.csv"])
@pytest.mark.parametrize("block", [4, 5, 7])
async def test_blocks_may_end_anywhere(tmp_path, monkeypatch, name, block):
    expected = await read_file(tmp_path, name, CLEAN[name])
    monkeypatch.setattr(source, "BLOCK", block)
    assert await read_file(tmp_path, name, CLEAN[name].replace("\n", "\r\n").encode("utf-16")) == expected


TEXT = st.text("a7é😀 \n\t,;|\"'\\[]{}\u2028", max_size=20)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=5), st.sampled_from(",;\t|"))
async def test_any_text_survives_a_table_and_an_array(tmp_path_factory, cells, delimiter):
    # In TSV, a cell with both tabs and line breaks may look like several rows, and is then refused.
    assume(delimiter != "\t" or not any({"\t", "\n"} <= set(cell) for row in cells for cell in row))
    rows = [{"prompt": f"{text}?", "note": note} for text, note in cells]
    writer = csv.DictWriter(table := io.StringIO(), ["prompt", "note"], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    for name, content in [("a.csv", table.getvalue()), ("a.json", json.dumps(rows, ensure_ascii=False))]:
        prompts = await read_file(tmp_path_factory.getbasetemp(), name, content)
        assert [{"prompt": prompt.turns[0], **prompt.metadata} for prompt in prompts] == rows


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"prompt": "caf\xe9"}', "--encoding cp1252"),
        (b'{"prompt": "cut', "not valid JSON"),
        (b'{"prompt": "\\ud83d"}', "surrogate"),
        (b'{"prompt": "a", "n": 1e999}', "infinite"),
        (b'{"prompt": "a", "n": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested too deeply"),
        (b'{"prompt": " "}', "empty"),
        (b'{"prompt": 7}', "not a number"),
        (b'{"question": "a"}', "'question'"),
        (b"[1]", "not a list"),
    ],
    ids=lambda value: str(value)[:30],
)
@pytest.mark.parametrize("place", [0, 1])
async def test_one_bad_line_fails_one_row(tmp_path, line, reason, place):
    lines = ['{"prompt": "é"}'.encode()] * 2
    lines.insert(place, line)
    prompts = await read_file(tmp_path, "a.jsonl", b"\n".join(lines))
    bad = prompts.pop(place)
    assert asked(prompts) == ["é", "é"]
    assert str(bad.error).startswith(f"{tmp_path / 'a.jsonl'}:{place + 1}: ")
    assert reason in str(bad.error)
    msgspec.json.encode([str(bad.error), bad.metadata])


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", None])
async def test_a_row_too_deep_to_be_written_back_fails_alone(tmp_path, name):
    lines = ['{"prompt": "a", "n": ' + "[" * depth + "]" * depth + "}" for depth in (199, 200)]
    content = "\n".join(lines) if name == "a.jsonl" else f"[{','.join(lines)}]"
    fits, deep = await (read_file(tmp_path, name, content) if name else read(json.loads(content)))
    assert fits.error is None
    assert "past the limit of 200 levels" in str(deep.error)


async def test_nan_is_a_missing_value(tmp_path):
    (prompt,) = await read_file(tmp_path, "a.jsonl", '{"prompt": "a", "score": NaN}')
    assert prompt.metadata == {"score": None}


async def test_a_bad_element_of_an_array_fails_one_row(tmp_path):
    prompts = await read_file(tmp_path, "a.json", '[\n"a",\n{"prompt": oops, "x": [1, "]"]},\n3,\n{"prompt": "b"}\n]')
    assert [(prompt.line, turn) for prompt, turn in zip(prompts, asked(prompts), strict=True)] == [
        (2, "a"),
        (3, None),
        (4, None),
        (5, "b"),
    ]


async def test_a_bad_row_of_a_table_costs_no_other(tmp_path):
    content = b'id,prompt\n1,"never closed\n2,b\n3,"c\nd"\n4,e,f\n5\n6,caf\xe9\n7,g\n'
    prompts = await read_file(tmp_path, "a.csv", content)
    assert asked(prompts) == [None, "b", "c\nd", None, None, None, "g"]
    assert [prompt.line for prompt in prompts] == [2, 3, 4, 6, 7, 8, 9]
    assert prompts[3].metadata == {"id": "4", "prompt": "e"}


@pytest.mark.parametrize(
    ("name", "delimiter", "encoding"), [("a.csv", ";", "utf-8-sig"), ("a.csv", ",", "utf-8"), ("a.txt", "\t", "utf-16")]
)
async def test_a_sheet_with_a_title_a_wrapped_heading_and_blank_edges(tmp_path, name, delimiter, encoding):
    saved = 'Spring;;;;\r\n;;;;\r\nPrompt;"Expected\nanswer";ID;;\r\n"a\nb";x;007;;\r\n;;;;\r\nc;;8;;note\r\n;;;;\r\n'
    prompts = await read_file(tmp_path, name, saved.replace(";", delimiter).encode(encoding))
    assert [(prompt.line, *prompt.turns, prompt.metadata) for prompt in prompts] == [
        (5, "a\nb", {"Expected\nanswer": "x", "ID": "007"}),
        (8, "c", {"Expected\nanswer": "", "ID": "8", "column_5": "note"}),
    ]


async def test_a_wide_table_keeps_every_column(tmp_path):
    names = [f"column number {n}" for n in range(10_000)]
    (prompt,) = await read_file(tmp_path, "a.csv", ",".join([*names, "Prompt"]) + "\n" + "x," * len(names) + "a")
    assert (prompt.turns, list(prompt.metadata)) == (("a",), names)


async def test_lines_that_each_leave_a_quote_open_fail_one_by_one(tmp_path):
    prompts = await read_file(tmp_path, "a.csv", "id,prompt\n" + '1,a","b\n' * 3 + "2,c\n")
    assert asked(prompts) == [None, None, None, "c"]


async def test_a_cell_past_the_limit_does_not_become_a_row_for_each_line(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_rows, "LINE_LIMIT", 100)
    with pytest.raises(InputError, match=r"a\.csv:3: the row is larger than the limit"):
        await read_file(tmp_path, "a.csv", 'prompt\na\n"' + "line\n" * 30 + '"\n')


async def test_a_code_page_is_named_and_never_guessed(tmp_path):
    content = "prompt\nZażółć\nplain\n".encode("cp1250")
    prompts = await read_file(tmp_path, "a.csv", content)
    assert asked(prompts) == [None, "plain"]
    assert "--encoding" in str(prompts[0].error)
    assert asked(await read_file(tmp_path, "a.csv", content, encoding="cp1250")) == ["Zażółć", "plain"]


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.txt", 'One, two\n\n"Three" {4}\nfive\u2028six', {}, ["One, two", '"Three" {4}', "five\u2028six"]),
        ("unnamed", "What is 2+2, and why?\nHi", {}, ["What is 2+2, and why?", "Hi"]),
        ("a.txt", "Answer\nBe fast, prompt, and kind", {}, ["Answer", "Be fast, prompt, and kind"]),
        ("a.txt", "cat\nprompt\nlate", {}, ["cat", "prompt", "late"]),
        ("a.csv", "Table 1\nprompt\na", {}, ["a"]),
        ("a.csv", '"Our prompts\n\nid,prompt\n1,a', {}, ["a"]),
        ("a.csv", "\n" * 50 + "id,prompt\n1,a", {}, ["a"]),
        ("a.csv", 'id,"The\nquestion"\n1,a', {"prompt_field": "the question"}, ["a"]),
        ("unnamed", "a,b", {"format": "text"}, ["a,b"]),
        ("a.csv", 'prompt\nOne, two; three\n"Four, five"\n', {}, ["One, two; three", "Four, five"]),
        ("a.tsv", 'prompt\tid\n"Hi" he said\t1\n', {}, ['"Hi" he said']),
        ("a.csv", "id^Question\n1^a", {"delimiter": "^", "prompt_field": "question"}, ["a"]),
        ("a.csv", "Saved,today\nid,prompt\n1,a", {"header_line": 2}, ["a"]),
        ("a.csv", "Title\nFirst Name,Topic\nAl,x", {"template": "{{ first_name }}: {{ topic }}"}, ["Al: x"]),
        ("a.csv", "First name,n\nAl,1", {"template": "{{ row['First name'] }}"}, ["Al"]),
        ("a.csv", "prompt,id\n" + "x" * 200_000 + ",1", {}, ["x" * 200_000]),
        ("a.json", json.dumps(["x" * 600_000, "y"]), {}, ["x" * 600_000, "y"]),
        ("a.jsonl", '"a"\n\ufeff"b"\n{oops', {"limit": 2}, ["a", "b"]),
        ("a.csv", "id,prompt\n", {}, []),
        ("a.json", "[]", {}, []),
        ("a.json", '{"version": 1, "prompts": ["a", "b"]}', {}, ["a", "b"]),
        ("a.json", '{"sources": [{"prompt": "x"}], "prompt": "a"}', {}, ["a"]),
        ("a.jsonl", "", {}, []),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_other_forms(tmp_path, name, content, options, expected):
    assert asked(await read_file(tmp_path, name, content, **options)) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,question\n1,a\n", r"a.csv:1: .*\('id', 'question'\); use --prompt-field"),
        ("a.jsonl", '{"id": 1, "question": "a"}\n' * 5000, r"a.jsonl:1: .*\('id', 'question'\)"),
        ("a.json", '{\n "data": [{"question": "a"}]\n}', r"a.json:2: .*\('question'\)"),
        ("a.json", '{"train": [{"prompt": "a"}], "test": [{"prompt": "b"}]}', r"several lists .*'train', 'test'"),
        ("a.json", '{"data": [{"prompt": "a"}, {"prompt": "b"}', "cut short"),
        ("a.jsonl", '{"data": [{"prompt": "a"}]}', "'data' lists its rows, pass --format json"),
        ("a.json", '{"question": "Why?", "tags": ["a", "b"]}', r"\('question', 'tags'\)"),
        ("a.csv", "Question,Answers\nWhy is the sky blue?,air; light; dust", r":1: .*\('Question', 'Answers'\)"),
        ("a.csv", "Q,A\nsky,air;light;dust\nsea,salt|water|fish|sand", r":1: .*\('Q', 'A'\)"),
        ("a.csv", "Q,A\nWhat is a cue?,a sign; prompt; hint\n", r":1: .*\('Q', 'A'\)"),
        ("a.csv", "Saved; by; me\nid,question\n1,a\n2,b\n", r":2: .*\('id', 'question'\)"),
        ("a.csv", "question\nIf so, why?\nIf not, why not?\n", r":1: .*\('question'\)"),
        ("a.csv", "1,Why is it so?\n2,How is it so?\n", "--header-line 0"),
        ("a.csv", "id,kind\n1,prompt\n2,answer\n", "--header-line 2"),
        ("a.csv", "prompt,id,id\na,1,2\n", "two columns are named 'id'"),
        ("a.csv", "id,énoncé\n1,a\n".encode("cp1252"), "--encoding"),
        ("unnamed", "id,question\n1,a\n", "--format text"),
        ("a.json", '[{"prompt": "a"}, {"pro', "cut short"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-9], "incomplete gzip"),
        ("a.numbers", b"PK\x03\x04rest", "save its table as CSV"),
        ("a.csv", "cat\ndog\nprompt\nlate\n", "--header-line 3"),
        ("a.csv", "prompt,column_3,\na,b,c\n", "two columns are named 'column_3'"),
        ("a.csv", "#,question\n1,a\n", r"a.csv:1: .*\('#', 'question'\)"),
        ("a.csv", "prompt" + "," * 2**20, "header is larger than the limit of 1 MiB"),
        ("a.bin", b"abcd\0\1\2", "is not text"),
    ],
    ids=lambda value: str(value)[:20],
)
async def test_trouble_with_the_whole_file_is_refused(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        await read_file(tmp_path, name, content)


@pytest.mark.full
@pytest.mark.parametrize(("name", "header"), [("a.jsonl", b""), ("a.txt", b""), ("a.csv", b"prompt\n")])
async def test_a_line_past_the_limit_fails_alone(tmp_path, name, header):
    prompts = await read_file(tmp_path, name, header + b'"a"\n"' + b"x" * 2**26 + b'"\n"b"\n')
    assert [prompt.error is None for prompt in prompts] == [True, False, True]
    assert "64 MiB" in str(prompts[1].error)


@pytest.mark.full
async def test_parquet(tmp_path):
    from datetime import date

    import pyarrow as pa
    import pyarrow.parquet as pq

    image = {"bytes": b"\x89PNG", "path": None}
    columns = {"Prompt": ["a", None], "id": ["007", "8"], "day": [date(2024, 1, 2)] * 2, "images": [[image], []]}
    pq.write_table(pa.table(columns), path := tmp_path / "a.parquet", row_group_size=1)
    for prompts in await read(path), await read_file(tmp_path, "packed", gzip.compress(path.read_bytes())):
        assert prompts[0].metadata == {"id": "007", "day": "2024-01-02"}
        assert prompts[0].turns[0][1].image_url.url == "data:image/png;base64,iVBORw=="
        assert ":2: the prompt is empty" in str(prompts[1].error)
    with pytest.raises(InputError, match="cannot be read as Parquet"):
        await read_file(tmp_path, "cut.parquet", path.read_bytes()[:-9])


async def test_stray_quotes_in_tsv_do_not_join_rows_unnoticed(tmp_path):
    text = 'id\tprompt\n1\t"Hi, she said\n2\tb\n3\tcut 5"\n4\t"def f():\n\tpass"\n5\t"two\nlines"\n'
    prompts = await read_file(tmp_path, "a.tsv", text)
    assert asked(prompts) == [None, "def f():\n\tpass", "two\nlines"]
    assert "a.tsv:2: lines 2 to 4 may be one row" in str(prompts[0].error)


async def test_an_object_is_looked_through_in_little_memory_and_its_total_is_estimated(tmp_path):
    rows = [{"prompt": f"question {n:05}"} for n in range(60_000)]
    (path := tmp_path / "a.json").write_text(json.dumps({"data": rows}))
    reader = read_prompts(path)
    tracemalloc.start()
    try:
        async with aclosing(aiter(reader)) as prompts:
            await anext(prompts)
            _, peak = tracemalloc.get_traced_memory()
            assert reader.total == pytest.approx(len(rows), rel=0.05)
    finally:
        tracemalloc.stop()
    assert peak < 4 * path.stat().st_size


async def test_an_object_too_large_to_look_through_is_streamed_and_checked_at_its_end(tmp_path, monkeypatch):
    monkeypatch.setattr(json_rows, "_LOOKAHEAD", 100)
    rows = [{"prompt": f"question {n}"} for n in range(5000)]
    assert len(await read_file(tmp_path, "a.json", json.dumps({"train": rows, "notes": [{"by": "me"}]}))) == 5000
    with pytest.raises(InputError, match="several lists"):
        await read_file(tmp_path, "a.json", json.dumps({"train": rows, "test": rows}))
    with pytest.raises(InputError, match=r"a\.json:2: more follows"):
        await read_file(tmp_path, "a.json", json.dumps({"train": rows}) + '\n{"prompt": "a"}')


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("7,a\n8,b\n", [("a", "7"), ("b", "8")]),
        ("sep=,\n7, a;z,\n8, b,\n", [(" a;z", "7"), (" b", "8")]),
        ('7, "a, b"\n8, c\n9, d\n', [("a, b", "7"), ("c", "8"), ("d", "9")]),
        ('\n7;"a, b"\n\n8;"c\nd"\n', [("a, b", "7"), ("c\nd", "8")]),
        ("7\ta, b\n8\tc, d\n", [("a, b", "7"), ("c, d", "8")]),
    ],
)
async def test_a_table_with_no_header_has_numbered_columns(tmp_path, content, expected):
    prompts = await read_file(tmp_path, "a.csv", content, header_line=0, prompt_field="column_2")
    assert [(*prompt.turns, prompt.metadata) for prompt in prompts] == [(a, {"column_1": n}) for a, n in expected]


async def test_a_table_with_no_header_is_refused_where_it_is_unclear(tmp_path):
    with pytest.raises(InputError, match=r"\('column_1', 'column_2'\); use --prompt-field"):
        await read_file(tmp_path, "a.csv", "7,a\n", header_line=0)
    with pytest.raises(InputError, match="pass --delimiter"):
        await read_file(tmp_path, "a.csv", "1,5;a\n2,5;b\n", header_line=0, prompt_field="column_2")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "topic,level\ncats,1\nprompt,2\n"),
        ("a.csv", "```csv\ntopic,level\ncats,1\nprompt,2\n```"),
        ("a.csv", "Our topics,\n\ntopic,level\ncats,1\nprompt,2\n"),
        ("a.jsonl", '{"topic": "cats", "level": "1"}\n{"topic": "prompt", "level": "2"}'),
        ("a.json", '{"data": [{"topic": "cats", "level": "1"}, {"topic": "prompt", "level": "2"}]}'),
    ],
)
async def test_a_pipeline_of_the_users_needs_no_prompt_column(tmp_path, name, content):
    (path := tmp_path / name).write_text(content)
    prompts = [(prompt.turns, prompt.metadata) async for prompt in read_prompts(path, needs_prompt=False)]
    assert prompts == [((), {"topic": "cats", "level": "1"}), ((), {"topic": "prompt", "level": "2"})]


@pytest.mark.parametrize("first", ["topic", "#id,topic"])
async def test_with_no_column_to_look_for_a_doubtful_header_is_refused(tmp_path, first):
    (path := tmp_path / "a.csv").write_text(f"{first}\ncats,dogs\nbirds,bees\n")
    with pytest.raises(InputError, match="may be line 1 or line 2; name it with --header-line"):
        await anext(aiter(read_prompts(path, needs_prompt=False)))


async def test_a_column_that_the_template_uses_is_no_system_prompt(tmp_path):
    (prompt,) = await read_file(tmp_path, "a.csv", "System,images\nLinux,3\n", template="{{ images }} of {{ system }}")
    assert (prompt.turns, prompt.system, prompt.metadata) == (("3 of Linux",), None, {"system": "Linux", "images": "3"})


async def test_an_errors_file_does_not_have_its_questions_asked_twice(tmp_path):
    await job(tmp_path / "d.jsonl", ["dull", "fail 1"])
    with pytest.raises(InputError, match="errors file"):
        await read(tmp_path / "d.jsonl.errors")
    assert asked(await read(tmp_path / "d.jsonl.errors", template="{{ prompt }}")) == ["dull", "fail 1"]


@pytest.mark.full
async def test_parquet_with_a_damaged_page_loses_no_row_unnoticed(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    pq.write_table(pa.table({"prompt": ["a", "b"]}), file := io.BytesIO(), row_group_size=1, use_dictionary=False)
    data = bytearray(file.getvalue())
    data[5] = 2  # the type of the first page
    with pytest.raises(InputError, match=r"gives \d of its 2 rows"):
        await read_file(tmp_path, "a.parquet", bytes(data))
