"""Joining the outputs of shards into input order: streamed, and whole or not at all."""

import heapq
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path
from statistics import mode
from typing import BinaryIO, Unpack

from msgspec import Struct

from streamflow.atomic import StrPath, atomic_write, beside, same_file
from streamflow.datasets.dataset import Dataset, DatasetError, with_dataset
from streamflow.datasets.options import MergeOptions
from streamflow.errors import ConflictError
from streamflow.jobs.journal.schema import LINE_END, Shard
from streamflow.jobs.tables.formats import TableReport, table_format
from streamflow.keywords import MergeKeywords

_MOST_NAMED = 20

_Entry = tuple[int, int, bool, bytes]
"""A row's index, its part or else 0, whether it was accepted, and its line in the output or in the errors file."""


class MergeResult(Struct, frozen=True):
    """`absent` rows of the input have no record. `errors_path` says why, for all but the gaps that were allowed."""

    path: Path
    records: int
    absent: int
    errors_path: Path | None
    table_report: TableReport | None = None


class _Place(Struct, gc=False):
    index: int
    shard: Shard | None = None
    part: int | None = None


class _Line(Struct, gc=False):
    metadata: _Place


class _PartOnly(Struct, gc=False):
    part: int | None = None


class _Error(Struct, gc=False):
    index: int
    metadata: _PartOnly | None = None


async def merge_shards(shards: Iterable[StrPath], output: StrPath, **options: Unpack[MergeKeywords]) -> MergeResult:
    """Write the records of every shard of a job to `output`, in input order. `options` are `MergeOptions`.

    A shard that is missing, doubled, unfinished, short of rows or from another job is refused by name. If merging
    fails or is cancelled, any earlier `output` is left as it was.
    """
    paths, parsed = [Path(shard) for shard in shards], MergeOptions.parse({"output": output, **options})
    if not paths:
        raise DatasetError("name the shards to merge")
    for path in paths:
        if path.suffix in (".journal", ".partial", ".errors"):
            raise DatasetError(f"{path} is a side file; name only the shards' outputs")
    return await with_dataset(paths[0], None, lambda opened: _merge(opened, paths, parsed))


class _ShardFiles:
    """One shard's files. `shard` is what its records say of it, or None if it has none."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.path = path = dataset.path
        if dataset.state != "finished" or not path.is_file():
            raise DatasetError(f"{path} is not finished; run its command again, then merge")
        first = next(dataset.rows(_Line), None)
        self.shard = shard = first and first[0].metadata.shard
        if first and not (shard and 0 <= shard.index < shard.count):
            raise DatasetError(f"{path} is not a shard: it was not made with --shard")

    def index_among(self, count: int) -> int | None:
        """Which shard it is. One with no records is known by its errors, if it has any."""
        if self.shard is not None:
            return self.shard.index
        return next((place.index % count for place, _ in self.dataset.errors(_Place)), None)

    def entries(self, share: range, allow_gaps: bool) -> Iterator[_Entry]:
        """Its records and errors in order. Each index in `share` must be one or the other, once for each part."""
        errors = (
            (error.index, (error.metadata and error.metadata.part) or 0, False, line.rstrip() + b"\n")
            for error, line in self.dataset.errors(_Error)
        )
        due, by_index = share.start, itemgetter(0)
        for index, found in groupby(heapq.merge(self._records(), errors, key=by_index), by_index):
            entries = sorted(found)
            if index < due or index not in share or len({part for _, part, _, _ in entries}) < len(entries):
                raise self._edited(index)
            if (index > due or entries[-1][1] >= len(entries)) and not allow_gaps:
                raise self._lacking(due)
            due = index + share.step
            yield from entries
        if due in share and not allow_gaps:
            raise self._lacking(due)

    def _records(self) -> Iterator[_Entry]:
        """Their lines no longer name a shard."""
        if self.shard is None:
            return
        ending = self.shard.ending.rstrip()
        for row, line in self.dataset.rows(_Line):
            if row.metadata.shard != self.shard:
                raise self._edited(row.metadata.index)
            line = line.rstrip()
            line = line[: -len(ending)] + LINE_END if line.endswith(ending) else line + b"\n"
            yield row.metadata.index, row.metadata.part or 0, True, line

    def _edited(self, index: int) -> DatasetError:
        return DatasetError(f"{self.path} was edited or joined to another file: row {index} is out of place")

    def _lacking(self, index: int) -> DatasetError:
        return DatasetError(
            f"{self.path} lacks row {index}, and no errors file says that it failed or was rejected; copy the shard "
            f"again with any {self.path.name}.errors, or pass --allow-gaps"
        )


def _merge(opened: Dataset, paths: list[Path], options: MergeOptions) -> MergeResult:
    output = Path(options.output).absolute()
    errors = beside(output, ".errors")
    parts = [_ShardFiles(opened), *(_ShardFiles(opened.another(path)) for path in paths[1:])]
    job = _common(parts, options.allow_changes)
    shares = [
        part.entries(range(index, job.rows, job.count), options.allow_gaps) for index, part in _placed(parts, job)
    ]
    if any(same_file(made, path) for made in (output, errors) for path in paths):
        raise ConflictError(f"{options.output} is one of the shards; choose another name")
    records, present, last, report = 0, 0, -1, None
    reasons: BinaryIO | None = None
    with ExitStack() as stack:
        file = None if table_format(output) else stack.enter_context(opened.write_beside(output))
        for index, _, accepted, line in heapq.merge(*shares):
            if accepted:
                records, present, last = records + 1, present + (index != last), index
                if file is not None:
                    file.write(line)
            else:
                reasons = reasons or stack.enter_context(atomic_write(errors, like=opened.path))
                reasons.write(line)
        if file is None:  # now that every row is known to be in its place
            results = [part.dataset.results() for part in parts]
            report = opened.write_table(results, output, exact=options.exact_cells)
    if reasons is None:
        errors.unlink(missing_ok=True)
    return MergeResult(output, records, job.rows - present, None if reasons is None else errors, report)


def _common(parts: list[_ShardFiles], allow_changes: bool) -> Shard:
    """What the shards agree on. Where they do not, the few are measured against the many."""
    known = [(part.path, part.shard) for part in parts if part.shard is not None]
    if not known:
        raise DatasetError("there are no records to merge")
    marks = [(shard.count, shard.rows, shard.input, shard.settings) for _, shard in known]
    usual, job = known[marks.index(mode(marks))]
    for path, shard in known:
        if shard.count != job.count:
            raise DatasetError(f"{path} is shard {shard.index}/{shard.count}, but {usual} is one of {job.count}")
        if (shard.rows, shard.input) != (job.rows, job.input):
            raise DatasetError(f"{path} was made from another input than {usual}; run it again on the same one")
        if shard.settings != job.settings and not allow_changes:
            raise DatasetError(f"{path} was made with other settings than {usual}; --allow-changes accepts that")
    return job


def _placed(parts: list[_ShardFiles], job: Shard) -> Iterable[tuple[int, _ShardFiles]]:
    """Each shard's index with its files, once it is sure that none is missing or doubled."""
    placed: dict[int, _ShardFiles] = {}
    blank = []
    for part in parts:
        if (index := part.index_among(job.count)) is None:
            blank.append(part.path)
        elif (other := placed.setdefault(index, part)) is not part:
            raise DatasetError(f"shard {index}/{job.count} is given twice: {other.path} and {part.path}")
    # With fewer rows than shards, the last shards have nothing to give.
    absent = (f"{index}/{job.count}" for index in range(min(job.count, job.rows)) if index not in placed)
    if missing := list(islice(absent, _MOST_NAMED)):
        named = ", ".join(missing) + (", ..." if next(absent, None) else "")
        hint = f"; {blank[0]} is empty, and no .errors file beside it says why" if blank else ""
        raise DatasetError((f"shards {named} are missing" if missing[1:] else f"shard {named} is missing") + hint)
    return placed.items()
