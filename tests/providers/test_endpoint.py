import asyncio
from time import perf_counter

import pytest

from streamflow.errors import ConfigError, Disposition
from streamflow.llm.errors import ProviderError
from streamflow.llm.messages import ToolMessage, UserMessage
from streamflow.llm.model import Request, ToolSpec
from streamflow.providers.factory import get_model
from streamflow.testing import MockProvider
from tests.providers.raw_server import STREAM, STREAM_HEAD, chunked, endpoint, failure, http, raw_server
from tests.providers.simulated import Account, row
from tests.wire.frames import ASK, DONE, Heard, delta, sse

ANSWER = chunked(sse(delta("stop", content="ok")) + DONE)


async def hang(request):
    await asyncio.Event().wait()


@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
@pytest.mark.parametrize("stream", [False, True])
async def test_a_tool_round_in_each_format(api, stream):
    tools = (ToolSpec("f", "Does.", {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}),)
    heard, began = Heard(), perf_counter()
    async with MockProvider() as mock, endpoint(base_url=mock.url, api=api) as model:
        first = await model.complete(Request(ASK.messages, tools, stream=stream))
        [call] = first.message.tool_calls
        messages = [*ASK.messages, first.message, ToolMessage(call.id, "f", "forty-two")]
        second = await model.complete(Request(messages, tools, stream=stream), heard)
    assert (first.stop_reason, call.function.name, second.stop_reason) == ("tool_calls", "f", "stop")
    assert "forty-two" in second.text
    assert (first.usage + second.usage).completion_tokens == mock.stats.completion_tokens
    assert (second.request_id, heard.text) == ("req_2", second.text if stream else "")
    times = [began, *heard.sent_at, *(chunk[0] for chunk in heard.chunks)]
    assert (len(heard.sent_at), times) == (1, sorted(times))


async def test_a_refusal_is_one_attempt_and_carries_what_pacing_needs():
    headers = b"Retry-After: 3\r\nX-RateLimit-Remaining-Requests: 0\r\n"
    async with raw_server(http({}, 429, headers)) as server, endpoint(base_url=server.url) as model:
        error = await failure(model)
    assert (error.disposition, error.status, error.retry_after) == (Disposition.THROTTLE, 429, 3)
    assert (error.limits, len(server.requests)) == ({"x-ratelimit-remaining-requests": "0"}, 1)


async def test_the_deadline_of_the_whole_request():
    async with raw_server(hang) as server, endpoint(base_url=server.url, timeout=0.05) as model:
        error = await failure(model)
    assert (error.code, error.disposition) == ("timeout", Disposition.RETRY)
    assert asyncio.current_task().cancelling() == 0


@pytest.mark.parametrize(
    ("drip", "options", "code"),
    [
        (b": PROCESSING\n\n", {"idle_timeout": 0.1}, "idle_timeout"),
        (sse(delta(reasoning="hm")), {"idle_timeout": 1.5, "timeout": 1.7}, "timeout"),
    ],
    ids=["keep-alives", "output"],
)
async def test_only_output_keeps_a_stream_alive(drip, options, code):
    async def answer(request):
        request.writer.write(STREAM_HEAD)
        while not request.reader.at_eof() and not request.writer.is_closing():
            request.writer.write(chunked(drip))
            await asyncio.sleep(0.01)

    async with raw_server(answer) as server, endpoint(base_url=server.url, **options) as model:
        assert (await failure(model, STREAM)).code == code


async def test_a_finished_stream_counts_though_its_body_never_ends():
    async with raw_server(STREAM_HEAD + ANSWER) as server, endpoint(base_url=server.url, idle_timeout=3) as model:
        assert (await model.complete(STREAM)).text == "ok"


async def test_a_cut_stream_keeps_the_usage_that_was_reported():
    heard = asyncio.Event()

    async def answer(request):
        request.writer.write(STREAM_HEAD + chunked(sse({"usage": {"prompt_tokens": 7}, **delta(content="a")})))
        await heard.wait()
        request.writer.close()

    listen = Heard()
    listen.chunk = lambda *_: heard.set()
    async with raw_server(answer) as server, endpoint(base_url=server.url) as model:
        with pytest.raises(ProviderError) as caught:
            await model.complete(STREAM, listen)
    assert (caught.value.code, caught.value.usage.prompt_tokens) == ("connection_lost", 7)


async def test_a_plain_answer_to_a_streamed_request():
    heard = Heard()
    async with raw_server() as server, endpoint(base_url=server.url) as model:
        assert (await model.complete(STREAM, heard)).text == heard.text == "ok"
    async with raw_server(http({"error": {"code": 402}})) as server, endpoint(base_url=server.url) as model:
        assert (await failure(model, STREAM)).code == "quota"


async def test_a_large_request_and_reply():
    text = "x" * (2 << 20)
    async with MockProvider(respond=lambda request: request.messages[0].content) as mock:
        model = endpoint(base_url=mock.url)
        assert (await model.generate(text)).text == text
        async with model:
            assert (await model.complete(Request([UserMessage(text)], stream=True))).text == text


async def test_a_closed_model_says_how_to_open_it():
    with pytest.raises(ConfigError, match="async with"):
        await endpoint("ollama:m").complete(ASK)


@pytest.mark.parametrize("request_", [ASK, STREAM], ids=["plain", "streamed"])
async def test_a_base_url_that_serves_a_web_page_stops_a_job_at_once(request_):
    page = http(b"<!doctype html><title>Sign in</title>").replace(b"application/json", b"text/html")
    async with raw_server(page) as server, get_model("m", base_url=server.url) as model:
        with pytest.raises(ProviderError, match=r"Sign in.*check the URL") as caught:
            await row(model, request_, Account(stall_timeout=5))
    assert caught.value.disposition is Disposition.STOP_JOB


async def test_a_404_at_a_url_without_v1_says_so():
    async with MockProvider() as server:
        with pytest.raises(ProviderError, match="end in /v1"):
            await get_model("m", base_url=server.url.replace("/v1", "/api")).generate("hi")
