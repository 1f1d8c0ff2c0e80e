import json
import os
import subprocess
import sys
from threading import Timer

import pytest
from filelock import FileLock

from streamflow.cli.app import run
from streamflow.datasets import DatasetError, inspect_dataset, read_row
from streamflow.jobs.files import locked
from tests.datasets.samples import WITH_TOOLS, assistant, job, running, user, write


@pytest.mark.parametrize("deleted", ["nothing", "d.jsonl.journal", "d.jsonl"])
async def test_a_finished_job(tmp_path, deleted):
    result = await job(path := tmp_path / "d.jsonl", ["a", "fail 17", "dull", "fail 4", "", "bc"])
    (tmp_path / deleted).unlink(missing_ok=True)
    summary = await inspect_dataset(path)
    assert (summary.state, summary.job_id) == ("finished", result.job_id)
    assert (summary.accepted, summary.rejected, summary.failed, summary.pending) == (2, 1, 3, 0)
    assert [(failure.message, failure.rows) for failure in summary.failures] == [
        ("request 17 was refused", [1, 3]),
        ("too dull", [2]),
        ("the prompt is empty", [4]),
    ]
    assert (summary.usage.completion_tokens, summary.spent) == (4, result.usage)
    assert summary.distributions["answer_chars"].mean == 4.5
    assert (await read_row(path, 5))["messages"][1]["content"] == "On bc"
    assert (await read_row(path, 2))["status"] == "rejected"
    with pytest.raises(DatasetError, match="no row 6"):
        await read_row(path, 6)


async def test_a_job_that_runs_and_then_stops(tmp_path):
    async with running(path := tmp_path / "d.jsonl"):
        summary = await inspect_dataset(path)
        assert (summary.state, summary.accepted, summary.pending) == ("running", 2, 1)
        assert (await read_row(path, 2))["messages"][1]["content"] == "On b"
    (tmp_path / ".d.jsonl.journal.lock").touch()  # as a kill leaves it
    assert (await inspect_dataset(path)).state == "stopped"


async def test_figures_cover_every_row_and_the_sample_is_bounded(tmp_path):
    metadata = ({"duration_ms": n, "model": f"m{n}", "usage": {"cost_usd": 0.5}} for n in range(1, 3001))
    path = write(tmp_path / "d.jsonl", ({"messages": [user("a"), assistant("b")], "metadata": m} for m in metadata))
    summary = await inspect_dataset(path, html=tmp_path / "d.html")
    assert summary.distributions["duration_ms"].p99 == pytest.approx(2970, rel=0.002)
    assert (summary.spent.cost_usd, summary.spent.prompt_tokens) == (1500, None)
    assert (len(summary.models), sum(summary.models.values())) == (201, 3000)
    assert "188 conversations" in (tmp_path / "d.html").read_text()


async def test_long_conversations_keep_the_page_small(tmp_path):
    path = write(tmp_path / "d.jsonl", [{"messages": [user("a" * 3000), assistant("b" * 3000)] * 60}] * 10)
    await inspect_dataset(path, html=(page := tmp_path / "d.html"))
    assert page.stat().st_size < 250_000
    assert page.read_text().count("b" * 200) == 10 * 20


def test_the_command_keeps_text_as_text(tmp_path, capsys):
    coloured = {"messages": [user("a"), assistant("\x1b[31mred\x9b")], "metadata": {"index": 9, "model": "\x1b[2J"}}
    path = str(write(tmp_path / "d.jsonl", [WITH_TOOLS, coloured]))

    def shown(*flags):
        assert run(["inspect", path, *flags]) == 0
        text = capsys.readouterr().out
        assert "\x1b" not in text and "\x9b" not in text
        return text

    assert "add (2)" in shown()
    assert 'call\n    add({"a": "12"})' in shown("--row", "7")
    assert r"\x1b[31mred" in shown("--row", "9")
    assert json.loads(shown("--row", "9", "--json")) == coloured
    assert json.loads(shown("--json"))["accepted"] == 2


async def test_a_journal_of_any_name_stands_for_its_job(tmp_path):
    await job(tmp_path / "d.jsonl", ["a", "dull"], journal=tmp_path / "kept.db")
    summary = await inspect_dataset(tmp_path / "kept.db")
    assert (summary.state, summary.accepted, summary.rejected) == ("finished", 1, 1)


async def test_rejected_rows_are_not_taken_for_a_dataset(tmp_path):
    await job(tmp_path / "d.jsonl", ["a", "dull"])
    with pytest.raises(DatasetError, match="failed and rejected rows"):
        await inspect_dataset(tmp_path / "d.jsonl.errors")


def test_the_command_ends_quietly_when_its_reader_has_gone(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-c", "from streamflow.cli.app import main; main()", "inspect"]
    with os.fdopen(writing, "wb") as pipe:
        done = subprocess.run([*command, write(tmp_path / "d", [WITH_TOOLS])], stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_starting_job_outwaits_a_look_at_its_lock(tmp_path):
    look = FileLock(lock := tmp_path / ".d.lock", thread_local=False)
    look.acquire()
    (ending := Timer(0.05, look.release)).start()
    with locked(lock):
        ending.join()
        assert not look.is_locked


@pytest.mark.parametrize("metadata", [{"duration_ms": 1e308}, {"usage": {"prompt_tokens": 10**400}}])
async def test_a_figure_that_no_job_gives_is_refused(tmp_path, metadata):
    with pytest.raises(DatasetError, match="too large to be true"):
        await inspect_dataset(write(tmp_path / "d.jsonl", [WITH_TOOLS | {"metadata": metadata}]))


@pytest.mark.parametrize("durations", [[5e-324], [5e-324, 5e-324, 7], [7, 7.000000000000001]])
async def test_figures_that_hardly_differ_can_be_drawn(tmp_path, durations):
    path = write(tmp_path / "d.jsonl", [WITH_TOOLS | {"metadata": {"duration_ms": each}} for each in durations])
    await inspect_dataset(path, html=tmp_path / "page.html")
    assert "<figcaption>Latency<" in (tmp_path / "page.html").read_text()


async def test_a_row_with_bytes_that_are_no_text_is_refused(tmp_path):
    (path := tmp_path / "d.jsonl").write_bytes(b'{"messages": [], "metadata": {"note": "\xff"}}')
    with pytest.raises(DatasetError, match="row 0 of"):
        await read_row(path, 0)
