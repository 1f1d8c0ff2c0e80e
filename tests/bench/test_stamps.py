"""Streams are read and stamped in the socket's callback, whatever lies between the socket and the events."""

import asyncio
import random
import ssl
import subprocess
import time
import zlib
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from streamflow.llm.messages import UserMessage
from streamflow.llm.model import Listener, Request
from streamflow.providers.factory import get_model

WORD = b'data: {"choices":[{"delta":{"content":"word "}}]}\n\n'
REQUEST = Request([UserMessage("hi")], stream=True)


@asynccontextmanager
async def serving(batches, *, packed=False, tls=None):
    """A model whose server writes each batch of words apart, and the set of client ports that it has seen."""
    ports = set()

    async def answer(request):
        await request.read()
        ports.add(request.transport.get_extra_info("peername")[1])
        headers = {"Content-Type": "text/event-stream"} | ({"Content-Encoding": "deflate"} if packed else {})
        response, packer = web.StreamResponse(headers=headers), zlib.compressobj()
        await response.prepare(request)
        for data in [*(WORD * count for count in batches), b"data: [DONE]\n\n"]:
            await response.write(packer.compress(data) + packer.flush(zlib.Z_SYNC_FLUSH) if packed else data)
            await asyncio.sleep(0.005)
        await response.write_eof(packer.flush() if packed else b"")
        return response

    server = RawTestServer(answer)
    await server.start_server(ssl=tls)
    async with server, get_model("m", base_url=str(server.make_url("/v1")), max_retries=0) as model:
        yield model, ports


@pytest.mark.parametrize("packed", [False, True])
async def test_bursts_larger_than_the_read_buffer_arrive_whole_on_one_connection(packed):
    async with serving([1, 30_000, 1], packed=packed) as (model, ports):
        assert [(await model.complete(REQUEST)).text.count("word") for _ in range(2)] == [30_002] * 2
    assert len(ports) == 1


async def test_a_slow_listener_does_not_move_the_stamps_of_one_read():
    stamps = []

    class Slow(Listener):
        def chunk(self, at, text, thinking):
            stamps.append(at)
            time.sleep(0.002)

    async with serving([3]) as (model, _):
        await model.complete(REQUEST, Slow())
    assert stamps == [stamps[0]] * 3


@pytest.mark.parametrize("when", [1, 3])
async def test_a_listeners_exception_reaches_the_caller(when):
    class Broken(Listener):
        heard = 0

        def chunk(self, at, text, thinking):
            self.heard += 1
            if self.heard == when:
                raise KeyError("mine")

    async with serving([0, 1, 1, 1, 1]) as (model, _):
        with pytest.raises(KeyError, match="mine"):
            await model.complete(REQUEST, Broken())


@pytest.mark.full
async def test_it_reads_through_tls(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=test"]
    make += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(make, check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    async with serving([1, 30_000, 1], tls=tls) as (model, ports):
        assert [(await model.complete(REQUEST)).text.count("word") for _ in range(2)] == [30_002] * 2
    assert len(ports) == 1


@pytest.mark.parametrize("chunked", [True, False])
async def test_reads_may_hold_any_part_of_the_chunks(chunked):
    """Some lines look like chunks, and without chunked encoding they must be left as they are."""
    rng = random.Random(1)
    events = [rng.choice([WORD.replace(b"word", b"%d" % n), b"4\r\n:x\n\n\r\n"]) for n in range(300)]
    end = b'data: {"choices":[{"delta":{},"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n'
    frames = [b"%x\r\n%b\r\n" % (len(each), each) if chunked else each for each in [*events, end]]

    async def answer(reader, writer):
        await reader.readuntil(b"}")
        writer.write(b"HTTP/1.1 200 OK\r\n%b\r\n\r\n" % (b"Transfer-Encoding: chunked" if chunked else b"X: y"))
        for frame in frames:
            cut = rng.randrange(len(frame)) if rng.random() < 0.3 else 0
            for part in (frame[:cut], frame[cut:]):
                writer.write(part)
                for _ in range(rng.choice([0, 3, 3])):
                    await asyncio.sleep(0)
        writer.write(b"0\r\n\r\n" * chunked)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
        async with get_model("m", base_url=url, max_retries=0) as model:
            reply = await model.complete(REQUEST)
    assert reply.text.split() == [str(n) for n, event in enumerate(events) if event.startswith(b"data")]
