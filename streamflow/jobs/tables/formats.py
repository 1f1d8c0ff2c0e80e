"""The table formats, their limits, and what each writer offers."""

import importlib.util
from base64 import b64encode
from collections.abc import Container
from datetime import date, time
from pathlib import PurePath
from typing import Any, BinaryIO, Protocol

import msgspec
from msgspec import Struct

from streamflow.atomic import StrPath
from streamflow.errors import ConfigError, MissingExtraError

SHEET_ROWS = 2**20 - 1  # below the header
SHEET_COLUMNS = 2**14
CELL_CHARACTERS = 2**15 - 1

_FORMATS = (".parquet", ".csv", ".tsv", ".xlsx")
_EXTRAS = {".parquet": ("pyarrow", "parquet"), ".xlsx": ("xlsxwriter", "spreadsheet")}
_UNWRITTEN = (".xls", ".xlsm", ".xlsb", ".ods", ".numbers", ".arrow", ".feather", ".orc", ".avro", ".pq")
_COMPRESSED = (".gz", ".zst", ".bz2", ".xz", ".zip")

Key = tuple[int, str]
"""A column: the group that it stands in, and its name there. Names are not yet unique among groups."""

INPUT, ANSWER, OWN, ADDED, ERROR = range(5)
"""The groups, in order. `OWN` are a plain row's keys."""


class TableReport(Struct, frozen=True):
    """A table that was written. `guarded` cells were given an apostrophe, and `cut` ones were too long for a sheet."""

    rows: int
    guarded: int = 0
    cut: int = 0

    @property
    def notes(self) -> list[str]:
        """What differs from the exact results, for a summary."""
        guarded = (
            f"Cells given a leading apostrophe, so that no spreadsheet runs them as formulas: {self.guarded:,}. "
            "--exact-cells turns that off."
        )
        cut = (
            f"Cells cut to Excel's limit of {CELL_CHARACTERS:,} characters: {self.cut:,}. "
            "For the whole text, export the job with --format table to .csv or .parquet."
        )
        return [note for note, count in ((guarded, self.guarded), (cut, self.cut)) if count]


class Writer(Protocol):
    """Writes a table a batch of rows at a time, each batch as a list of values for each column."""

    needs_large_batches: bool

    def widen(self, key: Key, values: list[Any]) -> bool:
        """Make a column's type fit `values`, and say whether it had to change."""

    def start(self, file: BinaryIO, names: dict[Key, str]) -> None: ...

    def write(self, columns: list[list[Any]]) -> None: ...

    def finish(self, rows: int) -> TableReport: ...

    def close(self) -> None:
        """Release what `start` took, finished or not. The writer can then start again."""


def table_format(path: StrPath | None) -> str | None:
    """The suffix of `path` if it names a table."""
    suffix = PurePath(path or "").suffix.lower()
    return suffix if suffix in _FORMATS else None


def check_writable(path: StrPath) -> None:
    """Refuse a name whose format cannot be written, so that nothing else is ever written under it."""
    name = PurePath(path)
    suffix = name.suffix.lower()
    if suffix in _UNWRITTEN or (suffix in _COMPRESSED and table_format(name.stem)):
        raise ConfigError(f"{path} cannot be written in that format; end its name in .jsonl, {', '.join(_FORMATS)}")
    if suffix in _EXTRAS and importlib.util.find_spec(_EXTRAS[suffix][0]) is None:
        raise MissingExtraError(f"Writing {suffix}", _EXTRAS[suffix][1])


def too_large(count: int, limit: int, what: str, advice: str = "write .csv or .parquet") -> ConfigError:
    return ConfigError(f"a sheet holds {limit:,} {what}, and this table has at least {count:,}; {advice}")


def as_text(value: Any) -> str | None:
    """A value in a format with no type for it. Lists and objects are JSON, and bytes are Base64."""
    if value is None or type(value) is str:
        return value
    if type(value) in (int, float) or isinstance(value, date | time):
        return str(value)
    return b64encode(value).decode() if type(value) is bytes else msgspec.json.encode(value).decode()


def free_name(name: str, taken: Container[str]) -> str:
    """`name`, or else the first of `name_2`, `name_3` and so on that is not `taken`."""
    free, number = name, 1
    while free in taken:
        number += 1
        free = f"{name}_{number}"
    return free
