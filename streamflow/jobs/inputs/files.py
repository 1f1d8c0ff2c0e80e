"""Finding an input's files: those that are named, those that a glob matches and those in a folder. It blocks."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from streamflow.atomic import StrPath
from streamflow.jobs.inputs.opening import listed
from streamflow.jobs.inputs.options import Format, format_of
from streamflow.jobs.inputs.source import LocalFile, Source
from streamflow.jobs.prompt import InputError

_URL = re.compile(r"[a-zA-Z][\w+.-]+(://|::.*://)")
_WILDCARD = re.compile(r"[*?[]")
# Hidden files, the markers of Spark and macOS, and Excel's locks.
_HIDDEN = (".", "_", "~$")
_SIDE_FILES = (".journal", ".journal-wal", ".journal-shm", ".journal-journal", ".partial", ".errors")


class InputFiles:
    """Several files, globs, folders or URLs as one input, which are read in the order given."""

    def __init__(self, *names: StrPath) -> None:
        self.names = [os.fspath(name) for name in names]

    @property
    def paths(self) -> list[Path]:
        """The names that are on this machine."""
        return [Path(name) for name in self.names if name != "-" and not _URL.match(name)]


class InputFile(Protocol):
    """One file, not yet open. `size` is in bytes, or 0 if that is not known."""

    name: str
    size: int

    def open(self, pause: Callable[[], None]) -> AbstractContextManager[Source]: ...


def find_files(files: InputFiles, wanted: Format | None, output: Path | None) -> list[InputFile]:
    """Each file once. A glob or a folder gives its files sorted by name, without the job's own `output`."""
    found: dict[str, InputFile] = {}
    for name in files.names:
        for key, file in _remote(name, wanted) if _URL.match(name) else _local(name, wanted, output):
            found.setdefault(key, file)
    return list(found.values())


def _local(name: str, wanted: Format | None, output: Path | None) -> Iterable[tuple[str, InputFile]]:
    path = Path(name)
    if name != "-" and path.is_dir():
        matched, is_folder = list(_walk(name, set())), True
    elif _WILDCARD.search(name) and not path.exists():
        matches = glob.iglob(os.path.expanduser(name), recursive=True)  # noqa: PTH111, PTH207
        matched, is_folder = list(filter(os.path.isfile, matches)), False
    else:
        return [(os.path.normpath(name), LocalFile(name))]
    if output is not None:
        matched = [each for each in matched if not (each.endswith(output.name) and Path(each).resolve() == output)]
    return [(os.path.normpath(each), LocalFile(each)) for each in _chosen(name, matched, is_folder, wanted)]


def _walk(folder: str, seen: set[str]) -> Iterator[str]:
    """A folder to which a link also leads, such as `latest`, is read once."""
    if (real := os.path.realpath(folder)) not in seen:
        seen.add(real)
        for entry in sorted(os.scandir(folder), key=lambda each: (each.is_symlink(), each.name)):
            if not entry.name.startswith(_HIDDEN):
                yield from _walk(entry.path, seen) if entry.is_dir() else [entry.path]


def _remote(url: str, wanted: Format | None) -> Iterable[tuple[str, InputFile]]:
    from streamflow.jobs.inputs.remote import Remote

    remote = Remote(url)
    if remote.may_match and (_WILDCARD.search(remote.path) or remote.is_folder()):
        is_folder = not _WILDCARD.search(remote.path)
        sizes = remote.list(is_folder)
        shown = [each for each in sizes if not (is_folder and _is_hidden(each.removeprefix(remote.path)))]
        files = [remote.file(each, sizes[each]) for each in _chosen(remote.name, shown, is_folder, wanted)]
        return [(file.name, file) for file in files]
    return [(url, remote.file(remote.path, 0))]


def _is_hidden(path: str) -> bool:
    return any(part.startswith(_HIDDEN) for part in path.split("/"))


def _chosen(name: str, matched: list[str], is_folder: bool, wanted: Format | None) -> list[str]:
    """Of a folder's files, those of its one format. A README or a licence is no input."""
    matched = sorted(each for each in matched if not (each.endswith(_SIDE_FILES) or "/~$" in f"/{each}"))
    if is_folder:
        formats = {each: format_of(each) for each in matched}
        present = sorted(set(filter(None, formats.values())))
        if wanted is None and len(present) > 1:
            raise InputError(f"{name} has files of several formats ({listed(present)}); choose with --format or a glob")
        matched = [each for each in matched if formats[each] in ([wanted] if wanted else present)]
    if not matched:
        what = f"holds no file that is named as {wanted or 'a known format'}" if is_folder else "matches no file"
        raise InputError(f"{name} {what}")
    return matched
