from datetime import date, datetime, time

import pytest

from streamflow import read_prompts
from streamflow.jobs.rows import InputError
from tests.inputs.reading import asked, read_file

pytestmark = pytest.mark.full


@pytest.fixture
def xlsx():
    from tests.inputs.spreadsheets import xlsx

    return xlsx


async def test_cells_become_text_and_rows_keep_their_numbers(tmp_path, xlsx):
    rows = [
        [],
        [None, "Spring"],
        [None, "ID", "Prompt ", "When"],
        [None, "007", 'Say "hi"\n为什么', date(2024, 1, 2)],
        [],
        [None, 8, 0.5, datetime(2024, 1, 2, 3, 4), True],
        [None, None, "#N/A"],
    ]
    first, second, broken = await read_file(tmp_path, "a.xlsx", xlsx({"Questions": rows}))
    assert (first.line, first.turns, first.metadata) == (4, ('Say "hi"\n为什么',), {"ID": "007", "When": "2024-01-02"})
    assert (second.turns, second.metadata) == (("0.5",), {"ID": "8", "When": "2024-01-02 03:04:00", "column_4": "TRUE"})
    assert "a.xlsx:7: the prompt is empty" in str(broken.error)


async def test_numbers_and_times_read_as_a_sheet_shows_them(tmp_path, xlsx):
    values = {3.0: "3", 1.100000000000001: "1.1", 1234567890123456: "1234567890123456", time(3, 4): "03:04:00"}
    prompts = await read_file(tmp_path, "a.xlsx", xlsx({"Sheet": [["prompt"], *([value] for value in values)]}))
    assert asked(prompts) == list(values.values())


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, None),
        ({"<v/>": ""}, None),
        ({"<v/>": "<v>0</v>"}, None),
        ({"<v/>": "<v>0</v>", 'fullCalcOnLoad="1"': ""}, "a0"),
        ({"<v/>": "<v>2</v>"}, "a2"),
        ({'r="B2"': 'r="B2" t="str"'}, "a"),
    ],
)
async def test_a_formula_needs_a_saved_value(tmp_path, xlsx, changes, expected):
    from tests.inputs.spreadsheets import edited

    content = edited(xlsx({"Sheet": [["x", "y"], ["a", "=1+1"]]}), changes)
    reading = read_file(tmp_path, "a.xlsx", content, template="{{ x }}{{ y }}")
    if expected is None:
        with pytest.raises(InputError, match="formulas whose values were never worked out; open it"):
            await reading
    else:
        assert asked(await reading) == [expected]


async def test_a_cell_merged_over_rows_counts_for_each_but_makes_no_row(tmp_path, xlsx):
    rows = [[None, "x", "y"], [], [None, "a", 1], [None, None, 2], [], [None, None, 3], [None, "b", 4], []]
    content = xlsx({"Sheet": rows}, merged=["B1:B2", "B3:B5", "B7:B8", "C7:C8", "A3:A4", "F3:F4"])
    assert asked(await read_file(tmp_path, "a.xlsx", content, template="{{ x }}{{ y }}")) == ["a1", "a2", "3", "b4"]


async def test_a_merged_cell_of_an_opendocument_sheet_counts_for_each_row(tmp_path):
    from tests.inputs.spreadsheets import ods

    content = ods([["x", "y"], [("a", 2), "1"], [None, ("2", 2)], ["b", None], ["", "3"]])
    prompts = await read_file(tmp_path, "a.ods", content, template="{{ x }}{{ y }}")
    assert [(prompt.line, *prompt.turns) for prompt in prompts] == [(5, "a1"), (6, "a2"), (7, "b2"), (8, "3")]


async def test_a_sheet_with_no_header(tmp_path, xlsx):
    content = xlsx({"Sheet": [[7, "a"], [8, "b"]]})
    assert asked(await read_file(tmp_path, "a.xlsx", content, header_line=0, prompt_field="column_2")) == ["a", "b"]


async def test_the_sheet_must_be_named_if_several_could_be_meant(tmp_path, xlsx):
    sheets = {"Old": [["prompt"], ["a"]], "Blank": [], "Notes": [["Read me"]], "New": [["prompt"], ["b"]]}
    assert asked(await read_file(tmp_path, "a.xlsx", xlsx(sheets, hidden=["Old"]))) == ["b"]
    assert asked(await read_file(tmp_path, "a.xlsx", xlsx(sheets), sheet="Old")) == ["a"]
    assert await read_file(tmp_path, "a.xlsx", xlsx(sheets), sheet="Blank") == []
    with pytest.raises(InputError, match=r"several sheets \('Old', 'New'\); choose one with --sheet"):
        await read_file(tmp_path, "a.xlsx", xlsx(sheets))
    with pytest.raises(InputError, match="no sheet 'Other', only 'Old', 'Blank', 'Notes', 'New'"):
        await read_file(tmp_path, "a.xlsx", xlsx(sheets), sheet="Other")
    with pytest.raises(InputError, match="no visible sheet with anything in it"):
        await read_file(tmp_path, "a.xlsx", xlsx({"Blank": []}))


async def test_the_total_is_known_from_the_first_row(tmp_path, xlsx):
    (path := tmp_path / "a.xlsx").write_bytes(xlsx({"Sheet": [[], ["prompt"], *[["a"]] * 1000]}))
    reader = read_prompts(path)
    assert {reader.total async for _ in reader} == {1000}


@pytest.mark.parametrize(("column", "row"), [("XFD", 1048576), ("CQ", 1048576), ("XFD", 6000)])
async def test_a_stray_cell_far_from_the_table_is_named_before_its_sheet_is_loaded(tmp_path, xlsx, column, row):
    from tests.inputs.spreadsheets import edited

    content = xlsx({"Good": [["prompt"], ["a"]], "Stray": [["prompt"], ["b"], ["stray"]]})
    content = edited(content, {'<row r="3"': f'<row r="{row}"', 'r="A3"': f'r="{column}{row}"'})
    with pytest.raises(InputError, match=f"'Stray' is nearly empty, .* column {column} and row {row}, .* stray cells"):
        await read_file(tmp_path, "a.xlsx", content)
    assert asked(await read_file(tmp_path, "a.xlsx", content, sheet="Good")) == ["a"]


@pytest.mark.parametrize("rest", ["/>", "></c>", "><v/></c>", ' t="n"><v></v></c>'])
async def test_a_far_cell_that_is_only_formatted_is_no_stray(tmp_path, xlsx, rest):
    from tests.inputs.spreadsheets import edited

    far = f'<row r="1048576"><c r="XFC1048576" s="0"/><c r="XFD1048576" s="0"{rest}</row></sheetData>'
    content = edited(xlsx({"Sheet": [["prompt"], ["a"]]}), {"</sheetData>": far})
    assert asked(await read_file(tmp_path, "a.xlsx", content)) == ["a"]


async def test_a_far_cell_of_empty_text_is_a_stray(tmp_path, xlsx):
    from tests.inputs.spreadsheets import edited

    far = '<row r="30000"><c t="str" r="CV30000"><v/></c></row></sheetData>'
    with pytest.raises(InputError, match="column CV and row 30000"):
        await read_file(tmp_path, "a.xlsx", edited(xlsx({"Sheet": [["prompt"], ["a"]]}), {"</sheetData>": far}))


@pytest.mark.parametrize("last", ["", '<c r="J201"><v>1</v></c>'])
async def test_cells_that_do_not_say_where_they_are_count_as_filled(tmp_path, xlsx, monkeypatch, last):
    from streamflow.jobs.inputs import workbooks
    from tests.inputs.spreadsheets import edited

    monkeypatch.setattr(workbooks, "_SMALL_AREA", 100)
    rows = "</row><row>".join(['<c t="str"><v>a</v></c><c><v>1</v></c>'] * 200)
    changes = {"</sheetData>": f"<row>{rows}{last}</row></sheetData>"} | ({} if last else {' r="A1"': ""})
    content = edited(xlsx({"Sheet": [["prompt"]]}), changes)
    assert asked(await read_file(tmp_path, "a.xlsx", content)) == ["a"] * 200


async def test_a_stray_cell_of_an_opendocument_sheet_is_named(tmp_path):
    from tests.inputs.spreadsheets import edited, ods

    blank = '<table:table-cell table:number-columns-repeated="90"/>'
    gap = f'<table:table-row table:number-rows-repeated="1000000">{blank}</table:table-row>'
    stray = f'<table:table-row>{blank}<table:table-cell office:value-type="float" office:value="1"/></table:table-row>'
    content, end = ods([["prompt"], ["a"]]), "</table:table>"
    assert asked(await read_file(tmp_path, "a.ods", edited(content, {end: gap + end}))) == ["a"]
    with pytest.raises(InputError, match="as far out as column CM and row 1000006"):
        await read_file(tmp_path, "a.ods", edited(content, {end: gap + stray + end}))


async def test_a_damaged_file_never_gives_other_rows(tmp_path, xlsx):
    questions = [f"question {n}" for n in range(4)]
    data = xlsx({"Sheet": [["prompt"], *([question] for question in questions)]})
    start = data.index(b"sheet1.xml")
    for at in range(start, start + 400):
        try:
            prompts = await read_file(tmp_path, "a.xlsx", data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
        except InputError as error:
            assert "cannot be read as a spreadsheet" in str(error)
        else:
            assert asked(prompts) == questions
