"""Prompt caching: when a write to the cache will be read again, and the markers that ask for one."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from streamflow.llm.messages import AssistantMessage, Message, SystemMessage
from streamflow.llm.model import ProviderTool, Request

_MARKER = {"cache_control": {"type": "ephemeral"}}
_BREAKPOINT = {"prompt_cache_breakpoint": {"mode": "explicit"}}
_USERS_OWN = ("prompt_cache_options", "prompt_cache_key", "prompt_cache_retention")
_REMEMBERED = 4096
THINKING_BLOCKS = ("thinking", "redacted_thinking")


class Reuse:
    """Remembers what recent requests began with. A write costs extra, so only repeats earn one."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._tools: object = ()
        self._tools_key, self._tools_have_marker = 0, False

    def of(self, request: Request) -> tuple[bool, bool, bool]:
        """Whether the tools, the system prompt and the whole conversation are each worth caching.

        None is, where the user has placed markers.
        """
        tools = request.tools
        if tools is not self._tools:
            self._tools_key = hash(msgspec.json.encode(tools)) if tools else 0
            self._tools_have_marker = _has_marker([tool.spec for tool in tools if isinstance(tool, ProviderTool)])
            self._tools = tools
        if self._tools_have_marker or _has_marker(request.parameters):
            return False, False, False
        if request.will_continue:
            self._again(_turn_key(request.messages[-1:]))
            return True, True, True
        if len(request.messages) > 2 and hash(_turn_key(_before_last_reply(request.messages))) in self._seen:
            return True, True, True  # the last turn of a conversation, which reads the cache only if it is marked
        key = self._tools_key
        first = request.messages[0] if request.messages else None
        system = first.content if isinstance(first, SystemMessage) else None
        return bool(tools and self._again(key)), bool(system and self._again((key, system))), False

    def _again(self, prefix: object) -> bool:
        key = hash(prefix)
        if key in self._seen:
            return True
        if len(self._seen) >= _REMEMBERED:
            self._seen.clear()
        self._seen.add(key)
        return False


def _turn_key(messages: Sequence[Message]) -> object:
    return tuple((message.role, message.content) for message in messages)


def _before_last_reply(messages: Sequence[Message]) -> Sequence[Message]:
    replies = [index for index, message in enumerate(messages) if type(message) is AssistantMessage]
    return messages[replies[-1] - 1 : replies[-1]] if replies else ()


def limit_cache_writes(
    body: dict[str, Any], items: list[Any], part: str, request: Request, reuse: Reuse | None
) -> None:
    """Have OpenAI write to its cache only what will be read again. With no `reuse`, that is nothing.

    `items` are the body's messages, and `part` the type of their text parts.
    """
    if reuse is not None and any(name in request.parameters for name in _USERS_OWN):
        return
    tools, system, end = (False, False, False) if reuse is None else reuse.of(request)
    if end or (tools and not system):  # its own breakpoint, at the end, is then the right one or the only one
        return
    body["prompt_cache_options"] = {"mode": "explicit"}
    if system:
        items[0] = {"role": "system", "content": [{"type": part, "text": request.messages[0].content, **_BREAKPOINT}]}


def mark_last(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A copy of some tools or content blocks, with a marker on the last that can take one."""
    for index in reversed(range(len(items))):
        if (item := items[index]).get("type") not in THINKING_BLOCKS:
            return [*items[:index], item | _MARKER, *items[index + 1 :]]
    return items


def mark_message(message: Any) -> Any:
    """A copy of a wire message, with a marker at the end of its content."""
    fields = msgspec.to_builtins(message)
    content = fields.get("content")
    if not content:
        return message
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else list(content)
    return fields | {"content": mark_last(blocks)}


def _has_marker(value: object) -> bool:
    if isinstance(value, Mapping):
        return "cache_control" in value or any(map(_has_marker, value.values()))
    return isinstance(value, list | tuple) and any(map(_has_marker, value))
