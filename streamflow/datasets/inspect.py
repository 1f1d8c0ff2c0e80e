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


async def read_row(dataset: StrPath, index: int, *, journal: StrPath | None = None) -> dict[str, Any]:
    """The row with `index`, as the dataset holds it or, if it failed or was rejected, as the errors file does."""
    return await with_dataset(dataset, journal, lambda opened: _find_row(opened, index))


class _Indexed(Struct, gc=False):
    index: int | None = None


class _Row(Struct, gc=False):
    metadata: _Indexed | None = None


def _find_row(dataset: Dataset, index: int) -> dict[str, Any]:
    """The accepted row, or the entry of the errors file, that has `index`. Rows with no index go by their place."""
    for place, (row, line) in enumerate(dataset.rows(_Row, index, index + 1)):
        if index == (place if row.metadata is None or row.metadata.index is None else row.metadata.index):
            return _whole(line, dataset, index)
    for entry, line in dataset.errors(_Indexed, index, index + 1):
        if entry.index == index:
            return _whole(line, dataset, index)
    reason = "rows are counted from 0" if dataset.state == "finished" else "the job may not have finished it yet"
    raise DatasetError(f"{dataset.path} has no row {index}; {reason}")


def _whole(line: bytes, dataset: Dataset, index: int) -> dict[str, Any]:
    try:
        return msgspec.json.decode(line, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:  # in a part that the search passed over
        raise DatasetError(f"row {index} of {dataset.path} cannot be read: {error}") from None
