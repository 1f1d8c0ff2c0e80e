"""Our figures beside a real llama.cpp server's own."""

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from msgspec.json import decode

from streamflow.bench import run_bench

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
