"""One row's conversation or fields, as a terminal or a page shows it."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from streamflow.llm.messages import AssistantMessage, Message, TextPart, ToolMessage

_PASSAGE_CHARS = 4000
_EXCERPT_CHARS = 16_000
_EXCERPT_PASSAGES = 40


def passages(messages: Iterable[Message]) -> Iterator[tuple[str, str]]:
    """Each piece of a conversation with its label: a role, or `thinking`, `call`, `result` or `error`."""
    for message in messages:
        if isinstance(message, AssistantMessage):
            if message.thinking:
                yield "thinking", message.thinking
            if message.content or not message.tool_calls:
                yield "assistant", message.content or ""
            yield from (("call", f"{call.function.name}({call.function.arguments})") for call in message.tool_calls)
        elif isinstance(message, ToolMessage):
            yield "error" if message.is_error else "result", message.content
        elif isinstance(message.content, str):
            yield message.role, message.content
        else:
            parts = (p.text if isinstance(p, TextPart) else _image(p.image_url.url) for p in message.content)
            yield message.role, "\n".join(parts)


def field_passages(fields: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Each value as text, with its key."""
    for key, value in fields.items():
        yield key, value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)


def excerpt(whole: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Passages, cut to a size of which a page can hold hundreds."""
    shown = list(whole)
    if len(shown) > _EXCERPT_PASSAGES:
        shown[_EXCERPT_PASSAGES - 2 : -1] = [("system", "[the middle of the conversation is not shown]")]
    most = _PASSAGE_CHARS
    while sum(min(len(text), most) for _, text in shown) > _EXCERPT_CHARS:
        most //= 2
    return [(label[:_PASSAGE_CHARS], clipped(text, most)) for label, text in shown]


def clipped(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}… [{len(text) - most:,} more characters]"


def _image(url: str) -> str:
    return f"[image: {url.partition(';')[0] if url.startswith('data:') else url}]"
