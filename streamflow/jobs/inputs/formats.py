"""Telling a file's format, from its name and first lines, and handing it to that format's reader.

To add a format, name it in `options.Format` and `options.SUFFIXES`, and add its reader to `_READERS` here. A reader
yields `maker.from_json(row, line)` for each row, which is a dict of columns or just the prompt's text, and
`maker.failed(line, reason)` for a bad one. Text that is undecodable or too long raises nothing: it is marked, so check
it with `flaw_in`, as `_read_text` does. A reader blocks, and imports any optional dependency when it is called.
"""

import re
from collections.abc import Callable, Iterator

from streamflow.jobs.inputs.csv_rows import HEADER_SEARCH, Table, read_table
from streamflow.jobs.inputs.json_rows import read_json, read_jsonl
from streamflow.jobs.inputs.options import Format, format_of
from streamflow.jobs.inputs.rows import PromptMaker
from streamflow.jobs.inputs.source import FRAME, Content, Source, flaw_in, split_lines
from streamflow.jobs.rows import InputError, Prompt

_PARQUET = b"PAR1\x15"
_FOREIGN = {
    b"PK\x03\x04": "a ZIP archive or a document; unpack it, or save its table as CSV UTF-8 or .xlsx",
    b"\xd0\xcf\x11\xe0": "an Office document; save its table as CSV UTF-8 or .xlsx",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; pipe it through zstdcat",
    b"\xfd7zXZ": "compressed with xz; pipe it through xzcat",
    **{b"BZh%d1AY" % level: "compressed with bzip2; pipe it through bzcat" for level in range(1, 10)},
    b"%PDF-": "a PDF; save its prompts as text",
    b"{\\rtf": "rich text; save it as plain text",
}
_FOREIGN_STARTS = tuple(_FOREIGN)
_LIKE_JSON = re.compile(r"""\[\s*([]{"]|$)|\{\s*(["'}]|$)""")
# A quote first, a tab anywhere, or words with bare delimiters between them.
_LIKE_A_HEADER = re.compile(r'"|.*\t|[\w -]*([,;|]\w[\w -]*)+$')


def _read_text(content: Content, maker: PromptMaker) -> Iterator[Prompt]:
    for number, line in enumerate(split_lines(content.text()), 1):
        if not line.isascii() and (flaw := flaw_in(line)):
            yield maker.failed(number, flaw)
        elif (text := line.lstrip("\ufeff").strip()) and not FRAME.fullmatch(text):
            yield maker.from_json(text, number)


def _read_parquet(content: Content, maker: PromptMaker) -> Iterator[Prompt]:
    from streamflow.jobs.inputs.arrow_rows import read_parquet

    return read_parquet(content, maker)


def _read_spreadsheet(content: Content, maker: PromptMaker) -> Iterator[Prompt]:
    from streamflow.jobs.inputs.sheet_rows import read_spreadsheet

    return read_spreadsheet(content, maker)


_READERS: dict[Format, Callable[[Content, PromptMaker], Iterator[Prompt]]] = {
    "jsonl": read_jsonl,
    "json": read_json,
    "csv": read_table,
    "tsv": read_table,
    "parquet": _read_parquet,
    "spreadsheet": _read_spreadsheet,
    "text": _read_text,
}


def read_source(source: Source, maker: PromptMaker) -> Iterator[Prompt]:
    """The prompts of `source`, in order."""
    content, named = Content(source, maker.options.encoding), format_of(source.name)
    kind = maker.options.format or (None if named == "text" else named)
    if kind != "spreadsheet":
        if content.head.startswith(_PARQUET):
            kind = "parquet"
        elif kind != "parquet" and content.head.startswith(_FOREIGN_STARTS):
            what = next(what for magic, what in _FOREIGN.items() if content.head.startswith(magic))
            raise InputError(f"{source.name} is {what}")
    kind = kind or _guess(content.start(), maker, named_text=named == "text")
    maker.columns.add_format(kind)
    return _READERS[kind](content, maker)


def _guess(start: str, maker: PromptMaker, *, named_text: bool) -> Format:
    """The format of an input whose name does not tell it. One `named_text` needs more signs of being anything else."""
    if "\0" in start and not named_text:
        raise InputError(f"{maker.source} is not text; if it is, name its --encoding and --format")
    lines = start.split("\n", HEADER_SEARCH)[:HEADER_SEARCH]
    if _LIKE_JSON.match(lines[0]):
        return "json"
    if not named_text and any(line.startswith('{"') for line in lines):
        return "jsonl"
    options = maker.options
    if options.delimiter or options.header_line is not None or options.prompt_field != "prompt":
        return "csv"
    for header in Table(lines, maker).readings():
        # Further down, "prompt" may be a word in a list of words, or in a sentence.
        if header.serves(maker) and (header.line == 1 or (header.width > 1 and not header.spaced)):
            return "csv"
    may_be_header = "\t" in lines[0] if named_text else _LIKE_A_HEADER.match(lines[0])
    if may_be_header:
        raise InputError(
            f"{maker.source}: its first line, {lines[0][:80]!r}, may be a prompt or a table's header; "
            "pass --format text or --format csv, or name the column with --prompt-field"
        )
    return "text"
