"""Looking into a running, stopped or finished job: its summary, its page and its single rows."""

from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from streamflow.atomic import StrPath
from streamflow.datasets.dataset import Dataset, DatasetError, with_dataset
from streamflow.datasets.report import to_html
from streamflow.datasets.summary import Summary, Survey


async def inspect_dataset(dataset: StrPath, *, html: StrPath | None = None, journal: StrPath | None = None) -> Summary:
    """Summarise a dataset and, if `html` names a file, write its page there. A running job is not disturbed."""

    def work(opened: Dataset) -> Summary:
        if html is None:
            return Survey(opened).summary
        with opened.write_beside(Path(html)) as file:
            survey = Survey(opened)
            file.write(to_html(survey).encode(errors="replace"))
        return survey.summary

    return await with_dataset(dataset, journal, work)


async def read_row(
    dataset: StrPath, index: int, *, part: int | None = None, journal: StrPath | None = None
) -> dict[str, Any]:
    """The row with `index`, as the dataset holds it or, if it failed or was rejected, as the errors file does.

    Of a row with several parts, it is the first that was accepted, unless `part` names one.
    """
    return await with_dataset(dataset, journal, lambda opened: _find_row(opened, index, part))


class _Place(Struct, frozen=True, gc=False):
    index: int | None = None
    part: int = 0


class _Entry(Struct, gc=False):
    metadata: _Place | None = None


class _ErrorEntry(_Entry):
    index: int | None = None


def _find_row(dataset: Dataset, index: int, part: int | None) -> dict[str, Any]:
    """The accepted row, or the entry of the errors file, that has `index`. Rows with no index go by their number."""
    for number, (row, line) in enumerate(dataset.rows(_Entry, index, index + 1)):
        place = row.metadata or _Place()
        if index == (number if place.index is None else place.index) and part in (None, place.part):
            return _whole(line, dataset, index)
    for error, line in dataset.errors(_ErrorEntry, index, index + 1):
        if error.index == index and part in (None, (error.metadata or _Place()).part):
            return _whole(line, dataset, index)
    reason = "counting starts at 0" if dataset.state == "finished" else "the job may not have finished it yet"
    raise DatasetError(f"{dataset.path} has no row {index}{'' if part is None else f' with a part {part}'}; {reason}")


def _whole(line: bytes, dataset: Dataset, index: int) -> dict[str, Any]:
    try:
        return msgspec.json.decode(line, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:  # in a part that the search passed over
        raise DatasetError(f"row {index} of {dataset.path} cannot be read: {error}") from None
