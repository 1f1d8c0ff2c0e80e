"""Tables as a job's output, in Parquet, Arrow and Excel."""

import gc
import json
import math
import subprocess
import sys
from contextlib import closing
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path

import pytest

from streamflow import ChatPipeline, run_job
from streamflow.datasets import export_dataset
from streamflow.errors import ConfigError
from streamflow.jobs.tables import write
from streamflow.providers.scripted import last_prompt
from streamflow.testing import ScriptedModel
from tests.jobs.support import Desk
from tests.tables.test_csv import ECHO, cells

pytestmark = pytest.mark.full
pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")
openpyxl = pytest.importorskip("openpyxl")

MOMENT = datetime(2024, 1, 2, 3, 4, 5, 6)


def typed_table():
    columns = {
        "small": ([1, None], pa.int8()),
        "Prompt": (["a", "b"], pa.large_string()),
        "huge": ([2**64 - 1, 0], pa.uint64()),
        "single": ([0.1, None], pa.float32()),
        "day": ([date(2024, 1, 2), None], pa.date32()),
        "exact": ([1_700_000_000_123_456_789, None], pa.timestamp("ns")),
        "zoned": ([MOMENT.replace(tzinfo=UTC), None], pa.timestamp("us", "Europe/Oslo")),
        "clock": ([time(3, 4), None], pa.time64("us")),
        "long": ([timedelta(days=1, microseconds=1), None], pa.duration("us")),
        "price": ([Decimal("1.50"), None], pa.decimal128(9, 2)),
        "blob": ([b"\0\xff", None], pa.binary()),
        "tags": ([["x", None], []], pa.list_(pa.string())),
        "visits": (
            [[{"at": MOMENT, "n": None}], None],
            pa.list_(pa.struct({"at": pa.timestamp("us"), "n": pa.int32()})),
        ),
        "counts": ([[("k", date(2024, 1, 2))], None], pa.map_(pa.string(), pa.date32())),
        "kind": (["x", "y"], pa.dictionary(pa.int32(), pa.string())),
        "uuid": ([bytes(16), None], pa.uuid()),
        "never": ([None, None], pa.int16()),
        "nothing": ([None, None], pa.null()),
    }
    return pa.table({name: pa.array(*column) for name, column in columns.items()})


@pytest.mark.parametrize("from_file", [True, False])
async def test_columns_keep_their_types_and_values(tmp_path, from_file):
    pq.write_table(typed_table(), source := tmp_path / "in.parquet")
    given = pq.read_table(source)
    result = await run_job(source if from_file else given, tmp_path / "out.parquet", ECHO)
    as_jsonl = await run_job(given, tmp_path / "out.jsonl", ECHO)
    for table in (pq.read_table(tmp_path / "out.parquet"), result.table(), as_jsonl.table()):
        assert table.column_names == [*given.column_names, "answer", "error"]
        assert [name for name in given.column_names if not table[name].equals(given[name])] == []
        assert table.select(["answer", "error"]).to_pydict() == {"answer": ["a", "b"], "error": [None, None]}
        assert table["error"].type == pa.string()


async def test_what_json_cannot_hold_survives(tmp_path):
    given = pa.table({"prompt": ["a", None], "x": [math.nan, -math.inf], "images": [b"\x89PNG", None]})
    await run_job(given, tmp_path / "out.parquet", ECHO, on_failure="skip")
    first, second = pq.read_table(tmp_path / "out.parquet").to_pylist()
    assert (math.isnan(first["x"]), first["images"], second["x"], second["answer"]) == (
        True,
        b"\x89PNG",
        -math.inf,
        None,
    )


@pytest.mark.parametrize("library", ["pandas", "polars"])
async def test_a_frame_comes_back_with_its_types(tmp_path, library):
    columns = {"text": ["a", "b"], "n": [1, 2], "when": [MOMENT, None], "tags": [["x"], []], "ok": [True, False]}
    frame = (package := pytest.importorskip(library)).DataFrame(columns)
    result = await run_job(frame, tmp_path / "out.parquet", ECHO, template="Label: {{ text }}")
    back = package.read_parquet(tmp_path / "out.parquet")
    assert list(back[list(columns)].dtypes) == list(frame.dtypes)
    assert result.table().to_pydict() == columns | {"answer": ["Label: a", "Label: b"], "error": [None, None]}


async def test_a_new_columns_type_fits_all_of_its_values(tmp_path, monkeypatch):
    monkeypatch.setattr(write, "_BATCH_BYTES", 1)
    outputs = [
        {"n": 1, "mixed": 1, "about": {"a": 1}, "empty": {}, "late": None, "big": 2**60 + 1},
        {"n": 1.5, "mixed": "one", "about": {"b": "x"}, "empty": {}, "late": [1], "big": 0.5},
    ]
    pipeline = ChatPipeline(ScriptedModel(last_prompt), output_schema={"type": "object"})
    await run_job(list(map(json.dumps, outputs)), tmp_path / "out.parquet", pipeline)
    assert pq.read_table(tmp_path / "out.parquet").drop(["prompt", "error"]).to_pydict() == {
        "n": [1.0, 1.5],
        "mixed": ["1", "one"],
        "about": [{"a": 1, "b": None}, {"a": None, "b": "x"}],
        "empty": ["{}", "{}"],
        "late": [None, [1]],
        "big": [str(2**60 + 1), "0.5"],
    }


@pytest.mark.parametrize(
    "values",
    [
        ["", None, '\0"\\\n\u2028😀', "2024-01-02", "null", "NaN"] * 30,
        ["long" * 2**20, "short"],
        [-(2**63), None, 2**63 - 1],
        [-0.0, None, 5e-324, 0.1 + 0.2, sys.float_info.max, 1e22, *(math.pi**n for n in range(-600, 600))],
        [True, None, False],
    ],
    ids=["text", "long text", "integers", "floats", "booleans"],
)
async def test_simple_values_reach_parquet_exactly(tmp_path, values):
    await run_job([{"prompt": "a", "x": value} for value in values], tmp_path / "out.parquet", ECHO)
    assert list(map(repr, pq.read_table(tmp_path / "out.parquet")["x"].to_pylist())) == list(map(repr, values))


def test_a_table_of_simple_values_is_written_without_pandas(tmp_path):
    program = """
import asyncio, sys
from streamflow import ChatPipeline, get_model, run_job
rows = [{"prompt": "a", "n": 1, "score": 0.5, "ok": True, "note": None}]
asyncio.run(run_job(rows, "out.parquet", ChatPipeline(get_model("mock:demo"))))
sys.exit("pandas" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert pq.read_table(tmp_path / "out.parquet")["score"].to_pylist() == [0.5]


def sheet(path):
    return [[(cell.value, cell.data_type) for cell in row] for row in openpyxl.load_workbook(path).active.rows]


async def test_a_sheet_comes_back_with_its_numbers_and_dates_and_text_stays_text(tmp_path):
    from tests.inputs.spreadsheets import xlsx

    rows = [["Prompt", "n", "when", "ok", "id"], ["a", 7, MOMENT.replace(microsecond=0), True, "007"], ["b", 0.5]]
    (source := tmp_path / "in.xlsx").write_bytes(xlsx({"Sheet": rows}))
    answers = {"a": "=HYPERLINK(1)", "b": "<r>https://example.com & <b></r>"}
    await run_job(source, tmp_path / "out.xlsx", ChatPipeline(ScriptedModel(lambda asked: answers[last_prompt(asked)])))
    written = sheet(tmp_path / "out.xlsx")
    assert [row[:5] for row in written] == sheet(source)
    assert [row[5] for row in written] == [("answer", "s"), (answers["a"], "s"), (answers["b"], "s")]
    assert not list(tmp_path.glob(".*"))


async def test_a_cell_too_long_for_a_sheet_is_cut_counted_and_kept_in_the_journal(tmp_path):
    text, pipeline = "😀" * 20_000, ChatPipeline(ScriptedModel(lambda _: text))
    result = await run_job([{"prompt": "a", "id": 10**17}], tmp_path / "out.xlsx", pipeline)
    assert sheet(tmp_path / "out.xlsx")[1][1:3] == [(str(10**17), "s"), ("😀" * 16_383, "s")]
    assert "limit of 32,767 characters: 1." in result.table_report.notes[0]
    await export_dataset(tmp_path / "out.xlsx", tmp_path / "whole.csv", format="table")
    assert cells(tmp_path / "whole.csv")[1][2] == text


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_full_disk_under_a_workbook_raises_one_error_and_prints_none(tmp_path):
    from streamflow.jobs.tables.excel import ExcelWriter

    with Path("/dev/full").open("wb", buffering=0) as file, closing(ExcelWriter(tmp_path / "out.xlsx")) as writer:
        writer.start(file, {"answer": "answer"})
        with pytest.raises(OSError, match="No space"):
            writer.finish(0)
    gc.collect()


async def test_more_rows_than_a_sheet_holds_are_refused_before_any_is_bought(tmp_path):
    desk = Desk(tmp_path)
    desk.out = tmp_path / "out.xlsx"
    with pytest.raises(ConfigError, match="a sheet holds 1,048,575 rows, and this table has at least 1,048,576"):
        await desk.run(["a"] * 2**12, samples=2**8)
    assert desk.bought == []


async def test_rows_of_a_stream_that_turn_out_too_many_for_a_sheet_stay_in_the_journal(tmp_path, monkeypatch):
    monkeypatch.setattr("streamflow.jobs.tables.excel.SHEET_ROWS", 2)
    with pytest.raises(ConfigError, match=r"a sheet holds 2 rows.*--format table"):
        await run_job(iter("abc"), tmp_path / "out.xlsx", ECHO)
    assert not (tmp_path / "out.xlsx").exists()
    assert (await export_dataset(tmp_path / "out.xlsx", tmp_path / "all.csv", format="table")).rows == 3


async def test_categories_come_back_with_no_false_order(tmp_path):
    pandas, polars = pytest.importorskip("pandas"), pytest.importorskip("polars")
    sizes = ["large", "small"]
    ordered = pandas.Categorical(sizes, categories=sizes[::-1], ordered=True)
    frames = [
        pandas.DataFrame({"prompt": sizes, "size": ordered, "bin": pandas.cut([1, 5], 2)}),
        polars.DataFrame({"prompt": sizes, "size": polars.Series(sizes, dtype=polars.Enum(sizes[::-1]))}),
    ]
    for number, frame in enumerate(frames):
        await run_job(frame, out := tmp_path / f"{number}.parquet", ECHO)
        column = pq.read_table(out)["size"]
        assert (column.to_pylist(), column.type.ordered) == (sizes, False)


async def test_a_frames_dates_are_dates_in_a_sheet_if_it_has_them(tmp_path):
    moments = {"day": datetime(2024, 1, 2, 3), "zoned": datetime(2024, 1, 2, tzinfo=UTC), "old": date(1850, 1, 2)}
    await run_job(pa.Table.from_pylist([{"prompt": "a", **moments}]), tmp_path / "out.xlsx", ECHO)
    _, row = openpyxl.load_workbook(tmp_path / "out.xlsx").active.values
    assert row[1:4] == (moments["day"], "2024-01-02 00:00:00+00:00", "1850-01-02")


async def test_a_sheet_with_a_system_column_gives_a_table(tmp_path):
    from tests.inputs.spreadsheets import xlsx

    rows = [["prompt", "system"], ["a", "Be brief."], ["b", "Be kind."]]
    (source := tmp_path / "in.xlsx").write_bytes(xlsx({"Sheet": rows}))
    await run_job(source, tmp_path / "out.csv", ECHO)
    assert [row[:2] for row in cells(tmp_path / "out.csv")] == rows


async def test_more_columns_than_a_sheet_holds_are_refused_before_any_row_is_bought(tmp_path):
    asked = []
    row = {"prompt": "a"} | {f"c{n}": 1 for n in range(2**14)}
    with pytest.raises(ConfigError, match="16,384 columns"):
        await run_job([row], tmp_path / "out.xlsx", ChatPipeline(ScriptedModel(asked.append)))
    assert not asked
