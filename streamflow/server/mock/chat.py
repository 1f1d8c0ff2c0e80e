"""The mock's OpenAI chat completions: the real endpoint's, with the stream rendered ahead."""

from streamflow.llm.model import Reply, Request
from streamflow.server.completions import Chunks, error, parse, render, text_field
from streamflow.server.mock.api import Events, split_evenly

__all__ = ["error", "parse", "render", "stream"]


def stream(reply: Reply, serial: int, request: Request, events: Events) -> None:
    chunks, field = Chunks(reply.model, serial), text_field(reply)
    events.add(chunks.opening())
    events.repeat(lambda piece: chunks.delta({"reasoning_content": piece}), events.pieces(reply.message.thinking))
    events.repeat(lambda piece: chunks.delta({field: piece}), events.pieces(reply.text))
    for index, call in enumerate(reply.message.tool_calls):
        events.output([chunks.call(index, call, "")])
        events.output(
            chunks.delta({"tool_calls": [{"index": index, "function": {"arguments": piece}}]})
            for piece in split_evenly(call.function.arguments, 2)
        )
    for chunk in chunks.closing(reply, request):
        events.add(chunk)
    events.add(b"[DONE]")
