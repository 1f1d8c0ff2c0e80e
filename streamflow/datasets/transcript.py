"""One row's conversation, as a terminal or a page shows it."""

from collections.abc import Iterable, Iterator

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
