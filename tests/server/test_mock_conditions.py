import asyncio
import io
import json
import signal
import sys
import time
from collections import Counter
from urllib.parse import urlsplit

import aiohttp
import pytest

from streamflow.errors import ConfigError
from streamflow.llm.errors import ProviderError
from streamflow.server.exchange import LARGEST_REQUEST, refusal
from streamflow.testing import MockProvider


@pytest.fixture
async def http():
    async with aiohttp.ClientSession() as session:
        yield session


async def ask(http, url, prompt="hi", headers=None, **fields):
    body = {"model": "m", "messages": [{"role": "user", "content": prompt}], **fields}
    async with http.post(f"{url}/chat/completions", json=body, headers=headers) as response:
        await response.read()
    return response


async def outcome(http, url, prompt="hi", **fields):
    try:
        return (await ask(http, url, prompt, **fields)).status
    except aiohttp.ClientPayloadError:
        return "cut"
    except aiohttp.ClientConnectionError:
        return "reset"


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


@pytest.mark.parametrize(("chunks", "expected"), [(None, 200), (7, 7), (500, 500)])
async def test_an_answer_has_the_length_and_chunks_asked_for(http, chunks, expected):
    async with MockProvider(answer_tokens=200, chunks=chunks) as mock:
        plain = await (await ask(http, mock.url, "row 5")).json()
        lines = (await (await ask(http, mock.url, "row 5", stream=True)).text()).split("\n\n")
    pieces = [json.loads(line[6:])["choices"][0]["delta"]["content"] for line in lines[1:-3]]
    assert len(pieces) == expected
    assert "".join(pieces) == plain["choices"][0]["message"]["content"] == "You said: row 5" + " mock" * 196
    assert plain["usage"]["completion_tokens"] == 200


@pytest.mark.parametrize("stream", [False, True])
async def test_seeded_faults_are_of_every_kind_and_repeat(http, stream):
    runs = []
    for _ in range(2):
        async with MockProvider(fault_rate=0.5, seed=3) as mock:
            runs.append([await outcome(http, mock.url, stream=stream) for _ in range(40)])
    assert runs[0] == runs[1]
    assert set(runs[0]) == {200, 500, "reset", "cut"}
    assert (mock.stats.answered, mock.stats.failed) == (runs[0].count(200), 40 - runs[0].count(200))


@pytest.mark.parametrize("announced", [False, True])
async def test_requests_past_the_rate_limit_are_throttled(http, announced):
    async with MockProvider(rate_limit=0.001, burst=2, retry_after=announced, limit_headers=announced) as mock:
        replies = [await ask(http, mock.url) for _ in range(3)]
    assert [reply.status for reply in replies] == [200, 200, 429]
    assert replies[0].headers.get("x-ratelimit-remaining-requests") == ("1" if announced else None)
    assert (int(replies[2].headers.get("retry-after", 0)) > 800) == announced
    assert mock.stats.throttled == 1


async def test_slots_queue_and_a_client_that_leaves_frees_its_slot(http):
    async with MockProvider(slots=1, slow_prompt="slow", slow_latency=600) as mock:
        slow = asyncio.create_task(ask(http, mock.url, "slow"))
        await until(lambda: mock.stats.completion_tokens)
        queued = asyncio.create_task(ask(http, mock.url))
        await until(lambda: mock.stats.in_flight == 2)
        assert mock.stats.answered == 0
        slow.cancel()
        assert (await queued).status == 200
        assert mock.stats.in_flight == 0


@pytest.mark.parametrize("stream", [False, True])
async def test_a_paced_answer_is_never_early(http, stream):
    async with MockProvider(latency=0.05, token_rate=200, answer_tokens=11) as mock:
        start = time.monotonic()
        assert (await (await ask(http, mock.url, stream=stream)).text()).count(" mock") == 8
        assert time.monotonic() - start >= 0.1


async def test_an_outage_begins_after_its_count_and_options_change_over_http(http):
    async with MockProvider(outage=600, outage_after=2) as mock:
        assert [await outcome(http, mock.url) for _ in range(4)] == [200, 200, 503, 503]
        root = mock.url.removesuffix("/v1")
        async with http.post(f"{root}/options", json={"outage": 0, "fail_prompts": ["bad"], "fail_status": 422}):
            pass
        assert [await outcome(http, mock.url, prompt) for prompt in ("good", "a bad one")] == [200, 422]
        async with http.get(f"{root}/stats") as response:
            assert (await response.json())["failed"] == 3


async def test_an_outage_ends_by_itself(http):
    async with MockProvider(outage=0.02, outage_fault="reset") as mock:
        assert await outcome(http, mock.url) == "reset"
        await asyncio.sleep(0.03)
        assert await outcome(http, mock.url) == 200


async def test_a_scripted_error_and_the_log(http):
    broke = ProviderError("pay up", status=429, code="insufficient_quota", retry_after=2)
    async with MockProvider(respond=lambda request: broke, log=True) as mock:
        reply = await ask(http, mock.url, "one", headers={"X-Team": "a"}, temperature=0)
    assert (reply.status, reply.headers["retry-after"]) == (429, "2")
    assert (await reply.json())["error"]["code"] == "insufficient_quota"
    [received] = mock.log
    assert (received.prompt, received.body["temperature"], received.headers["x-team"]) == ("one", 0, "a")


async def test_bad_requests_are_refused(http):
    async with MockProvider() as mock:
        assert await outcome(http, mock.url, messages=[{"role": "tool", "tool_call_id": "unasked"}]) == 400
        assert await outcome(http, mock.url, messages=3) == 400
        assert await outcome(http, mock.url + "/v1") == 404
        assert await outcome(http, mock.url, headers={"Origin": "http://example.com"}) == 403
        assert await outcome(http, mock.url, headers={"Host": "example.com"}) == 403


async def test_a_reply_to_head_has_no_body():
    async with MockProvider() as mock:
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(mock.url).port)
        writer.write(b"HEAD /v1/models HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
        head, _, body = (await reader.read()).partition(b"\r\n\r\n")
        writer.close()
    assert (head.split()[1], body) == (b"405", b"")


@pytest.mark.parametrize(("size", "status"), [(2**21, 200), (LARGEST_REQUEST, 413)])
async def test_a_request_may_be_large_but_not_over_the_limit(http, size, status):
    body = io.BytesIO(b'{"model": "m", "input": "%b"}' % (b"x" * size))
    async with MockProvider() as mock, http.post(f"{mock.url}/responses", data=body) as response:
        assert response.status == status


def test_only_loopback_hosts_and_their_own_origin_pass_the_guard():
    for host in ("127.0.0.1:80", "localhost", "LOCALHOST:1", "[::1]:80"):
        assert refusal(host, None) is refusal(host, f"http://{host}") is None
    for host in (None, "", "127.0.0.1.example.com", "localhost.example.com:80", "[", "192.0.2.1"):
        assert "Host" in refusal(host, None)
    for origin in ("null", "http://localhost:81", "http://example.com"):
        assert "origin" in refusal("localhost:80", origin)


async def test_leaving_drops_requests_in_flight(http):
    async with MockProvider(latency=600) as mock:
        pending = asyncio.gather(*(outcome(http, mock.url, stream=stream) for stream in (False, True)))
        await until(lambda: mock.stats.completion_tokens == 6)
    assert Counter(await pending) == {"reset": 1, "cut": 1}
    assert mock.stats.in_flight == 0


async def test_a_port_in_use_is_named():
    async with MockProvider() as mock:
        with pytest.raises(ConfigError, match="already in use"):
            await MockProvider(port=urlsplit(mock.url).port).__aenter__()


async def test_the_command_prints_its_url_and_ends_on_a_signal(http):
    program = "from streamflow.cli import main; main()"
    pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", program, "mock", "--fail-prompt", "x", **pipes)
    try:
        url = (await process.stdout.readline()).decode().strip()
        assert [await outcome(http, url, prompt) for prompt in "ax"] == [200, 500]
    finally:
        process.send_signal(signal.SIGTERM)
        _, summary = await process.communicate()
    assert (process.returncode, summary) == (0, b"2 requests: 1 answered, 0 throttled, 1 failed\n")
