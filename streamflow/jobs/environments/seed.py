"""Copies the folder that a workspace starts from."""

# With a `Path` for each file, a copy would take half as long again.
# ruff: noqa: PTH101, PTH102, PTH211

import os
import shutil
import stat
from collections.abc import Container
from pathlib import Path
from threading import Event


def copy_seed(seed: Path, workspace: Path, left_out: Container[str], cancelled: Event) -> None:
    """Fill `workspace` with a writable copy of `seed`, or until it is `cancelled`. It blocks.

    Links stay links. Sockets, pipes, devices and the paths in `left_out` are not copied.
    """
    pending = [(str(seed), str(workspace))]
    while pending:
        source, target = pending.pop()
        for entry in list(os.scandir(source)):
            if cancelled.is_set():
                return
            if entry.path in left_out:
                continue
            copy = f"{target}/{entry.name}"
            if entry.is_symlink():
                os.symlink(_target_of(Path(entry), seed), copy)
            elif entry.is_dir():
                os.mkdir(copy)
                pending.append((entry.path, copy))
            elif entry.is_file():
                original = entry.stat()
                shutil.copyfile(entry, copy)
                os.chmod(copy, original.st_mode | stat.S_IWUSR)
                os.utime(copy, ns=(original.st_atime_ns, original.st_mtime_ns))  # build tools go by these


def _target_of(link: Path, seed: Path) -> Path:
    """Where the copy of `link` should point.

    A link that goes out of the seed and comes back in is made relative, or a run could change the original through it.
    """
    target = link.readlink()
    goes_out = target.is_absolute() or os.path.normpath(link.parent.relative_to(seed) / target).startswith("../")
    if goes_out and (real := Path(os.path.realpath(link))).is_relative_to(seed):
        return Path(os.path.relpath(real, link.parent))
    return target
