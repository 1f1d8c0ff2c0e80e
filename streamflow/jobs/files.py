"""The files of a job, and the one way that a file is replaced: whole or not at all."""

import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct

from streamflow.jobs.errors import ConflictError

StrPath = str | os.PathLike[str]


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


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
        guarded = [path.resolve() for path in (self.output, self.journal) if path]
        return [path.with_name(f".{path.name}.lock") for path in guarded]

    def check_apart_from(self, others: Iterable[Path]) -> None:
        """Refuse if any two of the job's files and `others` are the same file."""
        logs = [beside(self.journal, suffix) for suffix in ("-wal", "-shm")]
        paths = [path for path in (*others, self.output, self.partial, self.errors, self.journal) if path]
        paths += logs + self.locks
        for place, path in enumerate(paths):
            for earlier in paths[:place]:
                if same_file(earlier, path):
                    raise ConflictError(f"{earlier} would be overwritten as the job's {path.name}; choose another name")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Hold a lock file, which the system releases if the process dies."""
    from filelock import FileLock, Timeout

    try:
        held = FileLock(path, timeout=0).acquire()
    except Timeout:
        raise ConflictError(f"another job is writing {path.with_name(path.stem[1:])}") from None
    with held:
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()


def same_file(one: Path, other: Path) -> bool:
    return one.resolve() == other.resolve() or (one.exists() and other.exists() and one.samefile(other))


def check_replaceable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise ConflictError(f"{path} is not a regular file, so it cannot be replaced")


def create(path: Path, like: Path | None) -> BinaryIO:
    """Open a new file in place of any at `path`, with the mode of `like` if that exists."""
    path.unlink(missing_ok=True)
    file = path.open("xb")
    if like is not None:
        with suppress(FileNotFoundError):
            path.chmod(stat.S_IMODE(like.stat().st_mode))
    return file


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def publish(finished: Path, path: Path) -> None:
    """Durably put a synced file in the place of `path`, keeping any symlink to it."""
    target = path.resolve()
    finished.replace(target)
    if os.name == "posix":
        folder = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def atomic_write(path: Path, like: Path | None = None) -> Iterator[BinaryIO]:
    """A file that replaces `path`, keeping its mode or taking that of `like`, if the block succeeds. It blocks."""
    check_replaceable(path)
    draft = beside(path.resolve(), f".{secrets.token_hex(4)}.tmp")
    try:
        with create(draft, like or path) as file:
            yield file
            sync(file)
        publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)
