"""Prompts from JSON Lines, a JSON array, an object that holds such an array, or a run of indented objects."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec

from streamflow.jobs.inputs.fields import UnusableError, is_conversation
from streamflow.jobs.inputs.opening import listed
from streamflow.jobs.inputs.options import LINE_LIMIT, TOO_DEEP, TOO_LONG
from streamflow.jobs.inputs.rows import PromptMaker
from streamflow.jobs.inputs.source import BLOCK, FRAME, Content, flaw_in, split_lines
from streamflow.jobs.rows import InputError, Prompt

_BAD_JSON = (msgspec.DecodeError, UnicodeError, RecursionError)
_decode = msgspec.json.Decoder().decode
_scan = json.JSONDecoder().raw_decode
_skim = json.JSONDecoder(object_hook=len).raw_decode  # it keeps none of the objects that it passes
# What may stand between two rows of a document.
_GAP = re.compile(rf"(?:[\s,\ufeff]++|{FRAME.pattern})*+")
_TOKEN = re.compile(r'"(?:[^"\\\n]++|\\.)*+"?|[][{},]')
# What no JSON Lines file starts with: an array of objects, or a bracket alone on its line.
_DOCUMENT = re.compile(r'\[\s*\{|\[\s*\n|\[\s*]\s*$|\{\s*\n\s*"')
_KEY = re.compile(r'[\s,]*+("(?:[^"\\\n]++|\\.)*+")\s*+:\s*+')
_LIST = re.compile(r'\[\s*+(?=[{"\]])')
_LOOKAHEAD = 4 * 2**20
_NAMES_FOR_ROWS = frozenset(("data", "rows", "items", "records", "examples", "prompts", "questions", "instances"))


def read_jsonl(content: Content, maker: PromptMaker) -> Iterator[Prompt]:
    """JSON Lines, or a document that was given that name."""
    if _DOCUMENT.match(content.start()):
        return read_json(content, maker)
    return _read_lines(split_lines(content.text()), maker)


def read_json(content: Content, maker: PromptMaker) -> Iterator[Prompt]:
    """A document, or JSON Lines that were given that name."""
    start = content.start()
    if start.startswith("{") and (key := _key_of_rows(content, maker)) is not None:
        return _read_member(_Scanner(content.text(), maker.source), key, maker)
    if _DOCUMENT.match(start) or start.startswith("[") or start.partition("\n")[0].rstrip().endswith(("{", "[", ",")):
        return _read_document(_Scanner(content.text(), maker.source), maker)
    return _read_lines(split_lines(content.text()), maker)


def _read_lines(lines: Iterable[str], maker: PromptMaker) -> Iterator[Prompt]:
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


class _Scanner:
    """Steps through a JSON document, holding only one value of it at a time. It passes over commas."""

    def __init__(self, chunks: Iterator[str], source: str) -> None:
        self._chunks, self._source = chunks, source
        self._text, self._place, self._ended = "", 0, False
        self.line = 1

    def peek(self) -> str:
        """The next mark, or "" at the end."""
        while True:
            gap = _GAP.match(self._text, self._place)
            assert gap is not None
            self._move(gap.end())
            if self._place < len(self._text) or self._ended:
                return self._text[self._place : self._place + 1]
            self._read_on()

    def skip(self) -> None:
        """Pass the next mark."""
        if not self.peek():
            raise self.cut_short()
        self._place += 1

    def value(self, key: bool = False) -> str:
        """The text of the value or key that comes next. If it is malformed, its brackets show where it ends."""
        while not (self.peek() and (end := _end_of_value(self._text, self._place))):
            if self._ended:
                raise self.cut_short()
            if len(self._text) - self._place > LINE_LIMIT:
                raise InputError(f"{self._source}:{self.line}: {TOO_LONG}, or a bracket in it is not closed")
            self._read_on()
        text = self._text[self._place : end]
        self._move(end)
        if key:
            self.skip()
        return text

    def cut_short(self) -> InputError:
        return InputError(f"{self._source}:{self.line}: the JSON is cut short, or a bracket or quote is not closed")

    def _move(self, place: int) -> None:
        self.line += self._text.count("\n", self._place, place)
        self._place = place

    def _read_on(self) -> None:
        more = _read_on(self._chunks, len(self._text) - self._place)
        self._text, self._place, self._ended = self._text[self._place :] + more, 0, not more


def _read_document(scanner: _Scanner, maker: PromptMaker) -> Iterator[Prompt]:
    """A prompt for each element of an array, or each of a run of objects."""
    while mark := scanner.peek():
        if mark == "[":
            yield from _read_array(scanner, maker)
        else:
            line = scanner.line
            yield _parse(scanner.value(), line, maker)


def _read_array(scanner: _Scanner, maker: PromptMaker) -> Iterator[Prompt]:
    scanner.skip()
    while scanner.peek() != "]":
        line = scanner.line
        yield _parse(scanner.value(), line, maker)
    scanner.skip()


def _key_of_rows(content: Content, maker: PromptMaker) -> str | None:
    """If the input is one object that is no row itself but lists the rows, the JSON text of that list's key."""
    start = content.start()
    while True:  # it reads on only while in doubt, so that the first of a pipe's rows does not wait for others
        keys, lists, end = _members(start)
        if maker.serves(maker.respell(keys)) or any(is_conversation([first]) for _, first in lists.values()):
            return None
        found = [name for name, (_, first) in lists.items() if _holds_rows(name, first, len(keys), maker)]
        if end is not None and not (found and _GAP.fullmatch(start, end)):
            return None
        if len(start) >= _LOOKAHEAD or (more := content.start(1 if len(start) < BLOCK else len(start))) == start:
            break
        start = more
    if len(found) > 1:
        raise InputError(f"{maker.source} has several lists that may be its rows ({listed(found)}); save one alone")
    return lists[found[0]][0] if found else None


def _holds_rows(name: str, first: object, keys: int, maker: PromptMaker) -> bool:
    """Whether the list `name`, of an object with this many `keys`, is of rows."""
    if type(first) is dict and (maker.needs_prompt or maker.serves(maker.respell(first))):
        return True
    # Texts may be one row's tags, and objects that give no prompt its authors.
    return keys == 1 or name.lower() in _NAMES_FOR_ROWS or name == f"{maker.options.prompt_field}s"


def _members(text: str) -> tuple[list[str], dict[str, tuple[str, object]], int | None]:
    """Of the object that `text` starts with, as far as it is there: its keys, its lists and where it ends.

    A list is of objects or of texts, and comes with its key's JSON text and its first element.
    """
    keys, lists, place = [], {}, 1
    with suppress(ValueError, RecursionError):  # it is malformed, or goes on past the text
        while member := _KEY.match(text, place):
            keys.append(json.loads(member[1]))
            if opened := _LIST.match(text, member.end()):
                lists[keys[-1]] = member[1], None if text[opened.end()] == "]" else _scan(text, opened.end())[0]
            place = _skim(text, member.end())[1]
        return keys, lists, text.index("}", place) + 1
    return keys, lists, None


def _read_member(scanner: _Scanner, key: str, maker: PromptMaker) -> Iterator[Prompt]:
    """A prompt for each element of the list at `key`. What only a large file's end can show is refused there."""
    scanner.skip()
    is_read = False
    while scanner.peek() != "}":
        if (name := scanner.value(key=True)) == key and scanner.peek() == "[":
            yield from _read_array(scanner, maker)
            is_read = True
        elif _is_list_of_rows(scanner.value(), maker) and is_read:
            raise InputError(f"{maker.source} has several lists that may be its rows ({key}, {name}); save one alone")
    scanner.skip()
    if scanner.peek():
        raise InputError(f"{maker.source}:{scanner.line}: more follows the object whose {key} was read as the rows")


def _is_list_of_rows(text: str, maker: PromptMaker) -> bool:
    opened = _LIST.match(text)
    return opened is not None and maker.serves(maker.respell(_members(text[opened.end() :])[0]))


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
