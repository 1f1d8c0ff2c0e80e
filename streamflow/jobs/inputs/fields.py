"""A row's turns, messages, images, tools and parameters, as people, public datasets and batch files write them.

Trouble with any of them is a `ValueError`.
"""

import re
import sys
from base64 import b64encode
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from streamflow.jobs.inputs.opening import listed
from streamflow.jobs.inputs.options import LINE_LIMIT
from streamflow.llm.messages import (
    AssistantMessage,
    Content,
    ImagePart,
    ImageURL,
    Message,
    Record,
    SystemMessage,
    TextPart,
    UserMessage,
    text_of,
    unanswered_calls,
)
from streamflow.llm.model import ToolSpec

CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")

_URL = re.compile(r"https?://|data:image/", re.IGNORECASE)
_IMAGE = re.compile(rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)", re.DOTALL)
# OpenAI's roles, and ShareGPT's speakers.
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
}
_PLAIN: dict[str, Callable[[str], Message]] = {
    "system": SystemMessage,
    "user": UserMessage,
    "human": UserMessage,
    "assistant": AssistantMessage,
    "gpt": AssistantMessage,
}
_KINDS = {type(None): "null", bool: "true or false", str: "text", list: "a list", dict: "an object"}
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
# The job decides these. A row that set one would change the model, the conversation or the number of answers.
_NO_PARAMETERS = frozenset(
    ("model", "messages", "input", "system", "instructions", "tools", "stream", "stream_options", "n")
)


class UnusableError(ValueError):
    """The row has nothing from which to make a prompt."""


class ImageFolder:
    """Where relative paths of images start. `pause` is called before each file is read."""

    def __init__(self, path: str | Path, pause: Callable[[], None] = lambda: None) -> None:
        self._path, self._pause = path, pause

    def url(self, place: str) -> str:
        """`place` if it is a URL, else the content of that file as a `data:` URL."""
        return place if _URL.match(place) else _data_url(self.read(place), repr(place))

    def read(self, place: str) -> bytes:
        path = Path(self._path, place)
        try:
            if not path.is_file():
                raise ValueError(f"there is no image file {str(path)[:200]!r}")
            self._pause()  # a block of short lines may name gigabytes of images
            with path.open("rb") as file:
                return file.read(LINE_LIMIT)
        except OSError as error:
            raise ValueError(f"the image {place[:200]!r} cannot be read: {error.strerror}") from None


def is_instance(value: object, package: str, name: str) -> bool:
    """Whether `value` is of a class in an optional package, which is not imported to find out."""
    return package in sys.modules and isinstance(value, getattr(sys.modules[package], name))


def kind_of(value: object) -> str:
    """What to call the type of a JSON value in a message."""
    return _KINDS.get(type(value), "a number")


def is_list_of(value: object, key: str | None) -> bool:
    """Whether `value` is a list that starts with an object, which has `key` if one is given."""
    return type(value) is list and bool(value) and type(value[0]) is dict and (key is None or key in value[0])


def is_conversation(value: Any) -> bool:
    return is_list_of(value, "role") or (is_list_of(value, "from") and "value" in value[0])


def to_turns(value: Any, folder: ImageFolder) -> tuple[Content, ...]:
    """A prompt, which is one turn or a list of them."""
    if type(value) is list and value and not is_list_of(value, "type"):
        return tuple([_to_content(turn, folder) for turn in value])
    return (_to_content(value, folder),)


def _to_content(value: Any, folder: ImageFolder) -> Content:
    if type(value) is str and value.strip():
        return value
    if is_list_of(value, "type"):
        return tuple(_to_part(part, folder) for part in value)
    if value is None or value == [] or type(value) is str:
        raise ValueError("the prompt is empty")
    raise ValueError(f"a prompt must be text or a list of texts, not {kind_of(value)}")


def _to_part(value: Any, folder: ImageFolder) -> TextPart | ImagePart:
    part: TextPart | ImagePart = msgspec.convert(value, TextPart | ImagePart)
    if isinstance(part, TextPart):
        return part
    return ImagePart(ImageURL(folder.url(part.image_url.url), part.image_url.detail))


def to_messages(values: list[Any], folder: ImageFolder) -> list[Message]:
    """A conversation in a dataset's form, OpenAI's, TRL's or ShareGPT's."""
    messages: list[Message] = []
    for number, value in enumerate(values, 1):
        try:
            messages.append(_to_message(value, messages, folder))
        except (ValueError, msgspec.MsgspecError) as error:
            raise ValueError(f"message {number}: {error}") from None
    return messages


def _to_message(value: Any, earlier: list[Message], folder: ImageFolder) -> Message:
    if type(value) is not dict:
        raise ValueError(f"it must be an object with a role and content, not {kind_of(value)}")
    # Most messages are a role and some text, and need none of the conversions below.
    role, content = value.get("role") or value.get("from"), value.get("content", value.get("value"))
    plain = _PLAIN.get(role) if type(role) is str else None
    if plain and len(value) == 2 and type(content) is str and content.strip():
        return plain(content)
    # Parquet gives every message the keys of all of them, as nulls.
    fields = {key: item for key, item in value.items() if item is not None and key != "opaque"}
    speaker = str(role or "").strip().lower()
    if speaker not in _ROLES:
        raise ValueError(f"its role must be system, user, assistant or tool, not {speaker[:40]!r}")
    fields["role"], fields["content"] = _ROLES[speaker], content
    if fields["role"] == "user":
        return UserMessage(_to_content(content, folder))
    if type(content) is list:
        fields["content"] = text_of(msgspec.convert(content, tuple[TextPart, ...]))
    if speaker == "function_call":  # ShareGPT has the call, or a list of them, as JSON text
        called = msgspec.json.decode(str(content).rpartition("</think>")[2])
        fields["content"] = None
        fields["tool_calls"] = [{"function": each} for each in (called if type(called) is list else [called])]
    if fields["role"] == "tool":
        _pair_with_call(fields, earlier)
    elif is_list_of(fields.get("tool_calls"), "function"):
        fields["tool_calls"] = [
            _to_call(call, f"call_{len(earlier)}_{n}") for n, call in enumerate(fields["tool_calls"])
        ]
    message: Message = msgspec.convert(fields, Message)
    return message


def _pair_with_call(fields: dict[str, Any], earlier: list[Message]) -> None:
    """Fill in what a tool's result leaves out. With no id, it answers the first call that is still open."""
    for call in unanswered_calls(earlier):
        if fields.setdefault("tool_call_id", call.id) == call.id:
            fields.setdefault("name", call.function.name)
            return


def _to_call(call: Any, spare_id: str) -> Any:
    match call:
        case {"function": dict(function)}:
            arguments = function.get("arguments", {})
            text = msgspec.json.encode(arguments).decode() if type(arguments) is dict else arguments
            return {**call, "id": call.get("id") or spare_id, "function": {**function, "arguments": text}}
    return call


def take_turns(messages: list[Message], regenerate: str | None) -> tuple[Content, ...]:
    """Remove and return the user's turns that are to be asked: a closing one, or those that `regenerate` names."""
    asked = [(place, message.content) for place, message in enumerate(messages) if type(message) is UserMessage]
    if regenerate != "all":
        asked = asked[-1:]
    if not asked or (regenerate is None and asked[0][0] != len(messages) - 1):
        return ()
    del messages[asked[0][0] :]
    return tuple(turn for _, turn in asked)


def repeats_first_turn(prompt: Any, messages: list[Message]) -> bool:
    """Whether `prompt` is the conversation's first user turn, but for case and spaces, or the messages up to it."""
    if is_conversation(prompt):
        prompt = next((turn.get("content") for turn in prompt if type(turn) is dict and turn.get("role") == "user"), "")
    first = next((text_of(message.content) for message in messages if type(message) is UserMessage), None)
    return type(prompt) is str and first is not None and prompt.casefold().split() == first.casefold().split()


def last_exchange(messages: Sequence[Message]) -> dict[str, str]:
    """The last user message as `prompt` and, if the conversation ends in one, the `answer`."""
    asked = [message.content for message in messages if isinstance(message, UserMessage)]
    exchange = {"prompt": text_of(asked[-1])} if asked else {}
    if messages and messages[-1].role == "assistant":
        exchange["answer"] = Record(tuple(messages)).answer
    return exchange


def to_images(value: Any, folder: ImageFolder) -> tuple[ImagePart, ...]:
    """One image or a list of them. Files are read now, so that a changed image makes a changed prompt."""
    images, size = [], 0
    for item in value if type(value) is list else [value]:
        if type(item) is not str:
            raise ValueError(f"an image must be a path or a URL, not {kind_of(item)}")
        url = folder.url(item.strip())
        if (size := size + len(url)) > LINE_LIMIT:
            raise ValueError("the row's images are larger than the limit of 64 MiB")
        images.append(ImagePart(ImageURL(url)))
    return tuple(images)


def inline_images(value: Any) -> Any:
    """Turn images given as bytes, or as Hugging Face's `{"bytes", "path"}`, into `data:` URLs."""
    match value:
        case list() | tuple():
            return [inline_images(item) for item in value]
        case bytes(data) | {"bytes": bytes(data)}:
            return _data_url(data, "the image")
        case {"path": str(path)}:
            return path
    return value


def _data_url(data: bytes, name: str) -> str:
    # Going by content keeps a row from having any other file on this machine sent to the provider.
    if not (image := _IMAGE.match(data)):
        raise ValueError(f"{name} is no PNG, JPEG, GIF or WebP image")
    if len(data) > LINE_LIMIT * 3 // 4:
        raise ValueError(f"{name} is larger, once encoded, than the limit of 64 MiB")
    return f"data:image/{image.lastgroup};base64,{b64encode(data).decode()}"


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
