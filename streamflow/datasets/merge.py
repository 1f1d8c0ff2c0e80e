"""Joining the outputs of shards into input order: streamed, and whole or not at all."""

import heapq
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Annotated

from msgspec import Struct

from streamflow.atomic import StrPath, atomic_write, beside, same_file
from streamflow.datasets.dataset import Dataset, DatasetError, with_dataset
from streamflow.errors import ConflictError
from streamflow.flow import CancelToken
from streamflow.jobs.journal.format import LINE_END, Shard
from streamflow.options import Options, about

_MOST_NAMED = 20


class MergeOptions(Options, frozen=True, kw_only=True):
    output: Annotated[str, about("The file to write. It is replaced only when whole.", flag="--output -o", path=True)]
    allow_changes: Annotated[bool, about("Accept shards with different settings, or that end early.")] = False

    def __post_init__(self) -> None:
        if self.output == "-":
            raise ValueError("output: a merge is written whole or not at all, so it must name a file")


class MergeResult(Struct, frozen=True):
    """`absent` rows of the input failed or were rejected. Those whose reasons were at hand are in `errors_path`."""

    path: Path
    records: int
    absent: int
    errors_path: Path | None


class _Place(Struct, gc=False):
    index: int
    shard: Shard | None = None


class _Line(Struct, gc=False):
    metadata: _Place


async def merge_shards(shards: Iterable[StrPath], output: StrPath, **options: bool) -> MergeResult:
    """Write the records of every shard of a job to `output`, in input order. `options` are `MergeOptions`.

    A shard that is missing, doubled, unfinished, cut short or from another job is refused by name. If it fails or is
    cancelled, any earlier `output` is left as it was.
    """
    paths, parsed = [Path(shard) for shard in shards], MergeOptions.parse({"output": output, **options})
    if not paths:
        raise DatasetError("name the shards to merge")
    for path in paths:
        if path.suffix in (".journal", ".partial", ".errors"):
            raise DatasetError(f"{path} is a side file; name only the shards' outputs")
    return await with_dataset(paths[0], None, lambda opened: _merge(opened, paths, parsed))


class _Part:
    """One shard's files. `shard` is what its records say of it, or None if it has none."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.path = path = dataset.path
        if self.dataset.state != "finished" or not path.is_file():
            raise DatasetError(f"{path} is not finished; run its command again, then merge")
        first = next(self.dataset.rows(_Line), None)
        self.shard = first and first[0].metadata.shard
        if first and not self.shard:
            raise DatasetError(f"{path} is not a shard: it was not made with --shard")
        self.has_reasons = self.dataset.journal is not None or self.dataset.files.errors.is_file()
        self.accounted, self.last = 0, -1

    def index_among(self, count: int) -> int | None:
        """Which shard it is. One with no records is known by its errors, if it has any."""
        if self.shard is not None:
            return self.shard.index
        return next((place.index % count for place, _ in self.dataset.errors(_Place)), None)

    def records(self) -> Iterator[tuple[int, bytes]]:
        """Each index with its line, which no longer names a shard."""
        if (shard := self.shard) is None:
            return
        ending = shard.ending
        for row, line in self.dataset.rows(_Line):
            index = row.metadata.index
            if row.metadata.shard != shard or index % shard.count != shard.index or not self.last < index < shard.rows:
                raise DatasetError(f"{self.path} was edited or joined to another file: row {index} is out of place")
            self.last, self.accounted = index, self.accounted + 1
            yield index, line[: -len(ending)] + LINE_END if line.endswith(ending) else line.rstrip() + b"\n"

    def errors(self) -> Iterator[tuple[int, bytes]]:
        for place, line in self.dataset.errors(_Place):
            self.accounted += 1
            yield place.index, line

    def check_whole(self, index: int, job: Shard, may_end_early: bool) -> None:
        """Once it has been read as shard `index`. With no reasons at hand, only a gap at its end is suspect."""
        rows = range(index, job.rows, job.count)
        if self.has_reasons:
            if self.accounted != len(rows):
                raise DatasetError(
                    f"{self.path} and its errors hold {self.accounted:,} rows, but shard {index}/{job.count} has "
                    f"{len(rows):,}; copy them again"
                )
        elif self.last != rows[-1] and not may_end_early:
            raise DatasetError(
                f"{self.path} ends at row {self.last}, before its last, {rows[-1]}, so it may be cut short. If those "
                "rows failed or were rejected, put its .errors file beside it, or pass --allow-changes"
            )


def _merge(opened: Dataset, paths: list[Path], options: MergeOptions) -> MergeResult:
    output = Path(options.output).absolute()
    errors = beside(output, ".errors")
    with ExitStack() as stack:
        # Their rows alternate, so the first shard's checks for cancellation serve for all.
        parts = [_Part(opened), *(_Part(Dataset(path, None, stack, CancelToken())) for path in paths[1:])]
        job = _common(parts, options.allow_changes)
        placed = _placed(parts, job)
        if any(same_file(made, path) for made in (output, errors) for path in paths):
            raise ConflictError(f"{options.output} is one of the shards; choose another name")
        with opened.write_beside(output) as file:
            file.writelines(line for _, line in heapq.merge(*(part.records() for part in parts)))
            records = sum(part.accounted for part in parts)
            reasons = (line for _, line in heapq.merge(*(part.errors() for part in parts)))
            if (first := next(reasons, None)) is not None:
                stack.enter_context(atomic_write(errors, like=opened.path)).writelines(chain([first], reasons))
            for index, part in placed.items():
                part.check_whole(index, job, options.allow_changes)
    if first is None:
        errors.unlink(missing_ok=True)
    return MergeResult(output, records, job.rows - records, None if first is None else errors)


def _common(parts: list[_Part], allow_changes: bool) -> Shard:
    """What the shards agree on. Where they do not, the few are measured against the many."""
    known = [(part.path, part.shard) for part in parts if part.shard is not None]
    if not known:
        raise DatasetError("there are no records to merge")
    marks = [(shard.count, shard.input, shard.settings) for _, shard in known]
    usual, job = known[marks.index(max(marks, key=marks.count))]
    for path, shard in known:
        if shard.count != job.count:
            raise DatasetError(f"{path} is shard {shard.index}/{shard.count}, but {usual} is one of {job.count}")
        if shard.input != job.input:
            raise DatasetError(f"{path} was made from another input than {usual}; run it again on the same one")
        if shard.settings != job.settings and not allow_changes:
            raise DatasetError(f"{path} was made with other settings than {usual}; --allow-changes accepts that")
    return job


def _placed(parts: list[_Part], job: Shard) -> dict[int, _Part]:
    placed: dict[int, _Part] = {}
    blank = []
    for part in parts:
        if (index := part.index_among(job.count)) is None:
            blank.append(part.path)
        elif (other := placed.setdefault(index, part)) is not part:
            raise DatasetError(f"shard {index}/{job.count} is given twice: {other.path} and {part.path}")
    # With fewer rows than shards, the last shards have nothing to give.
    if missing := [f"{index}/{job.count}" for index in range(min(job.count, job.rows)) if index not in placed]:
        named = ", ".join(missing[:_MOST_NAMED]) + ", ..." * (len(missing) > _MOST_NAMED)
        hint = f"; {blank[0]} is empty, and no .errors file beside it says why" if blank else ""
        raise DatasetError((f"shards {named} are missing" if missing[1:] else f"shard {named} is missing") + hint)
    return placed
