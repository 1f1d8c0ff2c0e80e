from datetime import date, datetime

import pytest

from streamflow import read_prompts
from streamflow.jobs.prompt import InputError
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


async def test_the_sheet_must_be_named_if_several_could_be_meant(tmp_path, xlsx):
    sheets = {"Old": [["prompt"], ["a"]], "Blank": [], "Notes": [["Read me"]], "New": [["prompt"], ["b"]]}
    assert asked(await read_file(tmp_path, "a.xlsx", xlsx(sheets, hidden=["Old"]))) == ["b"]
    assert asked(await read_file(tmp_path, "a.xlsx", xlsx(sheets), sheet="Old")) == ["a"]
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
