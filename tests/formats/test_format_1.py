"""Files that were stored in format 1, which every release must open. They are never rewritten."""

import gzip
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from streamflow import ChatPipeline, ChatSession, ConflictError, export_dataset, inspect_dataset, run_job
from streamflow.jobs.preview import preview_job
from streamflow.jobs.validators import unique_answers
from streamflow.testing import ScriptedModel
from tests.jobs.support import read

STORED = Path(__file__).with_name("1")


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


async def test_a_journal_rebuilds_its_files_and_still_holds_a_row_that_left_the_input():
    Path("out.jsonl.journal").write_bytes(gzip.decompress(Path("out.jsonl.journal.gz").read_bytes()))
    Path("out.jsonl").unlink()
    Path("out.jsonl.errors").unlink()
    pipeline = ChatPipeline(ScriptedModel([]), system="Be brief.")  # any request would stop the job
    await run_job("prompts.jsonl", "out.jsonl", pipeline, on_failure="skip")
    for name in ("out.jsonl", "out.jsonl.errors"):
        assert read(name) == read(STORED / name)
    await run_job(["removed"], "out.jsonl", pipeline, allow_changes=True)
    assert read("out.jsonl")[0]["messages"][-1]["content"] == "Answer to removed"


def unpack(case):
    """Put the files that 0.1.0 left in one case in place of the others."""
    for file in Path().glob("out.jsonl*"):
        file.unlink()
    for file in (STORED / case).iterdir():
        content = file.read_bytes()
        Path(file.name.removesuffix(".gz")).write_bytes(gzip.decompress(content) if file.suffix == ".gz" else content)


def stored_format():
    with closing(sqlite3.connect("out.jsonl.journal")) as db:
        return db.execute("PRAGMA user_version").fetchone()[0]


def answers():
    return [row["messages"][-1]["content"] for row in read("out.jsonl")]


FINISHED = [{"prompt": text, "tag": 1} for text in ("first", "twin 1", "twin 2", "rejected", "unjudged", "later")]
KILLED = [*(f"p{i}" for i in range(10)), "hangs", *(f"p{i}" for i in range(11, 20))]


async def finish_the_killed_job(**options):
    await run_job(KILLED, "out.jsonl", ChatPipeline(ScriptedModel(["Answer to hangs"])), **options)  # one reply only
    assert answers() == [f"Answer to {prompt}" for prompt in KILLED]
    assert sorted(path.name for path in Path().glob("out.jsonl*")) == ["out.jsonl", "out.jsonl.journal"]


async def test_a_finished_job_keeps_every_verdict_whatever_its_old_fingerprint():
    unpack("finished")
    pipeline = ChatPipeline(ScriptedModel([]), system="Be brief.")
    options = {"samples": 2, "validators": [lambda record: True, unique_answers], "on_failure": "skip"}
    await run_job(FINISHED, "out.jsonl", pipeline, **options)
    rows = read("out.jsonl")
    assert [row["metadata"].pop("prompt_index") for row in rows] == [0, 1, 5]
    assert (rows, stored_format()) == (read(STORED / "finished/out.jsonl"), 2)
    verdicts = [(error["index"], error["status"], error["code"]) for error in read("out.jsonl.errors")]
    assert verdicts == [(e["index"], e["status"], e["code"]) for e in read(STORED / "finished/out.jsonl.errors")]
    await run_job(FINISHED, "out.jsonl", pipeline, retry_failed=True, **options)  # only a verdict was missing
    assert "Answer to unjudged" in answers()
    with pytest.raises(ConflictError, match="--revalidate"):  # from now on the code is known
        await run_job(FINISHED, "out.jsonl", pipeline, samples=2)


async def test_a_rerun_buys_only_the_rows_of_older_settings_and_first_says_so(caplog):
    unpack("finished")
    model = ScriptedModel(lambda request: "New")
    await run_job(FINISHED, "out.jsonl", ChatPipeline(model, system="Be brief."), samples=2, rerun=True)
    assert len(model.requests) == 10
    assert "10 of the rows are from a release that saved no calls" in caplog.text


async def test_a_killed_job_goes_on_from_its_write_ahead_log():
    unpack("killed")
    await finish_the_killed_job()


async def test_a_journal_that_was_copied_without_its_write_ahead_log_is_refused():
    unpack("killed")
    Path("out.jsonl.journal-wal").unlink()
    with pytest.raises(ConflictError, match=r"out\.jsonl\.partial"):
        await finish_the_killed_job()


async def test_reading_and_a_dry_run_leave_the_format_alone():
    unpack("killed")
    summary = await inspect_dataset("out.jsonl")
    preview = await preview_job(KILLED, "out.jsonl", ChatPipeline(ScriptedModel([])))
    assert (summary.accepted, summary.pending, preview.kept, preview.requests, stored_format()) == (19, 1, 19, 1, 1)
    unpack("finished")
    Path("out.jsonl").unlink()
    summary = await inspect_dataset("out.jsonl")
    assert (summary.accepted, summary.rejected, summary.failed) == (3, 7, 2)


async def test_an_answer_that_is_no_longer_json_is_bought_again():
    unpack("killed")
    with closing(sqlite3.connect("out.jsonl.journal")) as db, db:
        db.execute("UPDATE answers SET body = zeroblob(100) WHERE instr(body, CAST('Answer to p3' AS BLOB))")
    with pytest.raises(ConflictError, match="18 sound answers"):
        await finish_the_killed_job()
    await run_job(KILLED, "out.jsonl", ChatPipeline(ScriptedModel(["new", "new"])))
    assert [at for at, answer in enumerate(answers()) if answer == "new"] == [3, 10]


MIGRATE = """
import os, resource, signal, sys
from pathlib import Path
from streamflow.jobs.journal import rebuild
if sys.argv[1] == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
else:
    name, when = sys.argv[1].split()
    def dying(*args, real=getattr(rebuild, name)):
        if when == "after":
            real(*args)
        os.kill(os.getpid(), signal.SIGKILL)
    setattr(rebuild, name, dying)
rebuild.rebuild_in_place(Path("out.jsonl.journal"))
"""
SLOW = ("create_tables after", "sync before", "publish after")


@pytest.mark.parametrize(
    "mishap", ["full", "publish before", *(pytest.param(each, marks=pytest.mark.full) for each in SLOW)]
)
async def test_a_kill_or_a_full_disk_during_the_migration_loses_nothing(mishap):
    unpack("killed")
    ended = subprocess.run([sys.executable, "-c", MIGRATE, mishap], capture_output=True, check=False)
    assert ended.returncode == (1 if mishap == "full" else -signal.SIGKILL), ended.stderr
    await finish_the_killed_job()


async def test_a_dataset_exports():
    await export_dataset("out.jsonl", "trl.jsonl", format="trl")
    assert [row["messages"][-1]["content"] for row in read("trl.jsonl")] == ["Answer to 更多", "Answer to last"]


async def test_a_saved_chat_goes_on():
    async with await ChatSession.load("chat.json", ScriptedModel(["You're welcome."])) as chat:
        await chat.send("Thanks.")
    said = ["Be brief.", "Where is order 12?", None, "shipped", "It has shipped.", "Thanks.", "You're welcome."]
    assert [message.content for message in chat.history] == said
