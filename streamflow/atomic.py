"""The one way that a file is replaced: whole or not at all. Everything here blocks."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from streamflow.errors import ConflictError

StrPath = str | os.PathLike[str]


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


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
    """A file that replaces `path`, keeping its mode or taking that of `like`, if the block succeeds."""
    check_replaceable(path)
    draft = beside(path.resolve(), f".{secrets.token_hex(4)}.tmp")
    try:
        with create(draft, like or path) as file:
            yield file
            sync(file)
        publish(draft, path)
    finally:
        draft.unlink(missing_ok=True)
