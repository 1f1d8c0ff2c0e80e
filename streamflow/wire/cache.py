"""Prompt caching: when a write to the cache will be read again, and the markers that ask for one."""

from collections.abc import Mapping
from typing import Any

import msgspec

from streamflow.llm.messages import SystemMessage
from streamflow.llm.model import ProviderTool, Request

_MARKER = {"cache_control": {"type": "ephemeral"}}
_REMEMBERED = 4096
_UNMARKABLE = ("thinking", "redacted_thinking")


class Reuse:
    """Remembers the tools and system prompts of recent requests. A write costs extra, so only repeats earn one."""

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
            return True, True, True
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


def mark_last(items: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A copy of some tools or content blocks, with a marker on the last that can take one."""
    for index in reversed(range(len(items))):
        if (item := items[index]).get("type") not in _UNMARKABLE:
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
