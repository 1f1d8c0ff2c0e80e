"""One row's conversation, as a terminal or a page shows it."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec import Struct

from streamflow.datasets.dataset import Dataset, DatasetError
from streamflow.llm.messages import AssistantMessage, Message, TextPart, ToolMessage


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


def _image(url: str) -> str:
    return f"[image: {url.partition(';')[0] if url.startswith('data:') else url}]"


class _Indexed(Struct, gc=False):
    index: int | None = None


class _Row(Struct, gc=False):
    metadata: _Indexed | None = None


def find_row(dataset: Dataset, index: int) -> dict[str, Any]:
    """The accepted row, or the entry of the errors file, that has `index`. Rows with no index go by their place."""
    for place, (row, line) in enumerate(dataset.rows(_Row, index, index + 1)):
        if index == (place if row.metadata is None or row.metadata.index is None else row.metadata.index):
            return msgspec.json.decode(line, type=dict[str, Any])
    for entry, line in dataset.errors(_Indexed, index, index + 1):
        if entry.index == index:
            return msgspec.json.decode(line, type=dict[str, Any])
    reason = "rows are counted from 0" if dataset.state == "finished" else "the job may not have finished it yet"
    raise DatasetError(f"{dataset.path} has no row {index}; {reason}")
