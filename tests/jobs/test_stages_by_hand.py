"""What a job gives stages that are composed by hand, and how a drain passes through them."""

import asyncio

import pytest

from streamflow import (
    AbortedError,
    CancelToken,
    ChatPipeline,
    Flow,
    ProviderError,
    generate,
    open_job,
    read_prompts,
    schedule,
    write_ordered,
)
from streamflow.errors import Disposition
from streamflow.llm.errors import BudgetError, StalledError
from tests.jobs.support import numbered, until
from tests.jobs.test_budget import Till


def stages(job, prompts, between=lambda outcomes: outcomes):
    rows = Flow(read_prompts(prompts)).pipe(schedule(job))
    return rows.pipe(generate(job.pipeline, job)).pipe(between).pipe(write_ordered(job))


def asking(model):
    async def stage(outcomes):
        async for outcome in outcomes:
            await model.generate("Is it good?", max_tokens=10)
            yield outcome

    return stage


async def test_a_model_called_in_a_stage_of_your_own_counts_toward_usage(desk):
    async with open_job(desk.out, desk.pipeline()) as job:
        await stages(job, numbered(5), asking(Till().model())).drain()
    assert job.result.usage.cost_usd == pytest.approx(0.05)


async def test_a_model_called_in_a_stage_of_your_own_stays_within_the_budget(desk):
    till = Till()
    with pytest.raises(BudgetError):
        async with open_job(desk.out, till.pipeline(), budget=0.255) as job:
            await stages(job, numbered(20), asking(till.model())).drain()
    assert 20 < till.calls <= 25


async def test_open_job_writes_events(desk):
    async with open_job(desk.out, ChatPipeline("mock:demo"), events=desk.folder / "events.jsonl") as job:
        await stages(job, numbered(3)).drain()
    written = (desk.folder / "events.jsonl").read_text()
    assert [row["metadata"]["run_id"] in written for row in desk.rows] == [True] * 3


async def test_a_drain_ends_a_job_whose_input_is_silent_and_whose_stage_hoards_outcomes(desk):
    drain = CancelToken()

    async def prompts():
        yield "a"
        await asyncio.Future()

    async def hoard(outcomes):
        for outcome in [each async for each in outcomes]:
            yield outcome

    desk.before_answer = lambda prompt: drain.cancel()
    with pytest.raises(AbortedError):
        async with open_job(desk.out, desk.pipeline(), drain=drain) as job:
            await stages(job, prompts(), hoard).drain()
    await desk.run(["a"])
    assert desk.bought == ["a"]


async def test_a_drain_stops_a_block_that_has_started_no_stage(desk):
    with pytest.raises(AbortedError):
        async with open_job(desk.out, desk.pipeline(), drain=CancelToken.after(0)):
            await asyncio.Future()


async def test_a_stalled_job_waits_for_the_request_that_is_still_in_flight(desk, caplog, monkeypatch):
    monkeypatch.setattr("streamflow.jobs.job._SLOW_STOP_SECONDS", 0.01)

    async def answer(prompt):
        if prompt == "p1":
            raise StalledError("no request has succeeded")
        await until(lambda: "stopping when the rows under way have finished" in caplog.text)

    desk.before_answer = answer
    with pytest.raises(StalledError):
        await desk.run(numbered(2))
    assert desk.bought == ["p0"]


async def test_with_no_job_an_error_about_no_one_row_comes_after_the_rows_in_flight(desk):
    async def answer(prompt):
        if prompt == "p1":
            raise ProviderError("no quota", disposition=Disposition.STOP_JOB)
        await asyncio.sleep(0.01)

    desk.before_answer, seen = answer, []
    runs = Flow(read_prompts(numbered(100))).pipe(schedule()).pipe(generate(desk.pipeline(), concurrency=3))
    with pytest.raises(ProviderError, match="no quota"):
        await runs.tap(seen.append).drain()
    assert "p0" in desk.bought and len(seen) == len(desk.bought) < 5
