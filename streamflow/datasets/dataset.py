"""A job's rows, from its files once it has finished and from its journal until then, or if it wrote a table."""

import asyncio
import sqlite3
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypeVar

import msgspec
from msgspec.structs import replace

from streamflow.atomic import StrPath, atomic_write, beside, same_file
from streamflow.errors import ConfigError, ConflictError
from streamflow.flow import CancelToken
from streamflow.jobs.files import JobFiles, is_locked
from streamflow.jobs.journal.store import END, JournalReader, read_journal
from streamflow.jobs.tables.formats import TableReport, table_format
from streamflow.jobs.tables.write import Results, write_table

T = TypeVar("T")
State = Literal["running", "stopped", "finished"]


class DatasetError(ConfigError):
    """There is no such dataset or row, or a file holds something else than a dataset's rows."""

    code = "bad_dataset"


class Dataset:
    """One unchanging view of a dataset, even while its job runs. Reading it blocks, and holds one row at a time."""

    def __init__(self, path: Path, journal: StrPath | None, stack: ExitStack, token: CancelToken) -> None:
        self.path, self._stack, self._token = path, stack, token
        if only_journal := _is_journal(path):
            journal = path
        self.files = JobFiles(
            path.absolute(), Path(journal or beside(path, ".journal")).absolute(), beside(path, ".errors")
        )
        self.journal: JournalReader | None = None
        if self.files.journal.is_file():
            self.journal = stack.enter_context(read_journal(self.files.journal))
        elif journal or not path.is_file():
            raise DatasetError(f"there is no dataset or journal at {journal or path}")
        self.job = self.journal.job if self.journal else None
        self.state: State = "finished"
        if self.journal and not (self.job and self.job.finished):
            self.state = "running" if is_locked(self.files.locks[-1]) else "stopped"
        whole = self.state == "finished" and path.is_file() and not only_journal
        if whole and table_format(path):
            whole = self.journal is None
            if whole and not self._open(path).read(64).removeprefix(BOM_UTF8).startswith(b"{"):  # as 0.1.0 wrote it
                raise DatasetError(
                    f"{path} is a table, and the conversations are in its job's journal; "
                    f"put {self.files.journal.name} beside it, or name that with --journal"
                )
        self._file = self._open(path) if whole else None

    def another(self, path: Path) -> "Dataset":
        """Open a second dataset, which is cancelled and closed with this one."""
        return Dataset(path, None, self._stack, self._token)

    def rows(self, kind: type[T], start: int = 0, stop: int = END) -> Iterator[tuple[T, bytes]]:
        """Each accepted row as a `kind`, with its line. Rows outside the indexes `start` to `stop` may be skipped."""
        if self._file is not None:
            self._file.seek(0)
            return self._decoded(self._file, kind, self.path)
        assert self.journal is not None
        return self._decoded(self.journal.accepted_lines(start, stop), kind, self.files.journal)

    def errors(self, kind: type[T], start: int = 0, stop: int = END) -> Iterator[tuple[T, bytes]]:
        """The failed and rejected rows, likewise."""
        if self._file is not None and self.files.errors.is_file():
            return self._decoded(self._open(self.files.errors), kind, self.files.errors)
        return self._decoded(self.journal.error_lines(start, stop) if self.journal else (), kind, self.files.journal)

    def plain_fields(self, line: bytes, number: int) -> dict[str, Any]:
        """The keys of a row that has no messages. Only a job's metadata tells it from a line of any other file."""
        try:
            fields = msgspec.json.decode(line, type=dict[str, Any])
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise DatasetError(f"{self.path}:{number}: not a row of a dataset in UTF-8: {error}") from None
        if not (type(metadata := fields.pop("metadata", None)) is dict and "schema_version" in metadata):
            raise DatasetError(f"{self.path}:{number}: not a row of a dataset: it has no `messages`")
        return fields

    def results(self) -> Results:
        """What a table of the dataset is made of."""
        results = Results.of(self.journal) if self.journal else Results(tuple, tuple)
        return replace(
            results,
            records=lambda: (line for _, line in self.rows(msgspec.Raw)),
            errors=lambda: (line for _, line in self.errors(msgspec.Raw)),
        )

    def write_table(self, parts: list[Results], path: Path, *, exact: bool) -> TableReport:
        """Write the table of this dataset, or of it and other shards."""
        with self.write_beside(path) as file:
            try:
                return write_table(parts, file, path, exact=exact)
            except (msgspec.DecodeError, UnicodeError, RecursionError, TypeError) as error:
                raise DatasetError(f"{self.path} has a row that is not a dataset's: {error}") from None

    def write_beside(self, path: Path) -> AbstractContextManager[BinaryIO]:
        """An atomic file for something made of the dataset. If new, it is as private as the dataset is."""
        kept = [*self.files.paths, *([Path(self.job.source)] if self.job and self.job.source else [])]
        owner = path.with_suffix("") if path.suffix in (".errors", ".partial") else path
        of_any_job = _is_journal(path) or beside(owner, ".journal").exists()
        if of_any_job or any(same_file(path, own) for own in kept):
            raise ConflictError(f"{path} is one of a job's own files; choose another name")
        if not path.resolve().parent.is_dir():
            raise ConfigError(f"there is no folder {path.parent}")
        like = next(known for known in (path, self.path, self.files.journal) if known.exists())
        return atomic_write(path, like=like)

    def _open(self, path: Path) -> BinaryIO:
        try:
            return self._stack.enter_context(path.open("rb", buffering=2**18))
        except OSError as error:
            raise DatasetError(f"{path} cannot be read: {error.strerror}") from None

    def _decoded(self, lines: Iterable[bytes], kind: type[T], source: Path) -> Iterator[tuple[T, bytes]]:
        decode = msgspec.json.Decoder(kind).decode
        for number, line in enumerate(lines, 1):
            self._token.raise_if_cancelled()
            if number == 1:
                line = line.removeprefix(BOM_UTF8)
            try:
                row = decode(line)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                if line.strip():
                    raise DatasetError(f"{source}:{number}: not a row of a dataset in UTF-8: {error}") from None
            else:
                yield row, line


async def with_dataset(path: StrPath, journal: StrPath | None, work: Callable[[Dataset], T]) -> T:
    """Open a dataset, named by its file or its journal, and do `work` in a thread. Cancelling ends that first."""
    token, output = CancelToken(), Path(path)
    if output.suffix == ".errors":
        raise DatasetError(f"{output} holds a job's failed and rejected rows; name {output.with_suffix('')} instead")
    if journal is None and output.suffix in (".journal", ".partial"):
        journal, output = output.with_suffix(".journal"), output.with_suffix("")

    def run() -> T:
        with ExitStack() as stack:
            return work(Dataset(output, journal, stack, token))

    thread = asyncio.get_running_loop().run_in_executor(None, run)
    try:
        return await asyncio.shield(thread)
    finally:
        token.cancel()
        await asyncio.gather(thread, return_exceptions=True)


def _is_journal(path: Path) -> bool:
    """Whether SQLite finds a journal at `path`. Closing the file ourselves would drop a running job's locks on it."""
    if not path.is_file():
        return False
    try:
        with read_journal(path):
            return True
    except (ConflictError, sqlite3.Error):
        return False
