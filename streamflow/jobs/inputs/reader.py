"""The first stage of a job: its prompts, in order, from files, a pipe, a data frame or an iterable."""

import asyncio
import glob
import io
import os
import re
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
    Sized,
)
from contextlib import AbstractContextManager, aclosing, closing
from copy import copy
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from streamflow.atomic import StrPath
from streamflow.errors import ConfigError
from streamflow.flow import Flow
from streamflow.flow.threads import ThreadBatches
from streamflow.jobs.inputs.fields import is_instance
from streamflow.jobs.inputs.opening import OPENING_ROWS, Columns, listed
from streamflow.jobs.inputs.options import Format, InputOptions, format_of
from streamflow.jobs.inputs.rows import PromptMaker
from streamflow.jobs.inputs.source import BLOCK, LocalFile, Source
from streamflow.jobs.rows import InputError, Prompt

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


@runtime_checkable
class ArrowStream(Protocol):
    """A polars frame, an Arrow table, or anything else with Arrow's stream interface."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


PromptSource = StrPath | InputFiles | ArrowStream | Iterable[Any] | AsyncIterable[Any] | Flow[Any]

_Prompts = Generator[Prompt, None, None]


class PromptReader:
    """Prompts in input order. Each `async for` reads the source anew; a pipe or an iterator can be read once.

    Files and frames are read in a thread, at most two blocks ahead, and a line that has arrived is never held back. A
    bad row is a prompt with an `error`; trouble with the whole input raises `InputError`. Cancelling or closing the
    iterator closes the file, or the iterable's iterator, before it returns.
    """

    path: Path | None
    """The file or folder, if the source is one on this machine."""

    paths: list[Path]
    """All of the files and folders on this machine that the source names."""

    total: int | None
    """The number of rows if known, else a running estimate from the bytes read, else None."""

    def __init__(
        self, source: PromptSource, options: InputOptions, needs_prompt: bool, keep_cells: bool, output: StrPath | None
    ) -> None:
        self._source = source = _checked(source)
        self._limit, self._output = options.limit, output
        self.total, self.paths, self._spent = None, [], False
        if isinstance(source, InputFiles):
            self.paths = source.paths
        elif isinstance(source, Sized):
            self._expect(len(source))
        self.path = self.paths[0] if len(self.paths) == 1 else None
        self._new_maker = partial(PromptMaker, options, "<prompts>", needs_prompt, keep_cells)
        self._maker = self._new_maker()
        self._files = 1

    def __aiter__(self) -> AsyncGenerator[Prompt, None]:
        if self._spent:
            raise InputError(f"{self._maker.source} has been read already, and cannot be read again")
        source, self._maker = self._source, self._new_maker()
        self._spent = isinstance(source, Iterator | AsyncIterator)
        if isinstance(source, InputFiles):
            return self._in_thread(self._read_files)
        return self._in_thread(self._read_frame) if _is_frame(source) else self._from_values(source)

    @property
    def columns(self) -> Columns:
        """The columns of the rows that have been read so far."""
        return self._maker.columns

    async def count(self) -> int | None:
        """The exact number of rows, from a second reading. Ask once a prompt has come; a pipe's number is None."""
        if isinstance(self._source, Sized) or self._spent:
            return self.total if isinstance(self._source, Sized) else None
        rows = 0
        async with aclosing(aiter(copy(self))) as prompts:
            async for _ in prompts:
                rows += 1
        return rows

    def describe(self) -> str:
        """A line that says which columns are used. Call it once a prompt has come."""
        files = f"{self._files:,} files" if self._files > 1 else self._maker.source
        return f"Reading {files}: {self._maker.describe()}"

    def _expect(self, rows: int) -> None:
        self.total = min(rows, self._limit or rows)

    async def _in_thread(self, read: Callable[["_Handover"], _Prompts]) -> AsyncGenerator[Prompt, None]:
        batches, maker = ThreadBatches[Prompt](), self._maker

        def produce() -> None:
            handover = _Handover(batches, maker)
            with closing(read(handover)) as prompts:
                handover.take(islice(prompts, self._limit))
            self.total = handover.count

        async with aclosing(batches.batches(produce)) as opened:
            async for batch in opened:
                for prompt in batch:
                    yield prompt

    def _read_frame(self, handover: "_Handover") -> _Prompts:
        from streamflow.jobs.inputs.arrow_rows import read_frame

        yield from read_frame(self._source, self._maker, handover.flush)

    def _read_files(self, handover: "_Handover") -> _Prompts:
        from streamflow.jobs.inputs.formats import read_source

        maker, name = self._maker, self._source.names[0]
        source: Source
        before = before_rows = flushed = 0  # bytes and rows of the earlier files, and `before` at the last handover

        def pause() -> None:
            if source.rows is not None:
                self._expect(round((before_rows + source.rows) * max(size / max(before + file.size, 1), 1)))
            elif source.size and (rows := handover.count):
                self._expect(max(rows, round(rows * max(size, source.size) / (before + source.position))))
            handover.flush(waiting=source.size is None)

        try:
            files = find_files(
                self._source, maker.options.format, Path(self._output).resolve() if self._output else None
            )
            size, self._files = sum(file.size for file in files), len(files)
            for file in files:
                name = file.name
                with file.open(pause) as source:
                    self._spent |= not source.repeatable
                    maker.begin(name, source.images)
                    yield from read_source(source, maker)
                    source.finish()
                    if before + file.size - flushed > BLOCK and len(files) > 1:  # small files travel together
                        flushed = before + file.size
                        pause()
                before, before_rows = before + file.size, handover.count
        except OSError as error:
            raise InputError(f"{error.filename or name} cannot be read: {error.strerror or error}") from None

    async def _from_values(self, values: Iterable[Any] | AsyncIterable[Any]) -> AsyncGenerator[Prompt, None]:
        maker, count, held = self._maker, 0, []
        make, opening = maker.from_python, maker.opening
        to_hold = OPENING_ROWS if isinstance(values, Sequence) else 0  # any other iterable may be slow to give more
        async with Flow(values).open() as opened:
            async for value in opened:
                count += 1
                if has_images := type(value) is dict and value.get(maker.image_field) is not None:
                    prompt = await asyncio.to_thread(make, value, count)
                else:
                    prompt = make(value, count)
                if not opening.passed:
                    opening.see(prompt)
                held.append(prompt)
                if count >= to_hold or has_images:
                    opening.release()
                    for prompt in held:
                        yield prompt
                    held.clear()
                if count == self._limit:
                    break
        opening.end()
        for prompt in held:
            yield prompt
        self.total = count


class _Handover:
    """Passes prompts from the reader's thread to the event loop, once their opening allows it."""

    def __init__(self, batches: ThreadBatches[Prompt], maker: PromptMaker) -> None:
        self._batches, self._opening = batches, maker.opening
        self._flushed = 0

    @property
    def count(self) -> int:
        return self._flushed + len(self._batches.items)

    def take(self, prompts: Iterator[Prompt]) -> None:
        keep = self._batches.items.append
        for prompt in prompts:
            keep(prompt)
            if not self._opening.passed:
                self._opening.see(prompt)
        self._opening.end()

    def flush(self, waiting: bool = False) -> None:
        """An input that may yet be refused gives no rows first, unless the reader is `waiting` for a pipe."""
        if self._batches.items:
            if not (self._opening.passed or waiting):
                return
            self._opening.release()
        self._flushed = self.count
        self._batches.flush()


def read_prompts(
    source: PromptSource,
    options: InputOptions = InputOptions(),  # noqa: B008
    *,
    needs_prompt: bool = True,
    keep_cells: bool = False,
    output: StrPath | None = None,
) -> PromptReader:
    """Read a file, glob, folder or URL, several of them, `"-"` for standard input, a data frame, or any iterable or
    async iterable of strings, dicts or `Prompt`s.

    Without `needs_prompt`, a row with no prompt column is a `Prompt` with no turns, and its columns as `metadata`.
    `keep_cells` fills in each prompt's `cells`, for a table output. A folder or a glob leaves out the file `output`.
    """
    return PromptReader(source, options, needs_prompt, keep_cells, output)


def _is_frame(source: Any) -> bool:
    if is_instance(source, "datasets", "Dataset"):
        return bool(source.format["type"] != "custom")  # a transform gives its rows only to iteration
    is_column = is_instance(source, "pandas", "Series") or is_instance(source, "polars", "Series")
    return is_instance(source, "pandas", "DataFrame") or (isinstance(source, ArrowStream) and not is_column)


def _checked(source: Any) -> Any:
    """The source, with any files as `InputFiles`. It refuses what can be iterated, but not as prompts."""
    if isinstance(source, str | os.PathLike):
        return InputFiles(source)
    if isinstance(source, list | tuple) and source:
        if all(isinstance(each, os.PathLike) for each in source):
            return InputFiles(*source)
        if all(type(each) is str and format_of(each) for each in source) and os.path.isfile(source[0]):  # noqa: PTH113
            raise ConfigError(
                "a list of strings is a list of prompts, but these name files: to read the files, pass "
                "InputFiles(*names), and to ask about their names, pass dicts such as {'prompt': name}"
            )
    if isinstance(source, InputFiles) and not source.names:
        raise ConfigError("name at least one file of prompts")
    if is_instance(source, "datasets", "DatasetDict"):
        raise ConfigError(f"choose one of the dataset's splits ({listed(map(str, source))}), as in dataset['train']")
    if is_instance(source, "polars", "LazyFrame"):
        raise ConfigError("a lazy frame has no rows yet; pass frame.collect()")
    if isinstance(source, InputFiles) or _is_frame(source):
        return source
    if isinstance(source, Mapping | bytes | io.IOBase) or not isinstance(source, Iterable | AsyncIterable):
        raise ConfigError(f"prompts must be a path or an iterable of prompts, not {type(source).__name__}")
    return source
