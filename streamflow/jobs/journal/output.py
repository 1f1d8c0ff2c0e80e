"""Derives OUT.partial, OUT and OUT.errors from the journal."""

import asyncio
import hashlib
import sys
from collections.abc import Callable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import msgspec

from streamflow.atomic import atomic_write, beside, create, publish, sync
from streamflow.errors import ConflictError
from streamflow.jobs.errors import JobStoppedError
from streamflow.jobs.files import JobFiles
from streamflow.jobs.journal.schema import JobNote
from streamflow.jobs.journal.writer import Journal

_BLOCK_BYTES = 2**20  # small, so that catching up never keeps a commit waiting


def claim(files: JobFiles, note: JobNote | None, overwrite: bool) -> list[str]:
    """Refuse files that are not this job's to replace. Returns the digest of the present output, if any. It blocks."""
    # A journal that is named after its output moves with its side files. Any other may be pointed at a new output.
    named_after = files.output is None or files.journal == beside(files.output, ".journal")
    moved = note is not None and not named_after and note.errors != str(files.errors)
    if (note is None or moved) and not overwrite:
        for path in (None if moved else files.output, files.partial, files.errors):
            if path is not None and path.exists():
                raise ConflictError(f"{path} exists and is not from this job's journal; move it, or pass --overwrite")
    if files.output is None or not files.output.exists():
        return []
    with files.output.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if note is not None and not overwrite and digest not in note.outputs:
        raise ConflictError(
            f"{files.output} was edited or is not from this job. Move it away to have it rebuilt from the journal at "
            "no cost, or pass --overwrite"
        )
    return [digest]


class Output:
    """Copies finished rows from the journal in input order. Rows behind a straggler wait there, not in memory."""

    def __init__(self, files: JobFiles, journal: Journal, on_left_out: Callable[[int, int], None]) -> None:
        """`on_left_out` hears how many accepted records were left out: as duplicates, and as more than the target."""
        self._files, self._journal, self._on_left_out = files, journal, on_left_out
        self._seen: set[bytes] | None = None
        self._old = _signature(files.output)
        self.replaces_rows = self._old is not None and self._old[0] > 0
        self._partial: BinaryIO | None = None
        self._digest = hashlib.sha256()
        self._next = 0
        self._turn = asyncio.Lock()

    def drop_duplicates(self) -> None:
        """Leave out each answer that an earlier row has word for word."""
        self._seen = set()

    async def keep_copying(self) -> None:
        while True:
            await self._journal.advanced.wait()
            self._journal.advanced.clear()
            await self.catch_up()

    async def catch_up(self) -> None:
        async with self._turn:
            while self._next < self._journal.committed_upto:
                block, self._next, duplicates = await self._journal.work(self._copy, self._journal.committed_upto)
                self._on_left_out(duplicates, 0)
                if self._files.output is None:
                    # Not in the journal's thread, where a slow reader would hold up commits.
                    await asyncio.to_thread(_print, block)

    async def commit(self) -> None:
        """Make the output appear, whole. A kill at any step leaves a state that the same command finishes."""
        journal, output = self._journal, self._files.output
        await journal.shelve_unscheduled()
        await journal.commit()
        await self.catch_up()
        await journal.work(self.write_errors)
        if output is not None:
            await journal.work(lambda: sync(self._open()))
            await journal.expect_output(self._digest.hexdigest())
            await journal.work(self._publish, output)
        await journal.finish()

    def error_messages(self) -> list[str]:
        """What went wrong with each row, for a job that leaves no errors file. It blocks."""
        return [msgspec.json.decode(line)["message"] for line in self._journal.store.error_lines()]

    def write_errors(self) -> None:
        lines = self._journal.store.error_lines()
        if (first := next(lines, None)) is None:
            self._files.errors.unlink(missing_ok=True)
            return
        with atomic_write(self._files.errors, like=self._files.journal) as file:
            file.writelines(chain([first], lines))

    def close(self, *, discard: bool = False) -> None:
        """Close an uncommitted partial file, removing it if it is empty or if its space is needed."""
        partial, self._partial = self._partial, None
        if partial is not None:
            empty = not partial.tell()
            with suppress(OSError):  # it is made anew from the journal
                partial.close()
            if discard or empty:
                Path(partial.name).unlink(missing_ok=True)

    def _open(self) -> BinaryIO:
        if self._partial is None:
            assert self._files.partial is not None
            self._partial = create(self._files.partial, like=self._files.output)
        return self._partial

    def _copy(self, stop: int) -> tuple[bytes, int, int]:
        block, stop, duplicates = self._journal.store.next_lines(
            self._next, stop, _BLOCK_BYTES, self._seen, self._journal.line_end
        )
        if self._files.output is not None:
            self._digest.update(block)
            self._open().write(block)
            self._open().flush()
        return block, stop, duplicates

    def _publish(self, output: Path) -> None:
        if _signature(output) not in (self._old, None):
            raise ConflictError(f"{output} was changed while the job ran; move it away and run the same command again")
        partial = self._open()
        self._partial = None
        partial.close()
        publish(Path(partial.name), output)


def _print(block: bytes) -> None:
    try:
        sys.stdout.buffer.write(block)
        sys.stdout.buffer.flush()
    except OSError as error:
        raise JobStoppedError(f"stdout cannot be written: {error.strerror}", code="stdout") from None


def _signature(path: Path | None) -> tuple[int, int] | None:
    if path is None or not path.exists():
        return None
    found = path.stat()
    return found.st_size, found.st_mtime_ns
