"""The real command, in its own process, against the mock provider."""

import random
import signal
import time
from collections import Counter

import pytest

from streamflow import ChatPipeline, get_model
from streamflow.jobs.journal.store import read_journal
from streamflow.llm.errors import BudgetError, StalledError
from streamflow.testing import MockProvider
from tests.jobs.support import cli, numbered, read, start, until

DIE_AT_STEP = """
import os, signal
from streamflow.jobs import job
from streamflow.jobs.journal import output
from streamflow.jobs.journal.store import Store
steps, committing = [], []
def dying(function):
    def step(*args, **kwargs):
        for after in (False, True):
            result = function(*args, **kwargs) if after else None
            steps.extend(committing)
            if len(steps) > {step}:
                os.kill(os.getpid(), signal.SIGKILL)
        return result
    return step
async def commit(self, real=output.Output.commit):
    await self._journal.commit()
    committing.append(1)
    await real(self)
output.Output.commit = commit
os.fsync, os.replace, Store.commit = dying(os.fsync), dying(os.replace), dying(Store.commit)
"""


def echoes(count):
    return [f"You said: p{i}" for i in range(count)]


def saved_prompts(desk):
    with read_journal(desk.journal) as journal:
        return {f"p{index}" for (index,) in journal.db.execute("SELECT position FROM places")}


def over(mock, **options):
    return get_model("m", base_url=mock.url, **options)


@pytest.mark.parametrize("kills", [3, pytest.param(25, marks=pytest.mark.full)])
async def test_kills_at_random_moments_lose_no_row_and_buy_no_saved_one_again(desk, kills):
    dice, count = random.Random(kills), kills * 400
    desk.write(numbered(count))
    async with MockProvider(log=True, latency=0.01, latency_sigma=1) as mock:
        command, saved = desk.command(mock.url, "--concurrency", "16"), set()
        for _ in range(kills):
            mock.log.clear()
            process, moment = await start(command), dice.randrange(1, 250)
            await until(lambda moment=moment: len(mock.log) >= moment)
            process.kill()
            await process.communicate()
            assert not saved & {request.prompt for request in mock.log}
            assert saved <= (saved := saved_prompts(desk))
        mock.log.clear()
        assert (await cli(command))[0] == 0
    assert sorted(request.prompt for request in mock.log) == sorted(set(numbered(count)) - saved)
    assert saved
    assert desk.answers == echoes(count)


async def test_a_finished_row_is_saved_without_waiting_for_any_other(desk):
    desk.write(["slow", *numbered(20)[1:]])
    async with MockProvider(slow_prompt="slow", slow_latency=60) as mock:
        process = await start(desk.command(mock.url))
        await until(lambda: mock.stats.answered == 19 and len(saved_prompts(desk)) == 19)
        process.kill()
        await process.communicate()
    assert len(saved_prompts(desk)) == 19


@pytest.mark.full
async def test_a_kill_at_each_step_of_the_commit_leaves_the_old_output_or_the_new(desk):
    async with MockProvider(log=True) as mock:
        desk.write(numbered(1))
        await cli(desk.command(mock.url))
        for step in range(30):
            desk.write(numbered(step + 2))
            code, _, _ = await cli(desk.command(mock.url), DIE_AT_STEP.format(step=step))
            assert desk.answers in (echoes(step + 1), echoes(step + 2))
            await desk.run(None, ChatPipeline(over(mock)))
            assert desk.answers == echoes(step + 2)
            if code == 0:
                break
            assert code == -signal.SIGKILL
    assert 10 <= step < 29
    assert set(Counter(request.prompt for request in mock.log).values()) == {1}


async def test_a_full_disk_stops_the_job_and_it_goes_on_once_there_is_room(desk):
    desk.write(numbered(1500))
    no_room = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))"
    async with MockProvider(log=True, answer_tokens=200, latency=0.01) as mock:
        code, _, err = await cli(desk.command(mock.url, "--concurrency", "16"), no_room)
        assert (code, desk.out.exists()) == (1, False)
        assert "cannot be written" in err
        assert "Traceback" not in err
        saved = saved_prompts(desk)
        mock.log.clear()
        await desk.run(None, ChatPipeline(over(mock)))
    assert 0 < len(saved) == 1500 - len(mock.log)
    assert [answer.split()[2] for answer in desk.answers] == numbered(1500)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_the_first_signal_lets_paid_requests_finish(desk, number):
    desk.write(numbered(100))
    async with MockProvider(latency=0.5) as mock:
        process = await start(desk.command(mock.url, "--concurrency", "4"))
        await until(lambda: mock.stats.in_flight == 4)
        process.send_signal(number)
        _, err = await process.communicate()
    assert process.returncode == 130
    assert len(saved_prompts(desk)) == mock.stats.requests < 100
    assert b"To go on: streamflow generate" in err


async def test_the_second_signal_stops_at_once(desk):
    desk.write(numbered(3))
    async with MockProvider(latency=600) as mock:
        process = await start(desk.command(mock.url))
        await until(lambda: mock.stats.in_flight)
        process.send_signal(signal.SIGINT)
        await process.stderr.readuntil(b"Interrupt again")
        process.send_signal(signal.SIGINT)
        await process.communicate()
    assert process.returncode == 130


@pytest.mark.parametrize("stream", [False, True])
async def test_with_a_fifth_of_attempts_failing_each_row_is_right_or_reported(desk, stream):
    async with MockProvider(fault_rate=0.2) as mock:
        pipeline = ChatPipeline(over(mock, max_retries=1), stream=stream)
        result = await desk.run(numbered(500), pipeline, concurrency=64, on_failure="skip")
    failed = {error["index"] for error in read(desk.errors)}
    assert desk.answers == [answer for index, answer in enumerate(echoes(500)) if index not in failed]
    assert 0 < result.failed < 60


async def test_rows_that_always_get_a_500_fail_even_when_they_are_the_last_or_only_ones(desk):
    async with MockProvider(fail_prompts=["bad"]) as mock:
        pipeline = ChatPipeline(over(mock, max_retries=1))
        for retry in (False, True):
            prompts = [*numbered(5), *(f"bad{i}" for i in range(12))]
            result = await desk.run(prompts, pipeline, on_failure="skip", retry_failed=retry)
            assert (result.records, result.failed) == (5, 12)


@pytest.mark.parametrize("seconds", [2, pytest.param(30, marks=pytest.mark.full)])
async def test_an_outage_fails_no_row(desk, seconds):
    async with MockProvider(outage=seconds, outage_after=50, outage_fault="500") as mock:
        began = time.monotonic()
        await desk.run(numbered(200), ChatPipeline(over(mock, max_retries=1)), concurrency=16)
    assert time.monotonic() - began > seconds
    assert desk.answers == echoes(200)


async def test_an_outage_past_the_stall_timeout_stops_the_job_with_its_rows_pending(desk):
    async with MockProvider(outage=600, outage_after=20) as mock:
        with pytest.raises(StalledError):
            await desk.run(numbered(100), ChatPipeline(over(mock)), concurrency=8, stall_timeout=0.5)
    assert not desk.errors.exists()


async def test_a_budget_holds_across_a_kill_and_is_nearly_all_used(desk):
    desk.write(numbered(2000))
    async with MockProvider(answer_tokens=10, latency=0.02) as mock:
        flags = ["--price", "0,1000", "--max-tokens", "12", "--budget", "5", "--concurrency", "8"]
        process = await start(desk.command(mock.url, *flags))
        await until(lambda: mock.stats.requests > 100)
        process.kill()
        await process.communicate()
        pipeline = ChatPipeline(over(mock, price=(0, 1000)), max_tokens=12)
        with pytest.raises(BudgetError):
            await desk.run(None, pipeline, budget=5)
        assert 0.95 * 5 <= mock.stats.completion_tokens / 1000 <= 5
        assert (await desk.run(None, pipeline, budget=50)).records == 2000
