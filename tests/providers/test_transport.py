"""Holds both transports to HTTP as servers and proxies really speak it.

Every server here is one that the test starts on loopback.
"""

import asyncio
import gc
import gzip
import json
import os
import socket
import ssl
import struct
import subprocess
import sys
import traceback
import weakref
import zlib
from time import perf_counter

import aiohttp
import pytest

from streamflow import DirectTransport, HTTPTarget, get_model
from streamflow.errors import ConfigError, Disposition
from streamflow.llm.errors import ProviderError
from streamflow.llm.messages import UserMessage
from streamflow.llm.model import Listener, Request
from streamflow.providers.http.session import SessionTransport
from streamflow.providers.http.transport import Response, proxy_for
from tests.providers.raw_server import OK, STREAM, STREAM_HEAD, chunked, failure, http, raw_server
from tests.providers.raw_server import endpoint as default_endpoint
from tests.wire.frames import ASK, DONE, Heard, completion, delta, sse

GZIP = b"Content-Encoding: gzip\r\n"
UNFRAMED = b"HTTP/1.1 200 OK\r\nContent-Type: %s\r\n\r\n"
EVENTS = sse(delta("stop", content="ok")) + DONE
ANSWER = chunked(EVENTS)
LARGE = Request([UserMessage("x" * (24 << 20))])


@pytest.fixture(autouse=True)
def no_proxy_of_the_machine_s(monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)


@pytest.fixture(params=[DirectTransport, SessionTransport])
def kind(request):
    return request.param


@pytest.fixture
def endpoint(kind):
    return lambda **options: default_endpoint(transport=kind(), **options)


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
async def test_plain_and_streamed_replies_share_one_tls_connection(endpoint, tls, trusted):
    async with raw_server(as_asked, tls) as server, endpoint(base_url=server.url) as model:
        assert [(await model.complete(request)).text for request in (ASK, STREAM, LARGE, STREAM)] == ["ok"] * 4
    assert server.connections == 1


@pytest.mark.full
async def test_an_untrusted_certificate_stops_the_job_before_anything_is_sent(endpoint, tls):
    async with raw_server(OK, tls) as server, endpoint(base_url=server.url, api_key="sk-for-tls") as model:
        error = await failure(model)
    assert (error.code, error.disposition, server.requests) == ("connect", Disposition.STOP_JOB, [])


@pytest.mark.full
async def test_a_tunnel_keeps_the_key_from_the_proxy_and_the_proxy_s_password_from_the_server(
    tls, trusted, monkeypatch
):
    async with raw_server(as_asked, tls) as server, raw_server(tunnel) as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.origin.replace("//", "//me:p%40ss@"))
        async with default_endpoint(base_url=server.url, api_key="sk-tunnelled") as model:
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
        async with default_endpoint(base_url=server.url.replace("http", scheme)) as model:
            error = await failure(model)
    assert (error.disposition, server.connections) == (Disposition.STOP_JOB, 0)
    assert "check the proxy's" in str(error) and "--api-key-env" not in str(error)
    assert "hush" not in "".join(traceback.format_exception(error))


@pytest.mark.parametrize("size", [2, 3 << 20])
async def test_a_compressed_reply(endpoint, size):
    reply = http(gzip.compress(completion(content="x" * size)), headers=GZIP)
    async with raw_server(reply) as server, endpoint(base_url=server.url) as model:
        assert [len((await model.complete(ASK)).text) for _ in range(2)] == [size] * 2
    assert server.connections == 1


@pytest.mark.parametrize("size", [2, 3 << 20])
async def test_a_compressed_stream_is_heard_as_it_comes(endpoint, size):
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


async def test_one_connection_carries_replies_of_every_kind_in_turn(endpoint):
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


async def test_a_small_reply_that_unpacks_past_the_limit_is_refused(endpoint):
    reply = http(gzip.compress(bytes(65 << 20), 1), headers=GZIP)
    async with raw_server(reply) as server, endpoint(base_url=server.url) as model:
        assert (await failure(model)).code == "reply_too_large"


@pytest.mark.parametrize("request_", [ASK, STREAM], ids=["plain", "streamed"])
@pytest.mark.parametrize("rest", [b"not a length\r\n", chunked(b"not gzip")], ids=["framing", "gzip"])
async def test_a_body_that_turns_to_nonsense_is_retried_at_once(endpoint, request_, rest):
    async def answer(request):
        request.writer.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n" + GZIP + b"\r\n")
        await asyncio.sleep(0.02)
        return rest

    async with raw_server(answer) as server, endpoint(base_url=server.url, timeout=10) as model:
        error = await failure(model, request_)
    assert (error.code, error.disposition) == ("connection_lost", Disposition.RETRY)


@pytest.mark.parametrize(
    ("request_", "content_type", "body", "cut"),
    [
        (ASK, b"application/json", completion(content="ok"), "bad_reply"),
        (STREAM, b"text/event-stream", sse(delta(content="ok")) + DONE, "truncated_stream"),
    ],
    ids=["plain", "streamed"],
)
async def test_a_reply_that_ends_with_the_connection_counts_only_if_it_is_whole(
    endpoint, request_, content_type, body, cut
):
    bodies = iter([body, body, body[: -len(DONE)]])

    async def answer(request):
        request.writer.write(UNFRAMED % content_type + next(bodies))
        request.writer.close()

    async with raw_server(answer) as server, endpoint(base_url=server.url) as model:
        assert [(await model.complete(request_)).text for _ in range(2)] == ["ok"] * 2
        assert (await failure(model, request_)).code == cut


@pytest.mark.parametrize("pause", [None, 0.01])
async def test_interim_replies_are_passed_over(endpoint, pause):
    async def answer(request):
        request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n")
        if pause:
            await asyncio.sleep(pause)
        return await as_asked(request)

    async with raw_server(answer) as server, endpoint(base_url=server.url) as model:
        assert [(await model.complete(request)).text for request in (ASK, STREAM, ASK)] == ["ok"] * 3
    assert server.connections == 1


async def test_a_refusal_during_an_upload_fails_that_request_and_holds_up_no_other(endpoint):
    async with raw_server(largest=1 << 20) as server, endpoint(base_url=server.url, timeout=10) as model:
        with pytest.raises(ProviderError) as caught:
            await model.complete(LARGE)
        assert (caught.value.code, caught.value.disposition) == ("request_too_large", Disposition.FAIL_ROW)
        assert (await model.complete(ASK)).text == "ok"


@pytest.mark.parametrize("late", [0, 3, 5, 9], ids=["none", "half the end", "the end", "part of a chunk"])
@pytest.mark.parametrize(
    "comment", [b": %b\n\n" % (b"x" * 700), b": %b\r\n0\r\n\r\n" % (b"x" * 700)], ids=["LF", "CRLF"]
)
async def test_chunks_that_come_with_the_head_are_all_read(endpoint, comment, late):
    events = [sse(delta(content="a")), comment, sse(delta("stop", content="b")), DONE, b""]
    reply = STREAM_HEAD + b"".join(map(chunked, events))

    async def answer(request):
        request.writer.write(reply[: len(reply) - late])
        await asyncio.sleep(0.01)
        return reply[len(reply) - late :]

    async with raw_server(answer) as server, endpoint(base_url=server.url) as model:
        assert [(await model.complete(STREAM)).text for _ in range(2)] == ["ab"] * 2
    assert server.connections == 1


async def test_a_reply_that_breaks_off_leaves_nothing_in_memory(endpoint):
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


async def test_a_redirect_is_not_followed(endpoint):
    async with raw_server() as elsewhere:
        moved = http(b"", 307, b"Location: %s\r\n" % elsewhere.url.encode())
        async with raw_server(moved) as server, endpoint(base_url=server.url, api_key="sk-redirected") as model:
            error = await failure(model)
    assert (error.code, error.disposition, elsewhere.connections) == ("redirect", Disposition.STOP_JOB, 0)


async def test_a_closed_port_is_a_failure_to_connect(endpoint):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        async with endpoint(base_url=f"http://127.0.0.1:{held.getsockname()[1]}/v1") as model:
            error = await failure(model)
    assert (error.code, error.disposition, error.status) == ("connect", Disposition.RETRY, None)


async def test_a_request_that_the_server_has_read_is_never_called_stale(endpoint):
    replies = iter([None, OK, None, OK, b"HTTP/1.1 200 OK\r\nA: b\r\n", OK[:-5], b"nonsense\r\n\r\n"])

    async def answer(request):
        request.writer.write((reply := next(replies)) or b"")
        if reply != OK:
            request.writer.close()

    async with raw_server(answer) as server, endpoint(base_url=server.url) as model:
        results = [(await asyncio.gather(model.complete(ASK), return_exceptions=True))[0] for _ in range(7)]
    codes = [getattr(result, "code", "ok") for result in results]
    assert codes == ["connection_lost", "ok", "connection_lost", "ok", *["connection_lost"] * 3]


async def test_streams_share_one_connection(endpoint):
    async with raw_server(STREAM_HEAD + ANSWER + chunked(b"")) as server, endpoint(base_url=server.url) as model:
        assert [(await model.complete(STREAM)).text for _ in range(3)] == ["ok"] * 3
    assert server.connections == 1


async def test_new_connections_share_a_look_up_and_a_failed_one_is_not_kept(monkeypatch):
    look_up, asked = socket.getaddrinfo, []

    def failing_once(*arguments, **keywords):
        asked.append(arguments)
        if len(asked) == 1:
            raise socket.gaierror("no such name")
        return look_up(*arguments, **keywords)

    async with raw_server(as_asked) as server, default_endpoint(base_url=server.url) as model:
        monkeypatch.setattr(socket, "getaddrinfo", failing_once)
        failures = await asyncio.gather(*(model.complete(ASK) for _ in range(50)), return_exceptions=True)
        assert {each.code for each in failures} == {"connect"}
        await asyncio.gather(*(model.complete(ASK) for _ in range(50)))
    assert len(asked) == 2


async def test_the_pool_has_no_limit_of_its_own(endpoint):
    everyone = asyncio.Barrier(150)

    async def answer(request):
        await everyone.wait()
        return OK

    async with raw_server(answer) as server, endpoint(base_url=server.url) as model:
        assert len(await asyncio.gather(*(model.complete(ASK) for _ in range(150)))) == 150


@pytest.mark.parametrize("declared", [True, False])
async def test_a_reply_past_the_limit_is_refused(endpoint, declared):
    async def answer(request):
        if declared:
            return b"HTTP/1.1 200 OK\r\nContent-Length: 99999999999\r\n\r\n{"
        request.writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
        while True:
            request.writer.write(bytes(1 << 20))
            await request.writer.drain()

    async with raw_server(answer) as server, endpoint(base_url=server.url) as model:
        error = await failure(model)
    assert (error.code, error.disposition) == ("reply_too_large", Disposition.FAIL_ROW)


@pytest.mark.full
async def test_a_client_certificate_is_presented(kind, tls, certificate):
    tls.verify_mode = ssl.CERT_REQUIRED
    tls.load_verify_locations(certificate)
    mine = ssl.create_default_context(cafile=certificate)
    mine.load_cert_chain(certificate)
    async with raw_server(OK, tls) as server:
        assert (await get_model("m", base_url=server.url, transport=kind(ssl=mine)).generate("hi")).text == "ok"


@pytest.mark.full
async def test_a_certificate_for_another_host_is_refused(endpoint, tls, trusted):
    async with raw_server(OK, tls) as server, endpoint(base_url=server.url.replace("127.0.0.1", "localhost")) as model:
        assert ((await failure(model)).disposition, server.requests) == (Disposition.STOP_JOB, [])


async def test_an_ipv6_address(endpoint):
    async with raw_server(host="::1") as server, endpoint(base_url=server.url) as model:
        assert (await model.complete(ASK)).text == "ok"
    assert server.requests[0].headers["host"] == f"[::1]:{server.port}"


async def test_the_request_as_the_server_sees_it(endpoint):
    headers = {"X-Team": "café", "Content-Length": "1", "Transfer-Encoding": "chunked", "Host": "inner"}
    async with raw_server() as server:
        url = f"http://localhost:{server.port}/modèle%20a/v1?api-version=1"
        async with endpoint(base_url=url, headers=headers) as model:
            await model.complete(ASK)
    [seen] = server.requests
    assert (seen.method, seen.target) == ("POST", "/mod%C3%A8le%20a/v1/chat/completions?api-version=1")
    assert (seen.headers["x-team"], seen.headers["host"], json.loads(seen.body)["model"]) == ("café", "inner", "m")
    assert "transfer-encoding" not in seen.headers


@pytest.mark.parametrize(
    ("method", "headers"),
    [("POST", {"a": "b\r\nc: d"}), ("POST", {"a": "b\0"}), ("POST", {"a: b\nc": "d"}), ("GET / HTTP/1.1\r\n", {})],
)
def test_a_line_break_cannot_add_a_header(method, headers):
    with pytest.raises(ConfigError):
        HTTPTarget(method, "http://127.0.0.1/", headers, "the server")


async def test_a_url_cannot_add_a_header(kind):
    async with raw_server() as server, kind() as transport:
        await transport.send(HTTPTarget("POST", f"{server.url} HTTP/1.1\r\nx: y", {}, "it"), b"", Response())
    assert [(seen.target, "x" in seen.headers) for seen in server.requests] == [("/v1%20HTTP/1.1x:%20y", False)]


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        (b"X: %b\r\n" % (b"x" * 60_000), "ok"),
        (b"X: %b\r\n" % (b"x" * 1_000_000), "connection_lost"),
        (b"X: y\r\n" * 200_000, "connection_lost"),
        (b"Content-Length: 3\r\n", "connection_lost"),
    ],
    ids=["long", "too long", "too many", "two lengths"],
)
async def test_the_limits_of_a_head(endpoint, headers, code):
    reply = http(completion(content="ok"), headers=headers)
    async with raw_server(reply) as server, endpoint(base_url=server.url) as model:
        [result] = await asyncio.gather(model.complete(ASK), return_exceptions=True)
    assert (result.code if isinstance(result, ProviderError) else result.text) == code


@pytest.mark.parametrize(
    ("reply", "connections"),
    [
        (OK.replace(b"\r\n", b"\n"), 1),
        (STREAM_HEAD + ANSWER + b"0\r\nTrailer: x\r\n\r\n", 1),
        (http(completion(content="ok"), headers=b"Connection: close\r\n"), 2),
        (OK.replace(b"HTTP/1.1", b"HTTP/1.0"), 2),
        (OK + http(completion(content="unasked")), 2),
    ],
    ids=["bare line feeds", "trailers", "close", "HTTP/1.0", "a second reply"],
)
async def test_which_replies_leave_a_connection_fit_for_another(endpoint, reply, connections):
    async with raw_server(reply) as server, endpoint(base_url=server.url) as model:
        assert [(await model.complete(ASK)).text for _ in range(2)] == ["ok"] * 2
    assert server.connections == connections


def test_a_length_may_have_more_digits_than_int_reads():
    response = Response()
    response.on_head(200, {"content-length": "0" * 5000})
    assert response.status == 200


@pytest.mark.parametrize("is_reset", [False, True], ids=["closed", "reset"])
async def test_a_connection_that_ended_while_idle_costs_no_retry(kind, is_reset):
    async with raw_server() as server, get_model("m", base_url=server.url, transport=kind(), max_retries=0) as model:
        await model.complete(ASK)
        writer = server.requests[0].writer
        with writer.get_extra_info("socket").dup() as held:  # it ends while the loop is not looking
            writer.transport.abort()
            await writer.wait_closed()
            held.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", is_reset, 0))
        assert (await model.complete(ASK)).text == "ok"
        assert (model.load().retries, len(server.requests), server.connections) == (0, 2, 2)


@pytest.mark.parametrize("turns", [0, 3])
async def test_a_server_that_hangs_up_after_each_stream_costs_no_failure(endpoint, turns):
    async def answer(request):
        request.writer.write(STREAM_HEAD + ANSWER + chunked(b""))
        for _ in range(turns):  # meanwhile it reads, and discards, whatever comes
            await asyncio.sleep(0)
        request.writer.close()

    async def converse():
        return [(await model.complete(STREAM)).text for _ in range(5)]

    async with raw_server(answer) as server, endpoint(base_url=server.url) as model:
        assert await asyncio.gather(*(converse() for _ in range(4))) == [["ok"] * 5] * 4
    assert len(server.requests) == 20


@pytest.mark.full
async def test_streams_in_a_row_from_llama_cpp_cost_no_failure(endpoint, llama_server):
    request = Request(ASK.messages, parameters={"max_tokens": 1}, stream=True)
    async with endpoint(base_url=llama_server) as model:
        assert [(await model.complete(request)).usage.completion_tokens for _ in range(12)] == [1] * 12


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's name for the option")
async def test_tcp_keep_alive_is_on_while_a_reply_is_awaited(endpoint):
    async def answer(request):
        client_address = request.writer.get_extra_info("peername")
        [client] = [each for each in open_sockets() if each.getsockname() == client_address]
        options = [(socket.SOL_SOCKET, socket.SO_KEEPALIVE), (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE)]
        return http(completion(content=str([client.getsockopt(*option) for option in options])))

    async with raw_server(answer) as server, endpoint(base_url=server.url) as model:
        assert (await model.complete(ASK)).text == "[1, 30]"


def open_sockets():
    return [each for each in gc.get_objects() if type(each) is socket.socket and each.fileno() >= 0]


@pytest.mark.parametrize("request_", [ASK, STREAM], ids=["plain", "streamed"])
@pytest.mark.parametrize("is_warm", [False, True], ids=["new", "reused"])
async def test_a_call_cancelled_at_any_point_leaves_no_reply_for_the_next(endpoint, request_, is_warm):
    async def echo(request):
        body = json.loads(request.body)
        text = body["messages"][0]["content"]
        events = STREAM_HEAD + chunked(sse(delta("stop", content=text)) + DONE) + chunked(b"")
        reply = events if body.get("stream") else http(completion(content=text))
        for start in range(0, len(reply), 60):
            request.writer.write(reply[start : start + 60])
            await asyncio.sleep(0)
            if request.writer.is_closing():
                break

    async with raw_server(echo) as server:
        for turns in range(1000):
            async with endpoint(base_url=server.url) as model:
                await model.complete(ASK)
                if not is_warm:
                    server.requests[-1].writer.close()
                    await server.requests[-1].writer.wait_closed()
                    for _ in range(3):
                        await asyncio.sleep(0)
                call = asyncio.create_task(model.complete(request_))
                for _ in range(turns):
                    await asyncio.sleep(0)
                if not call.cancel():
                    break
                with pytest.raises(asyncio.CancelledError):
                    await call
                if not (request_.stream and turns % 4):  # a stream's end is followed by a pause
                    assert (await model.complete(Request([UserMessage("next")]))).text == "next"
    assert turns > 3 and call.result().text


@pytest.mark.parametrize("start", [b"", b"HTTP/1.1 200", STREAM_HEAD + chunked(b":\n\n")], ids=["none", "head", "body"])
async def test_cancelling_tells_the_server(endpoint, start):
    arrived = asyncio.Queue()
    async with raw_server(arrived.put) as server, endpoint(base_url=server.url) as model:
        call = asyncio.create_task(model.complete(STREAM))
        request = await arrived.get()
        request.writer.write(start)
        await asyncio.sleep(0.005)
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
        while not request.writer.is_closing():
            await asyncio.sleep(0.001)


async def test_the_stamps_of_a_stream_follow_its_arrival(endpoint):
    heard, listen, written = asyncio.Event(), Heard(), []
    stamps = listen.sent_at
    listen.chunk = lambda at, *_: (stamps.append(at), heard.set())

    async def answer(request):
        written.append(perf_counter())
        request.writer.write(STREAM_HEAD + chunked(sse(delta(content="a"))))
        await heard.wait()
        written.append(perf_counter())
        return ANSWER + chunked(b"")

    async with raw_server(answer) as server, endpoint(base_url=server.url) as model:
        await model.complete(STREAM, listen)
    assert stamps[0] < written[0] < stamps[1] < written[1] < stamps[2]


async def test_a_listeners_exception_reaches_the_caller_as_it_is(endpoint):
    class Broken(Listener):
        def chunk(self, at, text, thinking):
            raise OSError("mine")

    async with raw_server(as_asked) as server, endpoint(base_url=server.url) as model:
        with pytest.raises(OSError, match="mine"):
            await model.complete(STREAM, Broken())
        assert (await model.complete(STREAM)).text == "ok"


async def test_models_share_a_transport_which_closes_with_the_last(kind):
    transport = kind()
    async with raw_server() as server:
        one, other = (get_model(name, base_url=server.url, transport=transport) for name in "ab")
        async with one:
            await other.generate("hi")
            await one.generate("hi")
        assert (server.connections, transport.is_open) == (1, False)


async def test_a_session_of_the_users_own_is_used_and_left_open():
    async with raw_server() as server, aiohttp.ClientSession(headers={"x-mine": "1"}, raise_for_status=True) as session:
        assert (await get_model("m", base_url=server.url, transport=SessionTransport(session)).generate("hi")).text
        assert (server.requests[0].headers["x-mine"], session.closed) == ("1", False)
        with pytest.raises(ConfigError, match="SessionTransport"):
            get_model("m", base_url=server.url, transport=session)


async def test_a_trace_hook_hears_of_each_request():
    trace, statuses = aiohttp.TraceConfig(), []

    async def on_end(session, context, params):
        statuses.append(params.response.status)

    trace.on_request_end.append(on_end)
    async with raw_server() as server:
        await get_model("m", base_url=server.url, transport=SessionTransport(trace_configs=[trace])).generate("hi")
    assert statuses == [200]


@pytest.mark.parametrize(("headers", "sent"), [({}, "identity"), ({"Accept-Encoding": "gzip"}, "gzip")])
async def test_compression_is_asked_for_by_a_header(headers, sent):
    async with raw_server() as server:
        await get_model("m", base_url=server.url, headers=headers).generate("hi")
    assert server.requests[0].headers["accept-encoding"] == sent


@pytest.mark.parametrize(
    ("no_proxy", "host", "is_direct"),
    [
        ("127.0.0.0/8", "127.0.0.1", True),
        ("localhost, 10.1.2.3/8", "10.9.9.9", True),
        ("::1", "[::1]", True),
        ("fd00::/8", "[fd00::2]", True),
        (".example", "box.example", True),
        ("10.0.0.0/8,nonsense/x", "11.0.0.1", False),
        ("10.0.0.0/8", "box.example", False),
    ],
)
def test_no_proxy_lists_names_addresses_and_networks(no_proxy, host, is_direct, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", "proxy.example:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert proxy_for(f"http://{host}:8000/v1") == (None if is_direct else "http://proxy.example:3128")


async def test_a_network_in_no_proxy_is_reached_directly(endpoint, monkeypatch):
    async with raw_server() as proxy, raw_server() as server:
        monkeypatch.setenv("HTTP_PROXY", proxy.origin)
        monkeypatch.setenv("NO_PROXY", "127.0.0.0/8")
        for model in (endpoint(base_url=server.url), default_endpoint(base_url=server.url)):
            await model.generate("hi")
    assert (len(server.requests), proxy.connections) == (2, 0)


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_an_error_names_the_proxy(scheme, monkeypatch):
    async with raw_server(http(b"no route", 502)) as proxy, raw_server() as server:
        monkeypatch.setenv("ALL_PROXY", proxy.origin.replace("//", "//me:pw@"))
        model = default_endpoint(base_url=server.url.replace("http", scheme))
        async with model:
            errors = [await failure(model)]
    async with model:  # the proxy has gone
        errors.append(await failure(model))
    assert all(f"through the proxy 127.0.0.1:{proxy.port}" in str(error) for error in errors)
    assert "pw" not in str(errors)
