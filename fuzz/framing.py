"""Events and HTTP chunks. However the bytes are split, what comes out is what a simple reading of the whole gives."""

import asyncio
import re

import atheris
from aiohttp.client_proto import ResponseHandler

from fuzz.harness import Choices, pick, run, several, split

with atheris.instrument_imports(include=["streamflow.wire", "streamflow.providers"]):
    from streamflow.providers.http.tap import Tap
    from streamflow.wire.sse import Framer, data_lines

LINES = (
    b"data: a",
    b"data:b",
    b"data:  c",
    b"data:",
    b": data: d",
    b"event: e",
    b" data: f",
    b"data: \xe2\x80\xa8",
    b"",
)
# A body may itself look like the framing of chunks.
CONTENTS = (b"a", b"data: {}\n\n", b"\r\n", b"1\r\na\r\n", b"0\r\n\r\n", b"x" * 26, b"x" * 620)
CHUNKS = (b"%x\r\n%b\r\n", b"%X\r\n%b\r\n", b"0%x\r\n%b\r\n", b"%x;name=1\r\n%b\r\n")
HEAD = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
LOOP = asyncio.new_event_loop()


class Socket(asyncio.Transport):
    def resume_reading(self) -> None:
        """It is never paused."""


def check_events(choices: Choices) -> None:
    lines, ending = several(choices, LINES, 12), pick(choices, (b"\n", b"\r\n"))
    data = pick(choices, (b"", b"\xef\xbb\xbf")) + ending.join([*lines, b"", b""])
    framer = Framer()
    found = [line for piece in split(choices, data) for line in data_lines(framer.feed(piece))]
    assert found == [re.sub(b"^data: ?", b"", line) for line in lines if line.startswith(b"data:")], data


async def check_chunks(choices: Choices) -> None:
    contents = several(choices, CONTENTS, 8)
    chunks = [pick(choices, CHUNKS) % (len(content), content) for content in contents]
    reads = [read for chunk in chunks for read in (split(choices, chunk) if choices.ConsumeBool() else [chunk])]
    reads = [HEAD, *reads, b"0\r\n\r\n"]
    for _ in range(choices.ConsumeIntInRange(0, len(reads) - 1)):
        at = choices.ConsumeIntInRange(0, len(reads) - 2)
        reads[at : at + 2] = [reads[at] + reads[at + 1]]

    protocol = ResponseHandler(LOOP)
    protocol.connection_made(Socket())
    protocol.set_response_params()
    tap, taken = Tap(protocol), []
    tap.expects_head = True
    arrive(tap, reads[0])
    _, body = await protocol.read()
    reading = asyncio.create_task(tap.stream(body, lambda piece, at: taken.append(piece)))
    await asyncio.sleep(0)
    for read in reads[1:]:
        arrive(tap, read)
    assert body.is_eof(), reads
    await reading
    assert b"".join(taken) == b"".join(contents), reads


def arrive(tap: Tap, data: bytes) -> None:
    tap.get_buffer(-1)[: len(data)] = data
    tap.buffer_updated(len(data))


def check(choices: Choices) -> None:
    if choices.ConsumeBool():
        check_events(choices)
    else:
        LOOP.run_until_complete(check_chunks(choices))


if __name__ == "__main__":
    run(check)
