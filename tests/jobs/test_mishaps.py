"""Slips of users and of their code, none of which may lose a row or buy one again."""

import asyncio
import os
import shlex
import signal
import sqlite3
import stat
import threading
from contextlib import closing

import pytest

from streamflow import ConfigError, ConflictError, ProviderError, StreamflowError, run_job
from streamflow.jobs.journal.database import insert
from streamflow.jobs.journal.store import Store
from streamflow.testing import MockProvider
from tests.jobs.support import cli, failing, numbered, start, until


async def test_the_suggested_retry_buys_only_failed_rows_when_a_config_file_says_overwrite(desk):
    desk.write([*numbered(20), "bad"])
    (config := desk.folder / "job.toml").write_text("overwrite = true\n")
    async with MockProvider(log=True, fail_prompts=["bad"], fail_status=400) as mock:
        _, _, err = await cli(desk.command(mock.url, "--config", str(config)))
        mock.log.clear()
        await cli(shlex.split(err.rpartition("Next: ")[2])[1:])
    assert [request.prompt for request in mock.log] == ["bad"]


@pytest.mark.parametrize("flag", ["retry_failed", "revalidate", "allow_changes"])
async def test_a_flag_that_keeps_rows_does_not_lose_them_to_overwrite(desk, flag):
    await desk.run(numbered(5))
    with pytest.raises(ConfigError, match="drop one"):
        await desk.run(overwrite=True, **{flag: True})
    assert len(desk.bought) == 5


async def test_code_that_edits_a_records_input_does_not_have_the_row_bought_again(desk):
    class Hooks:
        def after_run(self, context, record):
            del record.metadata["input"]["gold"]

    desk.write([{"prompt": "a", "gold": 1}])
    for _ in range(3):
        await desk.run(None, desk.pipeline(hooks=Hooks()))
    assert desk.bought == ["a"]


async def test_a_verdict_follows_the_columns_that_its_validator_read(desk):
    def matches(record):
        return record.answer.startswith(record.metadata["input"]["gold"])

    await desk.run([{"prompt": "a", "gold": "a"}, {"prompt": "b", "gold": "wrong"}], validators=[matches])
    await desk.run([{"prompt": "a", "gold": "wrong"}, {"prompt": "b", "gold": "b"}], validators=[matches])
    assert (desk.asked, len(desk.bought)) == (["b"], 2)


async def test_rows_that_finish_after_the_first_signal_reach_stdout(desk):
    desk.write(numbered(100))
    async with MockProvider(latency=1) as mock:
        command = desk.command(mock.url, "--concurrency", "8")
        command[3] = "-"
        process = await start(command)
        await until(lambda: mock.stats.in_flight == 8)
        process.send_signal(signal.SIGINT)
        out, _ = await process.communicate()
    assert len(out.splitlines()) == mock.stats.answered == 8


async def test_a_job_on_stdout_says_why_rows_failed_and_suggests_no_retry_that_buys_all_again(desk):
    desk.write(["a", "bad"])
    async with MockProvider(fail_prompts=["bad"], fail_status=400) as mock:
        command = desk.command(mock.url)
        command[3] = "-"
        code, _, err = await cli(command)
    assert (code, "prompts.jsonl:2" in err, "--retry-failed" in err) == (3, True, False)


async def test_user_code_that_exits_fails_its_row(desk):
    desk.write(numbered(3))
    (checks := desk.folder / "checks.py").write_text("def check(record):\n    raise SystemExit\n")
    async with MockProvider() as mock:
        code, _, err = await cli(desk.command(mock.url, "--validators", str(checks)))
    assert code == 3, err


async def test_a_run_in_which_every_row_fails_leaves_the_old_output(desk):
    await desk.run(numbered(5))
    desk.before_answer = failing(ProviderError("unknown parameter"))
    with pytest.raises(StreamflowError, match="every row failed"):
        await desk.run(None, desk.pipeline(parameters={"temprature": 1}), overwrite=True)
    assert len(desk.rows) == 5


async def test_a_tool_that_exits_does_not_end_the_job_as_if_it_were_done(desk):
    desk.write(numbered(3))
    (tools := desk.folder / "quitting.py").write_text(
        'from streamflow import tool\n@tool\ndef run_code() -> str:\n    "Run code."\n    raise SystemExit\n'
    )
    async with MockProvider() as mock:
        _, _, err = await cli(desk.command(mock.url, "--tools", str(tools)))
    assert desk.out.exists(), err


SLEEPER = """
import pathlib, subprocess
from streamflow import tool
@tool
def build() -> str:
    "Build it."
    child = subprocess.Popen(["sleep", "1"])
    pathlib.Path(__file__).with_name("began").touch()
    if child.wait():
        raise RuntimeError(f"exit status {child.returncode}")
    return "built"
"""


async def test_ctrl_c_at_a_terminal_leaves_no_killed_tool_in_the_dataset(desk):
    desk.write(numbered(3))
    (tools := desk.folder / "sleeper.py").write_text(SLEEPER)
    async with MockProvider() as mock:
        command = desk.command(mock.url, "--tools", str(tools), "--concurrency", "1")
        process = await start(command, start_new_session=True)
        await until((desk.folder / "began").exists)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        await process.communicate()
        await cli(command)
    assert [m["content"] for row in desk.rows for m in row["messages"] if m["role"] == "tool"] == ["built"] * 3


async def test_the_samples_of_one_refused_prompt_make_no_streak(desk):
    desk.before_answer = failing(ProviderError("filtered"), "b")
    result = await desk.run(["a", "b", "c"], samples=64, on_failure="skip")
    assert (result.records, result.failed) == (128, 64)


async def test_huge_prompts_are_not_read_hundreds_ahead(desk):
    read, token = [], asyncio.Event()

    def prompts():
        for index in range(600):
            read.append(index)
            yield "x" * 2**20

    desk.before_answer = lambda prompt: token.wait()
    job = asyncio.create_task(run_job(prompts(), desk.out, desk.pipeline(), concurrency=4))
    await until(lambda: len(read) > 4)
    await asyncio.sleep(0.5)
    job.cancel()
    await asyncio.gather(job, return_exceptions=True)
    assert len(read) < 100


async def test_the_journal_of_a_read_only_output_can_be_written(desk):
    desk.out.write_text("old")
    desk.out.chmod(0o444)
    await desk.run(["a"], overwrite=True)
    assert desk.journal.stat().st_mode & stat.S_IWUSR


async def test_a_setting_that_is_not_utf8_gets_one_sentence(desk):
    with pytest.raises(ConfigError):
        await desk.run(["a"], desk.pipeline(system="caf\udce9"))


async def test_settings_that_bought_nothing_do_not_block_the_old_ones(desk):
    desk.before_answer = failing(ProviderError("refused"), "b")
    await desk.run(["a", "b"], on_failure="skip")
    await desk.run(None, desk.pipeline(system="typo"), on_failure="skip", retry_failed=True)
    await desk.run(on_failure="skip")
    assert desk.bought == ["a"]


async def test_no_row_starts_while_the_journal_lags(desk, monkeypatch):
    stuck, free = threading.Event(), threading.Event()

    def slow_commit(store, group, real=Store.commit):
        stuck.set()
        free.wait()
        real(store, group)

    monkeypatch.setattr(Store, "commit", slow_commit)
    desk.before_answer = lambda prompt: asyncio.sleep(0.002)
    job = asyncio.create_task(desk.run(numbered(3000), concurrency=4))
    try:
        await until(stuck.is_set)
        await asyncio.sleep(0.4)
        bought = len(desk.bought)
        await asyncio.sleep(0.2)
        assert len(desk.bought) - bought <= 8
    finally:
        desk.before_answer = None
        free.set()
    assert (await job).records == 3000


async def test_a_journal_that_is_pointed_at_another_output_leaves_its_side_files_alone(desk):
    journal = desk.folder / "kept.db"
    await run_job(["a"], desk.folder / "first.jsonl", desk.pipeline(), journal=journal)
    desk.errors.write_text("mine")
    with pytest.raises(ConflictError, match="not from this job's journal"):
        await run_job(["a"], desk.out, desk.pipeline(), journal=journal)
    desk.errors.unlink()
    await run_job(["a"], desk.out, desk.pipeline(), journal=journal)
    assert desk.answers == ["a#1"]


async def test_a_disk_that_fills_at_the_last_commit_gives_up_the_partial_file_for_the_last_answer(desk, monkeypatch):
    def commit(store, group, real=Store.commit):
        if 1 in group.places and desk.partial.exists():
            raise sqlite3.OperationalError("database or disk is full")
        real(store, group)

    def first_is_copied():
        return desk.partial.exists() and desk.partial.stat().st_size

    desk.before_answer = lambda prompt: prompt == "b" and until(first_is_copied)
    with monkeypatch.context() as full:
        full.setattr(Store, "commit", commit)
        with pytest.raises(StreamflowError, match="disk is full"):
            await desk.run(["a", "b"], concurrency=1)
    desk.before_answer = None
    await desk.run()
    assert desk.answers == ["a#1", "b#2"]


def test_rows_are_inserted_within_the_limit_that_sqlite_had_before_3_32():
    rows = [(number, *range(8)) for number in range(300)]
    with closing(sqlite3.connect(":memory:")) as db:
        db.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 999)
        db.execute("CREATE TABLE wide (a, b, c, d, e, f, g, h, i)")
        insert(db, "wide", rows)
        assert db.execute("SELECT * FROM wide").fetchall() == rows
