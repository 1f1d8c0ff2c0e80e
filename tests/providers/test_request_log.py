import asyncio
import json

import pytest

from streamflow import ConfigError, ProviderError, Request, get_model
from streamflow.llm.messages import UserMessage
from tests.providers.raw_server import STREAM, STREAM_HEAD, chunked, endpoint, failure, http, raw_server
from tests.wire.frames import ASK, DONE, completion, delta, sse


@pytest.fixture
def log(tmp_path):
    return tmp_path / "requests.jsonl"


def entries(log):
    return [json.loads(line) for line in log.read_text().splitlines()]


async def test_every_attempt_is_logged_as_it_went(log):
    events = sse(delta(content="o"), delta("stop", content="k")) + DONE
    replies = iter([http(b"busy", 500), http(completion(content="ok")), STREAM_HEAD + chunked(events) + chunked(b"")])

    async def answer(request):
        return next(replies)

    async with raw_server(answer) as server, get_model("m", base_url=server.url, log_requests=log) as model:
        assert [(await model.complete(request)).text for request in (ASK, STREAM)] == ["ok"] * 2
    assert [each["request"]["body"] for each in entries(log)] == [json.loads(each.body) for each in server.requests]
    logged = [(each["response"]["status"], each["response"]["body"].encode()) for each in entries(log)]
    assert logged == [(500, b"busy"), (200, completion(content="ok")), (200, events)]
    assert log.stat().st_mode & 0o077 == 0


async def test_no_secret_is_logged(log):
    echo = http({"error": "bad key sk-logged-1234567890"}, 401, b"Set-Cookie: session=crumb\r\n")
    request = Request([UserMessage("is sk-logged-1234567890 mine?")], parameters={"byok": {"apiKey": "nested"}})
    options = {"api_key": "sk-logged-1234567890", "headers": {"x-pin": "short"}, "log_requests": log}
    async with raw_server(echo) as server, endpoint(base_url=f"{server.url}?sig=query", **options) as model:
        await failure(model, request)
    assert "is *** mine?" in log.read_text()
    assert not [word for word in ("sk-logged", "short", "query", "crumb", "nested") if word in log.read_text()]


async def test_a_stream_that_is_cut_or_cancelled_keeps_what_came(log):
    arrived = asyncio.Queue()
    async with raw_server(arrived.put) as server, endpoint(base_url=server.url, log_requests=log) as model:
        call = asyncio.create_task(model.complete(STREAM))
        request = await arrived.get()
        request.writer.write(STREAM_HEAD + chunked(b": half"))
        request.writer.close()
        with pytest.raises(ProviderError):
            await call
        call = asyncio.create_task(model.complete(STREAM))
        await arrived.get()
        call.cancel()
        await asyncio.wait([call])
    cut, cancelled = entries(log)
    assert (cut["response"]["body"], cut["error"].partition(":")[0]) == (": half", "connection_lost")
    assert (cancelled["response"], cancelled["error"].partition(":")[0]) == (None, "cancelled")


async def test_a_full_disk_loses_no_reply(caplog):
    async with raw_server() as server, endpoint(base_url=server.url, log_requests="/dev/full") as model:
        assert [(await model.complete(ASK)).text for _ in range(2)] == ["ok"] * 2
    assert caplog.text.count("could not write to the request log") == 1


async def test_a_log_that_cannot_be_kept_is_refused_before_any_request(log):
    async with raw_server() as server:
        with pytest.raises(ConfigError, match="cannot write the request log"):
            await get_model("m", base_url=server.url, log_requests=log / "below").generate("hi")
    with pytest.raises(ConfigError, match="over HTTP"):
        get_model("mock:", log_requests=log)
    assert server.connections == 0
