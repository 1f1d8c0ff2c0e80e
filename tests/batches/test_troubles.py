"""What the services can do to a batch."""

import asyncio

import pytest

from streamflow.errors import JobStoppedError, StreamflowError
from streamflow.jobs.executors.batch_api import tracker
from streamflow.jobs.executors.batch_api.tracker import LostBatchError
from streamflow.jobs.progress import RowsFailedError
from streamflow.llm.errors import ProviderError, StalledError
from streamflow.providers.scripted import last_prompt
from streamflow.server.mock.batches import BatchServices
from streamflow.testing import MockProvider
from tests.batches.support import NEVER, BatchDesk, echoes, name_in
from tests.jobs.support import numbered, read, until


def intercept(monkeypatch, change):
    """Let `change(http, body)` replace the replies of the mock's batch services."""
    real = BatchServices.handle

    async def handle(self, http):
        return change(http, await real(self, http))

    monkeypatch.setattr(BatchServices, "handle", handle)


async def test_after_expiry_only_what_is_missing_is_sent_again(either):
    either.mock.configure(batch_expire_after=4)
    await either.run(numbered(10), either.pipeline(either.model(max_retries=0)))
    assert either.sizes == [10, 6, 2]
    assert either.requested == dict.fromkeys(numbered(10), 1)
    assert either.answers == echoes(numbered(10))


async def test_a_transient_failure_is_retried_in_later_batches(either):
    def respond(request):
        prompt = last_prompt(request)
        if prompt == "always" or (prompt == "once" and either.requested[prompt] == 1):
            raise ProviderError("busy", status=500)
        return "Fine."

    either.mock.respond = respond
    with pytest.raises(RowsFailedError):
        await either.run(["never", "once", "always"], either.pipeline(either.model(max_retries=2)))
    assert either.requested == {"never": 1, "once": 2, "always": 3}
    assert [(error["index"], error["code"]) for error in read(either.errors)] == [(2, "server_error")]


async def test_an_error_about_the_job_stops_it_once_and_keeps_the_other_answers(either):
    either.mock.configure(fail_prompts=["p1", "p2"], fail_status=401)
    with pytest.raises(ProviderError, match="check the key"):
        await either.run(numbered(4))
    either.mock.configure(fail_prompts=[])
    await either.run()
    assert either.sizes == [4, 2]
    assert either.answers == echoes(numbered(4))


async def test_a_refused_file_stops_the_job_and_costs_nothing(desk):
    desk.mock.configure(batch_failure="invalid_url")
    with pytest.raises(JobStoppedError, match="refused the batch batch_2: the mock was set"):
        await desk.run(numbered(3), desk.pipeline(max_tokens=9), budget=500)
    assert (desk.sizes, desk.spend.charged, desk.spend.reserved) == ([3], 0, 0)


async def test_a_file_refused_for_one_line_fails_that_row_alone(desk, monkeypatch):
    desk.mock.configure(batch_failure="invalid_request", batch_failure_line=2)
    intercept(monkeypatch, lambda http, body: (desk.sizes and desk.mock.configure(batch_failure=None)) or body)
    with pytest.raises(RowsFailedError):
        await desk.run(numbered(3))
    assert desk.answers == echoes(["p0", "p2"])


async def test_a_full_queue_is_waited_for_and_a_batch_too_large_for_it_is_split(either):
    either.mock.configure(batch_queue=6, batch_delay=0.03)
    await either.run(numbered(12))
    assert either.requested == dict.fromkeys(numbered(12), 1)
    assert either.answers == echoes(numbered(12))


async def test_results_that_are_cut_short_are_fetched_again_and_counted_once(either, monkeypatch):
    cuts = [lambda body: body.partition(b"\n")[0], lambda body: None]

    def cut(http, body):
        return cuts.pop()(body) if cuts and http.path.endswith(("content", "results")) else body

    intercept(monkeypatch, cut)
    result = await either.run(numbered(5))
    assert (cuts, either.sizes, result.usage.cost_usd) == ([], [5], either.tokens / 2)


async def test_the_lines_of_expired_requests_do_not_make_up_for_missing_replies(desk, monkeypatch):
    cuts = [lambda body: body.partition(b"\n")[0]]
    intercept(monkeypatch, lambda http, body: cuts.pop()(body) if cuts and http.path.endswith("content") else body)
    desk.mock.configure(batch_expire_after=4)
    await desk.run(numbered(8))
    assert (cuts, desk.requested) == ([], dict.fromkeys(numbered(8), 1))


async def test_an_outage_stops_the_job_at_the_stall_timeout_with_its_batch_kept(desk, monkeypatch):
    with monkeypatch.context() as patch:
        intercept(patch, lambda http, body: None if http.method == "GET" else body)
        with pytest.raises(StalledError):
            await desk.run(numbered(2), stall_timeout=0.05)
    await desk.run()
    assert desk.sizes == [2]


async def test_a_wrong_key_stops_the_job_with_nothing_in_doubt(either):
    either.mock.configure(require_key="another-key")
    with pytest.raises(ProviderError, match="check the key"):
        await either.run(["a"])
    either.mock.configure(require_key=None)
    assert (await either.run()).records == 1


async def test_a_service_that_never_answered_stops_the_job(tmp_path):
    async with MockProvider() as gone:
        desk = BatchDesk(tmp_path, gone, "messages")
    with pytest.raises(JobStoppedError, match="never answered"):
        await desk.run(["a"])


async def test_a_submission_that_was_not_confirmed_is_found(either):
    either.mock.configure(batch_submit_fault="unconfirmed", batch_delay=0.1)
    await either.run(numbered(3))
    assert (either.sizes, either.answers) == ([3], echoes(numbered(3)))


async def test_one_that_cannot_be_found_is_not_sent_again_nor_mistaken_for_another_jobs(either, monkeypatch):
    monkeypatch.setattr(tracker, "_APPEAR_SECONDS", 0)
    (either.folder / "other").mkdir()
    await BatchDesk(either.folder / "other", either.mock, either.api).run(["x", "y"])
    either.mock.configure(batch_submit_fault="dropped")
    for _ in range(2):
        with pytest.raises(LostBatchError, match="never confirmed") as lost:
            await either.run(["a", "b"])
        either.mock.configure(batch_submit_fault=None)
    with pytest.raises(LostBatchError):
        await either.cancel()
    assert either.sizes == [2]
    await either.cancel(forget=name_in(lost.value))
    await either.run()
    assert either.answers == echoes("ab")


async def test_a_batch_that_the_provider_does_not_know_is_not_bought_again(desk):
    await desk.leave_running(["a"])
    async with MockProvider() as other:
        with pytest.raises(LostBatchError, match="--forget batch_2"):
            await desk.run(None, desk.pipeline(desk.model(base_url=other.url)))
        assert not other.batches


async def test_a_batch_cancelled_at_the_provider_stops_the_job(either):
    either.mock.configure(batch_delay=NEVER)
    job = asyncio.create_task(either.run(numbered(4)))
    await until(lambda: either.sizes)
    either.mock.batches[0].cancelled_at = 1.0
    with pytest.raises(StreamflowError, match="was cancelled"):
        await job
    either.let_end()
    await either.run()
    assert either.sizes == [4, 2]
