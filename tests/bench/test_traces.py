import asyncio
import gzip
import json

import pytest

from streamflow import ChatPipeline, ConfigError, get_model, run_bench, run_job, tool
from streamflow.providers.scripted import last_prompt, make_up
from streamflow.testing import MockProvider, ScriptedModel
from tests.bench.support import Slotted, read_lines, write_lines
from tests.flow.clock import now, virtual

LINES = [
    {"timestamp": 5000, "input_length": 915, "output_length": 355, "hash_ids": [0, 1]},
    {"timestamp": 13000, "input_length": 600, "output_length": 0, "hash_ids": [3, 4]},
    {"timestamp": 5000, "input_length": 1100, "output_length": 9, "hash_ids": [0, 1, 2]},
    {"timestamp": 9000, "input_length": 1024, "output_length": 7, "hash_ids": [0]},
]
CALL = {"type": "function", "id": "c", "function": {"name": "lookup", "arguments": "{}"}}
MESSAGES = [
    {"role": "user", "content": "Where is it?"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "name": "lookup", "content": "shipped"},
    {"role": "assistant", "content": "It is on its way to you."},
]


def row(created_at):
    metadata = {"created_at": created_at, "duration_ms": 9000, "tool_ms": 6000, "usage": {"completion_tokens": 40}}
    return {"messages": MESSAGES, "metadata": metadata}


@pytest.mark.parametrize("speed", [1, 4])
@virtual
async def test_a_trace_keeps_its_clock_lengths_and_shared_prefixes(jumping_clock, tmp_path, speed):
    model = Slotted(9, 1)
    (run,) = (await run_bench(model, trace=write_lines(tmp_path / "t.jsonl", LINES), speed=speed)).runs
    trial, *sent = [last_prompt(request).split() for request in model.requests]
    assert [(at - model.times[1]) * speed for at in model.times[1:]] == pytest.approx([0, 0, 4, 8], abs=0.01)
    assert [len(words) for words in sent] == [915, 1100, 1024, 600]
    assert [request.parameters["max_tokens"] for request in model.requests[1:]] == [355, 9, 7, 1]
    assert sent[0] == sent[1][:915]
    assert (sent[2][:512] == sent[0][:512], sent[2][512:520] == sent[0][512:520]) == (True, False)
    assert sent[0][:8] not in (sent[3][:8], trial[:8])
    assert (run.load, run.requests, run.scheduled_ttft_ms.count) == (f"{speed}x speed", 4, 4)


@virtual
async def test_a_bursts_prompts_are_written_before_it_is_due(jumping_clock, tmp_path, monkeypatch):
    written = []
    monkeypatch.setattr("streamflow.bench.traces.passage", lambda *_: written.append(now()) or "text ")
    model, lines = Slotted(99, 1), [LINES[0] | {"timestamp": place // 10 * 50} for place in range(100)]
    await run_bench(model, trace=write_lines(tmp_path / "t.jsonl", lines), warmup=0)
    assert min(sent - at for at, sent in zip(written, model.times, strict=False)) > 0.05


@pytest.mark.parametrize(
    ("options", "requests"),
    [({"duration": 5}, 3), ({"requests": 2}, 2), ({"requests": 9}, 4), ({"concurrency": 2}, 20)],
)
@virtual
async def test_a_trace_can_be_cut_short_or_sent_at_another_load(jumping_clock, tmp_path, options, requests):
    (run,) = (await run_bench(Slotted(9, 1), trace=write_lines(tmp_path / "t.jsonl", LINES), **options)).runs
    assert run.requests == requests


@virtual
async def test_a_trace_too_short_for_a_percentile_does_not_pass(jumping_clock, tmp_path):
    report = await run_bench(Slotted(9, 1), trace=write_lines(tmp_path / "t.jsonl", LINES), slo="ttft_p99=9s")
    assert (report.passed, "299 requests" in report.runs[0].slo[0].reason) == (False, True)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("t.jsonl.gz", gzip.compress(json.dumps(LINES[0]).encode())),
        ("t.json", json.dumps(LINES[:1], indent=2).encode("utf-16")),
        ("t.csv", b'\xef\xbb\xbfType,Timestamp,Input length,output_length,hash_ids\r\na,5000,915,355,"[0, 1]"\r\n'),
    ],
    ids=["gzip", "utf-16", "csv"],
)
async def test_a_trace_is_read_as_it_was_saved(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    model = ScriptedModel(make_up)
    await run_bench(model, trace=tmp_path / name, warmup=0)
    assert [(len(last_prompt(each).split()), each.parameters) for each in model.requests] == [
        (915, {"max_tokens": 355})
    ]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("{", "not valid JSON"),
        ('{"prompt": "hello"}', "timestamp"),
        (json.dumps(LINES[0] | {"input_length": -1}), "input_length"),
        (json.dumps(LINES[0] | {"timestamp": "nan"}), "timestamp"),
        (json.dumps(LINES[0] | {"hash_ids": [1, 2, 3]}), "too many"),
        (json.dumps(row("2026-01-01T00:00:00Z")), "not both"),
    ],
    ids=range(6),
)
async def test_a_bad_line_is_named_before_anything_is_sent(tmp_path, line, problem):
    path, model = write_lines(tmp_path / "t.jsonl", LINES), ScriptedModel([])
    path.write_text(path.read_text() + line)
    with pytest.raises(ConfigError, match=rf"t\.jsonl:5: .*{problem}"):
        await run_bench(model, trace=path)
    assert not model.requests


@virtual
async def test_a_dataset_keeps_its_pauses_and_lengths_but_not_the_night_before_a_resume(jumping_clock, tmp_path):
    model, rows = Slotted(9, 1), [row("2026-01-02T09:00:00Z"), row("2026-01-01T18:00:00Z")]
    await run_bench(model, trace=write_lines(tmp_path / "d.jsonl", rows), speed=2, warmup=0)
    assert [at - model.times[0] for at in model.times] == pytest.approx([0, 4, 5, 9], abs=0.01)
    assert [request.parameters["max_tokens"] for request in model.requests] == [10, 30] * 2


async def test_a_jobs_requests_are_sent_again_without_its_tools_being_run(tmp_path):
    ran = []

    @tool
    async def lookup(order: str) -> str:
        """Look up an order."""
        ran.append(order)
        await asyncio.sleep(0.1)
        return "shipped"

    async with MockProvider(log=True) as mock:
        pipeline = ChatPipeline(get_model("m", base_url=mock.url), system="Be brief.", tools=[lookup])
        await run_job([{"prompt": ["a", "b"]}], tmp_path / "out.jsonl", pipeline)
        (run,) = (await run_bench("m", base_url=mock.url, trace=tmp_path / "out.jsonl", warmup=0)).runs
    sent = [(each.body["messages"], each.body["tools"]) for each in mock.log]
    assert (sent[4:], len(ran), run.failed, len(run.turns)) == (sent[:4], 2, 0, 4)
    assert run.conversation_ms.max >= read_lines(tmp_path / "out.jsonl")[0]["metadata"]["tool_ms"] >= 195


async def test_a_job_that_wrote_a_table_is_replayed_from_its_journal(tmp_path):
    model = ScriptedModel(lambda request: "An answer.")
    await run_job(["a", "b"], tmp_path / "out.csv", ChatPipeline(model))
    await run_bench(model, trace=tmp_path / "out.csv", concurrency=1, requests=2, warmup=0)
    assert sorted(last_prompt(request) for request in model.requests[2:]) == ["a", "b"]


async def test_a_plain_row_has_nothing_to_replay(tmp_path):
    path = write_lines(tmp_path / "plain.jsonl", [{"prompt": "a", "metadata": {"schema_version": 1}}])
    with pytest.raises(ConfigError, match=r"plain\.jsonl:1: .*no conversation.*--pipeline"):
        await run_bench("mock:echo", trace=path)
