"""Server-sent events. However the bytes are split, what comes out is what a simple reading of the whole gives."""

import re

import atheris

from fuzz.harness import Choices, pick, run, several, split

with atheris.instrument_imports(include=["streamflow.wire"]):
    from streamflow.wire.stream import Framer, data_lines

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


def check(choices: Choices) -> None:
    lines, ending = several(choices, LINES, 12), pick(choices, (b"\n", b"\r\n"))
    data = pick(choices, (b"", b"\xef\xbb\xbf")) + ending.join([*lines, b"", b""])
    framer = Framer()
    found = [line for piece in split(choices, data) for line in data_lines(framer.feed(piece))]
    assert found == [re.sub(b"^data: ?", b"", line) for line in lines if line.startswith(b"data:")], data


if __name__ == "__main__":
    run(check)
