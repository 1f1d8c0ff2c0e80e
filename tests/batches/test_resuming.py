"""Nothing is bought twice, and no batch is left running unawares."""

import asyncio
import logging
import random
import signal
from contextlib import suppress
from itertools import count

import pytest

from streamflow import Flow, generate, open_job, read_prompts, run_job, schedule, write_ordered
from streamflow.errors import ConfigError, ConflictError
from streamflow.jobs.batches import Cancelled, cancel_batches
from streamflow.jobs.executors.batch_api import tracker
from streamflow.jobs.executors.batch_api.tracker import LostBatchError
from streamflow.jobs.ray import generate_on_ray
from streamflow.llm.errors import BudgetError
from streamflow.testing import MockProvider
from tests.batches.support import NEVER, BatchDesk, echoes, name_in
from tests.jobs.support import cli, numbered, start, until

# Kills the process just before or just after its nth write to the journal or request to the service.
DIE_AT_STEP = """
import os, signal
from streamflow.jobs.journal.store import Store
from streamflow.providers.batches import BatchService
steps = []
def count():
    steps.append(1)
    if len(steps) > {step}:
        os.kill(os.getpid(), signal.SIGKILL)
def dying(function):
    def step(*args, **kwargs):
        result = function(*args, **kwargs)
        count()
        return result
    return step
async def call(*args, real=BatchService._call, **kwargs):
    count()
    result = await real(*args, **kwargs)
    count()
    return result
Store.commit, BatchService._call = dying(Store.commit), call
"""


def command(desk, *flags):
    return desk.command(desk.mock.url, "--batch-api", "--api", desk.api, "--price", "1000000,1000000", *flags)


async def test_a_stopped_job_says_what_it_left_and_collects_it_next_time(either, caplog):
    await either.leave_running(numbered(5))
    assert "left 1 batch of 5 requests at the provider" in caplog.text
    either.let_end()
    await either.run(overwrite=True)
    await either.run()
    assert (either.sizes, either.answers) == ([5], echoes(numbered(5)))


async def test_an_edited_input_buys_only_its_new_rows(desk):
    await desk.leave_running(["a", "same", "b", "same", "gone"])
    desk.let_end()
    edited = ["new", "b", "same", {"prompt": "a", "note": 1}, "same", "same"]
    await desk.run(edited)
    assert desk.sizes == [5, 2]
    assert desk.answers == echoes(["new", "b", "same", "a", "same", "same"])
    assert desk.rows[3]["metadata"]["input"] == {"note": 1}
    await desk.run([*edited, "gone"])
    assert desk.sizes == [5, 2]
    assert len({row["metadata"]["request_id"] for row in desk.rows}) == 7


async def test_other_metadata_makes_another_row_if_a_hook_can_read_it(desk):
    class Hooks:
        def before_run(self, context):
            context.state["n"] = context.metadata["n"]

    pipeline = desk.pipeline(hooks=Hooks())
    await desk.leave_running([{"prompt": "a", "n": 1}, {"prompt": "a", "n": 2}], pipeline)
    desk.let_end()
    await desk.run([{"prompt": "a", "n": 3}, {"prompt": "a", "n": 1}], pipeline)
    assert desk.sizes == [2, 1]


async def test_a_batch_that_no_row_needs_any_more_is_reported_and_not_waited_for(desk, caplog):
    await desk.run(["a"])
    await desk.leave_running(["a", "b"])
    caplog.clear()
    await desk.run(["a"], allow_changes=True)
    assert [record.levelno for record in caplog.records if "left 1 batch" in record.message] == [logging.WARNING]


async def test_while_batches_are_out_a_run_that_would_abandon_them_is_refused(desk):
    await desk.leave_running(numbered(3))
    other = desk.pipeline(system="Other.")
    for pipeline, options in [
        (None, {"batch_api": False}),
        (None, {"batch_api": False, "overwrite": True}),
        (other, {}),
        (other, {"overwrite": True}),
        (other, {"allow_changes": True}),
        (desk.pipeline(desk.model(api="responses")), {}),
    ]:
        with pytest.raises(ConflictError, match="1 batch of 3 requests at the provider"):
            await desk.run(None, pipeline, **options)
    assert (desk.sizes, desk.mock.stats.requests) == ([3], 0)


@pytest.mark.parametrize("batch_api", [True, False])
async def test_cancelling_keeps_what_was_finished(either, batch_api):
    prompts = [{"prompt": [f"p{i}", f"q{i}"]} for i in range(4)]
    await either.leave_running(prompts)
    assert await either.cancel() == [Cancelled(either.mock.batches[0].id, 4, 2)]
    assert await either.cancel() == []
    either.let_end()
    result = await either.run(batch_api=batch_api)
    assert set(either.requested.values()) == {1}
    assert either.answers == echoes(f"q{i}" for i in range(4))
    assert result.usage.total_tokens == either.tokens
    assert result.usage.cost_usd == sum(row["metadata"]["usage"]["cost_usd"] for row in either.rows)


@pytest.mark.parametrize("batch_api", [True, False])
async def test_stages_composed_by_hand_use_what_batches_bought(desk, batch_api):
    await desk.leave_running(numbered(4))
    if not batch_api:
        await desk.cancel()
    desk.let_end()
    pipeline = desk.pipeline()
    async with open_job(desk.out, pipeline, batch_api=batch_api) as job:
        rows = Flow(read_prompts(numbered(4))).pipe(schedule(job))
        await rows.pipe(generate(pipeline, job)).pipe(write_ordered(job)).drain()
    assert (desk.requested, desk.mock.stats.batched) == (dict.fromkeys(numbered(4), 1), 4 if batch_api else 2)
    assert desk.answers == echoes(numbered(4))


async def test_ray_is_refused_the_rows_of_a_batch_job(desk):
    pipeline = desk.pipeline()
    async with open_job(desk.out, pipeline, batch_api=True) as job:
        with pytest.raises(ConfigError, match="cannot be combined"):
            generate_on_ray(pipeline, job)


async def test_batches_are_not_sent_from_a_journal_that_ends_with_the_process(desk, capfd):
    with pytest.raises(ConfigError, match="--journal"):
        await run_job(["a"], "-", desk.pipeline(), batch_api=True)
    assert not desk.sizes
    await run_job(["a"], "-", desk.pipeline(), batch_api=True, journal=str(desk.journal))
    assert "You said: a" in capfd.readouterr().out


async def test_a_new_budget_sends_nothing_until_it_knows_what_earlier_batches_cost(desk):
    pipeline = desk.pipeline(max_tokens=10)
    await desk.leave_running(numbered(20), pipeline)

    def end_once_held_up(progress):
        if progress.pace == "the budget" or desk.sizes[1:]:
            desk.let_end()

    with pytest.raises(BudgetError):
        await desk.run(numbered(21), pipeline, budget=30, on_progress=end_once_held_up)
    assert desk.sizes == [20]


async def test_replies_for_other_settings_are_not_used_and_not_lost(desk):
    await desk.leave_running(numbered(4))
    await desk.cancel()
    desk.let_end()
    await desk.run(None, desk.pipeline(system="Other."))
    await desk.run(rerun=True)
    assert desk.sizes == [4, 4, 2]


async def test_a_budget_counts_a_batch_once_however_often_the_job_stops(desk):
    pipeline = desk.pipeline(max_tokens=10)
    await desk.leave_running(numbered(4), pipeline, budget=100)
    reserved = desk.spend.reserved
    await desk.leave_running(None, pipeline, budget=100)
    assert desk.spend.reserved + desk.spend.charged == reserved > 0
    desk.let_end()
    await desk.run(None, pipeline, budget=100)
    assert (desk.spend.charged, desk.spend.reserved) == (desk.tokens / 2, 0)


async def test_cancel_refuses_what_is_not_there(desk):
    with pytest.raises(ConfigError, match="no journal"):
        await desk.cancel()
    await desk.run(["a"])
    with pytest.raises(ConfigError, match="no batch named batch_9"):
        await desk.cancel(forget="batch_9")
    await desk.leave_running(["a", "b"])
    with pytest.raises(ConfigError, match=f"sent to {desk.mock.url}: give the job's --base-url"):
        await cancel_batches(desk.out)


async def test_a_batch_whose_results_were_saved_is_counted_though_it_was_not_closed(desk, monkeypatch):
    async def stop(self, *_):
        await self._journal.commit()
        raise ConfigError("stopped")

    async def look_slowly(self, batch, real=tracker.BatchTracker.look):
        await asyncio.sleep(0.2)  # time enough for the rows to end on their saved results
        return await real(self, batch)

    with monkeypatch.context() as patch, pytest.raises(ConfigError, match="stopped"):
        patch.setattr(tracker.BatchTracker, "close", stop)
        await desk.run(["a", "b"])
    monkeypatch.setattr(tracker.BatchTracker, "look", look_slowly)
    await desk.run(["a", "b"])
    assert desk.answers == echoes(["a", "b"])
    assert desk.spend.usage.cost_usd == desk.tokens / 2


@pytest.mark.full
async def test_ctrl_c_leaves_the_batches_running_and_the_command_cancels_them(desk):
    desk.write(numbered(4))
    desk.mock.configure(batch_delay=NEVER)
    process = await start(command(desk))
    await until(lambda: desk.sizes)
    process.send_signal(signal.SIGINT)
    _, said = await process.communicate()
    assert process.returncode == 130
    assert "left 1 batch of 4 requests at the provider" in said.decode()
    code, _, said = await cli(["cancel", str(desk.out), "--base-url", desk.mock.url])
    assert (code, desk.mock.batches[0].ending) == (0, "cancelled")
    assert "batch_2: 2 of 4 requests were answered" in said


@pytest.mark.full
@pytest.mark.timeout(600)  # it starts a process for each step
@pytest.mark.parametrize("api", ["chat", "messages"])
async def test_a_kill_at_any_step_buys_nothing_twice(tmp_path, monkeypatch, api):
    monkeypatch.setattr(tracker, "_APPEAR_SECONDS", 0)
    for step in count():
        (tmp_path / str(step)).mkdir()
        async with MockProvider(log=True) as mock:
            desk = BatchDesk(tmp_path / str(step), mock, api)
            desk.write([{"prompt": ["same", "again"]}, {"prompt": ["same", "again"]}, "other"])
            code, _, _ = await cli(
                command(desk, "--max-tokens", "20", "--budget", "999"), DIE_AT_STEP.format(step=step)
            )
            pipeline, forgotten = desk.pipeline(max_tokens=20), []
            try:
                await desk.run(None, pipeline, budget=999)
            except LostBatchError as lost:
                assert all(batch.ending for batch in mock.batches)
                forgotten = await desk.cancel(forget=name_in(lost))
                await desk.run(None, pipeline, budget=999)
        assert desk.requested == {"same": 2, "again": 2, "other": 1}
        assert desk.answers == echoes(["again", "again", "other"])
        assert len({row["metadata"]["request_id"] for row in desk.rows}) == 3
        assert desk.spend.usage.cost_usd == desk.tokens / 2
        assert forgotten or (desk.spend.charged, desk.spend.reserved) == (desk.tokens / 2, 0)
        if code != -signal.SIGKILL:
            break
    assert (code, step > 15) == (0, True)  # a busy machine makes fewer commits


@pytest.mark.full
async def test_kills_and_edits_amid_many_troubled_batches_buy_each_reply_once(either):
    dice = random.Random(either.api)
    prompts = [{"prompt": [f"p{i % 900}", f"q{i}"]} for i in range(1500)]
    small = """
from streamflow.jobs.executors.batch_api import backlog, executor, tracker
from streamflow.providers.batches import AnthropicBatches, OpenAIBatches
AnthropicBatches.most_requests = OpenAIBatches.most_requests = 120
executor.MOST_ROWS, executor._LINGER_SECONDS, tracker._APPEAR_SECONDS = 600, 0.05, 0
backlog.BLOCK_BYTES = 5000  # so that most rows wait in files
"""
    either.mock.configure(batch_delay=0.1, batch_expire_after=100, fault_rate=0.05)
    arguments = command(either, "--max-tokens", "20", "--budget", "1000000", "--max-retries", "20")
    for kills_left in range(8, -99, -1):
        dice.shuffle(prompts)
        either.write(prompts)
        process, moment = await start(arguments, small), len(either.sizes) + dice.randrange(1, 6)
        ending = asyncio.ensure_future(process.communicate())
        if kills_left > 0:
            await until(lambda moment=moment, ending=ending: len(either.sizes) >= moment or ending.done())
            await asyncio.sleep(dice.random() / 10)
            with suppress(ProcessLookupError):
                process.kill()
        said = (await ending)[1].decode()
        if "--forget" in said:
            await either.cancel(forget=name_in(said))
        elif process.returncode != -signal.SIGKILL:
            break
    assert process.returncode == 0, said
    assert either.answers == echoes(row["prompt"][1] for row in prompts)
    assert either.mock.stats.answered == 2 * len(prompts)
    assert either.spend.usage.cost_usd == either.tokens / 2
