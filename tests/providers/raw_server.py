"""A loopback HTTP server whose replies are written byte by byte, for what no well-behaved server would send."""

import asyncio
import json
import math
from contextlib import asynccontextmanager, suppress
from types import SimpleNamespace

import pytest

from streamflow.llm.errors import ProviderError
from streamflow.llm.model import Request
from streamflow.providers.factory import endpoints
from streamflow.providers.options import ModelOptions
from tests.wire.frames import ASK, completion

STREAM = Request(ASK.messages, stream=True)
STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def http(body, status=200, headers=b""):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = b"HTTP/1.1 %d X\r\nContent-Type: application/json\r\nContent-Length: %d\r\n" % (status, len(body))
    return head + headers + b"\r\n" + body


def chunked(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


OK = http(completion(content="ok"))


def endpoint(model="m", transport=None, **options):
    [only] = endpoints(model, ModelOptions.parse(options), transport)
    return only


async def failure(model, request=ASK):
    with pytest.raises(ProviderError) as caught:
        await model.complete(request)
    return caught.value


@asynccontextmanager
async def raw_server(answer=OK, tls=None, largest=math.inf, host="127.0.0.1"):
    """`answer` is the bytes of every reply, or an async function of the request that may return some.

    A request over `largest` bytes gets a 413 at once, and nothing more is read from its connection.
    """
    state, tasks = SimpleNamespace(requests=[], connections=0), []

    async def serve(reader, writer):
        tasks.append(asyncio.current_task())
        state.connections += 1
        with suppress(asyncio.IncompleteReadError, ConnectionError, asyncio.CancelledError):
            while True:
                first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
                headers = {name.lower(): value for name, value in (line.split(": ", 1) for line in lines)}
                if (length := int(headers.get("content-length", 0))) > largest:
                    writer.write(http({}, 413))
                    await asyncio.Event().wait()
                body = await reader.readexactly(length)
                method, target, _ = first.split()
                request = SimpleNamespace(method=method, target=target, headers=headers, body=body)
                request.reader, request.writer = reader, writer
                state.requests.append(request)
                if reply := await answer(request) if callable(answer) else answer:
                    writer.write(reply)
        writer.transport.abort()

    server = await asyncio.start_server(serve, host, 0, backlog=2048, ssl=tls)
    state.port = server.sockets[0].getsockname()[1]
    state.origin = f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{state.port}"
    state.url = f"{state.origin}/v1"
    try:
        yield state
    finally:
        server.close()
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks)
