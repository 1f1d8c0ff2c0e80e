"""Prompts from JSON Lines, from a JSON array and from a run of indented objects."""

import json
import math
import re
from collections.abc import Iterable, Iterator

import msgspec

from streamflow.jobs.inputs.options import LINE_LIMIT, TOO_DEEP, TOO_LONG
from streamflow.jobs.inputs.rows import PromptMaker, UnusableError
from streamflow.jobs.inputs.source import BLOCK, FRAME, flaw_in
from streamflow.jobs.prompt import InputError, Prompt

_BAD_JSON = (msgspec.DecodeError, UnicodeError, RecursionError)
_decode = msgspec.json.Decoder().decode
_scan = json.JSONDecoder().raw_decode
# What may stand between two rows of a document.
_GAP = re.compile(rf"(?:[\s,\ufeff]++|{FRAME.pattern})*+")
_TOKEN = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|[][{},]')


def read_lines(lines: Iterable[str], maker: PromptMaker) -> Iterator[Prompt]:
    """A prompt for each line that is not blank."""
    make = maker.from_json
    for number, line in enumerate(lines, 1):
        try:
            row = _decode(line)
        except _BAD_JSON:
            # Files that were joined end to end have a byte order mark at each seam.
            if (line := line.lstrip("\ufeff").strip()) and not FRAME.fullmatch(line):
                yield _parse(line, number, maker)
        else:
            yield make(row, number, len(line))


def _parse(text: str, line: int, maker: PromptMaker) -> Prompt:
    try:
        row = _decode(text)
    except _BAD_JSON:
        return _diagnose(text, line, maker)
    return maker.from_json(row, line, len(text))


def _diagnose(text: str, line: int, maker: PromptMaker) -> Prompt:
    """Parse with the standard library, which says better what is wrong, and knows the NaN of a missing value."""
    if flaw := flaw_in(text):
        return maker.failed(line, flaw)
    try:
        return maker.from_python(json.loads(text, parse_float=_finite, parse_constant=_finite), line)
    except json.JSONDecodeError as error:
        reason = f"not valid JSON: {error.msg.removesuffix(' at')} at character {error.pos + 1}"
        return maker.failed(line, UnusableError(reason))
    except RecursionError:
        return maker.failed(line, TOO_DEEP)
    except ValueError:
        return maker.failed(line, "a number is infinite or too long for JSON; write it as text")


def _finite(text: str) -> float:
    if math.isinf(value := float(text)):
        raise ValueError(text)
    return value


def read_document(chunks: Iterator[str], maker: PromptMaker) -> Iterator[Prompt]:
    """A prompt for each element of an array, or each of a run of objects, holding only one at a time.

    A malformed element fails its row if its brackets show where it ends, and otherwise the whole input.
    """
    text, place, line = "", 0, 1
    in_array = ended = False
    while True:
        gap = _GAP.match(text, place)
        assert gap is not None
        start = gap.end()
        line += text.count("\n", place, start)
        place = start
        if start < len(text) and text[start] == ("]" if in_array else "["):
            in_array, place = not in_array, start + 1
        elif start < len(text) and (end := _end_of_value(text, start)):
            yield _parse(text[start:end], line, maker)
            line, place = line + text.count("\n", start, end), end
        elif ended:
            if in_array or start < len(text):
                raise InputError(f"{maker.source}:{line}: the JSON is cut short, or a bracket or quote is not closed")
            return
        elif len(text) - start > LINE_LIMIT:
            raise InputError(f"{maker.source}:{line}: {TOO_LONG}, or a bracket in it is not closed")
        else:
            more = _read_on(chunks, len(text) - start)
            text, place, ended = text[start:] + more, 0, not more


def _read_on(chunks: Iterator[str], held: int) -> str:
    """More text, or none at the end. A large element is searched anew each time, so it must grow in proportion."""
    pieces, size = [], 0
    for chunk in chunks:
        pieces.append(chunk)
        size += len(chunk)
        if size and (held < 4 * BLOCK or size >= min(held, LINE_LIMIT - held + 1)):
            break
    return "".join(pieces)


def _end_of_value(text: str, start: int) -> int | None:
    """Where the value at `start` ends, or None if that is not in `text` yet."""
    if text[start] in '{"':
        try:
            return _scan(text, start)[1]
        except (ValueError, RecursionError) as error:
            if str(error).startswith("Unterminated string"):
                return None
    # It is malformed or incomplete, so count its brackets.
    depth = 0
    for token in _TOKEN.finditer(text, start):
        mark = text[token.start()]
        if mark in "]}," and depth == 0:
            return max(token.start(), start + 1)
        depth += (mark in "[{") - (mark in "]}")
        if mark in "]}" and depth == 0:
            return token.end()
    return None
