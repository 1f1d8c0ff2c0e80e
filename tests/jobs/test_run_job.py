import asyncio
import logging
import os
import pickle
import threading

import pytest

from streamflow import (
    AbortedError,
    CancelToken,
    ChatPipeline,
    ConfigError,
    InputError,
    Prompt,
    ProviderError,
    RowsFailedError,
    as_pipeline,
    run_job,
    tool,
)
from streamflow.errors import Disposition, JobStoppedError
from streamflow.jobs.journal.store import read_journal
from streamflow.llm.errors import ContextOverflowError
from tests.jobs.support import failing, numbered, read, until


async def test_rows_come_out_in_input_order_though_the_first_finishes_last(desk):
    async def straggle(prompt):
        if prompt == "p0":
            await until(lambda: len(desk.bought) == 299)

    desk.before_answer = straggle
    result = await desk.run(numbered(300), concurrency=4)
    assert desk.asked == numbered(300)
    assert [row["metadata"]["index"] for row in desk.rows] == list(range(300))
    assert (result.records, result.failed, result.output_path) == (300, 0, desk.out)
    assert desk.files() == ["out.jsonl", "out.jsonl.journal", "prompts.jsonl"]


async def test_a_record_has_the_standard_metadata(desk):
    pipeline = ChatPipeline(
        "mock:m", system="Be brief.", parameters={"temperature": 0.2, "api_key": "sk-in-parameters"}
    )
    result = await desk.run([{"prompt": ["a", "b"], "id": "007"}], pipeline)
    [row] = desk.rows
    assert [m["role"] for m in row["messages"]] == ["system", "user", "assistant", "user", "assistant"]
    metadata = row["metadata"]
    assert metadata["input"] == {"id": "007"}
    assert (metadata["schema_version"], metadata["job_id"], metadata["model"]) == (1, result.job_id, "mock:m")
    assert metadata["parameters"] == {"temperature": 0.2, "api_key": "***"}
    assert metadata["usage"]["completion_tokens"] == result.usage.completion_tokens == 6
    assert {"run_id", "pipeline", "created_at", "duration_ms", "stop_reason"} <= metadata.keys()
    assert b"sk-in-parameters" not in desk.journal.read_bytes()


async def test_prompts_may_be_any_iterable(desk):
    async def prompts():
        yield "a"
        yield {"prompt": "b", "n": 1}
        yield Prompt(("c",))

    await run_job(prompts(), desk.out, desk.pipeline())
    assert desk.asked == ["a", "b", "c"]


async def test_a_stalled_model_stops_the_reading(desk):
    token, taken = CancelToken(), []
    desk.before_answer = lambda prompt: token.wait()
    prompts = (taken.append(i) or f"p{i}" for i in range(10**6))
    with pytest.raises(AbortedError):
        await run_job(prompts, desk.out, desk.pipeline(), concurrency=8, token=CancelToken.after(0.3))
    assert len(taken) < 3000


async def test_the_partial_file_grows_in_order_while_the_job_runs(desk):
    async def wait_for_partial(prompt):
        if prompt == "p3":
            await until(lambda: desk.partial.exists() and len(read(desk.partial)) == 3)
            assert not desk.out.exists()

    desk.before_answer = wait_for_partial
    assert (await desk.run(numbered(6))).records == 6


async def test_failed_rows_are_reported_with_their_lines_and_the_rest_is_committed(desk):
    desk.before_answer = failing(ContextOverflowError("too long"), "b")
    desk.prompts.write_text('{"prompt": "a"}\n\n{"prompt": "b"}\n{oops\n{"prompt": "c"}\n')
    with pytest.raises(RowsFailedError) as raised:
        await desk.run()
    assert pickle.loads(pickle.dumps(raised.value)).result.failed == 2
    assert desk.asked == ["a", "c"]
    overflow, bad_line = read(desk.errors)
    assert (overflow["index"], overflow["line"], overflow["code"]) == (1, 3, "context_overflow")
    assert overflow["message"] == f"{desk.prompts}:3: too long"
    assert (overflow["prompt"], overflow["messages"]) == ("b", [{"role": "user", "content": "b"}])
    assert bad_line["message"].count(f"{desk.prompts}:4:") == 1


async def test_an_exception_in_user_code_fails_its_row_and_keeps_its_traceback(desk):
    @tool
    def divide() -> float:
        """Divide."""
        return 1 / 0

    result = await desk.run(["a"], ChatPipeline("mock:m", tools=[divide]), on_failure="skip")
    [error] = read(desk.errors)
    assert result.failed == 1
    assert "return 1 / 0" in error["traceback"]
    assert error["metadata"]["usage"]["total_tokens"] == result.usage.total_tokens


@pytest.mark.parametrize("error", [asyncio.CancelledError(), AbortedError("its own deadline")])
async def test_a_cancellation_that_nobody_asked_of_the_job_fails_only_its_row(desk, error):
    desk.before_answer = failing(error, "p1")
    result = await desk.run(numbered(3), on_failure="skip")
    assert (result.records, result.failed) == (2, 1)


async def test_a_record_that_cannot_be_written_fails_its_row(desk):
    @as_pipeline("odd")
    async def odd(context):
        return [{"role": "assistant", "content": "\ud83d" if context.prompt == "p0" else "fine"}]

    result = await desk.run(numbered(2), odd, on_failure="skip")
    assert (result.records, [error["code"] for error in read(desk.errors)]) == (1, ["invalid_record"])


async def test_stop_raises_the_first_failure_commits_nothing_and_can_go_on(desk):
    desk.before_answer = failing(ProviderError("refused"), "p2")
    with pytest.raises(ProviderError, match=r"prompts.jsonl:3: refused"):
        await desk.run(numbered(5), on_failure="stop", concurrency=1)
    assert not desk.out.exists()
    desk.before_answer = None
    await desk.run(on_failure="stop")
    assert desk.asked == numbered(5)
    assert desk.bought.count("p0") == 1


async def test_an_error_about_no_row_stops_the_job_and_leaves_rows_pending(desk):
    async def out_of_quota(prompt):
        if prompt == "p1":
            raise ProviderError("no quota", disposition=Disposition.STOP_JOB)
        await asyncio.sleep(0.05)

    desk.before_answer = out_of_quota
    with pytest.raises(ProviderError, match="no quota"):
        await desk.run(numbered(50), concurrency=4)
    assert not desk.out.exists()
    assert not desk.errors.exists()
    desk.before_answer = None
    await desk.run()
    assert sorted(desk.bought) == sorted(desk.asked) == sorted(numbered(50))


async def test_a_slow_answer_on_its_way_when_the_quota_runs_out_is_kept(desk, caplog, monkeypatch):
    monkeypatch.setattr("streamflow.jobs.job._SLOW_STOP_SECONDS", 0.01)

    async def out_of_quota(prompt):
        if prompt == "p1":
            raise ProviderError("no quota", disposition=Disposition.STOP_JOB)
        await until(lambda: "stopping when the rows under way have finished: no quota" in caplog.text)

    desk.before_answer = out_of_quota
    with pytest.raises(ProviderError, match="no quota"):
        await desk.run(numbered(2))
    assert desk.bought == ["p0"]
    desk.before_answer = None
    await desk.run()
    assert desk.bought == ["p0", "p1"]


async def test_a_job_that_never_begins_leaves_no_folders(desk):
    desk.out = desk.folder / "new" / "deeper" / "out.jsonl"
    with pytest.raises(InputError, match="no prompts"):
        await desk.run([])
    assert desk.files() == ["prompts.jsonl"]


async def test_fifty_failures_in_a_row_stop_the_job_but_not_when_they_are_retried(desk):
    desk.before_answer = failing(ProviderError("unknown parameter"))
    with pytest.raises(JobStoppedError, match="50 rows in a row failed, most often with: unknown parameter"):
        await desk.run(numbered(60), concurrency=2)
    await desk.run(on_failure="skip")
    assert (await desk.run(on_failure="skip", retry_failed=True)).failed == 60


async def test_failures_that_only_finish_together_do_not_stop_the_job(desk):
    async def quick_to_fail(prompt):
        if int(prompt[1:]) % 2:
            raise ProviderError("refused")
        await asyncio.sleep(0.1)

    desk.before_answer = quick_to_fail
    assert (await desk.run(numbered(200), concurrency=200, on_failure="skip")).records == 100


async def test_overflows_make_no_streak(desk):
    desk.before_answer = failing(ContextOverflowError("too long"))
    assert (await desk.run(numbered(80), on_failure="skip")).failed == 80


async def test_draining_lets_paid_rows_finish_and_admits_no_more(desk):
    drain = CancelToken()

    async def slow(prompt):
        if prompt == "p3":
            drain.cancel()
        await asyncio.sleep(0.1)

    desk.before_answer = slow
    with pytest.raises(AbortedError):
        await desk.run(numbered(20), concurrency=4, drain=drain)
    with read_journal(desk.journal) as journal:
        assert len(list(journal.accepted_lines())) == len(desk.bought) == 4


async def test_an_input_that_raises_commits_nothing_and_loses_nothing(desk):
    def broken():
        yield from numbered(3)
        raise LookupError("the database went away")

    with pytest.raises(LookupError):
        await run_job(broken(), desk.out, desk.pipeline())
    assert not desk.out.exists()
    await run_job(numbered(3), desk.out, desk.pipeline())
    assert sorted(desk.bought) == numbered(3)


async def test_an_empty_input_is_refused_and_leaves_no_file(desk):
    with pytest.raises(InputError, match="no prompts"):
        await desk.run([])
    assert desk.files() == ["prompts.jsonl"]


async def test_progress_ends_with_every_row_accounted_for(desk):
    seen = []

    async def on_progress(progress):
        seen.append(progress)

    desk.before_answer = failing(ProviderError("no"), "p1")
    validators = [lambda record: not record.answer.startswith("p2")]
    await desk.run(numbered(5), on_failure="skip", validators=validators, on_progress=on_progress)
    last = seen[-1]
    assert (last.read, last.scheduled, last.completed, last.written, last.rejected, last.failed) == (5, 5, 5, 3, 1, 1)


@pytest.mark.parametrize("cause", ["the input", "the provider", "a tool", "the validators"])
async def test_progress_names_what_sets_the_pace(desk, cause):
    token, paces = CancelToken(), []

    async def pause(name):
        await asyncio.sleep(0.1 if name == cause else 0)

    async def prompts():
        for prompt in numbered(1000):
            await pause("the input")
            yield prompt

    @tool
    async def wait() -> str:
        """Wait."""
        return str(await pause("a tool"))

    def on_progress(progress):
        paces.append(progress.pace)
        if progress.pace == cause:
            token.cancel()

    desk.before_answer = lambda prompt: pause("the provider")
    pipeline = ChatPipeline("mock:m", tools=[wait]) if cause == "a tool" else desk.pipeline()
    options = {"validators": [lambda record: pause("the validators")], "concurrency": 2, "token": token}
    with pytest.raises(AbortedError):
        await run_job(prompts(), desk.out, pipeline, on_progress=on_progress, **options)
    assert cause in paces


async def test_progress_blames_a_slow_commit_on_the_output(desk, monkeypatch):
    reported, paces, fsync = threading.Event(), [], os.fsync

    def slow_fsync(descriptor):
        if desk.out.exists():
            reported.wait(20)
        fsync(descriptor)

    def on_progress(progress):
        if progress.pace and desk.out.exists():
            paces.append(progress.pace)
        if len(paces) == 2:  # the first may be left from before
            reported.set()

    monkeypatch.setattr(os, "fsync", slow_fsync)
    await desk.run(["a"], on_progress=on_progress)
    assert paces[1] == "the output's writer"


async def test_a_job_closes_its_pipeline_once_and_a_failure_to_close_does_not_block_the_commit(desk, caplog):
    closed = []

    def close():
        closed.append(pipeline.model.is_open)
        raise OSError("cannot close")

    @as_pipeline("custom", "mock:m", close=close)
    async def pipeline(context):
        return [{"role": "assistant", "content": (await context.model.generate(context.prompt)).text}]

    with caplog.at_level(logging.ERROR):
        result = await desk.run(["a"], pipeline)
    assert (closed, pipeline.model.is_open, result.records) == ([True], False, 1)
    assert desk.rows[0]["metadata"]["usage"]["completion_tokens"] == 3
    assert "cannot close" in caplog.text


async def test_a_pipeline_runs_one_prompt_with_no_files():
    async with ChatPipeline("mock:m") as pipeline:
        record = await pipeline.run({"prompt": "Hi", "user": 7})
        assert pipeline.model.is_open
    assert (record.answer, record.metadata["input"]) == ("You said: Hi", {"user": 7})


async def test_events_are_appended_to_a_file(desk):
    await desk.run(numbered(3), events=desk.folder / "events.jsonl")
    assert sum(event["type"] == "step.completed" for event in read(desk.folder / "events.jsonl")) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [({"concurency": 1}, "did you mean 'concurrency'"), ({"concurrency": 0}, "concurrency"), ({"shard": "2/2"}, "I/N")],
)
async def test_a_wrong_option_is_named(desk, options, message):
    with pytest.raises(ConfigError, match=message):
        await desk.run(["a"], **options)
