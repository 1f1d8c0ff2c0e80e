"""The turns, messages and images of a row, as people and other tools write them. Trouble is a `ValueError`."""

import re
from base64 import b64encode
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec

from streamflow.jobs.inputs.options import LINE_LIMIT
from streamflow.llm.messages import (
    AssistantMessage,
    Content,
    ImagePart,
    ImageURL,
    Message,
    SystemMessage,
    TextPart,
    UserMessage,
    text_of,
)

_URL = re.compile(r"https?://|data:image/", re.IGNORECASE)
_IMAGE = re.compile(rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8[79]a)|(?P<webp>RIFF....WEBP)", re.DOTALL)
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_PLAIN: dict[str, Callable[[str], Message]] = {
    "system": SystemMessage,
    "user": UserMessage,
    "assistant": AssistantMessage,
}
_KINDS = {type(None): "null", bool: "true or false", str: "text", list: "a list", dict: "an object"}


class ImageFolder:
    """Where relative paths of images start. `before_reading` is called before each file is read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.before_reading: Callable[[], None] = lambda: None

    def url(self, place: str) -> str:
        """`place` if it is a URL, else the content of that file as a `data:` URL."""
        if _URL.match(place):
            return place
        path = self._path / place
        try:
            if not path.is_file():
                raise ValueError(f"there is no image file {str(path)[:200]!r}")
            self.before_reading()
            with path.open("rb") as file:
                return _data_url(file.read(LINE_LIMIT), repr(place))
        except OSError as error:
            raise ValueError(f"the image {place[:200]!r} cannot be read: {error.strerror}") from None


def kind_of(value: object) -> str:
    """What to call the type of a JSON value in a message."""
    return _KINDS.get(type(value), "a number")


def is_list_of(value: object, key: str) -> bool:
    """Whether `value` is a list that starts with an object that has `key`."""
    return type(value) is list and bool(value) and type(value[0]) is dict and key in value[0]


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
    """A conversation in a dataset's form, OpenAI's or TRL's."""
    messages: list[Message] = []
    called: dict[str, str] = {}
    for number, value in enumerate(values, 1):
        try:
            messages.append(_to_message(value, called, folder))
        except (ValueError, msgspec.ValidationError) as error:
            raise ValueError(f"message {number}: {error}") from None
    return messages


def _to_message(value: Any, called: dict[str, str], folder: ImageFolder) -> Message:
    if type(value) is not dict:
        raise ValueError(f"it must be an object with a role and content, not {kind_of(value)}")
    # Most messages are a role and some text, and need none of the conversions below.
    role, content = value.get("role"), value.get("content")
    if len(value) == 2 and type(role) is str and role in _PLAIN and type(content) is str and content.strip():
        return _PLAIN[role](content)
    # Parquet gives every message the keys of all of them, as nulls.
    fields = {key: item for key, item in value.items() if item is not None and key != "opaque"}
    role, content = str(fields.get("role", "")).strip().lower(), fields.setdefault("content", None)
    if role not in _ROLES:
        raise ValueError(f"its role must be system, user, assistant or tool, not {role[:40]!r}")
    fields["role"] = _ROLES[role]
    if role == "user":
        return UserMessage(_to_content(content, folder))
    if type(content) is list:
        fields["content"] = text_of(msgspec.convert(content, tuple[TextPart, ...]))
    if role == "tool":
        fields.setdefault("name", called.get(str(fields.get("tool_call_id"))))
    elif is_list_of(fields.get("tool_calls"), "function"):
        fields["tool_calls"] = [_with_text_arguments(call) for call in fields["tool_calls"]]
    message: Message = msgspec.convert(fields, Message)
    called.update((call.id, call.function.name) for call in getattr(message, "tool_calls", ()))
    return message


def _with_text_arguments(call: Any) -> Any:
    match call:
        case {"function": {"arguments": dict(arguments)} as function}:
            return {**call, "function": {**function, "arguments": msgspec.json.encode(arguments).decode()}}
    return call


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
