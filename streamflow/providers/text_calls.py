"""Reads the tool calls and the answer out of a reply's text, whole or as it arrives."""

import json
import re
from collections.abc import Container
from typing import Any

from streamflow.llm.messages import FunctionCall, ToolCall, well_formed
from streamflow.llm.model import Listener
from streamflow.wire.replies import call_id

# A call starts a line or follows a tag, so that one quoted inside a sentence is not run.
_OPENING = re.compile(
    r'(?:<tool_call>\s{0,9}|^(?:```\w{0,9}\s{0,9})?[ \t]{0,9})(?P<json>\{\s{0,16}"name"\s{0,9}:)', re.MULTILINE
)
_LONGEST_OPENING = 64
_MAY_BE_OPENING = re.compile(r"<|^[ \t]{0,9}(?:[{`]|\Z)", re.MULTILINE)
_CALL = re.compile(_OPENING.pattern + r'\s*"(?P<name>[\w-]+)"', re.MULTILINE)
_CLOSING = re.compile(r"\s*(?:</tool_call>|```)")
_ANSWER = re.compile(r'\s*\{\s*"answer"\s*:\s*"')
# Whole characters of a JSON string: not half an escape, nor the first half of a surrogate pair.
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|\\u(?i:(?!d[89ab])[0-9a-f]{4}))*+'
)
_LONGEST_ESCAPE = len(r"\ud83d\ude00")
_decoder = json.JSONDecoder(strict=False)


def read_free(text: str, names: Container[str]) -> tuple[str, tuple[ToolCall, ...]]:
    """The text before the first call, and the calls. What follows them was written without their results."""
    calls: list[ToolCall] = []
    said, end = text, 0
    while found := _CALL.search(text, end):
        if calls and text[end : found.start()].strip():
            break
        try:
            value, end = _decoder.raw_decode(text, found.start("json"))
        except (ValueError, RecursionError):
            if found["name"] not in names:
                break
            # Passed on as it is, so that the model is told what is wrong with it.
            value, end = {"arguments": text[found.start("json") :]}, len(text)
        if "arguments" not in value and (found["name"] not in names or value.keys() - {"name", "parameters"}):
            break  # some other JSON that has a name
        if not calls:
            said = text[: found.start()].rstrip()
        calls.append(_call(found["name"], value))
        if closing := _CLOSING.match(text, end):
            end = closing.end()
    return said, tuple(calls)


def read_constrained(text: str, output_schema: object) -> tuple[str, tuple[ToolCall, ...]]:
    """The answer or the call in a reply that was to be `{"answer": ...}` or `{"name": ..., "arguments": ...}`."""
    try:
        value = _decoder.decode(text)
    except (ValueError, RecursionError):
        opening = _ANSWER.match(text)  # of an answer that was cut off
        return _unescape(text, opening.end())[0] if opening else text, ()
    match value:
        case {"answer": str(answer)} if output_schema is None:
            return well_formed(answer), ()
        case {"answer": answer}:
            return _dump(answer), ()
        case {"name": str(name), "arguments": _}:
            return "", (_call(name, value),)
    return text, ()


class LiveAnswer(Listener):
    """Passes on one attempt's answer as it comes, and holds back whatever may turn out to be a call."""

    def __init__(self, listen: Listener, constrained: bool) -> None:
        self._listen = listen
        self._reader = _InsideAnswer() if constrained else _BeforeCall()
        self._told = 0
        self._at = 0.0

    def sent(self, at: float) -> None:
        self._listen.sent(at)

    def chunk(self, at: float, text: str, thinking: str) -> None:
        text = "" if self._reader.stopped else self._reader.feed(text)
        self._at = at
        self._told += len(text)
        self._listen.chunk(at, text, thinking)

    def finish(self, answer: str) -> None:
        """Pass on the rest of `answer`, now that it is known."""
        if rest := answer[self._told :]:
            self._listen.chunk(self._at, rest, "")


class _InsideAnswer:
    """The string in `{"answer": "..."}`, a piece at a time. Once `stopped`, only the whole reply can tell more."""

    def __init__(self) -> None:
        self.stopped = self._inside = False
        self._held = ""

    def feed(self, text: str) -> str:
        self._held += text
        if not self._inside:
            if not (opening := _ANSWER.match(self._held)):
                self.stopped = len(self._held) > _LONGEST_OPENING
                return ""
            self._held, self._inside = self._held[opening.end() :], True
        text, end = _unescape(self._held, 0)
        self._held = self._held[end:]
        self.stopped = self._held.startswith('"') or len(self._held) >= _LONGEST_ESCAPE
        return text


class _BeforeCall:
    """The text before the first call, a piece at a time. Once `stopped`, only the whole reply can tell more."""

    def __init__(self) -> None:
        self.stopped = False
        self._held = "\n"  # its first character has been dealt with, and shows whether the next starts a line
        self._blank: list[str] = []  # white space, which is dropped if a call follows it

    def feed(self, text: str) -> str:
        seen = self._held + text
        opening = _OPENING.search(seen, 1) if '"name"' in seen else None
        self.stopped = opening is not None
        suspect = opening or _MAY_BE_OPENING.search(seen, max(1, len(seen) - _LONGEST_OPENING))
        end = suspect.start() if suspect else len(seen)
        free, self._held = seen[1:end], seen[end - 1 :]
        if not (words := free.rstrip()):
            self._blank.append(free)
            return ""
        blank, self._blank = self._blank, [free[len(words) :]]
        return "".join(blank) + words


def _unescape(text: str, start: int) -> tuple[str, int]:
    """As much of the JSON string at `start` as is whole, and where that ends."""
    whole = _CHARACTERS.match(text, start)
    assert whole is not None
    return well_formed(_decoder.decode(f'"{whole[0]}"')), whole.end()


def _call(name: str, value: dict[str, Any]) -> ToolCall:
    arguments = value.get("arguments", value.get("parameters")) or {}
    text = well_formed(arguments) if isinstance(arguments, str) else _dump(arguments)
    return ToolCall(call_id(), FunctionCall(well_formed(name), text))


def _dump(value: Any) -> str:
    return well_formed(json.dumps(value, ensure_ascii=False))
