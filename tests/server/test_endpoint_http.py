"""The endpoint as a server: bad requests, mounting, slow and lost clients, and keys."""

import asyncio
import io
import json
import logging
from contextlib import asynccontextmanager
from types import SimpleNamespace as Hook
from urllib.parse import urlsplit

import aiohttp
import openai
import pytest
from aiohttp import web

from streamflow import ConfigError, Reply, ToolContext, get_model, tool
from streamflow.llm.config import LoopConfig
from streamflow.llm.messages import AssistantMessage
from streamflow.llm.usage import Meter
from streamflow.server.agent import Agent
from streamflow.server.app import create_app, serving
from streamflow.server.asgi import create_asgi_app
from streamflow.testing import MockProvider, ScriptedModel
from tests.server.clients import HELLO, WEATHER, add, ask, both_ways, under_uvicorn


async def test_bad_requests_are_refused_with_the_reason(client_of):
    ref = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"$ref": "other.json"}}}
    cases = [
        ({"messages": []}, "messages is empty"),
        ({"messages": [{"role": "robot", "content": "x"}]}, r"messages\[0\].role"),
        ({"messages": [{"role": "tool", "tool_call_id": "x", "content": "y"}]}, "no earlier message"),
        ({"messages": [*HELLO, {"role": "assistant", "content": "hi"}]}, "nothing to answer"),
        ({"n": 2}, "one choice"),
        ({"tools": WEATHER * 1025}, "length <= 1024"),
        ({"extra_body": {"messages": HELLO * 100_001}}, "length <= 100000"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": "x" * 2**17}}}}, "128 KiB"),
        ({"max_tokens": "many"}, "whole number"),
        ({"tools": [{"type": "web_search"}]}, "only tools"),
        ({"tools": [{"type": "function", "function": {"name": "add"}}]}, "two tools"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tool_choice": {"type": "function", "function": {"name": "add"}}, "tools": WEATHER}, "tool_choice"),
        ({"response_format": ref}, "cannot be used"),
    ]
    async with client_of("mock:echo", tools=[add]) as client:
        for body, reason in cases:
            with pytest.raises(openai.BadRequestError, match=reason):
                await ask(client, **body)
        async with aiohttp.ClientSession() as http:
            for raw in (b"{", b"[]", b'{"messages": "\xff"}', b'{"a":' + b"[" * 100_000):
                async with http.post(f"{client.base_url}chat/completions", data=raw) as response:
                    assert (response.status, set(await response.json())) == (400, {"error"})


@asynccontextmanager
async def mounted(app):
    """In an application of a user's, run with aiohttp's defaults."""
    parent = web.Application()
    parent.add_subapp("/llm", app)
    runner = web.AppRunner(parent)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        url = f"http://127.0.0.1:{runner.addresses[0][1]}/llm/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0) as client:
            yield client
    finally:
        await runner.cleanup()


async def test_a_mounted_application_keeps_its_own_size_limit():
    async with mounted(create_app("mock:echo")) as client:
        reply = await ask(client, False, [{"role": "user", "content": "x" * 2**21}])
        assert reply.usage.prompt_tokens > 2**19
        url, body = f"{client.base_url}chat/completions", io.BytesIO(bytes(64 * 2**20 + 1))
        async with aiohttp.ClientSession() as http, http.post(url, data=body) as response:
            assert (response.status, "64 MiB" in await response.text()) == (413, True)


@both_ways
@pytest.mark.parametrize("by", ["middleware", "signal", "parent"])
async def test_an_applications_own_code_sees_each_request_and_reply(stream, by):
    async def stamp(_, response):
        response.headers["x-seen"] = "yes"

    @web.middleware
    async def middleware(http, handler):
        assert (await http.json())["messages"] == HELLO
        await stamp(http, response := await handler(http))
        return response

    served = app = create_app(Hook(complete=lambda *_: asyncio.sleep(0, Reply(AssistantMessage("hi")))))
    if by == "parent":
        served = web.Application()
        served.add_subapp("/llm", app)
    if by == "signal":
        served.on_response_prepare.append(stamp)
    else:
        served.middlewares.append(middleware)
    async with serving(served) as url, aiohttp.ClientSession() as http:
        url = url.replace("/v1", "/llm/v1") if by == "parent" else url
        async with http.post(f"{url}/chat/completions", json={"messages": HELLO, "stream": stream}) as response:
            assert (response.headers["x-seen"], '"hi"' in await response.text()) == ("yes", True)


async def test_each_token_reaches_the_client_before_the_next_is_made(client_of):
    read = asyncio.Queue()

    async def complete(request, listen=None):
        for word in "abc":
            listen.chunk(0.0, word, "")
            assert await read.get() == word
        return Reply(AssistantMessage("abc"))

    async with (
        client_of(Hook(complete=complete)) as client,
        await client.chat.completions.create(model="m", messages=HELLO, stream=True) as chunks,
    ):
        async for chunk in chunks:
            if word := chunk.choices[0].delta.content:
                read.put_nowait(word)
    assert chunk.choices[0].finish_reason == "stop"


@both_ways
@pytest.mark.parametrize("own_runner", [False, True])
async def test_a_client_that_hangs_up_cancels_its_run(client_of, stream, own_runner):
    tokens, stopped = asyncio.Queue(), asyncio.Event()

    @tool
    async def wait(context: ToolContext) -> None:
        tokens.put_nowait(context.run.token)
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    server = mounted(create_app("mock:echo", tools=[wait])) if own_runner else client_of("mock:echo", tools=[wait])
    async with server as client:
        asking = asyncio.create_task(ask(client, stream))
        token = await tokens.get()
        asking.cancel()
        await stopped.wait()
        await token.wait()
    assert token.reason == "the client hung up"


async def test_a_reader_that_stalls_gets_a_long_answer_whole_and_in_order(client_of):
    words, finished = [f"{n:019999} " for n in range(400)], asyncio.Event()

    async def complete(request, listen=None):
        for word in words:
            listen.chunk(0.0, word, "")
            await asyncio.sleep(0)
        finished.set()
        return Reply(AssistantMessage("".join(words)))

    async with (
        client_of(Hook(complete=complete)) as client,
        await client.chat.completions.create(model="m", messages=HELLO, stream=True) as chunks,
    ):
        await finished.wait()
        pieces = [chunk.choices[0].delta.content or "" async for chunk in chunks]
    assert "".join(pieces).split() == [word.strip() for word in words]


async def test_web_pages_and_wrong_keys_are_refused(client_of):
    async with client_of("mock:echo") as client:
        for headers in ({"Origin": "https://page.example"}, {"Host": "page.example"}):
            with pytest.raises(openai.PermissionDeniedError):
                await ask(client, extra_headers=headers)
    async with client_of("mock:echo", key="a-long-enough-key", require_key="a-long-enough-key") as client:
        assert (await ask(client, extra_headers={"Host": "proxy.example"})).choices
        with pytest.raises(openai.PermissionDeniedError):
            await ask(client, extra_headers={"Origin": "https://page.example"})
        with pytest.raises(openai.AuthenticationError):
            await ask(client.with_options(api_key="wrong"))


async def test_unsafe_settings_are_refused_before_listening():
    with pytest.raises(ConfigError, match="need a key"):
        await serving(create_app("mock:echo"), "0.0.0.0").__aenter__()
    with pytest.raises(ConfigError, match="not empty"):
        create_app("mock:echo", require_key="")
    with pytest.raises(ConfigError, match="approver"):
        create_app("mock:echo", tools=[tool(add.execute, approval="always")])


async def test_each_key_selects_its_own_model_meter_and_hooks(client_of):
    class Seen(list):
        def on_message(self, context, message):
            self.append(message.content)

    meter, seen = Meter(), Seen()
    agents = {
        "one": Agent(ScriptedModel(["first"]), LoopConfig(hooks=[seen], preset="chat"), meter=meter),
        "two": Agent(ScriptedModel(["second answer"])),
    }
    async with agents["one"].model, agents["two"].model, client_of(agent_for=agents.get) as client:
        for key, answer in (("one", "first"), ("two", "second answer")):
            assert (await ask(client.with_options(api_key=key))).choices[0].message.content == answer
        with pytest.raises(openai.AuthenticationError):
            await ask(client)
    assert (seen, meter.usage.completion_tokens) == (["first"], 1)


@pytest.mark.parametrize("last", [b"HTTP/1.0", b"HTTP/1.1\r\nConnection: close"])
async def test_pipelined_replies_keep_their_order_and_a_connection_closes_when_asked(last):
    def post(text, version=b"HTTP/1.1"):
        body = b'{"messages": [{"role": "user", "content": "%b"}]}' % text
        head = b"POST /v1/chat/completions %b\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
        return head % (version, len(body)) + body

    answers = ["a", "b" * 2**23, "c", "d"]  # the second is more than the socket takes at once
    async with serving(create_app(ScriptedModel(answers))) as url:
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        writer.write(post(b"1") + post(b"2") + post(b"3") + post(b"4", last))
        replies = (await reader.read()).split(b"HTTP/1.")[1:]
        writer.close()
    bodies = [json.loads(reply.partition(b"\r\n\r\n")[2]) for reply in replies]
    assert [body["choices"][0]["message"]["content"] for body in bodies] == answers


@pytest.mark.parametrize("declared", [True, False])
async def test_a_request_past_the_limit_is_refused(serve, declared):
    async def pieces():
        for _ in range(65):
            yield bytes(2**20)

    headers = {"Content-Length": str(65 * 2**20)} if declared else {}
    async with (
        serve("mock:echo") as url,
        aiohttp.ClientSession() as http,
        http.post(f"{url}/chat/completions", data=pieces(), headers=headers) as response,
    ):
        assert (response.status, "64 MiB" in await response.text()) == (413, True)


async def test_health_needs_no_key_and_no_loopback_host(serve):
    async with (
        serve("mock:echo", require_key="a-long-enough-key") as url,
        aiohttp.ClientSession() as http,
        http.get(url.replace("/v1", "/health"), headers={"Host": "pod.example"}) as response,
    ):
        assert (response.status, await response.json()) == (200, {"status": "ok"})


async def test_the_access_log_has_one_line_for_each_request_and_no_secret(client_of, caplog):
    caplog.set_level(logging.INFO, "streamflow.access")
    async with client_of("mock:echo", key="sk-access-log-key", require_key="sk-access-log-key") as client:
        await ask(client, True)
        with pytest.raises(openai.NotFoundError):
            await client.models.retrieve("sk-access-log-key\x1b[2J")
    lines = [record.getMessage().rpartition(" ")[0] for record in caplog.records if record.name == "streamflow.access"]
    assert lines == ["127.0.0.1 POST /v1/chat/completions 200", "127.0.0.1 GET /v1/models/%2A%2A%2A%1B%5B2J 404"]


class Paused:
    """A model that says half of its answer, and waits to be let go on."""

    def __init__(self):
        self.waiting, self.go_on = asyncio.Event(), asyncio.Event()

    async def complete(self, request, listen=None):
        if request.stream:
            listen.chunk(0.0, "half", "")
        self.waiting.set()
        await self.go_on.wait()
        if request.stream:
            listen.chunk(0.0, " and half", "")
        return Reply(AssistantMessage("half and half"))


@both_ways
async def test_a_stop_refuses_new_work_and_lets_an_answer_finish(stream):
    model = Paused()
    server = serving(create_app(model), grace=60)
    url = await server.__aenter__()
    health = url.replace("/v1", "/health")
    async with openai.AsyncOpenAI(base_url=url, api_key="none") as client, aiohttp.ClientSession() as kept_alive:
        await (await kept_alive.get(health)).read()
        asking = asyncio.create_task(ask(client, stream))
        await model.waiting.wait()
        stopping = asyncio.create_task(server.__aexit__(None, None, None))
        await asyncio.sleep(0.01)
        async with kept_alive.get(health) as response:
            assert response.status == 503
        with pytest.raises(ConnectionRefusedError):
            await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        model.go_on.set()
        assert (await asking).choices[0].message.content == "half and half"
        await stopping


@both_ways
async def test_an_answer_that_outlasts_the_grace_ends_in_an_error(stream):
    model = Paused()
    async with openai.AsyncOpenAI(api_key="none", max_retries=0, base_url="http://127.0.0.1") as client:
        async with serving(create_app(model), grace=0.01) as url:
            asking = asyncio.create_task(ask(client.with_options(base_url=url), stream))
            await model.waiting.wait()
        with pytest.raises(openai.APIError, match="shutting down"):
            await asking


@pytest.mark.full
@pytest.mark.parametrize("has_lifespan", [True, False])
async def test_a_mounted_asgi_application_holds_its_model_open_for_its_parents_lifespan(has_lifespan):
    from starlette.applications import Starlette

    async with MockProvider() as provider:
        model = get_model("m", base_url=provider.url)
        endpoint = create_asgi_app(model)
        parent = Starlette(lifespan=endpoint.lifespan if has_lifespan else None)
        parent.mount("/llm", endpoint)
        async with (
            under_uvicorn(parent) as origin,
            openai.AsyncOpenAI(base_url=f"{origin}/llm/v1", api_key="none") as client,
        ):
            assert (await ask(client)).choices[0].message.content
            await asyncio.sleep(0.05)
            assert model.is_open is has_lifespan
    assert not model.is_open


async def test_an_asgi_server_is_told_why_the_model_cannot_open():
    sent = asyncio.Queue()
    endpoint = create_asgi_app(get_model("m", base_url="http://127.0.0.1/v1", api_key_env="NO_SUCH_KEY"))
    await endpoint({"type": "lifespan"}, lambda: asyncio.sleep(0, {"type": "lifespan.startup"}), sent.put)
    message = sent.get_nowait()
    assert (message["type"], "NO_SUCH_KEY is not set" in message["message"]) == ("lifespan.startup.failed", True)
