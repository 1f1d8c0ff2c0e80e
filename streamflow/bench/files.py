"""A benchmark's files. They are opened before the first request, and replace older ones only whole."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from contextlib import ExitStack, asynccontextmanager
from itertools import combinations
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec.structs import asdict

from streamflow.atomic import atomic_write, same_file
from streamflow.bench.options import FileOptions
from streamflow.bench.page import render
from streamflow.bench.report import Report
from streamflow.bench.tally import Tally
from streamflow.bench.timing import Sample
from streamflow.errors import ConfigError, ConflictError

_BLOCK = 1 << 18
_MARK = b"send_delay_ms"  # near the end of every kind of file: among the formulas, or on the last line


class Files:
    """`opened` is by the option's name. Samples are written a block at a time, off the loop."""

    def __init__(self, opened: dict[str, BinaryIO]) -> None:
        self._opened = opened
        self._lines = bytearray()
        self._encode = msgspec.json.Encoder().encode

    async def log(self, sample: Sample) -> None:
        self._lines += self._encode(sample) + b"\n"
        if len(self._lines) >= _BLOCK:
            block, self._lines = self._lines, bytearray()
            await asyncio.to_thread(self._opened["jsonl"].write, block)

    def finish(self, report: Report, tallies: list[Tally]) -> None:
        """Write the rest. `tallies` are in the order of the report's runs. It blocks."""
        if file := self._opened.get("jsonl"):
            file.write(self._lines)
        if file := self._opened.get("json"):
            file.write(msgspec.json.format(self._encode(report)) + b"\n")
        if file := self._opened.get("html"):
            file.write(render(report, tallies).encode(errors="replace"))


@asynccontextmanager
async def open_files(options: FileOptions, inputs: Iterable[Path]) -> AsyncIterator[Files]:
    paths = {kind: Path(name) for kind, name in asdict(options).items() if name}
    for one, other in combinations([*inputs, *paths.values()], 2):
        if same_file(one, other):
            raise ConflictError(f"{other} is named twice, and would be overwritten; choose another name")
    with ExitStack() as stack:
        opened = {}
        for kind, path in paths.items():
            try:
                _check_ours(path)
                opened[kind] = stack.enter_context(atomic_write(path))
            except OSError as error:
                raise ConfigError(f"{path} cannot be written: {error.strerror}") from None
        yield Files(opened)
        await asyncio.to_thread(stack.pop_all().close)


def _check_ours(path: Path) -> None:
    """`--jsonl` is easily taken for the input's flag."""
    if path.is_file() and (size := path.stat().st_size):
        with path.open("rb") as file:
            file.seek(max(size - _BLOCK, 0))
            if _MARK not in file.read():
                raise ConflictError(f"{path} exists and is not from a benchmark; move it, or choose another name")
