"""Telling an input's format, from its name and first lines, and handing it to that format's reader."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import PurePath

from streamflow.jobs.inputs.json_rows import read_document, read_lines
from streamflow.jobs.inputs.options import TOO_LONG, Format
from streamflow.jobs.inputs.parquet import read_parquet
from streamflow.jobs.inputs.rows import PromptMaker
from streamflow.jobs.inputs.source import BLOCK, FRAME, NOT_TEXT, OVERLONG, UNDECODABLE, Source, decode, split_lines
from streamflow.jobs.inputs.tables import HEADER_SEARCH, is_header, read_header, read_table
from streamflow.jobs.prompt import InputError, Prompt

_SUFFIXES: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
}
_FOREIGN = {
    b"PK\x03\x04": "a ZIP archive or a workbook; unpack it, or save the sheet as CSV UTF-8",
    b"\xd0\xcf\x11\xe0": "an Office document; save it as CSV UTF-8",
    b"\x28\xb5\x2f\xfd": "compressed with zstd; pipe it through zstdcat",
    b"\xfd7zXZ": "compressed with xz; pipe it through xzcat",
    b"BZh91AY": "compressed with bzip2; pipe it through bzcat",
    b"%PDF-": "a PDF; save its prompts as text",
    b"{\\rtf": "rich text; save it as plain text",
}
_JSON_ARRAY = re.compile(r'\[\s*([]{"]|$)')
_JSON_OBJECT = re.compile(r"""\{\s*(["'}]|$)""")
# What no JSON Lines file starts with: an array of objects, or a bracket alone on its line.
_JSON_DOCUMENT = re.compile(r'\[\s*\{|\[\s*\n|\[\s*]\s*$|\{\s*\n\s+"')
_LIKE_A_HEADER = re.compile(r'"|.*\t|[\w -]*([,;|]\w[\w -]*)+$')


def read_source(source: Source, maker: PromptMaker) -> Iterator[Prompt]:
    """The prompts of `source`, in order."""
    suffix = PurePath(source.name.lower().removesuffix(".gz")).suffix
    kind = maker.options.format or _SUFFIXES.get(suffix)
    plain_parquet = source.peek().startswith(b"PAR1")
    blocks = source.blocks()
    head = next(blocks, b"")
    for magic, what in _FOREIGN.items():
        if head.startswith(magic):
            raise InputError(f"{source.name} is {what}")
    if kind == "parquet" or head.startswith(b"PAR1\x15"):
        return read_parquet(source, chain([head], blocks), maker, seekable=plain_parquet and source.size is not None)

    chunks = decode(head, chain([head], blocks), maker.options.encoding)
    start = _first_lines(chunks)
    chunks = chain([start], chunks)
    start = start.lstrip()
    if fence := FRAME.match(start):
        start = start[fence.end() :].lstrip()
    if kind is None and "\0" in start and suffix != ".txt":
        raise InputError(f"{source.name} is not text; if it is, name its --encoding and --format")
    kind = kind or _guess(start, maker, named_text=suffix == ".txt")
    if kind == "text":
        return _read_text(split_lines(chunks), maker)
    if kind in ("csv", "tsv"):
        return read_table(split_lines(chunks), maker)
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
    lines = start.split("\n", HEADER_SEARCH)[:HEADER_SEARCH]
    if _JSON_ARRAY.match(lines[0]) or _JSON_OBJECT.match(lines[0]):
        return "json"
    if not named_text and any(line.startswith('{"') for line in lines):
        return "jsonl"
    headers = (read_header(line, number, maker) for number, line in enumerate(lines, 1))
    # A line of prose may well hold ", prompt," too, but not as often as a header has commas.
    if any(is_header(header, maker) and (header.line == 1 or not header.spaced) for header in headers):
        return "csv"
    options = maker.options
    if options.delimiter or options.header_line or options.prompt_field != "prompt":
        return "csv"
    if ("\t" in lines[0] if named_text else _LIKE_A_HEADER.match(lines[0])) and lines[0].strip():
        raise InputError(
            f"{maker.source}: its first line, {lines[0][:80]!r}, may be a prompt or a table's header; "
            "pass --format text, or name the column with --prompt-field"
        )
    return "text"


def _read_text(lines: Iterable[str], maker: PromptMaker) -> Iterator[Prompt]:
    for number, line in enumerate(lines, 1):
        if UNDECODABLE in line or line == OVERLONG:
            yield maker.failed(number, TOO_LONG if line == OVERLONG else NOT_TEXT)
        elif (text := line.lstrip("\ufeff").strip()) and not FRAME.fullmatch(text):
            yield maker.from_json(text, number)
