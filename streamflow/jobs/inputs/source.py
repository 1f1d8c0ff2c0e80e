"""The bytes and text of a file or pipe, a block at a time. Everything here blocks, so it runs in a thread."""

import codecs
import gzip
import io
import json
import os
import re
import select
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, cast

from streamflow.jobs.inputs.options import LINE_LIMIT, TOO_LONG
from streamflow.jobs.prompt import InputError

BLOCK = 64 * 1024

# Lone surrogates, which no decoded text holds, stand for what could not be read, so that only its row fails.
UNDECODABLE = "\udcff"
OVERLONG = "\udcfe"
NOT_TEXT = (
    "the row's bytes are not in the file's encoding: save the file as UTF-8, "
    "or name its code page, as in --encoding cp1252 (Windows in Western Europe and America)"
)

# What stands around rows without being one: a code fence copied from a chat, or the end-of-file mark of DOS.
FRAME = re.compile(r"```\w*|\x1a")

_POLL_MS = 50

codecs.register_error("streamflow.mark", lambda error: (UNDECODABLE, cast(UnicodeDecodeError, error).end))


class Source:
    """An open input. `pause` is called before each wait for more of it, and may raise to end the reading."""

    def __init__(self, file: io.FileIO, name: str, path: Path | None, pause: Callable[[], None]) -> None:
        self.file, self.name, self.pause = file, name, pause
        self._path = path
        self._opened = os.fstat(file.fileno())
        self._ahead = b""
        self.gzipped = False
        self.size = self._opened.st_size if stat.S_ISREG(self._opened.st_mode) else None
        self.position = 0
        self.rows: int | None = None
        """How many rows there are, if the format tells."""

    def read(self, size: int) -> bytes:
        """Up to `size` bytes, as soon as there are any."""
        self._ahead = self._ahead or self._read()
        data, self._ahead = self._ahead[:size], self._ahead[size:]
        self.position += len(data)
        return data

    def _read(self) -> bytes:
        if self.size is None:
            self.pause()
            if hasattr(select, "poll"):
                poll = select.poll()
                poll.register(self.file, select.POLLIN)
                while not poll.poll(_POLL_MS):
                    self.pause()
        data = os.read(self.file.fileno(), BLOCK)
        self.check_unchanged()
        return data

    def check_unchanged(self) -> None:
        """Raise if the file was written to, replaced or removed since it was opened."""
        if self.size is None:
            return
        try:
            same = _version(self._path.stat() if self._path else os.fstat(self.file.fileno())) == _version(self._opened)
        except FileNotFoundError:
            same = False
        if not same:
            raise InputError(f"{self.name} changed while it was being read; run again once it is complete")

    def blocks(self) -> Iterator[bytes]:
        """The content, unpacked if it is gzip."""
        self._ahead = self._read()
        self.gzipped = self._ahead.startswith(b"\x1f\x8b")
        read = gzip.GzipFile(fileobj=cast(IO[bytes], self), mode="rb").read1 if self.gzipped else self.read
        try:
            while block := read(BLOCK):
                yield block
                self.pause()
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{self.name} is a damaged or incomplete gzip file: {error}") from None


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


def open_input(path: Path | None) -> io.FileIO:
    """Open `path`, or standard input, which closing then leaves open."""
    if path is None:
        return io.FileIO(0, closefd=False)
    # Opening a named pipe would otherwise wait for its writer, beyond the reach of cancellation.
    return io.FileIO(path, opener=lambda name, flags: os.open(name, flags | getattr(os, "O_NONBLOCK", 0)))


def decode(head: bytes, blocks: Iterable[bytes], encoding: str | None) -> Iterator[str]:
    """The text of `blocks`, which start with `head`, with every kind of line ending made a line feed."""
    decoder = codecs.getincrementaldecoder(encoding or json.detect_encoding(head))("streamflow.mark")
    newlines = io.IncrementalNewlineDecoder(decoder, translate=True)
    for block in blocks:
        yield newlines.decode(block)
    yield newlines.decode(b"", final=True)


def flaw_in(text: str) -> str | None:
    """Why a part of `text` could not be read, if it holds one of the marks for that."""
    return TOO_LONG if OVERLONG in text else NOT_TEXT if UNDECODABLE in text else None


def split_lines(chunks: Iterable[str]) -> Iterator[str]:
    """Each line as soon as it is whole, without its line feed. One past the limit is dropped, and `OVERLONG` given."""
    pieces: list[str] = []
    size = 0
    for chunk in chunks:
        lines = chunk.split("\n")
        size += len(lines[0].encode(errors="replace"))
        pieces.append(lines[0])
        if size > LINE_LIMIT:
            pieces = [OVERLONG]
        if len(lines) > 1:
            lines[0] = "".join(pieces)
            pieces = [lines.pop()]
            size = len(pieces[0].encode(errors="replace"))
            yield from lines
    if size:
        yield "".join(pieces)
