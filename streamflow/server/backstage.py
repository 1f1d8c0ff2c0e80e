"""What a client never sees of a turn, kept while it runs its own tools.

A client sends back only what it was given. Without the server's calls and their results the model would make them
again, and without its signatures some providers refuse the conversation.
"""

import secrets
from collections import OrderedDict
from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from streamflow.llm.messages import AssistantMessage, Message, ToolCall, ToolMessage

_ROOM = 64 * 2**20


class _Kept(Struct, frozen=True):
    messages: bytes
    ids: dict[str, str]
    """The model's id for each that the client was given."""


_decode = msgspec.json.Decoder(list[Message]).decode


class Backstage:
    """Holds at most 64 MiB, and forgets first what was used longest ago."""

    def __init__(self) -> None:
        self._kept: OrderedDict[str, _Kept] = OrderedDict()
        self._size = 0

    def keep(self, added: Sequence[Message], calls: tuple[ToolCall, ...]) -> tuple[ToolCall, ...]:
        """Remember the messages that a run has `added`, and return `calls` as the client is to get them."""
        if len(added) == 1 and not (isinstance(added[0], AssistantMessage) and added[0].opaque):
            return calls
        # Some models number their calls from 0 in every conversation, and what is kept is one client's alone.
        shown = tuple(replace(call, id=f"call_{secrets.token_hex(12)}") for call in calls)
        kept = _Kept(msgspec.json.encode(added), {new.id: old.id for new, old in zip(shown, calls, strict=True)})
        self._kept[shown[0].id] = kept
        self._size += len(kept.messages)
        while self._size > _ROOM:
            self._size -= len(self._kept.popitem(last=False)[1].messages)
        return shown

    def restore(self, messages: Sequence[Message]) -> list[Message]:
        """A client's conversation, with what was kept put back."""
        if not self._kept:
            return list(messages)
        whole: list[Message] = []
        ids: dict[str, str] = {}
        for message in messages:
            if isinstance(message, ToolMessage) and message.tool_call_id in ids:
                message = replace(message, tool_call_id=ids[message.tool_call_id])
            elif isinstance(message, AssistantMessage) and message.tool_calls:
                key = message.tool_calls[0].id
                if kept := self._kept.get(key):
                    self._kept.move_to_end(key)
                    whole += _decode(kept.messages)
                    ids = kept.ids
                    continue
            whole.append(message)
        return whole
