"""Tables as a job's output, in the formats that need no extra."""

import asyncio
import csv
import gzip
import io
import json
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest

from streamflow import ChatPipeline, Flow, as_pipeline, as_stage, run_job
from streamflow.datasets import export_dataset, inspect_dataset, merge_shards, read_row
from streamflow.errors import ConfigError, ConflictError
from streamflow.jobs.inputs import InputFiles
from streamflow.jobs.journal.store import read_journal
from streamflow.jobs.progress import RowsFailedError
from streamflow.jobs.tables import write
from streamflow.jobs.validators import accept, reject, unique_answers
from streamflow.providers.scripted import last_prompt
from streamflow.testing import ScriptedModel
from tests.jobs.support import Desk, cli, numbered, read

ECHO = ChatPipeline(ScriptedModel(last_prompt))
LABEL = {"type": "object", "properties": {"label": {"type": "string"}, "id": {"type": "integer"}}}


def cells(path, delimiter=","):
    return list(csv.reader(io.StringIO(path.read_bytes().decode(), newline=""), delimiter=delimiter))


def saved(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.csv"


@pytest.mark.parametrize(("name", "delimiter"), [("out.csv", ","), ("OUT.TSV", "\t")])
async def test_a_csv_comes_back_as_it_was_with_an_answer_and_an_error(tmp_path, name, delimiter):
    rows = [
        ["ID ", "Prompt", "Answer", "system", "note"],
        ["007", 'Say "hi",\r\ntwice\n', "mine", "Be brief.", "=1+1"],
        ["1.50", "", "", "", " a\rb\t😀 "],
        ["-x", "bye", "", "", "NaN"],
    ]
    with pytest.raises(RowsFailedError):
        await run_job(source := saved(tmp_path / "in.csv", rows), tmp_path / name, ECHO)
    table = cells(tmp_path / name, delimiter)
    assert [row[:5] for row in table] == rows
    assert [row[5:] for row in table] == [
        ["answer_2", "error"],
        ['Say "hi",\ntwice\n', ""],
        ["", f"{source}:5: the prompt is empty"],
        ["bye", ""],
    ]
    assert sorted(path.name for path in tmp_path.glob(f"*{name}*")) == [name, f"{name}.errors", f"{name}.journal"]


async def test_a_schemas_fields_and_what_validators_add_are_columns(out):
    def judge(record):
        return accept(score=0.5) if record.metadata["output"]["label"] == "a" else reject("dull", score=0)

    model = ScriptedModel(lambda request: json.dumps({"id": 1, "label": last_prompt(request)}))
    rows = [{"id": "x", "text": "a"}, {"id": "y", "text": "b", "tags": ["t"]}]
    await run_job(rows, out, ChatPipeline(model, output_schema=LABEL), template="{{ text }}", validators=[judge])
    assert cells(out) == [
        ["id", "text", "tags", "label", "id_2", "score", "error"],
        ["x", "a", "", "a", "1", "0.5", ""],
        ["y", "b", '["t"]', "", "", "", "<prompts>:2: dull"],
    ]


async def test_text_that_a_spreadsheet_would_run_is_guarded_unless_asked(out):
    texts = ["=cmd()", "- a list", " @x", "\tx", "-1.5e3", "+1,000", "a=b"]
    rows = [{"prompt": text, "=n": -1} for text in texts]
    result = await run_job(rows, out, ECHO)
    guarded = [f"'{text}" for text in texts[:4]] + texts[4:]
    assert cells(out) == [["prompt", "'=n", "answer", "error"], *([text, "-1", text, ""] for text in guarded)]
    assert result.table_report.guarded == 9
    result = await run_job(rows, out, ECHO, exact_cells=True)
    assert ([row[2] for row in cells(out)[1:]], result.table_report.guarded) == (texts, 0)


async def test_a_column_that_first_comes_late_is_not_lost(out, monkeypatch):
    monkeypatch.setattr(write, "_BATCH_BYTES", 1)
    await run_job(["a", "b", {"prompt": "c", "late": True}], out, ECHO, samples=2)
    assert cells(out)[0] == ["prompt", "late", "answer", "error"]
    assert [row[:2] for row in cells(out)[1:]] == [["a", ""]] * 2 + [["b", ""]] * 2 + [["c", "true"]] * 2


async def test_a_stopped_job_leaves_the_old_table_and_goes_on_where_it_was(tmp_path):
    desk = Desk(tmp_path)
    desk.out = tmp_path / "out.csv"
    await desk.run(numbered(2))
    old, stuck = desk.out.read_bytes(), asyncio.Event()

    async def hang(prompt):
        if prompt == "p3":
            stuck.set()
            await asyncio.Future()

    desk.before_answer = hang
    running = asyncio.create_task(desk.run(numbered(4), concurrency=1))
    await stuck.wait()
    running.cancel()
    with suppress(asyncio.CancelledError):
        await running
    assert desk.out.read_bytes() == old
    assert (await inspect_dataset(desk.out)).state == "stopped"
    desk.before_answer = None
    await desk.run()
    assert [row[1] for row in cells(desk.out)[1:]] == ["p0#1", "p1#2", "p2#3", "p3#4"]
    desk.out.write_bytes(old)
    with pytest.raises(ConflictError, match="was edited"):
        await desk.run()


async def test_adding_a_file_to_a_folder_buys_only_its_rows(tmp_path, out):
    desk = Desk(tmp_path)
    saved(tmp_path / "b.csv", [["prompt", "n"], ["b", 1], ["", 2]])
    await run_job(tmp_path, out, desk.pipeline(), on_failure="skip")
    saved(tmp_path / "a.csv", [["n", "prompt"], [0, "a"]])
    await run_job(tmp_path, out, desk.pipeline(), on_failure="skip")
    assert cells(out)[1:] == [
        ["0", "a", "a#2", ""],
        ["1", "b", "b#1", ""],
        ["2", "", "", f"{tmp_path / 'b.csv'}:3: the prompt is empty"],
    ]
    with pytest.raises(ConflictError, match="would be overwritten"):
        await run_job(InputFiles(tmp_path / "a.csv", out), out, desk.pipeline())


async def test_a_second_jobs_table_has_the_columns_of_the_first(tmp_path, out):
    await run_job(
        [{"id": 7, "prompt": "a"}], first := tmp_path / "first.jsonl", ECHO, validators=[lambda _: accept(n=1)]
    )
    await run_job(first, out, ECHO, template="{{ answer }}!")
    assert cells(out) == [["id", "prompt", "answer", "n", "answer_2", "error"], ["7", "a", "a", "1", "a!", ""]]
    await run_job(first, second := tmp_path / "second.jsonl", ECHO, template="{{ answer }}!")
    await export_dataset(second, tmp_path / "exported.csv", format="table")
    assert cells(tmp_path / "exported.csv") == cells(out)


async def test_chained_stages_write_tables_and_pass_on_exact_records(tmp_path, out):
    @as_pipeline("questions")
    async def questions(context):
        for number in range(int(context.metadata["count"])):
            yield {**context.metadata, "prompt": f"={context.metadata['topic']} {number}"}

    rows = [{"topic": "a", "count": 2}, {"topic": "b", "count": 0}, {"topic": "c", "count": 1}]
    first = as_stage(questions, tmp_path / "questions.csv", validators=[lambda row: row.fields["prompt"] != "=a 0"])
    records = await Flow(rows).pipe(first).pipe(as_stage(ECHO, out, exact_cells=True)).collect()
    assert [record["messages"][-1]["content"] for record in records] == ["=a 1", "=c 0"]
    table = cells(tmp_path / "questions.csv")
    assert table[0] == ["topic", "count", "prompt", "error"]
    assert [(row[0], row[2], bool(row[3])) for row in table[1:]] == [
        ("a", "", True),
        ("a", "'=a 1", False),
        ("b", "", True),
        ("c", "'=c 0", False),
    ]
    assert [(row["topic"], row["prompt"], row["answer"]) for row in csv.DictReader(out.read_text().splitlines())] == [
        ("a", "=a 1", "=a 1"),
        ("c", "=c 0", "=c 0"),
    ]


async def test_rows_past_the_target_and_duplicates_are_told_apart(out):
    await run_job(["a", "a", "b", "c"], out, ECHO, target=2, validators=[unique_answers])
    assert [(row[0], row[1], bool(row[2])) for row in cells(out)[1:]] == [("a", "a", 0), ("a", "", 1), ("b", "b", 0)]


async def test_a_column_named_metadata_stays_the_users(out):
    await run_job([{"prompt": "a", "metadata": {"schema_version": 2}}], out, ECHO)
    assert cells(out)[1] == ["a", '{"schema_version":2}', "a", ""]


@pytest.mark.full
@pytest.mark.parametrize("step", ["sync", "publish", "Output.close"])
async def test_a_kill_at_any_step_of_the_commit_leaves_a_whole_table_and_costs_nothing(tmp_path, out, step):
    command = ["generate", source := saved(tmp_path / "in.csv", [["prompt"], ["a"]]), "-o", out, "--model", "mock:echo"]
    await run_job(source, out, ChatPipeline("mock:echo"))
    saved(source, [["prompt"], ["a"], ["b"]])
    kill = f"import os, streamflow.jobs.journal.output as output; output.{step} = lambda *_, **__: os._exit(9)"
    assert (await cli(command, kill))[0] == 9
    assert len(cells(out)) == (3 if step == "Output.close" else 2)
    assert (await run_job(source, out, ChatPipeline("mock:echo"))).calls.bought == 0
    assert (len(cells(out)), sorted(path.name for path in tmp_path.glob("*out*"))) == (
        3,
        ["out.csv", "out.csv.journal"],
    )


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
async def test_shards_merge_into_the_table_of_the_whole_job(tmp_path, out, suffix):
    source = saved(
        tmp_path / "in.csv", [["id", "Question", "n"], *([f"0{n}", "ab c"[n].strip(), "=1"] for n in range(4))]
    )
    options = {"prompt_field": "question", "on_failure": "skip"}
    await run_job(source, out, ECHO, **options)
    shards = [tmp_path / f"{n}{suffix}" for n in range(2)]
    for number, shard in enumerate(shards):
        await run_job(source, shard, ECHO, shard=f"{number}/2", **options)
    result = await merge_shards(shards, tmp_path / "merged.csv")
    assert (result.records, result.absent, cells(result.path)) == (3, 1, cells(out))
    assert len(read((await merge_shards(shards, tmp_path / "merged.jsonl")).path)) == 3
    with pytest.raises(ConfigError, match="shard 1/2 is missing"):
        await merge_shards(shards[:1], tmp_path / "merged.csv")


async def test_a_job_whose_output_is_a_table_is_inspected_and_exported_from_its_journal(tmp_path, out):
    await run_job(["a", "b"], out, ECHO)
    assert ((await inspect_dataset(out)).accepted, (await read_row(out, 1))["messages"][1]["content"]) == (2, "b")
    assert (await export_dataset(out, tmp_path / "train.jsonl", format="trl")).rows == 2
    await export_dataset(out, tmp_path / "again.tsv", format="table")
    assert cells(tmp_path / "again.tsv", "\t") == cells(out)
    (tmp_path / "out.csv.journal").unlink()
    with pytest.raises(ConfigError, match=r"is a table, and the conversations are in its job's journal"):
        await inspect_dataset(out)


async def test_a_dataset_with_no_journal_is_exported_as_a_table(tmp_path, out):
    await run_job(
        [{"id": 7, "prompt": "a"}, "b"], dataset := tmp_path / "d.jsonl", ECHO, validators=[lambda r: r.answer == "a"]
    )
    (tmp_path / "d.jsonl.journal").unlink()
    await export_dataset(dataset, out, format="table")
    assert [row[:3] for row in cells(out)] == [["id", "prompt", "answer"], ["7", "a", "a"], ["", "b", ""]]


@pytest.mark.parametrize("name", ["out.xls", "out.ods", "out.csv.gz"])
async def test_a_name_whose_format_cannot_be_written_is_refused(tmp_path, name):
    with pytest.raises(ConfigError, match="cannot be written in that format"):
        await run_job(["a"], tmp_path / name, ECHO)
    assert not list(tmp_path.iterdir())


async def test_a_released_job_that_wrote_json_lines_under_a_tables_name_keeps_its_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = Path(__file__).parents[1] / "formats/1"
    for name, copied in {"prompts.jsonl": "prompts.jsonl", "out.jsonl": "out.csv"}.items():
        shutil.copy(stored / name, copied)
    assert (await inspect_dataset("out.csv")).accepted == 2
    Path("out.csv.journal").write_bytes(gzip.decompress((stored / "out.jsonl.journal.gz").read_bytes()))
    pipeline = ChatPipeline(ScriptedModel([]), system="Be brief.")  # any request would stop the job
    await run_job("prompts.jsonl", "out.csv", pipeline, on_failure="skip")
    rows = list(csv.DictReader(io.StringIO(Path("out.csv").read_text("utf-8"))))
    assert [row["answer"] for row in rows if not row["error"]] == ["Answer to 更多", "Answer to last"]
    assert rows[-1]["prompt"] == "last"
    await run_job("prompts.jsonl", "out.jsonl", pipeline, on_failure="skip", journal="out.csv.journal")
    assert read("out.jsonl") == read(stored / "out.jsonl")


async def test_the_command_names_its_columns_and_counts_guarded_cells(tmp_path, out):
    files = [tmp_path / f"{name}.jsonl" for name in "ab"]
    for file in files:
        file.write_text(json.dumps({"id": 1, "Q": f"={file.stem}"}))
    code, _, said = await cli(["generate", *files, "-o", out, "--model", "mock:echo", "--prompt-field", "q"])
    assert (code, said.splitlines()[0]) == (0, "Reading 2 files: the prompt from 'Q'; passed on: 'id'")
    assert "as formulas: 2. --exact-cells" in said
    assert [row[:2] for row in cells(out)] == [["id", "Q"], ["1", "'=a"], ["1", "'=b"]]


async def test_reading_the_cells_takes_work_in_proportion_to_the_rows(tmp_path):
    steps = []
    for count in (50, 200):
        await run_job(numbered(count), tmp_path / f"{count}.csv", ECHO)
        with read_journal(tmp_path / f"{count}.csv.journal") as journal:
            ticks = []
            journal.db.set_progress_handler(partial(ticks.append, None), 100)
            assert len(list(journal.cells())) == count
        steps.append(len(ticks))
    assert steps[1] < 5 * steps[0]


async def test_a_column_with_no_heading_keeps_its_place_and_an_undecodable_row_its_cells(tmp_path, out):
    (source := tmp_path / "in.csv").write_bytes(b"id,,prompt,\n1,,a,\n2,x,b,\n3,,caf\xe9,\n")
    await run_job(source, out, ECHO, on_failure="skip")
    assert [row[:4] for row in cells(out)] == [
        ["id", "column_2", "prompt", "answer"],
        ["1", "", "a", "a"],
        ["2", "x", "b", "b"],
        ["3", "", "caf?", ""],
    ]
