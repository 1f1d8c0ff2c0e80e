"""Reading an answer's text: structured output, and tool calls that were written as text."""

import json
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import suppress
from os import PathLike
from typing import Any

from streamflow.errors import ConfigError
from streamflow.llm.schema import MismatchError, PythonType, Schema, parse_json

_ANNOTATIONS = {"$schema", "$id", "$comment", "title", "description", "default", "examples"}

# The marks that open a list of calls, or one call. JSON with a "name" follows, or else the name and then its arguments.
_CALL_OPENINGS = (
    *("<tool_call>", "<tool_calls>", "<function_call>", "<function_calls>"),  # Qwen, GLM, Hermes, Hunyuan, OLMo
    *("<|python_tag|>", "<|python_start|>", "[TOOL_CALLS]"),  # Llama 3, Llama 4, Mistral
    *("<|tool_call|>", "<|tool_call_start|>", "<TOOLCALL>", "<|plugin|>"),  # Granite and Phi, LFM, Nemotron, InternLM
    *("<longcat_tool_call>", "<|START_ACTION|>", "<|tools_prefix|>"),  # LongCat, Command, Apertus
    *("<tool_calls:opensource>", "<tool_call:opensource>", "<|content_invoke_tool_json|>"),  # Hunyuan 3, Inkling
)
# The marks that a call's name follows directly, as patterns. FULL stands for DeepSeek's full-width bar.
_BEFORE_NAME = (
    r"<function=",  # Qwen Coder, Llama, Seed
    r"<FULLtool▁call▁beginFULL>\s*(?:function\s*<FULLtool▁sepFULL>)?",  # DeepSeek V3 and V3.1
    r'<(?:FULL+\s?DSML\s?FULL+\s?|\w+:)?(?:invoke|function) name="?',  # DeepSeek V3.2 and V4, MiniMax, Step
    r"<\|tool_call_begin\|>\s*(?:functions\.)?",  # Kimi K2
    r'<\|open\|>call tool="',  # Kimi K3
    r"(?:<\|tool_call>|<start_function_call>)\s*call:",  # Gemma 4, FunctionGemma
    r"```tool_(?:code|call)\s+(?:print\()?(?:\w+\.)?",  # Gemma 3
    r"to=functions\.",  # gpt-oss
)
_MARK_STARTS = ("<", "[TOOL", "```tool_", "to=")  # each mark above starts with one of these
_NAME = r"([\w-]{1,64})"
# Calls in no family's own marks, which count only if they name a tool that was offered. A pattern is sought only in
# a text that holds one of the strings before it, since finding those is far quicker.
_LOOSE_CALLS = {
    # after or inside any tag that speaks of tools, as in <tool_use><name>NAME and <invoke name='NAME'>
    ("<",): rf"""(?<!`)<[^<>\s]{{0,24}}(?i:tool|function|invoke)[^<>\s=]{{0,24}}(?:\s+name)?\s*[=>]"""
    rf"""(?:<name>|[\s\[{{"']|name["']\s*:){{0,16}}{_NAME}["']?\s*[<>({{:,]""",
    # an object that starts a line or follows a mark, whole or not
    ("name", "tool", "function"): rf"""(?m)(?:^|>|functools)[ \t\[]{{0,9}}\{{\s*"""
    r"""(?:"(?:type|id)"\s*:\s*"[\w-]{1,64}",\s*){0,2}"""
    rf"""["'](?:name|tool|tool_name|function)["']\s*:\s*["'](?:functions\.)?{_NAME}["']\s*,\s*"""
    r"""["'](?:arguments|args|parameters|input)["']\s*:(?!\s*\{\s*"type"\s*:\s*"object")""",
    ("{", "="): rf'\A{_NAME}\s*(?:\{{\s*"\w+"\s*:(?s:.*)\}}|\(\w+=.*\))\Z',  # the whole answer
    (")]",): rf"\[{_NAME}\(\w+=[^\[\n]*\)\]\Z",
    ("to=",): r"to=functions\.([\w-]{1,64}?)json\b",  # gpt-oss, with its special tokens stripped
}
# What is left of a call at the start of an answer, once a server has stripped its special tokens.
_BARE_CALLS = (
    rf"{_NAME}\s*(?:<arg_key>|\[ARGS\])",  # GLM, Mistral
    rf"(?:call:|functions\.){_NAME}(?::\d+)?\s*\{{",  # Gemma 4, Kimi K2
    rf"\[\s*{_NAME}\(\s*(?:\w+\s*=|\))",  # Llama 3.2 and 4
)
_OPENING = "|".join(map(re.escape, _CALL_OPENINGS))
_NAME_MARK = "|".join(_BEFORE_NAME).replace("FULL", "[|\N{FULLWIDTH VERTICAL LINE}]")
_MARKED_CALL = rf"(?<!`)(?:(?:{_NAME_MARK}){_NAME}|(?:{_OPENING})\s*\[?{_NAME}\s*(?:[<({{\[]|\Z))"
_JSON_NAME = rf'"(?:tool_)?name"\s*:\s*"{_NAME}"'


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
        return self.read(text)[0]

    def read(self, text: str) -> tuple[Any, Any]:
        """What `parse` gives, and the same as an instance of the user's type. For a JSON Schema they are one."""
        value = parse_json(_unfenced(text), "the answer")
        self.schema.check(value)
        return value, value if self._type is None else self._type.convert(value)


def call_in_text(text: str, names: Container[str] | None = None) -> str | None:
    """The tool's name, if `text` holds a call that a server failed to parse, in the marks of any open model.

    It must name one of `names`, unless that is None or the text opens with the marks of a call.
    """
    if not _holds(text, "{<[`="):
        return None
    for name, certain in _written_calls(text.strip()):
        if certain or names is None or name in names:
            return name
    if names is None:
        return None
    patterns = (pattern for needed, pattern in _LOOSE_CALLS.items() if _holds(text, needed))
    loose = (found[1] for pattern in patterns for found in re.finditer(pattern, text.strip()))
    return next((name for name in loose if name in names), None)


def is_json(text: str) -> bool:
    """Whether `text` is one whole JSON value, in a code fence or bare."""
    try:
        parse_json(_unfenced(text), "the answer")
    except MismatchError:
        return False
    return True


def _written_calls(text: str) -> Iterator[tuple[str, bool]]:
    """The name in each thing that looks like a call, and whether it can be nothing else."""
    has_marks = _holds(text, _MARK_STARTS)
    for found in re.finditer(_MARKED_CALL, text) if has_marks else ():
        yield found[1] or found[2], found.start() == 0
    text = _unfenced(text)
    if has_marks and (opening := re.search(_OPENING, text)):
        for found in re.finditer(f"{_JSON_NAME}|(?:{_NAME_MARK}){_NAME}", text[opening.end() :]):
            yield found[1] or found[2], opening.start() == 0
    for pattern in _BARE_CALLS:
        if bare := re.match(pattern, text):
            yield bare[1], False
    if text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            if name := _called(json.JSONDecoder().raw_decode(text)[0]):  # more calls, or a closing tag, may follow
                yield name, False


def _holds(text: str, parts: Iterable[str]) -> bool:
    return any(map(text.__contains__, parts))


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
