"""The options of `export`, `inspect` and `merge`."""

from pathlib import PurePath
from typing import Annotated, Literal

from streamflow.errors import ConfigError
from streamflow.jobs.options import ExactCells, JournalPath
from streamflow.jobs.tables.formats import check_writable, table_format
from streamflow.options import Count, Natural, Options, about

Format = Literal["trl", "dpo", "kto", "openai", "sharegpt", "parquet", "table"]
Thinking = Literal["field", "inline", "drop"]

_TELLING_SUFFIXES = {".jsonl", ".json", ".parquet", ".csv", ".tsv", ".xlsx", ".gz", ".zst", ".zip"}
_OUTPUT = about("The file to write. It is replaced only when whole.", flag="--output -o", path=True)
_USUAL_THINKING: dict[Format, Thinking] = {
    "trl": "field",
    "dpo": "field",
    "kto": "field",
    "openai": "drop",
    "sharegpt": "inline",
    "parquet": "field",
    "table": "drop",
}


class ExportOptions(Options, frozen=True, kw_only=True):
    format: Annotated[Format, about("The format to write.")]
    output: Annotated[str, _OUTPUT]
    thinking: Annotated[
        Thinking | None,
        about("Where reasoning goes. By default: inline in sharegpt, dropped in openai, and otherwise a field."),
    ] = None
    score: Annotated[str | None, about("The key whose number ranks the rows of a prompt, highest first.")] = None
    best: Annotated[Count | None, about("Keep only the top N rows of each prompt; in dpo, make N pairs.")] = None
    keep_repairs: Annotated[bool, about("Keep invalid answers and calls, and the requests to correct them.")] = False
    split_calls: Annotated[bool, about("Give each parallel tool call a turn, as gpt-oss and Llama 3 need.")] = False
    journal: JournalPath = None
    exact_cells: ExactCells = False

    def __post_init__(self) -> None:
        if self.score is not None and self.best is None and self.format not in ("dpo", "kto"):
            raise ConfigError(f"--score only ranks the rows of a {self.format} file; add --best N to keep the top N")
        if self.format == "table":
            if not table_format(self.output):
                raise ConfigError("the name of a table must end in .parquet, .csv, .tsv or .xlsx")
            if self.thinking not in (None, "drop"):
                raise ConfigError("a table has the answers without their reasoning; use another format")
            return
        if self.thinking == "field" and _USUAL_THINKING[self.format] != "field":
            raise ConfigError(f"the {self.format} format has no field for reasoning; use --thinking inline or drop")
        _check_file(self.output)
        suffix = PurePath(self.output).suffix.lower()
        fitting = (".parquet",) if self.format == "parquet" else (".jsonl", ".json")
        if suffix in _TELLING_SUFFIXES and suffix not in fitting:
            raise ConfigError(f"loaders go by a file's name, so that of a {self.format} file must end in {fitting[0]}")

    @property
    def reasoning(self) -> Thinking:
        """`thinking`, or the format's default."""
        return self.thinking or _USUAL_THINKING[self.format]


class InspectOptions(Options, frozen=True, kw_only=True):
    row: Annotated[Natural | None, about("Show the conversation of the row with this index, counted from 0.")] = None
    part: Annotated[Natural | None, about("Which part of that row, if its pipeline yielded several.")] = None
    json: Annotated[bool, about("Print JSON, for scripts.")] = False
    html: Annotated[str | None, about("Also write a page with charts and sample conversations.", path=True)] = None
    journal: JournalPath = None

    def __post_init__(self) -> None:
        if self.row is not None and self.html is not None:
            raise ConfigError("give --row or --html, not both")
        if self.part is not None and self.row is None:
            raise ConfigError("--part needs --row")


class MergeOptions(Options, frozen=True, kw_only=True):
    output: Annotated[str, _OUTPUT]
    allow_changes: Annotated[bool, about("Accept shards that were made with different settings.")] = False
    allow_gaps: Annotated[bool, about("Accept shards that lack rows, with no errors file to say why.")] = False
    exact_cells: ExactCells = False

    def __post_init__(self) -> None:
        _check_file(self.output)
        check_writable(self.output)


def _check_file(output: str) -> None:
    if output == "-":
        raise ConfigError("the output is written whole or not at all, so -o must name a file")
