"""The direct transport's connection, fed replies that are sound or damaged, and split anywhere.

A sound reply comes out exactly. A damaged one ends in a reply or a `ProviderError`, and never leaves a request waiting.
"""

import asyncio
import gzip

import atheris

from fuzz.harness import Choices, pick, run, several, split

with atheris.instrument_imports(include=["streamflow.providers.http"]):
    from streamflow.llm.errors import ProviderError
    from streamflow.providers.http.direct import Connection
    from streamflow.providers.http.transport import HTTPTarget, Response

TARGET = HTTPTarget("POST", "http://127.0.0.1/v1", {}, "the server")
INTERIM = (b"HTTP/1.1 100 Continue\r\n\r\n", b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n")
HEADERS = (b"X: y\r\n", b"Empty:\r\n", b"Latin: \xe9\r\n", b"Content-Type: text/event-stream\r\n")
# A body may itself look like framing.
CONTENTS = (b"a", b"data: {}\n\n", b"\r\n", b"1\r\na\r\n", b"0\r\n\r\n", b"HTTP/1.1 200 OK\r\n\r\n", b"x" * 620)
CHUNKS = (b"%x\r\n%b\r\n", b"%X\r\n%b\r\n", b"0%x\r\n%b\r\n", b"%x;name=1\r\n%b\r\n", b"%x \r\n%b\r\n")
DAMAGE = (
    *(b"", b"\r", b"\n", b"\r\n", b"\0", b" ", b"-", b"9" * 20, b"0" * 5000, b"\xb2", b"HTTP/1.1 101 X\r\n"),
    *(b"Content-Length: 1\r\n", b"Transfer-Encoding: gzip\r\n", b"Connection: upgrade\r\nUpgrade: h2c\r\n"),
)
LOOP = asyncio.new_event_loop()
INBOX = memoryview(bytearray(1 << 16))


class Socket(asyncio.Transport):
    is_aborted = False

    def write(self, data: bytes | bytearray | memoryview) -> None:
        assert not self.is_aborted

    def abort(self) -> None:
        self.is_aborted = True


def sound_reply(choices: Choices) -> tuple[bytes, int, bytes, bool]:
    """Its bytes, status and body, and whether it ends by closing the connection."""
    status, body = pick(choices, (200, 400, 503)), b"".join(several(choices, CONTENTS, 6))
    head = b"".join([*several(choices, INTERIM, 2), b"HTTP/1.1 %d X\r\n" % status, *several(choices, HEADERS, 3)])
    sent = body
    if choices.ConsumeBool():
        head, sent = head + b"Content-Encoding: gzip\r\n", gzip.compress(body, mtime=0)
    framing = pick(choices, ("length", "chunks", "close"))
    if framing == "length":
        head += b"Content-Length: %d\r\n" % len(sent)
    elif framing == "chunks":
        head += b"Transfer-Encoding: chunked\r\n"
        chunks = [pick(choices, CHUNKS) % (len(piece), piece) for piece in split(choices, sent)]
        sent = b"".join([*chunks, b"0\r\n", *several(choices, HEADERS[:1], 1), b"\r\n"])
    return head + b"\r\n" + sent, status, body, framing == "close"


async def check_replies(choices: Choices) -> None:
    connection, socket = Connection(INBOX, lambda closed: None), Socket()
    connection.connection_made(socket)
    for _ in range(3):
        data, status, body, closes = sound_reply(choices)
        if is_damaged := choices.ConsumeBool():
            start = choices.ConsumeIntInRange(0, len(data))
            data = data[:start] + pick(choices, DAMAGE) + data[start + pick(choices, (0, 1, 4, 9999)) :]
        response = Response()
        finished = connection.request(TARGET, b"{}", response)
        for read in split(choices, data):
            if not socket.is_aborted:
                INBOX[: len(read)] = read
                connection.buffer_updated(len(read))
        if closes or is_damaged:
            connection.eof_received()
        assert finished.done(), data
        if is_damaged:
            assert isinstance(finished.exception(), ProviderError) or response.status, data
            assert isinstance(finished.exception(), ProviderError | None), data
            return
        assert (finished.result(), response.status, response.body()) == (None, status, body), data
        assert "link" not in response.headers and connection.reusable is not closes, data
        if closes:
            return


if __name__ == "__main__":
    run(lambda choices: LOOP.run_until_complete(check_replies(choices)))
