"""The files of a job, and the locks on them."""

import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from msgspec import Struct

from streamflow.atomic import StrPath, beside, check_replaceable, same_file
from streamflow.errors import ConflictError

SQLITE_SUFFIXES = ("-journal", "-wal", "-shm")
"""Of the files that SQLite keeps beside a journal: the first for format 2, and the others for format 1."""


class JobFiles(Struct, frozen=True):
    """`output` is None when the rows go to stdout."""

    output: Path | None
    journal: Path
    errors: Path

    @classmethod
    def of(cls, output: StrPath, journal: StrPath | None = None) -> "JobFiles":
        path = Path(output).absolute()
        check_replaceable(path)
        return cls(path, Path(journal).absolute() if journal else beside(path, ".journal"), beside(path, ".errors"))

    @property
    def partial(self) -> Path | None:
        # Beside the file that a symlink points to, since a rename cannot cross file systems.
        return self.output and beside(self.output.resolve(), ".partial")

    @property
    def locks(self) -> list[Path]:
        return [lock_of(path) for path in (self.output, self.journal) if path]

    @property
    def paths(self) -> list[Path]:
        logs = [beside(self.journal.resolve(), suffix) for suffix in (*SQLITE_SUFFIXES, ".new", ".damaged")]
        own = (self.output, self.partial, self.errors, self.journal, followers_of(self.journal.resolve()))
        return [path for path in own if path] + logs + self.locks

    def check_apart_from(self, others: Iterable[Path]) -> None:
        """Refuse if any two of the job's files and `others` are the same file."""
        paths = [*others, *self.paths]
        for place, path in enumerate(paths):
            for earlier in paths[:place]:
                if same_file(earlier, path):
                    raise ConflictError(f"{earlier} would be overwritten as the job's {path.name}; choose another name")


def followers_of(journal: Path) -> Path:
    """The file that lists the journals of the jobs that followed this one under a shared budget."""
    return beside(journal, ".budget")


def job_files(output: StrPath, journal: StrPath | None, held: ExitStack) -> JobFiles:
    """The files of the job that writes `output`. Their folders, or a temporary journal's, last as long as `held`."""
    if output != "-":
        files = JobFiles.of(output, journal)
    else:
        path = Path(journal or Path(held.enter_context(tempfile.TemporaryDirectory()), "journal")).absolute()
        files = JobFiles(None, path, beside(path, ".errors"))
    for path in filter(None, (files.output, files.journal)):
        held.enter_context(folder_for(path))
    return files


@contextmanager
def folder_for(path: Path) -> Iterator[None]:
    """Make the folders that `path` needs, and afterwards remove those of them that are still empty."""
    target = path.resolve()
    missing = [folder for folder in target.parents if not folder.exists()]
    for folder in missing:
        if re.fullmatch(r"[a-zA-Z][\w+.-]+:", folder.name):  # what `Path` makes of "s3://"
            raise ConflictError(f"{folder.name}// URLs cannot be written to; write a local file, and upload it")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConflictError(f"the folder of {path} cannot be made: {error.strerror}") from None
    if not os.access(target.parent, os.W_OK):
        raise ConflictError(f"the folder of {path} cannot be written to")
    try:
        yield
    finally:
        with suppress(OSError):
            for folder in missing:
                folder.rmdir()


def lock_of(path: Path) -> Path:
    """The lock file that guards `path`, by whatever link it is reached."""
    target = path.resolve()
    return target.with_name(f".{target.name}.lock")


@contextmanager
def locked(path: Path, patience: float = 0.5) -> Iterator[None]:
    """Hold a lock file, which the system releases if the process dies. It waits, since `inspect` may be trying it."""
    from filelock import FileLock, Timeout

    try:
        held = FileLock(path, timeout=patience).acquire()
    except Timeout:
        raise ConflictError(f"another job is writing {path.with_name(path.stem[1:])}") from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()


def is_locked(path: Path) -> bool:
    """Whether a job holds a lock file. One that was killed leaves the file behind, but not held. It writes nothing."""
    try:
        if sys.platform == "win32":
            with locked(path, patience=0):
                return False
        import fcntl

        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except (ConflictError, BlockingIOError, PermissionError):
        return True
    return False
