"""Derives OUT.partial, OUT and OUT.errors from the journal. OUT is the partial file renamed, or a table made of it."""

import asyncio
import hashlib
import os
import re
import sys
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import msgspec
from msgspec.structs import replace

from streamflow.atomic import atomic_write, beside, create, publish, sync
from streamflow.errors import ConflictError, JobStoppedError
from streamflow.flow import CancelToken
from streamflow.jobs.files import JobFiles
from streamflow.jobs.journal.schema import (
    LINE_END,
    Cells,
    JobNote,
    decode_record,
    encode_problem,
    output_line,
    split_answer,
)
from streamflow.jobs.journal.writer import Journal
from streamflow.jobs.rows import Reason
from streamflow.jobs.tables.formats import TableReport, table_format
from streamflow.llm.messages import Record, UserMessage

_BLOCK_BYTES, _BLOCK_ROWS = 2**21, 4096  # small, so that catching up never keeps a commit waiting
_CONTROLS = re.compile("[\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]")

Filter = Callable[[Record], Reason | None]
"""Sees each accepted record once, in input order, in the journal's thread. It returns why to leave it out, or None."""


def claim(files: JobFiles, note: JobNote | None, *, overwrite: bool, afresh: bool) -> list[str]:
    """Refuse files that are not this job's to replace. Returns the digest of the present output, if any. It blocks."""
    # A journal that is named after its output moves with its side files. Any other may be pointed at a new output.
    named_after = files.output is None or files.journal == beside(files.output, ".journal")
    moved = note is not None and not named_after and note.errors != str(files.errors)
    if (note is None or moved) and not overwrite:
        for path in (None if moved else files.output, files.partial, files.errors):
            if path is not None and path.exists():
                raise ConflictError(f"{path} exists and is not from this job's journal; move it, or pass --overwrite")
    elif note is not None and not (afresh or note.replaces) and files.partial is not None and files.partial.is_file():
        _check_not_behind(files.journal, files.partial, note)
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


def _check_not_behind(journal: Path, partial: Path, note: JobNote) -> None:
    """A row is committed before it is copied, so a partial file with a later row came from a newer journal."""
    with partial.open("rb") as file:
        size, tail, lines = file.seek(0, os.SEEK_END), 2**12, [b""]
        while len(lines) < 3 and tail < 4 * size + 2**13:  # until the last whole line is among them
            file.seek(max(0, size - tail))
            lines, tail = file.read().split(b"\n"), 4 * tail
    try:
        last = msgspec.json.decode(lines[-2], type=_Line).metadata
    except (IndexError, msgspec.DecodeError, UnicodeError):  # torn, and about to be made anew
        return
    if last.job_id == note.job_id and last.index >= note.committed_upto:
        raise ConflictError(
            f"{journal} is older than {partial.name}, which holds paid rows that it lacks. Bring the newest journal "
            f"here, with any {journal.name}-wal beside it, or move {partial.name} away to buy those rows again"
        )


class _Position(msgspec.Struct):
    job_id: str
    index: int


class _Line(msgspec.Struct):
    metadata: _Position


class Output:
    """Copies finished rows from the journal in input order. Rows behind a straggler wait there, not in memory."""

    def __init__(self, files: JobFiles, journal: Journal, on_left_out: Callable[[int, int], None]) -> None:
        """`on_left_out` hears how many accepted records were left out: as duplicates, and as more than the target."""
        self._files, self._journal, self._on_left_out = files, journal, on_left_out
        self._filters: list[Filter] = []
        self._followers: list[Callable[[bytes], Awaitable[None]]] = [_print] if files.output is None else []
        self._room = journal.options.target or sys.maxsize
        self._old = _signature(files.output)
        self.replaces_rows = self._old is not None and self._old[0] > 0
        self._partial: BinaryIO | None = None
        self._is_table = table_format(files.output) is not None
        self._digest = hashlib.sha256()
        self._next, self._step = journal.options.stride
        self._turn = asyncio.Lock()

    def filter(self, check: Filter) -> None:
        """Have `check` decide on the rows that the validators accepted. It decides anew in every run."""
        self._filters.append(check)
        self._journal.mark_filtered(0)

    def follow(self, read: Callable[[bytes], Awaitable[None]]) -> None:
        """Hand `read` the dataset's lines, a block at a time, as they become final. It holds up no commit."""
        self._followers.append(read)

    async def keep_copying(self) -> None:
        while True:
            await self._journal.advanced.wait()
            self._journal.advanced.clear()
            await self.catch_up()

    async def catch_up(self) -> None:
        async with self._turn:
            while self._next < self._journal.committed_upto:
                block, self._next, left_out = await self._journal.work(self._copy, self._journal.committed_upto)
                surplus = sum(problem is None for _, _, problem in left_out)
                self._on_left_out(len(left_out) - surplus, surplus)
                if self._filters:
                    self._journal.mark_filtered(self._next)
                for read in self._followers if block else ():
                    await read(block)

    async def commit(self) -> TableReport | None:
        """Make the output appear, whole. A kill at any step leaves a state that the same command finishes."""
        journal, output = self._journal, self._files.output
        await journal.commit_last_rows()
        await self.catch_up()
        if self._filters:  # the errors file lists what they left out, as far as the journal says that they came
            await journal.commit()
        await journal.work(self.write_errors)
        report = None
        if output is not None and self._is_table:
            report = await self._commit_table(output)
        elif output is not None:
            await journal.work(lambda: sync(self._open()))
            await journal.expect_output(self._digest.hexdigest())
            await journal.work(self._publish, output)
        await journal.finish()
        return report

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

    def _copy(self, stop: int) -> tuple[bytes, int, list[Cells]]:
        """Copy a block of the rows before `stop`. Returns it, the row to go on from, and the records left out."""
        store, note = self._journal.store, self._journal.note
        ending = note.shard.ending if note.shard else LINE_END
        lines: list[bytes] = []
        left_out: list[Cells] = []
        size, after = 0, self._next
        for place, result in store.ended(range(self._next, stop, self._step)[:_BLOCK_ROWS]):
            for part, record in enumerate(split_answer(result)):
                line = output_line(place, note.samples, record, ending)
                if len(lines) == self._room:
                    left_out.append((place.position, part, None))
                elif self._filters and (problem := self._objection(line)):
                    left_out.append((place.position, part, problem))
                else:
                    lines.append(line)
                size += len(line)
            after = place.position + self._step
            if size > _BLOCK_BYTES:
                break
        store.leave_out(self._next, after, left_out)
        self._room -= len(lines)
        block = b"".join(lines)
        if block and self._files.output is not None:
            if not self._is_table:
                self._digest.update(block)
            self._open().write(block)
            self._open().flush()
        return block, after, left_out

    def _objection(self, line: bytes) -> bytes | None:
        record = decode_record(line)
        for check in self._filters:
            if (reason := check(record)) is not None:
                asked = next((each.content for each in record.messages if isinstance(each, UserMessage)), None)
                return encode_problem(reason, asked, record)
        return None

    async def _commit_table(self, output: Path) -> TableReport:
        work, abandoned = self._journal.work, CancelToken()
        draft = await work(lambda: beside(output.resolve(), ".partial.tmp"))
        try:
            report, digest = await work(self._write_table, output, draft, abandoned)
            await self._journal.expect_output(digest)
            await work(self._replace, draft, output)
            await work(lambda: self.close(discard=True))
        finally:
            abandoned.cancel()
            await work(lambda: draft.unlink(missing_ok=True))
        return report

    def _write_table(self, output: Path, draft: Path, abandoned: CancelToken) -> tuple[TableReport, str]:
        from streamflow.jobs.tables.write import Results, write_table

        def records() -> Iterator[bytes]:  # the journal's, which are quicker to read from their copy
            with Path(self._open().name).open("rb", _BLOCK_BYTES) as partial:
                yield from partial

        results, exact = replace(Results.of(self._journal.store), records=records), self._journal.options.exact_cells
        with create(draft, like=output) as file:
            report = write_table([results], file, output, exact=exact, check=abandoned.raise_if_cancelled)
            sync(file)
        with draft.open("rb") as written:
            return report, hashlib.file_digest(written, "sha256").hexdigest()

    def _publish(self, output: Path) -> None:
        partial = self._open()
        self._partial = None
        partial.close()
        self._replace(Path(partial.name), output)

    def _replace(self, finished: Path, output: Path) -> None:
        if _signature(output) not in (self._old, None):
            raise ConflictError(f"{output} was changed while the job ran; move it away and run the same command again")
        publish(finished, output)


async def _print(block: bytes) -> None:
    await asyncio.to_thread(_write_to_stdout, block)  # not in the journal's thread, where it would hold up commits


def _write_to_stdout(block: bytes) -> None:
    if sys.stdout.isatty():  # JSON escapes only the C0 controls, and a terminal obeys others too
        block = _CONTROLS.sub(lambda found: f"\\u{ord(found[0]):04x}", block.decode()).encode()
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
