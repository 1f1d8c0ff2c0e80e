"""A budget is a hard cap, buys whole rows, and outlives a kill."""

import asyncio
import shutil

import pytest

from streamflow import (
    Budget,
    BudgetError,
    ChatPipeline,
    ConfigError,
    ConflictError,
    Reply,
    Usage,
    as_pipeline,
    get_model,
    run_job,
    run_loop,
)
from streamflow.jobs.journal.store import read_journal
from streamflow.jobs.journal.writer import Journal
from streamflow.llm.messages import AssistantMessage
from streamflow.testing import MockProvider
from tests.jobs.support import numbered, start, until

CENT_A_CALL = (0, 1000)  # for replies of ten tokens


class Till:
    """A model that bills a cent for each reply."""

    name = "till"

    def __init__(self):
        self.calls = 0

    async def complete(self, request, listen=None):
        self.calls += 1
        await asyncio.sleep(0)
        return Reply(AssistantMessage("ok"), usage=Usage(1, 9, 10, cost_usd=0.01))

    def model(self):
        return get_model(self, price=CENT_A_CALL)

    def pipeline(self):
        return ChatPipeline(self.model(), max_tokens=10)


def finished_rows(desk):
    with read_journal(desk.journal) as journal:
        return len(list(journal.accepted_lines()))


def spend_of(desk):
    with read_journal(desk.journal) as journal:
        return journal.spend


@pytest.mark.parametrize(("turns", "budget", "at_least"), [(10, 5, 40), (30, 10, 27)])
async def test_a_budget_buys_whole_rows_and_raising_it_wastes_nothing(desk, turns, budget, at_least):
    till, rows = Till(), 120
    desk.write([{"prompt": [f"p{row} turn {turn}" for turn in range(turns)]} for row in range(rows)])
    with pytest.raises(BudgetError, match="raise --budget"):
        await desk.run(None, till.pipeline(), budget=budget)
    assert till.calls <= budget * 100
    assert finished_rows(desk) >= at_least
    result = await desk.run(None, till.pipeline(), budget=rows * turns / 100 + 0.02)
    assert (result.records, till.calls) == (rows, rows * turns)


async def test_a_kill_with_a_high_output_cap_does_not_use_up_the_budget_on_paper(desk):
    desk.write(numbered(400))
    hang = asyncio.Event()

    async def answer(request):
        if mock.stats.answered >= 150:
            await hang.wait()
        return "Done."

    async with MockProvider(respond=answer) as mock:
        command = desk.command(mock.url, "--budget", "10", "--max-tokens", "8000", "--price", "3,15")
        process = await start(command)
        await until(lambda: mock.stats.answered >= 150 and mock.stats.in_flight >= 30)
        process.kill()
        await process.communicate()
        hang.set()
        spend = spend_of(desk)
        assert 30 * 0.12 <= max(spend.reserved, spend.ceiling - spend.charged) <= 5
        _, err = await (await start(command)).communicate()
    assert len(desk.rows) == 400, err
    assert b"held for requests that were lost" in err


async def test_the_journal_covers_every_request_before_it_is_sent_with_few_commits(desk, monkeypatch):
    waits, uncovered = [], []

    async def commit(journal, real=Journal.commit):
        waits.append(1)
        await real(journal)

    class Checked(Till):
        async def complete(self, request, listen=None):
            if self.calls % 50 == 0:
                spend = spend_of(desk)
                if max(spend.charged + spend.reserved, spend.ceiling) < (self.calls + 1) / 100 - 1e-9:
                    uncovered.append(self.calls)
            return await super().complete(request, listen)

    monkeypatch.setattr(Journal, "commit", commit)
    await desk.run(numbered(1500), Checked().pipeline(), budget=1000, concurrency=4)
    spend = spend_of(desk)
    assert not uncovered and len(waits) < 750
    assert (spend.charged, spend.reserved, spend.ceiling) == (pytest.approx(15), 0, 0)


async def test_a_young_row_that_holds_a_lock_is_not_kept_waiting_for_ever(desk, monkeypatch):
    monkeypatch.setattr("streamflow.jobs.budget._IDLE_SECONDS", 0.01)
    second_is_done = asyncio.Event()

    @as_pipeline("locked", Till().model(), max_tokens=10)
    async def pipeline(context):
        if context.prompt == "p0":
            await second_is_done.wait()
        await run_loop(context, turns=["a", "b", "c"])
        second_is_done.set()

    assert (await desk.run(numbered(2), pipeline, budget=0.1)).records == 2


async def test_one_budget_caps_several_jobs_and_counts_what_their_journals_hold(tmp_path):
    till = Till()

    async def both(budget):
        await run_job(numbered(30), tmp_path / "a.jsonl", till.pipeline(), budget=budget)
        await run_job(numbered(30), tmp_path / "b.jsonl", till.pipeline(), budget=budget)

    tight = Budget(0.505)
    for budget in (tight, tight, Budget(0.505)):
        with pytest.raises(BudgetError):
            await both(budget)
        assert (till.calls, budget.spent) == (50, pytest.approx(0.5))


class Script:
    """Runs jobs one after another under a new `Budget` of 60 calls, as each run of a user's script would."""

    def __init__(self, folder):
        self.folder, self.till = folder, Till()

    async def run(self, overwrite=False, **rows):
        budget = Budget(0.605)
        for name, count in rows.items():
            output = self.folder / name / "out.jsonl"
            await run_job(numbered(count), output, self.till.pipeline(), budget=budget, overwrite=overwrite)
        return budget


@pytest.mark.parametrize("jobs", [{"a": 60}, {"a": 10, "b": 60}, {"b": 60}, {"a": 10, "new": 60}])
async def test_an_earlier_job_that_has_grown_has_only_what_the_later_ones_left(tmp_path, jobs):
    script = Script(tmp_path / "before")
    await script.run(a=10, b=10, c=30)
    script.folder = script.folder.rename(tmp_path / "moved")
    with pytest.raises(BudgetError):
        await script.run(**jobs)
    assert script.till.calls == (60 if "a" in jobs else 70)


async def test_a_follower_is_counted_once_and_no_longer_when_it_is_deleted_or_all_starts_afresh(tmp_path):
    script = Script(tmp_path)
    for options in ({}, {}, {"overwrite": True}):
        assert (await script.run(a=20, b=40, **options)).spent == pytest.approx(0.6)
    assert (await script.run(a=30, b=30, overwrite=True)).spent == pytest.approx(0.6)
    shutil.rmtree(tmp_path / "b")
    assert (await script.run(a=60)).spent == pytest.approx(0.6)


async def test_a_spoilt_list_of_followers_is_named(tmp_path):
    script = Script(tmp_path)
    await script.run(a=1, b=1)
    (tmp_path / "a" / "out.jsonl.journal.budget").write_bytes(b'["\xff')
    with pytest.raises(ConflictError, match=r"out\.jsonl\.journal\.budget is not a list of journals"):
        await script.run(a=2)
    assert script.till.calls == 2


@pytest.mark.parametrize("usd", [0, -1, "5", True, float("nan")])
def test_a_budget_is_a_positive_number(usd):
    with pytest.raises(ConfigError, match="positive number"):
        Budget(usd)
