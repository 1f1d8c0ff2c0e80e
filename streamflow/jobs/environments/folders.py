"""Temporary folders that a killed process does not leave behind for good."""

import fcntl
import glob
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_KEPT = "kept"


@contextmanager
def claim(parent: Path, owner: str) -> Iterator[str]:
    """A prefix for `tempfile`'s folders in `parent`, which `clear_abandoned` leaves alone while this process lives.

    The claim is a locked file with the same prefix. The system drops the lock if the process dies.
    """
    descriptor, name = tempfile.mkstemp(".lock", f"streamflow-{owner}-", parent)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        os.write(descriptor, b"claimed")  # so that a file which is about to be locked is not taken for a dead process's
        yield Path(name).name.removesuffix("lock")
    finally:
        Path(name).unlink(missing_ok=True)  # while it is locked, or another job would take it for abandoned
        os.close(descriptor)


def keep(folder: Path) -> None:
    """Have `clear_abandoned` leave this folder alone for good."""
    (folder / _KEPT).touch()


def clear_abandoned(parent: Path, owner: str) -> None:
    """Remove the folders that killed processes had claimed for `owner`. It blocks."""
    for path in parent.glob(f"streamflow-{owner}-*.lock"):
        with suppress(OSError), path.open("r+b") as lock:  # it fails for a live process, and for another user's
            if path.stat().st_size:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Only names as `tempfile` makes them, and so not a copy that someone has saved beside one.
                for folder in parent.glob(f"{glob.escape(path.stem)}.????????"):
                    if not (folder / _KEPT).exists():
                        remove(folder)
                path.unlink()


def remove(folder: Path) -> None:
    """Remove a tree, and no link's target. It blocks."""
    try:
        shutil.rmtree(folder)
    except PermissionError:  # some tools, such as Go's, make their folders read-only
        for parent, names, _ in os.walk(folder):
            for inner in (Path(parent, name) for name in names):
                if not inner.is_symlink():
                    inner.chmod(stat.S_IRWXU)
        shutil.rmtree(folder)
