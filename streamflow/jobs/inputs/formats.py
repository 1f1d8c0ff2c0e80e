"""Telling an input's format, from its name and first lines, and handing it to that format's reader."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import PurePath

from streamflow.jobs.inputs.header import HEADER_SEARCH
from streamflow.jobs.inputs.json_rows import read_document, read_lines
from streamflow.jobs.inputs.options import Format
from streamflow.jobs.inputs.rows import PromptMaker
from streamflow.jobs.inputs.source import BLOCK, FRAME, Source, decode, flaw_in, split_lines
from streamflow.jobs.inputs.tables import Table
from streamflow.jobs.prompt import InputError, Prompt

_SUFFIXES: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".xlsx": "spreadsheet",
    ".xlsm": "spreadsheet",
    ".xls": "spreadsheet",
    ".ods": "spreadsheet",
}
_PARQUET = b"PAR1\x15"
_FOREIGN = {
    b"PK\x03\x04": "a ZIP archive or a document; unpack it, or save its table as CSV UTF-8 or .xlsx",
    b"\xd0\xcf\x11\xe0": "an Office document; save its table as CSV UTF-8 or .xlsx",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; pipe it through zstdcat",
    b"\xfd7zXZ": "compressed with xz; pipe it through xzcat",
    b"BZh91AY": "compressed with bzip2; pipe it through bzcat",
    b"%PDF-": "a PDF; save its prompts as text",
    b"{\\rtf": "rich text; save it as plain text",
}
_LIKE_JSON = re.compile(r"""\[\s*([]{"]|$)|\{\s*(["'}]|$)""")
# What no JSON Lines file starts with: an array of objects, or a bracket alone on its line.
_JSON_DOCUMENT = re.compile(r'\[\s*\{|\[\s*\n|\[\s*]\s*$|\{\s*\n\s+"')
# A quote first, a tab anywhere, or words with bare delimiters between them.
_LIKE_A_HEADER = re.compile(r'"|.*\t|[\w -]*([,;|]\w[\w -]*)+$')


def read_source(source: Source, maker: PromptMaker) -> Iterator[Prompt]:
    """The prompts of `source`, in order."""
    suffix = PurePath(source.name.lower().removesuffix(".gz")).suffix
    kind = maker.options.format or _SUFFIXES.get(suffix)
    blocks = source.blocks()
    head = next(blocks, b"")
    blocks = chain([head], blocks)
    if kind == "spreadsheet":
        from streamflow.jobs.inputs.spreadsheet import read_spreadsheet

        return read_spreadsheet(source, blocks, maker)
    if kind == "parquet" or head.startswith(_PARQUET):
        from streamflow.jobs.inputs.parquet import read_parquet

        return read_parquet(source, blocks, maker)
    for magic, what in _FOREIGN.items():
        if head.startswith(magic):
            raise InputError(f"{source.name} is {what}")

    chunks = decode(head, blocks, maker.options.encoding)
    start = _first_lines(chunks)
    chunks = chain([start], chunks)
    start = start.lstrip()
    if fence := FRAME.match(start):
        start = start[fence.end() :].lstrip()
    kind = kind or _guess(start, maker, named_text=suffix == ".txt")
    if kind == "text":
        return _read_text(split_lines(chunks), maker)
    if kind in ("csv", "tsv"):
        return Table(split_lines(chunks), maker).prompts()
    if _JSON_DOCUMENT.match(start) or (kind == "json" and _is_document(start)):
        return read_document(chunks, maker)
    return read_lines(split_lines(chunks), maker)


def _first_lines(chunks: Iterator[str]) -> str:
    """The text that has arrived by the end of the first line with anything on it."""
    text = ""
    for chunk in chunks:
        text = (text + chunk).removeprefix("\ufeff")
        if "\n" in text.lstrip() or len(text) >= BLOCK:
            break
    return text


def _is_document(start: str) -> bool:
    return start.startswith("[") or start.partition("\n")[0].rstrip().endswith(("{", "[", ","))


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
    if options.delimiter or options.header_line or options.prompt_field != "prompt":
        return "csv"
    for header in Table(lines, maker).readings():
        # Further down, "prompt" may be a word in a list of words, or in a sentence.
        if header.serves(maker) and (header.line == 1 or (header.width > 1 and not header.spaced)):
            return "csv"
    may_be_header = "\t" in lines[0] if named_text else _LIKE_A_HEADER.match(lines[0])
    if may_be_header:
        raise InputError(
            f"{maker.source}: its first line, {lines[0][:80]!r}, may be a prompt or a table's header; "
            "pass --format text, or name the column with --prompt-field"
        )
    return "text"


def _read_text(lines: Iterable[str], maker: PromptMaker) -> Iterator[Prompt]:
    for number, line in enumerate(lines, 1):
        if not line.isascii() and (flaw := flaw_in(line)):
            yield maker.failed(number, flaw)
        elif (text := line.lstrip("\ufeff").strip()) and not FRAME.fullmatch(text):
            yield maker.from_json(text, number)
