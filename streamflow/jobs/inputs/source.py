"""The bytes and text of a file or pipe, a block at a time. Everything here blocks, so it runs in a thread."""

import codecs
import gzip
import io
import json
import math
import os
import re
import select
import stat
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO, cast

from streamflow.jobs.inputs.fields import ImageFolder
from streamflow.jobs.inputs.options import LINE_LIMIT, TOO_LONG
from streamflow.jobs.rows import InputError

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

_LINE_ENDING = re.compile(r"\r\n?|\n")
_TEXT_BLOCK = re.compile(rf".{{1,{BLOCK}}}\n?", re.DOTALL)  # it never splits a CRLF
_POLL_MS = 50

codecs.register_error("streamflow.mark", lambda error: (UNDECODABLE, cast(UnicodeDecodeError, error).end))


class Source:
    """An open input. `pause` is called before each wait for more of it, and may raise to end the reading."""

    def __init__(
        self, file: IO[bytes], name: str, size: int | None, images: ImageFolder, pause: Callable[[], None]
    ) -> None:
        self.file, self.name, self.size, self.images, self.pause = file, name, size, images, pause
        self.seekable, self.repeatable, self.gzipped = size is not None, True, False
        self.read_size = BLOCK
        """How much is worth reading at one place of the file."""
        self.position = 0
        self.rows: int | None = None
        self._ahead = b""

    def expect(self, rows: int) -> None:
        """Say how many rows there are, if the format tells."""
        self.rows = rows

    def check_unchanged(self) -> None:
        """Raise if the file was written to, replaced or removed since it was opened, and that is cheap to know."""

    def finish(self) -> None:
        """Make any check that waits for the end of the reading."""

    def pause_behind(self, share: float) -> None:
        """Pause when only this `share` of what was read has been made into rows, which estimates must allow for."""
        read, self.position = self.position, math.ceil(self.position * share)
        self.pause()
        self.position = read

    def read(self, size: int) -> bytes:
        """Up to `size` bytes, as soon as there are any."""
        self._ahead = self._ahead or self._read()
        data, self._ahead = self._ahead[:size], self._ahead[size:]
        self.position += len(data)
        return data

    def blocks(self) -> Iterator[bytes]:
        """The content, unpacked if it is gzip."""
        self._ahead = self._read()
        self.gzipped = self._ahead.startswith(b"\x1f\x8b")
        read = gzip.GzipFile(fileobj=cast(IO[bytes], self), mode="rb").read1 if self.gzipped else self.read
        try:
            while block := read(BLOCK):
                yield block
                if self.gzipped or self.size is None or self.size > BLOCK:
                    self.pause()
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{self.name} is a damaged or incomplete gzip file: {error}") from None

    def _read(self) -> bytes:
        return self.file.read(BLOCK)


class LocalFile:
    """A file or a named pipe on this machine, or "-" for standard input."""

    def __init__(self, name: str) -> None:
        self._path = None if name == "-" else name
        self.name = self._path or "<stdin>"
        self.size = 0 if self._path is None else os.stat(name).st_size  # noqa: PTH116

    @contextmanager
    def open(self, pause: Callable[[], None]) -> Iterator[Source]:
        with io.FileIO(0, closefd=False) if self._path is None else io.FileIO(self._path, opener=_at_once) as file:
            yield _LocalSource(file, self.name, self._path, pause)


def _at_once(name: str, flags: int) -> int:
    """Opening a named pipe would otherwise wait for its writer, beyond the reach of cancellation."""
    return os.open(name, flags | getattr(os, "O_NONBLOCK", 0))


class _LocalSource(Source):
    # Paths are kept as text, since pathlib would take as long as the reading of a small file does.

    def __init__(self, file: io.FileIO, name: str, path: str | None, pause: Callable[[], None]) -> None:
        self._path, self._opened, self._received = path, os.fstat(file.fileno()), 0
        size = self._opened.st_size if stat.S_ISREG(self._opened.st_mode) else None
        super().__init__(file, name, size, ImageFolder(os.path.dirname(path or ""), pause), pause)  # noqa: PTH120
        self.repeatable = size is not None and path is not None

    def check_unchanged(self) -> None:
        if self.size is None:
            return
        try:
            same = _version(os.stat(self._path or self.file.fileno())) == _version(self._opened)  # noqa: PTH116
        except FileNotFoundError:
            same = False
        if not same:
            raise InputError(f"{self.name} changed while it was being read; run again once it is complete")

    def _read(self) -> bytes:
        if self.size is None:
            self.pause()
            if hasattr(select, "poll"):
                poll = select.poll()
                poll.register(self.file, select.POLLIN)
                while not poll.poll(_POLL_MS):
                    self.pause()
        elif self._received == self.size > 0:
            return b""
        data = os.read(self.file.fileno(), BLOCK)
        self._received += len(data)
        self.check_unchanged()
        return data


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class LineEndings:
    """Remembers how each line ended, so that a cell of several lines can be written back as it was."""

    def __init__(self) -> None:
        self._endings: deque[str] = deque()
        self._first = 1  # the line that the first of them ends

    def note(self, text: str) -> None:
        self._endings.extend(_LINE_ENDING.findall(text) if "\r" in text else "\n" * text.count("\n"))

    def restore(self, cells: list[str], line: int) -> list[str]:
        """The cells of the row that starts on `line`, with their own line endings. Earlier lines are forgotten."""
        self.forget(line)
        endings = iter(self._endings)
        return [re.sub("\n", lambda _: next(endings, "\n"), cell) for cell in cells]

    def forget(self, line: int) -> None:
        for _ in range(min(line - self._first, len(self._endings))):
            self._endings.popleft()
        self._first = line


class Content:
    """What a source holds, as bytes or as text, once. Its `head` and `start()` can be looked at first."""

    def __init__(self, source: Source, encoding: str | None) -> None:
        self.source, self._encoding = source, encoding
        self._blocks = source.blocks()
        self.head = next(self._blocks, b"")
        self._chunks = self._decode()
        self._ahead = ""

    def blocks(self) -> Iterator[bytes]:
        return chain([self.head], self._blocks)

    def start(self, more: int = 0) -> str:
        """The text that has arrived by the end of the first line with anything on it, and `more` characters.

        It comes without any blank lines or code fence at its top.
        """
        while more or not (len(self._ahead) >= BLOCK or _LINE_ENDING.search(self._ahead.lstrip())):
            if (chunk := next(self._chunks, None)) is None:
                break
            self._ahead = (self._ahead + chunk).removeprefix("\ufeff")
            more = max(0, more - len(chunk))
        start = _with_line_feeds(self._ahead).lstrip()
        return start[fence.end() :].lstrip() if (fence := FRAME.match(start)) else start

    def text(self, endings: LineEndings | None = None) -> Iterator[str]:
        """All of the text, with every kind of line ending made a line feed. `endings` is told what they were."""
        if not self._ahead:
            self.start()
        for chunk in chain(self._looked_at(), self._chunks):
            if endings is not None:
                endings.note(chunk)
            yield _with_line_feeds(chunk)

    def _looked_at(self) -> Iterator[str]:
        """The text that `start` took, a block at a time like the rest, so that its rows are never all held at once."""
        ahead, self._ahead = self._ahead, ""
        for block in _TEXT_BLOCK.finditer(ahead):
            if block.start():
                self.source.pause_behind(block.start() / len(ahead))
            yield block[0]

    def _decode(self) -> Iterator[str]:
        decoder = codecs.getincrementaldecoder(self._encoding or json.detect_encoding(self.head))("streamflow.mark")
        whole_endings = io.IncrementalNewlineDecoder(decoder, translate=False)  # it never splits a CRLF
        for block in self.blocks():
            yield whole_endings.decode(block)
        yield whole_endings.decode(b"", final=True)


def _with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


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
