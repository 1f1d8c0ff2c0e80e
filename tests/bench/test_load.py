import asyncio
import time
from itertools import cycle, groupby, pairwise
from statistics import fmean, stdev

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from streamflow import CancelToken, ConfigError, ProviderError
from streamflow.bench import run_bench
from streamflow.llm.errors import BudgetError
from streamflow.llm.messages import AssistantMessage
from streamflow.llm.model import Reply
from streamflow.masking import register_secret
from streamflow.providers.http.transport import stale_connection
from streamflow.testing import MockProvider, ScriptedModel
from tests.bench.support import read_lines
from tests.jobs.support import cli

VLLM_METRICS = """# TYPE vllm:num_requests_waiting gauge
vllm:num_requests_waiting{engine="0",model_name="a b"} 3.0
vllm:num_requests_waiting{engine="1",model_name="a b"} 4.0
vllm:num_requests_waiting_by_reason{engine="0",reason="capacity"} 3.0
vllm:num_requests_running{engine="0"} NaN
vllm:kv_cache_usage_perc{engine="0"} 0.25
vllm:kv_cache_usage_perc{engine="1"} 0.5
"""


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
async def test_concurrency_is_held_and_the_warm_up_is_left_out(api):
    async with MockProvider(latency=0.03, token_rate=500, answer_tokens=99) as mock:
        report = await run_bench("m", base_url=mock.url, api=api, concurrency=4, requests=8, max_tokens=5)
    (run,) = report.runs
    assert mock.stats.requests == 1 + 4 + 8
    assert mock.stats.peak_in_flight <= run.client.peak_in_flight == 4
    assert (run.requests, run.ttft_ms.count, run.output_tokens.max, run.estimated_requests) == (8, 8, 5, 0)
    assert run.latency_ms.min >= run.ttft_ms.min >= 29
    assert report.passed


async def test_nothing_is_retried_and_a_broken_stream_is_a_failure():
    async with MockProvider(fault_rate=0.5, faults=["cut", "500"], answer_tokens=20) as mock:
        (run,) = (await run_bench("m", base_url=mock.url, requests=30, warmup=0)).runs
    assert (mock.stats.requests, run.failed, run.latency_ms.count) == (30, mock.stats.failed, mock.stats.answered)
    assert len(run.errors) == 2
    assert sum(failure.count for failure in run.errors.values()) == run.failed


async def test_an_error_event_after_a_token_is_a_failure():
    events = 'data: {"choices":[{"delta":{"content":"a"}}]}\n\ndata: {"error":{"message":"oom"}}\n\ndata: [DONE]\n\n'

    async def answer(reader, writer):
        await reader.readuntil(b"}")
        writer.write(f"HTTP/1.1 200 OK\r\nContent-Length: {len(events)}\r\nConnection: close\r\n\r\n{events}".encode())
        await reader.read()
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        report = await run_bench("m", base_url=url, requests=2, warmup=0)
    assert (report.passed, report.runs[0].failed, report.runs[0].ttft_ms.p50) == (False, 2, None)


async def test_a_request_that_met_a_closed_connection_is_sent_again_and_timed_from_then():
    stale = cycle([True, False])

    class Closing:
        async def complete(self, request, listen=None):
            if next(stale):
                listen.sent(time.perf_counter() - 100)
                raise stale_connection("the server")
            listen.sent(time.perf_counter())
            return Reply(AssistantMessage("a"))

    (run,) = (await run_bench(Closing(), requests=3)).runs
    assert (run.requests, run.failed, run.reconnects) == (3, 0, 3)
    assert run.latency_ms.max < 100_000
    (run,) = (await run_bench(ScriptedModel(lambda request: stale_connection("it")), requests=1, warmup=0)).runs
    assert run.failed == 1


async def test_a_servers_gauges_are_read_and_drawn(tmp_path):
    pages = iter([VLLM_METRICS, VLLM_METRICS])

    async def metrics(request):
        return web.Response(text=next(pages, "gone"))

    async def slow(request):
        await asyncio.sleep(0.2)
        return "two words"

    async with RawTestServer(metrics) as server:
        options = {"server_metrics": str(server.make_url("/metrics")), "html": tmp_path / "out.html", "requests": 2}
        (run,) = (await run_bench(ScriptedModel(slow), **options)).runs
        with pytest.raises(ConfigError, match="no gauge of vLLM"):
            await run_bench(ScriptedModel([]), **options)
    assert {name: figures.max for name, figures in run.server.items()} == {"queued": 7, "cache_percent": 50}
    assert all(title in options["html"].read_text() for title in ("Queued at the server", "KV cache in use"))


async def test_a_backlog_shows_in_the_scheduled_figures():
    async with MockProvider(latency=0.02) as mock:
        options = {"rate": 1000, "max_concurrency": 1, "requests": 12, "warmup": 0}
        (run,) = (await run_bench("m", base_url=mock.url, **options)).runs
    assert run.scheduled_latency_ms.max > run.latency_ms.max + 150
    assert run.client.limited
    assert "--max-concurrency" in run.client.reasons[-1]


@pytest.mark.parametrize(("arrivals", "variation"), [("constant", 0), ("poisson", 1)])
async def test_arrivals_keep_to_their_schedule(tmp_path, arrivals, variation):
    await run_bench("mock:echo", rate=5000, arrivals=arrivals, requests=1000, jsonl=tmp_path / "out.jsonl")
    lines = sorted(read_lines(tmp_path / "out.jsonl"), key=lambda line: line["index"])
    gaps = [b - a for a, b in pairwise(line["sent_s"] - line["send_delay_ms"] / 1000 for line in lines)]
    assert fmean(gaps) == pytest.approx(1 / 5000, rel=0.1)
    assert stdev(gaps) / fmean(gaps) == pytest.approx(variation, abs=0.15)


async def test_a_duration_ends_the_run():
    began = time.perf_counter()
    (run,) = (await run_bench("mock:echo", concurrency=2, duration=0.05)).runs
    assert time.perf_counter() - began > 0.05
    assert run.requests


async def test_a_client_that_blocks_its_loop_says_so():
    async def hog(request):
        time.sleep(0.02)
        await asyncio.sleep(0)
        return "two words"

    (run,) = (await run_bench(ScriptedModel(hog), concurrency=4, requests=12, warmup=0)).runs
    assert run.client.limited
    assert "event loop" in run.client.reasons[0]


async def test_endpoints_take_turns_each_with_its_own_key_and_parameters(monkeypatch, tmp_path):
    monkeypatch.setenv("KEY_A", "secret-of-a-1234")
    async with MockProvider(log=True, answer_tokens=3) as a, MockProvider(log=True, answer_tokens=7) as b:
        endpoints = {
            "a": {"model": "small", "base_url": a.url, "api_key_env": "KEY_A", "parameters": {"top_p": 0.5}},
            "b": {"model": "large", "base_url": b.url},
        }
        files = {"json": tmp_path / "out.json", "html": tmp_path / "out.html"}
        report = await run_bench(endpoints=endpoints, parameters={"seed": 1}, requests=18, warmup=0, **files)
    models = [each.body["model"] for each in sorted(a.log + b.log, key=lambda each: each.at)]
    assert [model for model, _ in groupby(models)] == ["small", "large", "small", "large", "small"]
    assert {(each.body["seed"], each.body["top_p"]) for each in a.log} == {(1, 0.5)}
    assert not any("Authorization" in each.headers or "top_p" in each.body for each in b.log)
    assert [(run.name, run.requests, run.output_tokens.mean) for run in report.runs] == [("a", 18, 3), ("b", 18, 7)]
    assert all(run.ttft_ms.ci95["p50"] and run.output_tokens_per_s_ci95 for run in report.runs)
    assert not any("secret-of-a" in path.read_text() for path in files.values())


async def test_the_budget_stops_it_and_keeps_what_was_measured():
    async with MockProvider(answer_tokens=100) as mock:
        options = {"base_url": mock.url, "price": "1,100", "max_tokens": 100, "concurrency": [2, 4]}
        report = await run_bench("m", budget=0.15, requests=1000, slo="ttft_p50=100s", **options)
        spent = (mock.stats.prompt_tokens + 100 * mock.stats.completion_tokens) / 1e6
        with pytest.raises(BudgetError):
            await run_bench("m", budget=0.001, **options)
    assert 0.1 < spent <= 0.15
    assert report.cost_usd == pytest.approx(spent)
    assert ("budget" in report.stopped, report.passed, len(report.runs)) == (True, False, 1)
    assert (report.runs[0].failed, report.runs[0].complete, report.highest_load) == (0, False, {"m": None})


async def test_a_refused_key_or_a_closed_port_stops_it_after_one_request():
    async with MockProvider(require_key="right") as mock:
        with pytest.raises(ProviderError, match="key"):
            await run_bench("m", base_url=mock.url, concurrency=50)
    assert mock.stats.requests == 1
    with pytest.raises(ProviderError, match="could not connect"):
        await run_bench("m", base_url=mock.url, concurrency=50)


async def test_a_client_that_runs_out_of_files_stops_and_does_not_blame_the_server():
    few_files = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))"
    async with MockProvider() as mock:
        flags = ["--model", "m", "--base-url", mock.url, "--concurrency", "1,80", "--warmup", "0"]
        code, printed, _ = await cli(["bench", *flags], few_files)
    assert (code, "ran out of open files" in printed, "Errors" in printed) == (1, True, False)


async def test_a_low_rate_does_not_wait_a_whole_gap_for_its_warm_up():
    async with asyncio.timeout(60):
        assert (await run_bench("mock:echo", rate=1e-6, duration=0.01)).runs[0].requests == 1


async def test_a_key_that_the_server_echoes_reaches_no_file(tmp_path):
    key, turns = "sk-planted-in-a-bench-1234", cycle([True, False])

    def echo(request):
        return Reply(AssistantMessage(key), request_id=key) if next(turns) else ProviderError(key, status=500)

    register_secret(key)
    files = {kind: tmp_path / kind for kind in ("json", "jsonl", "html")}
    await run_bench(ScriptedModel(echo), requests=2, **files)
    assert all("***" in path.read_text() and key not in path.read_text() for path in files.values())


async def test_a_comparison_names_the_endpoint_that_stopped_it():
    async with MockProvider() as mock:
        endpoints = {"good": {"base_url": mock.url}, "typo": {"base_url": f"{mock.url}/nope"}}
        report = await run_bench("m", endpoints=endpoints, requests=4)
    assert report.stopped.startswith("the endpoint 'typo': HTTP 404")


async def test_cancelling_keeps_the_runs_so_far():
    token = CancelToken()
    report = await run_bench("mock:echo", concurrency=[1, 2], token=token, on_run=lambda run: token.cancel("enough"))
    assert ([run.concurrency for run in report.runs], report.stopped) == ([1], "aborted: enough")


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"concurrency": 2, "rate": 2}, "not both"),
        ({"requests": 2, "duration": 2}, "not both"),
        ({"concurrency": 65_536}, "65535"),
        ({"sweep": True}, "--slo"),
        ({"concurency": 2}, "did you mean 'concurrency'"),
        ({"max_retries": 2}, "neither retries"),
        ({"input_tokens": 9, "prefix_tokens": 9}, "less than 9"),
        ({"prompts": ["a"], "input_tokens": 9}, "synthetic"),
        ({"prompts": []}, "no prompts"),
        ({"endpoints": {"a": {"modle": "x"}}}, "the endpoint 'a': unknown option"),
        ({"endpoints": {"a": {}}, "api_key_env": "KEY"}, "inside each one"),
        *(({"input_tokens": bad}, "512±128") for bad in (0, "", "9-3", "1,2", "5:0", "nan", "1e3", "5±-1", 10**8)),
        ({"think_time": -1}, "--think-time"),
        ({"speed": 2}, "--trace"),
        ({"trace": "a.jsonl", "prompts": ["a"]}, "whole work"),
        ({"trace": "no-such.jsonl"}, "no-such"),
        ({"embed": 1, "max_tokens": 5}, "no replies"),
        ({"stream": False, "slo": "ttft_p50=1s"}, "only a streamed"),
        ({"prompts": [{"prompt": "a", "max_tokens": "many"}]}, ":1: max_tokens"),
        ({"baseline": "no-such.json"}, "cannot be read"),
        ({"baseline": "old.json", "tolerance": 5}, "5% or 0.05"),
        ({"server_metrics": "metrics"}, "takes a URL"),
        ({"budget": 1}, "--price"),
        ({"json": "no/such/folder/out.json"}, "cannot be written"),
    ],
)
async def test_a_bad_setting_is_refused_before_any_request(options, advice):
    model = ScriptedModel([])
    with pytest.raises(ConfigError, match=advice):
        await run_bench(model, **options)
    assert not model.requests
