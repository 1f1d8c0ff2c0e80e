"""Our figures beside a real llama.cpp server's own."""

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from msgspec.json import decode

from streamflow.bench import run_bench
from tests.llama import SLOTS

pytestmark = pytest.mark.full


async def test_the_token_rate_agrees_with_the_servers_timings(llama_server):
    timings = []

    async def relay(request):
        """The server's timings ride on the last event of the very streams that are measured."""
        response, body = web.StreamResponse(headers={"Content-Type": "text/event-stream"}), b""
        async with aiohttp.request("POST", f"{llama_server}/chat/completions", json=await request.json()) as upstream:
            await response.prepare(request)
            async for data in upstream.content.iter_any():
                await response.write(data)
                body += data
        timings.extend(decode(line[5:])["timings"] for line in body.splitlines() if b'"timings"' in line)
        return response

    async with RawTestServer(relay) as server:
        options = {"input_tokens": 64, "max_tokens": 64, "requests": 3, "parameters": {"ignore_eos": True}}
        (run,) = (await run_bench("m", base_url=str(server.make_url("/v1")), warmup=1, **options)).runs
    theirs = sum(each["predicted_per_token_ms"] for each in timings[1:]) / 3
    print(f"{1000 / run.tpot_ms.mean:.2f} tokens a second; the server says {1000 / theirs:.2f}")
    assert run.tpot_ms.mean == pytest.approx(theirs, rel=0.05)
    assert (run.failed, run.estimated_requests, run.output_tokens.mean) == (0, 0, 64)
    assert 64 < run.input_tokens.mean < 64 + 40  # the chat template adds some
    assert run.cached_tokens < 3 * 40


@pytest.mark.parametrize("options", [{}, {"api": "completions"}, {"stream": False}], ids=str)
async def test_no_request_fails_though_the_server_hangs_up_after_each_stream(llama_server, options):
    work = {"input_tokens": 4, "max_tokens": 2, "parameters": {"ignore_eos": True}, **options}
    report = await run_bench("m", base_url=llama_server, concurrency=[1, 4], requests=10, warmup=0, **work)
    assert [(run.errors, run.estimated_requests) for run in report.runs] == [({}, 0)] * 2


async def test_embeddings(llama_embedder):
    (run,) = (await run_bench("m", base_url=llama_embedder, embed=2, input_tokens=8, requests=3)).runs
    assert (run.errors, run.estimated_requests, 16 <= run.input_tokens.mean <= 20) == ({}, 0, True)


async def test_its_metrics_show_the_requests_that_wait_for_a_slot(llama_server, tmp_path):
    work = {"input_tokens": 4, "max_tokens": 24, "parameters": {"ignore_eos": True}, "html": tmp_path / "out.html"}
    url = llama_server.removesuffix("v1") + "metrics"
    load = {"concurrency": SLOTS + 3, "requests": SLOTS + 3, "warmup": 0}
    (run,) = (await run_bench("m", base_url=llama_server, server_metrics=url, **load, **work)).runs
    assert (run.errors, run.server["running"].max) == ({}, SLOTS)
    assert run.server["queued"].max >= 3
    assert "Queued at the server" in work["html"].read_text()
