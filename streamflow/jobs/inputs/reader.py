"""The first stage of a job: its prompts, in order, from a file, a pipe or an iterable."""

import asyncio
import io
import os
from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping, Sized
from contextlib import aclosing
from itertools import islice
from pathlib import Path
from typing import Any

from streamflow.errors import ConfigError
from streamflow.flow import Flow
from streamflow.jobs.inputs.handover import Handover
from streamflow.jobs.inputs.options import InputOptions
from streamflow.jobs.inputs.rows import UNUSABLE, PromptMaker
from streamflow.jobs.prompt import InputError, Prompt

PromptSource = str | os.PathLike[str] | Iterable[Any] | AsyncIterable[Any]

_UNUSABLE_ROWS = 100


class PromptReader:
    """Prompts in input order. Each `async for` reads the source anew; a pipe or an iterator can be read once.

    A file is read in a thread, at most two blocks ahead, and a line that has arrived is never held back. A bad row
    is a prompt with an `error`; trouble with the whole input raises `InputError`. Cancelling or closing the
    iterator closes the file, or the iterable's iterator, before it returns.
    """

    path: Path | None
    """The file, unless the source is standard input or an iterable."""

    total: int | None
    """The number of rows if known, else a running estimate from the bytes read, else None."""

    def __init__(self, source: PromptSource, options: InputOptions) -> None:
        self.path = self.total = None
        self._limit = options.limit
        self._values: Iterable[Any] | AsyncIterable[Any] | None = None
        self._spent = False
        if isinstance(source, str) and source == "-":
            self._maker = PromptMaker(options, "<stdin>")
        elif isinstance(source, str | os.PathLike):
            self.path = Path(source)
            self._maker = PromptMaker(options, os.fspath(source), self.path.parent)
        else:
            self._values = _checked(source)
            self._maker = PromptMaker(options, "<prompts>")
            if isinstance(source, Sized):
                self._expect(len(source))

    def __aiter__(self) -> AsyncGenerator[Prompt, None]:
        if self._spent:
            raise InputError(f"{self._maker.source} has been read already, and cannot be read again")
        self._spent = isinstance(self._values, Iterator | AsyncIterator)
        return self._from_file() if self._values is None else self._from_values(self._values)

    def _expect(self, rows: int) -> None:
        self.total = min(rows, self._limit or rows)

    async def _from_file(self) -> AsyncGenerator[Prompt, None]:
        handover = Handover[Prompt]()
        async with aclosing(handover.batches(lambda: self._read_file(handover))) as batches:
            async for batch in batches:
                for prompt in batch:
                    yield prompt

    def _read_file(self, handover: Handover[Prompt]) -> None:
        from streamflow.jobs.inputs.formats import read_source
        from streamflow.jobs.inputs.source import Source, open_input

        name, opening, keep, count = self._maker.source, _Opening(), handover.items.append, 0

        def pause() -> None:
            if source.rows is not None:
                self._expect(source.rows)
            elif source.size and count:
                self._expect(max(count, round(count * source.size / source.position)))
            # A file that may yet be refused gives no rows first. A pipe's rows cannot wait.
            if opening.passed or source.size is None or not handover.items:
                handover.flush()

        self._maker.images.before_reading = pause  # a block of short lines may name gigabytes of images
        try:
            with open_input(self.path) as file:
                source = Source(file, name, self.path, pause)
                self._spent = source.size is None or self.path is None
                for prompt in islice(read_source(source, self._maker), self._limit):
                    count += 1
                    keep(prompt)
                    if not opening.passed:
                        opening.see(prompt)
        except OSError as error:
            raise InputError(f"{name} cannot be read: {error.strerror or error}") from None
        opening.end()
        self.total = count

    async def _from_values(self, values: Iterable[Any] | AsyncIterable[Any]) -> AsyncGenerator[Prompt, None]:
        opening, count, make = _Opening(), 0, self._maker.from_python
        async with Flow(values).open() as opened:
            async for value in opened:
                count += 1
                if type(value) is dict and value.get(self._maker.image_field) is not None:
                    prompt = await asyncio.to_thread(make, value, count)
                else:
                    prompt = make(value, count)
                if not opening.passed:
                    opening.see(prompt)
                yield prompt
                if count == self._limit:
                    break
        opening.end()
        self.total = count


def read_prompts(source: PromptSource, options: InputOptions = InputOptions()) -> PromptReader:  # noqa: B008
    """Read a file, `"-"` for standard input, or any iterable or async iterable of strings, dicts or `Prompt`s."""
    return PromptReader(source, options)


class _Opening:
    """Refuses an input that starts with nothing but rows of the wrong kind: the fault is then not theirs."""

    def __init__(self) -> None:
        self.passed = False
        self._errors: list[InputError] = []

    def see(self, prompt: Prompt) -> None:
        if prompt.error is None or prompt.error.code != UNUSABLE:
            self.passed = True
            return
        self._errors.append(prompt.error)
        if len(self._errors) == _UNUSABLE_ROWS:
            self.end()

    def end(self) -> None:
        if self._errors and not self.passed:
            raise InputError(str(self._errors[0]))


def _checked(source: Any) -> Any:
    """Refuse what can be iterated, but not as prompts."""
    if hasattr(source, "columns"):
        raise ConfigError("iterating a data frame gives no rows; pass its records, as in frame.to_dict('records')")
    if isinstance(source, Mapping | bytes | io.IOBase) or not isinstance(source, Iterable | AsyncIterable):
        raise ConfigError(f"prompts must be a path or an iterable of prompts, not {type(source).__name__}")
    return source
