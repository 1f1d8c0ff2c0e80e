import json
import os
import subprocess
import sys
from threading import Timer

import pytest
from filelock import FileLock

from streamflow import ChatPipeline, accept, as_pipeline, get_model, run_job
from streamflow.cli.app import run
from streamflow.datasets import DatasetError, inspect_dataset, read_row
from streamflow.jobs.files import locked
from streamflow.jobs.validators import unique_answers
from streamflow.testing import ScriptedModel
from tests.datasets.samples import WITH_TOOLS, answers, assistant, graded, job, running, sampled, user, write
from tests.jobs.support import cli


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
    assert "188 accepted rows" in (tmp_path / "d.html").read_text()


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


@pytest.mark.parametrize("deleted", ["d.jsonl.journal", "d.jsonl"])
async def test_pass_rates_count_verdicts_and_not_failures_or_duplicates(tmp_path, deleted):
    await sampled(path := tmp_path / "d.jsonl", ["5 1 9", "6 8 7", "2 x 3", "4 10 10"], [graded, unique_answers])
    (tmp_path / deleted).unlink()
    summary = await inspect_dataset(path, html=(page := tmp_path / "d.html"))
    assert list(summary.pass_rates.items()) == [("0/2", 1), ("1/2", 1), ("2/3", 1), ("3/3", 1)]
    assert [(rate.index, rate.prompt) for rate in summary.hardest] == [(6, "2 x 3"), (9, "4 10 10"), (0, "5 1 9")]
    assert summary.labels["parity"] == {"odd": 3, "even": 3}
    assert (summary.scores["mark"].mean, summary.scores["rubric.brevity"].min) == (7.5, -10)
    assert "<em>too few points</em> 2 x 3" in page.read_text()


async def test_labels_are_told_from_free_text(tmp_path):
    def row(n):
        output = {"kind": f"kind {n % 77}", "why": f"reason {n}", "sure": n > 0, "tags": ["a", "b"][: n % 3]}
        return {"messages": [user("a"), assistant(json.dumps(output))], "metadata": {"output": output, f"k{n}": n}}

    summary = await inspect_dataset(write(tmp_path / "d.jsonl", map(row, range(600))), html=tmp_path / "d.html")
    assert list(summary.labels) == ["kind", "sure", "tags"]
    assert (len(summary.labels["kind"]), len(summary.scores)) == (77, 50)
    assert (summary.labels["sure"], summary.labels["tags"]) == ({"true": 599, "false": 1}, {"a": 400, "b": 200})
    assert summary.pass_rates == {}


@pytest.mark.parametrize("own_judge", [True, False])
async def test_a_judge_s_tokens_are_in_the_cost_and_not_in_the_answer_s_length(tmp_path, own_judge):
    model = ScriptedModel(lambda request: "word " * 50 if request.messages[-1].content == "Judge." else "Yes")
    judge = get_model(model if own_judge else ScriptedModel(lambda _: "word " * 50, name="judge"))

    async def judged(record):
        await judge.generate("Judge.")
        return record.metadata["index"] == 0 and accept()

    await run_job(["a"], alone := tmp_path / "alone.jsonl", ChatPipeline(model))
    result = await run_job(["a", "b"], path := tmp_path / "d.jsonl", ChatPipeline(model), validators=[judged])
    summary, length = await inspect_dataset(path), (await inspect_dataset(alone)).usage.completion_tokens
    assert summary.distributions["completion_tokens"].max == length < summary.usage.completion_tokens
    assert sum(used.completion_tokens for used in summary.by_model.values()) == result.usage.completion_tokens
    assert own_judge or summary.by_model[model.name].completion_tokens == 2 * length


async def test_each_part_of_a_row_can_be_read(tmp_path):
    await run_job(["1 7 9"], path := tmp_path / "d.jsonl", answers, validators=[graded])
    assert (await inspect_dataset(path)).pass_rates == {"2/3": 1}
    found = [(await read_row(path, 0, part=part))["messages"][1]["content"] for part in (None, 0, 2)]
    assert found == ["7 points", "1 points", "9 points"]
    with pytest.raises(DatasetError, match="no row 0 with a part 3"):
        await read_row(path, 0, part=3)


async def test_plain_rows_are_summarised_and_shown(tmp_path):
    @as_pipeline("tickets", "mock:demo")
    async def tickets(context):
        yield {"status": "open", "votes": 3}
        yield {"status": "shut", "votes": 0}

    path = tmp_path / "d.jsonl"
    await run_job(["a", "b"], path, tickets, validators=[lambda record: record.fields["votes"] > 0])
    summary = await inspect_dataset(path, html=(page := tmp_path / "d.html"))
    assert (summary.labels, summary.scores["votes"].count) == ({"status": {"open": 2}}, 2)
    assert "shut" in page.read_text()
    _, shown, _ = await cli(["inspect", str(path), "--row", "1"])
    assert shown.startswith("Row 1: accepted\n\nstatus\n    open")
    _, shown, _ = await cli(["inspect", str(path), "--row", "1", "--part", "1"])
    assert shown.startswith("Row 1: rejected") and '"shut"' in shown
