"""How to read a job's input, and the limits on a row."""

import re
from pathlib import Path
from typing import Annotated, Literal

from streamflow.errors import ConfigError
from streamflow.options import Count, Natural, Options, about

Format = Literal["jsonl", "json", "csv", "tsv", "parquet", "spreadsheet", "text"]
SUFFIXES: dict[str, Format] = {
    "jsonl": "jsonl",
    "ndjson": "jsonl",
    "json": "json",
    "csv": "csv",
    "tsv": "tsv",
    "parquet": "parquet",
    "xlsx": "spreadsheet",
    "xlsm": "spreadsheet",
    "xls": "spreadsheet",
    "ods": "spreadsheet",
    "txt": "text",
}
# Only gzip is read. The others are known so that a folder's shards are refused, not passed over.
_COMPRESSED = re.compile(r"\.(gz|zstd?|bz2|xz)$")

LINE_LIMIT = 64 * 2**20
# Far below Python's own limit, so that a row which was read can also be written, at any depth of the stack.
DEPTH_LIMIT = 200
TOO_DEEP = f"the row is nested too deeply, past the limit of {DEPTH_LIMIT} levels"
TOO_LONG = "the row is larger than the limit of 64 MiB"


def format_of(name: str) -> Format | None:
    """The format that a file's name suggests."""
    stem, _, suffix = _COMPRESSED.sub("", name.lower()).rpartition(".")
    return SUFFIXES.get(suffix) if stem else None


class InputOptions(Options, frozen=True, kw_only=True):
    """The defaults read any file whose prompts are in a column or key named `prompt`."""

    format: Annotated[Format | None, about("The input's format, if its name and first lines do not tell.")] = None
    prompt_field: Annotated[str, about("The column or key that holds the prompt.")] = "prompt"
    system_field: Annotated[
        str | None, about("The column that holds a row's own system prompt, if not `system`; '' for none.")
    ] = None
    image_field: Annotated[str, about("The column that holds a row's images, by path or URL; '' for none.")] = "images"
    tools_field: Annotated[str, about("The column that holds a row's own tool definitions; '' for none.")] = "tools"
    parameters_field: Annotated[str | None, about("The column that holds a row's own request parameters.")] = None
    regenerate: Annotated[
        Literal["last", "all"] | None, about("Answer a finished conversation anew: its last user turn, or each.")
    ] = None
    template: Annotated[str | None, about("A Jinja2 template that builds each prompt from the row's columns.")] = None
    template_file: Annotated[str | None, about("A UTF-8 file that holds the template.", path=True)] = None
    follow_up: Annotated[bool, about("Continue each row's conversation with the template, not start anew.")] = False
    encoding: Annotated[str | None, about("The input's encoding, such as cp1252, if it is not Unicode.")] = None
    delimiter: Annotated[str | None, about("What separates a table's cells, if not , ; | or a tab.")] = None
    header_line: Annotated[Natural | None, about("The line of a table that names its columns; 0 for none.")] = None
    sheet: Annotated[str | None, about("The sheet to read, if several hold prompts.")] = None
    limit: Annotated[Count | None, about("Read only the first N prompts.")] = None

    def __post_init__(self) -> None:
        if self.template is not None and self.template_file is not None:
            raise ConfigError("give --template or --template-file, not both")
        if self.follow_up and self.template is None and self.template_file is None:
            raise ConfigError("--follow-up needs a --template that says what to ask next")
        if self.regenerate and (self.template is not None or self.template_file is not None):
            raise ConfigError("--regenerate asks a conversation's own turns again, so it takes no template")
        if self.delimiter is not None and (len(self.delimiter) != 1 or self.delimiter in '"\r\n'):
            raise ConfigError("--delimiter must be one character, and no quote or line break")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise ConfigError(f"unknown encoding {self.encoding!r}; use a name such as cp1252 or shift_jis") from None

    @property
    def system_column(self) -> str:
        return "system" if self.system_field is None else self.system_field

    def template_text(self) -> str | None:
        """The template, read from its file if it is in one."""
        if self.template_file is None:
            return self.template
        try:
            return Path(self.template_file).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"the template file {self.template_file} cannot be read as UTF-8: {error}") from None
