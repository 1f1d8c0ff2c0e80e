"""Reading an answer's text: structured output, and tool calls that were written as text."""

import re
from collections.abc import Container, Mapping
from os import PathLike
from typing import Any

from streamflow.errors import ConfigError
from streamflow.llm.schema import MismatchError, PythonType, Schema, parse_json

_ANNOTATIONS = {"$schema", "$id", "$comment", "title", "description", "default", "examples"}
_CALL_MARKER = re.compile(r"<tool_call>|<\|python_tag\|>|\[TOOL_CALLS\]")
_TAGGED_NAME = re.compile(r'"name"\s*:\s*"([\w-]+)"|<function=([\w-]+)>')


class OutputSchema:
    """The shape of a structured answer: a JSON Schema, or a msgspec, dataclass or pydantic type."""

    def __init__(self, shape: Any) -> None:
        if isinstance(shape, str | PathLike):
            raise ConfigError("output_schema takes a JSON Schema as a dict, or a type; load the JSON first")
        self._type = None if isinstance(shape, Mapping) else PythonType(shape, "answer")
        self.schema = Schema(
            self._type.json_schema("output_schema") if self._type else shape, "output_schema", "answer"
        )
        self.json = self.schema.json
        if self.schema.passes_anything and not self.json.keys() <= _ANNOTATIONS:
            raise ConfigError(
                f"output_schema constrains nothing, as its keys are only {', '.join(self.json)}; give a JSON Schema, "
                'with no wrapper around it, such as {"type": "object", "properties": {...}}'
            )

    def parse(self, text: str) -> Any:
        """The JSON value in `text`, as the model wrote it. Raises `MismatchError`."""
        value = parse_json(_unfenced(text), "the answer")
        self.schema.check(value)
        if self._type is not None:
            self._type.convert(value)
        return value


def call_in_text(text: str, names: Container[str] | None = None) -> str | None:
    """The tool's name, if `text` is a call written as an answer: to one of `names`, or with None to any tool."""
    if "{" not in text and "<" not in text:  # most answers are prose, and one character is the quickest to seek
        return None
    text = _unfenced(text)
    name = None
    if marker := _CALL_MARKER.search(text):
        if tagged := _TAGGED_NAME.search(text, marker.end()):
            name = tagged[1] or tagged[2]
    elif text.startswith(("{", "[")):
        try:
            name = _called(parse_json(text, "the answer"))
        except MismatchError:
            return None
    return name if name and (names is None or name in names) else None


def _called(value: Any) -> str | None:
    match value:
        case {"name": str(name), "arguments": _} | {"name": str(name), "parameters": dict()}:
            return None if "description" in value else name  # with one, it defines a tool
        case [inner, *_] | {"tool_calls": [inner, *_]} | {"function": inner}:
            return _called(inner)
    return None


def _unfenced(text: str) -> str:
    text = text.strip()
    if text.startswith("```") and text.endswith("```"):
        return text[3:-3].removeprefix("json").strip()
    return text
