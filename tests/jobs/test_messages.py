"""What a job's command says and does when something is wrong."""

import asyncio
import json
import signal
import sys
from functools import partial

import pytest

from streamflow import ChatPipeline, Usage, preview_job, run_job, tool
from streamflow.cli.app import run
from streamflow.jobs.display import Display, summary
from streamflow.jobs.progress import Progress
from streamflow.llm.replay import CallCounts
from streamflow.testing import MockProvider
from tests.jobs.support import numbered, start, until


def test_a_finished_run_names_its_commonest_failures_and_what_mends_them(desk, generate):
    desk.write(["a b c d e f", "g h i j k l", {"prompt": ""}])
    code, err = generate("--max-tokens", "3")
    reasons = [line for line in err.splitlines() if line.startswith("  ")]
    assert code == 3 and len(reasons) == 2
    assert reasons[0].startswith("  2 failed like: prompts.jsonl:1") and "--allow-truncated" in reasons[0]
    assert reasons[1].startswith("  1 failed: prompts.jsonl:3")


def test_a_stop_for_too_many_failures_prints_the_command_with_retry_failed(desk, generate):
    desk.write([f"a b c d {number}" for number in range(60)])
    code, err = generate("--max-tokens", "3")
    assert code == 1 and "To go on: streamflow generate" in err and err.endswith("--retry-failed\n")


def test_a_command_that_would_stop_in_the_same_way_is_not_repeated(generate):
    code, err = generate("--budget", "0.01", "--price", "1000,1000", "--max-tokens", "1000")
    assert code == 1 and err.endswith("To go on, raise --budget, and run the command again.\n")


async def test_a_wrong_url_is_to_be_corrected_before_going_on(desk):
    desk.write(["a"])
    async with MockProvider() as mock:
        _, err = await (await start(desk.command(mock.url + "/nowhere/else"))).communicate()
    assert b"To go on, correct --model or --base-url" in err and b"streamflow generate" not in err


@pytest.mark.parametrize(
    ("helper", "bought"),
    [
        ("def clean(text):\n    return text.strip()", True),
        ("def words(text):\n    return len(text)", True),
        ("def same(a, b):\n    return a == b", False),
    ],
)
def test_a_helper_among_the_validators_is_found_out_at_once_and_no_answer_is_lost(desk, generate, helper, bought):
    desk.write(numbered(100))
    checks = f"checks_{helper[4:8]}.py"
    (desk.folder / checks).write_text(f"{helper}\n\ndef check(record):\n    return True\n")
    code, err = generate("--validators", checks, "--concurrency", "1")
    assert code == 2 and "start its name with _" in err
    assert desk.journal.exists() == bought and not desk.errors.exists()


def test_a_dry_run_leaves_no_folder_or_file(desk, generate):
    before = desk.files()
    code, _ = generate(
        "--dry-run", "--events", "events.jsonl", base=("prompts.jsonl", "-o", "a/b/o", "--model", "mock:m")
    )
    assert (code, desk.files()) == (0, before)


async def test_a_preview_knows_each_spelling_of_the_output_cap(desk):
    pipeline = ChatPipeline("mock:m", parameters={"max_output_tokens": 7})
    assert (await preview_job(numbered(3), desk.out, pipeline)).completion_tokens == 21


async def test_a_closed_terminal_lets_the_requests_in_flight_finish(desk, request):
    # Under nohup the job would inherit an ignored SIGHUP, and rightly go on.
    request.addfinalizer(partial(signal.signal, signal.SIGHUP, signal.signal(signal.SIGHUP, signal.SIG_DFL)))
    desk.write(numbered(20))
    released = asyncio.Event()

    async def answer(request):
        await released.wait()
        return "Done."

    async with MockProvider(respond=answer) as mock:
        process = await start(desk.command(mock.url, "--concurrency", "4"))
        await until(lambda: mock.stats.in_flight == 4)
        process.send_signal(signal.SIGHUP)
        while b"Letting the requests" not in (line := await process.stderr.readline()):
            assert line
        process.send_signal(signal.SIGHUP)  # from the shell, after the one from the kernel
        released.set()
        _, err = await process.communicate()
    assert (process.returncode, mock.stats.requests, b"4 written" in err) == (130, 4, True)


async def test_the_display_names_a_row_and_its_hanging_tool(desk, monkeypatch, capsys):
    monkeypatch.setattr("streamflow.jobs.pipelines.runner._SLOW_TOOL_SECONDS", 0)
    monkeypatch.setattr("streamflow.jobs.display._PLAIN_SECONDS", 0.001)
    seen, display = asyncio.Event(), Display(shown=True)

    @tool
    async def hang() -> str:
        """Take long."""
        await seen.wait()
        return "done"

    def show(progress):
        display(progress)
        if progress.slow_tool:
            seen.set()

    await desk.run(["a"], ChatPipeline("mock:m", tools=[hang]), on_progress=show)
    assert "prompts.jsonl:1 has been in the tool hang for" in capsys.readouterr().err


def test_the_summary_has_replays_held_money_and_the_cache_hit_rate():
    usage, calls = Usage(1000, 10, 1010, cached_tokens=750, cost_usd=0.49), CallCounts(29, 1, {"clock": 2})
    progress = Progress(1, 1, 1, 1, 0, 0, 0, 1, usage, 1.0, None, 0, 0, calls=calls, held_usd=4.5, masked=1)
    assert summary(progress)[1:] == [
        "1 written, 1,010 tokens, 75% of prompt tokens cached, $0.4900 billed, $4.50 held for requests that were lost",
        "29 calls replayed, 1 bought, the tool clock gave another result 2 times, so later calls were bought again",
        "a secret was masked in 1 of the answers",
    ]


async def test_a_script_can_show_the_display(desk, capsys):
    await run_job(numbered(3), desk.out, desk.pipeline(), progress=True)
    assert "3 written" in capsys.readouterr().err


def test_run_gives_its_model_flags_to_a_pipeline_that_names_none(desk, generate, capsys):
    code = "import streamflow as sf\n@sf.as_pipeline('p'{})\nasync def pipeline(c):\n    return await sf.run_loop(c)"
    (desk.folder / "modelless.py").write_text(code.format(""))
    (desk.folder / "with_model.py").write_text(code.format(", 'mock:own'"))
    job = ["prompts.jsonl", "-o", "out.jsonl"]
    assert run(["run", "with_model.py", *job, "--model", "mock:m"]) == 2
    assert "has its own model, mock:own" in capsys.readouterr().err
    assert run(["run", "modelless.py", *job, "--price", "1,1"]) == 2
    assert run(["run", "modelless.py", *job, "--model", "mock:m", "--price", "1,1"]) == 0
    assert [(row["metadata"]["model"], row["metadata"]["usage"]["cost_usd"] > 0) for row in desk.rows] == [
        ("mock:m", True)
    ] * 3


async def test_a_dry_run_finds_the_rows_with_more_turns_than_steps(desk):
    desk.write([{"turns": ["a"]}, {"turns": ["a", "b", "c"]}])
    preview = await preview_job(desk.prompts, desk.out, desk.pipeline(max_steps=2), prompt_field="turns")
    assert (preview.bad_rows, preview.requests) == (1, 1)
    assert "3 turns need more than 2 steps" in preview.problems[0]


def test_rows_on_a_terminal_keep_their_controls_as_json_escapes(desk, capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    asyncio.run(run_job([prompt := "a\x9b2J\u202e\x1b"], "-", desk.pipeline()))
    line = capsys.readouterr().out
    assert line.isascii()
    assert json.loads(line)["messages"][0]["content"] == prompt
