"""Files that were stored in format 1, which every release must open. They are never rewritten."""

import gzip
import shutil
from pathlib import Path

import pytest

from streamflow import ChatPipeline, ChatSession, export_dataset, run_job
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


async def test_a_dataset_exports():
    await export_dataset("out.jsonl", "trl.jsonl", format="trl")
    assert [row["messages"][-1]["content"] for row in read("trl.jsonl")] == ["Answer to 更多", "Answer to last"]


async def test_a_saved_chat_goes_on():
    async with await ChatSession.load("chat.json", ScriptedModel(["You're welcome."])) as chat:
        await chat.send("Thanks.")
    said = ["Be brief.", "Where is order 12?", None, "shipped", "It has shipped.", "Thanks.", "You're welcome."]
    assert [message.content for message in chat.history] == said
