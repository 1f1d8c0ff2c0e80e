"""Reads the tool calls and the answer out of a reply's text, whole or as it arrives."""

import json
import re
from collections.abc import Container
from typing import Any

from streamflow.llm.emitter import well_formed
from streamflow.llm.messages import FunctionCall, ToolCall
from streamflow.llm.model import Listener
from streamflow.wire.codec import new_call_id

# A call starts a line or follows a tag, so that one quoted inside a sentence is not run.
_CALL = re.compile(
    r'(?:<tool_call>\s{0,9}|^(?:```\w{0,9}\s{0,9})?[ \t]{0,9})(?P<json>\{\s*"name"\s*:\s*"(?P<name>[\w-]+)")',
    re.MULTILINE,
)
_CLOSING = re.compile(r"\s*(?:</tool_call>|```)?\s*")
_MAY_OPEN_CALL = re.compile(r"^[ \t]*[{`]|<", re.MULTILINE)
_ANSWER = re.compile(r'\s*\{\s*"answer"\s*:\s*"')
# Whole characters of a JSON string: not half an escape, nor the first half of a surrogate pair.
_CHARACTERS = re.compile(
    r'(?:[^"\\]+|\\["\\/bfnrt]|\\u[dD][89abAB]\w\w\\u[0-9a-fA-F]{4}|\\u(?![dD][89abAB])[0-9a-fA-F]{4})*+'
)
_LONGEST_OPENING = 64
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
        end += len(closing[0].rstrip()) if (closing := _CLOSING.match(text, end)) else 0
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
        self._listen, self._constrained = listen, constrained
        self._held = ""
        self._told = 0
        self._at = 0.0
        self._inside = self._stopped = False

    def sent(self, at: float) -> None:
        self._listen.sent(at)

    def chunk(self, at: float, text: str, thinking: str) -> None:
        self._at = at
        if not self._stopped:
            self._held += text
        text = "" if self._stopped else self._of_string() if self._constrained else self._before_call()
        self._told += len(text)
        self._listen.chunk(at, text, thinking)

    def finish(self, answer: str) -> None:
        """Pass on the rest of `answer`, now that it is known."""
        if rest := answer[self._told :]:
            self._listen.chunk(self._at, rest, "")

    def _of_string(self) -> str:
        if not self._inside:
            if not (opening := _ANSWER.match(self._held)):
                self._stopped = len(self._held) > _LONGEST_OPENING
                return ""
            self._held, self._inside = self._held[opening.end() :], True
        text, end = _unescape(self._held, 0)
        self._held = self._held[end:]
        self._stopped = self._held.startswith('"')
        return text

    def _before_call(self) -> str:
        # A character stands in for what was told, so that the middle of a line is not taken for its start.
        before = "." if self._told else ""
        seen = before + self._held
        suspect = next((m for m in _MAY_OPEN_CALL.finditer(seen) if _may_be_call(seen[m.start() :])), None)
        text = seen[len(before) : suspect.start() if suspect else None].rstrip()
        self._held = self._held[len(text) :]
        self._stopped = len(self._held) > _LONGEST_OPENING and bool(_CALL.search(seen))
        return text


def _may_be_call(rest: str) -> bool:
    return len(rest) <= _LONGEST_OPENING or bool(_CALL.match(rest))


def _unescape(text: str, start: int) -> tuple[str, int]:
    """As much of the JSON string at `start` as is whole, and where that ends."""
    whole = _CHARACTERS.match(text, start)
    assert whole is not None
    return well_formed(_decoder.decode(f'"{whole[0]}"')), whole.end()


def _call(name: str, value: dict[str, Any]) -> ToolCall:
    arguments = value.get("arguments", value.get("parameters")) or {}
    return ToolCall(new_call_id(), FunctionCall(name, arguments if isinstance(arguments, str) else _dump(arguments)))


def _dump(value: Any) -> str:
    return well_formed(json.dumps(value, ensure_ascii=False))
