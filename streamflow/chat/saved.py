"""A chat as versioned JSON."""

from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from streamflow.atomic import atomic_write
from streamflow.errors import ConfigError
from streamflow.llm.messages import Message
from streamflow.llm.state import LoopState, Memory
from streamflow.llm.usage import Usage

VERSION = 1


class _Header(Struct, frozen=True):
    format: Literal["streamflow.chat"]
    version: int


class SavedChat(_Header, frozen=True, omit_defaults=True):
    """No code, model or key is saved, so a file cannot choose what runs or where the conversation is sent.

    `paused` is the run that waits for approval, without its transcript, which is `messages`.
    """

    messages: tuple[Message, ...]
    memory: Memory
    usage: Usage | None = None
    paused: LoopState | None = None


def encode(messages: tuple[Message, ...], memory: Memory, usage: Usage | None, paused: LoopState | None) -> str:
    chat = SavedChat("streamflow.chat", VERSION, messages, memory, usage, paused)
    return msgspec.json.format(msgspec.json.encode(chat)).decode() + "\n"


def decode(data: str | bytes, source: str) -> SavedChat:
    try:
        if (version := msgspec.json.decode(data, type=_Header).version) == VERSION:
            return msgspec.json.decode(data, type=SavedChat)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ConfigError(f"{source} is not a saved chat: {error}") from None
    raise ConfigError(f"{source} is a chat of version {version}, and this streamflow reads {VERSION}; upgrade it")


def write(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())
