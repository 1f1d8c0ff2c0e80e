"""HTTP as servers and proxies really speak it. Every server here is one that the test starts on loopback."""

import asyncio
import gc
import gzip
import json
import os
import ssl
import subprocess
import traceback
import weakref
import zlib

import pytest

from streamflow.errors import Disposition
from streamflow.llm.errors import ProviderError
from streamflow.llm.messages import UserMessage
from streamflow.llm.model import Request
from tests.providers.raw_server import OK, STREAM, STREAM_HEAD, chunked, endpoint, failure, http, raw_server
from tests.wire.frames import ASK, DONE, Heard, completion, delta, sse

GZIP = b"Content-Encoding: gzip\r\n"
UNFRAMED = b"HTTP/1.1 200 OK\r\nContent-Type: %s\r\n\r\n"
EVENTS = sse(delta("stop", content="ok")) + DONE
LARGE = Request([UserMessage("x" * (24 << 20))])


@pytest.fixture(autouse=True)
def no_proxy_of_the_machine_s(monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """The file of a self-signed certificate for 127.0.0.1, with its key."""
    path = tmp_path_factory.mktemp("tls") / "server.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test -keyout -"
    made = subprocess.run([*command.split(), "-addext", "subjectAltName=IP:127.0.0.1"], capture_output=True, check=True)
    path.write_bytes(made.stdout)
    return path


@pytest.fixture
def tls(certificate):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    return context


@pytest.fixture
def trusted(certificate, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))


async def as_asked(request):
    return STREAM_HEAD + chunked(EVENTS) + chunked(b"") if json.loads(request.body).get("stream") else OK


async def tunnel(request):
    async def relay(source, sink):
        try:
            while data := await source.read(1 << 16):
                sink.write(data)
        finally:
            sink.transport.abort()

    reader, writer = await asyncio.open_connection("127.0.0.1", request.target.rpartition(":")[2])
    request.writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
    await asyncio.gather(relay(request.reader, writer), relay(reader, request.writer))


@pytest.mark.full
async def test_plain_and_streamed_replies_share_one_tls_connection(tls, trusted):
    async with raw_server(as_asked, tls) as server, endpoint(base_url=server.url) as model:
        assert [(await model.complete(request)).text for request in (ASK, STREAM, LARGE, STREAM)] == ["ok"] * 4
    assert server.connections == 1


@pytest.mark.full
async def test_an_untrusted_certificate_stops_the_job_before_anything_is_sent(tls):
    async with raw_server(OK, tls) as server, endpoint(base_url=server.url, api_key="sk-for-tls") as model:
        error = await failure(model)
    assert (error.code, error.disposition, server.requests) == ("connect", Disposition.STOP_JOB, [])


@pytest.mark.full
async def test_a_tunnel_keeps_the_key_from_the_proxy_and_the_proxy_s_password_from_the_server(
    tls, trusted, monkeypatch
):
    async with raw_server(as_asked, tls) as server, raw_server(tunnel) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.origin.replace("//", "//me:p%40ss@"))
        async with endpoint(base_url=server.url, api_key="sk-tunnelled") as model:
            assert [(await model.complete(request)).text for request in (ASK, STREAM, ASK)] == ["ok"] * 3
    [connect] = proxy.requests
    assert (connect.method, connect.headers["proxy-authorization"]) == ("CONNECT", "Basic bWU6cEBzcw==")
    assert "sk-" not in str(connect.headers)
    seen = {(r.target, r.headers["authorization"], "proxy-authorization" in r.headers) for r in server.requests}
    assert seen == {("/v1/chat/completions", "Bearer sk-tunnelled", False)}


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_a_proxy_that_refuses_its_password_stops_the_job_and_does_not_show_it(scheme, monkeypatch):
    async with raw_server(http(b"who is me:hush-proxy?", 407)) as proxy, raw_server() as server:
        monkeypatch.setenv("ALL_PROXY", proxy.origin.replace("//", "//me:hush-proxy@"))
        async with endpoint(base_url=server.url.replace("http", scheme)) as model:
            error = await failure(model)
    assert (error.disposition, server.connections) == (Disposition.STOP_JOB, 0)
    assert "check the proxy's" in str(error) and "--api-key-env" not in str(error)
    assert "hush" not in "".join(traceback.format_exception(error))


@pytest.mark.parametrize("size", [2, 3 << 20])
async def test_a_compressed_reply(size):
    reply = http(gzip.compress(completion(content="x" * size)), headers=GZIP)
    async with raw_server(reply) as server, endpoint(base_url=server.url) as model:
        assert [len((await model.complete(ASK)).text) for _ in range(2)] == [size] * 2
    assert server.connections == 1


@pytest.mark.parametrize("size", [2, 3 << 20])
async def test_a_compressed_stream_is_heard_as_it_comes(size):
    heard, listen = asyncio.Event(), Heard()
    listen.chunk = lambda *_: heard.set()

    async def answer(request):
        packer = zlib.compressobj(wbits=31)
        first = packer.compress(sse(delta(content="a"))) + packer.flush(zlib.Z_SYNC_FLUSH)
        request.writer.write(STREAM_HEAD[:-2] + GZIP + b"\r\n" + chunked(first))
        await heard.wait()
        return chunked(packer.compress(sse(delta("stop", content="x" * size)) + DONE) + packer.flush()) + chunked(b"")

    async with raw_server(answer) as server, endpoint(base_url=server.url) as model:
        assert (await model.complete(STREAM, listen)).text == "a" + "x" * size


async def test_one_connection_carries_replies_of_every_kind_in_turn():
    long = completion(content="x" * (2 << 20))
    replies = [
        http(gzip.compress(long), headers=GZIP),
        OK + b"\r\n",
        STREAM_HEAD + chunked(EVENTS) + chunked(b""),
        http(long),
        http({}, 400),
    ]

    async def answer(request):
        return replies[(len(server.requests) - 1) % len(replies)]

    async with raw_server(answer) as server, endpoint(base_url=server.url) as model:
        for _ in range(2):
            assert [len((await model.complete(ASK)).text) for _ in range(4)] == [2 << 20, 2, 2, 2 << 20]
            assert (await failure(model)).code == "bad_request"
    assert server.connections == 1


async def test_a_small_reply_that_unpacks_past_the_limit_is_refused():
    reply = http(gzip.compress(bytes(65 << 20), 1), headers=GZIP)
    async with raw_server(reply) as server, endpoint(base_url=server.url) as model:
        assert (await failure(model)).code == "reply_too_large"


@pytest.mark.parametrize("request_", [ASK, STREAM], ids=["plain", "streamed"])
@pytest.mark.parametrize("rest", [b"not a length\r\n", chunked(b"not gzip")], ids=["framing", "gzip"])
async def test_a_body_that_turns_to_nonsense_is_retried_at_once(request_, rest):
    async def answer(request):
        request.writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n" + GZIP + b"\r\n")
        await asyncio.sleep(0.02)
        return rest

    async with raw_server(answer) as server, endpoint(base_url=server.url, timeout=10) as model:
        error = await failure(model, request_)
    assert (error.code, error.disposition) == ("connection_lost", Disposition.RETRY)


@pytest.mark.parametrize(
    ("request_", "kind", "body", "cut"),
    [
        (ASK, b"application/json", completion(content="ok"), "bad_reply"),
        (STREAM, b"text/event-stream", sse(delta(content="ok")) + DONE, "truncated_stream"),
    ],
    ids=["plain", "streamed"],
)
async def test_a_reply_that_ends_with_the_connection_counts_only_if_it_is_whole(request_, kind, body, cut):
    bodies = iter([body, body, body[: -len(DONE)]])

    async def answer(request):
        request.writer.write(UNFRAMED % kind + next(bodies))
        request.writer.close()

    async with raw_server(answer) as server, endpoint(base_url=server.url) as model:
        assert [(await model.complete(request_)).text for _ in range(2)] == ["ok"] * 2
        assert (await failure(model, request_)).code == cut


@pytest.mark.parametrize("pause", [None, 0.01])
async def test_interim_replies_are_passed_over(pause):
    async def answer(request):
        request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n")
        if pause:
            await asyncio.sleep(pause)
        return await as_asked(request)

    async with raw_server(answer) as server, endpoint(base_url=server.url) as model:
        assert [(await model.complete(request)).text for request in (ASK, STREAM, ASK)] == ["ok"] * 3
    assert server.connections == 1


async def test_a_refusal_during_an_upload_fails_that_request_and_holds_up_no_other():
    async with raw_server(largest=1 << 20) as server, endpoint(base_url=server.url, timeout=10) as model:
        with pytest.raises(ProviderError) as caught:
            await model.complete(LARGE)
        assert (caught.value.code, caught.value.disposition) == ("request_too_large", Disposition.FAIL_ROW)
        assert (await model.complete(ASK)).text == "ok"


@pytest.mark.parametrize("late", [0, 3, 5, 9], ids=["none", "half the end", "the end", "part of a chunk"])
@pytest.mark.parametrize(
    "comment", [b": %b\n\n" % (b"x" * 700), b": %b\r\n0\r\n\r\n" % (b"x" * 700)], ids=["LF", "CRLF"]
)
async def test_chunks_that_come_with_the_head_are_all_read(comment, late):
    events = [sse(delta(content="a")), comment, sse(delta("stop", content="b")), DONE, b""]
    reply = STREAM_HEAD + b"".join(map(chunked, events))

    async def answer(request):
        request.writer.write(reply[: len(reply) - late])
        await asyncio.sleep(0.01)
        return reply[len(reply) - late :]

    async with raw_server(answer) as server, endpoint(base_url=server.url) as model:
        assert [(await model.complete(STREAM)).text for _ in range(2)] == ["ab"] * 2
    assert server.connections == 1


async def test_a_reply_that_breaks_off_leaves_nothing_in_memory():
    async def break_off(request):
        request.writer.write(OK[:-5])
        request.writer.close()

    async with raw_server(break_off) as server, endpoint(base_url=server.url) as model:
        [error] = await asyncio.gather(model.complete(ASK), return_exceptions=True)
    assert error.code == "connection_lost"
    error = weakref.ref(error)
    await asyncio.sleep(0)  # the loop holds the result that it has just delivered
    gc.collect()
    assert error() is None
