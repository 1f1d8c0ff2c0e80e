"""The rows of public datasets and batch files: Alpaca, OpenAI's batch lines, and a row's tools and parameters.

ShareGPT differs only in its messages, so it is in `content`. Trouble with a row is a `ValueError`.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import msgspec

from streamflow.jobs.inputs.content import is_list_of, kind_of
from streamflow.jobs.inputs.opening import listed
from streamflow.llm.messages import AssistantMessage, Message, UserMessage
from streamflow.llm.model import ToolSpec

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")

_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
# The job decides these. A row that set one would change the model, the conversation or the number of answers.
_NO_PARAMETERS = frozenset(
    ("model", "messages", "input", "system", "instructions", "tools", "stream", "stream_options", "n")
)


class UnusableError(ValueError):
    """The row has nothing from which to make a prompt."""


def is_alpaca(columns: Iterable[str]) -> bool:
    """Whether these are Alpaca's columns. An `instruction` beside others, such as Dolly's `context`, may need them."""
    names = set(map(str.lower, columns))
    return "instruction" in names and ("input" in names or names <= {"instruction", "output", "system", "history"})


def read_alpaca(row: dict[str, Any]) -> tuple[list[Message], Any]:
    """The earlier exchanges of an Alpaca row, and its prompt: the instruction, a blank line and any input."""
    values = {name.lower(): value for name, value in row.items()}
    messages: list[Message] = []
    for asked, said in msgspec.convert(values["history"], list[tuple[str, str]]) if values.get("history") else ():
        messages += UserMessage(asked), AssistantMessage(said)
    instruction, given = values["instruction"], values.get("input")
    if type(instruction) is not str or given is None:
        return messages, instruction
    text = given if type(given) is str else msgspec.json.encode(given).decode()
    return messages, f"{instruction}\n\n{text}" if instruction.strip() and text.strip() else instruction + text.strip()


def is_batch_line(row: dict[str, Any]) -> bool:
    return "custom_id" in row and type(row.get("body")) is dict


def read_batch_line(row: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """A line of OpenAI's batch input as a row with `messages`, and the request's parameters."""
    body = {name: value for name, value in row["body"].items() if value is not None}
    if type(body.get("messages")) is not list:
        raise UnusableError(f"a batch line must be for /v1/chat/completions, not {str(row.get('url'))[:60]!r}")
    columns = {name: value for name, value in row.items() if name not in ("method", "url", "body")}
    columns |= {name: body.pop(name) for name in ("model", "messages", "tools") if name in body}
    return columns, to_parameters({name: value for name, value in body.items() if not name.startswith("stream")})


def to_parameters(value: Any) -> dict[str, Any] | None:
    """A row's request parameters, from an object or its JSON text."""
    if type(value) is str:
        value = msgspec.json.decode(value) if value.strip() else None
    if value is None:
        return None
    if type(value) is not dict:
        raise ValueError(f"the parameters must be an object, not {kind_of(value)}")
    parameters: dict[str, Any] = _without_nulls(value)
    if parameters.get("n") == 1:
        del parameters["n"]
    if taken := _NO_PARAMETERS.intersection(parameters):
        raise UnusableError(f"a row's parameters cannot set {listed(sorted(taken))}, which the job decides")
    return parameters or None


def to_tools(value: Any) -> tuple[ToolSpec, ...]:
    """The tools that a list, or its JSON text, defines. A value of any other shape, such as names, gives none."""
    if type(value) is str and value.lstrip().startswith("["):
        try:
            value = msgspec.json.decode(value)
        except (msgspec.DecodeError, RecursionError):
            return ()
    if not any(is_list_of(value, key) for key in ("function", *_SCHEMA_KEYS)):
        return ()
    return _defined_by(msgspec.json.encode(value))


@lru_cache(maxsize=16)  # many rows have the tools of the one before
def _defined_by(text: bytes) -> tuple[ToolSpec, ...]:
    definitions = _without_nulls(msgspec.json.decode(text))
    tools = tuple(_to_tool(each, number) for number, each in enumerate(definitions, 1))
    if len({tool.name for tool in tools}) < len(tools):
        raise ValueError("two of the row's tools have the same name")
    return tools


def _to_tool(value: Any, number: int) -> ToolSpec:
    match value.get("function", value) if type(value) is dict else value:
        case {"name": str(name)} as function:
            schema = next((function[key] for key in _SCHEMA_KEYS if key in function), None) or {"properties": {}}
            if type(schema) is dict and schema.get("type", "object" if "properties" in schema else None) == "object":
                return ToolSpec(name, str(function.get("description", "")), {"type": "object", **schema})
    raise UnusableError(
        f"tool {number} needs a name, and parameters that are the JSON Schema of an object; "
        "mend it, or send no row's tools with --tools-field ''"
    )


def _without_nulls(value: Any) -> Any:
    """Parquet, and JSON that was made from it, gives each object the keys of all the others, as nulls."""
    if type(value) is dict:
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if type(value) is list else value
