"""Writing a dataset in a trainer's format: streamed, and whole or not at all."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import groupby, takewhile
from operator import attrgetter
from pathlib import Path
from statistics import mean
from typing import Any, BinaryIO, Unpack

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from streamflow.atomic import StrPath
from streamflow.datasets.dataset import Dataset, DatasetError, State, with_dataset
from streamflow.datasets.formats import Converter, Json, Layout, Row, WiderLayoutError
from streamflow.datasets.options import ExportOptions
from streamflow.jobs.inputs.opening import listed
from streamflow.jobs.tables.formats import TableReport
from streamflow.keywords import ExportKeywords
from streamflow.llm.messages import AssistantMessage, Message
from streamflow.llm.repairs import is_complaint

# Hugging Face `datasets` fixes the types of a JSON file's columns by this much of it.
_SCHEMA_BYTES = 10 * 2**20 - 2**16
_TOOL_SETS = 3
_MESSAGE_COLUMNS = ("messages", "prompt", "chosen", "rejected", "completion")
_NO_PAIRS = "; a pair needs --samples 2 or more, with validators that reject some of them, or a --score"

_encode = msgspec.json.Encoder().encode

_SHOWN_KEYS = 20
_merit = attrgetter("score", "accepted")


class ExportResult(Struct, frozen=True):
    """`left_out` counts each kind of thing that the file lacks. `moved` rows stand first, out of their order."""

    path: Path
    state: State
    rows: int
    left_out: dict[str, int]
    moved: int = 0
    table_report: TableReport | None = None


async def export_dataset(dataset: StrPath, output: StrPath, **options: Unpack[ExportKeywords]) -> ExportResult:
    """Write the accepted rows of a running, stopped or finished job, in order. `options` are `ExportOptions`.

    Preference formats and tables have the rejected rows too. If it fails or is cancelled, any earlier `output` is left
    as it was.
    """
    parsed = ExportOptions.parse({"output": output, **options})
    return await with_dataset(dataset, parsed.journal, lambda opened: _export(opened, parsed))


def _export(dataset: Dataset, options: ExportOptions) -> ExportResult:
    path = Path(options.output).absolute()
    rows = _Rows(dataset, options)
    if options.format == "table":
        results = dataset.results()
        if options.best:
            results = replace(results, records=rows.best_lines, errors=tuple)
        report = dataset.write_table([results], path, exact=options.exact_cells)
        return ExportResult(path, dataset.state, report.rows, dict(+rows.left_out), table_report=report)
    moved = 0
    with dataset.write_beside(path) as file:
        if options.format == "parquet":
            from streamflow.datasets.parquet import write_parquet

            count = write_parquet(map(_encode, rows), file)
        else:
            count, moved = _write_lines(rows, file)
            rows.left_out["metadata"] = count
        left_out = dict(+rows.left_out)
        if not count:
            reasons = "".join(f"; left out: {what} ({n:,})" for what, n in left_out.items())
            raise DatasetError(f"{dataset.path} has no rows to export{reasons}{_NO_PAIRS * (options.format == 'dpo')}")
    return ExportResult(path, dataset.state, count, left_out, moved)


class _Rows:
    """The rows of an export. Each reading starts them, and `left_out`, anew."""

    def __init__(self, dataset: Dataset, options: ExportOptions) -> None:
        self.left_out = Counter[str]()
        self._dataset, self._options, self._layout = dataset, options, Layout.PLAIN
        self._ranking = Ranking(dataset, options, self.left_out)

    def widen(self, layout: Layout) -> None:
        self._layout = layout

    def best_lines(self) -> Iterator[bytes]:
        self.left_out.clear()
        return (row.line for row in self._ranking.best())

    def __iter__(self) -> Iterator[Json]:
        self.left_out.clear()
        convert = Converter(self._options, self._layout, self.left_out)
        ranked = self._options.best or self._options.format in ("dpo", "kto")
        return filter(None, self._ranked(convert) if ranked else self._all(convert))

    def _all(self, convert: Converter) -> Iterator[Json | None]:
        dataset = self._dataset
        for number, (row, line) in enumerate(dataset.rows(Row), 1):
            try:
                if row.messages is None:
                    yield convert.plain(dataset.plain_fields(line, number), row.metadata)
                else:
                    yield convert.conversation(row.messages, row.metadata)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise DatasetError(f"{dataset.path}:{number}: the metadata is not a dataset's: {error}") from None

    def _ranked(self, convert: Converter) -> Iterator[Json | None]:
        ranking, kind = self._ranking, self._options.format
        chosen: Iterable[tuple[Candidate, Candidate | bool | None]]
        if kind in ("dpo", "kto"):
            chosen = ranking.pairs() if kind == "dpo" else ranking.labelled()
        else:
            chosen = ((row, None) for row in ranking.best())
        for row, other in chosen:
            metadata = Raw(_encode(row.metadata))
            try:
                if row.fields:
                    yield convert.plain(row.fields, metadata)
                elif isinstance(other, Candidate):
                    yield convert.pair(row.messages, other.messages, metadata)
                elif other is not None:
                    yield convert.labelled(row.messages, other, metadata)
                else:
                    yield convert.conversation(row.messages, metadata)
            except msgspec.DecodeError as error:
                raise DatasetError(f"{self._dataset.path} has metadata that is not a dataset's: {error}") from None


def _write_lines(rows: _Rows, file: BinaryIO) -> tuple[int, int]:
    """Write JSON Lines that `datasets` can load. Returns the number of rows, and how many moved to the top."""
    while True:
        late = _LateTypes()
        try:
            count = late.write(rows, file)
        except WiderLayoutError as wider:
            rows.widen(wider.layout)
            file.seek(0)
            file.truncate()
        else:
            break
    if late.columns or late.tools or late.moved:
        file.seek(0)
        file.truncate()
        file.writelines(_encode(row) + b"\n" for row in late.with_open_types(rows))
    return count, len(late.moved)


class _LateTypes:
    """Finds what first turns up too far into a file for `datasets`, which would then refuse to load it."""

    def __init__(self) -> None:
        self.columns: set[str] = set()
        """Those in which a kind of message comes late: one with new keys, or with another type of content."""
        self.tools = False
        """Whether the `tools` column, or a new form of it, comes late."""
        self.moved: dict[int, Json] = {}
        self._shapes: set[object] = set()
        self._tool_sets: list[object] = []
        self._has_images = False

    def write(self, rows: Iterable[Json], file: BinaryIO) -> int:
        """Write `rows` as they are, and return their number."""
        size = count = 0
        for count, row in enumerate(rows, 1):
            late = size > _SCHEMA_BYTES
            for column, turns in row.items():
                for turn in turns if column in _MESSAGE_COLUMNS and type(turns) is list else ():
                    if type(turn) is not dict or len(turn) != 2 or type(turn.get("content")) is not str:
                        self._see_message(column, turn, late)
            if "tools" in row and len(self._tool_sets) < _TOOL_SETS:
                self._see_tools(count, row, late)
            if not self._has_images and row.get("images"):
                self._has_images = True
                if late:  # empty lists tell no type
                    self.moved[count] = row
            size += file.write(_encode(row) + b"\n")
        return count

    def _see_message(self, column: str, turn: object, late: bool) -> None:
        shape = (column, *turn, type(turn.get("content"))) if type(turn) is dict else column
        if shape not in self._shapes:
            self._shapes.add(shape)
            if late:
                self.columns.add(column)

    def _see_tools(self, number: int, row: Json, late: bool) -> None:
        if (tools := row["tools"]) in self._tool_sets:
            return
        if late and type(tools) is not str:  # nothing valid can stand for a list of tools but that list
            self.moved[number] = row
        elif late and not self._tool_sets:
            self.tools = True
        self._tool_sets.append(tools)

    def with_open_types(self, rows: Iterable[Json]) -> Iterator[Json]:
        """The same rows, with a start that means the same to a trainer but leaves the types open."""
        yield from self.moved.values()
        for count, row in enumerate(rows, 1):
            if count == 1:
                for turns in (row.get(column) for column in self.columns):
                    # Messages with unlike keys are read as free-form JSON. A weight of 1 is the default.
                    if turns and type(turns[-1]) is dict:
                        turns[-1]["weight"] = 1
                if self.tools:
                    row["tools"] = "null"
            if count not in self.moved:
                yield row


class Candidate(Struct):
    """An accepted row, or one that a validator rejected.

    Its `place` is the index of its prompt's first sample, then its own sample and part.
    """

    place: tuple[int, int, int]
    accepted: bool
    messages: list[Message]
    fields: dict[str, Any]
    metadata: dict[str, Any]
    line: bytes
    score: float = -math.inf


class _Accepted(Struct):
    messages: list[Message] | None = None
    metadata: dict[str, Any] = {}


class _Error(Struct):
    index: int
    code: str
    messages: list[Message] = []
    metadata: dict[str, Any] | None = None


class Ranking:
    """Ranks by the `score` key, or else accepted before rejected, in order. `left_out` counts what it passes over.

    One prompt's rows are neighbours in a dataset and in its errors, so only one prompt's are held at a time.
    """

    def __init__(self, dataset: Dataset, options: ExportOptions, left_out: Counter[str]) -> None:
        self._dataset, self._left_out = dataset, left_out
        self._key, self._best, self._keep_repairs = options.score, options.best, options.keep_repairs

    def best(self) -> Iterator[Candidate]:
        """The best accepted rows of each prompt, in the dataset's order."""
        for group in self._groups(self._accepted()):
            kept = {id(row) for row in _ranked(group)[: self._best]}
            self._left_out["rows that are not among the best of their prompt"] += len(group) - len(kept)
            yield from (row for row in group if id(row) in kept)

    def pairs(self) -> Iterator[tuple[Candidate, Candidate | None]]:
        """For each prompt the best row with the worst, then the second best with the second worst, and so on.

        A plain row comes alone, since it may be a pair already.
        """
        for group in self._conversations():
            if not group[0].messages:
                yield from ((row, None) for row in group)
                continue
            good, bad = _ranked([row for row in group if row.accepted]), sorted(group, key=_merit)
            pairs = list(takewhile(_first_wins, zip(good, bad, strict=False)))[: self._best or 1]
            if not pairs:
                self._left_out["prompts with no better and worse answer to pair"] += 1
            yield from pairs

    def labelled(self) -> Iterator[tuple[Candidate, bool]]:
        """Each row with whether it is desirable: accepted and, with a score, above the mean of its prompt's."""
        for group in self._conversations():
            good, bad = _ranked([row for row in group if row.accepted]), sorted(group, key=_merit)
            if self._key is None or not group[0].messages:
                bad = [row for row in bad if not row.accepted]
            elif good:
                middle = mean(row.score for row in group if row.score > -math.inf)
                bad = [row for row in bad if not row.accepted or row.score < middle]
                # Accepted rows that are all alike are desirable if there is anything worse.
                good = [row for row in good if row.score > middle or (row.score == middle and bad)]
            labels = {id(row): label for label, rows in ((True, good), (False, bad)) for row in rows[: self._best]}
            self._left_out["rows that are neither among the best nor the worst"] += len(group) - len(labels)
            yield from ((row, labels[id(row)]) for row in group if id(row) in labels)

    def _conversations(self) -> Iterator[list[Candidate]]:
        """The rows of each prompt that open alike. The parts of one input may ask different questions."""
        rows = heapq.merge(self._accepted(), self._rejected(), key=attrgetter("place"))
        for group in self._groups(rows):
            alike = defaultdict(list)
            for row in group:
                opening = takewhile(lambda message: type(message) is not AssistantMessage, row.messages)
                alike[bool(row.messages), *opening].append(row)
            yield from alike.values()

    def _groups(self, rows: Iterator[Candidate]) -> Iterator[list[Candidate]]:
        """Each prompt's rows, scored. A rejected row needs no score, and is then the worst."""
        key, any_scored, example, last = self._key, False, None, -math.inf
        for prompt, members in groupby(rows, lambda row: row.place[0]):
            if prompt < last:
                raise DatasetError(
                    f"{self._dataset.path} is not in its job's order, so the rows of a prompt cannot be ranked; "
                    "join shards with `streamflow merge`, and export before you shuffle"
                )
            group, last = [], prompt
            for row in members:
                if key is not None and (score := _score(row, key)) is not None:
                    row.score, any_scored = score, True
                elif key is not None and row.accepted:
                    self._left_out[f"rows with no number as their {key!r}"] += 1
                    example = example or row
                    continue
                group.append(row)
            if group:
                yield group
        if example is not None and not any_scored:
            names = [name for place in _places(example) for name in place if _score(example, name) is not None]
            raise DatasetError(
                f"no row of {self._dataset.path} has a number as its {key!r}; "
                f"the first has numbers in {listed(names[:_SHOWN_KEYS]) or 'no key'}"
            )

    def _accepted(self) -> Iterator[Candidate]:
        for number, (row, line) in enumerate(self._dataset.rows(_Accepted)):
            fields = {} if row.messages is not None else self._dataset.plain_fields(line, number + 1)
            place = _place(row.metadata.get("index", number), row.metadata)
            yield Candidate(place, True, row.messages or [], fields, row.metadata, line)

    def _rejected(self) -> Iterator[Candidate]:
        """A failure or a duplicate says nothing against an answer, so these are only the validators' rejections."""
        for error, line in self._dataset.errors(_Error):
            if error.code != "rejected" or not error.messages:
                continue
            if not self._keep_repairs and any(map(is_complaint, error.messages)):
                # It may have been rejected for the very mistake that the export would cut out.
                self._left_out["rejected rows that hold a repair (--keep-repairs keeps them)"] += 1
            else:
                metadata = error.metadata or {}
                yield Candidate(_place(error.index, metadata), False, error.messages, {}, metadata, line)


def _place(index: object, metadata: dict[str, Any]) -> tuple[int, int, int]:
    sample, part = metadata.get("sample") or 0, metadata.get("part") or 0
    if type(index) is not int or type(sample) is not int or type(part) is not int:
        raise DatasetError(f"a row's index, sample and part must be whole numbers, not {(index, sample, part)}")
    return index - sample, sample, part


def _first_wins(pair: tuple[Candidate, Candidate]) -> bool:
    return _merit(pair[0]) > _merit(pair[1])


def _ranked(rows: list[Candidate]) -> list[Candidate]:
    return sorted(rows, key=attrgetter("score"), reverse=True)


def _places(row: Candidate) -> list[dict[str, Any]]:
    places = (row.fields, row.metadata, row.metadata.get("output"), row.metadata.get("input"))
    return [place for place in places if type(place) is dict]


def _score(row: Candidate, key: str) -> float | None:
    """The number at `key`, which may be a path such as rubric.clarity. A table's cells are text, so "4" counts.

    Only the first place with that key is read, so an input's column never stands in for a judge's null.
    """
    steps = key.split(".")
    value: Any = next((place for place in _places(row) if key in place or steps[0] in place), {})
    with suppress(LookupError, TypeError, ValueError, OverflowError):
        for step in [key] if key in value else steps:
            value = value[step]
        if math.isfinite(score := float(value)):
            return score
    return None
